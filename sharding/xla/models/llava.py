"""LLaVA and InternVL: a causal language model, and an encoder of tiles whose own method has static shapes."""

from typing import Any

from oneshape.sharding.xla.merging import TILES, with_tiles
from oneshape.sharding.xla.model import Tensors
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.text import text_inputs


@register_model("llava", "internvl", reads=TILES)
def inputs(model: Any, batch: Tensors) -> Inputs:
    return with_tiles(model, batch, text_inputs(model, batch))
