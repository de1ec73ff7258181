"""The marks with which data says what is to be learned: on a message, on a part of its text, or in a column."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneshape.config.roles import LOSS_MARKS, NO_LOSS_MARKS
from oneshape.core.errors import DataError
from oneshape.records.cells import as_list, as_object, as_structure, plain_name

DETAILS = ("train_detail", "train_details", "training_detail")
PIECES = "loss_pieces"
"""The key of a message whose text differs in weight: all of the text, as a list of (piece, weight)."""
MARKS = frozenset((*LOSS_MARKS, *NO_LOSS_MARKS))
_MASKED = {"loss", "label", "labels", "train", "target", "answer", "response", "completion", "assistant", "action"}
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def weight_of(item: Mapping[str, Any], default: Any = 1) -> Any:
    """The product of the marks on a message or a part. 0 is no loss."""
    if MARKS.isdisjoint(item):
        return default
    weight: float = 1
    for key, value in item.items():
        if key in MARKS and value is not None:
            weight *= (not _number(value, key)) if key in NO_LOSS_MARKS else _number(value, key)
    return weight


def has_loss(message: Mapping[str, Any]) -> bool:
    """Whether the marks leave anything of a message to be learned."""
    return any(weight for _, weight in message[PIECES]) if PIECES in message else bool(weight_of(message))


def is_mark(column: str) -> bool:
    """Whether a column's name says that it marks what is to be learned. `weight` is the collator's matter."""
    *words, last = (name := plain_name(column)).split("_")
    return (name in LOSS_MARKS and name != "weight") or (last in ("mask", "masks") and not _MASKED.isdisjoint(words))


def pieces_of(message: Mapping[str, Any], parts: list[tuple[str, float | None]]) -> list[tuple[str, float]] | None:
    """A message's `PIECES`, from the weights of its text parts or from axolotl's ranges. None if all weigh alike."""
    own = weight_of(message)
    pieces = [(text, own if weight is None else weight * (own or 1)) for text, weight in parts]
    if details := [each for key in DETAILS if key in message for each in as_list(message[key], key, "a list")]:
        pieces = _ranges("".join(text for text, _ in parts), details, own)
    pieces = [piece for piece in pieces if piece[0]]
    return pieces if any(weight != own for _, weight in pieces) else None


def with_marks(messages: list[dict[str, Any]], cell: Any, given: int) -> list[dict[str, Any]]:
    """The messages with the marks of a column, which has one for each message or one for each answer.

    The record had them as `given` messages, which is another number if some were merged or split.
    """
    marks = as_structure(cell, "loss_mask", "a list")
    marks = marks.tolist() if isinstance(marks, np.ndarray) else marks
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not isinstance(marks, list) or len(marks) not in {len(answers), len(messages)} - ({given} - {len(messages)}):
        raise DataError(
            f"loss_mask: found {reprlib.repr(marks)}, expected a value for each of the {len(messages)} messages or "
            f"{len(answers)} answers. Correct it, or leave it out with columns: {{loss_mask: null}}."
        )
    marked = list(messages)
    for index, mark in zip(range(len(messages)) if len(marks) == len(messages) else answers, marks, strict=True):
        message, weight = messages[index], _number(1 if mark is None else mark, "loss_mask")
        if weight != (message["role"] == "assistant"):
            marked[index] = message | {"weight": message.get("weight", 1) * weight}
            if PIECES in message:
                marked[index][PIECES] = [(text, own * weight) for text, own in message[PIECES]]
    return marked


def _ranges(text: str, details: list[Any], own: float) -> list[tuple[str, float]]:
    """`end_offset` is the last character. Text in no range has no loss if any range has one."""
    ranges = []
    for detail in details:
        given = as_object(detail, "train_detail", "a range")
        detail = {plain_name(key): value for key, value in given.items() if value is not None}
        start, last, weight = detail.get("begin_offset"), detail.get("end_offset"), weight_of(detail, None)
        if not (isinstance(start, int) and isinstance(last, int) and 0 <= start <= last) or weight is None:
            raise DataError(f"train_detail: found {reprlib.repr(given)}, expected begin_offset, end_offset and train.")
        ranges.append((start, last + 1, weight))
    rest, pieces, done = 0 if any(weight for *_, weight in ranges) else own, [], 0
    for start, stop, weight in sorted(ranges):
        if start < done or start >= len(text):
            raise DataError(f"train_detail: the range from {start} overlaps another or lies past the text. Correct it.")
        pieces += [(text[done:start], rest), (text[start:stop], weight)]
        done = stop
    return [*pieces, (text[done:], rest)]


def _number(value: Any, key: str) -> float:
    number = value
    if isinstance(value, str):
        word = value.strip().lower()
        number = float(word) if word.replace(".", "", 1).isdecimal() else _WORDS.get(word)
    if not isinstance(number, int | float) or not 0 <= number < 1e38:
        raise DataError(f"{key}: found {reprlib.repr(value)}, expected 0 for no loss, or a number above 0.")
    return number
