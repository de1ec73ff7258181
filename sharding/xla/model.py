"""Attention masks, losses and model arguments for packed batches. All run on the device, with static shapes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS, layout_of, layout_with_targets
from oneshape.collators.options import Positive, convert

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
    allowed = _same(segment_ids)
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
    if logits.shape[:-1] != targets.shape:
        raise DataError(
            f"the logits have shape {list(logits.shape)}, expected {list(targets.shape)} and the vocabulary. "
            "Pass those of every position, unshifted."
        )
    losses = functional.cross_entropy(
        logits.float().flatten(0, -2), targets.flatten().long(), ignore_index=IGNORE, reduction="none"
    )
    layout = layout_with_targets(batch)
    weights = (targets != IGNORE if layout.weights is None or layout.binary else batch[layout.weights]).flatten()
    if LOSS_WEIGHTS in batch:
        losses = losses * _at_logits(batch[LOSS_WEIGHTS], layout.shifted, 0).flatten()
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


def count_loss_tokens(batch: Tensors) -> torch.Tensor:
    """The tokens with a loss in this batch, on its device. Unlike the plan's count, it leaves out skipped records."""
    return (loss_targets(batch) != IGNORE).sum()


def model_inputs(batch: Tensors, model: torch.nn.Module) -> dict[str, Any]:
    """The arguments with which a stock transformers language model treats each packed example as if it were alone.

    They are `input_ids`, `position_ids`, `use_cache=False` and the `attention_mask` that this model needs: bool for
    sdpa, additive for eager attention, with its sliding window, and one for each kind of layer where it has several.
    There are no `labels`: pass the logits to `packed_loss`.

    Args:
        batch: In any `causal_lm` layout.
        model: The model, bare or wrapped. One whose examples a mask cannot keep apart is refused.
    """
    layout = layout_of(batch)
    if not all(key in batch for key in (layout.ids, layout.positions, layout.segments)):
        raise DataError(
            f"the batch has the keys {sorted(batch)}, expected input_ids, position_ids, segment_ids or another "
            "causal_lm layout. Pass the whole batch."
        )
    positions, segments = batch[layout.positions], batch[layout.segments]
    stock = stock_model(model)
    config = stock.config.get_text_config()
    dtype = stock.dtype if config._attn_implementation == "eager" else torch.bool
    masks = {}
    for kind in _layer_kinds(stock):
        allowed = attention_mask(segments, window=config.sliding_window if kind == "sliding_attention" else None)
        if kind == "chunked_attention":
            allowed = allowed & _same(positions // config.attention_chunk_size)
        masks[kind] = mask_as(allowed, dtype)
    return {
        "input_ids": batch[layout.ids],
        "position_ids": positions,
        "attention_mask": masks if len(masks) > 1 else masks.popitem()[1],
        "use_cache": False,
    }


def _same(values: torch.Tensor) -> torch.Tensor:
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
    targets = _at_logits(batch[layout.targets], layout.shifted, IGNORE)
    return targets if layout.weights is None else targets.masked_fill(batch[layout.weights] == 0, IGNORE)


def _at_logits(values: torch.Tensor, shifted: bool, pad: float) -> torch.Tensor:
    """A value of each target, at the logits that predict it."""
    return values if shifted else functional.pad(values[..., 1:], (0, 1), value=pad)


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


def _layer_kinds(model: Any) -> list[str]:
    """The kinds of attention in the model, under transformers' names. Raises if masks are not enough."""
    name, config = type(model).__name__, model.config.get_text_config()
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ConfigError(
            f"{name} uses {config._attn_implementation} attention, which takes no dense mask. "
            "Load it with attn_implementation='sdpa' or 'eager', or give your kernel the segment ids."
        )
    if getattr(config, "layer_types", None):
        kinds = sorted(set(config.layer_types))
    else:
        # A checkpoint's configuration may hold a window that its class, and so its model, knows nothing of.
        slides = hasattr(type(config), "sliding_window") and config.sliding_window
        kinds = ["sliding_attention" if slides else "full_attention"]
    others = [kind for kind in kinds if kind not in ("full_attention", "sliding_attention", "chunked_attention")]
    if others:
        reason = f"has {others[0]} layers, which a mask does not stop"
    elif "position_ids" not in inspect.signature(model.forward).parameters:
        reason = "takes no position_ids"
    elif any(hasattr(type(module), "create_position_ids_from_input_ids") for module in model.modules()):
        reason = "counts positions from its pad id"
    elif getattr(config, "alibi", False):
        reason = "takes its positions from a 2-D attention_mask"
    else:
        return kinds
    raise ConfigError(
        f"{name} {reason}, so a packed example would not be treated as if it were alone. "
        "Use packing: none, and pass it input_ids and attention_mask=segment_ids > 0."
    )
