"""Masks that are causal but for blocks of tokens that see each other. They run on the device, with static shapes."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.core.errors import DataError
from oneshape.sharding.jax.packed import attention_mask, whole_rows


def image_block_mask(segment_ids: ArrayLike, image_index: ArrayLike, *, window: int | None = None) -> jax.Array:
    """Gemma's bool mask `[..., 1, L, L]`, in which a run of image tokens sees all of itself. For `a <i> <i> b`:

        1 . . .
        1 1 1 .
        1 1 1 .
        1 1 1 1

    Args:
        segment_ids: `[..., L]`.
        image_index: `[..., L]`, -1 for text. For videos too, pass the maximum of it and `video_index`.
        window: A token sees nothing that lies this many places or more before it, even of its own image.
    """
    is_image = whole_rows(jnp.asarray(image_index)) >= 0
    runs = attention_mask(jnp.cumsum(~is_image, -1, jnp.int32), causal=False)
    places = jnp.arange(is_image.shape[-1])
    ahead = _among(segment_ids, is_image) & runs & (places[:, None] < places)
    return attention_mask(segment_ids, window=window) | ahead


def prefix_mask(segment_ids: ArrayLike, prefix: ArrayLike, *, window: int | None = None) -> jax.Array:
    """PaliGemma's bool mask `[..., 1, L, L]`, in which each example's prefix sees all of itself. For a prefix of two:

        1 1 . .
        1 1 . .
        1 1 1 .
        1 1 1 1

    Args:
        segment_ids: `[..., L]`.
        prefix: `[..., L]`, true for the tokens of a prefix: `batch["token_type_ids"] == 0`.
        window: Any other token sees only those that are fewer than this many places before it.
    """
    prefix = jnp.asarray(prefix)
    if prefix.dtype != bool:
        raise DataError(f"prefix: found {prefix.dtype}, expected bool. Pass batch['token_type_ids'] == 0.")
    return attention_mask(segment_ids, window=window) | _among(segment_ids, whole_rows(prefix))


def _among(segment_ids: ArrayLike, chosen: jax.Array) -> jax.Array:
    """True between any two chosen tokens of one example."""
    return attention_mask(segment_ids, causal=False) & chosen[..., None, :, None] & chosen[..., None, None, :]
