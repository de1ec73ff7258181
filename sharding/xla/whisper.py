"""The arguments with which a stock Whisper compiles once on torch_xla."""

from typing import Any

import torch

from oneshape.core.errors import DataError
from oneshape.sharding.xla.model import Tensors, attention_mask, stock_model

_KEYS = ("input_features", "decoder_input_ids", "decoder_attention_mask")


def whisper_inputs(batch: Tensors, model: torch.nn.Module) -> dict[str, Any]:
    """`input_features`, `decoder_input_ids`, `use_cache=False` and a `[B, 1, L, L]` `decoder_attention_mask`.

    Given a 2-D mask or none, transformers reads values back from the device to build its own, which splits the step
    into several graphs. There are no `labels`, since the model's own loss is NaN for a batch of filler.

    Args:
        batch: Of the `whisper` family.
        model: The model, bare or wrapped.
    """
    if not all(key in batch for key in _KEYS):
        raise DataError(f"the batch has the keys {sorted(batch)}, expected {', '.join(_KEYS)}. Pass a whisper batch.")
    stock = stock_model(model)
    dtype = stock.dtype if stock.config._attn_implementation == "eager" else torch.bool
    return {
        "input_features": batch["input_features"].to(stock.dtype),
        "decoder_input_ids": batch["decoder_input_ids"],
        "decoder_attention_mask": attention_mask(batch["decoder_attention_mask"].int(), dtype=dtype),
        "use_cache": False,
    }
