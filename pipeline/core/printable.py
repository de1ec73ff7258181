"""Makes users' text safe to show: what would steer a terminal or reorder a line is spelled out instead."""

import logging
import re
from typing import Any, TextIO

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PASSWORD = re.compile(r"(?<=://)[^/\s:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"(https?://[^\s?]{1,2048})\?\S*[^\s.,:;'\")\]]", re.IGNORECASE)


def printable(text: str) -> str:
    """The text with control characters as escapes, such as `\\x1b`. Tabs and newlines stay."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """`printable`, with newlines spelled out too."""
    return printable(text).replace("\n", "\\n")


def safe_message(text: str) -> str:
    """An error or a warning, less the password and the query of any URL in it, which may be a signature.

    It is one line, so that a name in it cannot pose as another message, unless a colon ends a line to introduce more.
    """
    text = _QUERY.sub(r"\1", _PASSWORD.sub("", text))
    if text.isprintable():
        return text
    text = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
    return text if ":\n" in text else one_line(text)


def printable_record(record: logging.LogRecord) -> bool:
    """A filter for a logger, which lets every record pass with a safe message of one line."""
    if (safe := one_line(safe_message(message := record.getMessage()))) != message:
        record.msg, record.args = safe, ()
    return True


class PrintableStream:
    """A text stream that writes only what is printable, and what `own` matches: the program's own steering."""

    def __init__(self, stream: TextIO, own: str | None = None) -> None:
        self._stream, self._own = stream, own

    def write(self, text: str) -> int:
        pieces = re.split(f"({self._own})", text) if self._own else [text]
        self._stream.write("".join(piece if index % 2 else printable(piece) for index, piece in enumerate(pieces)))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def table(rows: list[list[str]], left: int = 1) -> list[str]:
    """Indented lines with aligned columns: the first `left` to the left, and the rest to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True))]
        for row in cells
    )
    return [f"  {'  '.join(row)}".rstrip() for row in aligned]
