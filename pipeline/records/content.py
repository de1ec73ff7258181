"""A record of any layout in one of five forms, which owe nothing to the file format or the tokenizer."""

import json
import os
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.collators.errors import DataError
from oneshape.collators.inputs import IGNORE, token_fields, token_ids
from oneshape.config.roles import MEDIA_ROLES
from oneshape.records.cells import as_object, as_structure, as_text, is_blank, unwrapped, without_nulls
from oneshape.records.conversation import (
    Conversation,
    Message,
    holds_messages,
    read_history,
    read_messages,
    read_tools,
)


class Document(NamedTuple):
    """Plain text."""

    text: str


class Tokens(NamedTuple):
    """Ids that are taken as they are, of one sequence or of a pair."""

    columns: dict[str, np.ndarray]
    padded: dict[str, Any] | None = None
    """The lists as they came, if they have an attention mask. A field of tokens is as long as these."""


class Completion(NamedTuple):
    """A prompt, and its completion if it has one, that no template formats."""

    prompt: str
    completion: str | None


class Chat(NamedTuple):
    """A conversation whose messages before `first_answer` are a prompt, with no loss even if the assistant's."""

    conversation: Conversation
    first_answer: int = 0


class Pair(NamedTuple):
    """Two answers, each with the prompt that they share."""

    chosen: Chat | Completion
    rejected: Chat | Completion


Content = Document | Tokens | Completion | Chat | Pair


def read_content(layout: str, fields: dict[str, Any], *, as_chat: bool | None = None, target: bool = False) -> Content:
    """The content of a record, from what `Recogniser` found. With `target`, labels need not match the ids' length."""
    if layout == "text":
        return Document(as_text(fields["text"], "text", numbers=False))
    if layout in ("tokens", "token_pair"):
        return _tokens(fields, target)
    if layout == "pair":
        return _pair(fields, as_chat)
    if layout == "messages":
        return Chat(_conversation(fields, read_messages(fields["messages"], "messages")))
    answer = _text_or_messages(fields["completion"], "completion") if "completion" in fields else None
    prompt = _prompt(fields)
    (content,) = _answered(fields, prompt, [answer], as_chat)
    if isinstance(content, Chat) and isinstance(prompt, str) and answer is not None:
        # The answers in `history` are the earlier turns of a chat, not part of a prompt.
        return Chat(content.conversation)
    return content


def content_key(content: Content) -> int:
    """A 63-bit hash of the content."""
    if isinstance(content, Tokens):
        data = b"".join(ids.astype("<i4").tobytes() for name, ids in content.columns.items() if "input_ids" in name)
        return xxhash.xxh3_64_intdigest(data) >> 1
    text = content.text if isinstance(content, Document) else _JSON.encode(content)
    try:
        return xxhash.xxh3_64_intdigest(text.encode()) >> 1
    except UnicodeEncodeError as error:
        found = text[error.start]
        raise DataError(f"found {found!a}, which is half of a character, expected whole ones. Remove it.") from None


