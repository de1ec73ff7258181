"""The columns that a record carries beside its content: the family's fields, and those that the source keeps."""

import re
import reprlib
from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from oneshape.collators.inputs import TOKEN_MASKS, cell_array, plain_weights
from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Field, Needs
from oneshape.config import SourceConfig
from oneshape.config.roles import COLUMN_ROLES, KEYS, KNOWN_COLUMNS
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Column, Example, Ragged
from oneshape.encoders.base import Draft, Record, attempt
from oneshape.records import payload
from oneshape.records.answers import listed
from oneshape.records.cells import as_structure, is_blank, is_harmless, key_name, opened, plain_name, unwrapped
from oneshape.records.marks import is_mark
from oneshape.records.notes import COLUMN, KEY, MISSING, UNREAD, EmptyError
from oneshape.records.record_types import OF_MESSAGES, left_out_keys
from oneshape.records.unused import UnreadError, word_of

KEPT = "kept-columns"
"""The stored column that holds an example's kept columns, as MessagePack."""

_OF_EXAMPLES = ("input_ids", "labels", "attention_mask", "segment_ids", "position_ids", "seed", "source_ids")
_WEIGHTS = {WEIGHT, *(side + LOSS_WEIGHTS for side in ("", "chosen_", "rejected_"))}
_CLAIMED = ("label", "documents", "reasoning")
"""The roles that a column does not have if it is a field, is kept or is read by `where`."""
_ABOVE_ONE = re.compile(r"[1-9][\d.]*")
"""Such a `weight` beside a plain document is metadata, as its other columns are, since it takes no loss away."""


