"""The parts of a message's content, as OpenAI, Anthropic, Gemini and the trainers write them."""

import reprlib
from typing import Any, NamedTuple

from oneshape.config.roles import KEYS, KINDS, RESULTS
from oneshape.core.errors import DataError
from oneshape.records.cells import as_object, as_text, is_harmless, key_name, our_keys, to_json
from oneshape.records.marks import MARKS, weight_of
from oneshape.records.notes import Notes, note_keys
from oneshape.records.tools import unpadded

MEDIA = ("image", "audio", "video")
_TYPES = {form.format(kind) for kind in ("text", *MEDIA) for form in ("{}", "input_{}", "output_{}", "{}_url")}
_FILES = ("inline_data", "file_data")
_UNTYPED = {"text", *MEDIA, *(f"{kind}_url" for kind in MEDIA), *_FILES}
_UNTYPED |= {name for name, kind in KINDS.items() if kind in ("function_call", "tool") and "_" in name}


class Parts(NamedTuple):
    """What one turn of a content holds.

    Attributes:
        replies: The tools' replies that come before it, as messages that are yet to be read.
        shown: Its text and media.
        weights: The text of each text part, with its weight if it has a mark.
        reasoning: The text of its parts of reasoning.
        calls: Its tool calls, as they came.
    """

    replies: list[dict[str, Any]]
    shown: list[dict[str, Any]]
    weights: list[tuple[str, float | None]]
    reasoning: list[str]
    calls: list[Any]

    @property
    def content(self) -> str | list[dict[str, Any]]:
        """A string, unless there are several parts or any media."""
        if len(self.shown) > 1 or (self.shown and self.shown[0]["type"] != "text"):
            return self.shown
        return self.shown[0]["text"] if self.shown else ""


def read_parts(content: Any, role: str, what: str, notes: Notes) -> list[Parts]:
    """The turns in a message of this role, which are several only if a tool replies in the middle of an answer.

    A tool's result is JSON text, unless it is nothing but parts.
    """
    items = content if isinstance(content, list) else [] if content is None else [content]
    if role == "tool" and isinstance(content, dict | list) and not (items and all(map(_is_only_a_part, items))):
        items = [to_json(unpadded(content), ensure_ascii=False, default=str)]
    elif not isinstance(content, dict | list | None):
        items = [as_text(content, what)]
    turns = [Parts([], [], [], [], [])]
    for index, item in enumerate(items):
        if isinstance(item, str):
            turns[-1].shown.append({"type": "text", "text": item})
            turns[-1].weights.append((item, None))
        elif reply := _add(turns[-1], item, f"{what}[{index}]", notes):
            if role == "assistant" and (any(turns[-1][1:]) or not turns[-1].replies):
                turns.append(Parts([], [], [], [], []))
            turns[-1].replies.append(reply)
    return turns


def _add(parts: Parts, item: Any, what: str, notes: Notes) -> dict[str, Any] | None:
    """Adds a part, and notes the keys that are left of it. A tool's reply is returned instead."""
    part = {key: value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    # Gemini's parts have no type, and are known by their one key.
    named = (
        key_name(str(part["type"])) if "type" in part else next((n for n in map(key_name, part) if n in _UNTYPED), "")
    )
    kind = KINDS.get(named) or next((kind for kind in ("text", *MEDIA) if kind in named.split("_")), named)
    if kind in MEDIA:
        parts.shown.append(part | {"type": kind})
        return None
    rest, reply = {key: value for key, value in our_keys(part, what).items() if key != "type"}, None
    if kind == "reasoning" or (kind == "text" and rest.pop("thought", None) is True):
        # What is redacted or encrypted has no text to learn.
        texts = [rest.pop(key) for key in ("reasoning_content", "content") if key in rest]
        parts.reasoning.extend(as_text(text, what) for text in texts or [""])
        rest.pop("data" if named == "redacted_thinking" else "", None)
    elif kind in ("text", "refusal") and (key := "content" if "content" in rest else kind) in rest:
        parts.shown.append({"type": "text", "text": (text := as_text(rest.pop(key), what))})
        parts.weights.append((text, weight_of(rest, None)))
        rest = {key: value for key, value in rest.items() if key not in MARKS}
    elif kind == "function_call":
        key = named if named in rest else "content" if "content" in rest and "name" not in rest else ""
        call, rest = (as_object(rest.pop(key), what, "a tool call"), rest) if key else (rest, {})
        parts.calls.append({key: rest.pop(key) for key in ("id", "tool_call_id") if key in rest} | call)
    elif kind == "tool" and named in _UNTYPED:
        reply, rest = (our_keys(rest.pop(named), what), rest) if isinstance(rest.get(named), dict) else (rest, {})
        result = reply.pop(next((key for key in RESULTS if key in reply), ""), "")
        reply = {"tool_call_id": reply.pop("id", None), **reply, "role": "tool", "content": result}
    elif named in _FILES and isinstance(rest.get(named), dict):
        file = our_keys(rest.pop(named), what)
        if (kind := str(file.pop("mime_type", "")).split("/")[0]) not in MEDIA:
            raise DataError(f"{what}: found {reprlib.repr(item)}, expected a file of the type {', '.join(MEDIA)}.")
        where = {"data": file.pop("data", None), "url": file.pop("file_uri", None)}
        beside, rest = {key: value for key, value in part.items() if key_name(key) != named}, file
        parts.shown.append({"type": kind} | {key: value for key, value in where.items() if value} | beside)
    elif named or not rest or not all(map(is_harmless, rest)):
        raise DataError(
            f"{what}: found {reprlib.repr(item)}, expected a part with text, reasoning, a tool's call or reply, or "
            "media. Correct it, or rewrite the records with transform: module:function."
        )
    note_keys(rest, notes)
    return reply


def _is_only_a_part(item: Any) -> bool:
    """Whether nothing of a tool's result is lost if it is read as a part. Data may well have a key `type`."""
    if not isinstance(item, dict) or (named := key_name(str(item.get("type")))) not in _TYPES:
        return False
    keys = {key for key, value in item.items() if value is not None} - {"type", "annotations", "cache_control"}
    texts = [item[key] for key in keys if KEYS.get(key) == "content"]
    return "text" not in named or (len(keys) == len(texts) == 1 and isinstance(texts[0], str))
