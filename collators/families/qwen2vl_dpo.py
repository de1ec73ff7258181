"""Preference pairs about images and videos, for Qwen2-VL."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from oneshape.collators.families.qwen2vl import Qwen2VL, QwenTokenIds
from oneshape.collators.parts import Composite, PreferencePairs
from oneshape.collators.parts.grid_family import GridOptions


@dataclass(frozen=True, kw_only=True)
class Qwen2VLDPO(QwenTokenIds, GridOptions, PreferencePairs):
    """`qwen2vl` for pairs. Arrays over tokens get an axis of 2, chosen and rejected; a row holds the media once."""

    name: ClassVar[str] = "qwen2vl_dpo"

    @cached_property
    def side(self) -> Composite:
        return self.side_like(Qwen2VL)
