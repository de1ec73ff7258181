"""Picks the encoder that starts from media files."""

from collections.abc import Sequence
from typing import Any

from oneshape.collators.base import Collator
from oneshape.config import Config, SourceConfig
from oneshape.encoders.base import Encoder
from oneshape.encoders.chats import ChatEncoder
from oneshape.encoders.clips import ClipEncoder
from oneshape.encoders.speech import SpeechEncoder
from oneshape.media.files import MediaFiles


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
        return None
    if needs.task == "speech":
        return SpeechEncoder(source, processor, files)
    return ChatEncoder(source, processor, config.processor, needs, collator.name, files)  # type: ignore[arg-type]
