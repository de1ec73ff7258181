"""One value for each packed example. That of segment `n` stands at `[row, n - 1]`, as in `example_fields`.

An unused slot has 0. A row with more examples than slots has NaN, so that none is left out unseen.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.core.options import convert
from oneshape.sharding.jax.packed import keep, loss_targets, token_losses, whole_rows
from oneshape.sharding.slots import Pooling, require_shape, segments_and_slots


def example_sums(values: ArrayLike, batch: Mapping[str, ArrayLike], *, slots: int | None = None) -> jax.Array:
    """Sums a value of each token over each example, as float32 `[B, slots]`.

    Args:
        values: `[B, L]`. With `seq2seq`, these are of the decoder's tokens.
        batch: As the loader gave it.
        slots: The collator's `max_segments`. It is needed only where the batch has no `example_mask`.
    """
    segments, slots = segments_and_slots(batch, slots)
    values, segments = jnp.asarray(values, jnp.float32), jnp.asarray(segments, jnp.int32)
    require_shape("values", values.shape, segments.shape)
    sums = jnp.where(segments[..., None] == jnp.arange(1, slots + 1), values[..., None], 0).sum(-2)
    return keep(sums, segments.max(-1, keepdims=True) <= slots, otherwise=jnp.nan)


def example_log_probs(
    logits: ArrayLike, batch: Mapping[str, ArrayLike], *, average: bool = False, slots: int | None = None
) -> jax.Array:
    """The log-probability of each example's loss tokens, as float32 `[B, slots]`. No loss weight enters it.

    Args:
        logits: As for `packed_loss`.
        batch: Of any family that has labels.
        average: Divide by the number of those tokens.
        slots: As for `example_sums`.
    """
    targets, weights = loss_targets(batch)
    sums = example_sums(-token_losses(logits, targets, weights != 0), batch, slots=slots)
    return sums / jnp.maximum(example_sums(weights != 0, batch, slots=slots), 1) if average else sums


def pool_examples(
    states: ArrayLike,
    batch: Mapping[str, ArrayLike],
    by: Pooling,
    *,
    slots: int | None = None,
    encoder: bool = False,
) -> jax.Array:
    """One vector for each example, `[B, slots, H]`, in the dtype of the states.

    Args:
        states: `[B, L, H]`, such as a model's last hidden state.
        batch: As the loader gave it.
        by: `first` or `last` takes that token of an example, and `mean` averages all of them.
        slots: As for `example_sums`.
        encoder: With `seq2seq`, whether the states are the encoder's and not the decoder's.
    """
    by, (segments, slots) = convert(Pooling, by, "by"), segments_and_slots(batch, slots, encoder)
    states, segments = jnp.asarray(states), whole_rows(jnp.asarray(segments, jnp.int32))
    require_shape("states", states.shape[:-1], segments.shape, " before the last axis")
    chosen = segments[..., None, :] == jnp.arange(1, slots + 1)[:, None]
    if by != "mean":
        counts = chosen.cumsum(-1)
        chosen &= counts == (1 if by == "first" else counts[..., -1:])
    real = keep(whole_rows(states.swapaxes(-1, -2)), segments[..., None, :] > 0)
    exact = {"precision": "highest", "preferred_element_type": jnp.float32}
    sums = jnp.einsum("...sl,...hl->...sh", chosen.astype(states.dtype), real, **exact)
    means = sums / jnp.maximum(chosen.sum(-1, keepdims=True), 1)
    return keep(means, segments.max(-1)[..., None, None] <= slots, otherwise=jnp.nan).astype(states.dtype)
