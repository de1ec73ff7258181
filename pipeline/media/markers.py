"""Ties each marker and content part of a record to one of its files.

{"messages": [{"content": "<image>Who?"}], "images": ["a.jpg"]}   ->   [{"type": "image"}, {"text": "Who?"}], a.jpg
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from oneshape.config.media import KINDS, Kind, MediaOptions
from oneshape.core.errors import DataError
from oneshape.media.files import names_a_file, references
from oneshape.records.conversation import MEDIA_KEYS, Message, media_of

# Qwen-VL and ms-swift write a file's path between tags.
_TAGS = {"image": r"<img>[^<>\n]+</img>", "video": r"<video>[^<>\s]+</video>", "audio": r"<audio>[^<>\s]+</audio>"}


class Slot(NamedTuple):
    """One item of a chat. `sound` refers to the audio that goes with a video."""

    kind: Kind
    reference: Any
    sound: Any = None


class Markers:
    """A source's markers. With `sound_in_video`, an audio right after a video is that video's sound."""

    def __init__(self, options: MediaOptions, *, sound_in_video: bool = False) -> None:
        markers = {kind: f"<{kind}>" for kind in KINDS} | options.markers
        self._kinds = {marker: kind for kind, marker in markers.items() if marker}
        longest_first = sorted(self._kinds, key=len, reverse=True)
        tags = [_TAGS[kind] for kind in KINDS if markers[kind]]
        self._pattern = re.compile(f"({'|'.join([*tags, *map(re.escape, longest_first)]) or '(?!)'})")
        self._unmarked_first, self._sound_in_video = options.unmarked_media == "first", sound_in_video

    def attach(
        self, messages: list[Message], columns: Mapping[Kind, list[Any]], members: Mapping[Kind, list[Any]]
    ) -> tuple[list[Message], list[Slot]]:
        """The messages with a bare part for each item, and the items in order.

        Args:
            messages: The chat.
            columns: The references that markers and bare parts stand for.
            members: Those of a WebDataset sample, which serve where the record names no file of a kind.
        """
        messages = [_with_own(message | {"content": self._parts(message["content"])}, columns) for message in messages]
        parts, waiting = list(media_of(messages)), {}
        for kind in reversed(KINDS):
            own = [part for part in parts if part["type"] == kind]
            bare = sum(not names_a_file(part) for part in own)
            listed = columns[kind] or ([] if bare < len(own) else members[kind])
            if not bare and listed == [part.get(kind) for part in own if isinstance(part.get(kind), str)]:
                listed = []
            if listed and not own and self._unmarked_first:
                messages = _in_front(messages, [{"type": kind}] * len(listed))
            elif bare != len(listed):
                raise self._mismatch(kind, bare, len(listed))
            waiting[kind] = iter(listed)
        slots: list[Slot] = []
        for index, message in enumerate(messages):
            if isinstance(message["content"], str):
                continue
            content, before = [], None
            for part in message["content"]:
                kind = part["type"]
                reference = None if kind == "text" else part if names_a_file(part) else next(waiting[kind])
                if kind == "text":
                    content.append(part)
                elif self._sound_in_video and (before, kind) == ("video", "audio"):
                    slots[-1] = slots[-1]._replace(sound=reference)
                else:
                    content.append({"type": kind})
                    slots.append(Slot(kind, reference))
                before = kind
            messages[index] = message | {"content": content}
        return messages, slots

    def marks(self, text: Any) -> bool:
        """Whether this is text with a marker in it."""
        return isinstance(text, str) and self._pattern.search(text) is not None

    def _parts(self, content: Any) -> Any:
        if isinstance(content, str):
            if not self.marks(content):
                return content
            content = [{"type": "text", "text": content}]
        parts = []
        for part in content:
            if part["type"] != "text":
                parts.append(part)
                continue
            for place, piece in enumerate(self._pattern.split(part["text"])):
                if place % 2 and piece not in self._kinds:
                    tag, _, path = piece[1 : piece.rindex("<")].partition(">")
                    kind = "image" if tag == "img" else tag
                    parts.append({"type": kind, kind: path.strip()})
                elif piece:
                    parts.append({"type": self._kinds[piece]} if place % 2 else {"type": "text", "text": piece})
        return parts or ""

    def _mismatch(self, kind: Kind, markers: int, files: int) -> DataError:
        way_out = "Correct the record"
        if not markers:
            way_out = f"Write <{kind}> where each belongs, or set unmarked_media: first"
        elif not files:
            way_out = f"Name their column in `columns`; or if the marker is plain text, set markers: {{{kind}: null}}"
        return DataError(f"found {markers} {kind} placeholder(s) for {files} {kind}(s), expected one each. {way_out}.")


def _with_own(message: Message, columns: Mapping[Kind, list[Any]]) -> Message:
    """The message with its own files as parts: at its markers, or else in front. A column may list them too."""
    for key, kind in MEDIA_KEYS.items():
        files = references(message.get(key), key)
        if not files or all(isinstance(file, str) and file in columns[kind] for file in files):  # type: ignore[index]
            continue
        message, own = {k: v for k, v in message.items() if k != key}, [{"type": kind, kind: file} for file in files]
        bare = [part for part in media_of([message]) if part["type"] == kind and not names_a_file(part)]
        if not bare:
            (message,) = _in_front([message], own)
        elif len(bare) == len(own):
            filled = {id(part): file for part, file in zip(bare, own, strict=True)}
            message["content"] = [filled.get(id(part), part) for part in message["content"]]
        else:
            raise DataError(f"found {len(bare)} {kind} placeholder(s) in a message with {len(own)} {key}. Correct it.")
    return message


def _in_front(messages: list[Message], parts: list[dict[str, Any]]) -> list[Message]:
    """The messages with these parts at the start of the user's first."""
    index = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    content = messages[index]["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content else []
    return [*messages[:index], messages[index] | {"content": parts + content}, *messages[index + 1 :]]
