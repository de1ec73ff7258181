"""The masks and losses in JAX, on Auto and on Explicit mesh axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from oneshape.collators.inputs import IGNORE
from oneshape.collators.pixels import normalized
from oneshape.core.errors import ConfigError
from oneshape.sharding.packed.framework import Array, Arrays
from oneshape.sharding.packed.losses import Losses
from oneshape.sharding.packed.masks import Masks


class _OnJax(Masks, Losses):
    xp = jnp
    _without_labels = ConfigError

    def array(self, values: Any, dtype: Any = None) -> Array:
        return jnp.asarray(values, dtype)

    def arange(self, count: int, like: Array) -> Array:
        return jnp.arange(count)

    def following(self, values: Array, pad: float) -> Array:
        return jnp.pad(self.whole_rows(values)[..., 1:], [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=pad)

    def take(self, features: Array, index: Array) -> Array:
        return jnp.take_along_axis(features, index[..., None], axis=-2)

    def sum_chosen(self, chosen: Array, values: Array) -> Array:
        exact: dict[str, Any] = {"precision": "highest", "preferred_element_type": jnp.float32}
        return jnp.einsum("...sl,...hl->...sh", chosen.astype(values.dtype), values, **exact)

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        trained, vocabulary = targets != IGNORE, logits.shape[-1]
        # Replaced rather than multiplied by 0, so that whatever a model makes of padding stays out of the gradients.
        logits = self.keep(logits, trained[..., None])
        # A sum needs no gather, so it also works where the vocabulary is split among devices.
        chosen = self.keep(logits, targets[..., None] == jnp.arange(vocabulary)).sum(-1)
        return self.keep(self.keep(jax.nn.logsumexp(logits, -1) - chosen, targets < vocabulary, jnp.nan), trained)

    def keep(self, values: Array, condition: Array, otherwise: float = 0) -> Array:
        # On Explicit axes, jax 0.7 needs the condition split among devices as the values are.
        return jnp.where(condition & jnp.ones_like(values, bool), values, otherwise)

    def whole_rows(self, array: Array) -> Array:
        # JAX sees to this itself on Auto mesh axes, but not on Explicit ones.
        sharding = jax.typeof(array).sharding
        entries = tuple(sharding.spec)
        if len(entries) < array.ndim or entries[-1] is None:
            return array
        return jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec(*entries[:-1], None)))

    def _divisor(self, total: Array, own: Array, loss_tokens: Any) -> Array:
        return jnp.asarray(own if loss_tokens is None else loss_tokens, jnp.float32)


JAX = _OnJax()


def normalize_pixels(batch: Arrays, dtype: DTypeLike = jnp.float32) -> dict[str, Any]:
    """The batch that `pixel_dtype: float32` would have given, from one of `uint8`. Call it inside the jitted step.

    Args:
        batch: Of any family, with any axes in front. One whose pixels are floats comes back as it is.
        dtype: That of the result. The arithmetic is in float32.
    """
    return normalized(batch, JAX.arange, jnp.where, lambda values: values.astype(dtype))
