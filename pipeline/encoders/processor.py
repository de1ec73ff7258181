"""Chats and pairs with images, videos and audio, for every family that has a processor in transformers.

A chat is rendered once, as a whole. The processor then replaces each placeholder, and the loss spans move along:

    rendered    user <image> Who? assistant A cat. end
    expanded    user <i> <i> <i> <i> Who? assistant A cat. end
    loss                                            `--------'
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, cell_array
from oneshape.config.media import KINDS
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example
from oneshape.encoders.base import Context, Draft, Record
from oneshape.encoders.carried import cell_of
from oneshape.encoders.media import MediaEncoder, Side
from oneshape.media.expansion import Arrays, Expander, joined
from oneshape.media.items import Item, ItemCodec, sound_of
from oneshape.media.markers import Slot
from oneshape.media.processor import describe
from oneshape.records.cells import is_blank
from oneshape.records.conversation import Conversation
from oneshape.records.notes import Notes
from oneshape.text.chat import Rendered
from oneshape.text.ranges import Ranges
from oneshape.text.sequences import SIDES, Framing, labelled, paired, weighted

_EDGE = "zq0edge"


class ProcessorEncoder(MediaEncoder):
    """Stores token ids and labels, already expanded, with the compressed files."""

    requires = "processor"

    def __init__(self, context: Context, templates: Any = None) -> None:
        processor, options, source = context.processor, context.processor_options, context.source
        super().__init__(context, templates or getattr(processor, "chat_template", None))
        if self._format is None:
            raise ConfigError("processor: it has no chat template. Set processor: {name: ..., chat_template: FILE}.")
        media, extractor = self.needs.media, getattr(processor, "feature_extractor", None)
        self._frame, self._expander = Framing(self._codec, source.add_bos), Expander(processor, options, media)
        self._items = ItemCodec(
            source,
            frame_multiple=media.frame_multiple,
            rate=getattr(extractor, "sampling_rate", 0),
            max_samples=media.max_audio_frames * getattr(extractor, "hop_length", 0),
        )
        called_with = json.dumps([options.images_kwargs, options.videos_kwargs], sort_keys=True, default=str)
        self.identity |= {"processor": describe(processor), "processor_kwargs": called_with}

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> Draft:
        if len(sides) == 2 and sides[0].templated:
            rendered = self._render_pair([side.chat for side in sides], notes)
        else:
            rendered = [self._render_side(side, notes) for side in sides]
        texts, arrays = self._stand_ins(items)
        results = [self._encode(each, items, texts, sides[0].templated) for each in rendered]
        encoded = [(ids, ranges) for ids, ranges, _ in results]
        weights = weighted(SIDES if len(sides) == 2 else [""], encoded, [own for *_, own in results])
        if len(encoded) == 2:
            columns = paired(*encoded)
        elif self.source.generation_prompt:
            columns = {"input_ids": encoded[0][0], "labels": np.full_like(encoded[0][0], IGNORE)}
        else:
            columns = labelled(*encoded[0])
        fields = self._fields(record)
        if (placeholder := self.needs.media.placeholder) is not None and texts:
            fields["tokens_per_image"] = [
                int(np.count_nonzero(ids == placeholder)) for ids in self._codec.encode(texts)
            ]
        kind, example = "pair" if len(sides) == 2 else "chat", columns | fields | self._named([arrays])
        return Draft(columns, {"groups": [items], "fields": fields}, example, kind, weights=weights)

    def _fields(self, record: Record) -> dict[str, Any]:
        """What the payload holds beside the items: a pair's numbers, and the id. Other fields are stored in columns."""
        numbers = [name for name, field in self.needs.fields.items() if field == (np.float32, (), False)]
        cells = {name: cell_of(record, name) for name in numbers if self.needs.pairs}
        fields = {name: float(cell_array(cell, name, ())) for name, cell in cells.items() if not is_blank(cell)}
        return fields | ({"id": record["id"]} if isinstance(record.get("id"), str | int) else {})

    def decode(self, columns: Example, stored: Any) -> Example:
        arrays = []
        for items in stored["groups"]:
            parts = []
            for item in items:
                decoded = self._items.decode(item)
                with located(item["file"]):
                    parts.append(self._expander.process(item, *decoded, _longest(items), among_others=_several(items)))
            arrays.append(self._joined(parts, blank=False))
        files = [item["file"] for items in stored["groups"] for item in items]
        return {**columns, **stored["fields"], **self._named(arrays), "files": files}

    def _item(self, slot: Slot, record: Record, path: str) -> Item:
        self._expander.require(slot.kind)
        item = super()._item(slot, record, path)
        if slot.kind == "video" and self.needs.media.sound_in_video:
            self._expander.require("audio")
            if slot.sound is None:
                return item | {"sound": self._items.own_sound(item)}
            return item | {"sound": self._items.read("audio", self.files.read_sound(slot.sound, record, path))}
        return item

    def _stand_ins(self, items: list[Item]) -> tuple[list[str], Arrays]:
        """What replaces each item's placeholder, and their arrays with zeros for pixels."""
        found = []
        for item in items:
            longest = _longest(items) if sound_of(item) else 0
            with located(item["file"]):
                found.append(self._expander.stand_in(item, longest, among_others=_several(items)))
        return [text for text, _ in found], self._joined([arrays for _, arrays in found], blank=True)

    def _joined(self, parts: list[Arrays], *, blank: bool) -> Arrays:
        # A family that counts each image's tokens can take images of several sizes.
        return joined(parts, blank=blank, ragged=self.needs.media.placeholder is not None)

    def _named(self, arrays: list[Arrays]) -> Arrays:
        """The groups' arrays under the names that the collator reads."""
        (named,) = arrays
        return {self.needs.media.pixel_key if key == "pixel_values" else key: array for key, array in named.items()}

    def _encode(
        self, rendered: Rendered, items: list[Item], replacements: list[str], templated: bool
    ) -> tuple[np.ndarray, Ranges, list[float]]:
        """The ids, the ranges of them that have a loss, and any weights of those."""
        text, spans, weights = rendered
        for kind in KINDS:
            token, expected = self._expander.token(kind), sum(item["kind"] == kind for item in items)
            if token is not None and text.count(token) != expected:
                raise DataError(
                    f"found {token!r} {text.count(token)} time(s) in the rendered chat, for {expected} {kind}(s). "
                    f"No text may spell that token, and the chat template must write it for each {kind}."
                )
        text, places = self._expander.expand(text, items, replacements)
        ids, ranges = self._spelled.encode_spans([Rendered(text, _around(spans, places))])[0]
        moved_weights = [weight for span, weight in zip(spans, weights, strict=False) for _ in _around([span], places)]
        if templated:
            # As apply_chat_template does, the tokenizer adds its BOS unless the template has written it.
            adds = self.source.add_bos is not False and ids[:1].tolist() != [self._codec.bos_id]
            prefix = np.array(self._codec.prefix if adds else [], np.int32)
            ids, moved = np.concatenate([prefix, ids]), len(prefix)
        else:
            ids, moved = self._frame(ids, close=not self.source.generation_prompt)
            ranges.append((len(ids) - 1 - moved, len(ids) - moved))
        return ids, [(max(start + moved, 0), stop + moved) for start, stop in ranges], moved_weights

    def _plain(self, content: Any) -> str:
        """Text that no template formats. An item still needs what the template puts round its placeholder."""
        if isinstance(content, str):
            return content
        edge, texts = {"type": "text", "text": _EDGE}, []
        for part in content:
            if part["type"] == "text":
                texts.append(part["text"])
            else:
                trial = Conversation([{"role": "user", "content": [edge, part, edge]}], [], {})
                texts.append(self._format.prompt(trial).split(_EDGE)[1])  # type: ignore[union-attr]
        return "".join(texts)


def _longest(items: Sequence[Item]) -> int:
    return max((sound["samples"] for item in items if (sound := sound_of(item))), default=0)


def _several(items: Sequence[Item]) -> bool:
    return sum(item["kind"] == "image" for item in items) > 1


def _around(spans: list[tuple[int, int]], places: list[dict[str, Any]]) -> list[tuple[int, int]]:
    """The spans in the expanded text, less the items within them: nothing predicts a placeholder."""
    moved = []
    for start, stop in spans:
        shift = 0
        for place in places:
            (before, after), (new_start, new_stop) = place["span"], place["new_span"]
            if before >= stop:
                break
            if after > start:
                moved.append((start + shift, new_start))
                start = after
            shift = new_stop - after
        moved.append((start + shift, stop + shift))
    return [(start, stop) for start, stop in moved if start < stop]
