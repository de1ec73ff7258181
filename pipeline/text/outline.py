"""Finds the answers of a plain chat with one render, from the outline of all chats that have the same roles.

A chat of stand-ins is rendered once for those roles, and its answers are found in the usual way. A chat whose text is
that outline with its own words in place of the stand-ins has its answers at the same places:

    outline     <user> _ <end> <assistant> _ <end>
    loss                                   `-----'
"""

import bisect
import itertools
import re
from typing import NamedTuple

from oneshape.records.conversation import Message
from oneshape.text.template import Template

STAND_IN = "zq{}outline"
_STAND_INS = re.compile(STAND_IN.format(r"(\d+)"))
# Half of a character, which no record may hold.
_EDGE = "\udfff"


class Outline(NamedTuple):
    """What a template writes around the messages of a chat.

    Attributes:
        around: The text before each message, and after the last.
        spans: For each range with a loss, its message, and the characters that it has before and after that.
    """

    around: list[str]
    spans: list[tuple[int, int, int]]

    @classmethod
    def of(cls, text: str, spans: list[tuple[int, int]], count: int) -> "Outline | None":
        """That of a chat of `count` stand-ins, if it has them in order, and one in each span."""
        found = list(_STAND_INS.finditer(text))
        if [int(match[1]) for match in found] != list(range(count)):
            return None
        starts, placed = [match.start() for match in found], []
        for start, stop in spans:
            index = bisect.bisect_left(starts, start)
            if bisect.bisect_left(starts, stop) != index + 1 or found[index].end() > stop:
                return None
            placed.append((index, starts[index] - start, stop - found[index].end()))
        return cls(_STAND_INS.split(text)[::2], placed)

    def spans_in(self, text: str, contents: list[str]) -> list[tuple[int, int]] | None:
        """The spans of a chat, if `text` is the outline with these contents, as they are or trimmed."""
        pieces = [""] * (2 * len(contents) + 1)
        pieces[::2], pieces[1::2] = self.around, contents
        if "".join(pieces) != text:
            pieces[1::2] = map(str.strip, contents)
            if "".join(pieces) != text:
                return None
        ends = list(itertools.accumulate(map(len, pieces)))
        return [(ends[2 * index] - before, ends[2 * index + 1] + after) for index, before, after in self.spans]


def with_blocks(template: Template, messages: list[Message]) -> tuple[str, set[tuple[int, int]]]:
    """A chat's text and its generation blocks, which may lie elsewhere than in the outline."""
    pieces = template.render(messages, brackets=(_EDGE, _EDGE)).split(_EDGE)
    edges = list(itertools.accumulate(map(len, pieces)))
    return "".join(pieces), set(zip(edges[::2], edges[1::2], strict=False))
