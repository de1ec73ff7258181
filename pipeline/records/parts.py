"""The parts of a message's content, as OpenAI, Anthropic, Gemini and the trainers write them."""

import reprlib
from typing import Any, NamedTuple

from oneshape.core.errors import DataError
from oneshape.records.cells import as_text, plain_name, to_json
from oneshape.records.marks import MARKS, require_known_marks, weight_of
from oneshape.records.notes import KEY, Notes
from oneshape.records.tools import unpadded

MEDIA = ("image", "audio", "video")
_TEXT_KEYS = ("text", "value", "content")
_OF_TEXT = {"type", "thought", *_TEXT_KEYS, *MARKS}
_TYPES = {form.format(kind) for kind in ("text", *MEDIA) for form in ("{}", "input_{}", "output_{}", "{}_url")}
_CALLS = ("tool_use", "tool_call", "function_call", "functioncall")
_REPLIES = ("tool_result", "function_response", "functionresponse")
_FILES = ("inline_data", "inlinedata", "file_data", "filedata")
_UNTYPED = {"text", *MEDIA, *(f"{kind}_url" for kind in MEDIA), *_CALLS, *_REPLIES, *_FILES}


class Parts(NamedTuple):
    """What a content holds.

    Attributes:
        shown: Its text and media.
        weights: The text of each text part, with its weight if it has a mark.
        reasoning: The text of its parts of reasoning.
        calls: Its tool calls, as they came.
        replies: Tools' replies, as messages that are yet to be read.
    """

    shown: list[dict[str, Any]]
    weights: list[tuple[str, float | None]]
    reasoning: list[str]
    calls: list[Any]
    replies: list[dict[str, Any]]

    @property
    def content(self) -> str | list[dict[str, Any]]:
        """A string, unless there are several parts or any media."""
        if len(self.shown) > 1 or (self.shown and self.shown[0]["type"] != "text"):
            return self.shown
        return self.shown[0]["text"] if self.shown else ""


def read_parts(content: Any, role: str, what: str, notes: Notes) -> Parts:
    """The parts of a message of this role. A tool's result is JSON text, unless it is nothing but parts."""
    items = content if isinstance(content, list) else [] if content is None else [content]
    if role == "tool" and isinstance(content, dict | list) and not (items and all(map(_is_only_a_part, items))):
        items = [to_json(unpadded(content), ensure_ascii=False, default=str)]
    elif not isinstance(content, dict | list | None):
        items = [as_text(content, what)]
    parts = Parts([], [], [], [], [])
    for index, item in enumerate(items):
        _add(parts, {"text": item} if isinstance(item, str) else item, f"{what}[{index}]", notes)
    return parts


def _add(parts: Parts, item: Any, what: str, notes: Notes) -> None:
    part = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    # Gemini's parts have no type, and are known by their one key.
    names = {plain_name(key): value for key, value in part.items()}
    named = plain_name(part["type"]) if "type" in part else next((n for n in names if n in _UNTYPED), "")
    kind = next((kind for kind in ("text", *MEDIA) if kind in named.split("_")), None)
    inner = names[named] if isinstance(names.get(named), dict) else part
    if named in ("thinking", "reasoning", "reasoning_text") or (kind == "text" and part.get("thought") is True):
        parts.reasoning.append(_text(part, ("thinking", "reasoning", *_TEXT_KEYS), what))
    elif kind == "text":
        require_known_marks(names)
        parts.shown.append({"type": "text", "text": (text := _text(part, _TEXT_KEYS, what))})
        parts.weights.append((text, weight_of(names, None)))
        notes.update(KEY + name for name in names if name not in _OF_TEXT)
    elif kind is not None:
        parts.shown.append(part | {"type": kind})
    elif named in _CALLS:
        parts.calls.append(inner)
    elif named in _REPLIES:
        reply = {"role": "tool", "content": inner.get("response", inner.get("content", "")), "name": inner.get("name")}
        parts.replies.append(reply | {"tool_call_id": inner.get("tool_use_id", inner.get("id"))})
    elif named in _FILES and (kind := str(inner.get("mimeType") or inner.get("mime_type")).split("/")[0]) in MEDIA:
        where = {"data": inner.get("data"), "url": inner.get("fileUri") or inner.get("file_uri")}
        rest = {key: value for key, value in part.items() if value is not inner}
        parts.shown.append({"type": kind} | {key: value for key, value in where.items() if value} | rest)
    else:
        raise DataError(f"{what}: found {reprlib.repr(item)}, expected a part of the type text, {', '.join(MEDIA)}.")


def _text(part: dict[str, Any], keys: tuple[str, ...], what: str) -> str:
    found = [as_text(part[key], f"{what}.{key}") for key in keys if key in part]
    if not found or len(set(filter(None, found))) > 1:
        raise DataError(f"{what}: found {reprlib.repr(part)}, expected its text under one of {', '.join(keys)}.")
    return max(found)


def _is_only_a_part(item: Any) -> bool:
    """Whether nothing of a tool's result is lost if it is read as a part. Data may well have a key `type`."""
    if not isinstance(item, dict) or (named := plain_name(item.get("type"))) not in _TYPES:
        return False
    keys = {key for key, value in item.items() if value is not None} - {"type", "annotations", "cache_control"}
    return "text" not in named or (len(keys) == 1 and keys <= {*_TEXT_KEYS} and isinstance(item[keys.pop()], str))
