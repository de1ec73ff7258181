"""What the encoders share whose models have no processor in transformers, and which so do a processor's work."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.collators.signals import zeros
from oneshape.config.media import KINDS, Kind
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.encoders.base import Context, Draft, Drafts, Encoder, Record, attempt
from oneshape.encoders.media import MediaEncoder, Side
from oneshape.encoders.processor import ProcessorEncoder
from oneshape.encoders.text import TextEncoder
from oneshape.media import filterbank
from oneshape.media.files import members_of_kind
from oneshape.media.items import Item, ItemCodec
from oneshape.media.markers import Markers, Slot
from oneshape.media.pixel_kernels import as_planes
from oneshape.records.cells import is_blank, plain_name
from oneshape.records.content import Chat
from oneshape.records.notes import Notes
from oneshape.text.codec import Rendered

# A character of Unicode's private use stands for an item while a template is rendered.
_ITEM = "\U0010fffd"


class Piece(NamedTuple):
    """A run of text as ids, or one item, and the weight of its loss."""

    content: Any
    weight: float


class UnprocessedEncoder(MediaEncoder):
    """A subclass lays out the tokens and makes the pixels, with the sizes in its family's `preparation`."""

    requires = "tokenizer"
    kinds: ClassVar[tuple[Kind, ...]] = ("image",)
    template: ClassVar[str | None] = None
    """The chat format of the upstream project, for a tokenizer that has no template."""

    def __init__(self, context: Context) -> None:
        tokenizer = context.tokenizer
        super().__init__(context, getattr(tokenizer, "chat_template", None) or self.template)
        self._sizes = self.needs.media.preparation
        self._special = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
        self._items = ItemCodec(self.source, frame_multiple=1, rate=filterbank.RATE, max_samples=None)

    @classmethod
    def of(cls, context: Context) -> Encoder | None:
        """A port of the model to transformers brings a processor, which then does the work."""
        return super().of(context) if context.processor is None else ProcessorEncoder(context)

    def _item(self, slot: Slot, record: Record, path: str) -> Item:
        if slot.kind not in self.kinds:
            raise DataError(f"found {slot.kind}, but {self._family} reads only {' and '.join(self.kinds)} files.")
        return super()._item(slot, record, path)

    def _pieces(self, rendered: Rendered, items: list[Item]) -> list[Piece]:
        """As upstream, the text between items and each answer are tokenized on their own."""
        text, spans, weights, _ = rendered
        if text.count(_ITEM) != len(items):
            raise DataError(f"the rendered chat has {text.count(_ITEM)} of its {len(items)} items. Check the template.")
        places = [edge for found in re.finditer(_ITEM, text) for edge in found.span()]
        edges = sorted({0, len(text), *places, *(edge for span in spans for edge in span)})
        ranges, waiting, pieces = list(itertools.pairwise(edges)), iter(items), []
        for (start, stop), ids in zip(ranges, self._spelled.encode([text[a:b] for a, b in ranges]), strict=True):
            within = (weights[n] if weights else 1 for n, span in enumerate(spans) if span[0] <= start < span[1])
            pieces.append(Piece(next(waiting) if text[start:stop] == _ITEM else ids, next(within, 0)))
        return pieces

    def _render_side(self, side: Side, notes: Notes) -> list[Rendered]:
        conversation, first_answer = side.chat
        messages = [each | {"content": _as_text(each["content"])} for each in conversation.messages]
        chat = Chat(conversation._replace(messages=messages), first_answer)
        return super()._render_side(side._replace(chat=chat), notes)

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
        mean, std = np.array(self.needs.media.normalization["image"], np.float32)[..., None]
        table = (np.arange(256, dtype=np.float32) / 255 - mean) / std
        return as_planes(frames, None if self.needs.media.as_bytes else table)

    @property
    def _background(self) -> tuple[int, ...]:
        """The mean colour, with which upstream pads."""
        return tuple(int(255 * value) for value in self.needs.media.normalization["image"].mean)  # type: ignore[union-attr]


class CaptionEncoder(UnprocessedEncoder):
    """For models that generate images. `caption` is a name for `text`, and an image with no marker follows its text."""

    _generates = True

    def _sides(self, record: Record, notes: Notes, markers: Markers | None = None) -> list[Side]:
        names = {plain_name(key): key for key, value in record.items() if value is not None}
        named = {plain_name(name) for pair in self.source.columns.items() for name in pair if name}
        if "caption" in names and "text" not in names and not {"text", "caption"} & named:
            record = {"text" if key == names["caption"] else key: value for key, value in record.items()}
        try:
            return super()._sides(record, notes)
        except DataError:
            (side,) = super()._sides(record, notes, Markers(replace(self.source, unmarked_media="first")))
            if side.templated or len(side.chat.conversation.messages) > 1:
                raise
        conversation = side.chat.conversation
        (message,) = conversation.messages
        parts = sorted(message["content"], key=lambda part: part["type"] != "text")
        conversation = conversation._replace(messages=[message | {"content": parts}])
        return [side._replace(chat=side.chat._replace(conversation=conversation))]


