"""Gemma 3: the tokens of an image see each other."""

from functools import partial
from typing import Any

from oneshape.sharding.xla.block_masks import image_block_mask
from oneshape.sharding.xla.hooks import Arguments
from oneshape.sharding.xla.merging import TILES, with_tiles
from oneshape.sharding.xla.model import Tensors
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.text import text_inputs


def _alone(model: Any, example: Tensors) -> Arguments:
    return {"token_type_ids": (example["input_ids"] == model.config.image_token_id).long()}


@register_model("gemma3", reads=TILES, alone=_alone)
def inputs(model: Any, batch: Tensors) -> Inputs:
    if "image_index" not in batch:
        return with_tiles(model, batch, text_inputs(model, batch))
    arguments = text_inputs(model, batch, partial(image_block_mask, batch["segment_ids"], batch["image_index"]))
    return with_tiles(model, batch, arguments)
