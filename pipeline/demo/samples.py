"""Tiny made-up examples of each family, as its processor would give them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE

_BOS, _EOS, _IMAGE_START, _IMAGE_END, _MASK = range(1, 6)
IMAGE, VIDEO, AUDIO, START, END, OUTER_START, OUTER_END, REWARD = range(1, 9)
_WORDS = (16, 64)
_TILE = (3, 4, 4)
_PATCH_WIDTH = 3 * 2 * 2 * 2
_RATE = 13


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


class _Prompt:
    """A prompt that is written from left to right."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.ids: list[int] = []
        self.media: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self.words()

    def count(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high, endpoint=True))

    def words(self, most: int = 4) -> None:
        self.ids += self.rng.integers(*_WORDS, self.count(1, most)).tolist()

    def add(self, **media: Any) -> None:
        for key, values in media.items():
            self.media[key].append(np.array(values))

    def noise(self, key: str, *shape: int) -> None:
        self.media[key].append(self.rng.standard_normal(shape, np.float32))

    def item(self, token: int, count: int) -> np.ndarray:
        """Writes placeholders between markers, and gives their places."""
        self.ids += [START, *[token] * count, END]
        return np.arange(count) + len(self.ids) - 1 - count

    def grid(self, modality: str) -> tuple[int, int]:
        """Adds an image's or a video's patches. Gives its time slices, and the tokens in each."""
        t, h, w = (
            (1, self.count(1, 3), self.count(1, 3)) if modality == "image" else (self.count(1, 3), 2, self.count(1, 2))
        )
        self.noise("pixel_values" if modality == "image" else "pixel_values_videos", t * h * w * 4, _PATCH_WIDTH)
        self.media[f"{modality}_grid_thw"].append(np.array([[t, 2 * h, 2 * w]]))
        return t, h * w

    def seconds(self, key: str) -> float:
        self.media[key].append(self.rng.choice([0.25, 0.5, 0.75, 2.0], 1))
        return float(self.media[key][-1][0])

    def answered(self) -> dict[str, Any]:
        """The prompt so far, with a new answer."""
        answer = self.rng.integers(*_WORDS, self.count(1, 8)).tolist()
        media = {key: np.concatenate(arrays) for key, arrays in self.media.items()}
        return {"input_ids": self.ids + answer, "labels": [IGNORE] * len(self.ids) + answer} | media


_Writer = Callable[[_Prompt], object]


def _with_media(writers: Sequence[_Writer], rng: np.random.Generator) -> _Prompt:
    """Text with up to two media items."""
    prompt = _Prompt(rng)
    for _ in range(prompt.count(0, 2) if writers else 0):
        writers[prompt.count(0, len(writers) - 1)](prompt)
        prompt.words()
    return prompt


def _chat(writers: Sequence[_Writer], rng: np.random.Generator) -> dict[str, Any]:
    return _with_media(writers, rng).answered()


def _pair(writers: Sequence[_Writer], rng: np.random.Generator) -> dict[str, Any]:
    prompt = _with_media(writers, rng)
    example: dict[str, Any] = {}
    for side in ("chosen", "rejected"):
        fields = prompt.answered()
        example |= {f"{side}_{key}": fields.pop(key) for key in ("input_ids", "labels")} | fields
    return example


def _tiles(key: str, prompt: _Prompt) -> np.ndarray:
    count = prompt.count(1, 3)
    prompt.noise(key, count, *_TILE)
    return prompt.item(IMAGE, 4 * count).reshape(count, 4)


def _square(prompt: _Prompt) -> None:
    prompt.noise("pixel_values", 1, *_TILE)
    prompt.item(IMAGE, 4)


def _tiled(prompt: _Prompt) -> None:
    tiles = prompt.count(1, 3)
    prompt.noise("pixel_values", tiles, *_TILE)
    prompt.add(tiles_per_image=[tiles], tokens_per_image=[3 * tiles + 1], image_sizes=[[4, 4 * tiles]])
    prompt.ids += [IMAGE] * (3 * tiles + 1)


