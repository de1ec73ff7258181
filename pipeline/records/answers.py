"""The columns of a record that has several answers: their list, and which of them is right."""

import reprlib
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oneshape.core.errors import DataError
from oneshape.records.cells import as_list, as_text, is_blank, unwrapped, without_nulls

SEVERAL = ("completions", "choices")
"""The roles that list answers, which are also the names of their record types."""
OF_RIGHT = ("right_answer", "completion", "label")
"""The roles that may say which choice is right. The first that a record has does."""


def listed(cell: Any, role: str) -> list[Any]:
    """The items of a list of answers."""
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    # tf.Example holds a string of JSON as a list of one.
    if isinstance(cell, list) and not (len(cell) == 1 and isinstance(cell[0], bytes) and cell[0].startswith(b"[")):
        return cell
    return as_list(cell, role, "a list of answers")


def read_choices(fields: Mapping[str, Any]) -> tuple[list[str], int]:
    """The text of each choice, and the index of the right one or -1. A choice may be `{label, text}`, as in ARC."""
    items = [each if isinstance(each, dict) else {"text": each} for each in listed(fields["choices"], "choices")]
    for item in map(without_nulls, items):
        if not {"text"} <= item.keys() <= {"text", "label"}:
            raise DataError(f"choices: found {reprlib.repr(item)}, expected text, or a text and a label. Correct it.")
    texts = [as_text(item["text"], "choices") for item in items]
    role = next((role for role in OF_RIGHT if not is_blank(fields.get(role))), None)
    return texts, _right(fields[role], role, texts, [str(item.get("label")) for item in items]) if role else -1


def _right(cell: Any, role: str, texts: Sequence[str], labels: Sequence[str]) -> int:
    cell = cell[0] if isinstance(cell, list | np.ndarray) and len(cell) == 1 else cell
    cell = cell.item() if isinstance(cell, np.generic) else unwrapped(cell, role)
    said = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
    if said in labels:
        return labels.index(said)
    places = {str(index): index for index in range(-1, len(texts))}
    places |= {letter: index for index, letter in enumerate(string.ascii_uppercase[: len(texts)])}
    place, spelled = (
        places.get(said.strip("().").upper()),
        [at for at, text in enumerate(texts) if text.strip() == said],
    )
    if place is not None and (not spelled or place in spelled or role != "completion" or not isinstance(cell, str)):
        return place
    if place is None and spelled:
        return spelled[0]
    if spelled:
        raise DataError(
            f"found the answer {said!r}, which is the text of choice {spelled[0]} and the place of choice {place}. If "
            "it is a place, set columns: {right_answer: NAME}; if it is a text, have a transform give its index."
        )
    raise DataError(
        f"found the answer {reprlib.repr(cell)}, expected an index from 0 to {len(texts) - 1}, a letter, or the text "
        "of a choice. Correct it; or if the source counts from 1, have a transform subtract that."
    )
