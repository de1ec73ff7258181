"""The models that make a fixed number of features of each image: LLaVA, InternVL, Gemma 3, SmolVLM, PaliGemma."""

from functools import partial
from typing import Any

import torch

from oneshape.collators.inputs import IGNORE
from oneshape.sharding.models.merging import TILES, image_features, merge_tiles, with_language_inputs, with_tiles
from oneshape.sharding.models.registry import Arguments, Inputs, register_model, replaced
from oneshape.sharding.models.text import text_arrays, text_inputs
from oneshape.sharding.packed.on_torch import Tensors, attention_mask, image_block_mask, loss_targets, prefix_mask


@register_model("llava", "internvl", reads=TILES)
def llava_inputs(model: Any, batch: Tensors) -> Inputs:
    """A causal language model, and an encoder whose own method has static shapes."""
    return with_tiles(model, batch, text_inputs(model, batch))


def _gemma3_alone(model: Any, example: Tensors) -> Arguments:
    return {"token_type_ids": (example["input_ids"] == model.config.image_token_id).long()}


@register_model("gemma3", reads=TILES, alone=_gemma3_alone)
def gemma3_inputs(model: Any, batch: Tensors) -> Inputs:
    """The tokens of an image see each other."""
    if "image_index" not in batch:
        return with_tiles(model, batch, text_inputs(model, batch))
    arguments = text_inputs(model, batch, partial(image_block_mask, batch["segment_ids"], batch["image_index"]))
    return with_tiles(model, batch, arguments)


def _smolvlm_alone(model: Any, example: Tensors) -> Arguments:
    return {"pixel_values": example["pixel_values"][None]} if "pixel_values" in example else {}


@register_model("smolvlm", "idefics3", reads=TILES, alone=_smolvlm_alone)
def smolvlm_inputs(model: Any, batch: Tensors) -> Inputs:
    """Their own method drops the slots that are all zero, and reads masks back from the device."""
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


def _paligemma_alone(model: Any, example: Tensors) -> Arguments:
    if "token_type_ids" in example:
        return {}
    return {"token_type_ids": (example["labels"] != IGNORE).cumsum(-1).clamp(max=1)}


@register_model("paligemma", reads=TILES, alone=_paligemma_alone)
def paligemma_inputs(model: Any, batch: Tensors) -> Inputs:
    """An example's images and prompt see each other, and positions count from 1."""
    _, positions, segments = text_arrays(batch)
    arguments = text_inputs(model, batch, partial(prefix_mask, segments, _prefix(batch, segments)))
    masks = arguments["attention_mask"]

    def change(given: Arguments) -> Arguments:
        embeddings = merge_tiles(model, batch, given["inputs_embeds"], image_features)
        return {"inputs_embeds": embeddings, "attention_mask": masks}

    # The model takes one mask only, and its language model one for each kind of layer.
    one = next(iter(masks.values())) if isinstance(masks, dict) else masks
    return with_language_inputs(model, arguments | {"position_ids": positions + 1, "attention_mask": one}, change)


def _prefix(batch: Tensors, segments: torch.Tensor) -> torch.Tensor:
    """The tokens of type 0, as the processor gives them, or else those before each example's first label."""
    if "token_type_ids" in batch:
        return batch["token_type_ids"] == 0
    predicts = loss_targets(batch) != IGNORE
    return (attention_mask(segments)[:, 0] & predicts[:, None, :]).sum(-1) == predicts.long()