def _patched(token: int, prompt: _Prompt) -> None:
    down, across, slots = prompt.count(1, 2), prompt.count(1, 2), prompt.count(1, 2) if token == VIDEO else 1
    pixels, positions = np.zeros((slots, 16, 12), np.float32), np.full((slots, 16, 2), -1)
    pixels[:, : 4 * down * across] = prompt.rng.random((slots, 4 * down * across, 12))
    positions[:, : 4 * down * across] = np.indices((2 * down, 2 * across)).reshape(2, -1).T[:, ::-1]
    prompt.ids += [START, *[token] * (down * across), END] * slots
    if token == VIDEO:
        prompt.add(pixel_values_videos=pixels, video_position_ids=positions, num_frames_per_video=[slots])
    else:
        prompt.add(pixel_values=pixels, image_position_ids=positions)


def _image(prompt: _Prompt) -> None:
    prompt.item(IMAGE, prompt.grid("image")[1])


def _video(prompt: _Prompt) -> None:
    slices, tokens = prompt.grid("video")
    prompt.item(VIDEO, slices * tokens)


def _timed_video(key: str, prompt: _Prompt) -> None:
    _video(prompt)
    prompt.seconds(key)


def _qwen3_video(prompt: _Prompt) -> None:
    slices, tokens = prompt.grid("video")
    for _ in range(slices):
        prompt.words(1)
        prompt.item(VIDEO, tokens)


def _glm_video(prompt: _Prompt) -> None:
    slices, tokens = prompt.grid("video")
    prompt.ids.append(OUTER_START)
    for _ in range(slices):
        prompt.item(IMAGE, tokens)
        prompt.words(1)
    prompt.ids.append(OUTER_END)


