"""Makes users' text safe to show: what would steer a terminal or reorder a line is spelled out instead."""

import re

_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters as escapes, such as `\\x1b`. Tabs and newlines stay."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """`printable`, with newlines spelled out too."""
    return printable(text).replace("\n", "\\n")


def table(rows: list[list[str]], left: int = 1) -> list[str]:
    """Indented lines with aligned columns: the first `left` to the left, and the rest to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True))]
        for row in cells
    )
    return [f"  {'  '.join(row)}".rstrip() for row in aligned]
