"""Megatron's indexed token files. A record is a document, with its sequences end to end.

.bin   the tokens
.idx   header | each sequence's tokens, int32 | its offset in .bin, int64 | each document's first sequence, int64
"""

import struct
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers.chunk import Chunk, InputFile, Record, damaged, reading, too_large

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MOST_DOCUMENTS = 2**18


class _Index(NamedTuple):
    """`bounds` is one more than the documents: the last bound is the number of sequences."""

    dtype: np.dtype
    sequences: int
    bounds: int

    def lengths(self, stream: BinaryIO, start: int, end: int) -> np.ndarray:
        return _numbers(stream, 0, "<i4", start, end)

    def offsets(self, stream: BinaryIO, start: int, end: int) -> np.ndarray:
        return _numbers(stream, 4 * self.sequences, "<i8", start, end)

    def firsts(self, stream: BinaryIO, start: int, end: int) -> np.ndarray:
        return _numbers(stream, 12 * self.sequences, "<i8", start, end)


def index_path(path: str) -> str:
    """The .idx beside a .bin."""
    return ".idx".join(path.rsplit(".bin", 1))


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Ranges of documents."""
    with storage.open_file(index_path(file.path), options.storage_options) as stream:
        index = _read_index(file, stream)
    count = index.bounds - 1
    step = min(max(1, count * target // max(1, file.size)), _MOST_DOCUMENTS)
    for start in range(0, count, step):
        end = min(start + step, count)
        yield Chunk(file, file.size * (end - start) // count, partial(_read, file, options, index, start, end))


def token_bytes(file: InputFile, options: ReadOptions) -> int:
    """The bytes that each token takes."""
    with reading(file), storage.open_file(index_path(file.path), options.storage_options) as stream:
        return _read_index(file, stream).dtype.itemsize


def _read_index(file: InputFile, stream: BinaryIO) -> _Index:
    magic, version, code, sequences, bounds = _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size))
    if magic != _MAGIC or version != 1:
        raise damaged(file, "its .idx does not begin with MMIDIDX and version 1")
    if code not in _DTYPES:
        raise DataError(f"{file}: its .idx gives the type {code}, expected one of the integer types that tokens have.")
    if not bounds or stream.seek(0, 2) < _HEADER.size + 12 * sequences + 8 * bounds:
        raise damaged(file, "its .idx ends too early")
    index = _Index(np.dtype(_DTYPES[code]), sequences, bounds)
    if index.firsts(stream, 0, 1)[0] != 0 or index.firsts(stream, bounds - 1, bounds)[0] != sequences:
        raise damaged(file, "the documents in its .idx do not cover the sequences")
    last = max(0, sequences - 1), sequences
    expected = int(index.offsets(stream, *last).sum()) + int(index.lengths(stream, *last).sum()) * index.dtype.itemsize
    if expected != file.size:
        raise damaged(file, f"it has {file.size:,} bytes, but its .idx describes {expected:,}")
    return index


def _read(file: InputFile, options: ReadOptions, index: _Index, start: int, end: int) -> Iterator[Record]:
    with storage.open_file(index_path(file.path), options.storage_options) as stream:
        firsts = index.firsts(stream, start, end + 1)
        if firsts[0] < 0 or firsts[-1] > index.sequences or (np.diff(firsts) < 0).any():
            raise damaged(file, "the documents in its .idx are out of order")
        first, last = int(firsts[0]), int(firsts[-1])
        sizes = index.lengths(stream, first, last).astype(np.int64) * index.dtype.itemsize
        offsets = index.offsets(stream, first, min(last + 1, index.sequences))
    offsets = np.append(offsets, file.size) if last == index.sequences else offsets
    if offsets[0] < 0 or offsets[-1] > file.size or (sizes < 0).any() or (np.diff(offsets) != sizes).any():
        raise damaged(file, "the lengths and offsets in its .idx disagree")
    edges, limit = offsets[firsts - first].tolist(), options.max_record_bytes
    with storage.open_file(file.path, options.storage_options, file.size) as stream:
        for number in range(1, len(edges)):
            size = edges[number] - edges[number - 1]
            if size > limit:
                yield Record(number, too_large(limit))
            else:
                stream.seek(edges[number - 1])
                # Megatron keeps a document of no tokens for an empty text; like a blank line, it is no record.
                yield Record(number, {"input_ids": np.frombuffer(stream.read(size), index.dtype)} if size else None)


def _numbers(stream: BinaryIO, offset: int, dtype: str, start: int, end: int) -> np.ndarray:
    width = np.dtype(dtype).itemsize
    stream.seek(_HEADER.size + offset + start * width)
    return np.frombuffer(stream.read((end - start) * width), dtype)
