"""The model's side of media slots: a mask for the vision encoder, and its features merged into the text."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert
from oneshape.sharding.jax.packed import attention_mask


def merge_media(embeddings: ArrayLike, features: ArrayLike, index: ArrayLike) -> jax.Array:
    """The embeddings, with each placeholder's replaced by its feature. Unused slots may hold anything, even NaN.

    Args:
        embeddings: `[B, L, D]`, or `[B, 2, L, D]` for pairs.
        features: The encoder's output for all of a row's slots, `[B, ..., D]`. For pairs it is `[B, F, D]` where the
            sides share their media, and `[B, 2, F, D]` where they do not.
        index: The batch's `image_index`, `video_index` or `audio_index`.
    """
    embeddings, features, index = jnp.asarray(embeddings), jnp.asarray(features), jnp.asarray(index)
    if index.ndim == 3 and features.ndim == 3:
        features = jnp.broadcast_to(features[:, None], (len(features), index.shape[1], *features.shape[1:]))
    rows, width = index.shape[:-1], embeddings.shape[-1]
    fits = features.ndim > index.ndim and (*features.shape[: len(rows)], features.shape[-1]) == (*rows, width)
    if embeddings.shape[:-1] != index.shape or not fits:
        raise DataError(
            f"found embeddings {list(embeddings.shape)}, features {list(features.shape)} and an index "
            f"{list(index.shape)}, expected [B, L, D], [B, ..., D] and [B, L]. Reshape the features into rows."
        )
    features = features.reshape(*rows, -1, width).astype(embeddings.dtype)
    gathered = jnp.take_along_axis(features, jnp.maximum(index, 0)[..., None], axis=-2)
    return jnp.where(index[..., None] >= 0, gathered, embeddings)


def vision_attention_mask(
    segment_ids: ArrayLike, *, positions: ArrayLike | None = None, window: int | None = None
) -> jax.Array:
    """The bool mask `[..., 1, P, P]` that keeps each patch within its image or time slice. Padding sees padding.

    Args:
        segment_ids: The batch's `patch_segment_ids`, `[..., P]`.
        positions: Its `patch_positions`, `[..., P, 2]`; needed for windows.
        window: The side of Qwen2.5-VL's square windows in patches, `window_size // patch_size`. Patches keep their
            order, so the encoder need not permute them.
    """
    mask = attention_mask(segment_ids, causal=False)
    if window is None:
        return mask
    if positions is None:
        raise ConfigError("found a window but no positions. Pass the batch's patch_positions too.")
    cells = jnp.asarray(positions) // convert(Positive, window, "window")
    return mask & attention_mask(cells[..., 0], causal=False) & attention_mask(cells[..., 1], causal=False)
