"""Images that take differing numbers of slots and of tokens, with the processor's outputs for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from oneshape.collators.inputs import as_array, exactly, require
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.slots import Slots, is_empty
from oneshape.collators.parts.tokens import stack_padded
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch

TILES, TOKENS, IN_EXAMPLE = "tiles_per_image", "tokens_per_image", "batch_num_images"


@dataclass(frozen=True, kw_only=True)
class Images(Slots):
    """Tiles in slots, and a table of the images that they make up. For images of 3 tiles and 1:

        pixel_values        x0  x1  x2  y0   0
        tiles_per_image      3   1   0
        tokens_per_image    14   4   0
        image_mask           1   1   0

    Args:
        max_images: Images in a row.
        fields: More whole numbers for each image, such as `image_sizes`, and the shape of one value.
        nested: What upstream code has an axis of tiles for: each `image`, each `example`, or neither.
    """

    key: str = "pixel_values"
    mask: str = "tile_mask"
    unit: str = "tiles"
    max_images: int
    fields: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    nested: str | None = None

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        table = {key: ArraySpec((self.max_images, *shape), np.int32) for key, shape in self._table.items()}
        return super().row_spec | table | {"image_mask": ArraySpec((self.max_images,), bool)}

    @property
    def budget(self) -> dict[str, int]:
        return super().budget | {"images": self.max_images}

    @property
    def stride(self) -> None:
        return None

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

    def size(self, example: Example) -> dict[str, int]:
        return super().size(example) | {"images": len(example[TILES])}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        super().write(row, examples)
        for key in self._table:
            values = np.concatenate([example[key] for example in examples])
            row[key][: len(values)] = values
        row["image_mask"][...] = row[TILES] > 0

    def features(self, example: Example) -> list[int]:
        return example[TOKENS].tolist()

    def take(self, example: Example, items: np.ndarray) -> Fields:
        tiles = super().take(example, np.repeat(items, example[TILES]))
        return tiles | {key: example[key][items] for key in self._table}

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
