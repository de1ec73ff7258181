"""Notices two stray quotes that make one cell of the rows between them.

Such a file is valid CSV, and might be meant so. It is therefore read as it stands, with a warning.
"""

import logging
import re

from oneshape.readers.chunk import InputFile
from oneshape.readers.csv_dialect import Header

logger = logging.getLogger("oneshape")

_CONVINCING = 50


class StrayQuotes:
    """Weighs a file's rows of several lines: those whose lines would each be a whole row, against the others."""

    def __init__(self, header: Header) -> None:
        dialect, between = header.dialect, re.escape(header.dialect.delimiter).encode()
        self._dialect, self._widths = dialect, range(header.width, len(header.names) + 1)
        self._one_line_rows = re.compile(b"(?:%s)*+" % dialect.row.pattern.replace(b'[^"]', b'[^"\\n]'))
        self._quoted_cell = re.compile(rb'(?<![^%s])"[^"]*+(?:""[^"]*+)*+"(?![^%s\r])' % (between, between))
        # A comma before a space is most likely prose.
        self._delimiter = re.compile(rb",(?! )" if dialect.delimiter == "," and not dialect.padded else between)
        self._suspects = self._others = self._first = self._lines = 0
        # In one column any line would be a row. There the sign is a quote that a writer of CSV would have doubled.
        self._telling = header.width > 1

    def see(self, rows: bytes, above: int) -> None:
        """Takes in whole rows, which have `above` lines before them."""
        at = 0
        while self._dialect.quoting and b'"' in rows and self._others < self._suspects + _CONVINCING:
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

    def warn(self, file: InputFile) -> None:
        """Once the whole file has been seen."""
        if self._telling and self._suspects and self._suspects >= self._others:
            logger.warning(
                "%s, line %d: a quote opens a cell that runs over lines which look like rows of their own. In all, %s "
                "such lines are read as %s. If quotes are ordinary characters in this file, set quoting: false.",
                file,
                self._first,
                f"{self._lines:,}",
                "one row" if self._suspects == 1 else f"{self._suspects:,} rows",
            )

    def _is_row(self, line: bytes) -> bool:
        return len(self._delimiter.findall(self._quoted_cell.sub(b"", line))) + 1 in self._widths
