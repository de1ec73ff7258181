"""How a row holds pixels: as floats, or as bytes with the arrays that normalise them on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from oneshape.collators.base import Collator, MediaLayout
from oneshape.collators.needs import Needs, ProcessorFacts
from oneshape.collators.pixels import SUFFIXES, Channels, Normalization
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.spec import ArraySpec, Batch

PixelDtype = Literal["float32", "bfloat16", "float16", "uint8"]
"""The dtypes in which a batch can hold pixels. With `uint8`, `normalize_pixels` makes floats of them on the device."""


@dataclass(frozen=True, kw_only=True)
class PixelOptions(Collator):
    """The options of every family that has pixels.

    Args:
        pixel_dtype: The dtype of pixels in a batch. Under `uint8` the device normalises them.
        image_mean: Of red, green and blue, from 0 to 1. It normalises bytes, and by default is the processor's.
        image_std: Likewise.
    """

    media_layout: ClassVar[MediaLayout] = "tiles"
    _usual_normalization: ClassVar[Normalization | None] = None

    pixel_dtype: PixelDtype = "float32"
    image_mean: Channels | None = None
    image_std: Channels | None = None

    @property
    def normalization(self) -> Normalization | None:
        """That of its images, if it is known."""
        usual = self._usual_normalization
        mean, std = self.image_mean or (usual and usual.mean), self.image_std or (usual and usual.std)
        return checked(mean, std)

    @property
    def needs(self) -> Needs:
        normalization = dict.fromkeys(("image", "video"), self.normalization)
        return super().needs.with_media(as_bytes=self.pixel_dtype == "uint8", normalization=normalization)

    @classmethod
    def from_processor(cls, given: Mapping[str, Any], processor: ProcessorFacts | None) -> dict[str, Any]:
        found = super().from_processor(given, processor)
        if processor and given.get("pixel_dtype") != "uint8" and (keys := processor.pixels.keys() & given.keys()):
            raise ConfigError(
                f"collator.{min(keys)}: it normalises bytes, but with floats the processor does that. Set it in "
                "processor.images_kwargs, or set pixel_dtype: uint8."
            )
        return found


def float_dtype(name: str) -> np.dtype:
    """The NumPy dtype of that name."""
    if name != "bfloat16":
        return np.dtype(name)
    # This import takes up to a second, which every worker for text would pay.
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def checked(mean: Channels | None, std: Channels | None) -> Normalization | None:
    """The two together, if both are given."""
    if not (mean and std):
        return None
    if min(std) <= 0 or max(*mean, *std) > 1:
        raise ConfigError(
            f"found a mean of {list(mean)} and a standard deviation of {list(std)}, expected them on a scale of 0 "
            "to 1, and no deviation of 0. Give the values of the processor's image_mean and image_std."
        )
    return Normalization(mean, std)


@dataclass(frozen=True)
class Bytes:
    """The arrays that go with an array of bytes.

    Args:
        key: The name of that array.
        normalization: What the model was trained with.
        channels: The channel of each value, in a shape that broadcasts against the row's array.
        extent: The shape of the array that says how far the real pixels run.
    """

    key: str
    normalization: Normalization | None
    channels: np.ndarray
    extent: tuple[int, ...] = (1,)

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        shape = self._mean_and_std[0].shape
        arrays = ArraySpec(shape, np.float32), ArraySpec(shape, np.float32, pad=1), ArraySpec(self.extent, np.int32)
        return {self.key + suffix: array for suffix, array in zip(SUFFIXES, arrays, strict=True)}

    def write(self, row: Batch) -> np.ndarray:
        """Writes the mean and the standard deviation, and gives the row's extent for the caller to fill."""
        mean, std, extent = (row[self.key + suffix] for suffix in SUFFIXES)
        mean[...], std[...] = self._mean_and_std
        return extent

    @property
    def _mean_and_std(self) -> list[np.ndarray]:
        if self.normalization is None:
            raise ConfigError(
                "pixel_dtype: bytes need the mean and the standard deviation that normalise them. Set the "
                "configuration's `processor`, or the collator's image_mean and image_std."
            )
        return [values[self.channels] for values in self.normalization.of_bytes()]


def declare_pixels(needs: Needs, key: str, dtype: PixelDtype, normalization: Normalization | None) -> Needs:
    """`needs` with the bytes that a part holds under this key, if it does."""
    if dtype != "uint8":
        return needs
    own = {"video" if key == "pixel_values_videos" else "image": normalization}
    return needs.with_media(as_bytes=True, normalization={"video": normalization, **needs.media.normalization, **own})


def channels_at(axis: int, ndim: int) -> np.ndarray:
    """The `channels` of an array that has an axis for them."""
    return np.arange(3).reshape([3 if each == axis else 1 for each in range(ndim)])


def as_bytes(pixels: np.ndarray, key: str) -> np.ndarray:
    """Whole numbers from 0 to 255 as uint8. Floats may have been normalised already, so they are refused."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.size and (pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() > 255):
        raise DataError(
            f"{key!r} is {pixels.dtype} from {pixels.min()} to {pixels.max()}, but pixel_dtype: uint8 takes whole "
            "numbers from 0 to 255. Call the processor with do_rescale=False and do_normalize=False, or unset that."
        )
    return pixels.astype(np.uint8)
