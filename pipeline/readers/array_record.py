"""ArrayRecord files of JSON or tf.Example records."""

import codecs
import functools
import logging
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers.chunk import Chunk, InputFile, Record, attempt, damaged, too_large
from oneshape.readers.values import decode_object

logger = logging.getLogger("oneshape")

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER, _SIGNATURE = 2**16, 24, 40, 64
_CODECS = {ord("b"): "brotli", ord("s"): "snappy", ord("z"): "zstd"}


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Ranges of records. Of a URL, whoever reads a chunk fetches only the index and that chunk's bytes."""
    index = None
    if storage.is_url(file.path):
        index = _Index(file, options.storage_options)
        # Tiny records have a large index, which is not to be fetched more than the records themselves.
        target = max(target, file.size - index.footer - 2**17)
    with _opened(file, options, index.frame if index else []) as reader:
        count = reader.num_records()
        found = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
    if found and int(found[1]) != 1:
        _warn_of_group_size(os.path.dirname(str(file)), int(found[1]))
    step = max(1, count * target // file.size)
    for start in range(0, count, step):
        end = min(start + step, count)
        needed = [*index.frame, index.span(start, end)] if index else []
        yield Chunk(file, file.size * (end - start) // count, partial(_read_range, file, options, needed, start, end))


def decode_record(raw: bytes) -> dict[str, Any]:
    """One serialised record: a JSON object or a tf.Example."""
    # A tf.Example begins with the byte of a line end, and one of 125 bytes goes on with that of a brace.
    looks_like_json = re.match(rb"\s*[{\[]", raw.removeprefix(codecs.BOM_UTF8)) is not None
    if raw.startswith(b"\n") or not looks_like_json:
        from oneshape.readers import tf_example

        try:
            return tf_example.decode(raw)
        except DataError:
            if not looks_like_json:
                raise
    return decode_object(raw)


@functools.cache
def _warn_of_group_size(folder: str, group_size: int) -> None:
    """Once for all the files of a folder."""
    logger.warning(
        "%s has ArrayRecord files with group_size:%d. oneshape reads them in order and loses nothing by it, but random "
        "access, as in Grain's ArrayRecordDataSource, decodes a whole group for each record. For that, write them with "
        "group_size:1.",
        folder,
        group_size,
    )


@contextmanager
def _opened(file: InputFile, options: ReadOptions, needed: list[tuple[int, int]]) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    with storage.local_copy(file.path, options.storage_options, file.size, needed) as path:
        reader = None
        try:
            reader = ArrayRecordReader(path, "readahead_buffer_size:0")
            if not reader.ok():
                # Closing is what raises the reason.
                reader.close()
                raise damaged(file, "it has no index")
            yield reader
        except RuntimeError as error:
            raise damaged(file, str(error).replace(path, str(file))) from None
        finally:
            with suppress(RuntimeError):
                if reader is not None and reader.is_open():
                    reader.close()


def _read_range(
    file: InputFile, options: ReadOptions, needed: list[tuple[int, int]], start: int, end: int
) -> Iterator[Record]:
    with _opened(file, options, needed) as reader:
        step = max(1, reader.num_records() * 2**22 // file.size)
        raws = (raw for at in range(start, end, step) for raw in reader.read(at, min(at + step, end)))
        limit = options.max_record_bytes
        for number, raw in enumerate(raws, 1):
            yield Record(number, too_large(limit)) if len(raw) > limit else attempt(number, decode_record, raw)


class _Index:
    """Where the records lie, so that a range of them is one request. `frame` is what the library needs to open a file.

        signature | a chunk for each group of records | the footer, which lists them | 64 KiB that locate the footer

    The library could open gs:// itself, but it makes a request for every group, and it ignores `storage_options`. It
    still does all the decoding, and checks the hash of every chunk, so a wrong range cannot give wrong records.
    """

    def __init__(self, file: InputFile, options: storage.StorageOptions) -> None:
        def records_at(start: int) -> bytes:
            return _joined_records(storage.read_range(file.path, options, file.size, start, file.size), start)

        if file.size < 2 * _BLOCK or file.size % _BLOCK:
            raise damaged(file, "it has no index")
        try:
            self.footer, _ = _varint(records_at(file.size - _BLOCK), 1)
            listed = records_at(min(self.footer, file.size))
            # One message about the whole file comes first.
            length, at = _varint(listed, 1)
        except (LookupError, ValueError, MemoryError, OverflowError, struct.error):
            raise damaged(file, "it has no index") from None
        # Then each chunk has six varints: a tag and a value for its offset, its decoded size and its records.
        self._entries = listed[at + length :]
        self._starts = np.flatnonzero(np.frombuffer(self._entries, np.uint8) < 128) + 1
        self.frame = [(0, _SIGNATURE), (self.footer, file.size)]

    def span(self, start: int, end: int) -> tuple[int, int]:
        """The bytes of the chunks that hold a range of records."""
        group = _varint(self._entries, self._starts[4])[0]
        return self._offset(start // group), self._offset(-(-end // group))

    def _offset(self, chunk: int) -> int:
        return _varint(self._entries, self._starts[6 * chunk])[0] if 6 * chunk < len(self._starts) else self.footer


def _joined_records(raw: bytes, position: int) -> bytes:
    """The records, end to end, of the chunk that begins these bytes, which stand at `position` in the file."""
    import pyarrow as pa

    first = -position % _BLOCK
    raw = raw[:first] + b"".join(raw[at + _BLOCK_HEADER : at + _BLOCK] for at in range(first, len(raw), _BLOCK))
    data = raw[_CHUNK_HEADER : _CHUNK_HEADER + struct.unpack_from("<Q", raw, 8)[0]]
    sizes, at = _varint(data, 1)
    if not data[0]:
        return data[at + sizes :]
    length, at = _varint(data, at + sizes)
    with suppress(OSError):
        return pa.decompress(data[at:], length, _CODECS[data[0]], asbytes=True)
    raise ValueError("its compression is broken")


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for count in range(10):
        value |= (raw[at + count] & 127) << 7 * count
        if raw[at + count] < 128:
            return value, at + count + 1
    raise ValueError("a varint has at most ten bytes")
