"""Tiny made-up examples of the vision-language and pair families, as their processors would give them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.demo.samples_other import Sample

IMAGE, VIDEO, AUDIO, START, END, OUTER_START, OUTER_END, REWARD = range(1, 9)
_WORDS = (16, 64)
_TILE = (3, 4, 4)
_PATCH_WIDTH = 3 * 2 * 2 * 2
_RATE = 13


class _Draft:
    """An example that is written from left to right."""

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
        """The example so far as a prompt, with a new answer."""
        answer = self.rng.integers(*_WORDS, self.count(1, 8)).tolist()
        media = {key: np.concatenate(arrays) for key, arrays in self.media.items()}
        return {"input_ids": self.ids + answer, "labels": [IGNORE] * len(self.ids) + answer} | media


_Writer = Callable[[_Draft], object]


def _prompt(writers: Sequence[_Writer], rng: np.random.Generator) -> _Draft:
    """Text with up to two media items."""
    draft = _Draft(rng)
    for _ in range(draft.count(0, 2) if writers else 0):
        writers[draft.count(0, len(writers) - 1)](draft)
        draft.words()
    return draft


def _chat(writers: Sequence[_Writer], rng: np.random.Generator) -> dict[str, Any]:
    return _prompt(writers, rng).answered()


def _pair(writers: Sequence[_Writer], rng: np.random.Generator) -> dict[str, Any]:
    draft = _prompt(writers, rng)
    example: dict[str, Any] = {}
    for side in ("chosen", "rejected"):
        fields = draft.answered()
        example |= {f"{side}_{key}": fields.pop(key) for key in ("input_ids", "labels")} | fields
    return example


def _tiles(key: str, draft: _Draft) -> np.ndarray:
    count = draft.count(1, 3)
    draft.noise(key, count, *_TILE)
    return draft.item(IMAGE, 4 * count).reshape(count, 4)


def _square(draft: _Draft) -> None:
    draft.noise("pixel_values", 1, *_TILE)
    draft.item(IMAGE, 4)


def _tiled(draft: _Draft) -> None:
    tiles = draft.count(1, 3)
    draft.noise("pixel_values", tiles, *_TILE)
    draft.add(tiles_per_image=[tiles], tokens_per_image=[3 * tiles + 1], image_sizes=[[4, 4 * tiles]])
    draft.ids += [IMAGE] * (3 * tiles + 1)


def _patched(token: int, draft: _Draft) -> None:
    down, across, slots = draft.count(1, 2), draft.count(1, 2), draft.count(1, 2) if token == VIDEO else 1
    pixels, positions = np.zeros((slots, 16, 12), np.float32), np.full((slots, 16, 2), -1)
    pixels[:, : 4 * down * across] = draft.rng.random((slots, 4 * down * across, 12))
    positions[:, : 4 * down * across] = np.indices((2 * down, 2 * across)).reshape(2, -1).T[:, ::-1]
    draft.ids += [START, *[token] * (down * across), END] * slots
    if token == VIDEO:
        draft.add(pixel_values_videos=pixels, video_position_ids=positions, num_frames_per_video=[slots])
    else:
        draft.add(pixel_values=pixels, image_position_ids=positions)


def _image(draft: _Draft) -> None:
    draft.item(IMAGE, draft.grid("image")[1])


def _video(draft: _Draft) -> None:
    slices, tokens = draft.grid("video")
    draft.item(VIDEO, slices * tokens)


def _timed_video(key: str, draft: _Draft) -> None:
    _video(draft)
    draft.seconds(key)


def _qwen3_video(draft: _Draft) -> None:
    slices, tokens = draft.grid("video")
    for _ in range(slices):
        draft.words(1)
        draft.item(VIDEO, tokens)


def _glm_video(draft: _Draft) -> None:
    slices, tokens = draft.grid("video")
    draft.ids.append(OUTER_START)
    for _ in range(slices):
        draft.item(IMAGE, tokens)
        draft.words(1)
    draft.ids.append(OUTER_END)


def _clip(draft: _Draft) -> int:
    frames = draft.count(1, 110)
    draft.noise("input_features", 1, 4, 110)
    draft.media["feature_attention_mask"].append(np.arange(110)[None] < frames)
    return 13 * (frames // 100) + (frames % 100 + 7) // 8


def _audio(draft: _Draft) -> None:
    draft.ids += [OUTER_START, *[AUDIO] * _clip(draft), OUTER_END]


def _video_with_sound(draft: _Draft) -> None:
    slices, tokens = draft.grid("video")
    step = draft.seconds("video_second_per_grid") * _RATE
    timed = [(f * step, VIDEO) for f in range(slices)] * tokens + [(time, AUDIO) for time in range(_clip(draft))]
    draft.ids += [START, OUTER_START, *(token for _, token in sorted(timed)), OUTER_END, END]


def _mosaic(draft: _Draft) -> None:
    across, down = draft.count(1, 2), draft.count(1, 2)
    draft.noise("images", 1 + across * down, *_TILE)
    draft.media["images_spatial_crop"].append(np.array([[across, down]]))
    draft.ids += [IMAGE] * (7 + 2 * down * (2 * across + 1))


def _deepseek(rng: np.random.Generator) -> dict[str, Any]:
    example = _chat([_mosaic], rng)
    return example | {"images_seq_mask": np.equal(example["input_ids"], IMAGE)}


def _vita(rng: np.random.Generator) -> dict[str, Any]:
    images: list[np.ndarray] = []
    audios: list[np.ndarray] = []
    spoken: list[np.ndarray] = []

    def speak(draft: _Draft) -> None:
        audios.append(rng.standard_normal((draft.count(1, 6), 4), np.float32))
        spoken.append(draft.item(AUDIO, len(audios[-1]) + 4)[None])

    example = _chat([lambda draft: images.append(_tiles("images", draft)), speak], rng)
    if images:
        example["image_indices"] = np.stack([0 * np.concatenate(images), np.concatenate(images)])
    return example | {"audios": audios, "audio_indices": [np.stack([0 * places, places]) for places in spoken]}


def _videoalign(rng: np.random.Generator) -> dict[str, Any]:
    example: dict[str, Any] = {"chosen_label": rng.choice([1, -1, 0, 22], 2)}
    for side in "AB":
        draft = _Draft(rng)
        _video(draft)
        draft.ids += [REWARD, REWARD + 1]
        example |= {f"{key}_{side}": value for key, value in draft.answered().items() if key != "labels"}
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
}
