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
import xxhash

from oneshape.collators.inputs import IGNORE, cell_array
from oneshape.collators.needs import Needs
from oneshape.config import SourceConfig
from oneshape.config.media import KINDS, ProcessorOptions
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example
from oneshape.encoders.base import Draft, Encoder, Record, attempt
from oneshape.encoders.carried import cell_of
from oneshape.encoders.text import require_answers, require_whole_answers
from oneshape.media.expansion import Expander
from oneshape.media.files import MediaFiles, frames_of
from oneshape.media.items import Item, ItemCodec, sound_of
from oneshape.media.markers import Slot
from oneshape.media.outputs import Arrays, joined
from oneshape.media.processor import describe
from oneshape.media.sides import RatedSides, Side, Sides
from oneshape.records import payload
from oneshape.records.cells import is_blank
from oneshape.records.content import content_key, text_of
from oneshape.records.conversation import Conversation
from oneshape.records.notes import Notes
from oneshape.text.chat import ChatFormat, Rendered
from oneshape.text.codec import Ranges, make_codec
from oneshape.text.sequences import SIDES, Framing, labelled, paired, weighted
from oneshape.text.spelled import SpelledTokens

_EDGE = "zq0edge"


class ChatEncoder(Encoder):
    """Stores token ids and labels, already expanded, with the compressed files."""

    _rated = False

    def __init__(
        self,
        source: SourceConfig,
        processor: Any,
        options: ProcessorOptions,
        needs: Needs,
        family: str,
        files: MediaFiles,
    ) -> None:
        tokenizer = processor.tokenizer
        templates = getattr(processor, "chat_template", None) or tokenizer.chat_template
        if not templates:
            raise ConfigError("processor: it has no chat template. Set processor: {name: ..., chat_template: FILE}.")
        self._source, self._needs, self._files = source, needs.media, files
        if not self._rated:
            require_answers(source, needs, family)
        self._sides = RatedSides(source) if self._rated else Sides(source, needs, family)
        # The payload holds these, as it always has. Other fields are stored in columns.
        self._numbers = [
            name for name, field in needs.fields.items() if needs.pairs and field == (np.float32, (), False)
        ]
        self._format, self._codec = ChatFormat(templates, tokenizer.special_tokens_map, source), make_codec(tokenizer)
        self._spelled = SpelledTokens(tokenizer, self._codec, as_text=source.special_tokens == "text")
        self._frame = Framing(self._codec, source.add_bos)
        self._expander = Expander(processor, options, needs.media)
        extractor = getattr(processor, "feature_extractor", None)
        self._items = ItemCodec(
            source,
            frame_multiple=needs.media.frame_multiple,
            rate=getattr(extractor, "sampling_rate", 0),
            max_samples=needs.media.max_audio_frames * getattr(extractor, "hop_length", 0),
        )
        called_with = json.dumps([options.images_kwargs, options.videos_kwargs], sort_keys=True, default=str)
        self.identity = {
            "processor": describe(processor),
            "processor_kwargs": called_with,
            "tokenizer": self._codec.fingerprint,
            "chat_template": xxhash.xxh3_64_hexdigest(self._format.identity.encode()),
        }

    def references(self, record: Record) -> list[Any]:
        slots = [slot for side in self._sides.read(record, set())[0] for slot in side.slots]
        named = [each for slot in slots for each in (*(frames_of(slot.reference) or [slot.reference]), slot.sound)]
        return [reference for reference in named if reference is not None]

    def encode(self, records: Sequence[Record], path: str) -> list[Draft | DataError]:
        return [attempt(self._draft, record, path) for record in records]

    def _draft(self, record: Record, path: str) -> Draft:
        notes: Notes = set()
        sides, fields = self._sides.read(record, notes)
        for side in sides if len(sides) == 2 else ():
            require_whole_answers(side.chat)
        fields |= {name: _number(cell, name) for name in self._numbers if not is_blank(cell := cell_of(record, name))}
        if isinstance(record.get("id"), str | int):
            fields["id"] = record["id"]
        texts = [(side, text_of(side.chat)) for side in sides]
        keys = [content_key(side.chat, text) for side, text in texts]
        sides = [side._replace(chat=self._spelled.escaped(side.chat, text, notes)) for side, text in texts]
        # The sides of a preference pair have one group of items between them.
        groups = [[self._item(slot, record, path) for slot in side.slots] for side in sides[: 1 + self._rated]]
        stand_ins = [self._stand_ins(items) for items in groups]
        results = [
            self._encode(side, groups[index % len(groups)], [text for text, _ in stand_ins[index % len(groups)]], notes)
            for index, side in enumerate(sides)
        ]
        encoded = [(ids, ranges) for ids, ranges, _ in results]
        weights = weighted(SIDES if len(sides) == 2 else [""], encoded, [own for *_, own in results])
        if self._rated:
            columns = {f"input_ids_{name}": ids for name, (ids, _) in zip("AB", encoded, strict=True)}
        elif len(encoded) == 2:
            columns = paired(*encoded)
        elif self._source.generation_prompt:
            columns = {"input_ids": encoded[0][0], "labels": np.full_like(encoded[0][0], IGNORE)}
        else:
            columns = labelled(*encoded[0])
        arrays = [self._joined([arrays for _, arrays in group], blank=True) for group in stand_ins]
        if self._needs.placeholder is not None and stand_ins[0]:
            expanded = self._codec.encode([text for text, _ in stand_ins[0]])
            fields["tokens_per_image"] = [int(np.count_nonzero(ids == self._needs.placeholder)) for ids in expanded]
        key = payload.key_of(keys, [item["data"] for items in groups for item in items])
        kind, example = "pair" if len(sides) == 2 else "chat", columns | fields | self._named(arrays)
        return Draft(kind, key, columns, {"groups": groups, "fields": fields}, example, weights=weights, notes=notes)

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
        if slot.kind == "video" and (frames := frames_of(slot.reference)):
            item = self._items.read_frames([self._files.read(frame, record, path) for frame in frames])
        else:
            read = self._files.read_sound if slot.kind == "audio" else self._files.read
            item = self._items.read(slot.kind, read(slot.reference, record, path))
        if slot.kind == "video" and self._needs.sound_in_video:
            self._expander.require("audio")
            if slot.sound is None:
                return item | {"sound": self._items.own_sound(item)}
            return item | {"sound": self._items.read("audio", self._files.read_sound(slot.sound, record, path))}
        return item

    def _stand_ins(self, items: list[Item]) -> list[tuple[str, Arrays]]:
        found = []
        for item in items:
            with located(item["file"]):
                found.append(
                    self._expander.stand_in(
                        item, _longest(items) if sound_of(item) else 0, among_others=_several(items)
                    )
                )
        return found

    def _joined(self, parts: list[Arrays], *, blank: bool) -> Arrays:
        # A family that counts each image's tokens can take images of several sizes.
        return joined(parts, blank=blank, ragged=self._needs.placeholder is not None)

    def _named(self, arrays: list[Arrays]) -> Arrays:
        """The groups' arrays under the names that the collator reads."""
        if self._rated:
            return {f"{key}_{name}": group[key] for name, group in zip("AB", arrays, strict=True) for key in group}
        (named,) = arrays
        return {self._needs.pixel_key if key == "pixel_values" else key: array for key, array in named.items()}

    def _encode(
        self, side: Side, items: list[Item], replacements: list[str], notes: Notes
    ) -> tuple[np.ndarray, Ranges, list[float]]:
        """The side's ids, the ranges of them that have a loss, and any weights of those."""
        text, spans, weights = self._render(side, notes)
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
        if side.templated:
            # As apply_chat_template does, the tokenizer adds its BOS unless the template has written it.
            adds = self._source.add_bos is not False and ids[:1].tolist() != [self._codec.bos_id]
            prefix = np.array(self._codec.prefix if adds else [], np.int32)
            ids, moved = np.concatenate([prefix, ids]), len(prefix)
        else:
            ids, moved = self._frame(ids, close=not self._source.generation_prompt)
            ranges.append((len(ids) - 1 - moved, len(ids) - moved))
        return ids, [(max(start + moved, 0), stop + moved) for start, stop in ranges], moved_weights

    def _render(self, side: Side, notes: Notes) -> Rendered:
        conversation, first_answer = side.chat
        messages = conversation.messages
        if self._source.generation_prompt and not self._rated:
            messages = messages[: first_answer or None]
            while messages and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
        if not side.templated:
            texts = [self._plain(message["content"]) for message in messages]
            start = 0 if self._source.loss_on == "all" else len("".join(texts[:first_answer]))
            return Rendered("".join(texts), [(start, len("".join(texts)))])
        if self._rated or self._source.generation_prompt:
            return Rendered(self._format.prompt(conversation._replace(messages=messages), notes), [])
        return self._format.render(conversation, first_answer, notes)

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
                texts.append(self._format.prompt(trial).split(_EDGE)[1])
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


def _number(cell: Any, name: str) -> float:
    return float(cell_array(cell, name, ()))
