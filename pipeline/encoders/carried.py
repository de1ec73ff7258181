"""The columns that a record carries beside its content: the family's fields, and those that the source keeps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oneshape.collators.inputs import cell_array
from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Field, Needs, unused_weights
from oneshape.config.roles import KNOWN_COLUMNS
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Column, Example, Ragged
from oneshape.encoders.base import Draft, Record
from oneshape.records import payload
from oneshape.records.cells import is_blank, opened, plain_name, unwrapped
from oneshape.records.marks import is_mark
from oneshape.records.notes import COLUMN, MISSING
from oneshape.records.unused import dropped

KEPT = "kept-columns"
"""The stored column that holds an example's kept columns, as MessagePack."""

_OF_EXAMPLES = ("input_ids", "labels", "attention_mask", "segment_ids", "position_ids", "seed", "source_ids")


class CarriedColumns:
    """Finds those columns in the records of one source.

    Args:
        needs: The family's.
        keep: The source's `keep_columns`.
        roles: The source's `columns`.
    """

    def __init__(self, needs: Needs, keep: Sequence[str], roles: Mapping[str, str | None]) -> None:
        self._needs, self._keep = needs, [name for name in keep if name not in needs.fields]
        for name in self._keep:
            if name in (*needs.arrays, *_OF_EXAMPLES) and name not in (needs.columns or ()):
                raise ConfigError(f"keep_columns: an example has a {name!r} of its own. Rename that column.")
        named = {plain_name(column) for column in roles.values()}
        own = {plain_name(name) for name in (*needs.fields, *(needs.columns or ()))}
        marks = {name for name in (*own, *map(plain_name, keep)) if is_mark(name)} - KNOWN_COLUMNS
        self._hidden = (own & KNOWN_COLUMNS | marks) - named
        self._named = [column for column in roles.values() if column is not None]
        self._paths = [column for column in self._named if "." in column]
        self._taken = {plain_name(name) for name in (*needs.fields, *(needs.columns or ()), *keep)}

    def content(self, record: Record) -> Record:
        """The record without its fields, so that one called `target` or `answer` is not taken for text to learn.

        It has a column for each dotted path in `columns`.
        """
        record = self.with_paths(record)
        return (
            {key: value for key, value in record.items() if plain_name(key) not in self._hidden}
            if self._hidden
            else record
        )

    def ignores(self, record: Record) -> bool:
        """Whether nothing of a record with these columns is carried, and no note depends on their values."""
        return not (self._taken or self._paths or WEIGHT in record or LOSS_WEIGHTS in record)

    def with_paths(self, record: Record) -> Record:
        """The record with a column for each dotted path in `columns`."""
        for path in self._paths:
            record = opened(record, path)
        return record

    def fields(self, record: Record, draft: Draft) -> dict[str, Any]:
        """The record's value for each field that it has, or None for an empty cell. The collator checks these."""
        cells = ((name, cell_of(record, name, ...)) for name in self._needs.fields)
        found = {name: None if _is_empty(cell) else cell for name, cell in cells if cell is not ...}
        for name, weights in draft.weights.items():
            if name in self._needs.fields:
                own = found.get(name)
                found[name] = weights if own is None else weights * cell_array(own, name, weights.shape)
        return found

    def kept(self, record: Record) -> dict[str, Any]:
        """The columns that stay as they are."""
        wanted = {name: cell for name in self._needs.columns or () if (cell := cell_of(record, name)) is not None}
        return wanted | {name: cell_of(record, name) for name in self._keep}

    def notes(self, record: Record, draft: Draft) -> list[str]:
        """What is noted of a record beside the draft's own notes."""
        notes = []
        if draft.weights and not draft.weights.keys() <= self._needs.fields.keys():
            notes += ["a message's weight counts only as 0 or not 0. To use it, set the collator's loss_weights: true."]
        if WEIGHT in record or LOSS_WEIGHTS in record:
            warning = unused_weights({key: record[key] for key in record if key not in self._keep}, self._needs)
            notes += [warning] if warning else []
        for name in self._keep:
            if cell_of(record, name, ...) is ...:
                notes.append(f"there is no column {name!r}, which keep_columns names, so its value is None.")
        for name in self._named:
            if cell_of(self.with_paths(record), name, ...) is ... and not _is_member(record, name):
                notes.append(MISSING + name)
        return notes

    def untaken(self, notes: Mapping[str, int]) -> dict[str, int]:
        """The notes, less those that call a column unused which is a field or is kept."""
        taken = [
            note.removeprefix(COLUMN)
            for note in notes
            if note.startswith(COLUMN) and plain_name(note.removeprefix(COLUMN)) in self._taken
        ]
        wrong = {COLUMN + name for name in taken} | {dropped(name, f"keep_columns: [{name}]") for name in taken}
        return {note: count for note, count in notes.items() if note not in wrong}


def cell_of(record: Record, name: str, default: Any = None) -> Any:
    """The value of a column, whatever the case and the separators in its name."""
    if name in record:
        return record[name]
    return next((value for key, value in record.items() if plain_name(key) == plain_name(name)), default)


def _is_member(record: Record, name: str) -> bool:
    """Whether a WebDataset sample has a member such as `007.NAME` or `007.NAME.npy`."""
    return "__key__" in record and any(f".{name}." in f"{member}." for member in record.get("files") or ())


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and is_blank(unwrapped(cell, "a field")))


def as_words(value: Any, field: Field) -> np.ndarray:
    """A field's values as the int32 that a store's column holds: their bits, in one word or two for each number."""
    flat = np.ascontiguousarray(value, field.dtype).reshape(-1)
    return flat.view(np.int32) if flat.itemsize >= 4 else flat.view(f"u{flat.itemsize}").astype(np.int32)


def words_each(field: Field) -> int:
    """The words that one value of a field takes."""
    return int(np.prod(field.shape)) * max(1, field.dtype.itemsize // 4)


def from_words(words: Ragged, field: Field) -> Column:
    """A field's column, from what `as_words` gave for each example."""
    bits = words.values if field.dtype.itemsize >= 4 else words.values.astype(f"u{field.dtype.itemsize}")
    values = bits.view(field.dtype).reshape(-1, *field.shape)
    whole = not field.per_token and words.lengths.all()
    return values if whole else Ragged(values, words.lengths // words_each(field))


def kept_words(kept: Example) -> np.ndarray:
    """Kept columns in words of 16 bits, which a store holds at that width. The first says whether the last is half."""
    data = payload.pack(kept)
    return np.frombuffer(bytes([len(data) % 2, 0]) + data + bytes(len(data) % 2), "<u2").astype(np.int32)


def kept_of(words: np.ndarray) -> dict[str, Any]:
    """The columns that `kept_words` was given."""
    data = words[1:].astype("<u2").tobytes()
    return payload.unpack(data[: len(data) - int(words[0])])
