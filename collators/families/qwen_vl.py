"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and its MoE, and preference pairs for the first."""

from dataclasses import dataclass, replace
from functools import cached_property

from oneshape.collators.parts import Composite, MRope, Patches, Placeholders, PreferencePairs
from oneshape.collators.parts.grid_family import GridFamily, GridOptions
from oneshape.collators.parts.mrope import Rate
from oneshape.core.options import Positive, TokenId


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

    name = "qwen2vl"

    def placeholders(self, media: Patches) -> Placeholders:
        token_id = self.image_token_id if media.modality == "image" else self.video_token_id
        return Placeholders(key=f"{media.modality}_index", media=media, token_id=token_id, length=self.length)

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.vision_start_token_id, self.vision_end_token_id)]


@dataclass(frozen=True, kw_only=True)
class Qwen25VL(Qwen2VL):
    """As `qwen2vl`, but time follows the clock: `second_per_grid_ts` is how long a time slice lasts, by default 1.

    Args:
        tokens_per_second: Time positions in a second, from the checkpoint's `vision_config`.
    """

    name = "qwen2_5vl"

    tokens_per_second: Rate = 2

    @property
    def videos(self) -> Patches:
        return replace(super().videos, seconds="second_per_grid_ts", default_seconds=1)

    @property
    def positions(self) -> MRope:
        return replace(super().positions, rate=self.tokens_per_second)


@dataclass(frozen=True, kw_only=True)
class Qwen3VL(Qwen2VL):
    """As `qwen2vl`, but each time slice of a video is a run of its own: `<0.5 seconds> start <v> <v> end`."""

    name = "qwen3vl"

    patch_size: Positive = 16

    @property
    def positions(self) -> MRope:
        return replace(super().positions, separate_slices=True)


@dataclass(frozen=True, kw_only=True)
class Qwen2VLDPO(QwenTokenIds, GridOptions, PreferencePairs):
    """`qwen2vl` for pairs. Arrays over tokens get an axis of 2, chosen and rejected; a row holds the media once."""

    name = "qwen2vl_dpo"

    @cached_property
    def side(self) -> Composite:
        return self.side_like(Qwen2VL)
