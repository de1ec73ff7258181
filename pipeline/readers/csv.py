"""CSV and TSV. Every cell stays text.

A cell may hold line ends, so only reading from the start tells where a row begins. One process does that much.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

from oneshape.config.files import ReadOptions
from oneshape.config.roles import KNOWN_COLUMNS
from oneshape.core.errors import DataError, located
from oneshape.readers.chunk import MAX_CARRIED, Chunk, InputFile, LostRecordsError, Record, attempt, too_large
from oneshape.readers.streams import decode_text, open_text
from oneshape.readers.values import folded

_HEAD, _SEARCHED_ROWS, _CONVINCING = 2**20, 50, 50
_UNCLOSED = "Look for a quote that is never closed (if quotes are ordinary characters here, set quoting: false)"


@dataclass(frozen=True)
class _Dialect:
    """`padded` files have a space after each delimiter; in `crlf` files, a CRLF within a cell stands for LF."""

    delimiter: str
    quoting: bool
    padded: bool = False
    crlf: bool = False

    @cached_property
    def row(self) -> re.Pattern[bytes]:
        """Matches a row with its line end. A quote opens a cell only at its start, as in the csv module."""
        if not self.quoting:
            return re.compile(rb"[^\n]*+\n")
        between = re.escape(self.delimiter)
        cell = rf'{" *+" if self.padded else ""}(?:"[^"]*+(?:""[^"]*+)*+"|(?!"))[^{between}\n]*+'
        return re.compile(rf"{cell}(?:{between}{cell})*+\n".encode())

    def rows(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """The first line and the bytes of each whole row."""
        at, line = 0, 1
        while match := self.row.match(data, at):
            yield line, (raw := match[0])
            at, line = match.end(), line + raw.count(b"\n")

    def cells(self, raw: bytes) -> list[str]:
        """The cells of one row."""
        text = decode_text(raw).removeprefix("\ufeff")
        if len(text) > csv.field_size_limit():
            # The module has one limit for the whole process, of 128 kB at first.
            csv.field_size_limit(len(text))
        reader = csv.reader(
            [text.replace("\r\n", "\n") if self.crlf else text],
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        try:
            return next(reader)
        except csv.Error as error:
            if "new-line" in str(error):
                raise DataError("found a carriage return within a cell. Put the cell in double quotes.") from None
            raise DataError(
                "found more of a cell after its closing quote. Double the quotes within a quoted cell, or set "
                "quoting: false if quotes are ordinary characters in this file."
            ) from None


class _Header(NamedTuple):
    """A row that names the columns, or might. `line` is its first line, and `end` the offset of the next row."""

    dialect: _Dialect
    names: list[str]
    line: int
    end: int

    @property
    def width(self) -> int:
        """Its cells that are not empty."""
        return sum(map(bool, self.names))

    @property
    def needed(self) -> int:
        """The cells that a row must have. Spreadsheets add empty ones at the ends of rows, and of the header."""
        return max(index for index, name in enumerate(self.names, 1) if name)


def chunks(file: InputFile, options: ReadOptions, target: int) -> Iterator[Chunk]:
    """Chunks that carry their rows' bytes."""
    step, limit = min(target, MAX_CARRIED), options.max_record_bytes
    with open_text(file, options) as stream:
        data = stream.read(_HEAD)
        ended = len(data) < _HEAD
        data += b"\n" if ended and not data.endswith(b"\n") else b""
        if (header := _find_header(file, options, data)) is None:
            if data.strip(b'\r\n\t ,;|"') or not ended:
                raise DataError(f"{file}: found no header among the first rows. Give its line in `header`.")
            return
        whole_rows = re.compile(b"(?:%s)*+" % header.dialect.row.pattern)
        above = line = data.count(b"\n", 0, header.end)
        data, span, quotes = data[header.end :], step, _StrayQuotes(header)
        while data or not ended:
            if len(data) < span and not ended:
                data += stream.read(span - len(data))
                ended = len(data) < span
                data += b"\n" if ended and data and not data.endswith(b"\n") else b""
            match = whole_rows.match(data, 0, span)
            if match and match.end():
                rows, data, span = match[0], data[match.end() :], step
                if options.quoting is None:
                    quotes.see(rows, line)
                yield Chunk(file, len(rows), partial(_read, rows, header, above, limit))
                above, line = 0, line + rows.count(b"\n")
            elif min(span, len(data)) > limit:
                raise DataError(f"{file}, line {line + 1}: {too_large(limit, _UNCLOSED)}")
            elif data and ended and span >= len(data):
                raise DataError(f"{file}, line {line + 1}: the file ends within this row. {_UNCLOSED}.")
            else:
                span = min(2 * span, limit + 1)
        quotes.require_none(file)


