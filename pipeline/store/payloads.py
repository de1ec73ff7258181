"""What is not tokens, such as compressed media: one ArrayRecord file a shard, and one record an example.

The library takes no credentials and opens few kinds of URL. So that a record can be fetched by range from anywhere, an
array beside the file says where each one ends. Uncompressed and with `group_size:1`, the file is laid out as
Riegeli specifies:

    signature | 42 bytes of header | the record's size as a varint | record | 42 bytes of header | ...

Besides, each 65,536 bytes of the file begin with 24 of their own, which the places in the array do not count.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash
from array_record.python.array_record_module import ArrayRecordWriter

from oneshape.core.errors import StoreError
from oneshape.fs.folder import Folder
from oneshape.store.copies import RECENT, Copy, Range, recent
from oneshape.store.disk_cache import Shelf
from oneshape.store.sharded_array import ShardedArray

ENDS = "payload_ends"
"""The name of the array, which has the end of the signature and then that of each record."""

_SIGNATURE, _HEADER, _BLOCK, _BLOCK_HEADER = 40, 42, 2**16, 24
_PIECE = 2**22


class PayloadFile(NamedTuple):
    """What the manifest records of a file."""

    name: str
    size: int
    digest: str

    def verify(self, folder: Folder) -> None:
        """Reads all of it."""
        folder.require(self.name, self.size)
        if _digest(folder, self.name, self.size) != self.digest:
            raise folder.damaged(self.name, "it fails its checksum")


@contextmanager
def writing_records(path: str, options: str) -> Iterator[Callable[[bytes], None]]:
    """Gives the function that adds a record. A full disk is an OSError, as it is for any other file."""

    def call(method: Callable[..., None], *arguments: bytes) -> None:
        try:
            method(*arguments)
        except RuntimeError as error:
            raise OSError(str(error).partition(";")[0]) from error

    writer = ArrayRecordWriter(path, options)
    try:
        yield lambda record: call(writer.write, record)
    except BaseException:
        with suppress(RuntimeError):
            writer.close()
        raise
    call(writer.close)


class PayloadWriter:
    """Writes records, each followed by its checksum. `cleanup` removes the file unless it was finished."""

    def __init__(self, folder: Folder, name: str, cleanup: ExitStack) -> None:
        self._name, self._salt, self.ends = name, _salt(folder, name), [_SIGNATURE]
        self._file = cleanup.enter_context(ExitStack())
        self._path = self._file.enter_context(folder.writing(name))
        self._records = self._file.enter_context(ExitStack())
        self._write = self._records.enter_context(writing_records(self._path, "group_size:1,uncompressed"))

    def append(self, payload: bytes) -> None:
        """Adds the next example's payload."""
        record = payload + xxhash.xxh3_64_digest(payload, self._salt + len(self.ends) - 1)
        self._write(record)
        self.ends.append(self.ends[-1] + _HEADER + -(-len(record).bit_length() // 7) + len(record))

    def finish(self) -> PayloadFile:
        """Closes the file."""
        self._records.close()
        (path, name), size = os.path.split(self._path), os.path.getsize(self._path)
        start, stop = self.ends[-2:]
        if _read(partial(Folder(path).read_range, name, size), start, stop, self._salt + len(self.ends) - 2) is None:
            raise StoreError("this version of array-record lays out its files in a new way. Upgrade oneshape.")
        written = PayloadFile(self._name, size, _digest(Folder(path), name, size))
        self._file.close()
        return written


class Payloads:
    """Reads payloads from any thread. `files` has the shards that have any, and `ends` a file for every shard."""

    def __init__(
        self, folder: Folder, files: Mapping[int, PayloadFile], ends: ShardedArray, shelf: Shelf | None
    ) -> None:
        self._folder, self._files, self._ends = folder, files, ends
        sizes = [files[shard].size if shard in files else 0 for shard in range(max(files, default=-1) + 1)]
        self._copy = Copy(folder, shelf, folder.file("*.array_record"), [list(file) for file in files.values()], sizes)

    def __bool__(self) -> bool:
        return bool(self._files)

    def read(self, shard: int, index: int) -> bytes | None:
        """The payload of an example, if it has one."""
        if shard not in self._files:
            return None
        start, stop = self._ends.gather(np.array([shard]), np.array([index]), np.array([2])).tolist()
        return self._read(shard, index, start, stop) or None

    def prefetch(self, shard: np.ndarray, index: np.ndarray) -> None:
        """Fetches these payloads from an object store side by side, so that `read` finds them at hand."""
        has = np.isin(shard, list(self._files))
        bounds = self._ends.gather(shard[has], index[has], np.full(has.sum(), 2)).reshape(-1, 2)
        wanted = np.column_stack([shard[has], index[has], bounds])
        # More would push the first ones out again before they are read.
        fitting = wanted[np.cumsum(bounds[:, 1] - bounds[:, 0]) < RECENT // 2]
        self._folder.each(lambda place: self._read(*place), fitting.tolist())

    def verify(self) -> None:
        """Reads every file."""
        self._folder.each(lambda file: file.verify(self._folder), self._files.values())

    def _read(self, shard: int, index: int, start: int, stop: int) -> bytes:
        folder, (name, _, digest) = self._folder, self._files[shard]
        key = folder.path, name, digest, index
        if folder.remote and (known := recent.get(key)) is not None:
            return known
        # What fails may have been harmed on the way, so it gets a second look.
        for second_look in (False, True):
            read = partial(self._bytes, shard, second_look)
            if (payload := _read(read, start, stop, _salt(folder, name) + index)) is not None:
                if folder.remote:
                    recent.put(key, payload)
                return payload
        raise folder.damaged(name, f"record {index} fails its checksum")

    def _bytes(self, shard: int, afresh: bool, start: int, stop: int) -> bytes:
        part = Range(shard, start, stop)
        return (self._folder.remote and self._copy.read([part], self._fetch, afresh=afresh)[0]) or self._fetch(part)

    def _fetch(self, part: Range) -> bytes:
        name, size, _ = self._files[part.file]
        return self._folder.read_range(name, size, part.start, part.stop)


def _read(read: Callable[[int, int], bytes], start: int, stop: int, seed: int) -> bytes | None:
    """The payload between two places, or None if it fails its checksum."""
    first, last = (at + (at // (_BLOCK - _BLOCK_HEADER) + 1) * _BLOCK_HEADER for at in (start + _HEADER, stop - 1))
    raw = memoryview(read(first, last + 1))
    blocks = range(-(first % _BLOCK), len(raw), _BLOCK)
    record = b"".join(raw[max(0, at + _BLOCK_HEADER) : at + _BLOCK] for at in blocks)
    varint = next((count for count, byte in enumerate(record[:10], 1) if byte < 0x80), 0)
    payload = record[varint:-8]
    return payload if record[-8:] == xxhash.xxh3_64_digest(payload, seed) else None


def _salt(folder: Folder, name: str) -> int:
    """Ties a record to its store and shard, so that a sound file in the wrong place is found out."""
    return xxhash.xxh3_64_intdigest(f"{folder.name}/{name}".encode()) >> 1


def _digest(folder: Folder, name: str, size: int) -> str:
    digest = xxhash.xxh3_64()
    for start in range(0, size, _PIECE):
        digest.update(folder.read_range(name, size, start, min(start + _PIECE, size)))
    return digest.hexdigest()
