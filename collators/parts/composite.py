"""A family that is the sum of its parts."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, real_tokens, require
from oneshape.collators.needs import Needs, is_stock
from oneshape.collators.parts.fields import WithFields
from oneshape.collators.parts.part import ColumnPart, Fields, Part
from oneshape.collators.parts.slots import float_dtype, is_empty
from oneshape.collators.parts.tokens import Tokens
from oneshape.collators.parts.truncation import item_spans, shorten
from oneshape.collators.pixels import normalized
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Rows
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch

# The fields under which examples bring media, each with the field that its files become once they are processed.
_MEDIA_FIELDS = {
    "images": "pixel_values",
    "videos": "pixel_values_videos",
    "audios": "input_features",
    "doclm_images": "",
    "pixel_values": "",
    "pixel_values_videos": "",
    "input_features": "",
}


@dataclass(frozen=True, kw_only=True)
class Composite(WithFields):
    """A family made of `tokens` and further `parts`. A subclass adds its options and lists the parts.

    Args:
        length: Tokens in a row.
        max_segments: The most examples in a row.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
    """

    length: Positive
    max_segments: Positive | None = None
    pad_id: TokenId = 0

    @property
    def tokens(self) -> Tokens:
        """The part that holds the text."""
        return Tokens(length=self.length, max_segments=self.max_segments, pad_id=self.pad_id)

    @property
    @abstractmethod
    def parts(self) -> Sequence[Part]:
        """The other parts, in the order in which they convert an example."""

    @property
    def markers(self) -> Iterable[tuple[int | None, int | None]]:
        """The ids that open and close a media item, which `truncate` removes with it."""
        return ()

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {key: spec for part in self._all for key, spec in part.row_spec.items()}

    @property
    def budget(self) -> dict[str, int]:
        return {name: limit for part in self._all for name, limit in part.budget.items()}

    @property
    def needs(self) -> Needs:
        usual = super().needs
        own = {key: field for part in self._all if isinstance(part, ColumnPart) for key, field in part.columns.items()}
        if usual.columns is None and all(is_stock(part, "convert") for part in self._all):
            return replace(usual, fields=own, columnar=self._in_columns and is_stock(self, "size", "fill", "truncate"))
        # A user's code may make these of something else, such as a class's name, so it gets them as they are.
        return replace(usual, columns=tuple(key for key in own if key not in usual.fields))

    def convert(self, example: Example) -> Example:
        require(example, "input_ids")
        fields = self.tokens.convert(example)
        if self._carried:
            fields |= self._carried.read(example, real_tokens(example, "segment_ids", "attention_mask"))
        # The parts must not see per-token fields from before the padding was removed.
        rest = {key: value for key, value in example.items() if key not in ("labels", "segment_ids")}
        for part in self._listed:
            fields |= part.convert(rest | fields)
        refuse_unread_media(example, fields, self.name)
        if "labels" not in fields:
            fields["labels"] = fields["input_ids"].copy()
            for item in self.places(fields):
                fields["labels"][item] = IGNORE
        return side_data(example) | fields | self._carried.masked(fields)

    def size(self, example: Example) -> dict[str, int]:
        return {name: size for part in self._all for name, size in part.size(example).items()}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        for part in self._all:
            part.write(row, examples)

    def fill_batch(self, rows: Rows) -> Batch:
        if not self._in_columns:
            return super().fill_batch(rows)
        batch: Batch = {}
        for part in self._all:
            batch |= part.fill_batch(rows, batch)  # type: ignore[attr-defined]
        return batch

    def loss_tokens(self, example: Example) -> int:
        return int(np.count_nonzero(self.tokens.labels(example) != IGNORE))

    def places(self, example: Example) -> list[np.ndarray]:
        """For each of a converted example's media items, the indices of its placeholders."""
        return [item for part in self._listed for item in part.places(example)]

    def spans(self, example: Example) -> list[slice]:
        """The token ranges that are kept or removed as a whole: media items with their markers, in order."""
        return item_spans(example["input_ids"], self.places(example), self.markers)

    def select(self, example: Example, keep: np.ndarray) -> Example:
        """A converted example with only the tokens in the bool array `keep`, and the media that those stand for."""
        return {**example, **{key: value for part in self._all for key, value in part.select(example, keep).items()}}

    def truncate(self, example: Example) -> Example | None:
        """Cuts the tail, never inside a media item. While that is not enough, removes items, but not the last one."""
        shortened = shorten(self, [example], lambda side: self.loss_tokens(side) > 0)
        return shortened[0] if shortened else None

    def to_upstream(self, batch: Mapping[str, Any]) -> Fields:
        """A batch as the family's own training code lays it out: one example a row, and only the real media.

        The shapes vary, so this is for stock models and for checks. It gives tensors for tensors, else NumPy arrays.
        """
        arrays = host_arrays(batch)
        return like(batch, {key: value for part in self._all for key, value in part.to_upstream(arrays).items()})

    def _takes_raw_weights(self, key: str) -> bool:
        return key in self.token_fields

    @cached_property
    def _all(self) -> list[Part]:
        return [self.tokens, *([self._carried] if self._carried else []), *self._listed]

    @cached_property
    def _listed(self) -> Sequence[Part]:
        return self.parts

    @cached_property
    def _in_columns(self) -> bool:
        """Whether its parts can fill a batch at once, with no code of the user's passed over."""
        members = ("row_spec", "budget", "write")
        parts = (isinstance(part, ColumnPart) and is_stock(part, *members, "size") for part in self._all)
        return is_stock(self, *members) and all(parts)


def side_data(example: Example) -> Fields:
    """The fields that stay on a converted example though no array holds them: texts, paths, flags and numbers."""
    return {key: value for key, value in example.items() if isinstance(value, int | float) or _is_text(value)}


def refuse_unread_media(example: Example, fields: Fields, family: str) -> None:
    """Raises if the example brings media that is not among the converted `fields`, and so would be lost."""
    for key, processed in _MEDIA_FIELDS.items():
        if key not in fields and not is_empty(example.get(key)) and is_empty(fields.get(processed)):
            advice = f" If it takes them, process them into {processed!r} first." if processed else ""
            raise DataError(
                f"found {key!r}, for which this {family} collator has no place. Set a budget for that kind of media, "
                f"choose another family, or remove the field.{advice}"
            )


def host_arrays(batch: Mapping[str, Any]) -> Batch:
    """A batch of NumPy arrays, JAX arrays or tensors as NumPy arrays, with any pixels normalised."""
    arrays = {}
    for key, value in batch.items():
        if str(value.dtype) == "torch.bfloat16":
            arrays[key] = value.detach().cpu().float().numpy().astype(float_dtype("bfloat16"))
        else:
            arrays[key] = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    # What normalised them stays, for those who pick a batch's arrays by its spec.
    return arrays | normalized(arrays)


def like(batch: Mapping[str, Any], fields: Fields) -> Fields:
    """`fields` with the int64 that upstream code expects, as tensors if `batch` holds tensors."""
    tensors = any(hasattr(value, "detach") for value in batch.values())
    return {key: _upstream_value(value, tensors) for key, value in fields.items()}


def _upstream_value(value: Any, tensors: bool) -> Any:
    if isinstance(value, list):
        return [_upstream_value(item, tensors) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    array = value.astype(np.int64) if value.dtype == np.int32 else value
    if not tensors:
        return array
    import torch

    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16)
    return torch.tensor(array)


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_text, value))
    return isinstance(value, str | os.PathLike)
