"""Chats and pairs with images, videos and audio, for every family that has a processor in transformers.

A chat is rendered once, as a whole. The processor then replaces each placeholder, and the loss spans move along:

    rendered    user <image> Who? assistant A cat. end
    expanded    user <i> <i> <i> <i> Who? assistant A cat. end
    loss                                            `--------'
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.base import Collator, Example
from oneshape.collators.errors import ConfigError, DataError, located
from oneshape.collators.families.videoalign import VideoAlign
from oneshape.collators.inputs import IGNORE
from oneshape.config import SourceConfig
from oneshape.config.media import KINDS, ProcessorOptions
from oneshape.encoders.form import Draft
from oneshape.media import payload
from oneshape.media.expansion import Arrays, Expander, joined
from oneshape.media.files import MediaFiles, frames_of
from oneshape.media.items import Item, Items, sound_of
from oneshape.media.markers import Slot
from oneshape.media.processor import describe
from oneshape.media.sides import RatedSides, Side, Sides
from oneshape.records.content import content_key
from oneshape.records.conversation import Conversation
from oneshape.text.chat import ChatFormat, Rendered
from oneshape.text.codec import Ranges, make_codec
from oneshape.text.sequences import Framing, labelled, paired

_SHARED_OPTIONS = ("position_id_per_seconds", "n_window")
_EDGE = "zq0edge"


class Chats:
    """Stores token ids and labels, already expanded, with the compressed files."""

    def __init__(
        self, source: SourceConfig, processor: Any, options: ProcessorOptions, collator: Collator, files: MediaFiles
    ) -> None:
        tokenizer = processor.tokenizer
        templates = getattr(processor, "chat_template", None) or tokenizer.chat_template
        if not templates:
            raise ConfigError("processor: it has no chat template. Set processor: {name: ..., chat_template: FILE}.")
        self._source, self._collator, self._files = source, collator, files
        self._rated = isinstance(collator, VideoAlign)
        self._sides = RatedSides(source) if self._rated else Sides(source, collator)
        self._format, self._codec = ChatFormat(templates, tokenizer.special_tokens_map, source), make_codec(tokenizer)
        self._frame = Framing(self._codec, source.add_bos)
        shared = {name: getattr(collator, name) for name in _SHARED_OPTIONS if hasattr(collator, name)}
        self._expander = Expander(
            processor, options, {name: shared[name] for name in shared if hasattr(processor, name)}
        )
        extractor = getattr(processor, "feature_extractor", None)
        self._items = Items(
            source,
            frame_multiple=getattr(collator, "temporal_patch_size", 1),
            rate=getattr(extractor, "sampling_rate", 0),
            max_samples=getattr(collator, "max_audio_frames", 0) * getattr(extractor, "hop_length", 0),
        )
        called_with = json.dumps([options.images_kwargs, options.videos_kwargs], sort_keys=True, default=str)
        self.identity = {
            "processor": describe(processor),
            "processor_kwargs": called_with,
            "tokenizer": self._codec.fingerprint,
            "chat_template": xxhash.xxh3_64_hexdigest(self._format.identity.encode()),
        }

    def references(self, record: Mapping[str, Any]) -> list[Any]:
        slots = [slot for side in self._sides.read(record)[0] for slot in side.slots]
        named = [each for slot in slots for each in (*(frames_of(slot.reference) or [slot.reference]), slot.sound)]
        return [reference for reference in named if reference is not None]

    def read(self, record: Mapping[str, Any], path: str) -> Draft:
        sides, fields = self._sides.read(record)
        fields |= {name: _number(record, name) for name in getattr(self._collator, "pair_fields", ())}
        if isinstance(record.get("id"), str | int):
            fields["id"] = record["id"]
        keys = [content_key(side.chat) for side in sides]
        # The sides of a preference pair have one group of items between them.
        groups = [[self._item(slot, record, path) for slot in side.slots] for side in sides[: 1 + self._rated]]
        stand_ins = [self._stand_ins(items) for items in groups]
        encoded = [
            self._encode(side, groups[index % len(groups)], [text for text, _ in stand_ins[index % len(groups)]])
            for index, side in enumerate(sides)
        ]
        if self._rated:
            columns = {f"input_ids_{name}": ids for name, (ids, _) in zip("AB", encoded, strict=True)}
        elif len(encoded) == 2:
            columns = paired(*encoded)
        elif self._source.generation_prompt:
            columns = {"input_ids": encoded[0][0], "labels": np.full_like(encoded[0][0], IGNORE)}
        else:
            columns = labelled(*encoded[0])
        arrays = [joined([arrays for _, arrays in group], blank=True) for group in stand_ins]
        stand_in = self._collator.convert(columns | fields | self._named(arrays))
        key = payload.key_of(keys, [item["data"] for items in groups for item in items])
        return Draft(
            "pair" if len(sides) == 2 else "chat", key, columns, {"groups": groups, "fields": fields}, stand_in
        )

    def example(self, columns: dict[str, np.ndarray], stored: Any) -> Example:
        arrays = []
        for items in stored["groups"]:
            parts = []
            for item in items:
                decoded = self._items.decode(item)
                with located(item["file"]):
                    parts.append(self._expander.process(item, *decoded, _longest(items)))
            arrays.append(joined(parts, blank=False))
        files = [item["file"] for items in stored["groups"] for item in items]
        return columns | stored["fields"] | self._named(arrays) | {"files": files}

    def _item(self, slot: Slot, record: Mapping[str, Any], path: str) -> Item:
        self._expander.require(slot.kind)
        if slot.kind == "video" and (frames := frames_of(slot.reference)):
            item = self._items.read_frames([self._files.read(frame, record, path) for frame in frames])
        else:
            item = self._items.read(slot.kind, self._files.read(slot.reference, record, path))
        if slot.kind == "video" and getattr(self._collator, "use_audio_in_video", False):
            self._expander.require("audio")
            if slot.sound is None:
                return item | {"sound": self._items.own_sound(item)}
            return item | {"sound": self._items.read("audio", self._files.read(slot.sound, record, path))}
        return item

    def _stand_ins(self, items: list[Item]) -> list[tuple[str, Arrays]]:
        found = []
        for item in items:
            with located(item["file"]):
                found.append(self._expander.stand_in(item, _longest(items) if sound_of(item) else 0))
        return found

    def _named(self, arrays: list[Arrays]) -> Arrays:
        """The groups' arrays under the names that the collator reads."""
        if self._rated:
            return {f"{key}_{name}": group[key] for name, group in zip("AB", arrays, strict=True) for key in group}
        (named,) = arrays
        spec = self._collator.row_spec
        renamed = "images" in spec and "pixel_values" not in spec
        return {"images" if renamed and key == "pixel_values" else key: array for key, array in named.items()}

    def _encode(self, side: Side, items: list[Item], replacements: list[str]) -> tuple[np.ndarray, Ranges]:
        """The side's ids, and the ranges of them that have a loss."""
        text, spans = self._render(side)
        for kind in KINDS:
            token, expected = self._expander.token(kind), sum(item["kind"] == kind for item in items)
            if token is not None and text.count(token) != expected:
                raise DataError(
                    f"found {token!r} {text.count(token)} time(s) in the rendered chat, for {expected} {kind}(s). "
                    f"No text may spell that token, and the chat template must write it for each {kind}."
                )
        text, places = self._expander.expand(text, items, replacements)
        ids, ranges = self._codec.encode_spans([Rendered(text, _around(spans, places))])[0]
        if side.templated:
            # As apply_chat_template does, the tokenizer adds its BOS unless the template has written it.
            adds = self._source.add_bos is not False and ids[:1].tolist() != [self._codec.bos_id]
            prefix = np.array(self._codec.prefix if adds else [], np.int32)
            ids, moved = np.concatenate([prefix, ids]), len(prefix)
        else:
            ids, moved = self._frame(ids, close=not self._source.generation_prompt)
            ranges.append((len(ids) - 1 - moved, len(ids) - moved))
        return ids, [(max(start + moved, 0), stop + moved) for start, stop in ranges]

    def _render(self, side: Side) -> Rendered:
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
            return Rendered(self._format.prompt(conversation._replace(messages=messages)), [])
        return self._format.render(conversation, first_answer)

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


def _number(record: Mapping[str, Any], name: str) -> float:
    try:
        return np.array(record[name], np.float64).item()
    except (KeyError, TypeError, ValueError):
        found = record.get(name)
        raise DataError(f"{name}: found {found!r}, expected a number, as pair_fields names this column.") from None
