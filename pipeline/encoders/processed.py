"""Examples that are processed already: token ids with whatever further arrays their family takes."""

from typing import Any

import numpy as np

from oneshape.core.errors import located
from oneshape.encoders.base import Context, Draft, Encoder, Record
from oneshape.media.files import members
from oneshape.records import payload
from oneshape.records.cells import as_structure, without_nulls
from oneshape.records.notes import LAYOUT

_NPY = b"\x93NUMPY"
# Only a processed example has one of these.
_TELLING = ("input_ids", "chosen_input_ids", "input_ids_A", "prompt_ids", "input_features", "sequence_plan")
# Arrays of an example that have another name in a batch.
_ARRAYS = ("image_tensor_list", "image_indices", "audio_indices", "pixel_values", "image_grid_thw")


class ProcessedEncoder(Encoder):
    """Stores what the collator converts a record to. An array may be a .npy file, by its path or by its bytes."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._collator, self._columns = context.collator, context.source.columns
        self._arrays = {*self.needs.arrays, *_ARRAYS}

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
        for key, value in fields.items():
            with located(key):
                fields[key] = self._loaded(key, value, record, path)
        if self._collator.random:
            # The pipeline gives a new one each epoch, and the plan counts as if nothing were dropped.
            fields.pop("seed", None)
        converted = self._collator.convert(fields)
        stored = {key: _compact(converted[key]) for key in sorted(converted)}
        arrays = {key: value for key, value in stored.items() if isinstance(value, np.ndarray | list)}
        notes = {LAYOUT + "processed example"}
        return Draft({}, stored, converted, "processed", payload.key_of(arrays), converted=True, notes=notes)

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
