"""The masks and losses in JAX, on Auto and Explicit mesh axes, and within `shard_map` and `pmap`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from oneshape.collators.inputs import IGNORE
from oneshape.collators.pixels import normalized
from oneshape.core.errors import ConfigError
from oneshape.sharding.packed.distillation import Distillation
from oneshape.sharding.packed.framework import Array, Arrays
from oneshape.sharding.packed.losses import LAST, Order
from oneshape.sharding.packed.masks import Masks


class _OnJax(Masks, Distillation):
    xp = jnp
    _without_labels = ConfigError

    def array(self, values: Any, dtype: Any = None) -> Array:
        return jnp.asarray(values, dtype)

    def arange(self, count: int, like: Array) -> Array:
        return jnp.arange(count)

    def following(self, values: Array, pad: float) -> Array:
        return jnp.pad(self.whole_rows(values)[..., 1:], [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=pad)

    def sort(self, first: Array, second: Array, *others: Array) -> tuple[Array, ...]:
        return lax.sort((first, second, *others), num_keys=2)

    def is_at_hand(self, array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def take(self, features: Array, index: Array) -> Array:
        return jnp.take_along_axis(features, index[..., None], axis=-2)

    def sum_chosen(self, chosen: Array, values: Array) -> Array:
        exact: dict[str, Any] = {"precision": "highest", "preferred_element_type": jnp.float32}
        return jnp.einsum("...sl,...hl->...sh", chosen.astype(values.dtype), values, **exact)

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        trained = targets != IGNORE
        # Replaced rather than multiplied by 0, so that whatever a model makes of padding stays out of the gradients.
        logits = self.keep(logits, trained[..., None])
        # A sum needs no gather, so it also works where the vocabulary is split among devices.
        chosen = self.keep(logits, targets[..., None] == jnp.arange(logits.shape[-1])).sum(-1)
        return self.keep(jax.nn.logsumexp(logits, -1) - chosen, trained)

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

    def is_cut(self, batch: Arrays, tokens: Array) -> bool:
        return "row_mask" in batch and any(map(_is_tracked, context_axes(batch, tokens)))

    def _top(self, logits: Array, count: int) -> tuple[Array, Array]:
        return lax.top_k(self.whole_rows(logits), count)

    def _log_probs(self, logits: Array, ids: Array | None = None) -> Array:
        chosen = logits if ids is None else jnp.take_along_axis(self.whole_rows(logits), ids, -1)
        return chosen - jax.nn.logsumexp(logits, -1, keepdims=True)

    def _divisor(self, total: Array, own: Array, batch: Arrays, loss_tokens: Any) -> Array:
        if loss_tokens is not None:
            return jnp.asarray(loss_tokens, jnp.float32)
        count, axes = own.astype(jnp.float32), _axes_of(own)
        return lax.pmean(count, axes) if axes else count

    def _of_neighbour(self, batch: Arrays, order: Order, values: Array, pad: float, back: bool) -> Array:
        local, axes = super()._of_neighbour, context_axes(batch, order.segments)
        if not axes:
            return local(batch, order, values, pad, back)

        def joined(left: tuple[str, ...], order: Order, values: Array) -> Array:
            """Gathers the pieces of the rows along each axis in turn, and gives back this device's piece."""
            if not left:
                return local(batch, order, values, pad, back)
            axis, length = left[0], values.shape[-1]
            # Along an axis of the data, or of copies, several devices hold a row's first token.
            firsts = lax.psum(((order.segments == 1) & (order.positions == 0)).any(-1).astype(jnp.int32), axis)
            ours = jnp.arange(lax.axis_size(axis) * length) // length == lax.axis_index(axis)
            ours |= lax.pmax(firsts.max(), axes) < 2
            gather = partial(lax.all_gather, axis_name=axis, axis=values.ndim - 1, tiled=True)
            segments, positions, labelled = map(gather, order)
            whole = Order(jnp.where(ours, segments, LAST), positions, ours & labelled)
            moved = joined(left[1:], whole, jnp.where(ours, gather(values), pad))
            return lax.dynamic_slice_in_dim(moved, lax.axis_index(axis) * length, length, -1)

        # Whole rows, as under plain data parallelism, are spared the gathering.
        are_whole = lax.pmin(self._counts_tokens(batch, order).all().astype(jnp.int32), axes) > 0
        return lax.cond(are_whole, partial(joined, ()), partial(joined, axes), order, values)

    def _require_whole_rows(self, batch: Arrays, tokens: Array, reason: str) -> None:
        if axes := context_axes(batch, tokens):
            raise ConfigError(
                f"batch: it {reason}, and the mesh axes {axes} may cut its rows into pieces. Call this outside "
                "shard_map, or pass the whole batch with its row_mask, split only by rows, under check_vma=True."
            )

    def _of_whole_examples(self, batch: Arrays, segments: Array, positions: Array | None) -> Array:
        axes = context_axes(batch, segments)
        if axes and (positions is None or self.is_cut(batch, segments)):
            self._require_whole_rows(batch, segments, "is to give a value for each example")
        if not axes or positions is None:
            return segments
        is_cut = lax.pmax(((positions[..., 0] > 0) & (segments[..., 0] > 0)).any().astype(jnp.int32), axes)
        return jnp.where(is_cut > 0, LAST, segments)


def context_axes(batch: Arrays, tokens: Array) -> tuple[str, ...]:
    """The axes of `shard_map` or `pmap` that may split the sequence: those along which `row_mask` does not vary."""
    of_rows = _varying(batch["row_mask"]) if "row_mask" in batch else ()
    return tuple(axis for axis in _axes_of(tokens) if axis not in of_rows)


def _axes_of(array: Array) -> tuple[str, ...]:
    """The axes of `shard_map` or `pmap` along which the array may differ."""
    mesh = jax.sharding.get_abstract_mesh()
    several = (axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    return tuple(axis for axis in several if axis in _varying(array) or not _is_tracked(axis))


def _is_tracked(axis: str) -> bool:
    """Whether types say what varies along the axis. They do not under `pmap`, or with `check_vma=False`."""
    return bool(_varying(lax.axis_index(axis)))


def _varying(array: Array) -> frozenset[str]:
    kind: Any = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma  # The latter in jax 0.7.


JAX = _OnJax()


def normalize_pixels(batch: Arrays, dtype: DTypeLike = jnp.float32) -> dict[str, Any]:
    """The batch that `pixel_dtype: float32` would have given, from one of `uint8`. Call it inside the jitted step.

    Args:
        batch: Of any family, with any axes in front. One whose pixels are floats comes back as it is.
        dtype: That of the result. The arithmetic is in float32.
    """
    return normalized(batch, JAX.arange, jnp.where, lambda values: values.astype(dtype))
