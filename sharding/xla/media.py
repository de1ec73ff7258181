"""The model's side of media slots: the vision encoder under a mask, and its features merged into the text."""

from typing import Any

import torch
from torch.nn import functional

from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.options import Positive, convert
from oneshape.sharding.xla.model import attention_mask


def merge_media(embeddings: torch.Tensor, features: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The embeddings, with each placeholder's replaced by its feature. Unused slots may hold anything, even NaN.

    Args:
        embeddings: `[B, L, D]`, or `[B, 2, L, D]` for pairs.
        features: The encoder's output for all of a row's slots, `[B, ..., D]`. For pairs it is `[B, F, D]` where the
            sides share their media, and `[B, 2, F, D]` where they do not.
        index: The batch's `image_index`, `video_index` or `audio_index`.
    """
    if index.ndim == 3 and features.ndim == 3:
        features = features[:, None].expand(-1, index.shape[1], -1, -1)
    rows, width = index.shape[:-1], embeddings.shape[-1]
    fits = features.ndim > index.ndim and (*features.shape[: len(rows)], features.shape[-1]) == (*rows, width)
    if embeddings.shape[:-1] != index.shape or not fits:
        raise DataError(
            f"found embeddings {list(embeddings.shape)}, features {list(features.shape)} and an index "
            f"{list(index.shape)}, expected [B, L, D], [B, ..., D] and [B, L]. Reshape the features into rows."
        )
    sources = index.long().clamp(min=0)[..., None].expand(embeddings.shape)
    gathered = features.flatten(len(rows), -2).to(embeddings.dtype).gather(-2, sources)
    return torch.where(index[..., None] >= 0, gathered, embeddings)


def vision_attention_mask(
    segment_ids: torch.Tensor, *, positions: torch.Tensor | None = None, window: int | None = None
) -> torch.Tensor:
    """The bool mask `[B, 1, P, P]` that keeps each patch within its image or time slice. Padding sees padding.

    Args:
        segment_ids: The batch's `patch_segment_ids`, `[B, P]`.
        positions: Its `patch_positions`, `[B, P, 2]`; needed for windows.
        window: The side of Qwen2.5-VL's square windows in patches, `window_size // patch_size`. Patches keep their
            order, so the encoder need not permute them.
    """
    mask = attention_mask(segment_ids, causal=False)
    if window is None:
        return mask
    if positions is None:
        raise ConfigError("found a window but no positions. Pass the batch's patch_positions too.")
    cells = positions // convert(Positive, window, "window")
    return mask & attention_mask(cells[..., 0], causal=False) & attention_mask(cells[..., 1], causal=False)


def encode_patches(
    tower: Any, patches: torch.Tensor, segment_ids: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Runs the layers of a stock Qwen2-VL or Qwen2.5-VL vision tower with static shapes. Gives `[B, P / m², D]`.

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
            "Give another encoder's attention the vision_attention_mask."
        )
    whole = vision_attention_mask(segment_ids)
    masks = [whole] * len(tower.blocks)
    if hasattr(tower, "window_size"):
        merge = tower.spatial_merge_size
        window = tower.window_size // merge // tower.patch_size * merge
        windowed = vision_attention_mask(segment_ids, positions=positions, window=window)
        masks = [whole if layer in tower.fullatt_block_indexes else windowed for layer in range(len(masks))]
    hidden = tower.patch_embed(patches.flatten(0, 1)).unflatten(0, segment_ids.shape)
    cos, sin = (part.unflatten(0, segment_ids.shape) for part in tower.rotary_emb(hidden, positions.flatten(0, 1)))
    for block, mask in zip(tower.blocks, masks, strict=True):
        hidden = hidden + _attend(block.attn, block.norm1(hidden), cos[:, None], sin[:, None], mask)
        hidden = hidden + block.mlp(block.norm2(hidden))
    return tower.merger(hidden.flatten(0, 1)).unflatten(0, (len(patches), -1))


def _attend(layer: Any, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    query, key, value = layer.qkv(hidden).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)

    def rotated(heads: torch.Tensor) -> torch.Tensor:
        first, second = heads.chunk(2, dim=-1)
        return (heads * cos + torch.cat([-second, first], dim=-1) * sin).to(heads.dtype)

    attended = functional.scaled_dot_product_attention(rotated(query), rotated(key), value, attn_mask=mask)
    return layer.proj(attended.transpose(1, 2).flatten(2))
