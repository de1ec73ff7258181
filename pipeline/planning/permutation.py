"""Keyed permutations that give one element in constant time.

Saved positions depend on every constant here: the order of rows must stay the same in all later versions.
"""

import numba
import numpy as np

_ROUNDS = 6
_FEW = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


@numba.njit(cache=True, nogil=True)
def derive(key: int, value: int) -> int:
    """A new 63-bit key from a key and a number. The mixing steps are SplitMix64's."""
    x = np.uint64(key) * _MIX_2 + (np.uint64(value) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * _MIX_1
    x = (x ^ (x >> np.uint64(27))) * _MIX_2
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@numba.njit(cache=True, nogil=True)
def permute(index: int, count: int, key: int) -> int:
    """Where `index` goes in the permutation of `range(count)` that `key` picks. A negative key moves nothing.

    This is a Feistel network on the next power of two, applied again until the result is in range.
    """
    if key < 0 or count == 1:
        return index
    if count <= _FEW:
        # Halves of a bit or two would mix too little, so the index is followed through the swaps of a full shuffle.
        for last in range(1, count):
            other = (derive(key, last) >> 31) * (last + 1) >> 32
            index = other if index == last else last if index == other else index
        return index
    bits = 5
    while (count - 1) >> bits:
        bits += 1
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    x = np.uint64(index)
    while True:
        high, low = x >> low_bits, x & ((np.uint64(1) << low_bits) - np.uint64(1))
        round_key = np.uint64(key)
        for _ in range(_ROUNDS // 2):
            high ^= _scramble(low ^ round_key) >> (np.uint64(64) - high_bits)
            round_key = round_key * _MIX_1 + _GOLDEN
            low ^= _scramble(high ^ round_key) >> (np.uint64(64) - low_bits)
            round_key = round_key * _MIX_1 + _GOLDEN
        x = (high << low_bits) | low
        if x < np.uint64(count):
            return np.int64(x)  # type: ignore[return-value]


@numba.njit(cache=True, nogil=True)
def _scramble(x: np.uint64) -> np.uint64:
    x *= _MIX_2
    return (x ^ (x >> np.uint64(32))) * _GOLDEN


@numba.njit(cache=True, nogil=True)
def epoch_key(key: int, epoch: int) -> int:
    """The key of one epoch. A negative key, which stands for no shuffling, stays negative."""
    return key if key < 0 else derive(key, epoch)


@numba.njit(cache=True, nogil=True)
def permutation(count: int, key: int) -> np.ndarray:
    """The whole permutation."""
    order = np.empty(count, np.int64)
    for index in range(count):
        order[index] = permute(index, count, key)
    return order


@numba.njit(cache=True, nogil=True)
def shuffled_rows(rows: np.ndarray, count: int, key: int) -> np.ndarray:
    """The stored row behind each of `rows`, which count on through the epochs. Filler, -1, stays as it is."""
    stored = np.full(len(rows), -1, np.int64)
    for i in range(len(rows)):
        if rows[i] >= 0:
            stored[i] = permute(rows[i] % count, count, epoch_key(key, rows[i] // count))
    return stored
