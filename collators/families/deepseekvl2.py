"""DeepSeek-VL2: each image is one global tile and a mosaic of local ones, with newline and separator embeddings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from oneshape.collators.inputs import IGNORE, exactly, require, unbatched
from oneshape.collators.needs import Limit, Needs, prepared
from oneshape.collators.parts import Composite, Part, Placeholders, Tokens
from oneshape.collators.parts.media import is_empty
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.pixel_format import PixelOptions
from oneshape.collators.parts.tiles import ImageTable
from oneshape.collators.parts.tokens import stack_padded, token_spans, unpack
from oneshape.collators.pixels import Normalization
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example
from oneshape.core.options import Positive
from oneshape.core.spec import ArraySpec, Batch

TEXT, FEATURE, NEWLINE, SEPARATOR = range(4)
"""The values of `token_kind`."""

_CROPS, _SEQ_MASK = "images_spatial_crop", "images_seq_mask"


@dataclass(frozen=True, kw_only=True)
class _Mosaics(ImageTable):
    """An image's crop (across, down) says how many local tiles follow its global one."""

    exact_needs = True

    key: str = "images"
    side: int
    global_first: bool

    def convert(self, example: Example) -> Fields:
        tiles = super().convert(example)[self.key]
        crops = np.zeros((0, 2)) if is_empty(example.get(_CROPS)) else unbatched(example[_CROPS], _CROPS, 2)
        crops = np.atleast_2d(exactly(crops, np.int32, _CROPS))
        if crops.shape[1:] != (2,) or (crops < 0).any() or (np.diff(crops.all(axis=1).astype(int)) > 0).any():
            raise DataError(f"{_CROPS!r} is {crops.tolist()}, expected (across, down) for each image, then any zeros.")
        crops = crops[crops.all(axis=1)]
        count = int(_tiles_in(crops).sum())
        if len(tiles) < count or tiles[count:].any():
            raise DataError(
                f"found {len(tiles)} tiles, expected {count} for the crops {crops.tolist()}, then only tiles of zeros."
            )
        return {self.key: tiles[:count], _CROPS: crops}

    def features(self, example: Example) -> list[int]:
        side = self.side
        return [side * (side + 1) + 1 + down * side * (across * side + 1) for across, down in example[_CROPS].tolist()]

    def layout(self, across: int, down: int) -> np.ndarray:
        """For each token of an image, its feature among the image's tiles; -NEWLINE or -SEPARATOR if it has none."""
        side = self.side
        features = np.arange((1 + across * down) * side**2).reshape(-1, side, side)
        mosaic = features[1:].reshape(down, across, side, side).transpose(0, 2, 1, 3).reshape(down * side, -1)
        views = [np.pad(view, ((0, 0), (0, 1)), constant_values=-NEWLINE).ravel() for view in (features[0], mosaic)]
        first, second = views if self.global_first else views[::-1]
        return np.concatenate([first, [-SEPARATOR], second])

    def to_upstream(self, batch: Batch) -> Fields:
        per_example = unpack(batch["token_kind"] == SEPARATOR, batch["segment_ids"]).sum(axis=1)
        crops = np.split(batch[_CROPS][batch["image_mask"]], np.cumsum(per_example))[:-1]
        ends = np.cumsum([_tiles_in(own).sum() for own in crops], dtype=int)
        tiles = np.split(batch[self.key][batch[self.mask]], ends)[:-1]
        fields = {}
        for key, pieces in ((self.key, tiles), (_CROPS, crops)):
            item = ArraySpec(batch[key].shape[2:], batch[key].dtype)
            # Upstream gives an example of text alone one tile and one crop of zeros.
            fields[key] = stack_padded([piece if len(piece) else item.stacked(1).empty() for piece in pieces], item)
        return fields

    @property
    def _table(self) -> dict[str, tuple[int, ...]]:
        return {_CROPS: (2,)}

    def _tile_counts(self, example: Example) -> np.ndarray:
        return _tiles_in(example[_CROPS])


