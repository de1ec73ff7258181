"""Gemma 4: each image or frame keeps its aspect ratio, as patches that are padded to one count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from oneshape.collators.inputs import as_array, exactly, require
from oneshape.collators.needs import Limit, LimitOrZero
from oneshape.collators.parts import Composite, Part, Placeholders, Slots
from oneshape.collators.parts.media import TokenTypes, Unused, write_items
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.pixel_format import Bytes, PixelOptions
from oneshape.collators.parts.tokens import token_spans
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch

_FRAMES = "num_frames_per_video"


@dataclass(frozen=True, kw_only=True)
class _Pictures(Slots):
    """Images or frames as `[patches, values]`, with each patch's column and row, or -1. An item is a whole video."""

    exact_needs = True

    modality: Literal["image", "video"]
    pooled: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        positions = {self._positions: ArraySpec((self.count, self.shape[0], 2), np.int32, pad=-1)}
        frames = {_FRAMES: ArraySpec((self.count,), np.int32)} if self.modality == "video" else {}
        return super().row_spec | positions | frames

    def convert(self, example: Example) -> Fields:
        pixels = super().convert(example)[self.key]
        shape, name = (len(pixels), self.shape[0], 2), self._positions
        positions = exactly(as_array(require(example, name), name), np.int32, name) if len(pixels) else np.zeros(shape)
        real = positions[..., 0] >= 0
        if positions.shape != shape or (real.sum(-1) % self.pooled).any() or (real[:, 1:] > real[:, :-1]).any():
            raise DataError(
                f"{name!r} has shape {list(positions.shape)}, expected {list(shape)}: a multiple of {self.pooled} real "
                "patches, and then -1. Check the collator's pooling_kernel_size against the processor's."
            )
        fields = {self.key: pixels, name: positions.astype(np.int32, copy=False)}
        if self.modality == "video":
            frames = as_array(require(example, _FRAMES) if len(pixels) else [], _FRAMES).ravel().astype(np.int32)
            if frames.sum() != len(pixels) or (frames < 1).any():
                raise DataError(f"{_FRAMES!r} is {frames.tolist()}, expected counts that add up to {len(pixels)}.")
            fields[_FRAMES] = frames
        return fields

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        write_items(row, [self._positions, *[_FRAMES] * (self.modality == "video")], examples)

    def tokens(self, example: Example) -> np.ndarray:
        """The tokens of each of the example's slots."""
        return (example[self._positions][..., 0] >= 0).sum(-1) // self.pooled

    def features(self, example: Example) -> list[int]:
        return [int(item.sum()) for item in np.split(self.tokens(example), np.cumsum(self._slots(example)))[:-1]]

    def take(self, example: Example, items: np.ndarray) -> Fields:
        slots = np.repeat(items, self._slots(example))
        frames = {_FRAMES: example[_FRAMES][items]} if self.modality == "video" else {}
        return super().take(example, slots) | {self._positions: example[self._positions][slots]} | frames

    def to_upstream(self, batch: Batch) -> Fields:
        fields = super().to_upstream(batch)
        frames = {_FRAMES: batch[_FRAMES][batch[_FRAMES] > 0]} if self.modality == "video" else {}
        return fields and fields | {self._positions: batch[self._positions][batch[self.mask]]} | frames

    @property
    def _bytes(self) -> Bytes:
        return Bytes(self.key, self.normalization, (np.arange(self.shape[1]) % 3)[None, None], (self.count, 1))

    def _write_extent(self, extent: np.ndarray, examples: Sequence[Example]) -> None:
        patches = np.concatenate([self.tokens(example) for example in examples]) * self.pooled
        extent[: len(patches), 0] = patches

    @property
    def _positions(self) -> str:
        return f"{self.modality}_position_ids"

    def _slots(self, example: Example) -> np.ndarray:
        return example[_FRAMES] if self.modality == "video" else np.ones(len(example[self.key]), int)


@dataclass(frozen=True, kw_only=True)
class _SlotTokens(Placeholders):
    """An index into features that are padded to `max_soft_tokens` for each slot."""

    media: _Pictures

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        tokens = np.concatenate([self.media.tokens(example) for example in examples])
        places = np.concatenate([span.start + self.find(example) for example, span in token_spans(examples)])
        row[self.key][places] = np.flatnonzero(np.arange(self.media.features_per_item) < tokens[:, None])


@dataclass(frozen=True, kw_only=True)
class Gemma4(PixelOptions, Composite):
    """What `Gemma4Processor` gives for images and videos, with `labels`.

    Images are `pixel_values [k, P, 768]` with `image_position_ids [k, P, 2]`, which are -1 for padding. Videos are
    `pixel_values_videos` with `video_position_ids` and `num_frames_per_video`. Audio is not supported.

    The batch has those in slots, and `image_mask`, `frame_mask`, `image_index`, `video_index` and `mm_token_type_ids`.
    The indices assume that the encoder's output stays padded to the most tokens of a slot.

    Args:
        max_images: The images in a row. By default it is as many as the tokens can stand for.
        max_frames: The video frames in a row.
        max_soft_tokens: The most tokens of an image.
        max_video_soft_tokens: Those of a frame.
        patch_size: As in the processor.
        pooling_kernel_size: Likewise.
        image_token_id: The placeholder of images.
        video_token_id: That of frames.
        image_start_token_id: Opens either.
        image_end_token_id: Closes either.
    """

    name = "gemma4"
    media_layout = "positions"

    max_images: LimitOrZero | None = None
    max_frames: LimitOrZero = 0
    max_soft_tokens: Limit = 280
    max_video_soft_tokens: Limit = 70
    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    image_token_id: TokenId = 258880
    video_token_id: TokenId = 258884
    image_start_token_id: TokenId = 255999
    image_end_token_id: TokenId = 258882

    @property
    def parts(self) -> Sequence[Part]:
        images = max(1, self.length // self.max_soft_tokens) if self.max_images is None else self.max_images
        types = {self.image_token_id: 1, self.video_token_id: 2}
        return [
            *self._stream("image", images, self.max_soft_tokens, self.image_token_id),
            *self._stream("video", self.max_frames, self.max_video_soft_tokens, self.video_token_id),
            TokenTypes(key="mm_token_type_ids", length=self.length, types=types),
        ]

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.image_start_token_id, self.image_end_token_id)]

    def _stream(self, modality: Literal["image", "video"], count: int, tokens: int, token_id: int) -> list[Part]:
        key, unit = ("pixel_values", "image") if modality == "image" else ("pixel_values_videos", "frame")
        pictures = _Pictures(
            modality=modality,
            key=key,
            mask=f"{unit}_mask",
            unit=f"{unit}s",
            count=count,
            shape=(tokens * self.pooling_kernel_size**2, 3 * self.patch_size**2),
            dtype=self.pixel_dtype,
            normalization=self.normalization,
            features_per_item=tokens,
            pooled=self.pooling_kernel_size**2,
        )
        index = _SlotTokens(key=f"{modality}_index", media=pictures, token_id=token_id, length=self.length)
        return [pictures, index] if count else [Unused(option=f"max_{unit}s", key=key, placeholders=index)]
