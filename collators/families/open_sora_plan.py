"""Open-Sora-Plan: one clip and its caption a row, padded so that the VAE's strides and the patches divide it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.inputs import as_array, require, token_ids
from oneshape.collators.needs import ClipNeeds, Limit, Needs
from oneshape.collators.parts import Part, PixelDtype
from oneshape.collators.parts.composite import side_data
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.pixel_format import Bytes, as_bytes, channels_at, declare_pixels, float_dtype
from oneshape.collators.pixels import Normalization
from oneshape.collators.signals import finite_floats
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch

_AXES = ("frames", "height", "width")
_GROUPED_AXES = {"shape": (0, 1, 2), "frames": (0,), "resolution": (1, 2)}
_BYTES = Bytes("video", Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)), channels_at(0, 4), (4,))


@dataclass(frozen=True, kw_only=True)
class Prompt(Part):
    """One encoder's `prompt_ids` and `prompt_mask`. The example's own padding stays, since CLIP attends to it.

    Args:
        suffix: Ends the names of the keys and of the budget: nothing for the first encoder, then `_2`, `_3`, ...
        length: Tokens in a row.
        pad_id: Fills the places beyond the example's own padding.
        width: The size of a token's features, where they stand in place of its id.
        dtype: The dtype of features.
    """

    suffix: str
    length: int
    pad_id: int
    width: int | None
    dtype: PixelDtype

    @property
    def key(self) -> str:
        return "prompt_ids" + self.suffix

    @property
    def mask(self) -> str:
        return "prompt_mask" + self.suffix

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        tokens = (1, self.length)
        if self.width:
            values = ArraySpec((*tokens, self.width), float_dtype(self.dtype))
        else:
            values = ArraySpec(tokens, np.int32, pad=self.pad_id)
        return {self.key: values, self.mask: ArraySpec(tokens, bool)}

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens" + self.suffix: self.length}

    def convert(self, example: Example) -> Fields:
        value = require(example, self.key)
        values = _unwrapped(value, self.key, finite_floats if self.width else as_array, 2 if self.width else 1)
        item = (self.width,) if self.width else ()
        if values.ndim == 0 or values.shape[1:] != item:
            raise DataError(
                f"{self.key!r} has shape {list(values.shape)}, expected [1, tokens{f', {self.width}' if item else ''}]."
                " For several text encoders give prompt_length a value for each; for text features set prompt_dim."
            )
        mask = np.ones(len(values), bool)
        if example.get(self.mask) is not None:
            mask = _unwrapped(example[self.mask], self.mask, as_array, 1) != 0
        if mask.shape != (len(values),):
            raise DataError(
                f"{self.mask!r} has shape {list(mask.shape)}, expected one value for each of the {len(values)} tokens."
            )
        return {self.key: values if self.width else token_ids(values, self.key), self.mask: mask}

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens" + self.suffix: int(np.flatnonzero(example[self.mask]).max(initial=-1)) + 1}

    def truncate(self, example: Example) -> Fields:
        """The fields of a caption that fits. Ids keep their last token, as a tokenizer keeps its EOS."""
        real = np.flatnonzero(example[self.mask])
        if not len(real) or real[-1] < self.length:
            return {}
        kept = real[: self.length] if self.width else np.append(real[:-1][: self.length - 1], real[-1])
        return {key: example[key][kept] for key in (self.key, self.mask)}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        (example,) = examples
        for key in (self.key, self.mask):
            values = example[key][: self.length]
            row[key][0, : len(values)] = values


def by_encoder(example: Example, prompts: Sequence[Prompt]) -> Example:
    """The example with a key for each encoder, in place of `prompt_ids` and `prompt_mask` that list them all."""
    if example.get(extra := f"prompt_ids_{len(prompts) + 1}") is not None:
        raise DataError(f"found {extra!r}, for which there is no text encoder. Give prompt_length a value for each.")
    if len(prompts) > 1 and example.get(prompts[1].key) is not None:
        return example
    fields = dict(example)
    for key in ("prompt_ids", "prompt_mask"):
        value = example.get(key)
        # One encoder's text features may come as a plain list of tokens, each a list.
        listed = _lists_encoders(value, 2 if key == "prompt_ids" and prompts[0].width else 1)
        if value is None or (len(prompts) == 1 and not listed):
            continue
        found = len(value) if listed or getattr(value, "ndim", 0) > 1 else 1
        if found != len(prompts):
            raise DataError(
                f"{key!r} is for {found} text encoder(s), expected {len(prompts)}: one for each value of prompt_length."
            )
        fields |= {key + prompt.suffix: entry for prompt, entry in zip(prompts, value, strict=True)}
    return fields


def _lists_encoders(value: Any, ndim: int) -> bool:
    """Whether `value` is a list whose first entry is a whole caption of `ndim` axes or more, or None."""
    if not isinstance(value, list | tuple) or not value:
        return False
    entry = value[0]
    for _ in range(ndim - 1):
        entry = next(iter(entry), 0) if np.iterable(entry) else 0
    return entry is None or np.iterable(entry)


def _unwrapped(value: Any, key: str, read: Callable[[Any, str], np.ndarray], ndim: int) -> np.ndarray:
    """The array without the leading axes of size 1 that a tokenizer puts round it."""
    array = read(value, key)
    while array.ndim > ndim and len(array) == 1:
        array = array[0]
    return array


@dataclass(frozen=True, kw_only=True)
class OpenSoraPlan(Collator):
    """Takes `video [C, T, H, W]`, `prompt_ids` and `prompt_mask`. Along time, for 6 frames of at most 14:

        video         a | b c d e | f 0 0 0 | 0 0 0 0 | 0 0 0 0
        video_mask    1 |    1    |    1    |    0    |    0          one value for each latent

    An image is a video of one frame. For several text encoders, examples have lists of ids and masks, or the keys
    `prompt_ids_2`, `prompt_mask_2` and so on, which the batch uses. Pixels from files are scaled to the range -1 to 1.

    `overflow: truncate` keeps a clip's first frames, and shortens a caption while keeping its last token. It drops a
    clip that is too high or too wide, and never crops.

    Args:
        max_frames: The longest clip, in pixel space, even where the examples are latents.
        vae_stride: How far the VAE shrinks frames, height and width. It keeps the first frame apart.
        latent_channels: Examples are latents of this many channels, with an optional `video_mask`.
        prompt_length: A caption's tokens, or a list with a value for each text encoder.
        prompt_dim: For captions given as text features, their width. One value, or one for each encoder.
        pad_id: The id of unused places. One value, or one for each encoder.
        max_height: The highest clip, in pixels.
        max_width: The widest.
        patch_size_t: The frames of a patch, in latents.
        patch_size: Its side, or its height and width.
        image_to_video: Whether examples have seven channels: the video, the masked video and the mask.
        group_by: What all clips of a batch must share. It does not change the padded shape. Each group's last batch is
            completed with filler, and the run can resume only at the same batch size.
        pixel_dtype: That of pixels, latents and text features. `uint8` does not go with `image_to_video`,
            `latent_channels` or `prompt_dim`.

    Arrays:
        video [B, 3, T, H, W]: The clip or its latents, with zeros at the end of each axis up to a size that suits the
            strides and patches.
        video_mask [B, t, h, w]: True for each latent that covers a real pixel.
        prompt_ids, prompt_mask [B, 1, l]: The caption, with a further axis for features.
        masked_video: With `image_to_video`, the pixels that the model is shown.
        input_mask [B, 1, T, H, W]: With `image_to_video`, false for those pixels and true elsewhere, padding included.
    """

    name = "open_sora_plan"
    media_layout = "own"
    several_tokenizers = True
    exact_needs = True

    max_frames: Limit = 13
    max_height: Limit = 480
    max_width: Limit = 640
    vae_stride: tuple[Positive, Positive, Positive] = (4, 8, 8)
    patch_size_t: Positive = 1
    patch_size: Positive | tuple[Positive, Positive] = 2
    image_to_video: bool = False
    latent_channels: Positive | None = None
    prompt_length: Positive | tuple[Positive, ...] = 512
    prompt_dim: Positive | tuple[Positive | None, ...] | None = None
    pad_id: TokenId | tuple[TokenId, ...] = 0
    group_by: Literal["shape", "frames", "resolution"] | None = None
    pixel_dtype: PixelDtype = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_to_video and self.latent_channels:
            raise ConfigError("open_sora_plan.image_to_video needs pixels, but latent_channels is set. Remove one.")
        if self.pixel_dtype == "uint8" and (self.image_to_video or self.latent_channels or self.prompt_dim):
            raise ConfigError(
                "open_sora_plan.pixel_dtype: latents, text features and the masked video of image_to_video are not "
                "bytes. Use bfloat16."
            )
        if not self.prompts:
            raise ConfigError("open_sora_plan.prompt_length: found an empty list, expected a value for each encoder.")

    @property
    def prompts(self) -> list[Prompt]:
        """One part for each text encoder."""
        count = len(self.prompt_length) if isinstance(self.prompt_length, tuple) else 1
        lengths, widths, pads = (self._for_each(count, name) for name in ("prompt_length", "prompt_dim", "pad_id"))
        return [
            Prompt(
                suffix=f"_{index + 1}" if index else "",
                length=lengths[index],
                pad_id=pads[index],
                width=widths[index],
                dtype=self.pixel_dtype,
            )
            for index in range(count)
        ]

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        latents, dtype = self._latent_shape, float_dtype(self.pixel_dtype)
        time, height, width = self.vae_stride
        pixels = ((latents[0] - 1) * time + 1, latents[1] * height, latents[2] * width)
        video = ArraySpec((self.latent_channels, *latents) if self.latent_channels else (3, *pixels), dtype)
        arrays = {"video": video, "video_mask": ArraySpec(latents, bool)}
        if self.pixel_dtype == "uint8":
            arrays |= _BYTES.row_spec
        if self.image_to_video:
            # False means "given", which padding is not.
            arrays |= {"masked_video": video, "input_mask": ArraySpec((1, *pixels), bool, pad=True)}
        return arrays | {key: spec for prompt in self.prompts for key, spec in prompt.row_spec.items()}

    @property
    def budget(self) -> dict[str, int]:
        captions = {name: limit for prompt in self.prompts for name, limit in prompt.budget.items()}
        return self._named(self._limits) | captions | {"segments": 1}

    @property
    def grouped(self) -> bool:
        return self.group_by is not None

    @property
    def needs(self) -> Needs:
        captions, latents = tuple(prompt.key for prompt in self.prompts), bool(self.latent_channels or self.prompt_dim)
        clips = ClipNeeds(self.max_frames, self.max_height, self.max_width, captions, self.image_to_video, latents)
        needs = declare_pixels(super().needs, _BYTES.key, self.pixel_dtype, _BYTES.normalization)
        return replace(needs, encoder="oneshape.encoders.families.open_sora_plan:OpenSoraPlanEncoder", clips=clips)

    def convert(self, example: Example) -> Example:
        fields = self._clip(example)
        captions = by_encoder(example, self.prompts)
        for prompt in self.prompts:
            fields |= prompt.convert(captions)
        return side_data(example) | fields

    def size(self, example: Example) -> dict[str, int]:
        shape = example["video"].shape[1:]
        captions = {name: size for prompt in self.prompts for name, size in prompt.size(example).items()}
        return self._named(shape) | captions | {"segments": 1} | self._group(shape)

    def truncate(self, example: Example) -> Example | None:
        """Keeps the first frames and shortens captions. It never crops, which could remove what a caption names."""
        frames, height, width = self._limits
        video = example["video"]
        if video.shape[2] > height or video.shape[3] > width:
            return None
        shorter = {**example, "video": video[:, :frames]}
        if "video_mask" in example:
            shorter["video_mask"] = example["video_mask"][:frames]
        for prompt in self.prompts:
            shorter |= prompt.truncate(example)
        return shorter

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        (example,) = examples
        video = example["video"]
        shape = video.shape[1:]
        channels = {"video": video}
        if self.image_to_video:
            channels = {"video": video[:3], "masked_video": video[3:6], "input_mask": video[6:]}
        for key, values in channels.items():
            row[key][tuple(map(slice, values.shape))] = values
        box = shape if self.latent_channels else self._latent_box(shape)
        if self.pixel_dtype == "uint8":
            _BYTES.write(row)[:] = example["video"].shape
        row["video_mask"][tuple(map(slice, box))] = example.get("video_mask", True)
        for prompt in self.prompts:
            prompt.write(row, examples)

    @property
    def _latent_shape(self) -> tuple[int, ...]:
        sides = self.patch_size if isinstance(self.patch_size, tuple) else (self.patch_size, self.patch_size)
        box = self._latent_box((self.max_frames, self.max_height, self.max_width))
        return tuple(
            math.ceil(size / patch) * patch for size, patch in zip(box, (self.patch_size_t, *sides), strict=True)
        )

    @property
    def _limits(self) -> tuple[int, ...]:
        return self._latent_shape if self.latent_channels else (self.max_frames, self.max_height, self.max_width)

    def _latent_box(self, pixels: Sequence[int]) -> tuple[int, ...]:
        time, height, width = self.vae_stride
        return math.ceil((pixels[0] - 1) / time) + 1, math.ceil(pixels[1] / height), math.ceil(pixels[2] / width)

    def _named(self, shape: Sequence[int]) -> dict[str, int]:
        prefix = "latent_" if self.latent_channels else ""
        return {prefix + axis: size for axis, size in zip(_AXES, shape, strict=True)}

    def _group(self, shape: Sequence[int]) -> dict[str, int]:
        if self.group_by is None:
            return {}
        group = 0
        for axis in _GROUPED_AXES[self.group_by]:
            limit = self._limits[axis]
            # A clip that will be truncated belongs with those of the size that it will then have.
            group = group * (limit + 1) + min(shape[axis], limit)
        return {"group": group}

    def _for_each(self, encoders: int, option: str) -> tuple[Any, ...]:
        value = getattr(self, option)
        if isinstance(value, tuple) and len(value) != encoders:
            raise ConfigError(
                f"open_sora_plan.{option}: found {len(value)} values, expected {encoders}, as prompt_length has."
            )
        return value if isinstance(value, tuple) else (value,) * encoders

    def _clip(self, example: Example) -> dict[str, np.ndarray]:
        video = require(example, "video")
        in_bytes = self.pixel_dtype == "uint8"
        video = as_bytes(as_array(video, "video"), "video") if in_bytes else finite_floats(video, "video")
        channels = self.latent_channels or (7 if self.image_to_video else 3)
        if video.ndim != 4 or len(video) != channels or not video.size:
            raise DataError(
                f"'video' has shape {list(video.shape)}, expected [{channels}, frames, height, width]; an image is one "
                "frame. Seven channels need image_to_video, and latents need latent_channels."
            )
        if self.image_to_video and not ((video[6] == 0) | (video[6] == 1)).all():
            raise DataError(
                "the last channel of 'video' is not a mask, expected 1 to generate and 0 for what is given."
            )
        if example.get("video_mask") is None:
            return {"video": video}
        if not self.latent_channels:
            raise DataError("found a 'video_mask', which only latents can bring. Set latent_channels, or remove it.")
        mask = as_array(example["video_mask"], "video_mask")
        if mask.shape != video.shape[1:]:
            raise DataError(f"'video_mask' has shape {list(mask.shape)}, expected {list(video.shape[1:])}.")
        return {"video": video, "video_mask": mask != 0}
