"""Attention masks and losses for packed batches. All run on the device, with static shapes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS, layout_with_targets, look_shifted
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert

Tensors = Mapping[str, torch.Tensor]


def attention_mask(
    segment_ids: torch.Tensor, *, causal: bool = True, window: int | None = None, dtype: torch.dtype = torch.bool
) -> torch.Tensor:
    """The `[B, 1, L, L]` mask that keeps attention inside each example. For the segments `1 1 2 0`:

        1 . . .
        1 1 . .
        . . 1 .
        . . . 1      padding sees itself, so that no softmax is empty

    Args:
        segment_ids: `[B, L]`.
        causal: Whether a token sees only itself and those before it.
        window: A token sees only tokens that are fewer than this many places away.
        dtype: bool gives true where attention is allowed. A float type gives a mask to add to the scores.
    """
    if segment_ids.ndim != 2:
        raise DataError(f"segment_ids has shape {list(segment_ids.shape)}, expected [rows, length].")
    allowed = same(segment_ids)
    places = torch.arange(segment_ids.shape[1], dtype=torch.int32, device=segment_ids.device)
    distance = places[:, None] - places[None, :]
    if causal:
        allowed = allowed & (distance >= 0)
    if window is not None:
        allowed = allowed & (distance.abs() < convert(Positive, window, "window"))
    return mask_as(allowed, dtype)


def packed_loss(
    logits: torch.Tensor, batch: Tensors, *, loss_tokens: float | torch.Tensor | None = None
) -> torch.Tensor:
    """The cross entropy of a batch of any family that has labels, per loss token, in float32. Filler gives 0.

    Args:
        logits: `[B, L, vocabulary]`, unshifted, as the model gives them.
        batch: The batch that they came from. Its `loss_weights`, if it has them, multiply each token's loss, and leave
            the divisor as it is. The tokens of `bagel` are weighted by its `ce_weights`.
        loss_tokens: What to divide the sum by, in place of this batch's own count. Where the gradients of N replicas
            are averaged, as by `xm.optimizer_step`, pass `loader.loss_tokens / N`. A new value compiles nothing.
    """
    targets = loss_targets(batch)
    losses = token_losses(logits, targets).flatten()
    layout = layout_with_targets(batch)
    weights = (targets != IGNORE if layout.weights is None or layout.binary else batch[layout.weights]).flatten()
    if LOSS_WEIGHTS in batch:
        losses = losses * _at_logits(batch, LOSS_WEIGHTS, 0).flatten()
    total = (losses * weights).sum()
    if loss_tokens is None:
        count = weights.sum()
    elif isinstance(loss_tokens, torch.Tensor) and loss_tokens.device == total.device:
        count = loss_tokens
    else:
        # torch_xla writes a scalar 0 or 1 into the graph, and merges scalars that are equal. A vector is always data.
        count = torch.tensor([float(loss_tokens)], dtype=torch.float32).to(total.device)
    count = count.float().reshape(())
    return total / torch.where(count > 0, count, torch.ones_like(count))


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The cross entropy at each position in float32, and 0 where the target is IGNORE."""
    if logits.shape[:-1] != targets.shape:
        raise DataError(
            f"the logits have shape {list(logits.shape)}, expected {list(targets.shape)} and the vocabulary. "
            "Pass those of every position, unshifted."
        )
    losses = functional.cross_entropy(
        logits.float().flatten(0, -2), targets.flatten().long(), ignore_index=IGNORE, reduction="none"
    )
    return losses.view(targets.shape)


def count_loss_tokens(batch: Tensors) -> torch.Tensor:
    """The tokens with a loss in this batch, on its device. Unlike the plan's count, it leaves out skipped records."""
    return (loss_targets(batch) != IGNORE).sum()


def same(values: torch.Tensor) -> torch.Tensor:
    """`[B, 1, L, L]`: whether two tokens have the same value."""
    return values[:, None, :, None] == values[:, None, None, :]


def mask_as(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return allowed
    if not dtype.is_floating_point:
        raise ConfigError(f"dtype: found {dtype}, expected torch.bool or a float type.")
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)


def loss_targets(batch: Tensors) -> torch.Tensor:
    """What each position is to predict, or IGNORE."""
    layout = layout_with_targets(batch)
    targets = _at_logits(batch, layout.targets, IGNORE)
    return targets if layout.weights is None else targets.masked_fill(batch[layout.weights] == 0, IGNORE)


def _at_logits(batch: Tensors, key: str, pad: float) -> torch.Tensor:
    """A value of each target, at the logits that predict it."""
    layout, values = layout_with_targets(batch), batch[key]
    if layout.shifted:
        return values
    if not layout.either:
        return _following(values, pad)
    return torch.where(look_shifted(batch, _following)[..., None], values, _following(values, pad))


def _following(values: torch.Tensor, pad: float) -> torch.Tensor:
    return functional.pad(values[..., 1:], (0, 1), value=pad)


def stock_model(model: torch.nn.Module) -> Any:
    """The transformers model inside any DDP, FSDP, PEFT or compiled wrapper."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    # Wrappers forward attributes, so it is the class that is asked.
    stock = next((module for module in modules if hasattr(type(module), "config_class")), None)
    if stock is None:
        raise ConfigError(
            f"model: found a {type(model).__name__}, expected a transformers model. For others, use attention_mask."
        )
    return stock
