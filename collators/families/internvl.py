"""InternVL: each image or frame is tiles of one size, and each tile a fixed number of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from oneshape.collators.inputs import IGNORE, require
from oneshape.collators.needs import Needs
from oneshape.collators.parts.fields import Carried
from oneshape.collators.parts.tiles import TileFamily
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec


@dataclass(frozen=True, kw_only=True)
class InternVL(TileFamily):
    """Text with `pixel_values [k, 3, S, S]`, and optionally `image_flags [k]`.

    Args:
        image_token_id: The placeholder, `<IMG_CONTEXT>`.
        image_start_token_id: `<img>`, which `truncate` removes with its image.
        image_end_token_id: `</img>`, likewise.
        label_dtype: If set, each example's `label` is given as `class_labels [max_segments]` of this dtype.
        num_labels: If set too, its `label_ids` are given instead, as `[max_segments, num_labels]`.
    """

    name = "internvl"
    _flags = True
    exact_needs = True

    image_size: Positive = 448
    image_token_id: TokenId = 151667
    image_start_token_id: TokenId = 151665
    image_end_token_id: TokenId = 151666
    label_dtype: Literal["int32", "float32"] | None = None
    num_labels: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_dtype and not self.max_segments:
            raise ConfigError("internvl: a value for each example needs a fixed number of slots. Set max_segments.")
        if self.num_labels and not self.label_dtype:
            raise ConfigError("internvl: found num_labels but no label_dtype. Set it to int32 or float32.")

    @property
    def needs(self) -> Needs:
        return replace(super().needs, columns=("label", "label_ids")) if self.label_dtype else super().needs

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.image_start_token_id, self.image_end_token_id)]

    def convert(self, example: Example) -> Example:
        if self.label_dtype and isinstance(example, Mapping) and "class_labels" not in example:
            example = {**example, "class_labels": require(example, "label_ids" if self.num_labels else "label")}
        return super().convert(example)

    @cached_property
    def _carried(self) -> Carried:
        carried = super()._carried
        if not self.label_dtype:
            return carried
        shape = (self.num_labels,) if self.num_labels else ()
        label = ArraySpec(shape, self.label_dtype, pad=IGNORE if self.label_dtype == "int32" else 0)
        return replace(carried, per_example={**carried.per_example, "class_labels": label}, mask="example_mask")
