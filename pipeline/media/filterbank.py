"""The features that SenseVoice hears: Kaldi's log-mel filterbank, at a sixth of its frame rate, and normalised."""

import functools
import re

import numpy as np

from oneshape.core.errors import ConfigError, DataError

RATE = 16000
_WINDOW, _HOP, _FFT, _MELS = 400, 160, 512, 80
_STACKED, _STEP = 7, 6
WIDTH = _MELS * _STACKED


def count_frames(samples: int) -> int:
    """The frames of `features`."""
    if samples < _WINDOW:
        raise DataError(f"found {samples / RATE:.3f} seconds of sound, expected at least 0.025. Remove the record.")
    return (samples - _WINDOW) // _HOP // _STEP + 1


def features(samples: np.ndarray, cmvn: np.ndarray) -> np.ndarray:
    """`[frames, 560]`: every sixth frame of the filterbank with the three before and after it. There is no dither."""
    mels = log_mels(samples)
    around = np.arange(0, len(mels), _STEP)[:, None] + np.arange(_STACKED) - _STACKED // 2
    return ((mels[around.clip(0, len(mels) - 1)].reshape(-1, WIDTH) + cmvn[0]) * cmvn[1]).astype(np.float32)


def log_mels(samples: np.ndarray) -> np.ndarray:
    """`[frames, 80]`, of samples from -1 to 1 that Kaldi would read as 16 bits, under a Hamming window."""
    frames = np.lib.stride_tricks.sliding_window_view(samples * 32768.0, _WINDOW)[::_HOP].astype(np.float64)
    frames -= frames.mean(axis=1, keepdims=True)
    frames -= 0.97 * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    power = np.abs(np.fft.rfft(frames * np.hamming(_WINDOW), _FFT)) ** 2
    return np.log(np.maximum(power @ _filters(), np.finfo(np.float32).eps))


def read_cmvn(path: str) -> np.ndarray:
    """The shifts and the scales `[2, 560]` in a Kaldi file such as SenseVoice's `am.mvn`."""
    try:
        with open(path, encoding="utf-8") as file:
            text = file.read()
        found = [re.findall(rf"<{tag}>[^[]*\[([^]]*)]", text)[0].split() for tag in ("AddShift", "Rescale")]
        return np.array(found, np.float32).reshape(2, WIDTH)
    except (OSError, ValueError, IndexError) as error:
        reason = getattr(error, "strerror", None) or f"it has no <AddShift> and <Rescale> of {WIDTH} numbers each"
        raise ConfigError(f"audio_cmvn: cannot read {path}: {reason}. Give the audio encoder's am.mvn.") from None


@functools.cache
def _filters() -> np.ndarray:
    """Triangles that are evenly spaced on the mel scale, from 20 Hz up."""
    bins, (low, high) = (
        1127 * np.log1p(hertz / 700) for hertz in (np.fft.rfftfreq(_FFT, 1 / RATE), np.array([20, 8000]))
    )
    centres, step = np.linspace(low, high, _MELS + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(bins[:, None] - centres[1:-1]) / step)
