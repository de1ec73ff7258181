"""Brings messages of any form into the one form that chat templates read."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from oneshape.config.roles import ARGUMENTS, COLUMN_ROLES, KEYS, KINDS, RESULTS
from oneshape.core.errors import DataError, located, suggest
from oneshape.records.cells import as_list, as_object, as_text, is_blank, key_name, our_keys, plain_name, without_nulls
from oneshape.records.marks import DETAILS, MARKS, PIECES, pieces_of, weight_of
from oneshape.records.notes import KEY, Notes, note_keys
from oneshape.records.parts import MEDIA, Parts, read_parts
from oneshape.records.tools import read_call, unpadded

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content`, marks, and keys that only a template knows.

The role is system, developer, user, assistant or tool. The content is a string or, if it has several parts or any
media, a list of `{"type": "text", "text": ...}` and of parts of the type image, audio or video with their own keys.
"""


class Conversation(NamedTuple):
    """A chat, the same whichever record type and file format it came in."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    """The record's own `chat_template_kwargs`, and its `documents`."""


MEDIA_KEYS = {kind + end: kind for kind in MEDIA for end in ("", "s", "_url", "_urls", "_path", "_paths")}
"""The keys under which a message may have files beside its content."""

_PLAIN_ROLES = ("user", "assistant", "system", "tool")
_SPEAKERS = {"prompt": "user", "instruction": "user", "input": "user", "completion": "assistant"}


def read_messages(value: Any, what: str, notes: Notes | None = None, left_out: Collection[str] = ()) -> list[Message]:
    """The messages in a cell, without the keys that are `left_out`.

    The blocks of one answer become one message, and the replies of tools follow it in the order of its calls.
    """
    items = value if type(value) is list and len(value) > 1 else as_list(value, what, "a list of messages")
    messages: list[Message] = []
    plain, notes = True, set() if notes is None else notes
    for index, item in enumerate(items):
        # Most messages are as plain as this, and are spared the reading of every other form.
        if type(item) is dict and len(item) == 2 and (plain or not (messages and _only_thinks(messages[-1]))):
            role, content = item.get("role"), item.get("content")
            if role is None and type(role := item.get("from")) is str:
                role, content = KINDS.get(role), item.get("value")
            if type(content) is str and type(role) is str and role in _PLAIN_ROLES:
                messages.append({"role": role, "content": content})
                continue
        place, plain, chat = f"{what}[{index}]", False, what in ("messages", "history")
        if chat and isinstance(item, list | tuple) and len(item) == 2:
            item = {"user": as_text(item[0], place), "assistant": as_text(item[1], place)}
        item = as_object(item, place, "a message")
        if left_out:
            item = {k: v for k, v in item.items() if (n := key_name(k)) not in left_out and KEYS.get(n) not in left_out}
        # Gemini's API takes a message with no role for the user's.
        fields = ({"role": "user"} if item.keys() == {"parts"} and not index else {}) | our_keys(item, place)
        for each in _exchange(fields) if chat and "role" not in fields else [fields]:
            _append(messages, each, place, notes)
    if not plain:
        if any(message["role"] == "pretrain" for message in messages) and (len(messages), what) != (1, "messages"):
            raise DataError(f"{what}: found the role pretrain in a chat, expected it alone. Give it its own record.")
        _match_replies(messages, what, notes)
    return messages


def texts_of(message: Message) -> list[str]:
    """The pieces of text in a message's content."""
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]


