"""Examples that are processed already: token ids with whatever further arrays their family takes."""

import re
from typing import Any

import numpy as np

from oneshape.core.errors import located
from oneshape.core.examples import Example
from oneshape.encoders.base import Context, Draft, Encoder, Record
from oneshape.encoders.chats import prompt_ids
from oneshape.media.files import members
from oneshape.records import payload
from oneshape.records.cells import as_structure, is_blank, without_nulls
from oneshape.records.notes import COLUMN, NO_CONTENT, TYPE, EmptyError
from oneshape.records.unused import beside_ids

_NPY = b"\x93NUMPY"
# Only a processed example has one of these.
_TELLING = ("input_ids", "chosen_input_ids", "input_ids_A", "prompt_ids", "input_features", "sequence_plan")
# Arrays of an example that have another name in a batch.
_ARRAYS = ("image_tensor_list", "image_indices", "audio_indices", "pixel_values", "image_grid_thw")
# What a processor says of its own work, and a collator works out anew.
_OF_PROCESSORS = re.compile(r"pixel|image|video|audio|patch|tile|crop|token_type|position|^(rows|cols)$")
_REMEMBERED = 256


class ProcessedEncoder(Encoder):
    """Stores what the collator converts a record to. An array may be a .npy file, by its path or by its bytes."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._collator, self._columns = context.collator, context.source.columns
        self._arrays = {*self.needs.arrays, *_ARRAYS}
        self._known: dict[tuple[str, ...], list[str]] = {}

    def takes(self, record: Record) -> bool:
        """Whether a record is of this form, where the source could hold files and text too."""
        fields = self._fields(record)
        side = fields.get("A_data")
        return any(key in fields for key in _TELLING) or (isinstance(side, dict) and "input_ids" in side)

    def references(self, record: Record) -> list[Any]:
        values = [value for key, value in self._fields(record).items() if self._is_array(key)]
        return [each for value in values for each in (value if _lists_files(value) else [value]) if _is_file(each)]

    def encode_record(self, record: Record, path: str) -> Draft:
        fields = self._fields(record)
        own = [value for key, value in fields.items() if key in _TELLING or self._is_array(key)]
        if all(map(is_blank, own or fields.values())):
            raise EmptyError(NO_CONTENT)
        for key, value in fields.items():
            with located(key):
                fields[key] = self._loaded(key, value, record, path)
        if self._collator.random:
            # The pipeline gives a new one each epoch, and the plan counts as if nothing were dropped.
            fields.pop("seed", None)
        converted = self._collator.convert(fields)
        stored = {key: _compact(converted[key]) for key in sorted(converted)}
        arrays = {key: value for key, value in stored.items() if isinstance(value, np.ndarray | list)}
        length = max((len(converted[key]) for key in converted if "input_ids" in key), default=0)
        unused = {key: fields[key] for key in self._unused(fields, converted)}
        notes = {TYPE + "processed example", *(COLUMN + key for key in unused)}
        if length:
            notes |= beside_ids({key: unused[key] for key in unused if not _OF_PROCESSORS.search(key)}, (), length)
        hashed, prompt = payload.key_of(arrays), _prompt_key(stored)
        return Draft({}, stored, converted, "processed", hashed, converted=True, notes=notes, prompt=prompt)

    def _unused(self, fields: dict[str, Any], converted: Example) -> list[str]:
        """The columns that the collator does not look at: it converts the record whatever they hold."""

        def is_unused(key: str) -> bool:
            try:
                self._collator.convert(fields | {key: object()})
            except Exception:  # A collator may be anyone's code.
                return False
            return True

        if (names := tuple(fields)) not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            # oneshape's own `convert` passes single values on as they are, for the tools to show.
            made = [key for key, value in converted.items() if self.needs.columns is not None or not np.isscalar(value)]
            own = {*made, *self._columns.values(), "seed", "files", "__key__"}
            self._known[names] = [key for key in fields if key not in own and is_unused(key)]
        return self._known[names]

    def _fields(self, record: Record) -> dict[str, Any]:
        fields = {key: value for key, value in record.items() if value is not None}
        # In a WebDataset sample, the member 007.pixel_values.npy is the field pixel_values.
        for name, data in members(record).items():
            if (suffix := name.rpartition("/")[2].partition(".")[2]).endswith(".npy"):
                fields[suffix.removesuffix(".npy")] = data
        renamed = {key: fields[column] for key, column in self._columns.items() if column in fields}
        return {key: value for key, value in fields.items() if key not in self._columns} | renamed

    def _is_array(self, key: str) -> bool:
        return key.removesuffix("_A").removesuffix("_B") in self._arrays

    def _loaded(self, key: str, value: Any, record: Record, path: str) -> Any:
        if self._is_array(key) and _is_file(value):
            return payload.read_array(self.files.read(value, record, path).data)
        if self._is_array(key) and _lists_files(value):
            return [self._loaded(key, each, record, path) for each in value]
        if isinstance(value, str) and value.startswith("[") and (self._is_array(key) or key in _TELLING):
            return as_structure(value, key, "a list of numbers")
        # Parquet gives each item of a plan a null for every key that another has.
        return without_nulls(value) if isinstance(value, list) and value and isinstance(value[0], dict) else value


def _prompt_key(example: Example) -> int | None:
    """The hash of the ids before the first loss and of the pixels and sound. Speech has only the latter."""
    if (ids := prompt_ids(example)) is None and ("input_ids" in example or "input_features" not in example):
        return None
    arrays = [each for value in example.values() for each in (value if isinstance(value, list) else [value])]
    media = [a for a in arrays if isinstance(a, np.ndarray) and a.ndim > 1 and a.size and a.dtype.kind not in "ib"]
    return payload.key_of(ids, media)


def _is_file(value: Any) -> bool:
    return (isinstance(value, str) and value.endswith(".npy")) or (isinstance(value, bytes) and value.startswith(_NPY))


def _lists_files(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_file(value[0])


def _compact(value: Any) -> Any:
    """JSON gives float64 for what was float32."""
    if isinstance(value, list):
        return [_compact(each) for each in value]
    if isinstance(value, np.ndarray) and value.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow = value.astype(np.float32)
        return narrow if np.array_equal(narrow, value) else value
    return value
