"""Masks that are causal but for blocks of tokens that see each other. They run on the device, with static shapes."""

import torch

from oneshape.core.errors import DataError
from oneshape.sharding.xla.model import attention_mask, same


def image_block_mask(
    segment_ids: torch.Tensor, image_index: torch.Tensor, *, window: int | None = None
) -> torch.Tensor:
    """Gemma's bool mask `[B, 1, L, L]`, in which a run of image tokens sees all of itself. For `a <i> <i> b`:

        1 . . .
        1 1 1 .
        1 1 1 .
        1 1 1 1

    Args:
        segment_ids: `[B, L]`.
        image_index: `[B, L]`, -1 for text. For videos too, pass the maximum of it and `video_index`.
        window: A token sees nothing that lies this many places or more before it, even of its own image.
    """
    is_image = image_index >= 0
    runs = same((~is_image).int().cumsum(-1)) & same(segment_ids)
    within_image = runs & is_image[:, None, :, None] & is_image[:, None, None, :]
    ahead = ~attention_mask(torch.zeros_like(segment_ids[:1]))
    return attention_mask(segment_ids, window=window) | (within_image & ahead)


def prefix_mask(segment_ids: torch.Tensor, prefix: torch.Tensor, *, window: int | None = None) -> torch.Tensor:
    """PaliGemma's bool mask `[B, 1, L, L]`, in which each example's prefix sees all of itself. For a prefix of two:

        1 1 . .
        1 1 . .
        1 1 1 .
        1 1 1 1

    Args:
        segment_ids: `[B, L]`.
        prefix: `[B, L]`, true for the tokens of a prefix: `batch["token_type_ids"] == 0`.
        window: Any other token sees only those that are fewer than this many places before it.
    """
    if prefix.dtype != torch.bool:
        raise DataError(f"prefix: found {prefix.dtype}, expected bool. Pass batch['token_type_ids'] == 0.")
    within_prefix = same(segment_ids) & prefix[:, None, :, None] & prefix[:, None, None, :]
    return attention_mask(segment_ids, window=window) | within_prefix
