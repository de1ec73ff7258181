"""Makes a WAV file of sound that is none of its own: an array of samples, or a part of a longer file."""

import reprlib
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneshape.collators.inputs import as_array
from oneshape.core.errors import DataError
from oneshape.media import audio
from oneshape.records.cells import as_structure, is_blank

RATES = ("sampling_rate", "sample_rate", "sr")
BOUNDS = {
    "start": ("offset", "start_time", "begin", "begin_time", "audio_start", "start_sec", "start_seconds"),
    "end": ("end_time", "stop", "audio_end", "end_sec", "end_seconds"),
    "duration": (),
}
"""What says which part of a file is meant, in seconds, with its other names."""

# Manifests round their times.
_SLACK = 0.1
_MILLISECONDS = 1000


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
        return data
    first = 0 if is_blank(start) else _number(start, "start")
    last = (
        _number(end, "end")
        if not is_blank(end)
        else None
        if is_blank(duration)
        else first + _number(duration, "duration")
    )
    if not first and last is None:
        return data
    seconds = audio.seconds_of(data)
    last = seconds if last is None else last
    cut_already = last > seconds + _SLACK or first < _SLACK
    if cut_already and any(abs((last - first) / unit - seconds) <= _SLACK for unit in (1, _MILLISECONDS)):
        return data
    if not 0 <= first < min(last, seconds) or last > seconds + _SLACK:
        raise DataError(
            f"found a part from {first:g} to {last:g} seconds, but the file has {seconds:.2f}. Correct the times; or "
            "if the file is the part already, leave them out, as with columns: {start: null, end: null}."
        )
    return _wav(*audio.decode_part(data, first, last))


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
