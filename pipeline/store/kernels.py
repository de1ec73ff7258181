"""Checksums of blocks, and reads from many mapped files at once that verify each block when they first touch it."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

HEADER = 128
"""Bytes before the first element of a file."""
BLOCK = 4096
"""Bytes under one checksum. It is a page, so verifying reads nothing from disk that the data would not."""

# The columns of the table that describes the mapped files.
ADDRESS, ITEMSIZE, LENGTH, CHECKED_BYTES, SALT, FIRST_BLOCK = range(6)

NOT_MAPPED, DAMAGED, OUT_OF_RANGE = range(1, 4)

_WORDS, _BLOCK_BITS = BLOCK // 4, BLOCK.bit_length() - 1
_AHEAD = 8
_BLOCK_WEIGHT = np.uint64(0xBF58476D1CE4E5B9)
# With an odd weight for each word, no change to a single word can leave the sum as it was.
_WEIGHTS = ((np.arange(1, _WORDS + 1, dtype=np.uint64) ** 3 * np.uint64(0x9E3779B97F4A7C15)) >> 32 | 1).astype(
    np.uint32
)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), word(0), word(2), word(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


def block_sums(words: np.ndarray, first_block: int) -> np.ndarray:
    """The checksum of each block of these uint32 words, which begin at block `first_block` of their file.

    This is plain NumPy, so that a process that only writes need not start Numba.
    """
    blocks = (np.pad(words, (0, lacking)) if (lacking := -len(words) % _WORDS) else words).reshape(-1, _WORDS)
    numbers = np.arange(first_block + 1, first_block + 1 + len(blocks), dtype=np.uint64)
    return np.einsum("ij,j->i", blocks, _WEIGHTS, dtype=np.uint64) + numbers * _BLOCK_WEIGHT


@numba.njit(cache=True, nogil=True)
def _block_is_sound(address: int, checked_bytes: int, salt: int, block: int) -> bool:
    words = numba.carray(_pointer(address + block * BLOCK), min(BLOCK, checked_bytes - block * BLOCK) // 4, np.uint32)
    total = np.uint64(block + 1) * _BLOCK_WEIGHT
    for index in range(len(words)):
        total += np.uint64(words[index]) * np.uint64(_WEIGHTS[index])
    return total ^ np.uint64(salt) == numba.carray(_pointer(address + checked_bytes + block * 8), 1, np.uint64)[0]


@numba.njit(cache=True, nogil=True, inline="always")
def _is_verified(files: np.ndarray, verified: np.ndarray, file: int, first: int, stop: int) -> bool:
    """Whether the blocks under these bytes are sound. `verified` has a bit for each block of each file."""
    for block in range(first >> _BLOCK_BITS, ((stop - 1) >> _BLOCK_BITS) + 1):
        bit = files[file, FIRST_BLOCK] + block
        if not verified[bit >> 3] >> (bit & 7) & 1:
            if not _block_is_sound(files[file, ADDRESS], files[file, CHECKED_BYTES], files[file, SALT], block):
                return False
            # Threads may overwrite each other's bits here, which only costs a second look.
            verified[bit >> 3] |= 1 << (bit & 7)
    return True


@numba.njit(cache=True, nogil=True, inline="always")
def _convert(values: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(values)):
        out[index] = values[index]


@numba.njit(cache=True, nogil=True)
def gather(
    files: np.ndarray, verified: np.ndarray, file: np.ndarray, start: np.ndarray, count: np.ndarray, out: np.ndarray
) -> tuple[int, int]:
    """Copies `count[i]` elements from `start[i]` of `file[i]` to `out`, end to end.

    Returns 0 or what went wrong, and the file concerned.
    """
    for i in range(len(file)):
        if count[i] < 0 or start[i] < 0 or start[i] + count[i] > files[file[i], LENGTH]:
            return OUT_OF_RANGE, file[i]
        if count[i] and not files[file[i], ADDRESS]:
            return NOT_MAPPED, file[i]
        # Asking for all the beginnings first lets the waits for memory overlap.
        _prefetch(files[file[i], ADDRESS] + HEADER + start[i] * files[file[i], ITEMSIZE])
    # Views made from addresses have no reference count, and keeping one takes longer than copying a short stretch.
    files = numba.carray(_pointer(np.int64(files.ctypes.data)), files.shape, np.int64)
    verified = numba.carray(_pointer(np.int64(verified.ctypes.data)), verified.shape, np.uint8)
    at = np.int64(out.ctypes.data)
    for i in range(len(file)):
        if i + _AHEAD < len(file):
            itemsize = files[file[i + _AHEAD], ITEMSIZE]
            ahead = files[file[i + _AHEAD], ADDRESS] + HEADER + start[i + _AHEAD] * itemsize
            for line in range(64, min(count[i + _AHEAD] * itemsize + 63, 1024), 64):
                _prefetch(ahead + line)
        if not count[i]:
            continue
        itemsize = files[file[i], ITEMSIZE]
        first = HEADER + start[i] * itemsize
        if not _is_verified(files, verified, file[i], first, first + count[i] * itemsize):
            return DAMAGED, file[i]
        source, target = _pointer(files[file[i], ADDRESS] + first), numba.carray(_pointer(at), count[i], out.dtype)
        if itemsize == 2:
            _convert(numba.carray(source, count[i], np.uint16), target)
        elif itemsize == 4:
            _convert(numba.carray(source, count[i], np.int32), target)
        else:
            _convert(numba.carray(source, count[i], np.int64), target)
        at += count[i] * out.itemsize
    return 0, 0


@numba.njit(cache=True, nogil=True)
def locate(starts: np.ndarray, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each example, the last shard that starts at or before it, and its distance from that start.

    All searches advance together and with no branch, which is several times as fast as `searchsorted`.
    """
    shard = np.zeros(len(examples), np.int64)
    width = len(starts) - 1
    while width > 1:
        half = width // 2
        for i in range(len(examples)):
            shard[i] += half * (starts[np.uint64(shard[i] + half)] <= examples[i])
        width -= half
    index = np.empty_like(shard)
    for i in range(len(examples)):
        index[i] = examples[i] - starts[shard[i]]
    return shard, index


