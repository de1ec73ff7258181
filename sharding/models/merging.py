"""What the vision-language models share: their encoder's features take the place of the placeholders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from oneshape.core.errors import DataError
from oneshape.sharding.models.registry import Arguments, Inputs, amended
from oneshape.sharding.packed.on_torch import Tensors, merge_media, normalize_pixels

TILES = {"pixel_values": "tile_mask", "images": "image_mask"}
"""The slots that `image_index` may refer to, each with its mask."""


@contextmanager
def with_language_inputs(
    model: Any, inputs: Arguments, change: Callable[[Arguments], Arguments]
) -> Iterator[Arguments]:
    """Gives `inputs`, while `change` amends the arguments that the model passes on to its language model."""
    with amended(model.get_decoder(), change):
        yield inputs


def place(
    model: Any, batch: Tensors, modality: str, embeddings: torch.Tensor, features: torch.Tensor, used: torch.Tensor
) -> torch.Tensor:
    """The embeddings with features `[rows, F, D]` at the placeholders. `used` counts the real features of each row.

    The stock forward pass raises unless its own placeholders are as many as the features. So does this, except on
    XLA, where nothing is read back and the row becomes NaN instead.
    """
    index, token = batch[f"{modality}_index"], getattr(model.config, f"{modality}_token_id")
    if len(features) != len(index):  # The sides of a pair share their media.
        features, used = (values[:, None].expand(-1, 2, *values.shape[1:]).flatten(0, 1) for values in (features, used))
    own = batch["input_ids"] == token
    wrong = (own != (index >= 0)).any(-1) | (own.sum(-1) != used)
    if index.device.type == "xla":
        features = features + torch.where(wrong, torch.nan, 0.0).to(features.dtype)[:, None, None]
    elif wrong.any():
        row = int(wrong.int().argmax())
        raise DataError(
            f"row {row} has {int((index[row] >= 0).sum())} {modality} placeholders, of which {int(own[row].sum())} are "
            f"the model's token {token}, but {type(model).__name__} makes {int(used[row])} features of its media. "
            f"Give the collator the model's {modality}_token_id, and its image_seq_length or spatial_merge_size."
        )
    return merge_media(embeddings, features, index.clamp(max=features.shape[1] - 1))


def token_types(model: Any, example: Tensors) -> Arguments:
    """What the stock pass of a model of images and videos needs for one example."""
    ids, config = example["input_ids"], model.config
    return {"mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id)}


def image_features(model: Any, tiles: torch.Tensor) -> torch.Tensor:
    """The features `[N, T, D]` of images `[N, 3, H, W]`, by the model's own method."""
    features = model.base_model.get_image_features(pixel_values=tiles, return_dict=True).pooler_output
    return features if isinstance(features, torch.Tensor) else torch.stack(list(features))


def merge_tiles(
    model: Any, batch: Tensors, embeddings: torch.Tensor, encode: Callable[[Any, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The embeddings with the features of the batch's images, which have one size. Every slot is encoded."""
    keys = [key for key in TILES if key in batch]
    if not keys:
        return embeddings
    if "image_sizes" in batch:
        raise DataError(
            f"the batch has image_sizes, by which {type(model).__name__} would shape its features, and that has no "
            "static form. Use the collator's to_upstream, or register_model."
        )
    if len(keys) > 1 or batch[keys[0]].ndim < 5 or not {TILES[keys[0]], "image_index"} <= batch.keys():
        raise DataError(
            f"the batch has {' and '.join(f'{key} {list(batch[key].shape)}' for key in keys)}, but "
            f"{type(model).__name__} takes one array of slots [B, N, 3, H, W] with its mask and image_index. "
            "Use the family supervised or internvl, with only one of max_tiles and max_images."
        )
    tiles, real = normalize_pixels(batch)[keys[0]], batch[TILES[keys[0]]].flatten(0, -2)
    features = encode(model, tiles.flatten(0, -4).to(embeddings.dtype))
    features = features.reshape(len(real), -1, features.shape[-1])
    return place(model, batch, "image", embeddings, features, real.sum(-1) * (features.shape[1] // real.shape[1]))


def with_tiles(
    model: Any, batch: Tensors, inputs: Arguments, encode: Callable[[Any, torch.Tensor], torch.Tensor] = image_features
) -> Inputs:
    """`inputs` for a model that makes a fixed number of features of each image."""
    if not any(key in batch for key in TILES):
        return inputs
    # A negative placeholder, such as LLaVA's -200, has no embedding.
    ids = {"input_ids": torch.where(batch["input_ids"] < 0, model.config.image_token_id, batch["input_ids"])}
    batch, inputs = {**batch, **ids}, inputs | ids
    return with_language_inputs(
        model, inputs, lambda given: {"inputs_embeds": merge_tiles(model, batch, given["inputs_embeds"], encode)}
    )
