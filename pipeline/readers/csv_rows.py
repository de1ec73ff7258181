"""CSV and TSV. Every cell stays text.

A cell may hold line ends, so only reading from the start tells where a row begins. One process does that much.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.readers import streams
from oneshape.readers.chunk import MAX_CARRIED, FileChunk, InputFile, Record, attempt, too_large
from oneshape.readers.csv_dialect import Header, find_header
from oneshape.readers.csv_quotes import StrayQuotes

_HEAD = 2**20
_UNCLOSED = "Look for a quote that is never closed (if quotes are ordinary characters here, set quoting: false)"


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[FileChunk]:
    """Chunks that carry their rows' bytes."""
    step, limit = min(target, MAX_CARRIED), options.max_record_bytes
    with streams.open_text(file, options) as stream:
        data = stream.read(_HEAD)
        ended = len(data) < _HEAD
        data += b"\n" if ended and not data.endswith(b"\n") else b""
        if (header := find_header(file, options, data)) is None:
            if data.strip(b'\r\n\t ,;|"') or not ended:
                raise DataError(f"{file}: found no header among the first rows. Give its line in `header`.")
            return
        whole_rows = re.compile(b"(?:%s)*+" % header.dialect.row.pattern)
        above = line = data.count(b"\n", 0, header.end)
        data, span, quotes = data[header.end :], step, StrayQuotes(header)
        while data or not ended:
            if len(data) < span and not ended:
                data += stream.read(span - len(data))
                ended = len(data) < span
                data += b"\n" if ended and data and not data.endswith(b"\n") else b""
            match = whole_rows.match(data, 0, span)
            if match and match.end():
                rows, data, span = match[0], data[match.end() :], step
                quotes.see(rows, line)
                yield FileChunk(file, len(rows), partial(_read, rows, header, above, limit))
                above, line = 0, line + rows.count(b"\n")
            elif min(span, len(data)) > limit:
                raise DataError(f"{file}, line {line + 1}: {too_large(limit, _UNCLOSED)}")
            elif data and ended and span >= len(data):
                raise DataError(f"{file}, line {line + 1}: the file ends within this row. {_UNCLOSED}.")
            else:
                span = min(2 * span, limit + 1)
        quotes.warn(file)


def _read(data: bytes, header: Header, above: int, limit: int) -> Iterator[Record]:
    """A row bears the number of its first line. The file's first chunk also counts the lines `above` its rows."""
    for line, raw in header.dialect.rows(data):
        number = above + line
        yield Record(number, too_large(limit)) if len(raw) > limit else attempt(number, _decode, raw, header)
    yield Record(above + data.count(b"\n"), None)


def _decode(raw: bytes, header: Header) -> dict[str, Any] | None:
    try:
        return _fields(header.dialect.cells(raw), header)
    except DataError as error:
        # A stray quote makes one row of many, and whoever skips it should know how much that is.
        if (count := raw.count(b"\n")) > 1:
            raise DataError(f"{error} The row has {count:,} lines.") from None
        raise


def _fields(cells: list[str], header: Header) -> dict[str, Any] | None:
    names = header.names
    if all(not cell or cell.isspace() for cell in cells):
        return None
    # Files that were joined with `cat` have their header again.
    if header.line and len(names) > 1 and [cell.strip() for cell in cells] == names:
        return None
    # Spreadsheets add empty cells at the ends of rows, and of the header.
    width = max(index for index, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
        raise DataError(
            f"found {len(cells)} cells, expected {width}: {', '.join(names[:width])[:200]}. Put a cell that holds "
            f"{header.dialect.delimiter!r} or a line end in double quotes, or set `delimiter`."
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
