"""Qwen3-Omni: images, videos and audio, with fractional time positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oneshape.collators.families.grids import Qwen2VL
from oneshape.collators.inputs import as_array
from oneshape.collators.needs import Limit, LimitOrZero, Needs
from oneshape.collators.parts import MRope, Part, Patches, Placeholders, Slots
from oneshape.collators.parts.media import Unused, is_empty
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.patches import Rate
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch

_FRAME_MASK = "feature_attention_mask"


@dataclass(frozen=True, kw_only=True)
class _MelClips(Slots):
    """Clips of `[mels, frames]`, without the frames that the example's `feature_attention_mask` marks as padding."""

    exact_needs = True

    key: str = "input_features"
    mask: str = "audio_mask"
    unit: str = "audios"
    ragged: bool = True
    n_window: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return super().row_spec | {_FRAME_MASK: ArraySpec((self.count, self.shape[1]), bool)}

    @property
    def stride(self) -> int:
        return self._tokens(self.shape[1])

    def convert(self, example: Example) -> Fields:
        clips = example.get(self.key)
        if not is_empty(clips) and example.get(_FRAME_MASK) is not None:
            clips, masks = as_array(clips, self.key), as_array(example[_FRAME_MASK], _FRAME_MASK)
            if clips.ndim != 3 or masks.shape != clips.shape[::2]:
                raise DataError(
                    f"found {self.key!r} of shape {list(clips.shape)} and {_FRAME_MASK!r} of shape "
                    f"{list(masks.shape)}, expected [clips, mels, frames] and [clips, frames]."
                )
            clips = [clip[:, mask != 0] for clip, mask in zip(clips, masks, strict=True)]
        fields = super().convert({self.key: clips})
        if any(clip.shape[0] != self.shape[0] or not clip.shape[1] for clip in fields[self.key]):
            shapes = [list(clip.shape) for clip in fields[self.key]]
            raise DataError(f"found clips of shapes {shapes}, expected {self.shape[0]} mel bins and at least 1 frame.")
        return fields

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        for slot, clip in enumerate(clip for example in examples for clip in example[self.key]):
            row[_FRAME_MASK][slot, : clip.shape[1]] = True

    def features(self, example: Example) -> list[int]:
        return [self._tokens(clip.shape[1]) for clip in example[self.key]]

    def to_upstream(self, batch: Batch) -> Fields:
        clips = super().to_upstream(batch)
        return clips and clips | {_FRAME_MASK: batch[_FRAME_MASK][batch[self.mask]].astype(np.int32)}

    def _tokens(self, frames: int) -> int:
        """The encoder makes 13 tokens of each whole chunk, and one of every 8 frames that are left."""
        chunks, rest = divmod(frames, 2 * self.n_window)
        return 13 * chunks + -(-rest // 8)


@dataclass(frozen=True, kw_only=True)
class Qwen3Omni(Qwen2VL):
    """What `Qwen3OmniMoeProcessor` gives, with `labels`. Its `position_ids` are float32.

    It is `qwen3vl` with audio, which is `input_features [clips, mels, frames]` with `feature_attention_mask`. A video
    needs `video_second_per_grid`.

    Args:
        max_audio_frames: The mel frames in a slot, `F`, of which a second has 100. A longer clip is an error.
        n_window: Half the frames in a chunk of the audio encoder.
        max_audios: The clips in a row, `M`, with the sound of videos.
        num_mel_bins: As in the audio encoder.
        position_id_per_seconds: It must match the processor and the model.
        use_audio_in_video: Whether a video's tokens are interleaved with those of its sound. Their order is checked
            against their times.
        audio_token_id: The placeholder of audio.
        audio_start_token_id: Opens a clip.
        audio_end_token_id: Closes it.

    Arrays:
        input_features [B, M, mels, F]: The clips, with `feature_attention_mask [B, M, F]` and `audio_mask [B, M]`.
        audio_index [B, L]: It assumes that the encoder pads each slot's features to those of `F` frames.
    """

    name = "qwen3omni"

    patch_size: Positive = 16
    max_audios: LimitOrZero = 0
    max_audio_frames: Limit = 3000
    num_mel_bins: Positive = 128
    n_window: Positive = 50
    position_id_per_seconds: Rate = 13
    use_audio_in_video: bool = False
    audio_token_id: TokenId = 151675
    audio_start_token_id: TokenId = 151669
    audio_end_token_id: TokenId = 151670

    @property
    def needs(self) -> Needs:
        shared = {"position_id_per_seconds": self.position_id_per_seconds, "n_window": self.n_window}
        frames, sound = self.max_audio_frames, self.use_audio_in_video
        return super().needs.with_media(max_audio_frames=frames, sound_in_video=sound, processor_options=shared)

    @property
    def videos(self) -> Patches:
        return replace(super().videos, seconds="video_second_per_grid")

    @property
    def positions(self) -> MRope:
        return replace(
            super().positions,
            audios=self._audios if self.max_audios else None,
            rate=self.position_id_per_seconds,
            fractional=True,
            audio_in_video=self.use_audio_in_video,
        )

    @property
    def parts(self) -> Sequence[Part]:
        audios = self._audios
        unused = Unused(option="max_audios", key="input_features", placeholders=audios)
        return [*((audios.media, audios) if self.max_audios else (unused,)), *super().parts]

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.audio_start_token_id, self.audio_end_token_id), *super().markers]

    def to_upstream(self, batch: Mapping[str, Any]) -> Fields:
        return super().to_upstream(batch) | {"use_audio_in_video": self.use_audio_in_video}

    @property
    def _audios(self) -> Placeholders:
        shape = (self.num_mel_bins, self.max_audio_frames)
        clips = _MelClips(count=self.max_audios, shape=shape, n_window=self.n_window)
        return Placeholders(key="audio_index", media=clips, token_id=self.audio_token_id, length=self.length)
