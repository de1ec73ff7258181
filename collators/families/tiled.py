"""The families whose images and frames are tiles: Gemma 3, PaliGemma, InternVL, and `auto` for any other model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from oneshape.collators.inputs import IGNORE, cell_array, require, unbatched
from oneshape.collators.needs import Limit, Needs, ProcessorFacts
from oneshape.collators.parts import Composite, Part, Placeholders, Tiles, Tokens
from oneshape.collators.parts.fields import Carried
from oneshape.collators.parts.media import TokenTypes
from oneshape.collators.parts.pixel_format import PixelOptions
from oneshape.collators.parts.tiles import IN_EXAMPLE, Images
from oneshape.collators.parts.tokens import documents
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example
from oneshape.core.options import NonNegative, Positive, TokenId
from oneshape.core.spec import ArraySpec

_TYPES = "token_type_ids"


@dataclass(frozen=True, kw_only=True)
class TileFamily(PixelOptions, Composite):
    """Text with `pixel_values [k, 3, S, S]`, and a fixed number of tokens for each tile.

    Args:
        max_tiles: The tiles in a row, `N`. By default it is as many as the tokens can stand for.
        image_size: The side of a tile, `S`.
        image_seq_length: Placeholders for each.
        image_token_id: The placeholder.
    """

    _flags: ClassVar[bool] = False

    max_tiles: Limit | None = None
    image_size: Positive
    image_seq_length: Positive = 256
    image_token_id: TokenId

    @property
    def parts(self) -> Sequence[Part]:
        tiles = Tiles(
            count=self.max_tiles or max(1, self.length // self.image_seq_length),
            shape=(3, self.image_size, self.image_size),
            dtype=self.pixel_dtype,
            normalization=self.normalization,
            features_per_item=self.image_seq_length,
            flags=self._flags,
        )
        return [tiles, Placeholders(key="image_index", media=tiles, token_id=self.image_token_id, length=self.length)]


@dataclass(frozen=True, kw_only=True)
class Gemma3(TileFamily):
    """What `Gemma3Processor` gives, with `labels`. Each image or crop is one tile, whose tokens see each other.

    So use `image_block_mask`, and not `attention_mask`. An example has `pixel_values [k, 3, S, S]`. The batch has
    `pixel_values [B, N, 3, S, S]`, `tile_mask`, `image_index`, and `token_type_ids`, which is 1 at the placeholders.

    Args:
        image_token_id: `<image_soft_token>`.
        image_start_token_id: `<start_of_image>`, which `truncate` removes with its image.
        image_end_token_id: `<end_of_image>`, likewise.
    """

    name = "gemma3"

    image_size: Positive = 896
    image_token_id: TokenId = 262144
    image_start_token_id: TokenId = 255999
    image_end_token_id: TokenId = 256000

    @property
    def parts(self) -> Sequence[Part]:
        return [*super().parts, TokenTypes(key=_TYPES, length=self.length, types={self.image_token_id: 1})]

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.image_start_token_id, self.image_end_token_id)]


@dataclass(frozen=True, kw_only=True)
class PaliGemma(TileFamily):
    r"""What `PaliGemmaProcessor` gives with a `suffix`. The prefix of images and prompt sees all of itself.

    Either of `labels` and `token_type_ids` tells the other:

    input_ids         <i>  <i>  BOS    a   \n    b  EOS
    labels           -100 -100 -100 -100 -100    b  EOS
    token_type_ids      0    0    0    0    0    1    1

    So use `prefix_mask`, and not `attention_mask`. A label inside the prefix is an error. The arrays are those of
    `gemma3`.
    """

    name = "paligemma"
    exact_needs = True

    image_size: Positive = 224
    image_token_id: TokenId = 257152

    @property
    def tokens(self) -> Tokens:
        return replace(super().tokens, fields={_TYPES: ArraySpec((), np.int32)})

    @property
    def needs(self) -> Needs:
        usual = super().needs
        fields = {key: field for key, field in usual.fields.items() if key != _TYPES}
        return replace(
            usual, encoder="oneshape.encoders.families.paligemma:PaliGemmaEncoder", text_alone=False, fields=fields
        )

    def convert(self, example: Example) -> Example:
        ids = unbatched(require(example, "input_ids"), "input_ids", 1)
        given = example.get(_TYPES) is not None
        if example.get("labels") is None:
            if not given:
                raise DataError(f"found no 'labels' and no {_TYPES!r}, so nothing says where the prefix ends. Add one.")
            example = {**example, "labels": np.where(cell_array(example[_TYPES], _TYPES, ids.shape), ids, IGNORE)}
        converted = dict(super().convert(example if given else {**example, _TYPES: np.zeros(ids.shape, np.int32)}))
        types, trained = converted[_TYPES], converted["labels"] != IGNORE
        for part in documents(converted):
            if not given:
                types[part] = np.maximum.accumulate(trained[part])
            if (np.diff(types[part]) < 0).any() or (trained[part] & (types[part] == 0)).any():
                raise DataError(
                    f"found a label in the prefix, or a prefix after the answer, expected {_TYPES!r} of 0 and then 1, "
                    "and labels only under the 1s. The prefix sees all of itself, so nothing in it can be predicted."
                )
        return converted


@dataclass(frozen=True, kw_only=True)
class InternVL(TileFamily):
    """Text with `pixel_values [k, 3, S, S]`, and optionally `image_flags [k]`.

    A tile whose flag is 0 is a dummy, and is removed. The batch has `pixel_values [B, N, 3, S, S]`, `tile_mask`,
    `image_flags` and `image_index`.

    Args:
        image_start_token_id: Opens an image.
        image_end_token_id: Closes it.
        label_dtype: With one, each example's `label` becomes `class_labels [B, max_segments]`, with `example_mask`.
        num_labels: With this too, its `label_ids` are used, on a further axis.
    """

    name = "internvl"
    _flags = True
    exact_needs = True

    image_size: Positive = 448
    image_token_id: TokenId = 151667
    image_start_token_id: TokenId = 151665
    image_end_token_id: TokenId = 151666
    label_dtype: Literal["int32", "float32"] | None = None
    num_labels: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_dtype and not self.max_segments:
            raise ConfigError("internvl: a value for each example needs a fixed number of slots. Set max_segments.")
        if self.num_labels and not self.label_dtype:
            raise ConfigError("internvl: found num_labels but no label_dtype. Set it to int32 or float32.")

    @property
    def needs(self) -> Needs:
        return replace(super().needs, columns=("label", "label_ids")) if self.label_dtype else super().needs

    @property
    def markers(self) -> list[tuple[int, int]]:
        return [(self.image_start_token_id, self.image_end_token_id)]

    def convert(self, example: Example) -> Example:
        if self.label_dtype and isinstance(example, Mapping) and "class_labels" not in example:
            example = {**example, "class_labels": require(example, "label_ids" if self.num_labels else "label")}
        return super().convert(example)

    @cached_property
    def _carried(self) -> Carried:
        carried = super()._carried
        if not self.label_dtype:
            return carried
        shape = (self.num_labels,) if self.num_labels else ()
        label = ArraySpec(shape, self.label_dtype, pad=IGNORE if self.label_dtype == "int32" else 0)
        return replace(carried, per_example={**carried.per_example, "class_labels": label}, mask="example_mask")


@dataclass(frozen=True, kw_only=True)
class Auto(PixelOptions, Composite):
    """Any causal model whose processor gives tiles. The processor supplies every option but the budgets.

    An example has `pixel_values [k, 3, H, W]`, and for each image its `tiles_per_image` and `tokens_per_image`.

    It serves LLaVA, LLaVA-NeXT, LLaVA-OneVision, SmolVLM, Pixtral and Llama 4, and runs the processor on trial images
    to find its options. Set `length`, and `max_tiles` if the tokens of a tile vary.

    It refuses videos, audio, and a processor that needs another collator, has an unknown output, or expands two images
    in a chat otherwise than each alone. It does not choose the attention mask, so Gemma 3 still needs
    `image_block_mask`.

    Args:
        max_tiles: Slots in a row. None is as many as its tokens can stand for, where `image_seq_length` tells that.
        max_images: Images in a row. None is one for each slot.
        image_size: The side of a slot, or its height and width.
        ragged: Whether an image may be smaller than its slot, as Pixtral's are.
        image_token_id: The placeholder that a feature replaces.
        image_seq_length: Placeholders for each tile, if all tiles have the same number.
        image_start_token_id: Opens an image, and is removed with it by `truncate`.
        image_end_token_id: Closes it, likewise.
        image_fields: The processor's other outputs for each image, and the shape of one value.
        token_types: Its outputs for each token, and for each the ids that are not of type 0.
        nested: For `to_upstream`: whether the model takes tiles by `image`, by `example`, or end to end.

    Arrays:
        pixel_values [B, N, 3, H, W], tile_mask: The tiles. A smaller one is at the top left of its slot.
        tiles_per_image, tokens_per_image, image_mask [B, I]: Each image's counts, and the entries in use.
        image_index [B, L]: Indices into the row's features, end to end, as `get_image_features` returns them.
        image_sizes, token_type_ids, mm_token_type_ids: If the processor gives them.
        batch_num_images [B, I]: Likewise: the images in each image's chat.
    """

    name = "auto"

    max_tiles: Limit | None = None
    max_images: Limit | None = None
    image_size: Positive | tuple[Positive, Positive]
    ragged: bool = False
    image_token_id: TokenId
    image_seq_length: Positive | None = None
    image_start_token_id: TokenId | None = None
    image_end_token_id: TokenId | None = None
    image_fields: dict[str, tuple[Positive, ...]] = field(default_factory=dict)
    token_types: dict[str, dict[TokenId, NonNegative]] = field(default_factory=dict)
    nested: Literal["image", "example"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.max_tiles or self.image_seq_length):
            raise ConfigError(
                "auto: this model's tiles take differing numbers of tokens, so length does not say how many a row "
                "needs. Set max_tiles."
            )

    @classmethod
    def from_processor(cls, given: Mapping[str, Any], processor: ProcessorFacts | None) -> dict[str, Any]:
        if processor:
            found = super().from_processor(given, processor._replace(layout=None))
            return found | {"image_start_token_id": None, "image_end_token_id": None, **processor.tiling()}
        if not {"image_size", "image_token_id"} <= given.keys():
            raise ConfigError(f"{cls.name} takes its shape from a processor. Set the configuration's `processor`.")
        return {}

    @property
    def needs(self) -> Needs:
        return super().needs.with_media(placeholder=self.image_token_id)

    @property
    def parts(self) -> Sequence[Part]:
        count = self.max_tiles or max(1, self.length // (self.image_seq_length or 1))
        images = Images(
            count=count,
            max_images=self.max_images or count,
            shape=(3, *self.image_size) if isinstance(self.image_size, tuple) else (3, *[self.image_size] * 2),
            ragged=self.ragged,
            dtype=self.pixel_dtype,
            normalization=self.normalization,
            features_per_item=self.image_seq_length or 0,
            fields=self.image_fields,
            nested=self.nested,
        )
        index = Placeholders(key="image_index", media=images, token_id=self.image_token_id, length=self.length)
        types = [TokenTypes(key=key, length=self.length, types=ids) for key, ids in self.token_types.items()]
        return [images, index, *types]

    @property
    def markers(self) -> list[tuple[int | None, int | None]]:
        return [(self.image_start_token_id, self.image_end_token_id)]

    def truncate(self, example: Example) -> Example | None:
        shorter = super().truncate(example)
        # OneVision tiles an image that is alone in another way, so one that was made among others cannot be left so.
        if shorter and IN_EXAMPLE in self.image_fields and len(shorter[IN_EXAMPLE]) == 1 < len(example[IN_EXAMPLE]):
            return None
        return shorter
