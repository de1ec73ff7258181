"""Brings messages of any layout into the one form that chat templates read."""

import reprlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from oneshape.core.errors import DataError, located, suggest
from oneshape.records.cells import as_list, as_object, as_text, is_blank, plain_name, without_nulls
from oneshape.records.marks import PIECES, pieces_of, require_known_marks, weight_of
from oneshape.records.notes import Notes
from oneshape.records.parts import MEDIA, read_parts
from oneshape.records.tools import ARGUMENTS, read_call

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content`, marks, and keys that only a template knows.

The role is system, developer, user, assistant or tool. The content is a string or, if it has several parts or any
media, a list of `{"type": "text", "text": ...}` and of parts of the type image, audio or video with their own keys.
"""


class Conversation(NamedTuple):
    """A chat, the same whichever layout and file format it came in."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    """The record's own `chat_template_kwargs`."""


MEDIA_KEYS = {kind + end: kind for kind in MEDIA for end in ("", "s", "_url", "_urls", "_path", "_paths")}
"""The keys under which a message may have files beside its content."""

_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call", "tool_calls", "tool_use"), "function_call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_result", "function_call_output"), "tool"),
}
_KEYS = {"from": "role", "value": "content", "parts": "content"}
_KEYS |= dict.fromkeys(("thinking", "reasoning"), "reasoning_content")
_PLAIN_ROLES = ("user", "assistant", "system")
_name = lru_cache(1024)(plain_name)


def read_messages(value: Any, what: str, notes: Notes | None = None) -> list[Message]:
    """The messages in a cell."""
    items = value if type(value) is list and len(value) > 1 else as_list(value, what, "a list of messages")
    messages: list[Message] = []
    for index, item in enumerate(items):
        # Most messages are as plain as this, and are spared the reading of every other form.
        if type(item) is dict and len(item) == 2:
            role, content = item.get("role"), item.get("content")
            if role is None and type(role := item.get("from")) is str:
                role, content = _ROLES.get(role), item.get("value")
            if type(content) is str and type(role) is str and role in _PLAIN_ROLES:
                messages.append({"role": role, "content": content})
                continue
        place = f"{what}[{index}]"
        _append(messages, as_object(item, place, "a message"), place, set() if notes is None else notes)
    return messages


def read_history(value: Any, notes: Notes) -> list[Message]:
    """Alpaca's earlier turns, `[[question, answer], ...]`, or messages."""
    turns = as_list(value, "history", "a list of [question, answer]")
    if not all(isinstance(turn, list | tuple) for turn in turns):
        return read_messages(turns, "history", notes)
    if any(len(turn) != 2 for turn in turns):
        raise DataError(f"history: found {reprlib.repr(turns)}, expected a list of [question, answer]. Correct it.")
    return [
        {"role": role, "content": as_text(text, "history")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def texts_of(message: Message) -> list[str]:
    """The pieces of text in a message's content."""
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]


def media_of(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """The content parts that are not text, in order."""
    for message in messages:
        if not isinstance(message["content"], str):
            yield from (part for part in message["content"] if part["type"] != "text")


def _append(messages: list[Message], item: dict[str, Any], what: str, notes: Notes) -> None:
    """Adds a message, after any replies of tools that it holds. A call of its own joins the answer before it."""
    fields = _fields(item, what)
    found = as_text(fields.pop("role"), f"{what}.role")
    if (role := _ROLES.get(_name(found))) is None:
        raise DataError(f"{what}: unknown role {found!r}. {suggest(found, _ROLES)}")
    content = fields.pop("content", None)
    given = [fields.pop(key) for key in ("tool_calls", "function_call", "tool_call") if key in fields]
    calls = [call for value in given for call in as_list(value, what, "tool calls")]
    if alone := role == "function_call":
        role = "assistant"
        if own := {key: fields.pop(key) for key in ARGUMENTS if key in fields}:
            calls.append(own | {key: fields.pop(key) for key in ("name", "call_id", "id") if key in fields})
        elif not calls:
            content, calls = None, as_list(content, what, "a tool call")
    if content is None and not calls and "reasoning_content" not in fields:
        raise DataError(f"{what}: found no content among the keys {list(item)}, expected some. Correct the message.")
    parts = read_parts(content, role, f"{what}.content", notes)
    for reply in parts.replies:
        _append(messages, reply, what, notes)
    calls = [read_call(call, what) for call in calls + parts.calls]
    if calls and role != "assistant":
        raise DataError(f"{what}: found tool calls in a {role} message, expected them from the assistant. Move them.")
    if parts.replies and not (parts.shown or parts.reasoning or calls):
        return
    message = {"role": role, "content": parts.content, **without_nulls(fields)}
    if "reasoning_content" in message or parts.reasoning:
        own_reasoning = as_text(message.get("reasoning_content", ""), f"{what}.reasoning_content")
        message["reasoning_content"] = "\n".join(filter(None, dict.fromkeys([own_reasoning, *parts.reasoning])))
    with located(what):
        require_known_marks(message)
        if pieces := pieces_of(message, parts.weights):
            message[PIECES] = pieces
    message |= {"tool_calls": calls} if calls else {}
    if alone and messages and messages[-1]["role"] == "assistant":
        message = _merged(messages.pop(), message, what)
    messages.append(message)


def _fields(item: dict[str, Any], what: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in item.items():
        name = _KEYS.get(_name(key), _name(key))
        if value is None or (name in fields and is_blank(value)):
            continue
        if not is_blank(fields.get(name)) and repr(fields[name]) != repr(value):
            raise DataError(f"{what}: found two keys for the {name} among {list(item)}, expected one. Remove one.")
        fields[name] = value
    if "role" not in fields and fields.get("type") in ("function_call", "function_call_output"):
        # The items of OpenAI's Responses API.
        names = {"type": "role"} | ({"output": "content", "call_id": "tool_call_id"} if "output" in fields else {})
        fields = {names.get(key, key): value for key, value in fields.items()}
    if "role" not in fields:
        raise DataError(f"{what}: found the keys {list(item)}, expected role and content, or from and value.")
    return fields


def _merged(answer: Message, call: Message, what: str) -> Message:
    clash = any(answer.get(key) and call.get(key) for key in ("content", "reasoning_content"))
    if clash or weight_of(answer) != weight_of(call, weight_of(answer)):
        raise DataError(
            f"{what}: this call and the answer before it are one turn, but each has its own text or weight. "
            "Make them one message with tool_calls."
        )
    merged = {key: value for key, value in call.items() if weight_of({key: value}, None) is None} | answer
    merged |= {key: call[key] for key in ("content", "reasoning_content") if call.get(key)}
    return merged | {"tool_calls": [*answer.get("tool_calls", ()), *call.get("tool_calls", ())]}
