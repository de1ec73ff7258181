"""Tiny made-up examples of the families that take their shape from Gemma's and other processors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.demo.sample import Sample
from oneshape.demo.samples_vision import END, IMAGE, START, VIDEO

_Item = tuple[list[int], dict[str, np.ndarray]]


def _chat(item: Callable[[np.random.Generator], _Item], rng: np.random.Generator) -> dict[str, Any]:
    """Up to two items between words, and an answer."""

    def words() -> list[int]:
        return rng.integers(16, 64, rng.integers(1, 6)).tolist()

    items, prompt, answer = [item(rng) for _ in range(rng.integers(3))], words(), words()
    for ids, _ in items:
        prompt += ids + words()
    keys = dict.fromkeys(key for _, arrays in items for key in arrays)
    media = {key: np.concatenate([arrays[key] for _, arrays in items if key in arrays]) for key in keys}
    return {"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer} | media


def _square(rng: np.random.Generator) -> _Item:
    return [START, *[IMAGE] * 4, END], {"pixel_values": rng.standard_normal((1, 3, 4, 4), np.float32)}


def _tiled(rng: np.random.Generator) -> _Item:
    tiles = int(rng.integers(1, 4))
    table = {"tiles_per_image": [tiles], "tokens_per_image": [3 * tiles + 1], "image_sizes": [[4, 4 * tiles]]}
    arrays = {key: np.array(value) for key, value in table.items()}
    return [IMAGE] * (3 * tiles + 1), arrays | {"pixel_values": rng.standard_normal((tiles, 3, 4, 4), np.float32)}


def _patched(rng: np.random.Generator) -> _Item:
    video, frames = rng.random() < 0.4, int(rng.integers(1, 3))
    down, across = rng.integers(1, 3, 2)
    count, slots = 4 * down * across, frames if video else 1
    pixels, positions = np.zeros((slots, 16, 12), np.float32), np.full((slots, 16, 2), -1)
    pixels[:, :count] = rng.random((slots, count, 12))
    positions[:, :count] = np.indices((2 * down, 2 * across)).reshape(2, -1).T[:, ::-1]
    ids = [START, *[VIDEO if video else IMAGE] * (count // 4), END] * slots
    if video:
        arrays = {"pixel_values_videos": pixels, "video_position_ids": positions}
        return ids, arrays | {"num_frames_per_video": np.array([frames])}
    return ids, {"pixel_values": pixels, "image_position_ids": positions}


_TILES = {"length": 64, "max_tiles": 8, "image_size": 4, "image_token_id": IMAGE}
_MARKERS = {"image_start_token_id": START, "image_end_token_id": END}
_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 4, "max_video_soft_tokens": 4}
_GEMMA4 = {"length": 64, "max_images": 4, "max_frames": 6, "image_token_id": IMAGE, "video_token_id": VIDEO}

SAMPLES: dict[str, Sample] = {
    "auto": Sample(_TILES | {"image_fields": {"image_sizes": [2]}}, partial(_chat, _tiled)),
    "gemma3": Sample(_TILES | _MARKERS | {"image_seq_length": 4}, partial(_chat, _square)),
    "gemma4": Sample(_GEMMA4 | _PATCHES | _MARKERS, partial(_chat, _patched)),
    "paligemma": Sample(_TILES | {"image_seq_length": 4}, partial(_chat, _square)),
}
