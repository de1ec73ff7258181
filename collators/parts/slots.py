"""A fixed number of slots a row, for media items or for one value of each example."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from oneshape.collators.inputs import as_array, cell_array, exactly, require, unbatched
from oneshape.collators.needs import Field, Needs
from oneshape.collators.parts.part import ColumnPart, Fields, Part
from oneshape.collators.parts.pixel_format import Bytes, PixelDtype, as_bytes, channels_at, declare_pixels
from oneshape.collators.pixels import Normalization
from oneshape.collators.writing import require_room
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Rows
from oneshape.core.spec import ArraySpec, Batch


def float_dtype(name: str) -> np.dtype:
    """The NumPy dtype of that name."""
    if name != "bfloat16":
        return np.dtype(name)
    # This import takes up to a second, which every worker for text would pay.
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def is_empty(value: Any) -> bool:
    """Whether a media field holds no item."""
    return value is None or (hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and len(value) == 0)


class Media(Part, ABC):
    """A part that holds media items, for which `Placeholders` can find the tokens."""

    @abstractmethod
    def features(self, example: Example) -> list[int]:
        """For each of the example's items, the number of features that the model's encoder makes of it."""

    @abstractmethod
    def take(self, example: Example, items: np.ndarray) -> Fields:
        """The part's fields with only the items in the bool array `items`."""

    @property
    def stride(self) -> int | None:
        """The features that the encoder makes of a slot, full or not. None if items follow each other with no gap."""
        return None


@dataclass(frozen=True, kw_only=True)
class Slots(Media):
    """Items of one shape, `[k, *shape]` in an example, as `[count, *shape]` in a row. For 2 items and then 1:

        key     x0  x1  y0   0
        mask     1   1   1   0

    Args:
        key: The field of an example, which may be absent, and the array of a row.
        mask: The name of the bool array `[count]`.
        unit: The name of the budget, such as `images`.
        count: Slots in a row.
        shape: The shape of an item.
        dtype: The dtype of the row's array.
        features_per_item: The features that the encoder makes of an item.
        ragged: Whether items may be smaller than `shape`. They are then a list, and are padded at their far ends.
        normalization: The mean and the standard deviation of each channel, which `uint8` needs.
    """

    exact_needs = True

    key: str
    mask: str
    unit: str
    count: int
    shape: tuple[int, ...]
    dtype: PixelDtype = "float32"
    features_per_item: int = 1
    ragged: bool = False
    normalization: Normalization | None = None

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {
            self.key: ArraySpec((self.count, *self.shape), float_dtype(self.dtype)),
            self.mask: ArraySpec((self.count,), bool),
        } | (self._bytes.row_spec if self.dtype == "uint8" else {})

    @property
    def budget(self) -> dict[str, int]:
        return {self.unit: self.count}

    @property
    def stride(self) -> int | None:
        return self.features_per_item

    def declare(self, needs: Needs) -> Needs:
        return declare_pixels(needs, self.key, self.dtype, self.normalization)

    def convert(self, example: Example) -> Fields:
        value = example.get(self.key)
        items: Any
        if is_empty(value):
            items = np.zeros((0, *self.shape), np.float32)
        elif isinstance(value, list | tuple):
            items = [as_array(item, self.key) for item in value]
        else:
            items = np.atleast_1d(unbatched(value, self.key, len(self.shape) + 1))
        for item in items:
            within = self.ragged and item.ndim == len(self.shape) and np.less_equal(item.shape, self.shape).all()
            if item.shape != self.shape and not within:
                raise DataError(
                    f"{self.key!r} has an item of shape {list(item.shape)}, expected a list of items of "
                    f"{'at most ' if self.ragged else ''}{list(self.shape)}. Resize it, or change the collator's size."
                )
        kept = partial(as_bytes, key=self.key) if self.dtype == "uint8" else np.asarray
        return {self.key: list(map(kept, items)) if self.ragged else kept(np.asarray(items))}

    def size(self, example: Example) -> dict[str, int]:
        return {self.unit: len(example[self.key])}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        for slot, item in enumerate(item for example in examples for item in example[self.key]):
            row[self.key][slot, ...][tuple(slice(size) for size in item.shape)] = item
            row[self.mask][slot] = True
        if self.dtype == "uint8":
            self._write_extent(self._bytes.write(row), examples)

    def features(self, example: Example) -> list[int]:
        return [self.features_per_item] * len(example[self.key])

    def take(self, example: Example, items: np.ndarray) -> Fields:
        held = example[self.key]
        return {self.key: [held[index] for index in np.flatnonzero(items)] if self.ragged else held[items]}

    def to_upstream(self, batch: Batch) -> Fields:
        return {self.key: batch[self.key][batch[self.mask]]} if batch[self.mask].any() else {}

    @property
    def _bytes(self) -> Bytes:
        extent = (self.count, len(self.shape)) if self.ragged else (1,)
        return Bytes(self.key, self.normalization, channels_at(1, 1 + len(self.shape)), extent)

    def _write_extent(self, extent: np.ndarray, examples: Sequence[Example]) -> None:
        shapes = [item.shape for example in examples for item in example[self.key]]
        if not self.ragged:
            extent[0] = len(shapes)
        elif shapes:
            extent[: len(shapes)] = shapes


@dataclass(frozen=True, kw_only=True)
class Values(ColumnPart):
    """One value of each example, such as a class or a score, as `[count, *value.shape]` in the examples' order.

    Args:
        key: The field of an example, and the array of a row.
        count: The most examples in a row. Another part must set that budget.
        value: The spec of one value.
        mask: The name of a bool array `[count]` that marks the real values, if one is wanted.
    """

    exact_needs = True

    key: str
    count: int
    value: ArraySpec
    mask: str | None = None

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        mask = {self.mask: ArraySpec((self.count,), bool)} if self.mask else {}
        return {self.key: self.value.stacked(self.count)} | mask

    @property
    def columns(self) -> dict[str, Field]:
        return {self.key: Field(self.value.dtype, self.value.shape)}

    def convert(self, example: Example) -> Fields:
        values = cell_array(require(example, self.key), self.key, self.value.shape)
        return {self.key: exactly(values, self.value.dtype, self.key)}

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        values, used = in_slots(rows.examples.stacked(self.key), rows.offsets, self.count, self.value)
        return {self.key: values} | ({self.mask: used} if self.mask else {})

    def to_upstream(self, batch: Batch) -> Fields:
        return {self.key: batch[self.key][batch[self.mask]]} if self.mask else {}


def write_items(row: Batch, keys: Iterable[str], examples: Sequence[Example]) -> None:
    """Writes the examples' values for each media item end to end."""
    for key in keys:
        values = np.concatenate([example[key] for example in examples])
        row[key][: len(values)] = values


def in_slots(values: np.ndarray, offsets: np.ndarray, count: int, value: ArraySpec) -> tuple[np.ndarray, np.ndarray]:
    """The values of each row's examples in `count` slots, and which slots those are."""
    held = offsets[1:] - offsets[:-1]
    require_room(held, "segments", count)
    used = np.arange(count) < held[:, None]
    slots = np.full((*used.shape, *value.shape), value.pad, value.dtype)
    slots[used] = values.reshape(-1, *value.shape)
    return slots, used
