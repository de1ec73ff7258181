"""Captions and chats with images, as the sequence plans that BAGEL's own datasets make of them.

caption       text (may be dropped), VAE image (loss)
chat          ViT images and texts; the answers have a loss
edit          a chat with an image in an answer. Every image that is looked at is a clean VAE image and a ViT image.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oneshape.collators.signals import zeros
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.encoders.base import Draft, Record
from oneshape.encoders.media import Side
from oneshape.encoders.unprocessed import CaptionEncoder
from oneshape.media.items import Item
from oneshape.records.marks import weight_of
from oneshape.records.notes import Notes
from oneshape.records.record_types import Match

_MOST_PIXELS = 14 * 14 * 9 * 1024
_Step = tuple[str, Any, bool, bool]
"""The type of an item of the plan, its text or the number of its image, its `loss` and its `enable_cfg`."""


class BagelEncoder(CaptionEncoder):
    """No template is used: the collator encloses each text and each image."""

    def decode(self, columns: Example, stored: Any) -> Example:
        decoded = [self._items.decode(item)[0] for item in stored["items"]]
        views = (decoded[number].resize((width, height)) for number, height, width in stored["views"])
        images = [self._planes(np.asarray(view)[None])[0] for view in views]
        return {**columns, **stored["fields"], "image_tensor_list": images, "files": stored["files"]}

    def _join(self, record: Record, match: Match) -> None:
        """The model's own format sets a prompt off from its answer."""

    def _lay_out(self, record: Record, sides: list[Side], items: list[Item], notes: Notes) -> list[Draft]:
        (side,) = sides
        self._require_plain(side, notes)
        steps = list(self._steps(side))
        if not any(loss for _, _, loss, _ in steps):
            raise DataError(
                "found nothing to learn, expected an answer, or a caption and its image. Remove the record."
            )
        understands = not any(kind == "vae_image" for kind, *_ in steps)
        sharing = len(items) if understands else 1
        views = [
            [number, *_resized(items[number]["size"], self._sizes[kind], sharing)]
            for kind, number, *_ in steps
            if kind != "text"
        ]
        fields = {
            "sequence_plan": [{"type": kind, "loss": loss, "enable_cfg": cfg} for kind, _, loss, cfg in steps],
            "text_ids_list": self._spelled.encode([text for kind, text, *_ in steps if kind == "text"]),
        }
        blanks = [zeros(3, height, width, as_bytes=self.needs.media.as_bytes) for _, height, width in views]
        stored = {"items": items, "views": views, "fields": fields, "files": [item["file"] for item in items]}
        return [Draft({}, stored, fields | {"image_tensor_list": blanks}, "chat")]

    def _steps(self, side: Side) -> Iterator[_Step]:
        parts = list(self._parts(side))
        generates, number = any(text is None and learned for text, learned in parts), 0
        for place, (text, learned) in enumerate(parts):
            if text is not None:
                # A caption is a condition. Only text alone is learned from.
                learned = learned and (not generates or len(side.chat.conversation.messages) > 1)
                yield "text", text, learned, generates and not learned
                continue
            if learned:
                yield "vae_image", number, True, False
            if generates and place < len(parts) - 1:
                yield "vae_image", number, False, True
            if not generates or place < len(parts) - 1:
                yield "vit_image", number, False, generates
            number += 1

    def _parts(self, side: Side) -> Iterator[tuple[str | None, bool]]:
        """Each text, or None for an image, and whether it is to be learned."""
        (messages, _, _), first = side.chat
        answers = [n for n, each in enumerate(messages) if each["role"] == "assistant" and n >= first]
        answers = [n for n in answers if weight_of(messages[n])][-1 if self.source.loss_on == "last" else 0 :]
        document = not side.templated and len(messages) == 1
        for number, message in enumerate(messages):
            content, learned = message["content"], document or number in answers
            for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                if part["type"] != "text":
                    yield None, learned
                elif part["text"].strip():
                    text = part["text"] if isinstance(content, str) else part["text"].strip()
                    yield text, learned or self.source.loss_on == "all"


def _resized(size: Sequence[int], limits: Sequence[int], images: int) -> tuple[int, int]:
    """Sides that are multiples of `stride`: the shorter at least `least`, unless the longer would pass `most`."""
    (height, width), (least, most, stride) = size, limits

    def scaled(sides: tuple[int, int], scale: float) -> tuple[int, int]:
        height, width = (max(1, round(round(side * scale) / stride)) * stride for side in sides)
        return height, width

    sides = scaled((height, width), max(min(most / max(height, width), 1), least / min(height, width)))
    if (share := _MOST_PIXELS / images / math.prod(sides)) < 1:
        sides = scaled(sides, math.sqrt(share))
    return scaled(sides, most / max(sides)) if max(sides) > most else sides
