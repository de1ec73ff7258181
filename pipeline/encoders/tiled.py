"""Chats whose images the encoder itself cuts into tiles: what VITA and DeepSeek-VL2 share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.collators.needs import Needs
from oneshape.collators.signals import zeros
from oneshape.config import SourceConfig
from oneshape.config.media import KINDS
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.encoders.base import Draft, Record, attempt
from oneshape.encoders.text import TextEncoder
from oneshape.encoders.unprocessed import Piece, UnprocessedEncoder
from oneshape.media.files import MediaFiles, members_of_kind
from oneshape.media.items import Item
from oneshape.media.sides import Side
from oneshape.records.cells import is_blank, plain_name
from oneshape.records.notes import Notes


class TiledEncoder(UnprocessedEncoder):
    """Stores ids and labels, with the compressed files. A record with no media is read as any text is."""

    def __init__(self, source: SourceConfig, tokenizer: Any, needs: Needs, family: str, files: MediaFiles) -> None:
        super().__init__(source, tokenizer, needs, family, files)
        self._text = TextEncoder(source, tokenizer, needs, family)
        self._has_template = bool(getattr(tokenizer, "chat_template", None))
        self.identity = self._text.identity

    def encode(self, records: Sequence[Record], path: str) -> list[Draft | DataError]:
        own = [self._is_own(record) for record in records]
        texts = iter(self._text.encode([each for each, ours in zip(records, own, strict=True) if not ours], path))
        return [
            attempt(self._draft, each, path) if ours else next(texts) for each, ours in zip(records, own, strict=True)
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
        side = attempt(self._read, record, set())
        if isinstance(side, DataError):
            named = {plain_name(role).removesuffix("s"): column for role, column in self._source.columns.items()}
            kinds = [kind for kind in KINDS if named.get(kind, kind)]
            cells = (record.get(named.get(kind) or name) for kind in kinds for name in (kind, f"{kind}s"))
            return not all(map(is_blank, cells)) or bool(members_of_kind(record, *kinds))
        is_chat = side.templated and not side.chat.first_answer
        return bool(side.slots) or (is_chat and not self._has_template)

    def _lay_out(self, side: Side, items: list[Item], notes: Notes) -> Draft:
        pieces, prompt, codec = self._pieces(side, items, notes), self._source.generation_prompt, self._codec
        opened = isinstance(pieces[0].content, np.ndarray) and pieces[0].content[:1].tolist() == [codec.bos_id]
        if not opened and self._source.add_bos is not False:
            pieces.insert(0, Piece(np.array([codec.bos_id] if self._source.add_bos else codec.prefix), 0))
        if not (side.templated or prompt or codec.eos_id is None):
            pieces.append(Piece(np.array([codec.eos_id]), 1))
        ids: list[int] = []
        weights: list[float] = []
        planned, places, images = [], [], sum(item["kind"] == "image" for item in items)
        for content, weight in pieces:
            if isinstance(content, np.ndarray):
                ids, weights = ids + content.tolist(), weights + [0 if prompt else weight] * len(content)
                continue
            if weight and side.templated and self._source.loss_on != "all":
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
        example = {"images": zeros(count, 3, size, size, as_bytes=self._needs.media.as_bytes)}
        example |= self._fields(planned, places, len(ids), blank=True)
        weighted = {LOSS_WEIGHTS: np.array(weights, np.float32)} if set(weights) - {0, 1} else {}
        return Draft("chat", 0, columns, {"items": planned, "places": places}, columns | example, weights=weighted)


def cut(image: Any, side: int) -> np.ndarray:
    """A Pillow image as tiles `[k, side, side, 3]`, row by row."""
    pixels = np.asarray(image).reshape(image.height // side, side, image.width // side, side, 3)
    return pixels.swapaxes(1, 2).reshape(-1, side, side, 3)


def grids(most: int) -> list[tuple[int, int]]:
    """Every (across, down) of up to this many tiles, the smaller first."""
    found = [(across, down) for across in range(1, most + 1) for down in range(1, most // across + 1)]
    return sorted(found, key=lambda grid: grid[0] * grid[1])
