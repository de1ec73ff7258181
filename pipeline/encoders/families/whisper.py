"""Audio files and their transcripts, for whisper."""

from typing import Any

import numpy as np

from oneshape.collators.signals import zeros
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example
from oneshape.encoders.base import Context, Draft, Encoder, Record
from oneshape.media import audio
from oneshape.media.columns import Columns
from oneshape.media.files import note_file_keys
from oneshape.media.processor import describe
from oneshape.records import payload
from oneshape.records.cells import as_text, is_blank
from oneshape.records.notes import TYPE, Notes
from oneshape.text.codec import make_codec
from oneshape.text.spelled import SpelledTokens

_COLUMNS = {
    "audio": ("audios", "audio_filepath", "audio_path", "wav", "file_name", "file", "path"),
    "text": ("transcript", "transcription", "sentence"),
    "language": (),
    "task": (),
    "sampling_rate": audio.RATES[1:],
    **audio.BOUNDS,
}
_TASKS = ("transcribe", "translate")
_ENGLISH_ONLY_START = 50257
# A matrix product rounds the last few columns in another way, unless their number is a multiple of its blocks.
_FRAMES_TOGETHER = 64


class WhisperEncoder(Encoder):
    """Labels are `SOT language task notimestamps text EOT`. An English-only model has no language and no task."""

    requires, takes_files = "processor", True

    def __init__(self, context: Context) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        super().__init__(context)
        source, processor, tokenizer = context.source, context.processor, context.tokenizer
        self._extractor: Any = getattr(processor, "feature_extractor", None)
        self._special = tokenizer.get_added_vocab()
        if self._extractor is None or "<|startoftranscript|>" not in self._special:
            raise ConfigError(
                f"processor: found a {type(processor).__name__}, expected Whisper's, such as openai/whisper-tiny."
            )
        self._codec, self._columns = make_codec(tokenizer), Columns(_COLUMNS, source.columns)
        self._spelled = SpelledTokens(tokenizer, self._codec, source.special_tokens)
        codes = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
        self._codes = {name: code for name, code in codes.items() if f"<|{code}|>" in self._special}
        self._language, self._task = source.language or tokenizer.language, source.task or tokenizer.task
        try:
            if self._language:
                self._prefix(self._language, self._task)
        except DataError as error:
            raise ConfigError(str(error)) from None
        self.identity = {
            "processor": describe(processor),
            "tokenizer": self._codec.fingerprint,
            "language": self._language,
            "task": self._task,
        }

    def references(self, record: Record) -> list[Any]:
        return [self._columns.file(record, "audio", "audio", "video")]

    def encode_record(self, record: Record, path: str) -> Draft:
        start, end, duration, rate = (self._columns.get(record, role) for role in (*audio.BOUNDS, "sampling_rate"))
        (reference,) = self.references(record)
        file = self.files.read_sound(reference, {**record, "sampling_rate": rate}, path)
        with located(file.name):
            file = file._replace(data=audio.part_of(file.data, start, end, duration))
        text = as_text(self._columns.require(record, "text"), "text")
        key, prompt = payload.key_of(text, file.data), payload.key_of(file.data)
        with located(file.name):
            count = audio.count_samples(file.data, self._extractor.sampling_rate)
        notes = {TYPE + "speech", *self._columns.unused(record)}
        if isinstance(reference, dict):
            note_file_keys(reference, "audio", "audio", notes)
        columns = {"labels": self._labels(record, text, notes)}
        blank = {"input_features": zeros(self._extractor.feature_size, self._extractor.nb_max_frames)}
        stored = {"file": file.name, "data": file.data, "num_samples": count}
        return Draft(
            columns, stored, columns | blank | {"num_samples": count}, "speech", key, notes=notes, prompt=prompt
        )

    def decode(self, columns: Example, stored: Any) -> Example:
        extractor, rate = self._extractor, self._extractor.sampling_rate
        # `num_samples` keeps a longer clip out of every batch, so its end need not be decoded.
        with located(stored["file"]):
            samples = audio.decode_audio(stored["data"], rate, stored["num_samples"], extractor.n_samples)
        features = self._features(samples)
        return {**columns, "input_features": features, "num_samples": stored["num_samples"], "file": stored["file"]}

    def _features(self, samples: np.ndarray) -> np.ndarray:
        """The extractor's features. All frames of the silence that pads a clip are alike, so few are computed."""
        extractor = self._extractor
        step, length = _FRAMES_TOGETHER * extractor.hop_length, extractor.n_samples
        if not getattr(extractor, "dither", 0):
            length = min(length, -(-(len(samples) + 2 * extractor.n_fft) // step) * step)
        head = extractor(samples, sampling_rate=extractor.sampling_rate, max_length=length)["input_features"][0]
        return np.pad(head, ((0, 0), (0, extractor.nb_max_frames - head.shape[1])), mode="edge")[None]

    def _labels(self, record: Record, text: str, notes: Notes) -> np.ndarray:
        # A transcript that begins with a token is written in Whisper's own format.
        if not text.lstrip().startswith("<|") or self.source.special_tokens == "text":
            text = self._spelled.escaped(text, text, notes)
        ids = self._spelled.encode([text.rstrip() if text.rstrip().endswith("<|endoftext|>") else text])[0].tolist()
        if self._special["<|startoftranscript|>"] not in ids:
            own = {role: self._columns.get(record, role) for role in ("language", "task")}
            own = {role: as_text(value, role) for role, value in own.items() if not is_blank(value)}
            prefix = self._prefix(own.get("language", self._language), own.get("task", self._task))
            # The tokens after this one are timestamps.
            untimed = self._special["<|notimestamps|>"]
            ids = prefix + ([] if max(ids, default=0) > untimed else [untimed]) + ids
        return np.array(ids if ids[-1] == self._codec.eos_id else [*ids, self._codec.eos_id], np.int32)

    def _prefix(self, language: str | None, task: str | None) -> list[int]:
        start = self._special["<|startoftranscript|>"]
        if task not in (None, *_TASKS):
            raise DataError(f"task: found {task!r}, expected {' or '.join(_TASKS)}.")
        # A locale such as pt-BR counts as its language.
        code = language and self._codes.get(language.strip().lower().replace("_", "-").partition("-")[0])
        if language and not code:
            raise DataError(f"language: found {language!r}, expected one that the model knows, as 'de' or 'german'.")
        if start == _ENGLISH_ONLY_START:
            if code not in (None, "en") or task == "translate":
                raise DataError("this model only transcribes English. Use a multilingual one, without `.en`.")
            return [start]
        if not code:
            raise DataError(
                "found no language, but this model writes its token before every transcript. Set the source's "
                "`language`, as to en, or add a column of that name."
            )
        return [start, self._special[f"<|{code}|>"], self._special[f"<|{task or 'transcribe'}|>"]]
