"""Whisper: one clip's log-mel features and its transcript a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneshape.collators.inputs import IGNORE, as_array, require, token_ids
from oneshape.collators.needs import Limit, Needs
from oneshape.collators.parts.composite import side_data
from oneshape.collators.parts.fields import WithFields
from oneshape.collators.signals import finite_floats
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec, Batch

SAMPLING_RATE = 16_000
HOP_LENGTH = 160
"""The samples from one frame of features to the next."""

_MULTILINGUAL_START = 50258
_ENGLISH_START = 50257


@dataclass(frozen=True, kw_only=True)
class Whisper(WithFields):
    """Takes `input_features` and `labels`, with or without the start token. For `SOT en task a EOT`:

        decoder_input_ids        SOT   en  task    a   pad
        labels                    en  task    a  EOT  -100      aligned with the logits
        decoder_attention_mask     1    1     1    1     0

    Tokens before the start token are a prompt, and have no loss. Feature extractors cut a long clip without a trace,
    so give its `num_samples` at 16 kHz or its `duration` in seconds: that is held against the budget `samples`.

    `input_features` is `[mels, 3000]`. Shorter ones are an error, because zero is not silence in a log-mel spectrogram,
    so let the feature extractor pad the waveform. `overflow: truncate` drops a clip of over 30 seconds, and cuts a long
    transcript without adding EOS.

    Args:
        decoder_start_token_id: `<|startoftranscript|>`, which is not the tokenizer's BOS. 50257 for `.en` models.
        length: The labels of a row, without the start token.
        num_mel_bins: 128 for large-v3 and turbo.
        max_source_positions: Half the frames of the features.
        max_target_positions: The most that `length` may be.
    """

    name = "whisper"
    media_layout = "own"
    _examples_only = True
    exact_needs = True

    length: Limit = 448
    pad_id: TokenId = 0
    decoder_start_token_id: TokenId = _MULTILINGUAL_START
    num_mel_bins: Positive = 80
    max_source_positions: Limit = 1500
    max_target_positions: Limit = 448

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length > self.max_target_positions:
            raise ConfigError(
                f"whisper.length: found {self.length}, but the decoder has {self.max_target_positions} positions. "
                "Lower it, or set max_target_positions to that of your model."
            )

    @property
    def frames(self) -> int:
        """The frames of features that the encoder demands."""
        return 2 * self.max_source_positions

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        tokens = (self.length,)
        return {
            "input_features": ArraySpec((self.num_mel_bins, self.frames), np.float32),
            "decoder_input_ids": ArraySpec(tokens, np.int32, pad=self.pad_id, sequence_axis=0),
            "decoder_attention_mask": ArraySpec(tokens, bool, sequence_axis=0),
            "labels": ArraySpec(tokens, np.int32, pad=IGNORE, sequence_axis=0),
        } | self._carried.row_spec

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens": self.length, "samples": self.frames * HOP_LENGTH, "segments": 1}

    @property
    def needs(self) -> Needs:
        return replace(super().needs, encoder="oneshape.encoders.families.whisper:WhisperEncoder", text_alone=False)

    def convert(self, example: Example) -> Example:
        fields = {"input_features": self._features(example), "labels": self._transcript(example)}
        return side_data(example) | fields | _clip_length(example) | self._carried.read(example)

    def size(self, example: Example) -> dict[str, int]:
        frames = example["input_features"].shape[1]
        samples = example.get("num_samples", frames * HOP_LENGTH)
        if frames > self.frames:
            samples = max(samples, frames * HOP_LENGTH)
        return {"tokens": len(example["labels"]) - 1, "samples": samples, "segments": 1}

    def loss_tokens(self, example: Example) -> int:
        return int(np.count_nonzero(self._targets(example["labels"]) != IGNORE))

    def truncate(self, example: Example) -> Example | None:
        """Cuts a transcript and gives it no EOS, so that the model does not learn to stop early. Never cuts audio."""
        if self.size(example)["samples"] > self.budget["samples"]:
            return None
        shorter = {**example, "labels": _without_padding(example["labels"][: self.length + 1])}
        return shorter if self.decoder_start_token_id in shorter["labels"] and self.loss_tokens(shorter) else None

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        (example,) = examples
        inputs = example["labels"][:-1]
        row["input_features"][...] = example["input_features"]
        row["decoder_input_ids"][: len(inputs)] = np.where(inputs == IGNORE, self.pad_id, inputs)
        row["decoder_attention_mask"][: len(inputs)] = True
        row["labels"][: len(inputs)] = self._targets(example["labels"])
        self._carried.write(row, examples)

    def _targets(self, transcript: np.ndarray) -> np.ndarray:
        start = np.argmax(transcript == self.decoder_start_token_id)
        return np.where(np.arange(1, len(transcript)) > start, transcript[1:], IGNORE)

    def _features(self, example: Example) -> np.ndarray:
        features = finite_floats(require(example, "input_features"), "input_features")
        if features.ndim == 3 and len(features) == 1:
            features = features[0]
        if features.ndim != 2 or len(features) != self.num_mel_bins:
            raise DataError(
                f"'input_features' has shape {list(features.shape)}, expected [{self.num_mel_bins}, {self.frames}]. "
                "Use the model's own feature extractor, and set num_mel_bins to match it."
            )
        if features.shape[1] < self.frames:
            raise DataError(
                f"'input_features' has {features.shape[1]} frames, expected {self.frames}. Zero is not silence in a "
                "log-mel spectrogram, so pad the waveform: extract the features with padding='max_length'."
            )
        return features

    def _transcript(self, example: Example) -> np.ndarray:
        """The labels with the start token in them exactly once."""
        labels = _without_padding(token_ids(require(example, "labels"), "labels", labels=True))
        start = self.decoder_start_token_id
        if start == _MULTILINGUAL_START and len(labels) > 1 and labels[0] == _ENGLISH_START:
            raise DataError(
                f"'labels' begins with {_ENGLISH_START}, the start token of English-only models, expected {start}. "
                f"For such a model, set decoder_start_token_id to {_ENGLISH_START}."
            )
        if start not in labels:
            labels = np.insert(labels, 0, start)
        starts = np.flatnonzero(labels == start)
        if np.ptp(starts) >= len(starts):
            raise DataError(
                f"'labels' has the start token {start} at {starts.tolist()}, expected it once. "
                "Give each transcript an example of its own."
            )
        if starts[-1] == len(labels) - 1:
            raise DataError("'labels' holds no token after the start token, expected a transcript. Remove the record.")
        return np.delete(labels, starts[1:])


def _without_padding(labels: np.ndarray) -> np.ndarray:
    return labels[: np.flatnonzero(labels != IGNORE).max(initial=-1) + 1]


def _clip_length(example: Example) -> dict[str, int]:
    """`num_samples`, if the example says how long its clip is."""
    for key, samples_each in (("num_samples", 1), ("duration", SAMPLING_RATE)):
        if example.get(key) is not None:
            value = as_array(example[key], key)
            if value.size != 1 or not 0 <= value.item() * samples_each < 2**31:
                raise DataError(f"{key!r} is {value.tolist()}, expected the clip's length. Correct or remove it.")
            # Rounded first, because 0.07 * 16000 is a little over 1120.
            return {"num_samples": math.ceil(round(value.item() * samples_each, 3))}
    return {}
