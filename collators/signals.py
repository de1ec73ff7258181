"""Reads the continuous values of an example: spectrograms, pixels, latents and text features."""

from typing import Any

import numpy as np

from oneshape.collators.inputs import as_array
from oneshape.core.errors import DataError


def finite_floats(value: Any, key: str) -> np.ndarray:
    """`value` as floats with no NaN or infinity. It may share memory with `value`, so it is only to be read."""
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype) and dtype.type.__name__ == "bfloat16":
        value = np.asarray(value, np.float32)
    array = as_array(value, key)
    if array.dtype == np.uint8:
        raise DataError(
            f"{key!r} is uint8, expected floats. Normalise the pixels as the model was trained to see them, "
            "or set pixel_dtype: uint8."
        )
    if array.dtype.kind != "f":
        return array.astype(np.float32)
    # The extremes take on any NaN or infinity, and need no array as large as a video.
    if array.size and not np.isfinite([array.min(), array.max()]).all():
        index = np.unravel_index(np.isfinite(array).argmin(), array.shape)
        raise DataError(
            f"{key}{[int(i) for i in index]} is {'NaN' if np.isnan(array[index]) else array[index]}, "
            "expected a finite number. Process the record again, or remove it."
        )
    return array


def zeros(*shape: int, as_bytes: bool = False) -> np.ndarray:
    """An array that takes no memory, whatever its shape."""
    return np.broadcast_to(np.uint8(0) if as_bytes else np.float32(0), shape)
