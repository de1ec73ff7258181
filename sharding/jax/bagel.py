"""BAGEL's attention mask, computed on the device inside the training step."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.collators.families.bagel_plan import CAUSAL, NOISE, require_mask_keys
from oneshape.sharding.jax.packed import attention_mask, whole_rows


def bagel_attention_mask(batch: Mapping[str, ArrayLike]) -> jax.Array:
    """The bool mask `[..., 1, L, L]` of a `bagel` batch. True means "may attend"; padding attends to padding.

    causal   1 . . . . .
    full     1 1 1 . . .
    full     1 1 1 . . .
    noise    1 1 1 1 1 .
    noise    1 1 1 1 1 .
    causal   1 1 1 . . 1      no other split sees a noised image
    """
    require_mask_keys(batch)
    modes = jnp.asarray(batch["attention_modes"])
    earlier = attention_mask(batch["segment_ids"])
    same_split = attention_mask(batch["split_ids"], causal=False)
    sees_ahead = (modes != CAUSAL)[..., None, :, None]
    hidden = (whole_rows(modes) == NOISE)[..., None, None, :]
    return (earlier & ~hidden) | (same_split & sees_ahead)
