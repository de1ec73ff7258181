"""Where the records of an ArrayRecord file lie, so that a range of them can be fetched in one request.

    signature | a chunk for each group of records | the footer, a chunk that lists them | 64 KiB that locate the footer

The library could open gs:// itself, but it makes a request for every group, and it ignores `storage_options`. It still
does all the decoding, and checks the hash of every chunk, so a wrong range cannot give wrong records.
"""

import struct

import numpy as np
import pyarrow as pa

from oneshape.fs import storage
from oneshape.readers.chunk import InputFile, damaged

_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER, _SIGNATURE = 2**16, 24, 40, 64
_CODECS = {ord("b"): "brotli", ord("s"): "snappy", ord("z"): "zstd"}


class Index:
    """`frame` has the ranges of bytes that the library needs to open the file."""

    def __init__(self, file: InputFile, options: storage.StorageOptions) -> None:
        def records_at(start: int) -> bytes:
            raw = storage.read_range(file.path, options, file.size, start, file.size)
            try:
                return _joined_records(raw, start)
            except (OSError, MemoryError, OverflowError) as error:
                # This is how Arrow's codecs report damage.
                raise ValueError from error

        if file.size < 2 * _BLOCK or file.size % _BLOCK:
            raise damaged(file, "it has no index")
        try:
            self.footer, _ = _varint(records_at(file.size - _BLOCK), 1)
            listed = records_at(min(self.footer, file.size))
            # One message about the whole file comes first.
            length, at = _varint(listed, 1)
        except (IndexError, KeyError, ValueError, struct.error):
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
    first = -position % _BLOCK
    raw = raw[:first] + b"".join(raw[at + _BLOCK_HEADER : at + _BLOCK] for at in range(first, len(raw), _BLOCK))
    data = raw[_CHUNK_HEADER : _CHUNK_HEADER + struct.unpack_from("<Q", raw, 8)[0]]
    sizes, at = _varint(data, 1)
    if not data[0]:
        return data[at + sizes :]
    length, at = _varint(data, at + sizes)
    return pa.decompress(data[at:], length, _CODECS[data[0]], asbytes=True)


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for count in range(10):
        value |= (raw[at + count] & 127) << 7 * count
        if raw[at + count] < 128:
            return value, at + count + 1
    raise ValueError("a varint has at most ten bytes")
