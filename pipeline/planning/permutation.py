"""Keyed permutations that give one element in constant time.

Saved positions depend on every constant here: the order of rows must stay the same in all later versions.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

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
def derive_all(keys: np.ndarray, value: int) -> np.ndarray:
    """`derive` for each key."""
    derived = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        derived[i] = derive(keys[i], value)
    return derived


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
    index = _feistel(index, count, key)
    while index >= count:
        index = _feistel(index, count, key)
    return index


@numba.njit(cache=True, nogil=True)
def permute_all(indices: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`permute` for each triple. They go through the network together, so that none waits for another's result."""
    results, pending, left = indices.copy(), np.empty(len(indices), np.uint64), 0
    for i in range(len(indices)):
        if counts[i] <= _FEW or keys[i] < 0:
            results[i] = permute(indices[i], counts[i], keys[i])
        else:
            pending[left] = i
            left += 1
    while left:
        waiting, left = left, 0
        for place in range(waiting):
            at = pending[place]
            results[at] = _feistel(results[at], counts[at], keys[at])
        for place in range(waiting):
            pending[left] = pending[place]
            left += results[pending[place]] >= counts[pending[place]]
    return results


@numba.njit(cache=True, nogil=True, inline="always")
def _feistel(index: int, count: int, key: int) -> int:
    bits = 64 - _leading_zeros(count - 1)
    low_bits, high_bits = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    high, low = np.uint64(index) >> low_bits, np.uint64(index) & ((np.uint64(1) << low_bits) - np.uint64(1))
    round_key = np.uint64(key)
    for _ in range(_ROUNDS // 2):
        high ^= _scramble(low ^ round_key) >> (np.uint64(64) - high_bits)
        round_key = round_key * _MIX_1 + _GOLDEN
        low ^= _scramble(high ^ round_key) >> (np.uint64(64) - low_bits)
        round_key = round_key * _MIX_1 + _GOLDEN
    return np.int64((high << low_bits) | low)  # type: ignore[return-value]


@intrinsic
def _leading_zeros(context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], context.get_constant(numba.types.boolean, False))

    return numba.types.int64(numba.types.int64), generate


@numba.njit(cache=True, nogil=True)
def _scramble(x: np.uint64) -> np.uint64:
    x *= _MIX_2
    return (x ^ (x >> np.uint64(32))) * _GOLDEN


@numba.njit(cache=True, nogil=True)
def epoch_key(key: int, epoch: int) -> int:
    """The key of one epoch. A negative key, which stands for no shuffling, stays negative."""
    return key if key < 0 else derive(key, epoch)


def permutation(count: int, key: int) -> np.ndarray:
    """The whole permutation."""
    return permute_all(np.arange(count), np.full(count, count), np.full(count, key))


@numba.njit(cache=True, nogil=True)
def shuffled_rows(rows: np.ndarray, count: int, key: int) -> np.ndarray:
    """The stored row behind each of `rows`, which count on through the epochs. Filler, -1, stays as it is."""
    stored = np.full(len(rows), -1, np.int64)
    for i in range(len(rows)):
        if rows[i] >= 0:
            stored[i] = permute(rows[i] % count, count, epoch_key(key, rows[i] // count))
    return stored
