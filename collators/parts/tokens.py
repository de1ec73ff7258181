"""The text of a row: ids, labels, positions, segment ids, and any other value that each token has."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oneshape.collators.base import Example
from oneshape.collators.errors import DataError
from oneshape.collators.inputs import IGNORE, as_array, require, token_fields
from oneshape.collators.parts.part import Fields, Part
from oneshape.collators.spec import ArraySpec, Batch

_TEXT = ("input_ids", "labels")


@dataclass(frozen=True, kw_only=True)
class Tokens(Part):
    """Packs `input_ids` and `labels`. For `a b c` and `d e`:

        input_ids       a    b    c    d    e   pad
        labels       -100    b    c -100    e  -100
        position_ids    0    1    2    0    1     0
        segment_ids     1    1    1    2    2     0

    An example's `attention_mask` or `segment_ids` marks padding with 0, and may number several documents 1, 2, ...

    Args:
        length: Tokens in a row.
        max_segments: The most documents in a row.
        pad_id: The id of unused places.
        positions: Whether to give `position_ids`. Those that an example brings are kept.
        shifted_labels: Whether the examples' labels are already aligned with the logits, and so stay as they are.
        fields: More fields with a value for each token, and the spec of one such value.
    """

    length: int
    max_segments: int | None = None
    pad_id: int = 0
    positions: bool = True
    shifted_labels: bool = False
    fields: Mapping[str, ArraySpec] = field(default_factory=dict)

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        pads = {"input_ids": self.pad_id, "labels": IGNORE, "position_ids": 0, "segment_ids": 0}
        if not self.positions:
            del pads["position_ids"]
        values = {key: ArraySpec((), np.int32, pad=pad) for key, pad in pads.items()} | dict(self.fields)
        return {
            key: ArraySpec((self.length, *value.shape), value.dtype, pad=value.pad, sequence_axis=0)
            for key, value in values.items()
        }

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens": self.length} | ({"segments": self.max_segments} if self.max_segments else {})

    def convert(self, example: Example) -> Fields:
        require(example, "input_ids")
        numbering = "attention_mask" if example.get("segment_ids") is None else "segment_ids"
        fields = token_fields({key: unbatched(example[key], key, 1) for key in _TEXT if example.get(key) is not None})
        count = len(fields["input_ids"])
        specs = dict(self.fields)
        if self.positions and example.get("position_ids") is not None:
            specs["position_ids"] = ArraySpec((), np.int32)
        for key, spec in specs.items():
            fields[key] = exactly(_per_token(example, key, (count, *spec.shape)), spec.dtype, key)
        if example.get(numbering) is None:
            return fields
        fields["segment_ids"] = _per_token(example, numbering, (count,))
        if not fields["segment_ids"].any():
            raise DataError(f"{numbering!r} is 0 for every token, expected at least one real token. Remove the record.")
        return self.select(fields, fields["segment_ids"] != 0)

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["input_ids"]), "segments": len(documents(example))}

    def labels(self, example: Example) -> np.ndarray:
        """The example's labels as a row holds them: nothing is predicted from the document before."""
        labels = np.array(example.get("labels", example["input_ids"]))
        if not self.shifted_labels:
            labels[[document.start for document in documents(example)]] = IGNORE
        return labels

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        segment = itertools.count(1)
        for example, span in token_spans(examples):
            row["input_ids"][span] = example["input_ids"]
            if "labels" in row:
                row["labels"][span] = self.labels(example)
            for key in self.fields:
                row[key][span] = example[key]
            for document in documents(example):
                row["segment_ids"][span][document] = next(segment)
                if self.positions:
                    row["position_ids"][span][document] = np.arange(document.stop - document.start)
            if self.positions and "position_ids" in example:
                row["position_ids"][span] = example["position_ids"]

    def select(self, example: Example, keep: np.ndarray) -> Fields:
        fields = {key: example[key][keep] for key in self.row_spec if key in example}
        if "segment_ids" in fields:
            numbers = fields["segment_ids"]
            fields["segment_ids"] = np.cumsum(np.append(True, numbers[1:] != numbers[:-1]), dtype=np.int32)
        return fields

    def to_upstream(self, batch: Batch) -> Fields:
        segments = batch["segment_ids"]
        arrays = {key: unpack(batch[key], segments, spec.pad) for key, spec in self.row_spec.items() if key in batch}
        arrays["attention_mask"] = arrays.pop("segment_ids") > 0
        arrays.pop("position_ids", None)
        return arrays


def documents(example: Example) -> list[slice]:
    """The token ranges of a converted example's documents. Most examples are one."""
    starts = (np.flatnonzero(np.diff(example["segment_ids"])) + 1).tolist() if "segment_ids" in example else []
    return [slice(a, b) for a, b in itertools.pairwise([0, *starts, len(example["input_ids"])])]


def token_spans(examples: Sequence[Example]) -> Iterator[tuple[Example, slice]]:
    """Each of a row's examples, with the range of the row that its tokens take."""
    start = 0
    for example in examples:
        stop = start + len(example["input_ids"])
        yield example, slice(start, stop)
        start = stop


def unpack(values: np.ndarray, segment_ids: np.ndarray, pad: float = 0) -> np.ndarray:
    """Packed `[B, L, ...]` as `[segments, longest, ...]`: one segment a row, padded on the right."""
    pieces = [
        row[segments == number]
        for row, segments in zip(values, segment_ids, strict=True)
        for number in range(1, segments.max() + 1)
    ]
    return stack_padded(pieces, ArraySpec(values.shape[2:], values.dtype, pad=pad))


def stack_padded(pieces: Sequence[np.ndarray], item: ArraySpec) -> np.ndarray:
    """Stacks runs of items, padding each to the longest."""
    stacked = item.stacked(max(map(len, pieces), default=0)).stacked(len(pieces)).empty()
    for row, piece in zip(stacked, pieces, strict=True):
        row[: len(piece)] = piece
    return stacked


def exactly(array: np.ndarray, dtype: np.dtype | type, key: str) -> np.ndarray:
    """`array` as `dtype`. Floats may lose precision, but no value may be rounded to a whole number or wrap round."""
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast.dtype.kind in "biu" and not np.array_equal(cast, array):
        raise DataError(f"{key!r} holds {array[cast != array].flat[0]}, expected values of type {cast.dtype}.")
    return cast


def unbatched(value: Any, key: str, ndim: int) -> np.ndarray:
    """`value` as an array, less the batch axis of 1 that a processor puts in front of `ndim` axes."""
    array = as_array(value, key)
    return array[0] if array.ndim == ndim + 1 and len(array) == 1 else array


def _per_token(example: Example, key: str, shape: tuple[int, ...]) -> np.ndarray:
    array = unbatched(require(example, key), key, len(shape))
    if array.shape != shape:
        raise DataError(f"{key!r} has shape {list(array.shape)}, expected {list(shape)}: one value for each token.")
    return array
