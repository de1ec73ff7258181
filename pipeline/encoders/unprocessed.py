"""What the encoders share whose models have no processor in transformers, and which so do a processor's work."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xxhash

from oneshape.collators.needs import Needs
from oneshape.config import SourceConfig
from oneshape.config.media import Kind
from oneshape.core.errors import DataError
from oneshape.encoders.base import Draft, Encoder, Record, attempt
from oneshape.media import filterbank
from oneshape.media.files import MediaFiles, frames_of
from oneshape.media.items import Item, ItemCodec
from oneshape.media.pixel_kernels import as_planes
from oneshape.media.sides import Side, Sides
from oneshape.records import payload
from oneshape.records.cells import plain_name
from oneshape.records.content import content_key, text_of
from oneshape.records.notes import Notes
from oneshape.text.chat import ChatFormat, Rendered
from oneshape.text.codec import make_codec
from oneshape.text.spelled import SpelledTokens

# A character of Unicode's private use stands for an item while a template is rendered.
_ITEM = "\U0010fffd"


class Piece(NamedTuple):
    """A run of text as ids, or one item, and the weight of its loss."""

    content: Any
    weight: float


class UnprocessedEncoder(Encoder):
    """Reads records in the layouts of text, with files. A subclass lays out their tokens and makes their pixels."""

    kinds: ClassVar[tuple[Kind, ...]] = ("image",)
    template: ClassVar[str | None] = None
    """The chat format of the upstream project, for a tokenizer that has no template."""

    def __init__(self, source: SourceConfig, tokenizer: Any, needs: Needs, family: str, files: MediaFiles) -> None:
        self._source, self._needs, self._family, self._files = source, needs, family, files
        self._sizes, self._codec = needs.media.preparation, make_codec(tokenizer)
        self._spelled = SpelledTokens(tokenizer, self._codec, as_text=source.special_tokens == "text")
        self._special = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        templates = getattr(tokenizer, "chat_template", None) or self.template
        tokens = getattr(tokenizer, "special_tokens_map", {})
        self._format = ChatFormat(templates, tokens, source) if templates else None
        self._items = ItemCodec(source, frame_multiple=1, rate=filterbank.RATE, max_samples=None)
        self.identity = {
            "tokenizer": self._codec.fingerprint,
            "chat_template": self._format and xxhash.xxh3_64_hexdigest(self._format.identity.encode()),
        }

    def references(self, record: Record) -> list[Any]:
        slots = self._read(record, set()).slots
        return [each for slot in slots for each in frames_of(slot.reference) or [slot.reference]]

    def encode(self, records: Sequence[Record], path: str) -> list[Draft | DataError]:
        return [attempt(self._draft, record, path) for record in records]

    @abstractmethod
    def _lay_out(self, side: Side, items: list[Item], notes: Notes) -> Draft:
        """The draft of a record, but for its key and its notes."""

    def _draft(self, record: Record, path: str) -> Draft:
        notes: Notes = set()
        side, items = self._read(record, notes), []
        for kind, reference, _ in side.slots:
            if kind not in self.kinds:
                raise DataError(f"found {kind}, but {self._family} reads only {' and '.join(self.kinds)} files.")
            if kind == "video" and (frames := frames_of(reference)):
                items.append(self._items.read_frames([self._files.read(frame, record, path) for frame in frames]))
            else:
                read = self._files.read_sound if kind == "audio" else self._files.read
                items.append(self._items.read(kind, read(reference, record, path)))
        text = text_of(side.chat)
        key = payload.key_of([content_key(side.chat, text)], [item["data"] for item in items])
        side = side._replace(chat=self._spelled.escaped(side.chat, text, notes))
        return self._lay_out(side, items, notes)._replace(key=key, notes=notes)

    def _read(self, record: Record, notes: Notes) -> Side:
        (side,), _ = self._sides.read(record, notes)
        return side

    @cached_property
    def _sides(self) -> Sides:
        """Made when first needed, since the `columns` of a source of processed examples are not roles."""
        return Sides(self._source, self._needs, self._family)

    def _pieces(self, side: Side, items: list[Item], notes: Notes) -> list[Piece]:
        """The rendered record. As upstream, the text between items and each answer are tokenized on their own."""
        text, spans, weights = self._render(side, notes)
        if text.count(_ITEM) != len(items):
            raise DataError(f"the rendered chat has {text.count(_ITEM)} of its {len(items)} items. Check the template.")
        places = [edge for found in re.finditer(_ITEM, text) for edge in found.span()]
        edges = sorted({0, len(text), *places, *(edge for span in spans for edge in span)})
        ranges, waiting, pieces = list(itertools.pairwise(edges)), iter(items), []
        for (start, stop), ids in zip(ranges, self._spelled.encode([text[a:b] for a, b in ranges]), strict=True):
            within = (weights[n] if weights else 1 for n, span in enumerate(spans) if span[0] <= start < span[1])
            pieces.append(Piece(next(waiting) if text[start:stop] == _ITEM else ids, next(within, 0)))
        return pieces

    def _render(self, side: Side, notes: Notes) -> Rendered:
        conversation, first_answer = side.chat
        messages = [each | {"content": _as_text(each["content"])} for each in conversation.messages]
        if self._source.generation_prompt:
            messages = messages[: first_answer or None]
            while messages and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
        if not side.templated:
            texts = [message["content"] for message in messages]
            start = 0 if self._source.loss_on == "all" else len("".join(texts[:first_answer]))
            return Rendered("".join(texts), [(start, len("".join(texts)))])
        if self._format is None:
            raise DataError("found a chat, but the tokenizer has no chat template. Set tokenizer.chat_template.")
        if self._source.generation_prompt:
            return Rendered(self._format.prompt(conversation._replace(messages=messages), notes), [])
        return self._format.render(conversation._replace(messages=messages), first_answer, notes)

    def _token(self, *spellings: str) -> int:
        """The id of a special token, under the first of these spellings that the tokenizer has."""
        for spelling in spellings:
            if spelling in self._special:
                return self._special[spelling]
        raise DataError(
            f"the tokenizer has no token {' or '.join(spellings)}, which {self._family} needs for this record. "
            "Use the tokenizer of the model's checkpoint."
        )

    def _planes(self, frames: np.ndarray) -> np.ndarray:
        """Bytes `[N, H, W, 3]` as `[N, 3, H, W]`, normalised unless the family takes bytes."""
        mean, std = np.array(self._needs.media.normalization["image"], np.float32)[..., None]
        table = (np.arange(256, dtype=np.float32) / 255 - mean) / std
        return as_planes(frames, None if self._needs.media.as_bytes else table)

    @property
    def _background(self) -> tuple[int, ...]:
        """The mean colour, with which upstream pads."""
        return tuple(int(255 * value) for value in self._needs.media.normalization["image"].mean)  # type: ignore[union-attr]


class CaptionEncoder(UnprocessedEncoder):
    """For models that generate images. `caption` is a name for `text`, and an image with no marker follows its text."""

    def _read(self, record: Record, notes: Notes) -> Side:
        names = {plain_name(key): key for key, value in record.items() if value is not None}
        if "caption" in names and "text" not in names and not {"text", "caption"} & _named(self._source):
            record = {"text" if key == names["caption"] else key: value for key, value in record.items()}
        try:
            return super()._read(record, notes)
        except DataError:
            (side,), _ = self._lenient_sides.read(record, notes)
            if side.templated or len(side.chat.conversation.messages) > 1:
                raise
        conversation = side.chat.conversation
        (message,) = conversation.messages
        parts = sorted(message["content"], key=lambda part: part["type"] != "text")
        conversation = conversation._replace(messages=[message | {"content": parts}])
        return side._replace(chat=side.chat._replace(conversation=conversation))

    @cached_property
    def _lenient_sides(self) -> Sides:
        return Sides(replace(self._source, unmarked_media="first"), self._needs, self._family)


def _named(source: SourceConfig) -> set[str]:
    return {plain_name(name) for pair in source.columns.items() for name in pair if name}


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "".join(part["text"] if part["type"] == "text" else _ITEM for part in content)
