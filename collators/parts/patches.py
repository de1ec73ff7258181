"""Images and videos of any size, as the flat patches and grids of Qwen and GLM, and their tokens' rotary positions."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, cast

import numpy as np

from oneshape.collators.inputs import as_array, exactly, require
from oneshape.collators.needs import Needs
from oneshape.collators.parts.media import Media, Placeholders, is_empty, write_items
from oneshape.collators.parts.part import Fields, Part
from oneshape.collators.parts.pixel_format import Bytes, PixelDtype, as_bytes, declare_pixels, float_dtype
from oneshape.collators.parts.tokens import documents, token_spans, unpack
from oneshape.collators.pixels import Normalization
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import Between
from oneshape.core.spec import ArraySpec, Batch

Rate = Annotated[float, Between(0.001, 1000)]
"""Time positions in a second."""

# A processor orders video and audio tokens in float64, a model in float32, so near ties may fall either way.
_TIE = 1e-2


@dataclass(frozen=True, kw_only=True)
class Patches(Media):
    """The patches of a row's items, end to end. For grids (t, h, w) of (1, 2, 2) and (2, 1, 1), with no merging:

        pixel_values         x0  x1  x2  x3  y0  y1   0
        patch_segment_ids     1   1   1   1   2   3   0      one id for each time slice
        patch_positions      00  01  10  11  00  00  00      row and column

    Args:
        modality: Decides the names of the fields, the arrays and the budgets.
        count: Patches in a row.
        max_items: Images or videos in a row.
        width: Values in a patch.
        merge: The side of the block of patches that makes one token.
        dtype: The dtype of the row's patches.
        seconds: The field with the seconds that each video's time slices last, if the model needs them.
        default_seconds: What an example without that field counts as. None makes it an error.
        normalization: The mean and the standard deviation of each channel, which `uint8` needs.
    """

    exact_needs = True

    modality: Literal["image", "video"]
    count: int
    max_items: int
    width: int
    merge: int
    dtype: PixelDtype = "float32"
    seconds: str | None = None
    default_seconds: float | None = None
    normalization: Normalization | None = None

    @property
    def key(self) -> str:
        """The name of the patches."""
        return "pixel_values" if self.modality == "image" else "pixel_values_videos"

    @property
    def grids(self) -> str:
        """The name of the grids."""
        return f"{self.modality}_grid_thw"

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {
            self.key: ArraySpec((self.count, self.width), float_dtype(self.dtype)),
            **(self._bytes.row_spec if self.dtype == "uint8" else {}),
            f"{self._prefix}patch_segment_ids": ArraySpec((self.count,), np.int32),
            f"{self._prefix}patch_positions": ArraySpec((self.count, 2), np.int32),
            self.grids: ArraySpec((self.max_items, 3), np.int32),
            f"{self.modality}_mask": ArraySpec((self.max_items,), bool),
        } | ({self.seconds: ArraySpec((self.max_items,), np.float32)} if self.seconds else {})

    @property
    def budget(self) -> dict[str, int]:
        return {f"{self.modality}s": self.max_items, f"{self._prefix}patches": self.count}

    def declare(self, needs: Needs) -> Needs:
        return declare_pixels(needs.with_media(merge=self.merge), self.key, self.dtype, self.normalization)

    def convert(self, example: Example) -> Fields:
        if is_empty(example.get(self.key)) and is_empty(example.get(self.grids)):
            patches, grids = np.zeros((0, self.width), np.float32), np.zeros((0, 3), np.int32)
        else:
            patches, grids = as_array(require(example, self.key), self.key), self._grids(example)
        expected = (sum(t * h * w for t, h, w in grids.tolist()), self.width)
        if patches.shape != expected:
            raise DataError(
                f"{self.key!r} has shape {list(patches.shape)}, expected {list(expected)} for the grids "
                f"{grids.tolist()}. Check the collator's patch_size and temporal_patch_size against the processor's."
            )
        seconds = {self.seconds: self._seconds(example, self.seconds, len(grids))} if self.seconds else {}
        patches = as_bytes(patches, self.key) if self.dtype == "uint8" else patches
        return {self.key: patches, self.grids: grids} | seconds

    def size(self, example: Example) -> dict[str, int]:
        grids = example[self.grids]
        return {f"{self.modality}s": len(grids), f"{self._prefix}patches": sum(map(math.prod, grids.tolist()))}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        start = 0
        for example in examples:
            row[self.key][start : start + len(example[self.key])] = example[self.key]
            start += len(example[self.key])
        if self.dtype == "uint8":
            self._bytes.write(row)[0] = start
        write_items(row, self._item_keys, examples)
        start, segment = 0, 1
        for slot, (t, h, w) in enumerate(grid for example in examples for grid in example[self.grids].tolist()):
            span = slice(start, start + t * h * w)
            row[f"{self.modality}_mask"][slot] = True
            row[f"{self._prefix}patch_segment_ids"][span].reshape(t, -1)[...] = np.arange(segment, segment + t)[:, None]
            row[f"{self._prefix}patch_positions"][span].reshape(t, -1, 2)[...] = _positions(h, w, self.merge)
            start, segment = span.stop, segment + t

    def features(self, example: Example) -> list[int]:
        return [t * h * w // self.merge**2 for t, h, w in example[self.grids].tolist()]

    def take(self, example: Example, items: np.ndarray) -> Fields:
        patches = example[self.key][np.repeat(items, example[self.grids].prod(axis=1))]
        return {self.key: patches} | {key: example[key][items] for key in self._item_keys}

    def to_upstream(self, batch: Batch) -> Fields:
        real = batch[f"{self.modality}_mask"]
        if not real.any():
            return {}
        patches = batch[self.key][batch[f"{self._prefix}patch_segment_ids"] > 0]
        return {self.key: patches} | {key: batch[key][real] for key in self._item_keys}

    @property
    def _bytes(self) -> Bytes:
        return Bytes(self.key, self.normalization, np.arange(self.width)[None] * 3 // self.width)

    @property
    def _prefix(self) -> str:
        return "" if self.modality == "image" else "video_"

    @property
    def _item_keys(self) -> list[str]:
        return [self.grids, self.seconds] if self.seconds else [self.grids]

    def _grids(self, example: Example) -> np.ndarray:
        grids = np.atleast_2d(exactly(as_array(require(example, self.grids), self.grids), np.int32, self.grids))
        listed = grids.tolist()
        if grids.shape[1:] != (3,) or any(min(t, h, w) < 1 or h % self.merge or w % self.merge for t, h, w in listed):
            raise DataError(
                f"{self.grids!r} is {grids.tolist()}, expected a (t, h, w) of at least 1 for each {self.modality}, "
                f"with h and w multiples of the spatial_merge_size, {self.merge}."
            )
        if self.modality == "image" and any(t != 1 for t, _, _ in listed):
            raise DataError(f"{self.grids!r} is {grids.tolist()}, expected t = 1. Give a clip as a video.")
        return grids

    def _seconds(self, example: Example, key: str, count: int) -> np.ndarray:
        if is_empty(example.get(key)) and (self.default_seconds or not count):
            return np.full(count, self.default_seconds or 0, np.float32)
        seconds = as_array(require(example, key), key).astype(np.float32).ravel()
        if len(seconds) != count or not (np.isfinite(seconds) & (seconds > 0)).all():
            raise DataError(f"{key!r} is {seconds.tolist()}, expected a positive number for each of {count} video(s).")
        return seconds


@functools.lru_cache(256)
def _positions(height: int, width: int, merge: int) -> np.ndarray:
    """Row and column of a slice's patches, which come block by block. The array is shared, so it is only to be read."""
    blocks = np.indices((height, width), np.int32).reshape(2, height // merge, merge, -1, merge)
    return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


class _Block(NamedTuple):
    """A run of tokens that are numbered from one start."""

    places: np.ndarray
    offsets: np.ndarray
    advance: float


@dataclass(frozen=True, kw_only=True)
class MRope(Part):
    """`position_ids`, `mm_token_type_ids` and `rope_deltas`. Each document starts again at 0. With a 2 x 2 image:

        input_ids    a   b  <i> <i> <i> <i>  c
        time         0   1   2   2   2   2   4
        height       0   1   2   2   3   3   4
        width        0   1   2   3   2   3   4

    Args:
        length: Tokens in a row.
        images: The placeholders of the images, which are `Patches`.
        videos: Likewise.
        audios: The placeholders of the audio clips, which are numbered like text.
        text_positions: Put plain positions in front as a fourth row, from which transformers finds packed documents.
        rate: Time positions in a second of video. None counts time slices instead.
        fractional: Keep times as float32 rather than round them down.
        separate_slices: Whether each time slice of a video is numbered like an image, with text between them.
        audio_in_video: Whether a video's tokens may be interleaved with those of its sound.
    """

    exact_needs = True

    length: int
    images: Placeholders | None = None
    videos: Placeholders | None = None
    audios: Placeholders | None = None
    text_positions: bool = False
    rate: float | None = None
    fractional: bool = False
    separate_slices: bool = False
    audio_in_video: bool = False

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        dtype = np.float32 if self.fractional else np.int32
        return {
            "position_ids": ArraySpec((3 + self.text_positions, self.length), dtype, sequence_axis=1),
            "mm_token_type_ids": ArraySpec((self.length,), np.int32, sequence_axis=0),
            "rope_deltas": ArraySpec((1,), dtype),
        }

    def convert(self, example: Example) -> Fields:
        for block in self._blocks(example):
            if block.places[-1] - block.places[0] >= len(block.places):
                raise DataError(
                    f"found other tokens among the placeholders from token {block.places[0]} on, expected a run of "
                    f"{len(block.places)}. Check that the grids are in the text's order and that the family is right."
                )
        return {}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        for example, span in token_spans(examples):
            for kind, placeholders in enumerate((self.images, self.videos, self.audios), start=1):
                if placeholders:
                    row["mm_token_type_ids"][span][placeholders.find(example)] = kind
            blocks = self._blocks(example)
            for document in documents(example):
                positions = _number(document, blocks)
                count = positions.shape[1]
                row["position_ids"][-3:, span][:, document] = positions
                if self.text_positions:
                    row["position_ids"][0, span][document] = np.arange(count)
                row["rope_deltas"][0] = positions.max() + 1 - count

    def to_upstream(self, batch: Batch) -> Fields:
        return {"mm_token_type_ids": unpack(batch["mm_token_type_ids"], batch["segment_ids"])}

    def _blocks(self, example: Example) -> list[_Block]:
        sounds = self.audios.places(example) if self.audios else []
        blocks = list(self._vision_blocks(example, self.images))
        for video in self._vision_blocks(example, self.videos):
            sound = next((sound for sound in sounds if video.places[0] < sound[0] <= video.places[-1] + 1), None)
            blocks.append(video if sound is None else self._with_sound(video, sound))
        return sorted(blocks, key=lambda block: block.places[0])

    def _vision_blocks(self, example: Example, placeholders: Placeholders | None) -> Iterator[_Block]:
        if placeholders is None:
            return
        media = cast(Patches, placeholders.media)
        for item, places in enumerate(placeholders.places(example)):
            t, h, w = example[media.grids][item].tolist()
            pieces = t if self.separate_slices else 1
            offsets = _offsets(t // pieces, h // media.merge, w // media.merge)
            if self.rate and media.seconds:
                offsets = offsets.copy()
                offsets[0] = self._times(offsets[0], example[media.seconds][item], np.float32(self.rate))
            # The last token has the largest offsets.
            advance = max(offsets[:, -1].tolist()) + 1
            yield from (_Block(piece, offsets, advance) for piece in places.reshape(pieces, -1))

    def _times(self, slices: np.ndarray, seconds: np.float32, rate: np.float32) -> np.ndarray:
        # The models multiply in float32 and in these orders. Another order can round down to another position.
        return slices * seconds * rate if self.fractional else np.floor(slices * (rate * seconds))

    def _with_sound(self, video: _Block, sound: np.ndarray) -> _Block:
        """Both streams start at one position. What follows goes on from the last run of the one that ends last."""
        if not self.audio_in_video:
            raise DataError("found audio tokens among a video's, but use_audio_in_video is false. Set it to true.")
        places = np.concatenate([video.places, sound])
        order = np.argsort(places)
        offsets = np.concatenate([video.offsets, np.tile(np.arange(len(sound)), (3, 1))], axis=1)[:, order]
        if (np.diff(offsets[0]) < -_TIE).any():
            raise DataError(
                f"the video and audio tokens from token {places.min()} on are not in the order of their times. Lay "
                f"them out with the model's processor, at this collator's position_id_per_seconds of {self.rate}."
            )
        last_run = places[order] > min(video.places[-1], sound[-1])
        return _Block(places[order], offsets, float(offsets[:, last_run].max()) + 1)


@functools.lru_cache(256)
def _offsets(*grid: int) -> np.ndarray:
    """The time, row and column of a grid's tokens. The array is shared, so it is only to be read."""
    return np.indices(grid, np.float32).reshape(3, -1)


def _number(document: slice, blocks: Sequence[_Block]) -> np.ndarray:
    """The positions `[3, n]` of one document. Text advances the cursor by 1 a token, a block by its own measure."""
    steps = np.ones(document.stop - document.start)
    offsets = np.zeros((3, len(steps)))
    for block in blocks:
        if document.start <= block.places[0] < document.stop:
            places = block.places - document.start
            offsets[:, places] = block.offsets
            steps[places] = 0
            steps[places[-1]] = block.advance
    return np.cumsum(steps) - steps + offsets
