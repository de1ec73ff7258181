"""The Qwen-VL models: patches of images and videos, three positions a token, and Qwen3-VL's DeepStack."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from oneshape.core.errors import ConfigError, DataError
from oneshape.sharding.models.inputs import place, text_inputs, token_types, with_language_inputs
from oneshape.sharding.models.registry import Arguments, Inputs, register_model, replaced
from oneshape.sharding.packed.on_torch import TORCH, Tensors

_STREAMS = {"pixel_values": ("image", "patch"), "pixel_values_videos": ("video", "video_patch")}
_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


@register_model(*_MODELS, reads=_STREAMS, alone=token_types)
def inputs(model: Any, batch: Tensors) -> Inputs:
    arguments, keys = text_inputs(model, batch, mrope=True), [key for key in _STREAMS if key in batch]
    timed = model.config.model_type == "qwen2_5_vl"
    if any(f"{_STREAMS[key][1]}_segment_ids" not in batch for key in keys) or (
        "pixel_values_videos" in batch and timed != ("second_per_grid_ts" in batch)
    ):
        raise DataError(
            f"the batch, with the keys {sorted(batch)}, is not laid out for {type(model).__name__}. "
            "Use the model's own family: qwen2vl, qwen2_5vl or qwen3vl."
        )
    return with_language_inputs(model, arguments, partial(_merge, model, batch, keys)) if keys else arguments


def _merge(model: Any, batch: Tensors, keys: list[str], given: Arguments) -> Arguments:
    tower, embeddings = model.base_model.visual, given["inputs_embeds"]
    levels = [embeddings] + [torch.zeros_like(embeddings)] * len(getattr(tower, "deepstack_visual_indexes", ()))
    for key in keys:
        modality, prefix = _STREAMS[key]
        segments, positions = batch[f"{prefix}_segment_ids"].flatten(0, -2), batch[f"{prefix}_positions"].flatten(0, -3)
        features = run_tower(tower, batch[key].flatten(0, -3), segments, positions)
        used = (segments > 0).sum(-1) // tower.spatial_merge_size**2
        levels = [place(model, batch, modality, *pair, used) for pair in zip(levels, features, strict=True)]
    if len(levels) == 1:
        return {"inputs_embeds": levels[0]}
    # DeepStack adds to `hidden[visual_pos_masks]`. Row numbers in place of a bool mask keep that shape static.
    rows = torch.arange(len(embeddings), device=embeddings.device)
    return {"inputs_embeds": levels[0], "visual_pos_masks": rows, "deepstack_visual_embeds": levels[1:]}


def encode_patches(
    tower: Any, patches: torch.Tensor, segment_ids: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Runs a stock Qwen2-VL or Qwen2.5-VL vision tower with static shapes. Gives `[B, P / m², D]`.

    The tower's own `forward` splits the patches by the values of the grids, so it compiles anew for every batch.

    Args:
        tower: The model's `visual`.
        patches: The batch's `pixel_values`, `[B, P, values]`, or those of its videos.
        segment_ids: Their `patch_segment_ids`.
        positions: Their `patch_positions`.
    """
    kind = getattr(getattr(tower, "config", None), "model_type", "")
    if kind.removesuffix("_vision") not in ("qwen2_vl", "qwen2_5_vl") or not hasattr(tower, "blocks"):
        raise ConfigError(
            f"tower: found a {type(tower).__name__}, expected the `visual` of a Qwen2-VL or Qwen2.5-VL model. "
            "Use packed_forward, or give another encoder's attention the vision_attention_mask."
        )
    return run_tower(tower, patches, segment_ids, positions)[0]


