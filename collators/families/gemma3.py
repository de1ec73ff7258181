"""Gemma 3: each image or crop is one tile, whose tokens see each other."""

from collections.abc import Sequence
from dataclasses import dataclass

from oneshape.collators.parts import Part
from oneshape.collators.parts.placeholders import TokenTypes
from oneshape.collators.parts.tiles import TileFamily
from oneshape.core.options import Positive, TokenId


@dataclass(frozen=True, kw_only=True)
class Gemma3(TileFamily):
    """What `Gemma3Processor` gives, with `labels`. `token_type_ids` is 1 for the placeholders.

    Args:
        image_token_id: `<image_soft_token>`.
        image_start_token_id: `<start_of_image>`, which `truncate` removes with its image.
        image_end_token_id: `<end_of_image>`, likewise.
    """

    name = "gemma3"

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
