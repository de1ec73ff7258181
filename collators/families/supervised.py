"""Supervised text with images of one size, as VITA trains on; also LLaVA-like models and SmolVLM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.examples import Example
from oneshape.collators.options import NonNegative, Positive, TokenId
from oneshape.collators.parts import Composite, Part, PixelDtype, Placeholders, Slots, Tiles
from oneshape.collators.parts.placeholders import Unused


@dataclass(frozen=True, kw_only=True)
class Supervised(Composite):
    """Text with up to three streams of `[k, 3, H, W]` images. A stream whose budget is 0 is left out.

    Args:
        max_images: Slots for `images`.
        max_tiles: Slots for `pixel_values`, which may come with `image_flags`.
        max_doclm_images: Slots for `doclm_images`.
        image_size: The side of an image, or its height and width.
        image_token_id: The placeholder: of `pixel_values` if they have a budget, else of `images`.
        image_seq_length: Placeholders for each such image or tile.
        pixel_dtype: The dtype of the images in a batch.
    """

    name: ClassVar[str] = "supervised"

    max_images: NonNegative = 0
    max_tiles: NonNegative = 0
    max_doclm_images: NonNegative = 0
    image_size: Positive | tuple[Positive, Positive] = 448
    image_token_id: TokenId | None = None
    image_seq_length: Positive = 256
    pixel_dtype: PixelDtype = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.max_images or self.max_tiles) and self.image_token_id is None:
            raise ConfigError("supervised: images need a placeholder, which ties them to the text. Set image_token_id.")

    @property
    def parts(self) -> Sequence[Part]:
        streams = self._streams
        parts = [slots if slots.count else Unused(option=f"max_{slots.unit}", key=slots.key) for slots in streams]
        placed = streams[0] if self.max_tiles else streams[1]
        index = Placeholders(key="image_index", media=placed, token_id=self.image_token_id, length=self.length)
        return [*parts, index if placed.count else Unused(option="max_images", key="images", placeholders=index)]

    def truncate(self, example: Example) -> Example | None:
        for slots in self._streams[1 if self.max_tiles else 2 :]:
            if slots.count and len(example[slots.key]):
                raise DataError(
                    f"no placeholders say which tokens go with {slots.key!r}, so the example cannot be shortened. "
                    "Raise the budget or use overflow: drop."
                )
        return super().truncate(example)

    @property
    def _streams(self) -> tuple[Slots, Slots, Slots]:
        shape = (3, *self.image_size) if isinstance(self.image_size, tuple) else (3, self.image_size, self.image_size)
        features, dtype = self.image_seq_length, self.pixel_dtype
        tiles = Tiles(count=self.max_tiles, shape=shape, dtype=dtype, features_per_item=features)
        images = Slots(key="images", mask="image_mask", unit="images", count=self.max_images, shape=shape, dtype=dtype)
        documents = replace(
            images, key="doclm_images", mask="doclm_image_mask", unit="doclm_images", count=self.max_doclm_images
        )
        return tiles, replace(images, features_per_item=features), documents