class CarriedColumns:
    """Finds those columns in the records of one source, and refuses a record of which anything else goes unread."""

    def __init__(self, needs: Needs, source: SourceConfig) -> None:
        self._needs, self._keep = needs, [name for name in source.keep_columns if name not in needs.fields]
        for name in self._keep:
            if name in (*needs.arrays, *_OF_EXAMPLES) and name not in (needs.columns or ()):
                raise ConfigError(f"keep_columns: an example has a {name!r} of its own. Rename that column.")
        self._named = [column for column in source.columns.values() if column is not None]
        self._paths = [column for column in self._named if "." in column]
        self._picked = {plain_name(path.rsplit(".", n)[0]) for path in self._paths for n in range(path.count("."))}
        named = {*map(plain_name, self._named)}
        own = {plain_name(name) for name in (*needs.fields, *(needs.columns or ()))}
        self._carried = own | {*map(plain_name, source.keep_columns)}
        self._taken = self._carried | {*map(plain_name, source.where or ())}
        self._left_out = {plain_name(key) for key, column in source.columns.items() if column is None} - named
        claimed = {name for name in self._taken if is_mark(name) or COLUMN_ROLES.get(name) in _CLAIMED}
        self._hidden = (
            own & KNOWN_COLUMNS | {name for name in claimed if COLUMN_ROLES.get(name, "") not in TOKEN_MASKS}
        ) - named
        self._weights = _WEIGHTS - self._carried - self._left_out - named
        self._keys, self._any_key = left_out_keys(source.columns), source.allow_unrendered

    def content(self, record: Record) -> Record:
        """The record without its fields, so that one called `target` or `answer` is not taken for text to learn."""
        return _without(self.with_paths(record), self._hidden)

    def ignores(self, record: Record) -> bool:
        """Whether nothing of a record with these columns is carried, and no note depends on their values."""
        return not (self._carried or self._paths) and self._weights.isdisjoint(map(plain_name, record))

    def with_paths(self, record: Record) -> Record:
        """The record with a column for each dotted path in `columns`, and without those that it leaves out."""
        for path in self._paths:
            record = opened(record, path, self._picked)
        return _without(record, self._left_out)

    def check(self, record: Record, draft: Draft) -> Draft:
        """The draft with no loss where the record's weight is 0. Raises for what it neither uses nor may ignore."""
        places = self._unread(record, draft)
        if draft.weights and not draft.weights.keys() <= self._needs.fields.keys():
            places[OF_MESSAGES + WEIGHT] = "a message whose weight is neither 0 nor 1", ""
        labels = {} if self._weights.isdisjoint(map(plain_name, record)) else self._labels(record, draft, places)
        if places:
            raise UnreadError(places)
        if labels and draft.converted:
            return draft._replace(example={**(draft.example or {}), **labels}, payload=draft.payload | labels)
        return draft._replace(columns={**draft.columns, **labels}) if labels else draft

    def _labels(self, record: Record, draft: Draft, places: dict[str, Any]) -> dict[str, np.ndarray]:
        """The labels that weights of 0 change. `places` gets each column of other weights than 0 and 1."""
        if WEIGHT in self._weights and word_of(cell_of(record, WEIGHT)) in ("0", "0.0", "false"):
            raise EmptyError("the weight 0")
        arrays = draft.example if draft.converted and draft.example else draft.columns
        changed: dict[str, np.ndarray] = {}
        sides = [name.removesuffix("input_ids") for name in arrays if name.endswith("input_ids")] or [""]
        for name, side in product(sorted(self._weights), sides):
            if name not in (WEIGHT, side + LOSS_WEIGHTS) or is_blank(cell := cell_of(record, name)):
                continue
            if name == WEIGHT and draft.kind == "text" and _ABOVE_ONE.fullmatch(word_of(cell)):
                continue
            labels = arrays.get(side + "labels", arrays.get(side + "input_ids", [0]))
            try:
                if name != WEIGHT and not is_blank(mask := cell_of(record, side + "attention_mask")):
                    real = np.ravel(as_structure(mask, "attention_mask", "a list")) != 0
                    cell = cell_array(cell, name, real.shape)[real]
                labels = plain_weights({name: cell}, labels, side)
                changed |= {} if labels is None else {side + "labels": labels}
            except DataError:
                places[name] = f"the column {name!r} ({reprlib.repr(cell)})", ""
        return changed

    def _unread(self, record: Record, draft: Draft) -> dict[str, tuple[str, str]]:
        places = {}
        for note in sorted([note for note in draft.notes if note.startswith((UNREAD, KEY))]):
            if note.startswith(UNREAD):
                column, _, role = note.removeprefix(UNREAD).partition("\t")
                if plain_name(column) not in self._taken and plain_name(column) not in self._left_out:
                    cell = self.with_paths(record).get(column)
                    places[column] = f"the column {column!r}{'' if cell is None else f' ({reprlib.repr(cell)})'}", role
            elif not (self._any_key or is_harmless(key := note.removeprefix(KEY)) or key_name(key) in self._keys):
                names = [name for name, ours in KEYS.items() if ours == key] or [key]
                places[OF_MESSAGES + key] = f"the key {' or '.join(map(repr, names))} in a message", ""
        return places

    def fields(self, record: Record, draft: Draft) -> dict[str, Any]:
        """The record's value for each field that it has, or None for an empty cell. The collator checks these."""
        cells = ((name, cell_of(record, name, ...)) for name in self._needs.fields)
        found = {name: None if _is_empty(cell) else cell for name, cell in cells if cell is not ...}
        for name, weights in draft.weights.items():
            if name in self._needs.fields:
                own = found.get(name)
                found[name] = weights if own is None else weights * cell_array(own, name, weights.shape)
        return found

    def for_answers(self, record: Record, count: int) -> list[Record]:
        """The record once for each of its answers. A field of one number may have a list, with a value for each."""
        single = {
            plain_name(name) for name, field in self._needs.fields.items() if not (field.per_token or field.shape)
        }
        cells = {key: attempt(listed, cell, key) for key, cell in record.items() if plain_name(key) in single}
        lists = {key: items for key, items in cells.items() if isinstance(items, list) and len(items) == count}
        return [{**record, **{key: items[index] for key, items in lists.items()}} for index in range(count)]

    def kept(self, record: Record) -> dict[str, Any]:
        """The columns that stay as they are."""
        wanted = {name: cell for name in self._needs.columns or () if (cell := cell_of(record, name)) is not None}
        return wanted | {name: cell_of(record, name) for name in self._keep}

    def notes(self, record: Record) -> list[str]:
        """What is noted of a record beside the notes of its drafts."""
        notes = []
        for name in self._keep:
            if cell_of(record, name, ...) is ...:
                notes.append(f"there is no column {name!r}, which keep_columns names, so its value is None.")
        for name in self._named:
            if cell_of(self.with_paths(record), name, ...) is ... and not _is_member(record, name):
                notes.append(MISSING + name)
        return notes

    def untaken(self, notes: Mapping[str, int]) -> dict[str, int]:
        """The notes, less those that call a column unused which is a field, is kept or is read by `where`."""
        return {
            note: count
            for note, count in notes.items()
            if not note.startswith(UNREAD)
            and not (note.startswith(COLUMN) and plain_name(note.removeprefix(COLUMN)) in self._taken)
        }


def _without(record: Record, names: set[str]) -> Record:
    return {key: value for key, value in record.items() if plain_name(key) not in names} if names else record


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
