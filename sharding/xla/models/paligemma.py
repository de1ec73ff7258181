"""PaliGemma and PaliGemma 2: an example's images and prompt see each other, and positions count from 1."""

from functools import partial
from typing import Any

import torch

from oneshape.collators.inputs import IGNORE
from oneshape.sharding.xla.block_masks import prefix_mask
from oneshape.sharding.xla.hooks import Arguments
from oneshape.sharding.xla.merging import TILES, image_features, merge_tiles, with_language_inputs
from oneshape.sharding.xla.model import Tensors, attention_mask, loss_targets
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.text import text_arrays, text_inputs


def _alone(model: Any, example: Tensors) -> Arguments:
    if "token_type_ids" in example:
        return {}
    return {"token_type_ids": (example["labels"] != IGNORE).cumsum(-1).clamp(max=1)}


@register_model("paligemma", reads=TILES, alone=_alone)
def inputs(model: Any, batch: Tensors) -> Inputs:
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
