"""What preference losses need of a batch of packed pairs: one number for each side of each pair slot."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.core.errors import DataError
from oneshape.sharding.jax.segments import example_log_probs, example_sums


def pair_log_probs(
    logits: ArrayLike, batch: Mapping[str, ArrayLike], *, average: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The log-probabilities of the chosen and of the rejected answers, float32 `[B, max_pairs]`; 0 in unused slots.

    Args:
        logits: Unshifted, with the shape of the batch's `input_ids` and then the vocabulary.
        batch: Of `preference` or `qwen2vl_dpo`.
        average: Divide by each answer's length, as IPO, SimPO and ORPO do.
    """
    _require_pairs(batch)
    return _sides(example_log_probs(logits, batch, average=average), batch)


def pair_sums(values: ArrayLike, batch: Mapping[str, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """Sums a value of each token over each side of each pair. Gives two float32 arrays `[B, max_pairs]`."""
    _require_pairs(batch)
    return _sides(example_sums(values, batch), batch)


def _require_pairs(batch: Mapping[str, ArrayLike]) -> None:
    if "pair_mask" not in batch:
        raise DataError(f"batch: found the keys {sorted(batch)}, expected pair_mask. Use a collator of pairs.")


def _sides(values: jax.Array, batch: Mapping[str, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    if values.ndim == jnp.ndim(batch["pair_mask"]):
        return values[..., 0::2], values[..., 1::2]
    return values[..., 0, :], values[..., 1, :]
