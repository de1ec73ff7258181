"""The torch side: a loader, a sampler, stock models and losses. torch_xla is imported only when it is needed."""

from typing import TYPE_CHECKING, Any

from oneshape.sharding.loaders.sampler import DistributedSampler, MarkFiller
from oneshape.sharding.loaders.xla_loader import XlaLoader, check_hosts_agree
from oneshape.sharding.models.encoders import whisper_inputs
from oneshape.sharding.models.forward import model_inputs, packed_forward
from oneshape.sharding.models.qwen_vl import encode_patches
from oneshape.sharding.models.registry import register_model
from oneshape.sharding.packed.on_torch import (
    TORCH,
    attention_mask,
    bagel_attention_mask,
    batch_mask,
    normalize_pixels,
    seq2seq_masks,
)

if TYPE_CHECKING:
    from oneshape.sharding.models.trainer import PackedTrainer

__all__ = [
    "DistributedSampler",
    "MarkFiller",
    "PackedTrainer",
    "XlaLoader",
    "answer_log_probs",
    "attention_mask",
    "bagel_attention_mask",
    "batch_mask",
    "check_hosts_agree",
    "count_loss_tokens",
    "distillation_loss",
    "encode_patches",
    "example_log_probs",
    "example_sums",
    "image_block_mask",
    "merge_media",
    "model_inputs",
    "normalize_pixels",
    "packed_forward",
    "packed_loss",
    "pair_log_probs",
    "pair_sums",
    "pool_examples",
    "prefix_mask",
    "register_model",
    "seq2seq_masks",
    "spread_examples",
    "token_log_probs",
    "top_logits",
    "vision_attention_mask",
    "whisper_inputs",
]

answer_log_probs = TORCH.answer_log_probs
count_loss_tokens = TORCH.count_loss_tokens
distillation_loss = TORCH.distillation_loss
example_log_probs = TORCH.example_log_probs
example_sums = TORCH.example_sums
image_block_mask = TORCH.image_block_mask
merge_media = TORCH.merge_media
packed_loss = TORCH.packed_loss
pair_log_probs = TORCH.pair_log_probs
pair_sums = TORCH.pair_sums
pool_examples = TORCH.pool_examples
prefix_mask = TORCH.prefix_mask
spread_examples = TORCH.spread_examples
token_log_probs = TORCH.token_log_probs
top_logits = TORCH.top_logits
vision_attention_mask = TORCH.vision_attention_mask


def __getattr__(name: str) -> Any:
    # transformers' Trainer takes seconds to import, and imports torch_xla wherever that is installed.
    if name == "PackedTrainer":
        from oneshape.sharding.models.trainer import PackedTrainer

        return PackedTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
