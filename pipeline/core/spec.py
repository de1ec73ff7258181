"""The shape and dtype of an array, known before any data is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class ArraySpec:
    """One array of a row or of a batch.

    Args:
        shape: Its shape.
        dtype: Anything that `numpy.dtype` takes.
        pad: The value of the places that hold nothing.
        sequence_axis: The axis that runs over the row's tokens, if any. Context parallelism splits this one.
    """

    shape: tuple[int, ...]
    dtype: Any
    pad: float = field(default=0, kw_only=True, repr=False, compare=False)
    sequence_axis: int | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))
        object.__setattr__(self, "dtype", np.dtype(self.dtype))

    def stacked(self, count: int) -> "ArraySpec":
        """The spec of `count` such arrays along a new first axis."""
        axis = None if self.sequence_axis is None else self.sequence_axis + 1
        return replace(self, shape=(count, *self.shape), sequence_axis=axis)

    def empty(self) -> np.ndarray:
        """A new array of nothing but padding."""
        # Zeros come from the system untouched, so unused media slots cost nothing.
        return np.full(self.shape, self.pad, self.dtype) if self.pad else np.zeros(self.shape, self.dtype)


def aligned_empty(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """`np.empty`, at a multiple of 64 bytes. XLA copies an array that lies elsewhere before it can use it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def spec_mismatch(batch: Mapping[str, Any], spec: Mapping[str, ArraySpec]) -> str | None:
    """How a batch of NumPy arrays departs from a spec, or None if it does not."""
    if batch.keys() != spec.keys():
        return f"found the keys {sorted(batch)}, expected {sorted(spec)}"
    for key, expected in spec.items():
        array = batch[key]
        if array.shape != expected.shape or array.dtype != expected.dtype:
            return f"{key!r} is {array.dtype}{list(array.shape)}, expected {expected.dtype}{list(expected.shape)}"
    return None
