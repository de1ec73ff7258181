"""A family that is the sum of its parts."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, real_tokens, require
from oneshape.collators.needs import Needs
from oneshape.collators.parts.fields import Packed
from oneshape.collators.parts.media import is_empty
from oneshape.collators.parts.part import ColumnPart, Fields, Part, fill_parts
from oneshape.collators.parts.pixel_format import float_dtype
from oneshape.collators.parts.tokens import Tokens
from oneshape.collators.pixels import normalized
from oneshape.collators.writing import InColumns
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Rows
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
class Composite(InColumns, Packed):
    """A family made of `tokens` and further `parts`. A subclass adds its options and lists the parts."""

    exact_needs = True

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
        needs = super().needs
        for part in self._listed:
            needs = part.declare(needs)
        own = {key: field for part in self._all if isinstance(part, ColumnPart) for key, field in part.columns.items()}
        columnar = self._all_in_columns
        if all(writer.exact_needs for writer in (self, *self._all)):
            return replace(needs, fields=own, columnar=columnar)
        # A user's code may make these of something else, such as a class's name, so it gets them as they are.
        raw = tuple(key for key in own if key not in needs.fields)
        return replace(needs, fields=own if columnar else needs.fields, columns=raw, columnar=columnar)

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

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        return fill_parts(self._all, rows, batch, self._row_arrays)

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
        shortened = shorten(self, [example])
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
    def _all_in_columns(self) -> bool:
        return all(isinstance(part, ColumnPart) for part in self._all)


def item_spans(
    ids: np.ndarray, places: Iterable[np.ndarray], markers: Iterable[tuple[int | None, int | None]]
) -> list[slice]:
    """The ranges of media items, widened over their markers. Tiles of one image touch, and so become one range."""
    bounds: list[list[int]] = []
    for start, stop in sorted((int(item.min()), int(item.max()) + 1) for item in places if len(item)):
        if bounds and start <= bounds[-1][1]:
            bounds[-1][1] = max(bounds[-1][1], stop)
        else:
            bounds.append([start, stop])
    for opening, closing in markers:
        for bound in bounds:
            if bound[0] > 0 and ids[bound[0] - 1] == opening:
                bound[0] -= 1
            if bound[1] < len(ids) and ids[bound[1]] == closing:
                bound[1] += 1
    return [slice(start, stop) for start, stop in bounds]


def shorten(family: Composite, sides: Sequence[Example]) -> list[Example] | None:
    """Sides that each fit a row and have a loss, or None. They share their media, and lose the same items.

    Cutting the tail comes first, since every token that stays then keeps its whole context.
    """
    while True:
        heads = [_head(family, side) for side in sides]
        real = [head for head in heads if head is not None and family.loss_tokens(head)]
        if len(real) == len(sides) and not any(_excess(family, head) for head in real):
            return real
        spans = family.spans(sides[0])
        # An answer about media that is all gone would teach the model to make things up.
        if len(spans) < 2:
            return None
        item = _item_to_remove(family, sides[0], spans)
        sides = [_without(family, side, family.spans(side)[item]) for side in sides]


def _head(family: Composite, example: Example) -> Example | None:
    stop, segments = family.budget["tokens"], family.budget.get("segments")
    if segments and "segment_ids" in example:
        stop = min(stop, int(np.count_nonzero(example["segment_ids"] <= segments)))
    stop = next((span.start for span in family.spans(example) if span.start < stop < span.stop), stop)
    return family.select(example, np.arange(len(example["input_ids"])) < stop) if stop else None


def _item_to_remove(family: Composite, example: Example, spans: Sequence[slice]) -> int:
    """The last item that counts against an exceeded media budget, or else the last of all."""
    size, over = family.size(example), _excess(family, example) - {"tokens", "segments"}
    for index in reversed(range(len(spans)) if over else ()):
        rest = family.size(_without(family, example, spans[index]))
        if any(rest[name] < size[name] for name in over):
            return index
    return len(spans) - 1


def _without(family: Composite, example: Example, span: slice) -> Example:
    keep = np.ones(len(example["input_ids"]), bool)
    keep[span] = False
    return family.select(example, keep)


def _excess(family: Composite, example: Example) -> set[str]:
    size = family.size(example)
    return {name for name, limit in family.budget.items() if size.get(name, 0) > limit}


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
