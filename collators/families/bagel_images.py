"""BAGEL's two kinds of image: patches for the ViT, and padded pixels for the VAE."""

from dataclasses import dataclass

import numpy as np

from oneshape.collators.parts import PixelDtype
from oneshape.collators.parts.pixel_format import Bytes, channels_at
from oneshape.collators.parts.slots import float_dtype
from oneshape.collators.pixels import Normalization
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class ImageGrid:
    """Divides an image into square cells of `cell` pixels, one a token, with position ids from a table `side` wide."""

    cell: int
    side: int
    interpolate: bool
    dtype: PixelDtype
    normalization: Normalization | None

    def shape(self, image: np.ndarray) -> tuple[int, int]:
        """The image's rows and columns of cells."""
        return image.shape[1] // self.cell, image.shape[2] // self.cell

    def count(self, image: np.ndarray) -> int:
        """The image's tokens."""
        rows, columns = self.shape(image)
        return rows * columns

    def position_ids(self, image: np.ndarray) -> np.ndarray:
        """Row * side + column for each cell. With `interpolate`, the image is first stretched over the whole table."""
        rows, columns = (np.arange(n) * self.side // n if self.interpolate else np.arange(n) for n in self.shape(image))
        return (rows[:, None] * self.side + columns).ravel()


@dataclass(frozen=True, kw_only=True)
class VitImages(ImageGrid):
    """The patches of a row's images, end to end in `max_patches` places."""

    max_patches: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {
            "vit_patches": ArraySpec((self.max_patches, self.cell**2 * 3), float_dtype(self.dtype)),
            "vit_position_ids": ArraySpec((self.max_patches,), np.int32),
            "vit_segment_ids": ArraySpec((self.max_patches,), np.int32),
        } | (self._bytes.row_spec if self.dtype == "uint8" else {})

    def append(self, row: Batch, image: np.ndarray) -> np.ndarray:
        """Puts the image after those in the row, and gives the places of its patches."""
        start = np.count_nonzero(row["vit_segment_ids"])
        span = slice(start, start + self.count(image))
        rows, columns = self.shape(image)
        patches = image.reshape(3, rows, self.cell, columns, self.cell).transpose(1, 3, 2, 4, 0)
        row["vit_patches"][span] = patches.reshape(rows * columns, -1)
        row["vit_position_ids"][span] = self.position_ids(image)
        row["vit_segment_ids"][span] = row["vit_segment_ids"].max() + 1
        if self.dtype == "uint8":
            self._bytes.write(row)[0] = span.stop
        return np.arange(span.start, span.stop)

    @property
    def _bytes(self) -> Bytes:
        return Bytes("vit_patches", self.normalization, np.arange(self.cell**2 * 3)[None] % 3)


@dataclass(frozen=True, kw_only=True)
class VaeImages(ImageGrid):
    """A row's images in `max_images` slots of one size."""

    max_images: int
    max_height: int
    max_width: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {
            "vae_images": ArraySpec((self.max_images, 3, self.max_height, self.max_width), float_dtype(self.dtype)),
            "vae_latent_shapes": ArraySpec((self.max_images, 2), np.int32),
            "vae_image_mask": ArraySpec((self.max_images,), bool),
        } | (self._bytes.row_spec if self.dtype == "uint8" else {})

    def append(self, row: Batch, image: np.ndarray) -> np.ndarray:
        """Puts the image in the next slot, and gives the places of its latents among those of all the padded slots."""
        slot = np.count_nonzero(row["vae_image_mask"])
        rows, columns = self.shape(image)
        row["vae_images"][slot, :, : image.shape[1], : image.shape[2]] = image
        row["vae_latent_shapes"][slot] = rows, columns
        row["vae_image_mask"][slot] = True
        if self.dtype == "uint8":
            self._bytes.write(row)[slot] = image.shape
        slot_rows, slot_columns = self.shape(row["vae_images"][slot])
        return ((slot * slot_rows + np.arange(rows))[:, None] * slot_columns + np.arange(columns)).ravel()

    @property
    def _bytes(self) -> Bytes:
        return Bytes("vae_images", self.normalization, channels_at(1, 4), (self.max_images, 3))
