"""The outputs of a processor as arrays, and those of a chat's items end to end."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.collators.signals import zeros
from oneshape.core.errors import DataError

Arrays = dict[str, Any]

PIXELS = ("pixel_values", "pixel_values_videos")


def as_arrays(outputs: dict[str, Any]) -> Arrays:
    """Tensors, and lists of them, as NumPy arrays. One that is alone in its list is not copied."""
    arrays = {name: _array(value) for name, value in outputs.items()}
    return {name: array.reshape(_shape(name, array)) if array.ndim > 4 else array for name, array in arrays.items()}


def as_blanks(outputs: dict[str, Any], *, as_bytes: bool) -> Arrays:
    """Likewise, with zeros for pixels and spectra. Tensors of the `meta` device have no values to give."""
    arrays = {}
    for name, value in outputs.items():
        if name in (*PIXELS, "input_features"):
            arrays[name] = zeros(*_shape(name, value), as_bytes=as_bytes and name in PIXELS)
        else:
            arrays[name] = _array(value)
    return arrays


def joined(parts: Sequence[Arrays], *, blank: bool, ragged: bool = False) -> Arrays:
    """The arrays of a chat's items, end to end. Tiles are counted, so that an image is truncated as a whole.

    With `ragged`, tiles of several sizes are given as a list.
    """
    arrays: Arrays = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        pieces = [part[name] for part in parts if name in part]
        tiles = name == "pixel_values" and pieces[0].ndim == 4
        if tiles:
            arrays["tiles_per_image"] = np.array([len(piece) for piece in pieces])
        if len({piece.shape[1:] for piece in pieces}) > 1:
            if not (tiles and ragged):
                raise DataError(
                    f"the processor gives {name} of the shapes {[list(piece.shape[1:]) for piece in pieces]}, expected "
                    "one. Set the same size in processor.images_kwargs and processor.videos_kwargs."
                )
            arrays[name] = [tile for piece in pieces for tile in piece]
        elif blank and name in PIXELS:
            arrays[name] = zeros(sum(map(len, pieces)), *pieces[0].shape[1:], as_bytes=pieces[0].dtype == np.uint8)
        else:
            arrays[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return arrays


def _array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return _array(value[0])[None] if len(value) == 1 else np.stack(list(map(_array, value)))
    return np.asarray(value.float() if str(getattr(value, "dtype", "")) == "torch.bfloat16" else value)


def _shape(name: str, value: Any) -> tuple[int, ...]:
    """The shape of an array or of lists of them. Tiles lose the axes that number chats and images."""
    if isinstance(value, list | tuple):
        shape = (len(value), *_shape("", value[0]))
    else:
        shape = tuple(getattr(value, "shape", ()))
    return (math.prod(shape[:-3]), *shape[-3:]) if name in PIXELS and len(shape) > 4 else shape
