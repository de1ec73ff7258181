"""A small decoder-only transformer in Flax that takes packed rows."""

from collections.abc import Mapping

import jax
from flax import nnx

from oneshape.sharding.jax import attention_tables, packed_attention
from oneshape.sharding.packed.attention import AttentionTables


class Block(nnx.Module):
    """Attention and a feed-forward layer, each after a norm."""

    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.mix = nnx.Linear(width, width, rngs=rngs)
        self.feed_forward_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, tables: AttentionTables) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = packed_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], tables)
        x = x + self.mix(attended.reshape(x.shape))
        return x + self.down(nnx.relu(self.up(self.feed_forward_norm(x))))


class Transformer(nnx.Module):
    """Packing asks two things of a model: take positions from the batch, and attend within each example."""

    def __init__(
        self, *, vocabulary: int, length: int, width: int = 64, heads: int = 2, layers: int = 2, rngs: nnx.Rngs
    ) -> None:
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, batch: Mapping[str, jax.Array]) -> jax.Array:
        """The logits, `[rows, length, vocabulary]`."""
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        tables = attention_tables(batch)
        for block in self.blocks:
            x = block(x, tables)
        return self.head(self.norm(x))
