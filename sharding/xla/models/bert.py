"""BERT and its kin: every token of an example sees all the others."""

import inspect
from typing import Any

import torch

from oneshape.sharding.xla.hooks import Arguments
from oneshape.sharding.xla.limits import refuse_masked
from oneshape.sharding.xla.model import Tensors, attention_mask
from oneshape.sharding.xla.registry import register_model
from oneshape.sharding.xla.text import layer_masks, text_arrays


@register_model("bert", "albert", "distilbert", "electra", "modernbert")
def inputs(model: Any, batch: Tensors) -> Arguments:
    ids, positions, segments = text_arrays(batch)
    causal = bool(getattr(model.config, "is_decoder", False))
    if causal:
        refuse_masked(model, batch)

    def mask(window: int | None) -> torch.Tensor:
        # ModernBERT's window is the greatest distance at which a token is still seen.
        return attention_mask(segments, causal=causal, window=window and window + 1)

    arguments = {
        "input_ids": ids,
        "position_ids": positions.long(),
        "attention_mask": layer_masks(model, mask, positions),
    }
    if "token_type_ids" in batch and "token_type_ids" in inspect.signature(model.forward).parameters:
        arguments["token_type_ids"] = batch["token_type_ids"].long()
    return arguments | ({"use_cache": False} if causal else {})


@register_model("roberta", "xlm-roberta", "camembert")
def roberta_inputs(model: Any, batch: Tensors) -> Arguments:
    """These count positions from the pad id on, and pass over any token that has that id."""
    (ids, _, segments), pad = text_arrays(batch), model.config.pad_token_id
    counted = (ids != pad) & (segments > 0)
    counts = (attention_mask(segments)[:, 0] & counted[:, None, :]).sum(-1)
    return inputs(model, batch) | {"position_ids": counts * counted + pad}
