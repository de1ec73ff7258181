"""Attention over packed rows, on any mesh, that costs what the rows' examples cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert
from oneshape.planning.balance import TILE
from oneshape.sharding.packed.framework import Array, Arrays
from oneshape.sharding.packed.masks import Attention
from oneshape.sharding.packed.on_jax import JAX, context_axes

Implementation = Literal["splash", "xla"]
_SEES_AHEAD = ("token_type_ids", "attention_modes")

jax.tree_util.register_dataclass(Attention)


@dataclass(frozen=True)
class _Options:
    """`mesh` is None where the arrays are on one device, or within the caller's own `shard_map`."""

    implementation: str
    window: int | None
    block_size: int
    mesh: Any
    rows: Any
    sequence: Any
    heads: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionTables:
    """What `attention_tables` gives. It is a pytree, so it can pass through `scan` and `checkpoint`."""

    queries: Attention
    keys: Attention
    key_order: Array | None
    tiles: Any
    whole: Array | None
    options: _Options = field(metadata={"static": True})


def packed_attention(
    q: Array, k: Array, v: Array, batch: Arrays | AttentionTables, *, scale: float | None = None, **options: Any
) -> Array:
    """What `jax.nn.dot_product_attention` gives under `batch_mask(batch)`, as `[B, L, N, H]`.

    Args:
        q: `[B, L, N, H]`.
        k: `[B, L, K, H]`, where K divides N.
        v: `[B, L, K, H]`.
        batch: As the loader gave it; or its `attention_tables`, which the layers of a step can share.
        scale: Multiplies the scores. By default it is `H ** -0.5`.
        **options: Those of `attention_tables`, such as `implementation` and `window`.
    """
    tables = batch if isinstance(batch, AttentionTables) else attention_tables(batch, **options)
    chosen = tables.options
    for name, value in options.items() if batch is tables else ():
        if value is not None and value != getattr(chosen, name, None):
            raise ConfigError(
                f"{name}: found {value}, but the tables were made without that. Give it to attention_tables."
            )
    shape, found = tables.queries.tokens.shape, [list(each.shape) for each in (q, k, v)]
    if any(each.ndim != 4 or each.shape[:2] != shape for each in (q, k, v)) or q.shape[2] % k.shape[2]:
        raise DataError(
            f"q, k and v: found the shapes {found}, expected [rows, length, heads, size] for a batch of {list(shape)}, "
            "with heads of k and v that divide those of q."
        )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    heads = chosen.heads or (*jax.typeof(k).sharding.spec, None, None, None)[2]
    spec = PartitionSpec(chosen.rows, chosen.sequence, heads)
    return _on_mesh(partial(_attend, scale), chosen, (spec, spec, spec, _specs(chosen)), spec)(q, k, v, tables)


def attention_tables(
    batch: Arrays,
    *,
    implementation: Implementation | None = None,
    window: int | None = None,
    partition_spec: PartitionSpec | None = None,
    block_size: int = TILE,
) -> AttentionTables:
    """What `packed_attention` needs of a batch. Make it once in a step, for all the layers that have the same window.

    Args:
        batch: With one sequence of tokens in a row, with or without shared prefixes, in either of a loader's orders.
        implementation: `splash` visits only the tiles in which a query and a key may meet, and off a TPU runs in
            Pallas's interpreter. `xla` builds the whole mask. The default is `splash` on a TPU, and otherwise `xla`.
        window: As for `batch_mask`.
        partition_spec: The mesh axes that split the rows, the sequence and the heads. Explicit axes need none. On Auto
            axes the default splits the rows over as many as divide them. Within `shard_map` only the sequence's count.
        block_size: The side of a tile, a multiple of 128.
    """
    if found := [key for key in _SEES_AHEAD if key in batch and layout_of(batch).predicts_next]:
        raise DataError(
            f"batch: found {found[0]}, so some of its tokens may see later ones, which packed_attention does not do. "
            "Use that family's own mask, or leave the key out if the model is causal."
        )
    attention = JAX.attention_of(batch)
    if (tokens := attention.tokens).ndim != 2:
        raise DataError(f"batch: found tokens of shape {list(tokens.shape)}, expected [rows, length]. Reshape it.")
    if convert(Positive, block_size, "block_size") % 128:
        raise ConfigError(f"block_size: found {block_size}, expected a multiple of 128.")
    default = "splash" if jax.default_backend() == "tpu" else "xla"
    implementation = convert(Implementation, implementation or default, "implementation")
    window = None if window is None else convert(Positive, window, "window")
    options = _Options(implementation, window, block_size, *_placement(batch, tokens, partition_spec, implementation))
    build = _on_mesh(
        partial(_tables, options), options, (PartitionSpec(options.rows, options.sequence),), _specs(options)
    )
    tables = build(attention)
    positions = batch.get(layout_of(batch).positions)
    if options.sequence is None and context_axes(batch, tokens):
        # Types do not say here whether other devices hold the rest of these rows. If so, the result is NaN.
        whole = jnp.max(tables.keys.places, -1) == tokens.shape[1] - 1
        if positions is not None and positions.shape == tokens.shape:
            whole &= (positions[:, 0] == 0) | (tokens[:, 0] == 0)
        return replace(tables, whole=whole)
    return tables