def run_tower(
    tower: Any, patches: torch.Tensor, segment_ids: torch.Tensor, positions: torch.Tensor
) -> list[torch.Tensor]:
    """The tower's features `[B, P / m², D]`, and after them those of Qwen3-VL's DeepStack."""
    width = tower.patch_embed.in_channels * tower.patch_embed.temporal_patch_size * tower.patch_embed.patch_size**2
    if not patches.is_floating_point():
        raise DataError(f"the patches are {patches.dtype}, expected floats. Pass the batch through normalize_pixels.")
    if patches.shape[-1] != width:
        raise DataError(
            f"a patch has {patches.shape[-1]} values, but this {type(tower).__name__} takes {width}. "
            "Use the model's own processor and family."
        )
    with replaced(tower, "forward", partial(_forward, tower)):
        outputs = tower(patches.flatten(0, 1), segment_ids=segment_ids, positions=positions)
    return [features.unflatten(0, (len(patches), -1)) for features in outputs]


def _forward(
    tower: Any, patches: torch.Tensor, *, segment_ids: torch.Tensor, positions: torch.Tensor
) -> list[torch.Tensor]:
    whole = TORCH.vision_attention_mask(segment_ids)
    masks = [whole] * len(tower.blocks)
    if hasattr(tower, "window_size"):
        merge = tower.spatial_merge_size
        window = tower.window_size // merge // tower.patch_size * merge
        windowed = TORCH.vision_attention_mask(segment_ids, positions=positions, window=window)
        masks = [whole if layer in tower.fullatt_block_indexes else windowed for layer in range(len(masks))]
    hidden = tower.patch_embed(patches)
    if hasattr(tower, "pos_embed"):
        hidden = hidden + _learnt_positions(tower, whole, positions).to(hidden.dtype)
    rotation = tower.rotary_emb(hidden, positions.flatten(0, 1))
    tapped, deep = list(getattr(tower, "deepstack_visual_indexes", ())), []
    for layer, (block, mask) in enumerate(zip(tower.blocks, masks, strict=True)):
        _teach_masks(block.attn)
        hidden = block(hidden, cu_seqlens=None, position_embeddings=rotation, patch_mask=mask)
        if layer in tapped:
            deep.append(tower.deepstack_merger_list[tapped.index(layer)](hidden))
    return [tower.merger(hidden), *deep]


def _learnt_positions(tower: Any, same_item: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Qwen3-VL's square table of embeddings, stretched bilinearly over each image or time slice, corner to corner."""
    side, taps, weights = tower.num_grid_per_side, [], []
    for places in positions.unbind(-1):
        last = (same_item[:, 0] * places[:, None, :]).amax(-1)
        exact = (places.float() * (side - 1) / last.clamp(min=1)).flatten()
        below = exact.floor()
        taps.append(torch.stack([below, below + 1], -1).clamp(max=side - 1).long())
        weights.append(torch.stack([1 - (exact - below), exact - below], -1))
    corners = tower.pos_embed((taps[0][:, :, None] * side + taps[1][:, None, :]).flatten(1))
    return (corners * (weights[0][:, :, None] * weights[1][:, None, :]).flatten(1)[..., None]).sum(1)


def _teach_masks(layer: Any) -> None:
    """Lets an attention layer take `patch_mask`, and leaves every call without one as it was.

    This stays in place, because gradient checkpointing calls the layer again in the backward pass.
    """
    if not hasattr(layer, "forward_without_mask"):
        layer.forward_without_mask, layer.forward = layer.forward, partial(_attend, layer)


def _attend(layer: Any, *arguments: Any, patch_mask: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    if patch_mask is None:
        return layer.forward_without_mask(*arguments, **options)
    rows = (len(patch_mask), -1)
    cos, sin = (part.unflatten(0, rows)[:, None].float() for part in options["position_embeddings"])
    heads = layer.qkv(arguments[0]).unflatten(0, rows).unflatten(-1, (3, layer.num_heads, -1))
    query, key, value = heads.permute(2, 0, 3, 1, 4)

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, dim=-1)
        return (heads * cos + torch.cat([-second, first], dim=-1) * sin).to(heads.dtype)

    attended = functional.scaled_dot_product_attention(rotated(query), rotated(key), value, attn_mask=patch_mask)
    return layer.proj(attended.transpose(1, 2).flatten(2).flatten(0, 1))
