"""Multimodal rotary positions: a time, a row and a column for each token."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, cast

import numpy as np

from oneshape.collators.parts.media import Placeholders
from oneshape.collators.parts.part import Fields, Part
from oneshape.collators.parts.patches import Patches
from oneshape.collators.parts.tokens import documents, token_spans, unpack
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import Between
from oneshape.core.spec import ArraySpec, Batch

Rate = Annotated[float, Between(0.001, 1000)]
"""Time positions in a second."""

# A processor orders video and audio tokens in float64, a model in float32, so near ties may fall either way.
_TIE = 1e-2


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
