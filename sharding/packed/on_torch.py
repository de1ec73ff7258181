"""The masks and losses in torch. A mask can also be made of floats, to add to the scores of attention."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import layout_with_targets
from oneshape.collators.pixels import normalized
from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding.loaders.replicas import IS_PART, LOSS_SHARE, gradient_replicas, sum_over_replicas
from oneshape.sharding.packed.distillation import Distillation
from oneshape.sharding.packed.framework import Array, Arrays
from oneshape.sharding.packed.losses import LAST
from oneshape.sharding.packed.masks import Masks

Tensors = Mapping[str, torch.Tensor]


class _OnTorch(Masks, Distillation):
    xp = torch

    def array(self, values: Any, dtype: Any = None) -> Array:
        return torch.as_tensor(local(values), dtype=dtype)

    def packed_loss(self, logits: Array, batch: Arrays, *, loss_tokens: Array | float | None = None) -> Array:
        if local(logits) is logits:
            return super().packed_loss(
                logits, {key: local(array) for key, array in batch.items()}, loss_tokens=loss_tokens
            )
        from torch.distributed.tensor import DTensor, Partial, Replicate

        # The gradients of DTensors are summed over the mesh, so this is the loss of the global batch.
        mesh, targets = logits.device_mesh, batch[layout_with_targets(batch).targets]
        placements = getattr(targets, "placements", [Replicate()] * mesh.ndim)
        summed = [Partial() if each.is_shard() else each for each in placements]
        if loss_tokens is None and any(each.is_shard() for each in placements):
            loss_tokens = DTensor.from_local(self.count_loss_tokens(batch).float(), mesh, summed).full_tensor()
        own = self.packed_loss(logits.redistribute(mesh, placements).to_local(), batch, loss_tokens=loss_tokens)
        return DTensor.from_local(own, mesh, summed).full_tensor()

    packed_loss.__doc__ = Distillation.packed_loss.__doc__

    def arange(self, count: int, like: Array) -> Array:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def following(self, values: Array, pad: float) -> Array:
        return functional.pad(values[..., 1:], (0, 1), value=pad)

    def sort(self, first: Array, second: Array, *others: Array) -> tuple[Array, ...]:
        order = (first.long() * 2**32 + second).sort(-1).indices
        return tuple(values.gather(-1, order) for values in (first, second, *others))

    def is_at_hand(self, array: Array) -> bool:
        return bool(array.device.type == "cpu") and not torch.compiler.is_compiling()

    def take(self, features: Array, index: Array) -> Array:
        return features.gather(-2, index.long()[..., None].expand(*index.shape, features.shape[-1]))

    def sum_chosen(self, chosen: Array, values: Array) -> Array:
        return chosen.float() @ values.float().mT

    def cross_entropy(self, logits: Array, targets: Array) -> Array:
        flat = logits.flatten(0, -2), targets.masked_fill(targets == LAST, IGNORE).flatten().long()
        return functional.cross_entropy(*flat, ignore_index=IGNORE, reduction="none").view(targets.shape)

    def _top(self, logits: Array, count: int) -> tuple[Array, Array]:
        return logits.topk(count)

    def _log_probs(self, logits: Array, ids: Array | None = None) -> Array:
        return (logits if ids is None else logits.gather(-1, ids.long())) - logits.logsumexp(-1, keepdim=True)

    def _divisor(self, total: Array, own: Array, batch: Arrays, loss_tokens: Any) -> Array:
        count = _share(total, own, batch) if loss_tokens is None else loss_tokens
        if not isinstance(count, torch.Tensor) or count.device != total.device:
            # torch_xla writes a scalar 0 or 1 into the graph, and merges equal scalars. A vector is always data.
            count = torch.tensor([float(count)], dtype=torch.float32).to(total.device)
        return count.float().reshape(())


def local(values: Any) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    tensors = sys.modules.get("torch.distributed.tensor")
    return values.to_local() if tensors and isinstance(values, tensors.DTensor) else values


def _share(total: torch.Tensor, own: torch.Tensor, batch: Tensors) -> torch.Tensor:
    """This replica's equal share of the global batch's loss tokens.

    Only a replica that is training on its part of a batch asks the others. They are then at the same step, since
    their gradients are about to be averaged.
    """
    if LOSS_SHARE in batch:
        return batch[LOSS_SHARE].sum()
    count, is_part = gradient_replicas(total.device), IS_PART in batch
    if is_part and count > 1 and total.requires_grad:
        return sum_over_replicas(own.float()) / count
    if (is_part and torch.is_grad_enabled()) or (count > 1 and total.requires_grad):
        raise ConfigError(
            "loss_tokens: found none, and the batch does not say how many the other replicas have. Pass the batch "
            "with all the keys that XlaLoader gave it, or pass the global batch's count divided by the replicas."
        )
    return own


TORCH = _OnTorch()


def attention_mask(
    segment_ids: torch.Tensor, *, causal: bool = True, window: int | None = None, dtype: torch.dtype = torch.bool
) -> torch.Tensor:
    """The `[B, 1, L, L]` mask that keeps each token within its own example. Padding attends to padding.

    Args:
        segment_ids: `[B, L]`.
        causal: Whether to hide later tokens.
        window: For sliding-window attention: hide tokens that are this many places away, or more.
        dtype: bool gives true where attention is allowed. A float type gives a mask to add to the scores.
    """
    if segment_ids.ndim != 2:
        raise DataError(f"segment_ids has shape {list(segment_ids.shape)}, expected [rows, length].")
    return mask_as(TORCH.attention_mask(segment_ids, causal=causal, window=window), dtype)


def batch_mask(batch: Tensors, *, window: int | None = None, dtype: torch.dtype = torch.bool) -> torch.Tensor:
    """The `[B, 1, L, L]` mask of a batch in any layout, with or without shared prefixes.

    It is causal, except for `masked_lm` and `bagel`. `window` and `dtype` are as for `attention_mask`, and in a tree
    the window is measured along each sequence.
    """
    return mask_as(TORCH.batch_mask(batch, window=window), dtype)


def bagel_attention_mask(batch: Tensors, *, dtype: torch.dtype = torch.bool) -> torch.Tensor:
    """The `[B, 1, L, L]` mask of a `bagel` batch, in a `dtype` as for `attention_mask`."""
    return mask_as(TORCH.bagel_attention_mask(batch), dtype)


def seq2seq_masks(batch: Tensors, *, dtype: torch.dtype = torch.bool) -> tuple[torch.Tensor, ...]:
    """The masks of the encoder, the decoder and cross-attention, in a `dtype` as for `attention_mask`."""
    return tuple(mask_as(mask, dtype) for mask in TORCH.seq2seq_masks(batch))


def normalize_pixels(batch: Tensors, dtype: torch.dtype = torch.float32) -> dict[str, torch.Tensor]:
    """The batch that `pixel_dtype: float32` would have given, from one of `uint8`. `packed_forward` does this itself.

    Args:
        batch: Of any family, with any axes in front. One whose pixels are floats comes back as it is.
        dtype: That of the result. The arithmetic is in float32.
    """
    return normalized(batch, TORCH.arange, torch.where, lambda values: values.to(dtype))


def mask_as(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A bool mask as it is, or as floats to add to the scores."""
    if dtype == torch.bool:
        return allowed
    if not dtype.is_floating_point:
        raise ConfigError(f"dtype: found {dtype}, expected torch.bool or a float type.")
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
