"""The attention mask and the loss of packed rows, computed on the device inside the training step."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS, layout_with_targets, look_shifted
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert


def attention_mask(segment_ids: ArrayLike, *, causal: bool = True, window: int | None = None) -> jax.Array:
    """The bool mask `[..., 1, L, L]` that keeps each token within its own example. True means "may attend".

        segment_ids   1 1 2 0        1 . . .
                                     1 1 . .
                                     . . 1 .
                                     . . . 1

    Padding attends to padding, as in splash attention, so that no row of the softmax is empty.

    Args:
        segment_ids: `[..., L]`.
        causal: Whether to hide later tokens.
        window: For sliding-window attention: hide tokens that are this many places away, or more.
    """
    ids = jnp.asarray(segment_ids)
    if not ids.ndim or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise DataError(f"segment_ids: found {ids.dtype}{list(ids.shape)}, expected integers of shape [rows, length].")
    mask = ids[..., None, :, None] == whole_rows(ids)[..., None, None, :]
    places = jnp.arange(ids.shape[-1])
    behind = places[:, None] - places
    if causal:
        mask &= behind >= 0
    if window is not None:
        mask &= abs(behind) < convert(Positive, window, "window")
    return mask


def packed_loss(
    logits: ArrayLike, batch: Mapping[str, ArrayLike], *, loss_tokens: ArrayLike | None = None
) -> jax.Array:
    """The mean cross-entropy of a batch's loss tokens, in float32. Filler gives 0, and gradients of 0.

    Args:
        logits: The model's output, `[..., L, vocabulary]`, unshifted. A target beyond the vocabulary gives NaN.
        batch: Of any family that has labels. Its `loss_weights`, if it has them, multiply each token's loss, and leave
            the divisor as it is. The tokens of `bagel` are weighted by its `ce_weights`.
        loss_tokens: What to divide the summed loss by; by default, the loss tokens of `batch`. Give that of the whole
            optimiser step, and the losses and gradients of its microbatches add up to those of one large batch.
    """
    targets, weights = loss_targets(batch)
    losses = token_losses(logits, targets, weights != 0)
    if LOSS_WEIGHTS in batch:
        losses *= _at_logits(batch, LOSS_WEIGHTS, 0)
    total = (losses * weights).sum()
    count = jnp.asarray(weights.sum() if loss_tokens is None else loss_tokens, jnp.float32)
    return total / jnp.where(count > 0, count, 1)


def token_losses(logits: ArrayLike, targets: jax.Array, trained: jax.Array) -> jax.Array:
    """The cross-entropy at each place in float32, and 0 where it is not `trained`."""
    logits = jnp.asarray(logits, jnp.float32)
    if logits.shape[:-1] != targets.shape:
        raise DataError(
            f"logits: found the shape {list(logits.shape)}, expected {list(targets.shape)} and then the vocabulary. "
            "Pass the logits of every place, unshifted."
        )
    # Replaced rather than multiplied by 0, so that whatever a model makes of padding stays out of the gradients.
    logits = keep(logits, trained[..., None])
    # A sum needs no gather, so it also works where the vocabulary is split among devices.
    chosen = keep(logits, targets[..., None] == jnp.arange(logits.shape[-1])).sum(-1)
    return keep(keep(jax.nn.logsumexp(logits, -1) - chosen, targets < logits.shape[-1], otherwise=jnp.nan), trained)


def count_loss_tokens(batch: Mapping[str, ArrayLike]) -> jax.Array:
    """The loss tokens of a batch, over all its microbatches. Unlike the plan's count, it leaves out skipped records."""
    return jnp.count_nonzero(loss_targets(batch)[1])


def loss_targets(batch: Mapping[str, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """The token that each place's logits predict, and the weight of its loss."""
    layout = layout_with_targets(batch, ConfigError)
    targets = _at_logits(batch, layout.targets, IGNORE)
    if layout.weights is None:
        return targets, targets != IGNORE
    weights = jnp.asarray(batch[layout.weights])
    return targets, weights != 0 if layout.binary else weights


def _at_logits(batch: Mapping[str, ArrayLike], key: str, pad: float) -> jax.Array:
    """A value of each target, at the logits that predict it. Moving these costs far less than moving the logits."""
    layout, values = layout_with_targets(batch), jnp.asarray(batch[key])
    if layout.shifted:
        return values
    if not layout.either:
        return _following(values, pad)
    arrays = {name: jnp.asarray(batch[name]) for name in (layout.ids, layout.targets, layout.segments)}
    shifted = look_shifted(arrays, _following)
    return keep(values, shifted[..., None]) + keep(_following(values, pad), ~shifted[..., None])


def _following(values: jax.Array, pad: float) -> jax.Array:
    return jnp.pad(whole_rows(values)[..., 1:], [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=pad)


def keep(values: jax.Array, condition: jax.Array, otherwise: float = 0) -> jax.Array:
    """`jnp.where`, with the condition split among devices as the values are, which jax 0.7 needs on Explicit axes."""
    return jnp.where(condition & jnp.ones_like(values, bool), values, otherwise)


def whole_rows(array: jax.Array) -> jax.Array:
    """The array with its last axis unsplit. JAX sees to this itself on Auto mesh axes, but not on Explicit ones."""
    sharding = jax.typeof(array).sharding
    entries = tuple(sharding.spec)
    if len(entries) < array.ndim or entries[-1] is None:
        return array
    return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec(*entries[:-1], None)))
