"""The torch side: a loader, a sampler, masks and losses. torch_xla is imported only when it is needed."""

from oneshape.sharding.xla.agreement import check_hosts_agree
from oneshape.sharding.xla.bagel import bagel_attention_mask
from oneshape.sharding.xla.loader import XlaLoader
from oneshape.sharding.xla.media import encode_patches, merge_media, vision_attention_mask
from oneshape.sharding.xla.model import attention_mask, count_loss_tokens, model_inputs, packed_loss
from oneshape.sharding.xla.pairs import pair_log_probs, pair_sums
from oneshape.sharding.xla.sampler import DistributedSampler, MarkFiller
from oneshape.sharding.xla.whisper import whisper_inputs

__all__ = [
    "DistributedSampler",
    "MarkFiller",
    "XlaLoader",
    "attention_mask",
    "bagel_attention_mask",
    "check_hosts_agree",
    "count_loss_tokens",
    "encode_patches",
    "merge_media",
    "model_inputs",
    "packed_loss",
    "pair_log_probs",
    "pair_sums",
    "vision_attention_mask",
    "whisper_inputs",
]
