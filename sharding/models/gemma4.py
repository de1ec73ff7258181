"""Gemma 4: padded patches, and in the larger models, tokens of an image that see each other in the sliding layers."""

from functools import partial, reduce
from typing import Any

import torch

from oneshape.core.errors import DataError
from oneshape.sharding.models import limits
from oneshape.sharding.models.inputs import place, text_inputs, token_types, with_language_inputs
from oneshape.sharding.models.registry import Arguments, Inputs, register_model, replaced
from oneshape.sharding.packed.on_torch import TORCH, Tensors, attention_mask

_STREAMS = {"pixel_values": "image", "pixel_values_videos": "video"}


@register_model("gemma4", reads=_STREAMS, alone=token_types)
def inputs(model: Any, batch: Tensors) -> Inputs:
    streams = {key: modality for key, modality in _STREAMS.items() if key in batch}
    if not streams:
        return text_inputs(model, batch)
    if any(f"{modality}_position_ids" not in batch for modality in streams.values()):
        raise DataError(
            f"the batch, with the keys {sorted(batch)}, is not laid out for {type(model).__name__}. "
            "Use the family gemma4."
        )
    index = reduce(torch.maximum, (batch[f"{modality}_index"] for modality in streams.values()))
    both_ways = model.config.get_text_config().use_bidirectional_attention == "vision"

    def mask(window: int | None) -> torch.Tensor:
        if both_ways and window:
            return TORCH.image_block_mask(batch["segment_ids"], index, window=window)
        return attention_mask(batch["segment_ids"], window=window)

    return with_language_inputs(model, text_inputs(model, batch, mask), partial(_merge, model, batch, streams))


def _merge(model: Any, batch: Tensors, streams: dict[str, str], given: Arguments) -> Arguments:
    tower, embeddings = model.base_model.vision_tower, given["inputs_embeds"]
    for key, modality in streams.items():
        positions = batch[f"{modality}_position_ids"].long()
        with replaced(tower, "forward", partial(_run_tower, tower, limits.mask_dtype(model))):
            features = model.base_model.embed_vision(tower(batch[key].flatten(0, 1), positions.flatten(0, 1)))
        used = (positions[..., 0] >= 0).sum((1, 2)) // tower.config.pooling_kernel_size**2
        embeddings = place(
            model, batch, modality, embeddings, features.reshape(len(used), -1, features.shape[-1]), used
        )
    return {"inputs_embeds": embeddings}


def _run_tower(tower: Any, mask_dtype: Any, patches: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """As the tower's own pass, which would drop the padding by a bool index."""
    padding = positions[..., 0] < 0
    embedded = tower.patch_embedder(patches, positions, padding)
    mask = attention_mask(padding.int(), causal=False, dtype=mask_dtype)
    hidden = tower.encoder(inputs_embeds=embedded, attention_mask=mask, pixel_position_ids=positions).last_hidden_state
    hidden = tower.pooler(hidden, positions, padding, patches.shape[1] // tower.config.pooling_kernel_size**2)[0]
    if tower.config.standardize:
        hidden = (hidden - tower.std_bias.float()) * tower.std_scale.float()
    return hidden.to(embedded.dtype)
