"""Picks the encoder that starts from media files."""

from collections.abc import Callable, Sequence
from typing import Any

from oneshape.collators.base import Collator
from oneshape.config import Config, SourceConfig
from oneshape.encoders.base import Encoder
from oneshape.encoders.chats import ChatEncoder
from oneshape.encoders.clips import ClipEncoder
from oneshape.encoders.codes import CodeEncoder
from oneshape.encoders.mosaics import MosaicEncoder
from oneshape.encoders.plans import PlanEncoder
from oneshape.encoders.prefixes import PrefixEncoder
from oneshape.encoders.speech import SpeechEncoder
from oneshape.encoders.tile_grids import TileGridEncoder
from oneshape.media.files import MediaFiles

_UNPROCESSED: dict[str, Callable[..., Encoder]] = {
    "tile_grids": TileGridEncoder,
    "mosaics": MosaicEncoder,
    "plans": PlanEncoder,
    "codes": CodeEncoder,
}
"""The tasks that start from a tokenizer, because transformers has no processor for their models."""


def media_encoder(
    source: SourceConfig,
    config: Config,
    collator: Collator,
    tokenizers: Sequence[Any],
    processor: Any,
    files: MediaFiles,
) -> Encoder | None:
    """The encoder of the family's task, or None if the configuration lacks what that needs."""
    needs = collator.needs
    if needs.task == "clips":
        return ClipEncoder(source, tokenizers, collator, files) if tokenizers else None
    if processor is None:
        unprocessed = _UNPROCESSED.get(needs.task) if tokenizers else None
        return unprocessed(source, tokenizers[0], needs, collator.name, files) if unprocessed else None
    if needs.task == "speech":
        return SpeechEncoder(source, processor, files)
    kind = PrefixEncoder if needs.task == "prefixes" else ChatEncoder
    return kind(source, processor, config.processor, needs, collator.name, files)  # type: ignore[arg-type]
