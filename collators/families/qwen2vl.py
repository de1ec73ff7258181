"""Qwen2-VL, and the token ids that its successors keep."""

from dataclasses import dataclass
from typing import ClassVar

from oneshape.collators.parts import Patches, Placeholders
from oneshape.collators.parts.grid_family import GridFamily
from oneshape.core.options import TokenId


@dataclass(frozen=True, kw_only=True)
class QwenTokenIds:
    """The placeholders, and the markers that `truncate` removes with an item."""

    image_token_id: TokenId = 151655
    video_token_id: TokenId = 151656
    vision_start_token_id: TokenId = 151652
    vision_end_token_id: TokenId = 151653


@dataclass(frozen=True, kw_only=True)
class Qwen2VL(QwenTokenIds, GridFamily):
    """What `Qwen2VLProcessor` gives, with `labels`. A video is one run of tokens, and its time counts slices."""

    name: ClassVar[str] = "qwen2vl"

    def placeholders(self, media: Patches) -> Placeholders:
        token_id = self.image_token_id if media.modality == "image" else self.video_token_id
        return Placeholders(key=f"{media.modality}_index", media=media, token_id=token_id, length=self.length)

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.vision_start_token_id, self.vision_end_token_id)]
