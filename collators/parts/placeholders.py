"""Ties media items to the tokens that stand for them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oneshape.collators.parts.part import Fields, Part
from oneshape.collators.parts.slots import Media, is_empty
from oneshape.collators.parts.tokens import token_spans, unpack
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch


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
