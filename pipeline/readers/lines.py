"""JSON Lines, and other files that hold one record a line. Only LF ends a line; U+2028 and its kin are text."""

import codecs
import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.fs import storage
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, LostRecordsError, Record, attempt, damaged, too_large
from oneshape.readers.values import decode_object

Decode = Callable[[bytes], dict[str, Any] | None]


def _json_line(line: bytes) -> dict[str, Any]:
    try:
        return decode_object(line)
    except LostRecordsError:
        raise
    except DataError as error:
        if line.lstrip().startswith(b"[") or line.rstrip().endswith((b"{", b"[")):
            raise DataError(f"{error} If the file does not have one record a line, set format: json.") from None
        raise


def chunks(file: InputFile, options: ReadOptions, target: int, decode: Decode = _json_line) -> Iterator[Chunk]:
    """Ranges of bytes, or where the file must be decompressed or recoded, chunks that carry their lines."""
    if (first := streams.plain_start(file, options)) is not None:
        for start in range(first, file.size, target):
            end = min(start + target, file.size)
            yield Chunk(file, end - start, partial(_read_range, file, options, start, end, start > first, decode))
        return
    limit = options.max_record_bytes
    with streams.open_text(file, options) as stream:
        while data := stream.read(min(target, MAX_CARRIED)):
            data += b"" if data.endswith(b"\n") else stream.readline(limit + 1)
            yield Chunk(file, len(data), partial(_read_carried, data, limit, decode))
            if not data.endswith(b"\n"):
                _skip_line(stream, 2**62)


def _read_range(
    file: InputFile, options: ReadOptions, start: int, end: int, mid_file: bool, decode: Decode
) -> Iterator[Record]:
    """The lines that begin within the range."""
    with storage.open_file(file.path, options.storage_options, file.size) as stream:
        if stream.seek(0, io.SEEK_END) < file.size:
            raise damaged(file, "it has shrunk since it was listed")
        stream.seek(start - mid_file)
        if mid_file:
            _skip_line(stream, end - start + 1)
        yield from _read(stream, end - stream.tell(), options.max_record_bytes, decode)


def _read_carried(data: bytes, limit: int, decode: Decode) -> Iterator[Record]:
    return _read(io.BytesIO(data), len(data), limit, decode)


def _read(stream: BinaryIO, left: int, limit: int, decode: Decode) -> Iterator[Record]:
    number = 0
    while left > 0 and (line := stream.readline(limit + 1)):
        number, left = number + 1, left - len(line)
        if len(line) > limit:
            yield Record(number, too_large(limit))
            left -= 0 if line.endswith(b"\n") else _skip_line(stream, left)
        else:
            # Files that were joined with `cat` have a mark wherever one of them began.
            line = line.removeprefix(codecs.BOM_UTF8)
            yield attempt(number, decode, line) if line and not line.isspace() else Record(number, None)


def _skip_line(stream: BinaryIO, most: int) -> int:
    """Moves past the next line end, or by `most` bytes, and returns how far that was."""
    skipped = 0
    while skipped < most and (piece := stream.readline(min(most - skipped, 2**20))):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped
