"""The encoder of every family that takes more than text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape import encoders
from oneshape.collators.base import Collator, Example
from oneshape.collators.errors import DataError
from oneshape.collators.families.open_sora_plan import OpenSoraPlan
from oneshape.collators.families.whisper import Whisper
from oneshape.config import Config, SourceConfig
from oneshape.encoders.base import Encoded, Encoder
from oneshape.encoders.chats import Chats
from oneshape.encoders.clips import Clips
from oneshape.encoders.form import Form
from oneshape.encoders.processed import Processed
from oneshape.encoders.speech import Speech
from oneshape.media.files import MediaFiles
from oneshape.media.payload import pack, unpack

_VERSION = 1
"""Raised whenever the same records and options come to be stored in another way."""


class MediaEncoder:
    """Takes processed examples; and files with text, if the configuration has what processes them."""

    records_at_once = 8
    """How many records `encode` should get in one call. A short record can bring a large file into memory."""

    def __init__(
        self, source: SourceConfig, config: Config, collator: Collator, tokenizers: Sequence[Any], processor: Any
    ) -> None:
        self._collator, self._files = collator, MediaFiles(source, config.base)
        self._processed = Processed(source, collator, self._files)
        self._raw: Form | None = None
        self._text: Encoder | None = None
        if isinstance(collator, OpenSoraPlan):
            self._raw = Clips(source, tokenizers, collator, self._files) if tokenizers else None
        elif isinstance(collator, Whisper):
            self._raw = Speech(source, processor, collator, self._files) if processor else None
        elif processor is not None:
            self._raw = Chats(source, processor, config.processor, collator, self._files)  # type: ignore[arg-type]
        elif tokenizers and "modality" not in collator.row_spec and not collator.random:
            self._text = encoders.make_encoder(source, tokenizers[0], collator, config.base)

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides its output besides the records, the collator and the source's keys."""
        reader = self._raw or self._text
        return {"media_version": _VERSION, **(reader.identity if reader else {})}

    def referenced_files(self, record: dict[str, Any], path: str) -> list[str]:
        """The local files that `encode` would read, or look for."""
        try:
            form = self._form(record)
            references = form.references(record) if form else []
        except (DataError, RecursionError):
            return []
        return [found for each in references if (found := self._files.local_path(each, record, path))]

    def encode(self, records: Sequence[dict[str, Any]], path: str) -> list[Encoded | DataError]:
        """One result for each record."""
        forms = [self._form(record) for record in records]
        texts = [record for record, form in zip(records, forms, strict=True) if form is None]
        of_texts = iter(self._text.encode(texts, path) if self._text else ())
        return [
            self._encode(form, record, path) if form else self._advised(next(of_texts), record)
            for record, form in zip(records, forms, strict=True)
        ]

    def restore(self, columns: dict[str, np.ndarray], payload: bytes | None) -> Example:
        """The example for the collator. This is where media is decoded."""
        if not payload:
            return self._text.restore(columns, None) if self._text else columns
        raw, stored = unpack(payload)
        return (self._raw if raw and self._raw else self._processed).example(columns, stored)

    def _form(self, record: dict[str, Any]) -> Form | None:
        """None for text that the tokenizer encodes."""
        return self._processed if not (self._raw or self._text) or self._processed.takes(record) else self._raw

    def _encode(self, form: Form, record: dict[str, Any], path: str) -> Encoded | DataError:
        try:
            draft = form.read(record, path)
            data = pack([form is self._raw, draft.stored])
        except DataError as error:
            return error if self._raw else self._advised(error, record)
        except RecursionError:
            return DataError("the record is nested too deeply. Flatten or remove it.")
        sizes = self._collator.size(draft.stand_in) | {"loss_tokens": self._collator.loss_tokens(draft.stand_in)}
        return Encoded(draft.kind, draft.key, draft.columns, data, sizes)

    def _advised(self, result: Encoded | DataError, record: dict[str, Any]) -> Encoded | DataError:
        """Adds to an error that files need a processor, where the record may have been meant for one."""
        if isinstance(result, Encoded) or self._processed.takes(record):
            return result
        key = "tokenizer" if isinstance(self._collator, OpenSoraPlan) else "processor"
        return DataError(f"{result} To start from media files, set the configuration's `{key}`.")
