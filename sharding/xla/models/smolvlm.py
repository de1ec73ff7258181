"""SmolVLM and Idefics3. Their own method drops the slots that are all zero, and reads masks back from the device."""

from functools import partial
from typing import Any

import torch

from oneshape.sharding.xla.hooks import Arguments, replaced
from oneshape.sharding.xla.merging import TILES, with_tiles
from oneshape.sharding.xla.model import Tensors
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.text import text_inputs


def _alone(model: Any, example: Tensors) -> Arguments:
    return {"pixel_values": example["pixel_values"][None]} if "pixel_values" in example else {}


@register_model("smolvlm", "idefics3", reads=TILES, alone=_alone)
def inputs(model: Any, batch: Tensors) -> Inputs:
    return with_tiles(model, batch, text_inputs(model, batch), _encode)


def _encode(model: Any, tiles: torch.Tensor) -> torch.Tensor:
    tower = model.base_model.vision_model
    with (
        replaced(tower, "forward", partial(_run_tower, tower)),
        replaced(tower.embeddings, "forward", partial(_embed, tower.embeddings)),
    ):
        return model.base_model.connector(tower(tiles))


def _run_tower(tower: Any, tiles: torch.Tensor) -> torch.Tensor:
    return tower.post_layernorm(tower.encoder(inputs_embeds=tower.embeddings(tiles)).last_hidden_state)


def _embed(layer: Any, tiles: torch.Tensor) -> torch.Tensor:
    patches, side = layer.patch_embedding(tiles), layer.num_patches_per_side
    # XLA has no bucketize, so this is done on the host. The stock layer's rounding decides some cells, and is kept.
    edges = torch.arange(1 / side, 1.0, 1 / side)
    rows, columns = (
        torch.bucketize(torch.arange(count) * (1.0 / torch.tensor(count)), edges, right=True)
        for count in patches.shape[2:]
    )
    cells = (rows[:, None] * side + columns).flatten().to(tiles.device)
    return patches.flatten(2).transpose(1, 2) + layer.position_embedding(cells)
