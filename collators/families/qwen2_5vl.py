"""Qwen2.5-VL: the time position of a video follows the clock."""

from dataclasses import dataclass, replace
from typing import ClassVar

from oneshape.collators.families.qwen2vl import Qwen2VL
from oneshape.collators.parts import MRope, Patches
from oneshape.collators.parts.mrope import Rate


@dataclass(frozen=True, kw_only=True)
class Qwen25VL(Qwen2VL):
    """As `qwen2vl`, with `second_per_grid_ts`: the seconds that a time slice of each video lasts, by default 1.

    Args:
        tokens_per_second: Time positions in a second, from the checkpoint's `vision_config`.
    """

    name: ClassVar[str] = "qwen2_5vl"

    tokens_per_second: Rate = 2

    @property
    def videos(self) -> Patches:
        return replace(super().videos, seconds="second_per_grid_ts", default_seconds=1)

    @property
    def positions(self) -> MRope:
        return replace(super().positions, rate=self.tokens_per_second)
