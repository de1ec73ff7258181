"""Pixels as bytes. A batch says itself how its bytes become the values that the model was trained on.

pixel_values          uint8    [B, N, 3, H, W]
pixel_values_mean     float32  [B, 1, 3, 1, 1]    on the scale of 0 to 255, as is pixel_values_std
pixel_values_extent   int32    [B, 1]             how far the real pixels run along the next axes: here, of N
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from oneshape.core.errors import DataError

Channels = tuple[float, float, float]
SUFFIXES = ("_mean", "_std", "_extent")
_PIXELS = ("pixel_values", "pixel_values_videos", "images", "doclm_images", "vit_patches", "vae_images", "video")


class Normalization(NamedTuple):
    """The mean and the standard deviation of red, green and blue, on a scale of 0 to 1."""

    mean: Channels
    std: Channels

    def of_bytes(self) -> tuple[np.ndarray, np.ndarray]:
        """Both on the scale of 0 to 255, rounded as transformers' processors round them."""
        return np.array(self.mean, np.float32) * np.float32(255), np.array(self.std, np.float32) * np.float32(255)


def normalized(
    batch: Mapping[str, Any],
    arange: Callable[[int, Any], Any] = lambda count, _: np.arange(count),
    where: Callable[..., Any] = np.where,
    cast: Callable[[Any], Any] = lambda values: values,
) -> dict[str, Any]:
    """The batch with floats in place of bytes, and 0 for padding, in any framework.

    Args:
        batch: Of any family. One with no bytes comes back as it is.
        arange: From a count, and an array whose device it is to share, to the numbers below that count.
        where: The framework's own.
        cast: From float32 to the dtype that is wanted.
    """
    arrays = dict(batch)
    for key, pixels in batch.items():
        if not str(getattr(pixels, "dtype", "")).endswith("uint8"):
            continue
        names = [key + suffix for suffix in SUFFIXES]
        if missing := [name for name in names if name not in batch]:
            if key in _PIXELS:
                raise DataError(f"the batch has bytes in {key!r} but no {missing[0]!r}. Pass the whole batch.")
            continue
        mean, std, extent = map(arrays.pop, names)
        values, first = (pixels - mean) / std, extent.ndim - 1
        for axis in range(first, first + extent.shape[-1]):
            places = arange(pixels.shape[axis], pixels).reshape(-1, *[1] * (pixels.ndim - axis - 1))
            stop = extent[(..., axis - first, *[None] * (pixels.ndim - first))]
            values = where(places < stop, values, 0)
        arrays[key] = cast(values)
    return arrays
