"""Reads sound as one channel at the model's rate, and makes a WAV file of an array or of a part of a longer file."""

import io
import reprlib
import struct
import wave
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from oneshape.collators.inputs import as_array
from oneshape.core.errors import DataError
from oneshape.media.libraries import damaged, first_stream, load, opened
from oneshape.records.cells import as_structure, is_blank

# Resampling may end a few samples early or late.
_SLACK = Fraction(1, 200)
RATES = ("sampling_rate", "sample_rate", "sr")
BOUNDS = {
    "start": ("offset", "start_time", "begin", "begin_time", "audio_start", "start_sec", "start_seconds"),
    "end": ("end_time", "stop", "audio_end", "end_sec", "end_seconds"),
    "duration": (),
}
"""What says which part of a file is meant, in seconds, with its other names."""

# Manifests round their times.
_ROUNDING = 0.1
_MILLISECONDS = 1000


def has_sound(data: bytes) -> bool:
    """Whether the file has an audio stream."""
    with opened(data) as container:
        return bool(container.streams.audio)


def count_samples(data: bytes, rate: int) -> int:
    """The clip's length at `rate`. Only the headers of WAV and FLAC are exact, so other files are decoded."""
    with opened(data) as container:
        stream = first_stream(container, "audio")
        exact = container.format.name in ("wav", "flac") and stream.codec_context.name.startswith(("pcm_", "flac"))
        if exact and stream.duration:
            seconds = stream.duration * stream.time_base
        else:
            seconds = sum(Fraction(frame.samples, frame.sample_rate) for frame in container.decode(stream))
    if (count := int(-(-seconds * rate // 1))) < 1:
        raise DataError("found no sound in the file, expected some. Replace it, or remove the record.")
    return count


def seconds_of(data: bytes) -> float:
    """The file's length by its header, if that has one."""
    with opened(data) as container:
        stream = first_stream(container, "audio")
        # The header of an MP3 file may be a guess from its first frames.
        if stream.duration and (container.format.name not in ("mp3", "aac") or stream.start_time):
            return float(stream.duration * stream.time_base)
    return count_samples(data, 1000) / 1000


def decode_part(data: bytes, start: float, stop: float) -> tuple[np.ndarray, int]:
    """The mean of the channels between two times in seconds, and its rate, which is the file's."""
    with opened(data) as container:
        stream = first_stream(container, "audio")
        rate, pieces = stream.codec_context.sample_rate, [np.zeros(0, np.float32)]
        # Only these formats say exactly where a seek has landed.
        if seeks := container.format.name in ("wav", "flac"):
            container.seek(int(start / stream.time_base), stream=stream)
        resampler = load("av").AudioResampler(format="flt")
        first, last, at = round(start * rate), round(stop * rate), None
        for frame in container.decode(stream):
            if at is None:
                at = round(frame.pts * stream.time_base * rate) if seeks else 0
            if at >= last:
                break
            if at + frame.samples > first:
                samples = np.concatenate([_mono(piece) for piece in resampler.resample(frame)])
                pieces.append(samples[max(first - at, 0) : last - at])
            at += frame.samples
    return np.concatenate(pieces), rate


def decode_audio(data: bytes, rate: int, count: int, limit: int | None = None) -> np.ndarray:
    """The mean of the channels as `count` float32 samples, or the first `limit` of them."""
    wanted = min(count, limit or count)
    samples = _plain_wav(data, rate, count)
    if samples is None:
        samples = _decoded(data, rate, wanted + int(rate * _SLACK))
    missing = wanted - len(samples)
    if missing > rate * _SLACK or (wanted == count and -missing > rate * _SLACK):
        raise damaged(f"it does not hold the {count / rate:.2f} seconds that its header names")
    if not np.isfinite(samples).all():
        raise damaged("a sample is not a finite number")
    return np.pad(samples[:wanted], (0, max(missing, 0)))


def _mono(frame: Any) -> np.ndarray:
    return frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)


def _plain_wav(data: bytes, rate: int, count: int) -> np.ndarray | None:
    """The samples of a whole WAV file of 16 bits at this rate. FFmpeg gives the same, and takes longer to open it."""
    with suppress(wave.Error, EOFError, RuntimeError, struct.error), wave.open(io.BytesIO(data)) as file:
        if (file.getsampwidth(), file.getframerate(), file.getnframes()) == (2, rate, count):
            values, channels = file.readframes(count), file.getnchannels()
            if len(values) == 2 * count * channels:
                return _mean(np.frombuffer(values, np.int16) * np.float32(2**-15), channels)
    return None


def _decoded(data: bytes, rate: int, enough: int) -> np.ndarray:
    """All samples, or a few more than `enough`."""
    with opened(data) as container:
        # FFmpeg's own mix to one channel is louder than the mean, and can clip.
        resampler = load("av").AudioResampler(format="flt", rate=rate)
        pieces, found = [], 0
        for frame in container.decode(first_stream(container, "audio")):
            for piece in resampler.resample(frame):
                pieces.append(piece)
                found += piece.samples
            if found > enough:
                break
        pieces += resampler.resample(None)
        channels = pieces[0].layout.nb_channels if pieces else 1
        values = [np.frombuffer(piece.planes[0], np.float32, piece.samples * channels) for piece in pieces]
        return _mean(np.concatenate([np.zeros(0, np.float32), *values]), channels)


def _mean(values: np.ndarray, channels: int) -> np.ndarray:
    return values if channels == 1 else values.reshape(-1, channels).mean(axis=1)


def is_samples(value: Any) -> bool:
    """Whether a cell is an array of numbers rather than one or several files."""
    while isinstance(value, list | tuple) and value:
        value = value[0] if len(value) > 1 or isinstance(value[0], list | np.ndarray) else None
    return isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.dtype.kind in "iuf")


def from_samples(samples: Any, *beside: Mapping[str, Any]) -> bytes:
    """The file of floats from -1 to 1 or of 16-bit integers, at the first rate that one of `beside` gives."""
    rate = _number(next((each[key] for each in beside for key in RATES if each.get(key) is not None), 0), RATES[0])
    if not 1 <= rate < 2**24 or rate % 1:
        raise DataError("found an array of samples but no whole sampling_rate beside it. Add one.")
    array = as_array(samples, "array")
    array = array.T if array.ndim == 2 and len(array) < array.shape[1] else array
    loudest = np.abs(array.astype(np.float64)).max(initial=0)
    whole = array.dtype.kind != "f" and loudest > 1
    if array.ndim not in (1, 2) or not array.size or not loudest <= (2**15 if whole else 16):
        raise DataError(f"found the samples {reprlib.repr(samples)}, expected floats from -1 to 1, or 16-bit integers.")
    return _wav(array.reshape(len(array), -1).mean(axis=1) / (2**15 if whole else 1), int(rate))


def part_of(data: bytes, start: Any = None, end: Any = None, duration: Any = None) -> bytes:
    """The part of a sound file between these times. A file that is all of that part, or was cut to it, stays."""
    if is_blank(start) and is_blank(end):
        _require_whole(data, duration)
        return data
    first = 0 if is_blank(start) else _number(start, "start")
    last = None if is_blank(end) else _number(end, "end")
    if last is None and not is_blank(duration):
        last = first + _number(duration, "duration")
    if not first and last is None:
        return data
    seconds = seconds_of(data)
    last = seconds if last is None else last
    cut_already = last > seconds + _ROUNDING or first < _ROUNDING
    if cut_already and any(abs((last - first) / unit - seconds) <= _ROUNDING for unit in (1, _MILLISECONDS)):
        return data
    if not 0 <= first < min(last, seconds) or last > seconds + _ROUNDING:
        raise DataError(
            f"found a part from {first:g} to {last:g} seconds, but the file has {seconds:.2f}. Correct the times; or "
            "if the file is the part already, leave them out, as with columns: {start: null, end: null}."
        )
    return _wav(*decode_part(data, first, last))


def _require_whole(data: bytes, duration: Any) -> None:
    """Raises if a duration with no start is plainly less than the file's."""
    try:
        seconds = float(duration)
    except (TypeError, ValueError):
        return
    if 0 < seconds < (whole := seconds_of(data)) - 1:
        raise DataError(
            f"found duration: {seconds:g}, but the file has {whole:.2f} seconds. To take only its beginning, add "
            "offset: 0; to take all of it, leave the duration out, as with columns: {duration: null}."
        )


def _number(value: Any, what: str) -> float:
    array = as_array(as_structure(value, what, "a number"), what)
    if array.size != 1:
        raise DataError(f"{what}: found {reprlib.repr(value)}, expected one number. Correct the record.")
    return float(array.item())


def _wav(samples: np.ndarray, rate: int) -> bytes:
    """One channel, in 16 bits where that loses nothing."""
    whole = np.clip(np.round(samples * 2**15), -(2**15), 2**15 - 1)
    kind, stored = (1, whole.astype("<i2")) if np.array_equal(whole, samples * 2**15) else (3, samples.astype("<f4"))
    size = stored.itemsize
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, kind, 1, rate, rate * size, size, 8 * size)
    body = b"WAVE" + form + b"data" + struct.pack("<I", stored.nbytes) + stored.tobytes()
    return b"RIFF" + struct.pack("<I", len(body)) + body
