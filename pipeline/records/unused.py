"""Names the columns that go unused although they seem to bear on what is learned."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oneshape.core.errors import DataError
from oneshape.records.cells import as_structure, is_blank, plain_name
from oneshape.records.content import Content
from oneshape.records.layouts import Match
from oneshape.records.marks import MARKS, is_mark
from oneshape.records.notes import COLUMN, Notes

_BAD = ("false", "bad", "undesirable", "rejected")


def note_dropped(record: Mapping[str, Any], doubtful: Mapping[str, str], content: Content, notes: Notes) -> None:
    """Warns of each of these columns, unless it only repeats the content or says to learn it."""
    whole = "\n".join(_strings(content))
    for column, way_out in doubtful.items():
        cell = record[column]
        if is_blank(cell) or (plain_name(column).endswith(("correct", *MARKS)) and _word(cell) in ("true", "1")):
            continue
        if isinstance(cell, str) and cell.startswith("[{") and cell not in whole:
            try:
                cell = as_structure(cell, column, "JSON")
            except DataError:
                cell = record[column]
        texts = list(_strings(cell))
        if not texts or not all(text.strip() in whole for text in texts):
            notes.add(dropped(column, way_out))


def with_mark_columns(record: Mapping[str, Any], match: Match) -> Match:
    """The match, with an unused column that takes the loss from some messages as its `loss_mask`.

    Raises for any other column that takes the loss from something.
    """
    for column in filter(is_mark, match.doubtful):
        cell = record[column]
        try:
            marks = np.asarray(as_structure(cell, column, "marks") if _word(cell) != "false" else False)
        except ValueError:
            continue
        # One number under `loss` is more likely a score.
        score = not marks.ndim and marks.dtype.kind == "f" and plain_name(column) == "loss"
        if marks.dtype.kind not in "biuf" or score or (marks == 1).all() or (not marks.ndim and marks):
            continue
        if match.layout == "messages" and marks.ndim and "loss_mask" not in match.columns:
            doubtful = {key: way_out for key, way_out in match.doubtful.items() if key != column}
            columns, unused = match.columns | {"loss_mask": column}, match.unused - {COLUMN + column}
            match = match._replace(columns=columns, unused=unused, doubtful=doubtful)
        elif not marks.all():
            raise DataError(
                f"the column {column!r} marks something as not to be learned, which cannot be followed here. If it has "
                f"a value for each token id, set columns: {{loss_mask: {column}}}; to ignore it, set that role to null."
            )
    return match


def dropped(column: str, way_out: str) -> str:
    """The warning about such a column."""
    return (
        f"the column {column!r} is not used, though it may bear on what is learned. Give it a role in `columns`, or "
        f"say that this is meant with {way_out}."
    )


def require_desirable(column: str, cell: Any, notes: Notes) -> None:
    """Raises for an answer that is labelled as one to avoid, as in data for KTO. A number may be a class instead."""
    ways_out = (
        "To give the label to your loss, list it in the collator's example_fields; to learn the answer all the same, "
        "set columns: {label: null}."
    )
    if (word := _word(cell)) in _BAD:
        raise DataError(f"found {column}: {word}, which marks the answer as undesirable. {ways_out}")
    if word in ("0", "0.0", "-1", "-1.0"):
        notes.add(f"the column {column!r} is 0 or -1, which may mark the answer as undesirable. {ways_out}")


def _word(cell: Any) -> str:
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip().lower()


def _strings(value: Any) -> Iterator[str]:
    """The texts in a content or a cell, without the names of roles and types."""
    if isinstance(value, str | bytes):
        yield value if isinstance(value, str) else value.decode(errors="replace")
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in ("role", "from", "type")])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
