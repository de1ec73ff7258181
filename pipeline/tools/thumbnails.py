"""Small pictures of an example's media, drawn from the arrays that the model gets rather than from the files."""

import base64
import struct
import zlib

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.readback import pictures
from oneshape.core.examples import Example

_SIDE = 160
_MOST = 12


def thumbnails(collator: Collator, example: Example) -> list[str]:
    """PNG data URLs: images and tiles, the first frame of each video, and the features of each sound."""
    found = (picture for picture in pictures(collator, example) if picture.size)
    return [_data_url(picture) for picture, _ in zip(found, range(_MOST), strict=False)]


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