def media_of(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """The content parts that are not text, in order."""
    for message in messages:
        if not isinstance(message["content"], str):
            yield from (part for part in message["content"] if part["type"] != "text")


def _exchange(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """The messages of a turn such as `{human, assistant}`, whose other keys are the answer's. Else the turn itself."""
    roles = {key: KINDS.get(key) or _SPEAKERS.get(COLUMN_ROLES.get(key, "")) for key in turn if key != "model"}
    keys = {role: key for key, role in reversed(roles.items())}
    if "user" not in keys or "assistant" not in keys or "content" in turn:
        return [turn]
    said = [{"role": role, "content": turn.pop(keys[role])} for role in ("system", "user", "assistant") if role in keys]
    return [each for each in said[:-1] if each["role"] == "user" or each["content"]] + [turn | said[-1]]


def _append(messages: list[Message], fields: dict[str, Any], what: str, notes: Notes) -> None:
    """Adds the turns of a message, and the replies of tools that it holds."""
    given = list(fields)
    role, block = _role(fields, what, notes)
    content = fields.pop("content", None)
    listed = [fields.pop(key) for key in ("tool_calls", "function_call", "tool_call") if key in fields]
    calls = [call for value in listed for call in as_list(value, what, "tool calls")]
    if role == "function_call":
        if own := {key: fields.pop(key) for key in ARGUMENTS if key in fields}:
            calls.append(own | {key: fields.pop(key) for key in ("name", "tool_call_id", "id") if key in fields})
        elif not calls:
            content, calls = None, as_list(content, what, "a tool call")
            ids = {"tool_call_id": fields.pop("tool_call_id")} if len(calls) == 1 and "tool_call_id" in fields else {}
            calls = [ids | as_object(call, what, "a tool call") for call in calls]
    elif role == "reasoning":
        thoughts = _items(fields.pop("summary", None) if is_blank(content) else content) or [""]
        content = [{**(each if isinstance(each, dict) else {"text": each}), "type": "reasoning"} for each in thoughts]
    elif role == "tool":
        # A template may write a reply that is an object in its own way, so `response` stays beside its text.
        content = next((fields[key] for key in RESULTS if key in fields), None) if content is None else content
        note_keys({key: found for key in RESULTS if (found := fields.get(key, content)) is not content}, notes)
        fields = {
            key: value
            for key, value in fields.items()
            if key not in RESULTS or (key == "response" and isinstance(value, dict))
        }
    elif is_blank(content) and not is_blank(fields.get("refusal")):
        content = fields.pop("refusal")
    role = "assistant" if role in ("function_call", "reasoning") else role
    if replies := as_list(fields.pop("tool_responses", None), what, "the replies of tools"):
        # Gemma 4 has the calls, their replies and the answer that follows them in one message.
        made = [{"type": "tool_call", "content": call} for call in calls]
        replies = [as_object(reply, what, "a tool's reply") for reply in replies]
        made += [{"tool_response": {"content": reply.get("response")} | reply} for reply in replies]
        content, calls = made + _items(content), []
    if content is None and not calls and fields.keys().isdisjoint(("reasoning_content", "function_calls")):
        raise DataError(f"{what}: found no content among the keys {given}, expected some. Correct the message.")
    turns = read_parts(content, role, f"{what}.content", notes)
    turns[-1].calls[:0] = calls
    if "reasoning_content" in fields:
        turns[0].reasoning.insert(0, as_text(fields.pop("reasoning_content"), f"{what}.reasoning_content"))
    fields = {key: (unpadded if key == "response" else without_nulls)(value) for key, value in fields.items()}
    fields = {key: value for key, value in fields.items() if not isinstance(value, dict) or value}
    for parts in turns:
        for reply in parts.replies:
            _append(messages, our_keys(reply, what), what, notes)
        has_none = not (parts.content or parts.calls or any(parts.reasoning))
        if has_none and (parts.replies or len(turns) > 1 or (parts.reasoning and not parts.shown)):
            note_keys({key: value for key, value in fields.items() if key not in MARKS}, notes)
            continue
        message = _message(role, parts, fields, what, notes)
        joins = role == "assistant" and messages and _continues(messages[-1], message, block)
        messages.append(_merged(messages.pop(), message, what) if joins else message)


def _role(fields: dict[str, Any], what: str, notes: Notes) -> tuple[str, bool]:
    """Takes the keys that say what a message is. Returns one of `KINDS`, and whether it is only a block of a turn."""
    author = our_keys(fields["author"], what) if isinstance(fields.get("author"), dict) else {}
    if "role" in author and fields.keys().isdisjoint(author):
        del fields["author"]
        fields |= author
    typed = key_name(fields["type"]) if isinstance(fields.get("type"), str) else ""
    if KINDS.get(typed) in ("reasoning", "function_call", "tool") or (typed in KINDS and "role" not in fields):
        fields["role"] = fields.pop("type")
    elif typed in ("message", "text"):
        del fields["type"]
    if "role" not in fields:
        raise DataError(
            f"{what}: found the keys {list(fields)}, expected role and content, or from and value. Correct it, or "
            "rewrite the records with transform: module:function."
        )
    found = as_text(fields.pop("role"), f"{what}.role")
    if found.startswith("functions."):
        fields["name"], found = found, "tool"
    if (role := KINDS.get(plain_name(found)) or KINDS.get(key_name(found))) is None:
        raise DataError(
            f"{what}: unknown role {found!r}. {suggest(found, KINDS)} To rename it, use transform: module:function."
        )
    # Harmony says by a channel and a recipient what a message is.
    channel = fields.pop("channel") if fields.get("channel") in ("analysis", "commentary", "final") else None
    if fields.get("recipient") in ("all", "user", "assistant", ""):
        del fields["recipient"]
    if role == "assistant" and "recipient" in fields:
        recipient = as_text(fields.pop("recipient"), f"{what}.recipient")
        *_, parts = read_parts(fields.pop("content", None), role, f"{what}.content", notes)
        call = {"name": recipient.removeprefix("functions."), "arguments": as_text(parts.content, f"{what}.content")}
        role, fields["content"] = "function_call", [*parts.calls, call]
    elif role == "assistant" and channel == "analysis":
        role = "reasoning"
    if role in ("function_call", "tool"):
        fields.pop("content_type", None)
        fields |= {"name": fields["name"].removeprefix("functions.")} if isinstance(fields.get("name"), str) else {}
    return role, bool(channel) or typed == "message" or role in ("function_call", "reasoning")


def _items(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [] if is_blank(content) else [content]


def _message(role: str, parts: Parts, fields: dict[str, Any], what: str, notes: Notes) -> Message:
    if role != "assistant" and (parts.calls or any(parts.reasoning)):
        found = "tool calls" if parts.calls else "reasoning"
        raise DataError(f"{what}: found {found} in a {role} message, expected that from the assistant. Move it.")
    message = {"role": role, "content": parts.content, **fields}
    if any(parts.reasoning) or (parts.reasoning and role == "assistant"):
        message["reasoning_content"] = "\n".join(filter(None, dict.fromkeys(parts.reasoning)))
    with located(what):
        if pieces := pieces_of(message, parts.weights):
            message[PIECES] = pieces
    return message | ({"tool_calls": [read_call(call, what, notes) for call in parts.calls]} if parts.calls else {})


def _only_thinks(message: Message) -> bool:
    return bool(message.get("reasoning_content")) and not message["content"] and "tool_calls" not in message


def _continues(answer: Message, message: Message, block: bool) -> bool:
    """Whether an assistant's message is the rest of the one before it."""
    same = any(message.get(key) and message[key] == answer.get(key) for key in ("id", "message_id"))
    only_calls = "tool_calls" in message and not message["content"]
    return answer["role"] == "assistant" and (block or same or only_calls or _only_thinks(answer))


def _merged(answer: Message, block: Message, what: str) -> Message:
    weight, both = weight_of(answer, None if _only_thinks(answer) else 1), answer["content"] and block["content"]
    if weight not in (None, weight_of(block, weight)) or (both and {PIECES, *DETAILS} & {*answer, *block}):
        raise DataError(
            f"{what}: this message and the answer before it are one turn, but each has its own loss marks. "
            "Make them one message."
        )
    merged = {key: value for key, value in block.items() if weight is None or key not in MARKS} | answer
    texts = [each["content"] for each in (answer, block)]
    parts = [[{"type": "text", "text": text}] if isinstance(text, str) else text for text in texts]
    merged["content"] = parts[0] + parts[1] if both else texts[0] or texts[1]
    if thoughts := [text for each in (answer, block) if (text := each.get("reasoning_content"))]:
        merged["reasoning_content"] = "\n".join(thoughts)
    calls = [*answer.get("tool_calls", ()), *block.get("tool_calls", ())]
    return merged | ({"tool_calls": calls} if calls else {})


def _match_replies(messages: list[Message], what: str, notes: Notes) -> None:
    """Sorts the replies to each answer's calls, in place. Most templates tie a reply to its call only by its place."""
    earlier: list[str] = []
    for role, run in groupby(range(len(messages)), lambda index: messages[index]["role"]):
        places = list(run)
        if role != "tool":
            earlier += [str(call["id"]) for at in places for call in messages[at].get("tool_calls", ()) if "id" in call]
            continue
        calls = messages[places[0] - 1].get("tool_calls", []) if places[0] else []
        ids, names = [str(call.get("id", "")) for call in calls], [call["function"]["name"] for call in calls]
        replies, answered = [messages[at] for at in places], dict[int, int]()
        # A reply that names its call comes first, so that one that does not cannot take that call.
        for number, reply in sorted(enumerate(replies), key=lambda item: "tool_call_id" not in item[1]):
            own = str(reply.get("tool_call_id", reply.get("id", "")))
            found = [at for at, each in enumerate(ids) if own and each == own]
            if not found and own and "tool_call_id" in reply and (any(ids) or own in earlier):
                raise DataError(
                    f"{what}: found a reply to the call {own!r}, expected one to a call of the answer just before it "
                    f"({', '.join(ids) or 'which has none'}). Correct its id, or move it."
                )
            if calls and reply.get("name") not in (None, "", *([names[at] for at in found] or names)):
                notes.add(KEY + "name")
            found = found or [at for at, name in enumerate(names) if name == reply.get("name")] or [*range(len(calls))]
            answered[number] = next((at for at in found if at not in answered.values()), max(found, default=0))
        order = sorted(range(len(replies)), key=lambda number: (answered[number], number))
        if any(answered[number] != min(at, len(calls) - 1) for at, number in enumerate(order)) and calls:
            raise DataError(
                f"{what}: found {len(replies)} replies to the calls {', '.join(ids if any(ids) else names)}, "
                "expected one to each, so that none is taken for another's. Add or remove a reply."
            )
        messages[places[0] : places[-1] + 1] = [replies[number] for number in order]
