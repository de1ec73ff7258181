"""Whisper, with SpecAugment in static shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from oneshape.sharding.xla.hooks import Arguments, replaced
from oneshape.sharding.xla.model import Tensors
from oneshape.sharding.xla.registry import Inputs, register_model
from oneshape.sharding.xla.whisper import whisper_inputs


@register_model("whisper", reads=["input_features"])
def inputs(model: Any, batch: Tensors) -> Inputs:
    arguments = whisper_inputs(batch, model)
    return _augmented(model, arguments) if model.training and model.config.apply_spec_augment else arguments


@contextmanager
def _augmented(model: Any, arguments: Arguments) -> Iterator[Arguments]:
    """The stock method indexes by a random mask, whose count is a shape. So it is run on the host, on ones."""
    features = arguments["input_features"]
    kept = model.base_model._mask_input_features(torch.ones(features.shape, dtype=torch.bool)).to(features.device)
    with replaced(model.base_model, "_mask_input_features", lambda features, **_: features * kept):
        yield arguments