def _hashable(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tobytes()
    return xxhash.xxh3_64_hexdigest(value) if isinstance(value, bytes) else str(value)


_JSON = json.JSONEncoder(ensure_ascii=False, sort_keys=True, check_circular=False, default=_hashable)


def _tokens(fields: dict[str, Any], target: bool) -> Tokens:
    lists = {
        role: as_structure(value, role, "a list of whole numbers")
        for role, value in fields.items()
        if role not in MEDIA_ROLES
    }
    padded = dict(lists) if any(role.endswith("attention_mask") for role in lists) else None
    if "input_ids" in lists:
        if target and lists.get("labels") is not None:
            labels = token_ids(lists.pop("labels"), "labels", labels=True)
            if token_ids(lists["input_ids"], "input_ids").shape != labels.shape or IGNORE not in labels[:1]:
                return Tokens(token_fields(lists) | {"labels": labels}, padded)
            lists["labels"] = labels
        return Tokens(token_fields(lists), padded)
    columns: dict[str, np.ndarray] = {}
    for side in ("chosen_", "rejected_"):
        if "prompt_ids" in lists:
            prompt, answer = (token_ids(lists[role], role) for role in ("prompt_ids", f"{side}ids"))
            lists[f"{side}input_ids"] = np.concatenate([prompt, answer])
            lists[f"{side}labels"] = np.concatenate([np.full_like(prompt, IGNORE), answer])
        columns |= {side + name: ids for name, ids in token_fields(lists, side).items()}
    return Tokens(columns, padded)


def _text_or_messages(value: Any, what: str) -> str | list[Message]:
    return read_messages(value, what) if holds_messages(value, what) else as_text(value, what)


def _prompt(fields: dict[str, Any]) -> str | list[Message] | None:
    """The prompt, with any `input` on a line below it."""
    role = next((role for role in ("messages", "instruction", "prompt", "input") if role in fields), None)
    if role is None:
        return None
    prompt = (read_messages if role == "messages" else _text_or_messages)(fields[role], role)
    if role != "input" and isinstance(prompt, str) and "input" in fields:
        extra = "" if unwrapped(fields["input"], "input") == [] else as_text(fields["input"], "input")
        return f"{prompt}\n{extra}" if extra.strip() else prompt
    return prompt


def _answered(
    fields: dict[str, Any], prompt: Any, answers: list[str | list[Message] | None], as_chat: bool | None
) -> list[Chat | Completion]:
    """The prompt with each of the answers."""
    context = [role for role in ("system", "history", "tools") if not is_blank(fields.get(role))]
    if not any(isinstance(part, list) for part in (prompt, *answers)):
        if as_chat is False and context:
            raise DataError(
                f"found a {context[0]} column, which only a chat has a place for, but as_chat is false. "
                f"Set as_chat: true, or leave it out with columns: {{{context[0]}: null}}."
            )
        # An empty cell counts here, so that the records of one table are all treated alike.
        implied = any(role in fields for role in ("instruction", "system", "history", "tools"))
        if not (implied if as_chat is None else as_chat):
            return [Completion(prompt, answer) for answer in answers]  # type: ignore[arg-type]
    asked = _conversation(fields, _as_messages(prompt, "user"))
    return [
        Chat(asked._replace(messages=asked.messages + _as_messages(answer, "assistant")), len(asked.messages))
        for answer in answers
    ]


def _as_messages(value: str | list[Message] | None, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


def _conversation(fields: dict[str, Any], messages: list[Message]) -> Conversation:
    if not messages:
        raise DataError("found no message, expected at least one. Remove the record.")
    if not is_blank(fields.get("history")):
        opening = int(messages[0]["role"] == "system")
        messages = messages[:opening] + read_history(fields["history"]) + messages[opening:]
    if not is_blank(fields.get("system")):
        system = {"role": "system", "content": as_text(fields["system"], "system")}
        if messages[0]["role"] != "system":
            messages = [system, *messages]
        elif messages[0]["content"] != system["content"]:
            raise DataError(
                "found a system column and a different system message, expected one of them. "
                "Leave the column out with columns: {system: null}."
            )
    variables = fields.get("chat_template_kwargs")
    variables = {} if is_blank(variables) else without_nulls(as_object(variables, "chat_template_kwargs", "an object"))
    return Conversation(messages, read_tools(fields["tools"]) if "tools" in fields else [], variables)


def _pair(fields: dict[str, Any], as_chat: bool | None) -> Pair:
    chosen, rejected = (_text_or_messages(fields[side], side) for side in ("chosen", "rejected"))
    prompt: str | list[Message] | None
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen and chosen[0]["role"] != "assistant":
        # Each side is a whole chat. A prompt column beside them only repeats its beginning.
        shared = _shared_messages(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif (prompt := _prompt(fields)) is None:
        if not (isinstance(chosen, str) and isinstance(rejected, str)):
            raise DataError("found two answers but no prompt. Name its column, as in columns: {prompt: question}.")
        shared = _shared_text(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    elif "messages" in fields and prompt and prompt[-1]["role"] == "assistant":  # type: ignore[index]
        raise DataError(
            "the messages end with an answer, expected the prompt of chosen and rejected. "
            "Name the prompt's column, as in columns: {prompt: question, messages: null}."
        )
    return Pair(*_answered(fields, prompt, [chosen, rejected], as_chat))


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """How many messages come before the first answer in which two chats differ."""
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest - 1)
    if shared < 1 or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise DataError(
            f"chosen and rejected part at message {max(shared, 0)}, expected one prompt and then an assistant's "
            "message in each. Correct or remove the pair."
        )
    return shared


def _shared_text(chosen: str, rejected: str) -> int:
    """The length of the prompt that two whole texts begin with: up to the last `Assistant:`, or else in whole words."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    turn = "\n\nAssistant:"
    if turn in common:
        return common.rindex(turn) + len(turn)
    if not common:
        raise DataError("chosen and rejected begin differently, and there is no prompt. Name its column in `columns`.")
    space = max(common.rfind(" "), common.rfind("\n") + 1)
    return space if space > 0 else len(common)