def _placement(batch: Arrays, tokens: Array, spec: PartitionSpec | None, implementation: str) -> tuple[Any, ...]:
    """The mesh to run on, and its axes for the rows, the sequence and the heads."""
    if spec is not None and (not isinstance(spec, PartitionSpec) or any(spec[3:])):
        raise ConfigError(f"partition_spec: found {spec!r}, expected PartitionSpec(rows, sequence, heads).")
    current, sharding = jax.sharding.get_abstract_mesh(), jax.typeof(tokens).sharding
    if current.manual_axes:
        cut = context_axes(batch, tokens) if JAX.is_cut(batch, tokens) else None
        return None, None, cut if spec is None else (*spec, None, None)[1], None
    if JAX.is_at_hand(tokens) and isinstance(tokens.sharding, NamedSharding):
        sharding = tokens.sharding
    mesh = current if sharding.mesh.empty else sharding.mesh
    if mesh.empty or mesh.size == 1:
        return None, None, None, None
    if spec is None and not any(spec := sharding.spec) and not mesh.explicit_axes:
        if implementation == "xla":
            return None, None, None, None
        # XLA cannot split a kernel by itself, and does not say how it has split the arrays.
        axes: tuple[str, ...] = ()
        for axis in mesh.axis_names:
            axes += (axis,) * (len(tokens) % math.prod(mesh.shape[each] for each in (*axes, axis)) == 0)
        spec = PartitionSpec(axes or None)
    rows, sequence, heads = [*(spec[:3] if spec else ()), None, None, None][:3]
    return mesh, rows, sequence, heads


def _specs(options: _Options) -> AttentionTables:
    cut, whole = PartitionSpec(options.rows, options.sequence), PartitionSpec(options.rows)
    return AttentionTables(cut, whole, whole, cut, whole, options)  # type: ignore[arg-type]


def _on_mesh(function: Callable[..., Any], options: _Options, specs: Any, results: Any) -> Callable[..., Any]:
    """The function of one device's arrays, as one of the whole arrays."""
    if (mesh := options.mesh) is None:
        return function

    def placed(spec: PartitionSpec, arrays: Any) -> Any:
        explicit = PartitionSpec(
            *(axes if set(jax.tree.leaves(axes)) <= set(mesh.explicit_axes) else None for axes in spec)
        )
        return jax.sharding.reshard(arrays, NamedSharding(mesh, explicit)) if mesh.explicit_axes else arrays

    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=results, check_vma=False)
    return lambda *given: jax.jit(mapped)(*jax.tree.map(placed, specs, given))


def _tables(options: _Options, queries: Attention) -> AttentionTables:
    """From a device's tokens, which are its queries. Its keys are those of whole rows, in their first order."""
    shape, is_reordered = queries.tokens.shape, queries.places is not None
    if not is_reordered:
        first = 0 if options.sequence is None else lax.axis_index(options.sequence) * shape[1]
        queries = replace(
            queries, places=jnp.zeros_like(queries.tokens) + first + jnp.arange(shape[1], dtype=jnp.int32)
        )
    keys = jax.tree.map(partial(_of_whole_rows, options, None), queries)
    order = jnp.argsort(keys.places) if is_reordered else None
    keys = jax.tree.map(partial(_in_order, order), keys)
    tiles = None
    if options.implementation == "splash" and queries.ends is None:
        from oneshape.sharding.packed import splash

        tiles = jax.vmap(partial(splash.tiles_of, window=options.window, block=options.block_size))(queries, keys)
    return AttentionTables(queries, keys, order, tiles, None, options)


def _attend(scale: float, q: Array, k: Array, v: Array, tables: AttentionTables) -> Array:
    options = tables.options
    k, v = (_of_whole_rows(options, tables.key_order, each) for each in (k, v))
    if options.implementation == "xla":
        mask = JAX.allowed(tables.queries, tables.keys, options.window)
        attended = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale)
    else:
        from oneshape.sharding.packed import splash

        rows = ((q * scale).astype(q.dtype), k, v, tables.queries, tables.keys, tables.tiles)
        attend = partial(splash.attend, window=options.window, block=options.block_size)
        # Under vmap, a tile would run for all rows if one of them needs it.
        attended = lax.map(lambda row: attend(*row), rows)
    return attended if tables.whole is None else jnp.where(tables.whole[:, None, None, None], attended, jnp.nan)


def _of_whole_rows(options: _Options, order: Array | None, values: Array) -> Array:
    if options.sequence is not None:
        values = lax.all_gather(values, options.sequence, axis=1, tiled=True)
    return _in_order(order, values)


def _in_order(order: Array | None, values: Array) -> Array:
    return values if order is None else jax.vmap(lambda row, own: row[own])(values, order)
