"""Any causal model whose processor gives images as tiles. The processor supplies every option but the budgets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from oneshape.collators.needs import Limit, Needs, ProcessorFacts
from oneshape.collators.parts import Composite, Part, Placeholders
from oneshape.collators.parts.media import TokenTypes
from oneshape.collators.parts.pixel_format import PixelOptions
from oneshape.collators.parts.tiles import IN_EXAMPLE, Images
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Example
from oneshape.core.options import NonNegative, Positive, TokenId


@dataclass(frozen=True, kw_only=True)
class Auto(PixelOptions, Composite):
    """Text with `pixel_values [k, 3, H, W]`, and for each image its `tiles_per_image` and `tokens_per_image`.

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
