"""The model's side of media slots: the mask of the vision encoder, and its features merged into the text."""

import torch

from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert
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
