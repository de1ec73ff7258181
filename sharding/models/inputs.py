"""What the models' functions share: a batch's ids, positions and masks, and media features at their placeholders."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding.models import limits
from oneshape.sharding.models.registry import Arguments, Inputs, amended, under
from oneshape.sharding.packed.on_torch import TORCH, Tensors, attention_mask, batch_mask, mask_as

Mask = Callable[..., torch.Tensor]
"""Takes `window=`, and gives a bool mask."""


def text_arrays(model: Any, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The ids, positions and segment ids of a batch in any layout, for a model whose mask is made of those."""
    limits.refuse_trees(model, batch, "has a mask of its own kind")
    return _arrays(batch)


def _arrays(batch: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    layout = layout_of(batch)
    if layout.encoder:
        raise ConfigError(
            "the batch is for an encoder and a decoder, but the model is not known to have both, and would miss one "
            "side. Use T5, or register_model with seq2seq_masks; or use the collator causal_lm."
        )
    if not all(key in batch for key in (layout.ids, layout.positions, layout.segments)):
        raise DataError(
            f"the batch has the keys {sorted(batch)}, expected input_ids, position_ids, segment_ids or another "
            "causal_lm layout. Pass the whole batch."
        )
    return batch[layout.ids], batch[layout.positions], batch[layout.segments]


def layer_masks(model: Any, mask: Mask, positions: torch.Tensor) -> Any:
    """A mask as the model takes it: in the dtype of its attention, and one for each kind of layer if it has several."""
    config, dtype, masks = model.config.get_text_config(), limits.mask_dtype(model), {}
    for kind in limits.layer_kinds(config):
        allowed = mask(window=config.sliding_window if kind == "sliding_attention" else None)
        if kind == "chunked_attention":
            allowed = allowed & attention_mask(positions // config.attention_chunk_size, causal=False)
        masks[kind] = mask_as(allowed, dtype)
    return masks if len(masks) > 1 else masks.popitem()[1]


def text_inputs(model: Any, batch: Tensors, mask: Mask | None = None, *, mrope: bool = False) -> Arguments:
    """The arguments of a language model, or an error that says why its examples cannot be kept apart.

    Args:
        model: A transformers model.
        batch: In any `causal_lm` layout.
        mask: The model's own kind of mask, if that is not causal.
        mrope: Whether the model takes several positions for each token.
    """
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise ConfigError(f"{name} has an encoder and a decoder, whose masks are not known. Use register_model.")
    ids, positions, segments = _arrays(batch) if mask is None else text_arrays(model, batch)
    if positions.ndim == 3 and not mrope:
        raise DataError(f"the batch has M-RoPE positions, which {name} is not known to take. Use the model's family.")
    limits.require_fixed_shape_serves(model, ids.shape[-1])
    inputs = {"input_ids": ids, "use_cache": False}
    if positions.ndim == 3:
        # A fourth row in front holds plain positions, from which transformers would build masks of its own.
        inputs["position_ids"] = positions[:, -3:].transpose(0, 1)
    causal = mask is None and limits.is_causal(model)
    if causal:
        limits.refuse_masked(model, batch)
    reason = limits.why_not_packed(model, ids.shape[-1])
    if mask is None and not causal:
        reason = "attends in both directions, under a mask that is not known (see register_model)"
    if against_trees := reason or limits.why_no_trees(model, ids.shape[-1]):
        limits.refuse_trees(model, batch, against_trees)
    if reason is None:
        masks = layer_masks(model, mask or partial(batch_mask, batch), positions)
        return {"position_ids": positions, "attention_mask": masks} | inputs
    if mask is not None:
        raise ConfigError(f"{name} {reason}, so it cannot be given the mask that it needs. Use register_model.")
    limits.require_unpacked(model, segments, reason)
    # A causal model never sees the padding after an example, and would read a 2-D mask back from the device.
    return inputs if causal else inputs | {"attention_mask": (segments == segments[:, :1]).long()}


def with_language_inputs(model: Any, inputs: Arguments, change: Callable[[Arguments], Arguments]) -> Inputs:
    """Gives `inputs`, while `change` amends the arguments that the model passes on to its language model."""
    return under(amended(model.get_decoder(), change), inputs)


def place(
    model: Any, batch: Tensors, modality: str, embeddings: torch.Tensor, features: torch.Tensor, used: torch.Tensor
) -> torch.Tensor:
    """The embeddings with features `[rows, F, D]` at the placeholders. `used` counts the real features of each row.

    The stock forward pass raises unless its own placeholders are as many as the features. So does this, except on
    XLA, where nothing is read back and the row becomes NaN instead.
    """
    index, token = batch[f"{modality}_index"], getattr(model.config, f"{modality}_token_id")
    if len(features) != len(index):  # The sides of a pair share their media.
        features, used = (values[:, None].expand(-1, 2, *values.shape[1:]).flatten(0, 1) for values in (features, used))
    own = batch["input_ids"] == token
    wrong = (own != (index >= 0)).any(-1) | (own.sum(-1) != used)
    if index.device.type == "xla":
        features = features + torch.where(wrong, torch.nan, 0.0).to(features.dtype)[:, None, None]
    elif wrong.any():
        row = int(wrong.int().argmax())
        raise DataError(
            f"row {row} has {int((index[row] >= 0).sum())} {modality} placeholders, of which {int(own[row].sum())} are "
            f"the model's token {token}, but {type(model).__name__} makes {int(used[row])} features of its media. "
            f"Give the collator the model's {modality}_token_id, and its image_seq_length or spatial_merge_size."
        )
    return TORCH.merge_media(embeddings, features, index.clamp(max=features.shape[1] - 1))


def token_types(model: Any, example: Tensors) -> Arguments:
    """What the stock pass of a model of images and videos needs for one example."""
    ids, config = example["input_ids"], model.config
    return {"mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id)}
