"""Encoders turn records into examples."""

from typing import Any

from oneshape.collators import Collator
from oneshape.config.text import EncodeOptions
from oneshape.encoders.base import Encoder
from oneshape.encoders.text import TextEncoder


def make_encoder(options: EncodeOptions, tokenizer: Any, collator: Collator, base: str) -> Encoder:
    """The encoder of one source, whose paths are relative to `base`."""
    return TextEncoder(options, tokenizer, collator)
