"""What is not tokens, such as compressed media: one ArrayRecord file a shard, and one record an example."""

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import xxhash
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

from oneshape.store.folder import Folder

_OPEN_FILES = 128


def _checksum(payload: bytes, index: int, salt: int) -> bytes:
    return xxhash.xxh3_64_digest(payload, seed=salt + index)


def _salt(name: str, folder: Folder) -> int:
    """Ties a record to its store and shard, so that a sound file in the wrong place is found out."""
    return xxhash.xxh3_64_intdigest(f"{os.path.basename(folder.path)}/{name}".encode()) >> 1


class PayloadWriter:
    """Writes records, each followed by its checksum. `cleanup` removes the file unless it was finished."""

    def __init__(self, folder: Folder, name: str, cleanup: ExitStack) -> None:
        self._salt, self._count = _salt(name, folder), 0
        self._writing = cleanup.enter_context(ExitStack())
        self._path = self._writing.enter_context(folder.writing(name))
        self._writer = ArrayRecordWriter(self._path, "group_size:1,uncompressed")
        self._writing.callback(self._abandon)

    def append(self, payload: bytes) -> None:
        """Adds the next example's payload."""
        self._call(self._writer.write, payload + _checksum(payload, self._count, self._salt))
        self._count += 1

    def finish(self) -> list[int]:
        """Closes the file. Returns its bytes and its records."""
        self._call(self._writer.close)
        size = os.path.getsize(self._path)
        self._writing.close()
        return [size, self._count]

    def _call(self, method: Any, *arguments: Any) -> None:
        try:
            method(*arguments)
        except RuntimeError as error:
            # ArrayRecord reports a full disk in this way.
            raise OSError(str(error)) from error

    def _abandon(self) -> None:
        with suppress(RuntimeError):
            self._writer.close()


class Payloads:
    """Reads payloads from any thread. `files` has, for each shard, its file's name, and its bytes and records."""

    def __init__(self, folder: Folder, files: Mapping[int, tuple[str, list[int]]]) -> None:
        self._folder, self._files = folder, files
        self._readers: OrderedDict[int, ArrayRecordReader] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Payloads, (self._folder, self._files)

    def __bool__(self) -> bool:
        return bool(self._files)

    def read(self, shard: int, index: int) -> bytes | None:
        """The payload of an example, if it has one."""
        if shard not in self._files:
            return None
        name = self._files[shard][0]
        try:
            (record,) = self._reader(shard).read([index])
        except (RuntimeError, IndexError):
            raise self._folder.damaged(name, f"record {index} cannot be read") from None
        if record[-8:] != _checksum(record[:-8], index, _salt(name, self._folder)):
            raise self._folder.damaged(name, f"record {index} fails its checksum")
        return record[:-8] or None

    def verify(self) -> None:
        """Reads every record."""
        for shard, (_, (_, records)) in self._files.items():
            for index in range(records):
                self.read(shard, index)

    def _reader(self, shard: int) -> ArrayRecordReader:
        with self._lock:
            if shard not in self._readers:
                name, (size, _) = self._files[shard]
                path = self._folder.file(name)
                if not os.path.isfile(path):
                    raise self._folder.damaged(name, "it is missing")
                if (found := os.path.getsize(path)) != size:
                    raise self._folder.damaged(name, f"it has {found:,} bytes, expected {size:,}")
                self._readers[shard] = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
                if len(self._readers) > _OPEN_FILES:
                    self._readers.popitem(last=False)
            self._readers.move_to_end(shard)
            return self._readers[shard]
