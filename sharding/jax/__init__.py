"""Batches as global `jax.Array`s on a mesh, and the masks and losses that packed rows need."""

from oneshape.sharding.jax.agreement import check_hosts_agree
from oneshape.sharding.jax.bagel import bagel_attention_mask
from oneshape.sharding.jax.block_masks import image_block_mask, prefix_mask
from oneshape.sharding.jax.loader import JaxLoader
from oneshape.sharding.jax.media import merge_media, vision_attention_mask
from oneshape.sharding.jax.packed import attention_mask, count_loss_tokens, packed_loss
from oneshape.sharding.jax.pairs import pair_log_probs, pair_sums
from oneshape.sharding.jax.pixels import normalize_pixels
from oneshape.sharding.jax.segments import example_log_probs, example_sums, pool_examples
from oneshape.sharding.jax.seq2seq import seq2seq_masks

__all__ = [
    "JaxLoader",
    "attention_mask",
    "bagel_attention_mask",
    "check_hosts_agree",
    "count_loss_tokens",
    "example_log_probs",
    "example_sums",
    "image_block_mask",
    "merge_media",
    "normalize_pixels",
    "packed_loss",
    "pair_log_probs",
    "pair_sums",
    "pool_examples",
    "prefix_mask",
    "seq2seq_masks",
    "vision_attention_mask",
]
