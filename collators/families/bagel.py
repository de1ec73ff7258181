"""BAGEL: text, images to understand and images to generate, packed from each sample's sequence plan."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oneshape.collators.families import bagel_plan
from oneshape.collators.families.bagel_plan import KINDS, Item, as_one_sequence
from oneshape.collators.inputs import IGNORE, as_array, require, token_ids
from oneshape.collators.needs import Limit, LimitOrZero, Needs, prepared
from oneshape.collators.parts.composite import host_arrays, like, side_data
from oneshape.collators.parts.fields import Packed
from oneshape.collators.parts.pixel_format import Bytes, PixelOptions, as_bytes, channels_at, float_dtype
from oneshape.collators.pixels import Normalization
from oneshape.collators.signals import finite_floats
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example
from oneshape.core.options import Positive, Probability, TokenId
from oneshape.core.spec import ArraySpec, Batch

_TEXTS, _IMAGES, _PLAN = "text_ids_list", "image_tensor_list", "sequence_plan"


@dataclass(frozen=True)
class ImageGrid:
    """Divides an image into square cells of `cell` pixels, one a token, with position ids from a table `side` wide."""

    family: "Bagel"
    cell: int
    side: int

    def shape(self, image: np.ndarray) -> tuple[int, int]:
        """The image's rows and columns of cells."""
        return image.shape[1] // self.cell, image.shape[2] // self.cell

    def count(self, image: np.ndarray) -> int:
        """The image's tokens."""
        rows, columns = self.shape(image)
        return rows * columns

    def position_ids(self, image: np.ndarray) -> np.ndarray:
        """Row * side + column for each cell. With `interpolate_pos`, the image is stretched over the whole table."""
        stretched = self.family.interpolate_pos
        rows, columns = (np.arange(n) * self.side // n if stretched else np.arange(n) for n in self.shape(image))
        return (rows[:, None] * self.side + columns).ravel()


class VitImages(ImageGrid):
    """The patches of a row's images, end to end in `max_patches` places."""

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        count, dtype = self.family.max_patches, self.family.pixel_dtype
        return {
            "vit_patches": ArraySpec((count, self.cell**2 * 3), float_dtype(dtype)),
            "vit_position_ids": ArraySpec((count,), np.int32),
            "vit_segment_ids": ArraySpec((count,), np.int32),
        } | (self._bytes.row_spec if dtype == "uint8" else {})

    def append(self, row: Batch, image: np.ndarray) -> np.ndarray:
        """Puts the image after those in the row, and gives the places of its patches."""
        start = np.count_nonzero(row["vit_segment_ids"])
        span = slice(start, start + self.count(image))
        rows, columns = self.shape(image)
        patches = image.reshape(3, rows, self.cell, columns, self.cell).transpose(1, 3, 2, 4, 0)
        row["vit_patches"][span] = patches.reshape(rows * columns, -1)
        row["vit_position_ids"][span] = self.position_ids(image)
        row["vit_segment_ids"][span] = row["vit_segment_ids"].max() + 1
        if self.family.pixel_dtype == "uint8":
            self._bytes.write(row)[0] = span.stop
        return np.arange(span.start, span.stop)

    @property
    def _bytes(self) -> Bytes:
        return Bytes("vit_patches", self.family.normalization, np.arange(self.cell**2 * 3)[None] % 3)


class VaeImages(ImageGrid):
    """A row's images in `max_images` slots of one size."""

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        count, dtype = self.family.max_images, self.family.pixel_dtype
        return {
            "vae_images": ArraySpec((count, 3, self.family.max_height, self.family.max_width), float_dtype(dtype)),
            "vae_latent_shapes": ArraySpec((count, 2), np.int32),
            "vae_image_mask": ArraySpec((count,), bool),
        } | (self._bytes.row_spec if dtype == "uint8" else {})

    def append(self, row: Batch, image: np.ndarray) -> np.ndarray:
        """Puts the image in the next slot, and gives the places of its latents among those of all the padded slots."""
        slot = np.count_nonzero(row["vae_image_mask"])
        rows, columns = self.shape(image)
        row["vae_images"][slot, :, : image.shape[1], : image.shape[2]] = image
        row["vae_latent_shapes"][slot] = rows, columns
        row["vae_image_mask"][slot] = True
        if self.family.pixel_dtype == "uint8":
            self._bytes.write(row)[slot] = image.shape
        slot_rows, slot_columns = self.shape(row["vae_images"][slot])
        return ((slot * slot_rows + np.arange(rows))[:, None] * slot_columns + np.arange(columns)).ravel()

    @property
    def _bytes(self) -> Bytes:
        return Bytes("vae_images", self.family.normalization, channels_at(1, 4), (self.family.max_images, 3))


@dataclass(frozen=True, kw_only=True)
class Bagel(PixelOptions, Packed):
    """Packs samples of `text_ids_list`, `image_tensor_list` and `sequence_plan`. For a caption and its image:

        input_ids         BOS    a  EOS  <s>  pad  pad  </s>
        token_kinds         1    1    1    1    3    3    1
        position_ids        0    1    2    3    3    3    3
        split_ids           1    1    1    2    2    2    2
        attention_modes     0    0    0    2    2    2    2      causal, then noise
        timesteps        -inf -inf -inf -inf    t    t -inf

    Dropout and timesteps are drawn from the example's integer `seed`. A pipeline gives it one for each epoch;
    without a pipeline, each example must bring its own.

    An item of the plan has a `type` (`text`, `vit_image` or `vae_image`), and optionally `loss`, `enable_cfg`,
    `special_token_loss`, `special_token_label`, `frame_delta`, `split_start` and `split_end`. A split is a run of
    tokens with one attention mode: one item, unless the last two keys join a video's frames. `bagel_attention_mask`
    builds the mask, which takes `L * L` bytes a row, so for long rows give `segment_ids`, `split_ids` and
    `attention_modes` to a kernel. `to_upstream` joins all rows into the one unpadded sequence that BAGEL's own model
    takes.

    From files, a captioned image becomes a text that dropout may remove, and a VAE image with a loss. A chat becomes
    ViT images and texts, with a loss on the answers. A chat with an image in an answer is an edit, in which each input
    image becomes a clean VAE image and a ViT image.

    Rows are planned before dropout, so dropped items leave padding. An image that is too large for its slot or its
    table of positions exceeds the budget `height`, `width` or `patches_a_side`. `overflow: truncate` keeps whole items,
    and ends with one that has a loss.

    Args:
        max_patches: The ViT patches in a row, `P`; 0 leaves them out.
        max_images: The VAE images in a row, `N`; likewise.
        bos_id: Opens a text. The published model uses `<|im_start|>`.
        eos_id: Closes it: `<|im_end|>`.
        vision_start_token_id: Opens an image.
        vision_end_token_id: Closes it.
        max_height: That of a VAE slot, in pixels.
        max_width: Likewise.
        vit_patch_size: The side of a ViT token in pixels. An image's sides must be multiples of it.
        vae_image_downsample: Likewise for a VAE token.
        max_num_patch_per_side: The side of the table of positions for patches.
        max_latent_size: Likewise for latents.
        min_vit_size: The shorter side to which an image file is enlarged for the ViT.
        min_vae_size: Likewise for the VAE. By default it is half a slot.
        interpolate_pos: Whether to stretch each image's positions over the whole table.
        text_cond_dropout_prob: The chance that a text with `enable_cfg` is dropped, for classifier-free guidance.
        vit_cond_dropout_prob: Likewise for a ViT image.
        vae_cond_dropout_prob: Likewise for a VAE image.

    Arrays:
        input_ids: Text and markers, with `pad_id` in place of patches and latents.
        token_kinds: 0 for padding, 1 for text or a marker, 2 for ViT and 3 for VAE.
        position_ids, segment_ids, split_ids: Positions, and the numbers of samples and splits from 1.
        attention_modes: 0 for causal, 1 for full and 2 for noise. A token sees the earlier tokens of its sample, and
            all of its split if that is full or noise. No other token sees a noise split.
        labels, ce_weights: Shifted labels and their weights, with -100 and 0 for no loss.
        mse_mask, timesteps: Which latents are noised, and the logits of their timesteps. Other tokens have minus
            infinity, so select with `where`: its product with 0 is NaN.
        vit_index, vae_index: Each token's index in the row's flattened and padded encoder output, or -1.
        latent_position_ids: The latent's row times `max_latent_size`, plus its column.
        vit_patches [B, P, 588]: Pixels by y, x and channel, with `vit_position_ids` and `vit_segment_ids`.
        vae_images [B, N, 3, H, W]: Pixels, with `vae_latent_shapes [B, N, 2]` and `vae_image_mask`.
    """

    name = "bagel"
    _usual_normalization = Normalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
    _examples_only = True
    random = True
    exact_needs = True

    max_patches: LimitOrZero
    max_images: LimitOrZero
    bos_id: TokenId
    eos_id: TokenId
    vision_start_token_id: TokenId
    vision_end_token_id: TokenId
    max_height: Limit = 512
    max_width: Limit = 512
    vit_patch_size: Positive = 14
    vae_image_downsample: Positive = 16
    max_num_patch_per_side: Limit = 70
    max_latent_size: Limit = 32
    min_vit_size: Positive = 378
    min_vae_size: Positive | None = None
    interpolate_pos: bool = False
    text_cond_dropout_prob: Probability = 0.1
    vit_cond_dropout_prob: Probability = 0.4
    vae_cond_dropout_prob: Probability = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("max_height", "max_width") if self.max_images else ():
            pixels = getattr(self, option)
            latents, rest = divmod(pixels, self.vae_image_downsample)
            if rest:
                raise ConfigError(
                    f"bagel.{option}: found {pixels}, expected a multiple of {self.vae_image_downsample}."
                )
            if latents > self.max_latent_size and not self.interpolate_pos:
                raise ConfigError(
                    f"bagel.{option}: found {pixels}, which is {latents} latents, but max_latent_size is "
                    f"{self.max_latent_size}. Set that to your model's, or set interpolate_pos."
                )

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        tokens: dict[str, tuple[type, float]] = {"input_ids": (np.int32, self.pad_id), "labels": (np.int32, IGNORE)}
        for key in ("token_kinds", "position_ids", "segment_ids", "split_ids", "attention_modes"):
            tokens[key] = (np.int32, 0)
        tokens["ce_weights"] = (np.float32, 0)
        images: dict[str, ArraySpec] = {}
        if self.max_patches:
            tokens["vit_index"] = (np.int32, -1)
            images |= self._vit.row_spec
        if self.max_images:
            tokens |= {"vae_index": (np.int32, -1), "latent_position_ids": (np.int32, 0)}
            tokens |= {"mse_mask": (bool, False), "timesteps": (np.float32, -math.inf)}
            images |= self._vae.row_spec
        shape, images = (self.length,), images | self._carried.row_spec
        return {key: ArraySpec(shape, dtype, pad=pad, sequence_axis=0) for key, (dtype, pad) in tokens.items()} | images

    @property
    def budget(self) -> dict[str, int]:
        sums = {"patches": self.max_patches, "images": self.max_images}
        return super().budget | {name: limit for name, limit in sums.items() if limit} | self._largest_sides

    @property
    def needs(self) -> Needs:
        slot, patch = min(self.max_height, self.max_width), self.vit_patch_size
        vit = self.min_vit_size, self.max_num_patch_per_side * patch, patch
        vae = self.min_vae_size or slot // 2, slot, self.vae_image_downsample
        return prepared(super().needs, "oneshape.encoders.families.bagel:BagelEncoder", vit_image=vit, vae_image=vae)

    def convert(self, example: Example) -> Example:
        plan = bagel_plan.read_plan(require(example, _PLAN))
        image_kinds = [item["type"] for item in plan if item["type"] != "text"]
        texts = _entries(example, _TEXTS, len(plan) - len(image_kinds))
        images = _entries(example, _IMAGES, len(image_kinds))
        fields: dict[str, Any] = {_PLAN: plan, _IMAGES: []}
        fields[_TEXTS] = [token_ids(ids, f"{_TEXTS}[{index}]") for index, ids in enumerate(texts)]
        for index, (kind, image) in enumerate(zip(image_kinds, images, strict=True)):
            with located(f"{_IMAGES}[{index}]"):
                fields[_IMAGES].append(self._image(kind, image))
        if example.get("seed") is not None:
            fields["seed"] = bagel_plan.whole_number(example["seed"], "seed", largest=2**64 - 1)
        if "data_indexes" in example:
            fields["data_indexes"] = example["data_indexes"]
        return side_data(example) | fields | self._carried.read(example)

    def size(self, example: Example) -> dict[str, int]:
        """The size with nothing dropped, so that a row fits in every epoch."""
        size = {"tokens": 0, "segments": 1, "patches": 0, "images": 0}
        for item, content in _contents(example):
            size["tokens"] += self._length(item, content)
            sides = {}
            if item["type"] == "vit_image":
                size["patches"] += self._vit.count(content)
                sides = {"patches_a_side": max(self._vit.shape(content))}
            elif item["type"] == "vae_image":
                size["images"] += 1
                sides = {"height": content.shape[1], "width": content.shape[2]}
            # Sides do not add up along a row, so only one that is too long counts against its budget.
            for name, side in sides.items():
                if side > self._largest_sides.get(name, side):
                    size[name] = max(side, size.get(name, 0))
        return size

    def loss_tokens(self, example: Example) -> int:
        """The tokens with a cross-entropy loss. Until the example has a `seed`, nothing counts as dropped."""
        return sum(
            item["special_token_loss"] + (len(content) + 1 if item["type"] == "text" and item["loss"] else 0)
            for index, (item, content) in enumerate(_contents(example))
            if "seed" not in example or not self._is_dropped(example["seed"], index, item)
        )

    def truncate(self, example: Example) -> Example | None:
        """Keeps the longest run of whole items that fits and ends in one with a loss."""
        plan = example[_PLAN]
        for stop in range(len(plan), 0, -1):
            texts = sum(item["type"] == "text" for item in plan[:stop])
            head = {
                **example,
                _PLAN: [*plan[: stop - 1], plan[stop - 1] | {"split_end": True}],
                _TEXTS: example[_TEXTS][:texts],
                _IMAGES: example[_IMAGES][: stop - texts],
            }
            size = self.size(head)
            if bagel_plan.has_loss(plan[stop - 1]) and all(size.get(k, 0) <= n for k, n in self.budget.items()):
                return head
        return None

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        per_token = [key for key, spec in self.row_spec.items() if spec.sequence_axis is not None]
        start = splits = 0
        self._carried.write(row, examples)
        for segment, example in enumerate(examples, 1):
            if "seed" not in example:
                raise DataError(
                    "the example has no 'seed', from which bagel draws dropout and timesteps. A Pipeline supplies it; "
                    "without one, give each example an integer 'seed' that differs from epoch to epoch."
                )
            seed, cursor, numbered = example["seed"], 0, None
            for index, (item, content) in enumerate(_contents(example)):
                if item["split_start"]:
                    opening, mode = index, bagel_plan.attention_mode(item)
                if self._is_dropped(seed, index, item):
                    cursor += item["type"] != "text"
                    continue
                if numbered != opening:
                    numbered, splits = opening, splits + 1
                stop = start + self._length(item, content)
                tokens = {key: row[key][start:stop] for key in per_token}
                tokens["segment_ids"][:], tokens["split_ids"][:], tokens["attention_modes"][:] = segment, splits, mode
                tokens["position_ids"][:] = cursor
                tokens["token_kinds"][:] = KINDS["text"]
                if item["type"] == "text":
                    cursor += self._write_text(tokens, item, content)
                else:
                    cursor += self._write_image(tokens, row, item, content, bagel_plan.timestep(seed, opening))
                if item["special_token_loss"]:
                    tokens["labels"][-1], tokens["ce_weights"][-1] = item["special_token_label"], 1
                start = stop

    def to_upstream(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch as BAGEL's model takes it: all real tokens as one packed sequence, with indexes into that."""
        return like(batch, as_one_sequence(host_arrays(batch), self.vae_image_downsample))

    def _write_text(self, tokens: Batch, item: Item, ids: np.ndarray) -> int:
        """Writes a text to its part of the row, and gives how far the position moves on."""
        tokens["input_ids"][:] = np.concatenate([[self.bos_id], ids, [self.eos_id]])
        tokens["position_ids"] += np.arange(len(ids) + 2)
        if item["loss"]:
            tokens["labels"][:-1] = tokens["input_ids"][1:]
            tokens["ce_weights"][:-1] = 1 / math.sqrt(len(ids) + 1)
        return len(ids) + 2

    def _write_image(self, tokens: Batch, row: Batch, item: Item, image: np.ndarray, timestep: float) -> int:
        """Likewise for an image, whose pixels go to the row's next free places."""
        tokens["input_ids"][[0, -1]] = self.vision_start_token_id, self.vision_end_token_id
        tokens["token_kinds"][1:-1] = KINDS[item["type"]]
        if item["type"] == "vit_image":
            tokens["vit_index"][1:-1] = self._vit.append(row, image)
            return 1
        tokens["vae_index"][1:-1] = self._vae.append(row, image)
        tokens["latent_position_ids"][1:-1] = self._vae.position_ids(image)
        if item["loss"]:
            tokens["mse_mask"][1:-1], tokens["timesteps"][1:-1] = True, timestep
        return int(not item["loss"]) if item["frame_delta"] is None else item["frame_delta"]

    @property
    def _vit(self) -> VitImages:
        return VitImages(self, self.vit_patch_size, self.max_num_patch_per_side)

    @property
    def _vae(self) -> VaeImages:
        return VaeImages(self, self.vae_image_downsample, self.max_latent_size)

    @property
    def _largest_sides(self) -> dict[str, int]:
        vit = {"patches_a_side": self.max_num_patch_per_side} if self.max_patches and not self.interpolate_pos else {}
        return vit | ({"height": self.max_height, "width": self.max_width} if self.max_images else {})

    def _length(self, item: Item, content: np.ndarray) -> int:
        if item["type"] == "text":
            return len(content) + 2
        return (self._vit if item["type"] == "vit_image" else self._vae).count(content) + 2

    def _is_dropped(self, seed: int, index: int, item: Item) -> bool:
        probability = getattr(self, f"{item['type'].removesuffix('_image')}_cond_dropout_prob")
        return item["enable_cfg"] and bagel_plan.is_dropped(seed, index, probability)

    def _image(self, kind: str, value: Any) -> np.ndarray:
        option, grid = ("max_patches", self._vit) if kind == "vit_image" else ("max_images", self._vae)
        if not getattr(self, option):
            raise DataError(f"found a {kind}, but {option} is 0. Raise it, or leave such samples out.")
        in_bytes = self.pixel_dtype == "uint8"
        image = as_bytes(as_array(value, "pixels"), "pixels") if in_bytes else finite_floats(value, "pixels")
        if image.ndim != 3 or len(image) != 3 or not image.size or any(side % grid.cell for side in image.shape[1:]):
            raise DataError(
                f"found a {kind} of shape {list(image.shape)}, expected [3, height, width] with sides that are "
                f"multiples of {grid.cell}. Resize it."
            )
        return image


def _entries(example: Example, key: str, count: int) -> list[Any]:
    value = () if example.get(key) is None else example[key]
    entries = list(value) if np.iterable(value) else [value]
    if len(entries) != count:
        raise DataError(f"{key!r} has {len(entries)} entries, expected {count}: one for each such item of the plan.")
    return entries


def _contents(example: Example) -> Iterator[tuple[Item, np.ndarray]]:
    """Each item of the plan, with its token ids or its pixels."""
    texts, images = iter(example[_TEXTS]), iter(example[_IMAGES])
    return ((item, next(texts if item["type"] == "text" else images)) for item in example[_PLAN])
