"""Supervised text with images of one size, as VITA trains on; also LLaVA-like models and SmolVLM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np

from oneshape.collators.inputs import IGNORE, as_array, require, unbatched
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.collators.needs import LimitOrZero, ProcessorFacts
from oneshape.collators.parts import Composite, Part, Placeholders, Slots, Tiles
from oneshape.collators.parts.media import Unused, is_empty
from oneshape.collators.parts.pixel_format import PixelOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example
from oneshape.core.options import Between, Positive

# Stands in for a negative placeholder while the ids are checked.
_SPARE = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Supervised(PixelOptions, Composite):
    """Text with up to three streams of `[k, 3, H, W]` images. A stream whose budget is 0 is left out.

    It serves any model with a fixed number of tokens for an image, and VITA's supervised data. Each stream becomes `[B,
    N, 3, H, W]`, with `image_mask`, `tile_mask` or `doclm_image_mask`. If text stands between an image's tiles, give
    the example `tiles_per_image`, so that truncation keeps them together.

    A negative placeholder stays in the batch, so replace it before the embedding lookup, as `packed_forward` does.

    Args:
        max_images: Slots for `images`.
        max_tiles: Slots for `pixel_values`, which may come with `image_flags`.
        max_doclm_images: Slots for `doclm_images`.
        image_size: The side of an image, or its height and width.
        image_token_id: The placeholder: of `pixel_values` if they have a budget, else of `images`. A negative one, such
            as LLaVA's -200, may also stand once for a whole image, and is then repeated.
        image_seq_length: Placeholders for each such image or tile.
    """

    name = "supervised"
    exact_needs = True

    max_images: LimitOrZero = 0
    max_tiles: LimitOrZero = 0
    max_doclm_images: LimitOrZero = 0
    image_size: Positive | tuple[Positive, Positive] = 448
    image_token_id: Annotated[int, Between(-(2**31), _SPARE)] | None = None
    image_seq_length: Positive = 256

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.max_images or self.max_tiles) and self.image_token_id is None:
            raise ConfigError("supervised: images need a placeholder, which ties them to the text. Set image_token_id.")

    @classmethod
    def from_processor(cls, given: Mapping[str, Any], processor: ProcessorFacts | None) -> dict[str, Any]:
        found = super().from_processor(given, processor)
        if "image_seq_length" in found and "max_images" not in given and isinstance(given.get("length"), int):
            found["max_tiles"] = max(1, given["length"] // (found["image_seq_length"] or 1))
        return found

    @property
    def parts(self) -> Sequence[Part]:
        streams = self._streams
        parts = [slots if slots.count else Unused(option=f"max_{slots.unit}", key=slots.key) for slots in streams]
        placed = streams[0] if self.max_tiles else streams[1]
        index = Placeholders(key="image_index", media=placed, token_id=self.image_token_id, length=self.length)
        return [*parts, index if placed.count else Unused(option="max_images", key="images", placeholders=index)]

    def convert(self, example: Example) -> Example:
        token = self.image_token_id
        if token is None or token >= 0:
            return super().convert(example)
        ids = unbatched(require(example, "input_ids"), "input_ids", 1)
        placed, fields = ids == token, {**example, "input_ids": np.where(ids == token, _SPARE, ids)}
        pixels: Any = example.get("pixel_values" if self.max_tiles else "images")
        if (
            example.get("labels") is not None
            and (labels := unbatched(example["labels"], "labels", 1)).shape == ids.shape
        ):
            fields["labels"] = np.where(placed, IGNORE, labels)
        if ids.ndim == 1 and not is_empty(pixels) and placed.sum() == len(pixels):
            fields |= self._repeated(fields, np.where(placed, self.image_seq_length, 1))
        converted = super(Supervised, self._with_spare_id).convert(fields)
        return {**converted, "input_ids": np.where(converted["input_ids"] == _SPARE, token, converted["input_ids"])}

    def truncate(self, example: Example) -> Example | None:
        for slots in self._streams[1 if self.max_tiles else 2 :]:
            if slots.count and len(example[slots.key]):
                raise DataError(
                    f"no placeholders say which tokens go with {slots.key!r}, so the example cannot be shortened. "
                    "Raise the budget or use overflow: drop."
                )
        return super().truncate(example)

    def _repeated(self, example: Example, counts: np.ndarray) -> Example:
        """The example's fields of tokens, with each value so many times."""
        if example.get("position_ids") is not None and counts.max() > 1:
            raise DataError("found 'position_ids' with placeholders that are not expanded yet. Leave them out.")
        fields = {}
        for key in ("input_ids", "labels", "attention_mask", "segment_ids", LOSS_WEIGHTS, *self.token_fields):
            if example.get(key) is not None:
                values = np.atleast_1d(as_array(example[key], key))
                values = values[0] if values.shape[:2] == (1, len(counts)) else values
                fields[key] = np.repeat(values, counts, axis=0) if len(values) == len(counts) else values
        return fields

    @cached_property
    def _with_spare_id(self) -> "Supervised":
        return replace(self, image_token_id=_SPARE)

    @property
    def _streams(self) -> tuple[Slots, Slots, Slots]:
        shape = (3, *self.image_size) if isinstance(self.image_size, tuple) else (3, self.image_size, self.image_size)
        features = self.image_seq_length
        pixels: dict[str, Any] = {"shape": shape, "dtype": self.pixel_dtype, "normalization": self.normalization}
        tiles = Tiles(count=self.max_tiles, features_per_item=features, **pixels)
        images = Slots(key="images", mask="image_mask", unit="images", count=self.max_images, **pixels)
        documents = replace(
            images, key="doclm_images", mask="doclm_image_mask", unit="doclm_images", count=self.max_doclm_images
        )
        return tiles, replace(images, features_per_item=features), documents
