"""JAX's splash kernel on one row, with tables that are computed in the step, so that it skips what no query needs."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from oneshape.sharding.packed.framework import Array
from oneshape.sharding.packed.losses import LAST
from oneshape.sharding.packed.masks import Attention
from oneshape.sharding.packed.on_jax import JAX

LANES = 128
"""A block has a multiple of this many tokens."""
RESULTS = "packed_attention"
"""The name by which a policy of `jax.checkpoint` can keep what the kernel has computed."""


class Tiles(NamedTuple):
    """The kernel's tables, each `[query blocks, key blocks]`.

    Attributes:
        needed: Whether a query and a key of the tile may meet.
        keys: The block of keys to hold at each tile. A skipped tile names a neighbour's, which is not fetched again.
        queries: Likewise, for the kernel that goes down the columns.
    """

    needed: Array
    keys: Array
    queries: Array


def tiles_of(queries: Attention, keys: Attention, window: int | None, block: int) -> Tiles:
    """For one row without shared prefixes. With its padding last, the ids only rise, and their ranges are exact."""

    def ranges(values: Array) -> tuple[Array, Array]:
        blocks = _padded(values, block, mode="edge").reshape(-1, _side(len(values), block))
        return blocks.min(1), blocks.max(1)

    def overlap(asking: Array, asked: Array, behind: int = 0, ahead: int = 0) -> Array:
        (low, high), (first, last) = ranges(asking), ranges(asked)
        return (low[:, None] - behind <= last) & (first <= high[:, None] + ahead)

    reach = LAST if window is None else window - 1
    asking, asked = (jnp.where(each.tokens > 0, each.tokens, LAST) for each in (queries, keys))
    needed = overlap(asking, asked)
    needed &= overlap(queries.places, keys.places, reach, 0 if queries.causal else reach)
    return _tiles(needed)


def _tiles(needed: Array) -> Tiles:
    def held(needed: Array) -> Array:
        last = needed.shape[1] - 1 - needed[:, ::-1].argmax(1)
        return jnp.arange(needed.shape[1]).clip(needed.argmax(1)[:, None], last[:, None]).astype(jnp.int16)

    return Tiles(needed.astype(jnp.int8), held(needed), held(needed.T).T)


def attend(
    q: Array,
    k: Array,
    v: Array,
    queries: Attention,
    keys: Attention,
    tiles: Tiles | None,
    window: int | None,
    block: int,
) -> Array:
    """Attention of scaled queries `[Q, N, H]` to the keys and values `[L, K, H]` of a row. Trees have no `tiles`."""
    count, sides = len(q), (_side(len(q), block), _side(len(k), block))
    q, k, v = (_padded(each, block).swapaxes(0, 1) for each in (q, k, v))
    queries = jax.tree.map(partial(_padded, block=block, mode="edge"), queries)
    keys = jax.tree.map(partial(_padded, block=block, constant_values=-1), keys)

    def run(q: Array, tiles: Tiles, masks: Array | None, places: Array | None, ids: Any, interpret: bool) -> Array:
        index, turned = (None, None) if masks is None else (tiles.keys[None], masks.mT)
        rows = MaskInfo(tiles.keys[None], index, tiles.needed[None], masks, places)
        kernel = splash_attention_kernel.SplashAttentionKernel(
            *(rows, rows, MaskInfo(tiles.queries[None], index, tiles.needed[None], turned, places)),
            block_sizes=splash.BlockSizes(*sides, None, *sides, None, *sides),
            is_mqa=False,
            save_residuals=False,
            mask_value=splash_attention_kernel.DEFAULT_MASK_VALUE,
            attn_logits_soft_cap=None,
            residual_checkpoint_name=RESULTS,
            mask_function=None if places is None else _within(queries.causal, window),
            interpret=interpret,
        )
        return kernel(q, k, v, ids)

    def of_row(interpret: bool) -> Array:
        if tiles is not None:
            return run(q, tiles, None, queries.places, splash.SegmentIds(queries.groups, keys.groups), interpret)

        # The kernel compares ids only for equality, so in a tree each block of queries gets a mask of its own.
        # The backward pass makes that again, and keeps only the kernel's results.
        @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(RESULTS), prevent_cse=False)
        def of_block(given: tuple[Array, Attention]) -> Array:
            masks = JAX.allowed(given[1], keys, window).reshape(sides[0], -1, sides[1]).swapaxes(0, 1)
            return run(given[0], _tiles(masks.any((1, 2))[None]), masks, None, None, interpret)

        blocks = jax.tree.map(lambda each: each.reshape(-1, sides[0]), queries)
        found = lax.map(of_block, (q.reshape(len(q), -1, sides[0], q.shape[-1]).swapaxes(0, 1), blocks))
        return found.swapaxes(0, 1).reshape(len(q), -1, v.shape[-1])

    return lax.platform_dependent(tpu=partial(of_row, False), default=partial(of_row, True)).swapaxes(0, 1)[:count]


@cache
def _within(causal: bool, window: int | None) -> Any:
    """The kernel's rule for the places of a query and a key. It is compiled anew for each new function."""
    reach = LAST if window is None else window
    return lambda query, key: (query - key < reach) & (key - query < (1 if causal else reach))


def _side(length: int, block: int) -> int:
    return min(block, -(-length // LANES) * LANES)


def _padded(values: Array, block: int, **how: Any) -> Array:
    return jnp.pad(values, [(0, -len(values) % _side(len(values), block))] + [(0, 0)] * (values.ndim - 1), **how)
