"""The loops that lay out and normalise pixels in one pass. They release the GIL.

Frames are bytes `[N, H, W, 3]`, or `[N, H, W, 4]` with a spare channel. A `table` is `[3, 256]`, and says what each
byte of each channel becomes; with None they stay bytes. The kernels take small numbers as the lengths of tuples,
because Numba compiles for each length, and can then use vector instructions.
"""

import math
import sys
import threading
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

_SPARE_BYTES, _SMALL = 2**28, 2**20
_own = threading.local()


def as_planes(frames: np.ndarray, table: np.ndarray | None) -> np.ndarray:
    """The frames as `[N, 3, H, W]`."""
    count, height, width, channels = frames.shape
    out = _empty((count, 3, height * width), table)
    _planes(np.ascontiguousarray(frames).reshape(count, -1), (0,) * channels, table, out)
    return out.reshape(count, 3, height, width)


def as_patches(frames: np.ndarray, table: np.ndarray | None, side: int, merge: int, depth: int) -> np.ndarray:
    """The frames as Qwen's patches `[P, 3 * depth * side²]`. The last frame fills up the last time slice."""
    count, height, width, channels = frames.shape
    if height % (side * merge) or width % (side * merge):
        raise ValueError(f"found {width} x {height} pixels, expected multiples of {side * merge}")
    out = _empty((-(-count // depth) * (height // side) * (width // side), 3 * depth * side * side), table)
    bands = np.ascontiguousarray(frames).reshape(count, height // (side * merge), -1)
    _patches(bands, (0,) * channels, table, (0,) * side, merge, depth, out.reshape(-1))
    return out


def _empty(shape: tuple[int, ...], table: np.ndarray | None) -> np.ndarray:
    """An array in memory that nothing refers to any more, if there is some. New pages cost more than filling them."""
    dtype = np.dtype(np.uint8) if table is None else table.dtype
    if (size := math.prod(shape) * dtype.itemsize) < _SMALL:
        return np.empty(shape, dtype)
    blocks = _own.__dict__.setdefault("blocks", [])
    # Every view refers to its block, so one that is free has no more references than an object that is only listed.
    *counts, unused = [sys.getrefcount(block) for block in [*blocks, np.empty(0)]]
    free = sorted((len(blocks[at]), at) for at, count in enumerate(counts) if count == unused + 1)
    # The smallest that is large enough. Failing that, the largest makes way for a new one.
    at = next((at for length, at in free if length >= size), free[-1][1] if free else None)
    block = None if at is None else blocks.pop(at)
    blocks.append(block := block if block is not None and len(block) >= size else np.empty(size, np.uint8))
    while sum(map(len, blocks)) > _SPARE_BYTES:
        del blocks[0]
    return block[:size].view(dtype).reshape(shape)


@intrinsic
def _copy(typing: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """`target[at : at + len(count)] = source[start : start + len(count)]`, as a few moves of registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = (context.make_array(signature.args[n])(context, builder, values[n]) for n in (0, 2))
        to, of = (builder.gep(array.data, [values[n]]) for array, n in zip(arrays, (1, 3), strict=True))
        size = context.get_constant(numba.intp, len(count) * target.dtype.bitwidth // 8)
        cgutils.raw_memcpy(builder, to, of, size, 1)

    return numba.void(target, at, source, start, count), generate


@numba.njit(cache=True, nogil=True)
def _split(pixels: np.ndarray, channels: tuple, table: Any, out: np.ndarray) -> None:
    """From pixels whose channels alternate to `out[3, pixels]`."""
    red, green, blue, step = out[0], out[1], out[2], len(channels)
    for place in range(len(red)):
        r, g, b = pixels[step * place], pixels[step * place + 1], pixels[step * place + 2]
        if table is None:
            red[place], green[place], blue[place] = r, g, b
        else:
            red[place], green[place], blue[place] = table[0, r], table[1, g], table[2, b]


@numba.njit(cache=True, nogil=True)
def _planes(frames: np.ndarray, channels: tuple, table: Any, out: np.ndarray) -> None:
    for frame in range(len(frames)):
        _split(frames[frame], channels, table, out[frame])


@numba.njit(cache=True, nogil=True)
def _patches(
    bands: np.ndarray, channels: tuple, table: Any, sides: tuple, merge: int, depth: int, out: np.ndarray
) -> None:
    """A band is the rows of one line of tokens. It is split into planes, which stay in the cache until they are cut."""
    side, area = len(sides), bands.shape[2] // len(channels)
    planes, width, at = np.empty((depth, 3, area), out.dtype), area // (side * merge), 0
    flat = planes.reshape(-1)
    for first in range(0, len(bands), depth):
        real = min(depth, len(bands) - first)
        for band in range(bands.shape[1]):
            for time in range(real):
                _split(bands[first + time, band], channels, table, planes[time])
            for patch in range(width // side * merge):
                block, within = divmod(patch, merge * merge)
                corner = within // merge * side * width + (block * merge + within % merge) * side
                for channel in range(3):
                    for time in range(depth):
                        start = (min(time, real - 1) * 3 + channel) * area + corner
                        for row in range(side):
                            _copy(out, at, flat, start + row * width, sides)
                            at += side
