"""How a prompt and an answer that are strings are put together, which is decided once for a whole source.

Each record says what it looks like. A batch goes by its own records until the source's decision is known, and the
shards in which a batch went wrong are then written again. So the decision depends on all records, and on nothing else.
"""

import re
from collections.abc import Callable, Mapping

from oneshape.encoders.base import Record
from oneshape.records.answers import SEVERAL, listed
from oneshape.records.cells import plain_name, unwrapped
from oneshape.records.reader import PROMPTED
from oneshape.records.record_types import Match

JOIN = "join:"
"""What begins the notes of this module. They go no further than a shard's description."""
CONTINUATION, QUESTION, CHAT, RENDERED = (JOIN + look for look in ("continuation", "question", "chat", "rendered"))
"""What a record looks like. A `CHAT` has a column, such as `system`, that only a chat has a place for."""
TAKEN_AS = {True: JOIN + "as continuations", False: JOIN + "as questions"}

_SAID = frozenset(("instruction", "prompt", "input", "completion", "chosen", "rejected"))
_CUE = re.compile(r"(\n[^\n]{1,24}:|<\S*assistant\S*>|\[/INST\])\Z", re.IGNORECASE)
"""A last line such as `Answer:`, or the header of an answer."""
_SMALL = re.compile(r"[a-z]+|.{0,32}=|(\S+ )?\S*\d\.?")
"""Such as `abc`, `2+2=` or `Double 4.`."""
_OPENING, _CLOSING = tuple("=([{/-_"), tuple(".,;:!?)]}")


def continues(looks: Mapping[str, int]) -> bool:
    """Whether records with these looks are continuations. Stray white space in some questions does not make them so."""
    return not looks.get(CHAT) and looks.get(CONTINUATION, 0) >= 9 * looks.get(QUESTION, 0)


class Joins:
    """Reads the strings of one source.

    Args:
        templated: Whether there is a chat template.
        is_rendered: Tells whether a text is a chat that a template has written.
        toy: Whether the tokenizer is a built-in one, for which `2+2=` and `4` are a continuation.
    """

    def __init__(self, *, templated: bool, is_rendered: Callable[[str], bool], toy: bool = False) -> None:
        self._templated, self._is_rendered, self._toy = templated, is_rendered, toy

    def look(self, record: Record, match: Match) -> str | None:
        """What a record looks like, or None if it has no strings to join."""
        if match.type not in PROMPTED:
            return None
        prompt, answers = _strings(record, match)
        spaced = prompt[-1:].isspace() or any(answer[:1].isspace() for answer in answers)
        if prompt.startswith(("<", "[")) and self._is_rendered(prompt + "".join(answers)):
            return RENDERED
        # A question may quote a dialogue in plain words, so such a prompt must also end where an answer begins.
        if (spaced or prompt.endswith(":")) and self._is_rendered(prompt):
            return RENDERED
        if self._templated and match.chat:
            return CHAT
        if not prompt:
            return None
        if spaced and self._templated and plain_name(match.columns.get("prompt", "")) == "question":
            return QUESTION if prompt.rstrip().endswith((".", "?", "!")) else CONTINUATION
        cued = prompt[-1] in ":>]" and _CUE.search(prompt[-32:])
        return CONTINUATION if spaced or cued or (self._toy and _SMALL.fullmatch(prompt)) else QUESTION

    def between(self, record: Record, match: Match, look: str | None, *, continuations: bool) -> str | None:
        """What comes between a record's prompt and its answer: nothing, a line break, or with None the template."""
        if look in (RENDERED, None) or (continuations and look == CONTINUATION):
            return ""
        if not continuations:
            return None if self._templated else "\n"
        # Even among continuations, no word is glued to another.
        prompt, answers = _strings(record, match)
        return "" if prompt.endswith(_OPENING) or any(answer.startswith(_CLOSING) for answer in answers) else "\n"


def _strings(record: Record, match: Match) -> tuple[str, list[str]]:
    """The prompt, with any `input` below it, and the answers. Messages count as empty."""
    texts = {}
    for role, column in match.columns.items():
        if role in _SAID:
            cell = record[column] if type(record[column]) is str else unwrapped(record[column], role)
            texts[role] = "" if isinstance(cell, list | tuple | dict) else str(cell)
    prompt, extra = texts.pop("prompt", ""), texts.pop("input", "")
    prompt = texts.pop("instruction", prompt)
    answers = list(texts.values())
    if match.type in SEVERAL:
        items = listed(record[match.columns[match.type]], match.type)
        cells = (unwrapped(item.get("text") if isinstance(item, dict) else item, match.type) for item in items)
        answers = [cell for cell in cells if isinstance(cell, str)]
    return f"{prompt}\n{extra}" if prompt and extra.strip() else prompt or extra, answers
