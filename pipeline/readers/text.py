"""Plain text, where a document is a file, a line or a paragraph."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from oneshape.config.files import ReadOptions
from oneshape.readers import lines, streams
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, Record, attempt, too_large

_LEADING_BLANK_LINES = re.compile(r"(?:[ \t]*+\n)*+")


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Whole documents of about `target` bytes."""
    if options.document == "line":
        yield from lines.chunks(file, options, target, decode_document)
    elif options.document == "file":
        yield Chunk(file, file.size, partial(_read_file, file, options))
    else:
        limit = options.max_record_bytes
        with streams.open_text(file, options) as stream:
            while data := stream.read(min(target, MAX_CARRIED)):
                rest, omitted = _rest_of_paragraph(stream, limit)
                yield Chunk(file, len(data) + len(rest), partial(_read_paragraphs, data + rest, omitted, limit))


def decode_document(raw: bytes) -> dict[str, Any] | None:
    """Text with LF for CRLF, and without the blank lines around it or its last line end. None if nothing is left."""
    text = streams.decode_text(raw).removeprefix("\ufeff").replace("\r\n", "\n")
    if not (content := len(text.rstrip())):
        return None
    blank, end = _LEADING_BLANK_LINES.match(text), text.find("\n", content)
    return {"text": text[blank.end() if blank else 0 : end if end >= 0 else None]}


def _read_file(file: InputFile, options: ReadOptions) -> Iterator[Record]:
    limit, data = options.max_record_bytes, bytearray()
    with streams.open_text(file, options) as stream:
        while len(data) <= limit and (block := stream.read(2**20)):
            data += block
    if len(data) > limit:
        yield Record(1, too_large(limit, "Set `document` to line or paragraph"))
    else:
        yield attempt(1, decode_document, data)


def _rest_of_paragraph(stream: BinaryIO, limit: int) -> tuple[bytes, int]:
    """The bytes up to the end of the next blank line; and the lines left out of them, once they pass the limit."""
    kept, omitted, at_line_start = bytearray(), 0, False
    while line := stream.readline(2**20):
        if len(kept) <= limit:
            kept += line
        else:
            omitted += at_line_start
        ended = line.endswith(b"\n")
        if at_line_start and ended and line.isspace():
            break
        at_line_start = ended
    return bytes(kept), omitted


def _read_paragraphs(data: bytes, omitted: int, limit: int) -> Iterator[Record]:
    """A paragraph bears the number of its first line."""

    def paragraph() -> Record:
        if end - start > limit:
            return Record(first, too_large(limit, "Set document: line"))
        return attempt(first, decode_document, data[start:end])

    start = end = number = 0
    first = 1
    for number, line in enumerate(io.BytesIO(data), 1):
        if line.isspace():
            if end > start:
                yield paragraph()
            start, first = end + len(line), number + 1
        end += len(line)
    if end > start:
        yield paragraph()
    yield Record(number + omitted, None)