def _read(data: bytes, header: _Header, above: int, limit: int) -> Iterator[Record]:
    """A row bears the number of its first line. The file's first chunk also counts the lines `above` its rows."""
    for line, raw in header.dialect.rows(data):
        number = above + line
        yield Record(number, too_large(limit)) if len(raw) > limit else attempt(number, _decode, raw, header)
    yield Record(above + data.count(b"\n"), None)


def _decode(raw: bytes, header: _Header) -> dict[str, Any] | None:
    try:
        return _fields(header.dialect.cells(raw), header)
    except DataError as error:
        # A stray quote makes one row of many, and whoever skips it should know how much that is.
        if (count := raw.count(b"\n")) > 1 and not isinstance(error, LostRecordsError):
            raise DataError(f"{error} The row has {count:,} lines.") from None
        raise


def _fields(cells: list[str], header: _Header) -> dict[str, Any] | None:
    names = header.names
    if all(not cell or cell.isspace() for cell in cells):
        return None
    # Files that were joined with `cat` have their header again.
    if header.line and len(names) > 1 and [cell.strip() for cell in cells] == names:
        return None
    if len(cells) < (width := header.needed) or any(cell.strip() for cell in cells[len(names) :]):
        raise DataError(
            f"found {len(cells)} cells, expected {width}: {', '.join(names[:width])[:200]}. Put a cell that holds "
            f"{header.dialect.delimiter!r} or a line end in double quotes, or set `delimiter`."
        )
    # A column with no name is pandas's index or a spreadsheet's margin, unless it holds more than a number.
    return {
        name or f"Unnamed: {index}": cell
        for index, (name, cell) in enumerate(zip(names, cells, strict=False))
        if name or cell.strip("0123456789 \t\r")
    }


def _find_header(file: InputFile, options: ReadOptions, head: bytes) -> _Header | None:
    """The header among the first rows, or None if all are empty."""
    usual = "\t" if file.format == "tsv" else ","
    hint = re.match(rb'"?sep=([ -~\t])"?\r?\n', head, re.IGNORECASE)
    given = options.delimiter or (hint[1].decode() if hint else None)
    dialects = [_Dialect(one, options.quoting is not False) for one in dict.fromkeys(given or usual + ",;\t|")]
    if isinstance(options.header, tuple):
        dialect = replace(dialects[0], crlf=head.endswith(b"\r", 0, head.find(b"\n")))
        return _checked(file, _Header(dialect, list(options.header), 0, hint.end() if hint else 0), b"")
    count = options.header or _SEARCHED_ROWS
    # Rows in the order of the file; of one row's readings, the usual delimiter's comes first.
    rows = sorted((row for dialect in dialects for row in _rows(dialect, head, count)), key=lambda row: row.line)
    rows = [row for row in rows if not (hint and row.line == 1)]
    if options.header is not None:
        rows = [row for row in rows if row.line == options.header]
        if not rows:
            raise DataError(f"{file}: found no row that begins at line {options.header}. Check `header`.")
    if not rows:
        return None
    header = _named(file, rows, options) or max(
        (row for row in rows if row.line == rows[0].line), key=lambda row: row.width
    )
    return _checked(file, header, head)


def _rows(dialect: _Dialect, head: bytes, count: int) -> Iterator[_Header]:
    end = 0
    for line, raw in islice(dialect.rows(head), count):
        end += len(raw)
        pieces = raw.split(dialect.delimiter.encode())[1:]
        padded = bool(pieces) and all(piece.startswith(b" ") for piece in pieces)
        own = replace(dialect, padded=padded, crlf=raw.endswith(b"\r\n"))
        try:
            # A title in another encoding is no reason to stop; the header itself is checked later.
            names = [name.strip() for name in own.cells(raw.decode(errors="replace").encode())]
        except DataError:
            continue
        if any(names):
            yield _Header(own, names, line, end)


