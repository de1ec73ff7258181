"""The models that make a fixed number of features of each image: LLaVA, InternVL, Gemma 3, SmolVLM, PaliGemma."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from oneshape.collators.inputs import IGNORE
from oneshape.core.errors import DataError
from oneshape.sharding.models.inputs import place, text_arrays, text_inputs, with_language_inputs
from oneshape.sharding.models.registry import Arguments, Inputs, register_model, replaced
from oneshape.sharding.packed.on_torch import TORCH, Tensors, attention_mask

_TILES = {"pixel_values": "tile_mask", "images": "image_mask"}
"""The slots that `image_index` may refer to, each with its mask."""


def _image_features(model: Any, tiles: torch.Tensor) -> torch.Tensor:
    """The features `[N, T, D]` of images `[N, 3, H, W]`, by the model's own method."""
    features = model.base_model.get_image_features(pixel_values=tiles, return_dict=True).pooler_output
    return features if isinstance(features, torch.Tensor) else torch.stack(list(features))


def _merge_tiles(
    model: Any, batch: Tensors, embeddings: torch.Tensor, encode: Callable[[Any, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The embeddings with the features of the batch's images, which have one size. Every slot is encoded."""
    keys = [key for key in _TILES if key in batch]
    if not keys:
        return embeddings
    if "image_sizes" in batch:
        raise DataError(
            f"the batch has image_sizes, by which {type(model).__name__} would shape its features, and that has no "
            "static form. Use the collator's to_upstream, or register_model."
        )
    if len(keys) > 1 or batch[keys[0]].ndim < 5 or not {_TILES[keys[0]], "image_index"} <= batch.keys():
        raise DataError(
            f"the batch has {' and '.join(f'{key} {list(batch[key].shape)}' for key in keys)}, but "
            f"{type(model).__name__} takes one array of slots [B, N, 3, H, W] with its mask and image_index. "
            "Use the family supervised or internvl, with only one of max_tiles and max_images."
        )
    tiles, real = batch[keys[0]], batch[_TILES[keys[0]]].flatten(0, -2)
    features = encode(model, tiles.flatten(0, -4).to(embeddings.dtype))
    features = features.reshape(len(real), -1, features.shape[-1])
    return place(model, batch, "image", embeddings, features, real.sum(-1) * (features.shape[1] // real.shape[1]))


def _with_tiles(
    model: Any, batch: Tensors, inputs: Arguments, encode: Callable[[Any, torch.Tensor], torch.Tensor] = _image_features
) -> Inputs:
    """`inputs` for a model that makes a fixed number of features of each image."""
    if not any(key in batch for key in _TILES):
        return inputs
    # A negative placeholder, such as LLaVA's -200, has no embedding.
    ids = {"input_ids": torch.where(batch["input_ids"] < 0, model.config.image_token_id, batch["input_ids"])}
    batch, inputs = {**batch, **ids}, inputs | ids
    return with_language_inputs(
        model, inputs, lambda given: {"inputs_embeds": _merge_tiles(model, batch, given["inputs_embeds"], encode)}
    )


@register_model("llava", "internvl", reads=_TILES)
def llava_inputs(model: Any, batch: Tensors) -> Inputs:
    """A causal language model, and an encoder whose own method has static shapes."""
    return _with_tiles(model, batch, text_inputs(model, batch))


def _gemma3_alone(model: Any, example: Tensors) -> Arguments:
    return {"token_type_ids": (example["input_ids"] == model.config.image_token_id).long()}


@register_model("gemma3", reads=_TILES, alone=_gemma3_alone)
def gemma3_inputs(model: Any, batch: Tensors) -> Inputs:
    """The tokens of an image see each other."""
    index = batch.get("image_index")
    mask = None if index is None else partial(TORCH.image_block_mask, batch["segment_ids"], index)
    return _with_tiles(model, batch, text_inputs(model, batch, mask))


def _smolvlm_alone(model: Any, example: Tensors) -> Arguments:
    return {"pixel_values": example["pixel_values"][None]} if "pixel_values" in example else {}


@register_model("smolvlm", "idefics3", reads=_TILES, alone=_smolvlm_alone)
def smolvlm_inputs(model: Any, batch: Tensors) -> Inputs:
    """Their own method drops the slots that are all zero, and reads masks back from the device."""
    return _with_tiles(model, batch, text_inputs(model, batch), _encode)


def _encode(model: Any, tiles: torch.Tensor) -> torch.Tensor:
    tower = model.base_model.vision_model
    with (
        replaced(tower, "forward", partial(_run_tower, tower)),
        replaced(tower.embeddings, "forward", partial(_embed, tower.embeddings)),
    ):
        return model.base_model.connector(tower(tiles))


def _run_tower(tower: Any, tiles: torch.Tensor) -> torch.Tensor:
    return tower.post_layernorm(tower.encoder(inputs_embeds=tower.embeddings(tiles)).last_hidden_state)


def _embed(layer: Any, tiles: torch.Tensor) -> torch.Tensor:
    patches, side = layer.patch_embedding(tiles), layer.num_patches_per_side
    # XLA has no bucketize, so this is done on the host. The stock layer's rounding decides some cells, and is kept.
    edges = torch.arange(1 / side, 1.0, 1 / side)
    rows, columns = (
        torch.bucketize(torch.arange(count) * (1.0 / torch.tensor(count)), edges, right=True)
        for count in patches.shape[2:]
    )
    cells = (rows[:, None] * side + columns).flatten().to(tiles.device)
    return patches.flatten(2).transpose(1, 2) + layer.position_embedding(cells)


def _paligemma_alone(model: Any, example: Tensors) -> Arguments:
    if "token_type_ids" in example:
        return {}
    return {"token_type_ids": (example["labels"] != IGNORE).cumsum(-1).clamp(max=1)}


@register_model("paligemma", reads=_TILES, alone=_paligemma_alone)
def paligemma_inputs(model: Any, batch: Tensors) -> Inputs:
    """An example's images and prompt see each other, and positions count from 1."""
    _, positions, segments = text_arrays(model, batch)
    arguments = text_inputs(model, batch, partial(TORCH.prefix_mask, segments, _prefix(batch, segments)))
    masks = arguments["attention_mask"]

    def change(given: Arguments) -> Arguments:
        embeddings = _merge_tiles(model, batch, given["inputs_embeds"], _image_features)
        return {"inputs_embeds": embeddings, "attention_mask": masks}

    # The model takes one mask only, and its language model one for each kind of layer.
    one = next(iter(masks.values())) if isinstance(masks, dict) else masks
    return with_language_inputs(model, arguments | {"position_ids": positions + 1, "attention_mask": one}, change)


def _prefix(batch: Tensors, segments: torch.Tensor) -> torch.Tensor:
    """The tokens of type 0, as the processor gives them, or else those before each example's first label."""
    if "token_type_ids" in batch:
        return batch["token_type_ids"] == 0
    predicts = TORCH.loss_targets(batch) != IGNORE
    return (attention_mask(segments)[:, 0] & predicts[:, None, :]).sum(-1) == predicts.long()
