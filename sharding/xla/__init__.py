"""The torch side: a loader, a sampler, stock models and losses. torch_xla is imported only when it is needed."""

from typing import Any

from oneshape.sharding.xla.agreement import check_hosts_agree
from oneshape.sharding.xla.bagel import bagel_attention_mask
from oneshape.sharding.xla.block_masks import image_block_mask, prefix_mask
from oneshape.sharding.xla.forward import model_inputs, packed_forward
from oneshape.sharding.xla.loader import XlaLoader
from oneshape.sharding.xla.media import merge_media, vision_attention_mask
from oneshape.sharding.xla.model import attention_mask, count_loss_tokens, packed_loss
from oneshape.sharding.xla.pairs import pair_log_probs, pair_sums
from oneshape.sharding.xla.patches import encode_patches
from oneshape.sharding.xla.pixels import normalize_pixels
from oneshape.sharding.xla.registry import register_model
from oneshape.sharding.xla.sampler import DistributedSampler, MarkFiller
from oneshape.sharding.xla.segments import example_log_probs, example_sums, pool_examples
from oneshape.sharding.xla.seq2seq import seq2seq_masks
from oneshape.sharding.xla.whisper import whisper_inputs

__all__ = [
    "DistributedSampler",
    "MarkFiller",
    "PackedTrainer",
    "XlaLoader",
    "attention_mask",
    "bagel_attention_mask",
    "check_hosts_agree",
    "count_loss_tokens",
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
    "vision_attention_mask",
    "whisper_inputs",
]


def __getattr__(name: str) -> Any:
    # transformers' Trainer takes seconds to import, and imports torch_xla wherever that is installed.
    if name == "PackedTrainer":
        from oneshape.sharding.xla.trainer import PackedTrainer

        return PackedTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