# The two kernels below join several of the steps above. A batch takes about 100 microseconds, of which each call from
# Python costs one. After a fault their callers go step by step, which maps what is missing or names what is damaged.


@numba.njit(cache=True, nogil=True)
def take(files: np.ndarray, verified: np.ndarray, indices: np.ndarray) -> tuple[int, np.ndarray]:
    """Any fault, and single elements of the first file."""
    out = np.empty(len(indices), np.int64)
    return gather(files, verified, np.zeros_like(out), indices, np.ones_like(out), out)[0], out


@numba.njit(cache=True, nogil=True)
def pieces(
    starts: np.ndarray,
    end_files: np.ndarray,
    end_verified: np.ndarray,
    files: np.ndarray,
    verified: np.ndarray,
    examples: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
) -> tuple[int, np.ndarray, np.ndarray]:
    """Any fault, the int32 elements from `start` up to `stop` of each example's array, and how many each gives."""
    shard, index = locate(starts, examples)
    bounds, first, counts = np.empty(2 * len(shard), np.int64), np.empty_like(shard), np.full_like(shard, 2)
    fault, total = gather(end_files, end_verified, shard, index, counts, bounds)[0], 0
    for i in range(0 if fault else len(shard)):
        length = bounds[2 * i + 1] - bounds[2 * i]
        # An example that lacks the column has no piece of it either.
        first[i] = bounds[2 * i] + (start[i] if length else 0)
        counts[i] = min(stop[i], length) - start[i] if length else 0
        total += max(counts[i], 0)
    out = np.empty(total, np.int32)
    return fault or gather(files, verified, shard, first, counts, out)[0], out, counts
