"""Batches as global `jax.Array`s on a mesh, and the masks and losses that packed rows need."""

from oneshape.sharding.loaders.jax_loader import JaxLoader, check_hosts_agree
from oneshape.sharding.packed.attention import attention_tables, packed_attention
from oneshape.sharding.packed.on_jax import JAX, normalize_pixels

__all__ = [
    "JaxLoader",
    "answer_log_probs",
    "attention_mask",
    "attention_tables",
    "bagel_attention_mask",
    "batch_mask",
    "check_hosts_agree",
    "count_loss_tokens",
    "distillation_loss",
    "example_log_probs",
    "example_sums",
    "image_block_mask",
    "merge_media",
    "normalize_pixels",
    "packed_attention",
    "packed_loss",
    "pair_log_probs",
    "pair_sums",
    "pool_examples",
    "prefix_mask",
    "seq2seq_masks",
    "spread_examples",
    "token_log_probs",
    "top_logits",
    "vision_attention_mask",
]

answer_log_probs = JAX.answer_log_probs
attention_mask = JAX.attention_mask
bagel_attention_mask = JAX.bagel_attention_mask
batch_mask = JAX.batch_mask
count_loss_tokens = JAX.count_loss_tokens
distillation_loss = JAX.distillation_loss
example_log_probs = JAX.example_log_probs
example_sums = JAX.example_sums
image_block_mask = JAX.image_block_mask
merge_media = JAX.merge_media
packed_loss = JAX.packed_loss
pair_log_probs = JAX.pair_log_probs
pair_sums = JAX.pair_sums
pool_examples = JAX.pool_examples
prefix_mask = JAX.prefix_mask
seq2seq_masks = JAX.seq2seq_masks
spread_examples = JAX.spread_examples
token_log_probs = JAX.token_log_probs
top_logits = JAX.top_logits
vision_attention_mask = JAX.vision_attention_mask