def _clip(prompt: _Prompt) -> int:
    frames = prompt.count(1, 110)
    prompt.noise("input_features", 1, 4, 110)
    prompt.media["feature_attention_mask"].append(np.arange(110)[None] < frames)
    return 13 * (frames // 100) + (frames % 100 + 7) // 8


def _audio(prompt: _Prompt) -> None:
    prompt.ids += [OUTER_START, *[AUDIO] * _clip(prompt), OUTER_END]


def _video_with_sound(prompt: _Prompt) -> None:
    slices, tokens = prompt.grid("video")
    step = prompt.seconds("video_second_per_grid") * _RATE
    timed = [(f * step, VIDEO) for f in range(slices)] * tokens + [(time, AUDIO) for time in range(_clip(prompt))]
    prompt.ids += [START, OUTER_START, *(token for _, token in sorted(timed)), OUTER_END, END]


def _mosaic(prompt: _Prompt) -> None:
    across, down = prompt.count(1, 2), prompt.count(1, 2)
    prompt.noise("images", 1 + across * down, *_TILE)
    prompt.media["images_spatial_crop"].append(np.array([[across, down]]))
    prompt.ids += [IMAGE] * (7 + 2 * down * (2 * across + 1))


def _deepseek(rng: np.random.Generator) -> dict[str, Any]:
    example = _chat([_mosaic], rng)
    return example | {"images_seq_mask": np.equal(example["input_ids"], IMAGE)}


def _vita(rng: np.random.Generator) -> dict[str, Any]:
    images: list[np.ndarray] = []
    audios: list[np.ndarray] = []
    spoken: list[np.ndarray] = []

    def speak(prompt: _Prompt) -> None:
        audios.append(rng.standard_normal((prompt.count(1, 6), 4), np.float32))
        spoken.append(prompt.item(AUDIO, len(audios[-1]) + 4)[None])

    example = _chat([lambda prompt: images.append(_tiles("images", prompt)), speak], rng)
    if images:
        example["image_indices"] = np.stack([0 * np.concatenate(images), np.concatenate(images)])
    return example | {"audios": audios, "audio_indices": [np.stack([0 * places, places]) for places in spoken]}


def _videoalign(rng: np.random.Generator) -> dict[str, Any]:
    example: dict[str, Any] = {"chosen_label": rng.choice([1, -1, 0, 22], 2)}
    for side in "AB":
        prompt = _Prompt(rng)
        _video(prompt)
        prompt.ids += [REWARD, REWARD + 1]
        example |= {f"{key}_{side}": value for key, value in prompt.answered().items() if key != "labels"}
        example[f"{side}_scores"] = [float(rng.uniform(1, 5)), None if rng.random() < 0.3 else 0.0]
    return example


_TILED = {"length": 64, "image_size": 4, "image_seq_length": 4}
_GRID = {"length": 96, "patch_size": 2, "image_token_id": IMAGE, "max_video_patches": 128}
_BUDGETS = {"max_patches": 96, "max_images": 4, "max_videos": 3}
_MARKERS = {"image_start_token_id": START, "image_end_token_id": END}
_QWEN = _GRID | {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_TILES = {"length": 64, "max_tiles": 8, "image_size": 4, "image_token_id": IMAGE}
_PATCHES = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 4, "max_video_soft_tokens": 4}
_GEMMA4 = {"length": 64, "max_images": 4, "max_frames": 6, "image_token_id": IMAGE, "video_token_id": VIDEO}
_OMNI = {
    "max_audios": 3,
    "max_audio_frames": 110,
    "num_mel_bins": 4,
    "position_id_per_seconds": _RATE,
    "use_audio_in_video": True,
    "audio_token_id": AUDIO,
    "audio_start_token_id": OUTER_START,
    "audio_end_token_id": OUTER_END,
}

SAMPLES: dict[str, Sample] = {
    "preference": Sample({"length": 64, "max_pairs": 6}, partial(_pair, [])),
    "padded_pairs": Sample({"max_prompt_length": 32, "max_response_length": 32}, partial(_pair, [])),
    "supervised": Sample(
        _TILED | {"max_images": 8, "image_token_id": IMAGE}, partial(_chat, [partial(_tiles, "images")])
    ),
    "vita": Sample(
        _TILED | {"max_segments": 8, "max_images": 8, "max_audios": 3, "max_audio_frames": 6, "audio_feature_size": 4},
        _vita,
    ),
    "internvl": Sample(_TILED | _TILES | _MARKERS, partial(_chat, [partial(_tiles, "pixel_values")])),
    "auto": Sample(_TILES | {"image_fields": {"image_sizes": [2]}}, partial(_chat, [_tiled])),
    "gemma3": Sample(_TILED | _TILES | _MARKERS, partial(_chat, [_square])),
    "gemma4": Sample(
        _GEMMA4 | _PATCHES | _MARKERS, partial(_chat, [partial(_patched, IMAGE), partial(_patched, VIDEO)])
    ),
    "paligemma": Sample(_TILED | _TILES, partial(_chat, [_square])),
    "deepseekvl2": Sample(
        {"length": 96, "max_tiles": 12, "max_images": 4, "image_size": 4, "patch_size": 1}, _deepseek
    ),
    "qwen2vl": Sample(_QWEN | _BUDGETS, partial(_chat, [_image, _video])),
    "qwen2_5vl": Sample(_QWEN | _BUDGETS, partial(_chat, [_image, partial(_timed_video, "second_per_grid_ts")])),
    "qwen3vl": Sample(_QWEN | _BUDGETS, partial(_chat, [_image, _qwen3_video])),
    "glm4v_moe": Sample(
        _GRID | _BUDGETS | _MARKERS | {"video_start_token_id": OUTER_START, "video_end_token_id": OUTER_END},
        partial(_chat, [_image, _glm_video]),
    ),
    "qwen3omni": Sample(_QWEN | _BUDGETS | _OMNI, partial(_chat, [_image, _audio, _video_with_sound])),
    "qwen2vl_dpo": Sample(_QWEN | _BUDGETS | {"max_pairs": 4}, partial(_pair, [_image, _video])),
    "videoalign": Sample(
        _QWEN | {"max_pairs": 4, "num_aspects": 2, "reward_token_ids": [REWARD, REWARD + 1]}, _videoalign
    ),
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
