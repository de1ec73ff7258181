"""Reads an image as it is meant to be seen: upright, in 8-bit RGB, and with white behind what is transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from oneshape.core.errors import DataError, OneshapeError
from oneshape.media.libraries import load

# Pillow knows more, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_ORIENTATION = 0x0112
_PNG_METADATA = (b"eXIf", b"Raw profile type", b"XML:com.adobe.xmp")
# The values of Pillow's Transpose that undo each EXIF orientation.
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_SIDEWAYS = (5, 6, 7, 8)
_MOST_ASPECT = 200


def image_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """The height and width of the upright image, from its header."""
    with _opened(data, max_pixels) as image:
        width, height = image.size
        require_shape(height, width)
        return (width, height) if _orientation(image, data) in _SIDEWAYS else (height, width)


def is_still_image(data: bytes, max_pixels: int) -> bool:
    """Whether this is an image, and not a video or an animated GIF."""
    try:
        with _opened(data, max_pixels) as image:
            return not (image.format == "GIF" and image.is_animated)
    except _UnknownFormatError:
        return False


def decode_image(data: bytes, max_pixels: int) -> Any:
    """The image, or an animation's first frame, as a Pillow image."""
    with _opened(data, max_pixels) as image:
        transpose = _TRANSPOSES.get(_orientation(image, data))
        image.load()
        rgb = _as_rgb(image)
        return rgb if transpose is None else rgb.transpose(transpose)


def require_pixels(height: int, width: int, max_pixels: int) -> None:
    """Raises for an image or frame that is too large to decode."""
    if height * width > max_pixels:
        raise _too_large(f"{width} x {height} = {height * width:,} pixels", max_pixels)


def require_shape(height: int, width: int) -> None:
    """Raises for a strip so thin that a processor which scales it by its shorter side would run out of memory."""
    if max(height, width) > _MOST_ASPECT * min(height, width):
        raise DataError(
            f"found {width} x {height} pixels, expected one side to be at most {_MOST_ASPECT} times the other. "
            "Pad or cut the picture."
        )


class _UnknownFormatError(DataError):
    """The bytes are no image at all."""


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Any]:
    pillow = load("PIL.Image")
    pillow.init()
    try:
        with pillow.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in pillow.OPEN]) as image:
            require_pixels(image.height, image.width, max_pixels)
            yield image
    except OneshapeError:
        raise
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise _too_large(f"more than {pillow.MAX_IMAGE_PIXELS:,} pixels", max_pixels) from None
    except pillow.UnidentifiedImageError:
        raise _UnknownFormatError(
            f"found no image, expected one of {', '.join(_FORMATS)}. Replace the file, or remove the record."
        ) from None
    except Exception as error:  # Pillow's decoders raise errors of nearly every type for a damaged file.
        raise DataError(f"the image is damaged ({error}). Replace the file, or remove the record.") from None


def _orientation(image: Any, data: bytes) -> int:
    # Pillow turns a TIFF by itself, and would decode a whole PNG to look for metadata after its pixels.
    if image.format == "TIFF" or (image.format == "PNG" and not any(tag in data for tag in _PNG_METADATA)):
        return 1
    if image.format == "PNG" and "exif" not in image.info:
        # Looking for EXIF may decode the pixels, whose errors must not pass for those of the EXIF.
        image.load()
    try:
        return image.getexif().get(_ORIENTATION, 1)
    except Exception:  # Viewers show an image with unreadable EXIF as it is stored.
        return 1


def _as_rgb(image: Any) -> Any:
    pillow = load("PIL.Image")
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns most of a 16-bit image white.
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise DataError(
                f"found pixels from {values.min()} to {values.max()}, expected 0 to {white}. Save it with 8 or 16 bits."
            )
        image = pillow.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _too_large(found: str, max_pixels: int) -> DataError:
    return DataError(f"found {found}, but max_image_pixels is {max_pixels:,}. Raise it, or shrink the file.")
