"""Media items in a fixed number of slots a row, and the tokens that stand for them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from oneshape.collators.inputs import as_array, unbatched
from oneshape.collators.needs import Needs
from oneshape.collators.parts.part import Fields, Part
from oneshape.collators.parts.pixel_format import Bytes, PixelDtype, as_bytes, channels_at, declare_pixels, float_dtype
from oneshape.collators.parts.tokens import token_spans, unpack
from oneshape.collators.pixels import Normalization
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch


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


def write_items(row: Batch, keys: Iterable[str], examples: Sequence[Example]) -> None:
    """Writes the examples' values for each media item end to end."""
    for key in keys:
        values = np.concatenate([example[key] for example in examples])
        row[key][: len(values)] = values


@dataclass(frozen=True, kw_only=True)
class Placeholders(Part):
    """The gather index: where each token's feature lies in the row's flattened encoder output. With 2 an image:

        input_ids    a  <i> <i>   b  <i> <i>  pad
        index       -1   0   1   -1   2   3   -1

    Args:
        key: The name of the index, such as `image_index`.
        media: The part that holds the items. It must come earlier among the family's parts.
        token_id: The placeholder.
        length: Tokens in a row.
    """

    exact_needs = True

    key: str
    media: Media
    token_id: int | None
    length: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {self.key: ArraySpec((self.length,), np.int32, pad=-1, sequence_axis=0)}

    def find(self, example: Example) -> np.ndarray:
        """The indices of the example's placeholders, in the order of the features."""
        return (example["input_ids"] == self.token_id).nonzero()[0]

    def convert(self, example: Example) -> Fields:
        found, features = len(self.find(example)), self.media.features(example)
        if found != sum(features):
            kind = self.key.removesuffix("_index")
            token = "" if self.token_id is None else f" (token {self.token_id})"
            raise DataError(
                f"found {found} {kind} placeholders{token}, expected {sum(features)} for the example's "
                f"{len(features)} {kind} item(s). Expand the placeholders with the processor that made the media, "
                "do not cut the tokens afterwards, and check the collator's token ids and sizes."
            )
        if "segment_ids" in example and any(np.ptp(example["segment_ids"][item]) for item in self.places(example)):
            raise DataError("found a media item whose placeholders lie in two documents, expected each in one.")
        return {}

    def places(self, example: Example) -> list[np.ndarray]:
        found, ends = self.find(example), itertools.accumulate(self.media.features(example), initial=0)
        return [found[start:stop] for start, stop in itertools.pairwise(ends)]

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        offset = 0
        for example, span in token_spans(examples):
            for item in self.places(example):
                row[self.key][span][item] = offset + np.arange(len(item))
                offset += self.media.stride or len(item)

    def select(self, example: Example, keep: np.ndarray) -> Fields:
        return self.media.take(example, np.array([keep[item].all() for item in self.places(example)], bool))


@dataclass(frozen=True, kw_only=True)
class Unused(Part):
    """Stands in for a kind of media whose budget is 0, and refuses an example that brings it or its placeholders."""

    exact_needs = True

    option: str
    key: str
    placeholders: Placeholders | None = None

    def convert(self, example: Example) -> Fields:
        if not is_empty(example.get(self.key)):
            raise DataError(f"found {self.key!r}, but {self.option} is 0. Set that option to what a row should hold.")
        if self.placeholders and (count := len(self.placeholders.find(example))):
            raise DataError(f"found {count} placeholders but no {self.key!r}. Add that field, and set {self.option}.")
        return {}


@dataclass(frozen=True, kw_only=True)
class TokenTypes(Part):
    """`key [length]` has the type of each id in `types`, and 0 for any other token and for padding."""

    key: str
    length: int
    types: Mapping[int, int]

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {self.key: ArraySpec((self.length,), np.int32, sequence_axis=0)}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        for example, span in token_spans(examples):
            for token, kind in self.types.items():
                row[self.key][span][example["input_ids"] == token] = kind

    def to_upstream(self, batch: Batch) -> Fields:
        return {self.key: unpack(batch[self.key], batch["segment_ids"])}
