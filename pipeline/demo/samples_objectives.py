"""Made-up examples for the families of encoders, and of models with an encoder and a decoder."""

from typing import Any

import numpy as np

from oneshape.demo.sample import Sample

_PAD, _START, _END, _MASK = 0, 1, 2, 3


def _sentence(rng: np.random.Generator, most: int) -> list[int]:
    return [*rng.integers(10, 100, rng.integers(2, most + 1)).tolist(), _END]


def _text(rng: np.random.Generator) -> dict[str, Any]:
    return {"input_ids": [_START, *_sentence(rng, 40)]}


def _translation(rng: np.random.Generator) -> dict[str, Any]:
    return {"input_ids": _sentence(rng, 40), "labels": _sentence(rng, 16)}


SAMPLES: dict[str, Sample] = {
    "masked_lm": Sample(
        {"length": 64, "mask_id": _MASK, "vocab_size": 100, "special_ids": [_PAD, _START, _END]}, _text
    ),
    "seq2seq": Sample({"length": 64, "target_length": 32}, _translation),
}
