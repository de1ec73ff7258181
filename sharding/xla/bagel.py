"""BAGEL's attention mask in torch. It runs on the device, with static shapes."""

import torch

from oneshape.collators.families.bagel_plan import CAUSAL, NOISE, require_mask_keys
from oneshape.sharding.xla.model import Tensors, attention_mask, mask_as


def bagel_attention_mask(batch: Tensors, *, dtype: torch.dtype = torch.bool) -> torch.Tensor:
    """The `[B, 1, L, L]` mask of a `bagel` batch. Padding attends to padding, so that no softmax is empty.

    A token sees those before it in its sample, except noised images. In a full or noise split it also sees all of
    that split.

    Args:
        batch: With `segment_ids`, `split_ids` and `attention_modes`.
        dtype: bool gives true where attention is allowed. A float type gives a mask to add to the scores.
    """
    require_mask_keys(batch)
    modes = batch["attention_modes"]
    earlier = attention_mask(batch["segment_ids"])
    same_split = attention_mask(batch["split_ids"], causal=False)
    sees_ahead = (modes != CAUSAL)[:, None, :, None]
    hidden = (modes == NOISE)[:, None, None, :]
    return mask_as((earlier & ~hidden) | (same_split & sees_ahead), dtype)