@dataclass(frozen=True, kw_only=True)
class _MosaicTokens(Placeholders):
    """The tokens in `images_seq_mask`. `token_kind` tells those with a feature from newlines and separators."""

    media: _Mosaics

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return super().row_spec | {"token_kind": ArraySpec((self.length,), np.int32, sequence_axis=0)}

    def find(self, example: Example) -> np.ndarray:
        return np.flatnonzero(example[_SEQ_MASK])

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        offset = 0
        for example, span in token_spans(examples):
            for places, (across, down) in zip(self.places(example), example[_CROPS].tolist(), strict=True):
                layout = self.media.layout(across, down)
                row[self.key][span][places] = np.where(layout < 0, -1, offset + layout)
                row["token_kind"][span][places] = np.where(layout < 0, -layout, FEATURE)
                offset += (1 + across * down) * self.media.side**2


@dataclass(frozen=True, kw_only=True)
class DeepseekVL2(PixelOptions, Composite):
    """Text with `images_seq_mask`, `images [k, 3, S, S]` and `images_spatial_crop [i, 2]`.

    The last gives each image's tiles across and down. Trailing tiles and crops of zeros are removed, and so are
    trailing pad ids without labels. Left padding needs an `attention_mask`.

    The batch has those three arrays, `tile_mask`, `image_mask`, `image_index` and `token_kind` (0 text, 1 feature, 2
    newline, 3 separator). The index puts the tiles' features in the order of the whole image. After `merge_media`,
    insert the model's newline and separator embeddings where `token_kind` is 2 and 3.

    An image file is padded to a global view and a mosaic, which is one tile if the example has more than two images.
    The tokenizer must have the token `<image>`.

    Args:
        max_tiles: Tiles in a row, global ones included. None is as many as its tokens can stand for.
        max_images: Images in a row.
        image_size: The side of a tile.
        patch_size: The side of a patch.
        downsample_ratio: The side of the block of patches that makes one feature.
        max_crops: The most local tiles into which an image file is cut.
        global_view_pos: Whether an image's global view comes before its mosaic or after it.
    """

    name = "deepseekvl2"
    _usual_normalization = Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
    exact_needs = True

    max_tiles: Limit | None = None
    max_images: Limit = 32
    image_size: Positive = 384
    patch_size: Positive = 14
    downsample_ratio: Positive = 2
    max_crops: Limit = 9
    global_view_pos: Literal["head", "tail"] = "head"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.patch_size > self.image_size:
            raise ConfigError(f"deepseekvl2.patch_size: found {self.patch_size}, expected at most the image_size.")

    @property
    def tokens(self) -> Tokens:
        return replace(super().tokens, fields={_SEQ_MASK: ArraySpec((), bool)})

    @property
    def needs(self) -> Needs:
        sizes = {"image_size": self.image_size, "side": self._side, "max_crops": self.max_crops}
        return prepared(super().needs, "oneshape.encoders.families.deepseekvl2:DeepseekVL2Encoder", **sizes)

    @property
    def parts(self) -> Sequence[Part]:
        side = self._side
        mosaics = _Mosaics(
            count=self.max_tiles or max(1, self.length // side**2),
            shape=(3, self.image_size, self.image_size),
            dtype=self.pixel_dtype,
            normalization=self.normalization,
            max_images=self.max_images,
            side=side,
            global_first=self.global_view_pos == "head",
        )
        return [mosaics, _MosaicTokens(key="image_index", media=mosaics, token_id=None, length=self.length)]

    def convert(self, example: Example) -> Example:
        ids = unbatched(require(example, "input_ids"), "input_ids", 1)
        if example.get(_SEQ_MASK) is None:
            example = {**example, _SEQ_MASK: np.zeros(ids.shape, bool)}
        converted = super().convert(example)
        if "segment_ids" in converted:
            return converted
        # With no mask, a tail of unlabelled pad ids is padding. Were it text, no loss would depend on it either.
        padding = (converted["input_ids"] == self.pad_id) & (converted["labels"] == IGNORE) & ~converted[_SEQ_MASK]
        keep = ~np.logical_and.accumulate(padding[::-1])[::-1]
        return self.select(converted, keep) if keep.any() and not keep.all() else converted

    @property
    def _side(self) -> int:
        return math.ceil(self.image_size // self.patch_size / self.downsample_ratio)


def _tiles_in(crops: np.ndarray) -> np.ndarray:
    return 1 + crops.prod(axis=1)
