"""Small pictures of an example's media, drawn from the arrays that the model gets rather than from the files."""

import base64
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from oneshape.collators.base import Collator, Example

_SIDE = 160
_MOST = 12
_PICTURES = ("images", "doclm_images", "pixel_values", "image_tensor_list")
_SPECTRA = ("input_features", "audios")


def thumbnails(collator: Collator, example: Example) -> list[str]:
    """PNG data URLs: images and tiles, the first frame of each video, and the features of each sound."""
    pictures = (picture for key in example for picture in _pictures(collator, example, key) if picture.size)
    return [_data_url(picture) for picture, _ in zip(pictures, range(_MOST), strict=False)]


def _pictures(collator: Collator, example: Example, key: str) -> Iterator[np.ndarray]:
    """Arrays of shape [channels, height, width]."""
    value = example[key]
    grids = key.replace("pixel_values_videos", "video_grid_thw").replace("pixel_values", "image_grid_thw")
    if not isinstance(value, np.ndarray | list):
        return
    if grids != key and grids in example:
        yield from _from_patches(value, example[grids], collator)
    elif key in _PICTURES:
        yield from (item for item in value if np.ndim(item) == 3)
    elif key == "video":
        yield np.asarray(value)[:3, 0]
    elif key in _SPECTRA:
        clips = [value] if isinstance(value, np.ndarray) and value.ndim == 2 else value
        yield from (clip.T[None, ::-1] if key == "audios" else clip[None, ::-1] for clip in clips if np.ndim(clip) == 2)


def _from_patches(patches: np.ndarray | list, grids: np.ndarray, collator: Collator) -> Iterator[np.ndarray]:
    side, merge = getattr(collator, "patch_size", 14), getattr(collator, "spatial_merge_size", 2)
    start = 0
    for slices, height, width in grids.tolist():
        first = np.reshape(
            patches[start : start + height * width], (height // merge, width // merge, merge, merge, 3, -1, side, side)
        )
        yield first[:, :, :, :, :, 0].transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, height * side, width * side)
        start += slices * height * width


def _data_url(picture: np.ndarray) -> str:
    steps = [-(-size // _SIDE) for size in picture.shape[1:]]
    # A spectrum is squeezed along time alone; a picture keeps its shape.
    down, across = steps if len(picture) == 1 else (max(steps),) * 2
    pixels = np.nan_to_num(picture[[0, 1, 2] if len(picture) >= 3 else [0, 0, 0], ::down, ::across].astype(np.float32))
    # Normalised values are stretched over the whole range of a byte.
    levels = ((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8).transpose(1, 2, 0)
    lines = b"".join(b"\0" + line.tobytes() for line in levels)
    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
