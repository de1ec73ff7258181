"""Gemma 3: each image or crop is one tile, whose tokens see each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from oneshape.collators.parts import Composite, Part, Placeholders, Slots, Tiles
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.pixel_format import PixelOptions
from oneshape.collators.parts.token_types import TokenTypes
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class _Unflagged(Tiles):
    """`Tiles` without InternVL's flags."""

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {key: spec for key, spec in super().row_spec.items() if key != "image_flags"}

    def write(self, row: Batch, examples: Sequence) -> None:
        Slots.write(self, row, examples)

    def to_upstream(self, batch: Batch) -> Fields:
        return Slots.to_upstream(self, batch)


@dataclass(frozen=True, kw_only=True)
class SiglipFamily(PixelOptions, Composite):
    """Text with `pixel_values [k, 3, S, S]`, as Gemma 3 and PaliGemma take them.

    Args:
        max_tiles: Images and crops in a row. None is as many as its tokens can stand for.
        image_size: The side of an image.
        image_seq_length: Placeholders for each.
        image_token_id: The placeholder.
    """

    max_tiles: Positive | None = None
    image_size: Positive
    image_seq_length: Positive = 256
    image_token_id: TokenId

    @property
    def parts(self) -> Sequence[Part]:
        tiles = _Unflagged(
            count=self.max_tiles or max(1, self.length // self.image_seq_length),
            shape=(3, self.image_size, self.image_size),
            dtype=self.pixel_dtype,
            normalization=self.normalization,
            features_per_item=self.image_seq_length,
        )
        return [tiles, Placeholders(key="image_index", media=tiles, token_id=self.image_token_id, length=self.length)]


@dataclass(frozen=True, kw_only=True)
class Gemma3(SiglipFamily):
    """What `Gemma3Processor` gives, with `labels`. `token_type_ids` is 1 for the placeholders.

    Args:
        image_token_id: `<image_soft_token>`.
        image_start_token_id: `<start_of_image>`, which `truncate` removes with its image.
        image_end_token_id: `<end_of_image>`, likewise.
    """

    name: ClassVar[str] = "gemma3"

    image_size: Positive = 896
    image_token_id: TokenId = 262144
    image_start_token_id: TokenId = 255999
    image_end_token_id: TokenId = 256000

    @property
    def parts(self) -> Sequence[Part]:
        return [*super().parts, TokenTypes(key="token_type_ids", length=self.length, types={self.image_token_id: 1})]

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.image_start_token_id, self.image_end_token_id)]