def _named(file: InputFile, rows: list[_Header], options: ReadOptions) -> _Header | None:
    """The first row that has a column which some layout or `columns` names. What is above it is a title."""
    own = {folded(name) for name in getattr(options, "columns", {}).values()}
    wanted = own | {folded(name) for name in KNOWN_COLUMNS}

    def hits(row: _Header) -> set[str]:
        return wanted.intersection(map(folded, row.names))

    named = [row for row in rows if hits(row)]
    if not named:
        return None
    header = max((row for row in named if row.line == named[0].line), key=lambda row: len(hits(row)))
    if header.width == 1:
        # A title may be the one word "Text".
        header = next((row for row in named if row.width > 1 and _fits(row, rows)), header)
    rivals = [
        row
        for row in rows
        if row.line < header.line and row.dialect.delimiter == header.dialect.delimiter and row.width >= header.width
    ]
    if rivals and header.width > 1 and len(hits(header)) == 1 and not own & hits(header):
        raise DataError(
            f"{file}: the header may be line {rivals[0].line}, {rivals[0].names[:4]}, or line {header.line}, "
            f"{header.names[:4]}. Give its line, as in `header: {header.line}`."
        )
    return header


def _fits(header: _Header, rows: list[_Header]) -> bool:
    """Whether its delimiter cuts most rows below it into as many cells as it has."""
    below = [row for row in rows if row.line > header.line and row.dialect.delimiter == header.dialect.delimiter]
    return 2 * sum(len(row.names) == len(header.names) for row in below) > len(below)


def _checked(file: InputFile, header: _Header, head: bytes) -> _Header:
    with located(f"{file}, line {header.line}" if header.line else f"{file}, `header`"):
        if any("\ufffd" in name for name in header.names):
            decode_text(head[: header.end])
        seen: set[str] = set()
        for name in filter(None, header.names):
            if name in seen:
                raise DataError(f"found the column {name[:80]!r} twice in the header. Rename one.")
            seen.add(name)
    return header


class _StrayQuotes:
    """Notices two stray quotes that make one cell of the rows between them, which is still valid CSV.

    It weighs a file's rows of several lines: those whose lines would each be a whole row, against the others.
    """

    def __init__(self, header: _Header) -> None:
        dialect, between = header.dialect, re.escape(header.dialect.delimiter).encode()
        self._dialect, self._widths = dialect, range(header.needed, len(header.names) + 1)
        self._one_line_rows = re.compile(b"(?:%s)*+" % dialect.row.pattern.replace(b'[^"]', b'[^"\\n]'))
        self._quoted_cell = re.compile(rb'(?<![^%s])"[^"]*+(?:""[^"]*+)*+"(?![^%s\r])' % (between, between))
        # A comma before a space is most likely prose.
        self._delimiter = re.compile(rb",(?! )" if dialect.delimiter == "," and not dialect.padded else between)
        self._needed_quotes = re.compile(rb'(?m)(?:^|%s)"[^"\n]*(?:%s[^"\n]*"|"")' % (between, between))
        self._suspects = self._others = self._first = self._lines = 0
        self._quotes_well = False
        # In one column any line would be a row. There the sign is a quote that a writer of CSV would have doubled.
        self._telling = header.needed > 1

    def see(self, rows: bytes, above: int) -> None:
        """Takes in whole rows, which have `above` lines before them."""
        at, self._quotes_well = 0, self._quotes_well or (b'"' in rows and bool(self._needed_quotes.search(rows)))
        while b'"' in rows and self._others < self._suspects + _CONVINCING:
            skipped = self._one_line_rows.match(rows, at)
            assert skipped
            self._telling = self._telling or re.search(rb'(?m)^[^"\n]++"', skipped[0]) is not None
            if (row := self._dialect.row.match(rows, skipped.end())) is None:
                return
            at, lines = row.end(), [line for line in row[0].split(b"\n") if line.strip()]
            if len(lines) > 1 and 4 * sum(map(self._is_row, lines)) >= 3 * len(lines):
                self._first = self._first or above + rows.count(b"\n", 0, row.start()) + 1
                self._suspects, self._lines = self._suspects + 1, self._lines + len(lines)
            else:
                self._others += 1

    def require_none(self, file: InputFile) -> None:
        """Once the whole file has been seen."""
        # Two lines may look like rows by chance, in a file whose writer shows that it knows how to quote.
        by_chance = self._quotes_well and self._lines == 2 * self._suspects
        if self._telling and self._suspects and self._suspects >= self._others and not by_chance:
            merged = "one row" if self._suspects == 1 else f"{self._suspects:,} rows"
            raise DataError(
                f"{file}, line {self._first}: a quote opens a cell that runs over lines which look like rows of their "
                f"own. In all, {self._lines:,} such lines would be read as {merged}. Set quoting: false if quotes are "
                "ordinary characters in this file, or quoting: true if its cells do hold those lines."
            )

    def _is_row(self, line: bytes) -> bool:
        return len(self._delimiter.findall(self._quoted_cell.sub(b"", line))) + 1 in self._widths
