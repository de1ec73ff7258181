"""Images that a processor has cut into tiles of one size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oneshape.collators.inputs import as_array, exactly, unbatched
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.slots import Slots
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class Tiles(Slots):
    """`Slots` with InternVL's `image_flags`. A tile whose flag is 0 is a dummy, and takes no slot.

    Where text stands between the tiles of one image, the example's `tiles_per_image` keeps them one item.
    """

    key: str = "pixel_values"
    mask: str = "tile_mask"
    unit: str = "tiles"

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return super().row_spec | {"image_flags": ArraySpec((self.count,), np.int32)}

    @property
    def stride(self) -> None:
        return None

    def convert(self, example: Example) -> Fields:
        tiles = super().convert(example)[self.key]
        if example.get("image_flags") is not None:
            flags = exactly(as_array(example["image_flags"], "image_flags"), bool, "image_flags").ravel()
            if len(flags) != len(tiles):
                raise DataError(f"found {len(flags)} 'image_flags' for {len(tiles)} tiles, expected one for each.")
            tiles = tiles if flags.all() else tiles[flags]
        if example.get("tiles_per_image") is None:
            return {self.key: tiles, "tiles_per_image": np.ones(len(tiles), np.int32)}
        counts = exactly(unbatched(example["tiles_per_image"], "tiles_per_image", 1), np.int32, "tiles_per_image")
        if counts.ndim != 1 or (counts < 1).any() or counts.sum() != len(tiles):
            raise DataError(f"'tiles_per_image' is {counts.tolist()}, expected counts that add up to {len(tiles)}.")
        return {self.key: tiles, "tiles_per_image": counts}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        row["image_flags"][...] = row[self.mask]

    def features(self, example: Example) -> list[int]:
        return (example["tiles_per_image"] * self.features_per_item).tolist()

    def take(self, example: Example, items: np.ndarray) -> Fields:
        counts = example["tiles_per_image"]
        return super().take(example, np.repeat(items, counts)) | {"tiles_per_image": counts[items]}

    def to_upstream(self, batch: Batch) -> Fields:
        tiles = super().to_upstream(batch)
        return tiles and tiles | {"image_flags": batch["image_flags"][batch[self.mask]]}
