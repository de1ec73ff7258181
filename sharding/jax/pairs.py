"""What preference losses need of a batch of packed pairs: one number for each side of each pair slot."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.collators.errors import DataError
from oneshape.sharding.jax.packed import loss_targets


def pair_log_probs(
    logits: ArrayLike, batch: Mapping[str, ArrayLike], *, average: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The log-probabilities of the chosen and of the rejected answers, float32 `[B, max_pairs]`; 0 in unused slots.

    Args:
        logits: Unshifted, with the shape of the batch's `input_ids` and then the vocabulary.
        batch: Of `preference` or `qwen2vl_dpo`.
        average: Divide by each answer's length, as IPO, SimPO and ORPO do.
    """
    targets, trained = loss_targets(batch)
    logits = jnp.asarray(logits, jnp.float32)
    if logits.shape[:-1] != targets.shape:
        raise DataError(
            f"logits: found the shape {list(logits.shape)}, expected {list(targets.shape)} and then the vocabulary."
        )
    # Whatever a model makes of padding must stay out of the gradients, so it is replaced, not multiplied by 0.
    log_probs = jax.nn.log_softmax(jnp.where(trained[..., None], logits, 0))
    taken = jnp.where(targets[..., None] == jnp.arange(logits.shape[-1]), log_probs, 0).sum(-1)
    chosen, rejected = pair_sums(jnp.where(targets < logits.shape[-1], taken, jnp.nan), batch)
    if not average:
        return chosen, rejected
    lengths = pair_sums(trained, batch)
    return chosen / jnp.maximum(lengths[0], 1), rejected / jnp.maximum(lengths[1], 1)


def pair_sums(values: ArrayLike, batch: Mapping[str, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """Sums a value of each token over each side of each pair. Gives two float32 arrays `[B, max_pairs]`."""
    if "pair_mask" not in batch:
        raise DataError(f"batch: found the keys {sorted(batch)}, expected pair_mask. Use a collator of pairs.")
    values, segments = jnp.asarray(values, jnp.float32), jnp.asarray(batch["segment_ids"])
    if values.shape != segments.shape:
        raise DataError(f"values: found the shape {list(values.shape)}, expected {list(segments.shape)}.")
    mask = jnp.asarray(batch["pair_mask"])
    slots = jnp.arange(mask.shape[-1])

    def total(values: jax.Array, segments: jax.Array, numbers: jax.Array) -> jax.Array:
        return jnp.where(segments[..., None] == numbers, values[..., None], 0).sum(-2)

    if segments.ndim == mask.ndim:
        return total(values, segments, 2 * slots + 1), total(values, segments, 2 * slots + 2)
    sums = total(values, segments, slots + 1)
    return sums[..., 0, :], sums[..., 1, :]