class TiledEncoder(UnprocessedEncoder):
    """For VITA and DeepSeek-VL2, which cut images into tiles. A record with no media is read as any text is."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._text = TextEncoder(context)
        self._has_template = bool(getattr(context.tokenizer, "chat_template", None))
        self.identity = self._text.identity

    def encode(self, records: Sequence[Record], path: str) -> list[Drafts | DataError]:
        own = [self._is_own(record) for record in records]
        self._text.continuations = self.continuations
        texts = iter(self._text.encode([each for each, ours in zip(records, own, strict=True) if not ours], path))
        return [
            attempt(self.encode_record, each, path) if ours else next(texts)
            for each, ours in zip(records, own, strict=True)
        ]

    def decode(self, columns: Example, stored: Any) -> Example:
        items = stored["items"]
        tiles = [self._tiles(item, self._items.decode(item)[0]) for item in items if "tiles" in item]
        images = {"images": self._planes(np.concatenate(tiles))} if tiles else {}
        fields = self._fields(items, stored["places"], len(columns["input_ids"]), blank=False)
        return {**columns, **images, **fields, "files": [item["file"] for item in items]}

    @abstractmethod
    def _planned(self, item: Item, images: int) -> tuple[Item, list[int], np.ndarray]:
        """The item with its count of `tiles`, if it has pixels; its ids; and which of those stand for features."""

    @abstractmethod
    def _tiles(self, item: Item, pixels: Any) -> np.ndarray:
        """The bytes `[tiles, S, S, 3]` of a decoded image or video."""

    @abstractmethod
    def _fields(self, items: list[Item], places: list[np.ndarray], length: int, *, blank: bool) -> Example:
        """What the family takes beside tokens and tiles. `places` has the indices of each item's features."""

    def _is_own(self, record: Record) -> bool:
        """Whether the record has media, or needs upstream's chat format. A faulty one counts if it may have media."""
        sides = attempt(self._sides, record, set())
        if isinstance(sides, DataError):
            named = {plain_name(role).removesuffix("s"): column for role, column in self.source.columns.items()}
            kinds = [kind for kind in KINDS if named.get(kind, kind)]
            cells = (record.get(named.get(kind) or name) for kind in kinds for name in (kind, f"{kind}s"))
            return not all(map(is_blank, cells)) or bool(members_of_kind(record, *kinds))
        (side,) = sides
        is_chat = side.templated and not side.chat.first_answer
        return bool(side.slots) or (is_chat and not self._has_template)

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> list[Draft]:
        (side,) = sides
        return [self._draft(side, self._pieces(*each), each[1]) for each in self._sequences(side, items, notes)]

    def _draft(self, side: Side, pieces: list[Piece], items: list[Item]) -> Draft:
        prompt, codec = self.source.generation_prompt, self._codec
        opened = isinstance(pieces[0].content, np.ndarray) and pieces[0].content[:1].tolist() == [codec.bos_id]
        if not opened and self.source.add_bos is not False:
            pieces.insert(0, Piece(np.array([codec.bos_id] if self.source.add_bos else codec.prefix), 0))
        closed = isinstance(pieces[-1].content, np.ndarray) and pieces[-1].content[-1:].tolist() == [codec.eos_id]
        if not (side.templated or prompt or closed or codec.eos_id is None):
            pieces.append(Piece(np.array([codec.eos_id]), 1))
        ids: list[int] = []
        weights: list[float] = []
        planned, places, images = [], [], sum(item["kind"] == "image" for item in items)
        for content, weight in pieces:
            if isinstance(content, np.ndarray):
                ids, weights = ids + content.tolist(), weights + [0 if prompt else weight] * len(content)
                continue
            if weight and side.templated and self.source.loss_on != "all":
                raise DataError(f"found {content['kind']} in an answer, but {self._family} learns only text there.")
            item, own, features = self._planned(content, images)
            planned.append(item)
            places.append(len(ids) + np.flatnonzero(features))
            ids, weights = ids + own, weights + [0] * len(own)
        if not (prompt or any(weights[1:])):
            raise DataError("found no token to learn, expected an answer after a prompt. Remove the record.")
        columns = {"input_ids": np.array(ids, np.int32), "labels": np.where(weights, ids, IGNORE).astype(np.int32)}
        if self._sizes.get("shifted_labels"):
            columns["labels"], weights = np.append(columns["labels"][1:], np.int32(IGNORE)), [*weights[1:], 0]
        count, size = sum(item.get("tiles", 0) for item in planned), self._sizes["image_size"]
        example = {"images": zeros(count, 3, size, size, as_bytes=self.needs.media.as_bytes)}
        example |= self._fields(planned, places, len(ids), blank=True)
        weighted = {LOSS_WEIGHTS: np.array(weights, np.float32)} if set(weights) - {0, 1} else {}
        return Draft(columns, {"items": planned, "places": places}, columns | example, "chat", weights=weighted)


def cut(image: Any, side: int) -> np.ndarray:
    """A Pillow image as tiles `[k, side, side, 3]`, row by row."""
    pixels = np.asarray(image).reshape(image.height // side, side, image.width // side, side, 3)
    return pixels.swapaxes(1, 2).reshape(-1, side, side, 3)


def grids(most: int) -> list[tuple[int, int]]:
    """Every (across, down) of up to this many tiles, the smaller first."""
    found = [(across, down) for across in range(1, most + 1) for down in range(1, most // across + 1)]
    return sorted(found, key=lambda grid: grid[0] * grid[1])


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "".join(part["text"] if part["type"] == "text" else _ITEM for part in content)
