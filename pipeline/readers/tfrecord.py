"""TFRecord files of tf.Example or JSON records, plain or compressed as a whole.

length, uint64 | its checksum | the record | its checksum
"""

import struct
from collections.abc import Iterator
from functools import partial

import google_crc32c

from oneshape.config.files import ReadOptions
from oneshape.fs import storage
from oneshape.readers import streams
from oneshape.readers.array_record import decode_record
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, attempt, damaged, too_large

_HEADER = 12


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their records, since only reading from the start tells where one begins."""
    limit, size = options.max_record_bytes, 0
    raws: list[bytes | None] = []
    for raw in _records(file, options):
        raws.append(raw)
        if (size := size + _HEADER + len(raw or b"")) >= min(target, MAX_CARRIED):
            yield Chunk(file, size, partial(_read, raws, limit))
            raws, size = [], 0
    if raws:
        yield Chunk(file, size, partial(_read, raws, limit))


def _records(file: InputFile, options: ReadOptions) -> Iterator[bytes | None]:
    """The bytes of each record, or None for one that is too large."""
    with storage.open_file(file.path, options.storage_options, file.size) as stored:
        first, number = stored.read(_HEADER), 0
        stored.seek(0)
        # A length may begin with the same bytes as a compressed file does.
        plain = _checksum(first[:8]) == first[8:] or not (first or streams.is_named_compressed(file))
        kind = None if plain else streams.compression(first) or ("zlib" if first.startswith(b"x") else None)
        if not (plain or kind):
            raise damaged(file, "it begins neither with a record nor as a compressed file")
        stream = streams.decompressed(file, stored, kind) if kind else stored
        while header := stream.read(_HEADER):
            number += 1
            if _checksum(header[:8]) != header[8:]:
                raise damaged(file, f"the length of record {number:,} is cut short or fails its checksum")
            length, raw = int.from_bytes(header[:8], "little"), None
            if length > options.max_record_bytes:
                while length and (skipped := len(stream.read(min(length, 2**20)))):
                    length -= skipped
            else:
                raw = stream.read(length)
            if len(found := stream.read(4)) < 4 or (raw is not None and found != _checksum(raw)):
                raise damaged(file, f"record {number:,} is cut short or fails its checksum")
            yield raw


def _read(raws: list[bytes | None], limit: int) -> Iterator[Record]:
    for number, raw in enumerate(raws, 1):
        yield Record(number, too_large(limit)) if raw is None else attempt(number, decode_record, raw)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
