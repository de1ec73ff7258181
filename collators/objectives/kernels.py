"""What the objectives' loops share. A resumed run must see the same noise, so no constant here may change."""

import numba
import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


@numba.njit(cache=True, nogil=True, inline="always")
def uniform(seed: int, index: int) -> float:
    """The number at this index of a seed's sequence, from 0 up to 1. The sequence is SplitMix64's."""
    x = np.uint64(seed) * _MIX_2 + (np.uint64(index) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * _MIX_1
    x = (x ^ (x >> np.uint64(27))) * _MIX_2
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@numba.njit(cache=True, nogil=True, inline="always")
def put(values: np.ndarray, out: np.ndarray, at: int) -> int:
    """Copies values to a place, and gives the place after them."""
    for index in range(np.uint64(len(values))):
        out[np.uint64(at) + index] = values[index]
    return at + len(values)
