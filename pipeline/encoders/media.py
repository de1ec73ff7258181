"""Picks the encoder that starts from media files."""

import pkgutil
from collections.abc import Sequence
from typing import Any

from oneshape.collators.base import Collator
from oneshape.collators.needs import CHATS
from oneshape.config import Config, SourceConfig
from oneshape.encoders.base import Encoder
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
    kind = pkgutil.resolve_name(needs.encoder)
    if needs.clips:
        return kind(source, tokenizers, collator, files) if tokenizers else None
    if processor is None:
        return (
            kind(source, tokenizers[0], needs, collator.name, files) if tokenizers and needs.media.preparation else None
        )
    if kind.__name__ == "SpeechEncoder":
        return kind(source, processor, files)
    kind = pkgutil.resolve_name(CHATS) if needs.media.preparation else kind
    return kind(source, processor, config.processor, needs, collator.name, files)
