"""Brings the messages of OpenAI's and ShareGPT's layouts into the one form that chat templates read."""

import json
import reprlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from oneshape.collators.errors import DataError, suggest
from oneshape.records.cells import as_list, as_object, as_structure, as_text, plain_name, unwrapped, without_nulls

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content`, `weight` and keys that only a template knows.

The role is system, developer, user, assistant or tool. The content is a string or, if it has several parts or any
media, a list of `{"type": "text", "text": ...}` and of parts of the type image, audio or video with their own keys.
"""


class Conversation(NamedTuple):
    """A chat, the same whichever layout and file format it came in."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    """The record's own `chat_template_kwargs`."""


_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_KEYS = {"from": "role", "value": "content", "thinking": "reasoning_content", "reasoning": "reasoning_content"}
_MEDIA = ("image", "audio", "video")
_name = lru_cache(1024)(plain_name)


def read_messages(value: Any, what: str) -> list[Message]:
    """The messages in a cell."""
    items = as_list(value, what, "a list of messages")
    if all(map(_is_canonical, items)):
        return [{"role": item["role"], "content": item["content"]} for item in items]
    items = [as_object(item, f"{what}[{index}]", "a message") for index, item in enumerate(items)]
    # Only a table gives a user's message a null for calls, and then the nulls among arguments are its doing too.
    padded = any(item.get("tool_calls", ()) is None and item.get("role") != "assistant" for item in items)
    return [_message(item, f"{what}[{index}]", padded) for index, item in enumerate(items)]


def holds_messages(value: Any, what: str) -> bool:
    """Whether a cell that may be text or messages is messages. An answer that happens to be other JSON is text."""
    value = unwrapped(value, what)
    if not isinstance(value, str):
        return isinstance(value, list | tuple | dict)
    if not value.lstrip().startswith(("[", "{")):
        return False
    try:
        read_messages(value, what)
    except DataError:
        return False
    return bool(json.loads(value))


def read_history(value: Any) -> list[Message]:
    """Alpaca's earlier turns, `[[question, answer], ...]`, or messages."""
    turns = as_list(value, "history", "a list of [question, answer]")
    if not all(isinstance(turn, list | tuple) for turn in turns):
        return read_messages(turns, "history")
    if any(len(turn) != 2 for turn in turns):
        raise DataError(f"history: found {reprlib.repr(turns)}, expected a list of [question, answer]. Correct it.")
    return [
        {"role": role, "content": as_text(text, "history")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Each tool as `{"type": "function", "function": schema}`."""
    tools = [as_object(tool, "tools", "a tool's schema") for tool in as_list(value, "tools", "a list of tools")]
    tools = without_nulls(tools, keep=("default", "const"))
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def texts_of(message: Message) -> list[str]:
    """The pieces of text in a message's content."""
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]


def media_of(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """The content parts that are not text, in order."""
    for message in messages:
        if not isinstance(message["content"], str):
            yield from (part for part in message["content"] if part["type"] != "text")


def _is_canonical(item: Any) -> bool:
    """Most messages are, and are spared the reading of every other form."""
    plain = type(item) is dict and len(item) == 2 and type(item.get("content")) is str
    return plain and item.get("role") in ("user", "assistant", "system")


def _message(item: dict[str, Any], what: str, padded: bool) -> Message:
    fields = {_KEYS.get(_name(key), _name(key)): value for key, value in item.items() if value is not None}
    if "role" not in fields:
        raise DataError(f"{what}: found the keys {list(item)}, expected role and content, or from and value.")
    found = as_text(fields.pop("role"), f"{what}.role")
    if (role := _ROLES.get(_name(found))) is None:
        raise DataError(f"{what}: unknown role {found!r}. {suggest(found, _ROLES)}")
    content = fields.pop("content", None)
    given = [fields.pop(key) for key in ("tool_calls", "function_call") if key in fields]
    calls = [call for value in given for call in as_list(value, what, "tool calls")]
    if role == "function_call":
        role, content, calls = "assistant", None, calls or as_list(content, what, "a tool call")
    calls = [_call(call, what, padded) for call in calls]
    if calls and role != "assistant":
        raise DataError(f"{what}: found tool calls in a {role} message, expected them from the assistant. Move them.")
    if content is None and not calls and "reasoning_content" not in fields:
        raise DataError(f"{what}: found no content among the keys {list(item)}, expected some. Correct the message.")
    message = {"role": role, "content": _content(content, role, what), **without_nulls(fields)}
    if "reasoning_content" in message:
        message["reasoning_content"] = as_text(message["reasoning_content"], f"{what}.reasoning_content")
    weight = message.get("weight", 1)
    if not isinstance(weight, int | float) or not 0 <= weight < 1e38:
        raise DataError(f"{what}.weight: found {weight!r}, expected 0 for no loss, or a number above 0.")
    return message | {"tool_calls": calls} if calls else message


def _content(content: Any, role: str, what: str) -> str | list[dict[str, Any]]:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and isinstance(content, dict | list) and not (parts and all(map(_kind, parts))):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, dict | list):
        return as_text(content, f"{what}.content")
    parts = [_part(part, f"{what}.content[{index}]") for index, part in enumerate(parts)]
    if len(parts) > 1 or (parts and parts[0]["type"] != "text"):
        return parts
    return parts[0]["text"] if parts else ""


def _kind(part: Any) -> str | None:
    """text, image, audio or video, also for OpenAI's `image_url`, `input_audio` and the like."""
    words = plain_name(part.get("type")).split("_") if isinstance(part, dict) else ()
    return next((kind for kind in ("text", *_MEDIA) if kind in words), None)


def _part(part: Any, what: str) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if (kind := _kind(part)) is None:
        raise DataError(f"{what}: found {reprlib.repr(part)}, expected a part of the type text, {', '.join(_MEDIA)}.")
    if kind == "text":
        return {"type": "text", "text": as_text(part.get("text"), f"{what}.text")}
    return {key: value for key, value in part.items() if value is not None} | {"type": kind}


def _call(call: Any, what: str, padded: bool) -> dict[str, Any]:
    call = as_object(call, what, "a tool call")
    function = as_object(call.get("function") or call, what, "a tool call")
    if not isinstance(function.get("name"), str):
        raise DataError(f"{what}: found the tool call {reprlib.repr(call)}, expected one with a name and arguments.")
    arguments: Any = next((function[key] for key in ("arguments", "parameters") if function.get(key) is not None), {})
    if isinstance(arguments, dict):
        arguments = without_nulls(arguments) if padded else arguments
    else:
        # OpenAI gives them as JSON in a string, which most templates would put in quotes a second time.
        arguments = as_structure(arguments, f"{what}: the arguments of {function['name']}", "an object")
    identifier = {} if call.get("id") is None else {"id": call["id"]}
    body = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return {**identifier, "type": "function", "function": body}
