"""The stock forward pass on one example, with no padding, mask or positions: what a packed batch is held against."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError
from oneshape.sharding.models.registry import MODELS, stock_model
from oneshape.sharding.packed.on_torch import TORCH, Tensors, normalize_pixels

# Each array of media, with those that may say which of its entries are real.
_REAL = {
    "pixel_values": ("tile_mask", "patch_segment_ids", "image_mask"),
    "image_position_ids": ("image_mask",),
    "images": ("image_mask",),
    "image_grid_thw": ("image_mask",),
    "pixel_values_videos": ("video_patch_segment_ids", "frame_mask"),
    "video_position_ids": ("frame_mask",),
    "num_frames_per_video": ("num_frames_per_video",),
    "video_grid_thw": ("video_mask",),
    "second_per_grid_ts": ("video_mask",),
}


def token_outputs(output: Any) -> Any:
    """The logits of a model's output, or its last hidden state if it has none. An array is left as it is."""
    found = (getattr(output, key, None) for key in ("logits", "last_hidden_state"))
    return next((values for values in found if values is not None), output)


def stock_outputs(model: torch.nn.Module, batch: Tensors) -> list[torch.Tensor]:
    """The output at each token of a batch that is one example: a tensor, or two where a pair has an axis of sides."""
    stock, layout = stock_model(model), layout_of(batch)
    row = {key: array[0] for key, array in normalize_pixels(batch).items()}
    if layout.segments not in row:
        ids = row["decoder_input_ids"][row[str(layout.decoder_mask)]].long()
        features = row["input_features"].to(stock.dtype)
        return [token_outputs(model(input_features=features[None], decoder_input_ids=ids[None], use_cache=False))[0]]
    if layout.encoder:
        ids, _, segments = (row[key] for key in layout.encoder)
        labels = TORCH.loss_targets(row)[row[layout.segments] > 0].long()
        # The model makes its decoder's input from the labels, with its own start token.
        inputs = {"input_ids": ids[segments > 0].long()[None], "labels": labels[None]}
        if "labels" not in inspect.signature(stock.forward).parameters:
            inputs["decoder_input_ids"] = stock._shift_right(inputs.pop("labels"))
        return [token_outputs(model(**inputs, use_cache=False))[0]]
    if layout.targets in row and not layout.masked:
        row["labels"] = functional.pad(TORCH.loss_targets(row)[..., :-1], (1, 0), value=IGNORE)
    sides = range(2) if row[layout.segments].ndim == 2 else [None]
    entry, outputs = MODELS.get(stock.config.model_type), []
    for side in sides:
        pieces = []
        for example in _sequences(row, side, stock.dtype):
            arguments = {key: value for key, value in example.items() if key != "labels"}
            if "token_type_ids" not in inspect.signature(stock.forward).parameters:
                arguments.pop("token_type_ids", None)
            arguments |= entry.alone(stock, example) if entry and entry.alone else {}
            pieces.append(token_outputs(model(**arguments, use_cache=False))[0])
        outputs.append(torch.cat(pieces))
    return outputs


def _sequences(row: Tensors, side: int | None, dtype: torch.dtype) -> Iterator[Tensors]:
    """Each segment of a row, as a processor would give it."""
    layout, media = layout_of(row), {}

    def own(key: str, mask: str) -> torch.Tensor:
        return row[key][side] if side is not None and row[mask].ndim == 2 else row[key]

    for key, masks in _REAL.items():
        mask = next((mask for mask in masks if mask in row), None)
        if key in row and mask and (real := own(mask, mask) > 0).any():
            values = own(key, mask)[real]
            values = values.to(dtype) if values.ndim > 1 and values.is_floating_point() else values
            media["pixel_values" if key == "images" else key] = values if values.is_floating_point() else values.long()
    segments = own(layout.segments, layout.segments)
    numbers = segments[segments > 0].unique()
    if media and len(numbers) > 1:
        raise ConfigError(
            "an example with media holds several documents, which cannot be run alone. Pick another step."
        )
    names = {"input_ids": layout.ids, "labels": "labels", "token_type_ids": "token_type_ids"}
    for number in numbers:
        text = {name: own(key, layout.segments)[segments == number] for name, key in names.items() if key in row}
        yield {name: values[None].long() for name, values in text.items()} | media
