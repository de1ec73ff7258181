"""Qwen3-VL and Qwen3-VL-MoE: timestamps in the text take the place of time positions."""

from dataclasses import dataclass, replace
from typing import ClassVar

from oneshape.collators.families.qwen2vl import Qwen2VL
from oneshape.collators.parts import MRope
from oneshape.core.options import Positive


@dataclass(frozen=True, kw_only=True)
class Qwen3VL(Qwen2VL):
    """As `qwen2vl`, but each time slice of a video is a run of its own: `<0.5 seconds> start <v> <v> end`."""

    name: ClassVar[str] = "qwen3vl"

    patch_size: Positive = 16

    @property
    def positions(self) -> MRope:
        return replace(super().positions, separate_slices=True)
