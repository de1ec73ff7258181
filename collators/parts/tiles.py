"""Images that a processor has cut into tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oneshape.collators.inputs import as_array, exactly, require, unbatched
from oneshape.collators.parts.media import Slots, is_empty, write_items
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.tokens import stack_padded
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch

TILES, TOKENS, IN_EXAMPLE = "tiles_per_image", "tokens_per_image", "batch_num_images"


@dataclass(frozen=True, kw_only=True)
class _Tiled(Slots):
    """`Slots` in which an item is an image, which takes a run of them."""

    key: str = "pixel_values"
    mask: str = "tile_mask"
    unit: str = "tiles"

    @property
    def stride(self) -> None:
        return None

    def take(self, example: Example, items: np.ndarray) -> Fields:
        tiles = super().take(example, np.repeat(items, self._tile_counts(example)))
        return tiles | {key: example[key][items] for key in self._table}

    @property
    def _table(self) -> dict[str, tuple[int, ...]]:
        """The whole numbers that an example has for each image, and the shape of one value."""
        return {TILES: ()}

    def _tile_counts(self, example: Example) -> np.ndarray:
        return example[TILES]


@dataclass(frozen=True, kw_only=True)
class Tiles(_Tiled):
    """`Slots` with InternVL's `image_flags`. A tile whose flag is 0 is a dummy, and takes no slot.

    Where text stands between the tiles of one image, the example's `tiles_per_image` keeps them one item.

    Args:
        flags: Whether a row has `image_flags` too.
    """

    exact_needs = True

    flags: bool = True

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return super().row_spec | ({"image_flags": ArraySpec((self.count,), np.int32)} if self.flags else {})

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
        if self.flags:
            row["image_flags"][...] = row[self.mask]

    def features(self, example: Example) -> list[int]:
        return (example["tiles_per_image"] * self.features_per_item).tolist()

    def to_upstream(self, batch: Batch) -> Fields:
        tiles = super().to_upstream(batch)
        return tiles | {"image_flags": batch["image_flags"][batch[self.mask]]} if tiles and self.flags else tiles


@dataclass(frozen=True, kw_only=True)
class ImageTable(_Tiled):
    """Tiles in slots, and a table of the `max_images` images that they may make up in a row."""

    max_images: int

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        table = {key: ArraySpec((self.max_images, *shape), np.int32) for key, shape in self._table.items()}
        return super().row_spec | table | {"image_mask": ArraySpec((self.max_images,), bool)}

    @property
    def budget(self) -> dict[str, int]:
        return super().budget | {"images": self.max_images}

    def size(self, example: Example) -> dict[str, int]:
        return super().size(example) | {"images": len(self._tile_counts(example))}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        write_items(row, self._table, examples)
        row["image_mask"][: sum(len(self._tile_counts(example)) for example in examples)] = True


@dataclass(frozen=True, kw_only=True)
class Images(ImageTable):
    """The table has each image's tiles and tokens. For images of 3 tiles and 1:

        pixel_values        x0  x1  x2  y0   0
        tiles_per_image      3   1   0
        tokens_per_image    14   4   0
        image_mask           1   1   0

    Args:
        fields: More whole numbers for each image, such as `image_sizes`, and the shape of one value.
        nested: What upstream code has an axis of tiles for: each `image`, each `example`, or neither.
    """

    exact_needs = True

    fields: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    nested: str | None = None

    def convert(self, example: Example) -> Fields:
        tiles = super().convert(example)[self.key]
        if not len(tiles):
            return {self.key: tiles} | {key: np.zeros((0, *shape), np.int32) for key, shape in self._table.items()}
        given = {TILES: np.ones(len(tiles), int)} | {key: value for key, value in example.items() if value is not None}
        counts = as_array(given[TILES], TILES)
        if self.features_per_item and is_empty(given.get(TOKENS)):
            given[TOKENS] = counts * self.features_per_item
        table = {key: exactly(as_array(require(given, key), key), np.int32, key) for key in self._table}
        for key, shape in self._table.items():
            if table[key].shape != (counts.size, *shape):
                raise DataError(
                    f"{key!r} has shape {list(table[key].shape)}, expected {[counts.size, *shape]}: one entry for "
                    f"each image that {TILES!r} counts."
                )
        if counts.sum() != len(tiles) or min(counts.min(), table[TOKENS].min()) < 1:
            raise DataError(
                f"{TILES!r} is {counts.tolist()} and {TOKENS!r} is {table[TOKENS].tolist()}, expected positive "
                f"counts, of which the first add up to {len(tiles)}."
            )
        return {self.key: tiles} | table

    def features(self, example: Example) -> list[int]:
        return example[TOKENS].tolist()

    def to_upstream(self, batch: Batch) -> Fields:
        if not (real := batch["image_mask"]).any():
            return {}
        tiles, fields = batch[self.key][batch[self.mask]], {key: batch[key][real] for key in self.fields}
        if self.nested:
            ends = np.cumsum(batch[TILES][real])
            ends = ends if self.nested == "image" else np.append(0, ends)[np.cumsum(self._in_examples(batch))]
            tiles = stack_padded(np.split(tiles, ends)[:-1], ArraySpec(self.shape, tiles.dtype))
        if IN_EXAMPLE in fields:
            fields[IN_EXAMPLE] = (counts := self._in_examples(batch))[counts > 0]
        return {self.key: tiles} | fields

    def _in_examples(self, batch: Batch) -> np.ndarray:
        """The number of images in each of a batch's examples."""
        counts = []
        for segments, index, tokens in zip(batch["segment_ids"], batch["image_index"], batch[TOKENS], strict=True):
            lasts = np.isin(index, np.cumsum(tokens[tokens > 0]) - 1)
            counts.append(np.bincount(segments[lasts], minlength=segments.max() + 1)[1:])
        return np.concatenate(counts)

    @property
    def _table(self) -> dict[str, tuple[int, ...]]:
        return {TILES: (), TOKENS: (), **self.fields}
