"""The Qwen-VL models: patches of images and videos, three positions a token, and Qwen3-VL's DeepStack."""

from functools import partial
from typing import Any

import torch

from oneshape.core.errors import DataError
from oneshape.sharding.xla.hooks import Arguments
from oneshape.sharding.xla.merging import place, with_language_inputs
from oneshape.sharding.xla.model import Tensors
from oneshape.sharding.xla.patches import run_tower
from oneshape.sharding.xla.pixels import normalize_pixels
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.text import text_inputs

_STREAMS = {"pixel_values": ("image", "patch"), "pixel_values_videos": ("video", "video_patch")}
_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")


def _alone(model: Any, example: Tensors) -> Arguments:
    ids, config = example["input_ids"], model.config
    return {"mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id)}


@register_model(*_MODELS, reads=_STREAMS, alone=_alone)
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
    return (
        with_language_inputs(model, arguments, partial(_merge, model, normalize_pixels(batch), keys))
        if keys
        else arguments
    )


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
