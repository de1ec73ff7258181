"""How a CSV file is written, and where its header is."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError, located
from oneshape.readers.chunk import InputFile
from oneshape.readers.streams import decode_text

_SEARCHED_ROWS = 50


@dataclass(frozen=True)
class CsvDialect:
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


class Header(NamedTuple):
    """A row that names the columns, or might. `line` is its first line, and `end` the offset of the next row."""

    dialect: CsvDialect
    names: list[str]
    line: int
    end: int

    @property
    def width(self) -> int:
        """Its cells that are not empty."""
        return sum(map(bool, self.names))


def find_header(file: InputFile, options: ReadOptions, head: bytes) -> Header | None:
    """The header among the first rows, or None if all are empty."""
    usual = "\t" if file.format == "tsv" else ","
    hint = re.match(rb'"?sep=([ -~\t])"?\r?\n', head, re.IGNORECASE)
    given = options.delimiter or (hint[1].decode() if hint else None)
    dialects = [CsvDialect(one, options.quoting) for one in dict.fromkeys(given or usual + ",;\t|")]
    if isinstance(options.header, tuple):
        first = Header(replace(dialects[0], crlf=_is_crlf(head)), list(options.header), 0, hint.end() if hint else 0)
        return _checked(file, first, b"")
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
    header = _named(file, rows, options) or max((row for row in rows if row.line == rows[0].line), key=_width)
    return _checked(file, header, head)


def _rows(dialect: CsvDialect, head: bytes, count: int) -> Iterator[Header]:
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
            yield Header(own, names, line, end)


def _named(file: InputFile, rows: list[Header], options: ReadOptions) -> Header | None:
    """The first row that has a column which some layout or `columns` names. What is above it is a title."""
    from oneshape.config.roles import KNOWN_COLUMNS

    own = {_folded(name) for name in getattr(options, "columns", {}).values()}
    wanted = own | {_folded(name) for name in KNOWN_COLUMNS}

    def hits(row: Header) -> set[str]:
        return wanted.intersection(map(_folded, row.names))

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


def _fits(header: Header, rows: list[Header]) -> bool:
    """Whether its delimiter cuts most rows below it into as many cells as it has."""
    below = [row for row in rows if row.line > header.line and row.dialect.delimiter == header.dialect.delimiter]
    return 2 * sum(len(row.names) == len(header.names) for row in below) > len(below)


def _checked(file: InputFile, header: Header, head: bytes) -> Header:
    with located(f"{file}, line {header.line}" if header.line else f"{file}, `header`"):
        if any("\ufffd" in name for name in header.names):
            decode_text(head[: header.end])
        seen: set[str] = set()
        for name in filter(None, header.names):
            if name in seen:
                raise DataError(f"found the column {name[:80]!r} twice in the header. Rename one.")
            seen.add(name)
    return header


def _is_crlf(head: bytes) -> bool:
    return head.endswith(b"\r", 0, head.find(b"\n"))


def _width(row: Header) -> int:
    return row.width


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()
