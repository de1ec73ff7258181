"""Made-up examples for the text, speech and generation families."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_BOS, _EOS, _IMAGE_START, _IMAGE_END, _MASK = range(1, 6)


@dataclass(frozen=True)
class Sample:
    """Small options for `collators.get`, and a maker of varied examples that each fit a row under them."""

    options: dict[str, Any]
    example: Callable[[np.random.Generator], dict[str, Any]]


def _words(rng: np.random.Generator, fewest: int, most: int) -> list[int]:
    return rng.integers(10, 100, rng.integers(fewest, most + 1)).tolist()


def _noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _document(rng: np.random.Generator) -> dict[str, Any]:
    return {"input_ids": [*_words(rng, 2, 40), _EOS]}


def _instruction(rng: np.random.Generator) -> dict[str, Any]:
    prompt, answer = [_BOS, *_words(rng, 2, 16)], [*_words(rng, 1, 12), _EOS]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def _translation(rng: np.random.Generator) -> dict[str, Any]:
    return _document(rng) | {"labels": [*_words(rng, 2, 16), _EOS]}


def _speech(rng: np.random.Generator) -> dict[str, Any]:
    return {
        "input_features": _noise(rng, 8, 40),
        "labels": [_BOS, *_words(rng, 1, 15), _EOS],
        "num_samples": int(rng.integers(1600, 6401)),
    }


def _captioned_clip(rng: np.random.Generator) -> dict[str, Any]:
    frames, height, width = rng.choice([1, 5, 9]), rng.choice([16, 24]), rng.choice([20, 32])
    caption = [*_words(rng, 1, 11), _EOS]
    padding = [0] * (12 - len(caption))
    return {
        "video": _noise(rng, 3, frames, height, width),
        "prompt_ids": [caption + padding],
        "prompt_mask": [[1] * len(caption) + padding],
    }


def _interleaved(rng: np.random.Generator) -> dict[str, Any]:
    ids = [_BOS, *_words(rng, 1, 6)]
    for _ in range(rng.integers(3)):
        ids += [_IMAGE_START, *rng.integers(100, 128, 9).tolist(), *_words(rng, 0, 3)]
    ids.append(_EOS)
    return {"input_ids": ids, "modality": [int(token >= 100) for token in ids]}


def _unified(rng: np.random.Generator) -> dict[str, Any]:
    text, answer = {"type": "text", "enable_cfg": 1}, {"type": "text", "loss": 1}
    seen, given = {"type": "vit_image", "enable_cfg": 1}, {"type": "vae_image", "enable_cfg": 1}
    drawn = {"type": "vae_image", "loss": 1}
    frames = [drawn | {"frame_delta": 2, "split_end": False}, drawn | {"frame_delta": 2, "split_start": False}]
    # Plain text, a question about an image, text to image, editing, and text to video.
    tasks: list[list[Any]] = [
        [answer],
        [seen, text, answer],
        [text, drawn],
        [given, seen, text, drawn],
        [text, *frames],
    ]
    plan = tasks[rng.integers(len(tasks))]
    images = sum(item["type"] != "text" for item in plan)
    return {
        "sequence_plan": plan,
        "text_ids_list": [_words(rng, 1, 8) for _ in range(len(plan) - images)],
        "image_tensor_list": [_noise(rng, 3, *4 * rng.integers(1, 4, 2)) for _ in range(images)],
        "seed": int(rng.integers(2**31)),
    }


SAMPLES: dict[str, Sample] = {
    "causal_lm": Sample({"length": 64}, _document),
    "llama": Sample({"length": 32}, _instruction),
    "masked_lm": Sample({"length": 64, "mask_id": _MASK, "vocab_size": 100, "special_ids": [0, _EOS]}, _document),
    "seq2seq": Sample({"length": 64, "target_length": 32}, _translation),
    "whisper": Sample(
        {"length": 16, "decoder_start_token_id": _BOS, "num_mel_bins": 8, "max_source_positions": 20}, _speech
    ),
    "open_sora_plan": Sample(
        {"max_frames": 9, "max_height": 24, "max_width": 32, "prompt_length": 12}, _captioned_clip
    ),
    "unidisc": Sample({"length": 64, "bos_id": _BOS, "eos_id": _EOS, "image_token_id": _IMAGE_START}, _interleaved),
    "bagel": Sample(
        {
            "length": 96,
            "max_patches": 24,
            "max_images": 4,
            "bos_id": _BOS,
            "eos_id": _EOS,
            "vision_start_token_id": _IMAGE_START,
            "vision_end_token_id": _IMAGE_END,
            "max_height": 12,
            "max_width": 12,
            "vit_patch_size": 4,
            "vae_image_downsample": 4,
        },
        _unified,
    ),
}
