"""From a record to its content, with a note of whatever goes unused."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneshape.collators.inputs import IGNORE, token_fields, token_ids
from oneshape.config.roles import COLUMN_ROLES, MEDIA_ROLES
from oneshape.core.errors import DataError
from oneshape.records import unused
from oneshape.records.answers import SEVERAL, listed, read_choices
from oneshape.records.cells import (
    as_list,
    as_object,
    as_structure,
    as_text,
    is_blank,
    plain_name,
    unwrapped,
    without_nulls,
)
from oneshape.records.content import Answers, Chat, Completion, Content, Document, Pair, TokenIds
from oneshape.records.conversation import Conversation, Message, read_messages, texts_of
from oneshape.records.marks import has_loss, with_marks
from oneshape.records.notes import COLUMN, NO_CONTENT, TYPE, EmptyError, Notes, note_keys
from oneshape.records.record_types import OF_CHATS, Match, is_empty
from oneshape.records.tools import read_tools, remove_padding

Said = str | list[Message]
PROMPTED = ("alpaca", "completion", "pair", *SEVERAL)
_NAMES = {"completion": "prompt and completion", "alpaca": "Alpaca", "tokens": "token ids", "token_pair": "pair of ids"}
_JOINS = {None: " in the chat template", "\n": " joined by a line break", "": " joined as they stand"}
_PROMPTS = ("messages", "instruction", "prompt", "input")


def read_content(
    record: Mapping[str, Any],
    match: Match,
    notes: Notes,
    *,
    as_chat: bool | None = None,
    join: str | None = None,
    target: bool = False,
    prompts: bool = False,
) -> Content:
    """The content of a record.

    Args:
        record: Its cells.
        match: What `Recogniser` found.
        notes: Gets those of the record.
        as_chat: The source's key.
        join: What comes between a prompt and an answer that are strings: a line break, nothing, or with None the
            chat template.
        target: Whether labels need not match the ids' length.
        prompts: Whether only its prompt is wanted.
    """
    if is_empty(record, match):
        unused.require_no_prose(record, match)
        raise EmptyError(NO_CONTENT)
    match = unused.with_verdicts(record, match) if match.watched else match
    notes |= match.unused
    fields, name = {role: record[column] for role, column in match.columns.items()}, _NAMES.get(match.type, match.type)
    content: Content
    if match.type == "text":
        content = Document(as_text(fields["text"], "text", numbers=False))
        notes |= unused.beside_text(record, match.watched, content.text)
    elif match.type in ("tokens", "token_pair"):
        content = _read_ids(fields, target)
        if match.watched:
            lengths = [len(ids) for key, ids in content.columns.items() if key.endswith("input_ids")]
            notes |= unused.beside_ids({column: record[column] for column in match.watched}, (), max(lengths))
    else:
        reader = _Reader(fields, match, notes, as_chat, join)
        content = reader.read()
        if isinstance(content, Chat) and not prompts and len(content.conversation.messages[-1]) > 2:
            answers = [each for each in content.conversation.messages if each["role"] == "assistant"]
            if answers and not any(map(has_loss, answers)):
                raise EmptyError("no answer with a loss")
        if match.watched or reader.passed or reader.beside:
            own = {column: COLUMN_ROLES.get(plain_name(column.rpartition(".")[2]), "") for column in reader.beside}
            own |= {match.columns[role]: role for role in reader.passed if role in match.columns}
            notes.update(COLUMN + column for column in own)
            watched = {key: role for key, role in (match.watched | own).items() if not prompts or role != "completion"}
            notes |= unused.beside_content({**record, **reader.beside}, watched, match, content)
        if isinstance(content, Answers):
            notes |= unused.beside_answers(record, match.watched, len(content.each))
        name = "text" if isinstance(content, Document) else name + (_JOINS[reader.join] * (match.type in PROMPTED))
    notes.add(TYPE + name)
    return content


def _read_ids(fields: dict[str, Any], target: bool) -> TokenIds:
    """One sequence or a pair. With `target`, labels need not match the ids' length."""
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
                return TokenIds(token_fields(lists) | {"labels": labels}, padded)
            lists["labels"] = labels
        return TokenIds(token_fields(lists), padded)
    columns: dict[str, np.ndarray] = {}
    for side in ("chosen_", "rejected_"):
        if "prompt_ids" in lists:
            prompt, answer = (token_ids(lists[role], role) for role in ("prompt_ids", f"{side}ids"))
            lists[f"{side}input_ids"] = np.concatenate([prompt, answer])
            lists[f"{side}labels"] = np.concatenate([np.full_like(prompt, IGNORE), answer])
        columns |= {side + name: ids for name, ids in token_fields(lists, side).items()}
    return TokenIds(columns, padded)


class _Reader:
    """Reads one chat, prompt or pair.

    Attributes:
        passed: Gets the roles that it had no place for.
        beside: Gets what a request holds beside its messages and tools, as columns.
        join: In the end, what stands between the prompt and its answer.
    """

    def __init__(
        self, fields: dict[str, Any], match: Match, notes: Notes, as_chat: bool | None, join: str | None
    ) -> None:
        self.fields, self._match, self._notes, self._as_chat, self.join = fields, match, notes, as_chat, join
        self.passed: list[str] = []
        self.beside: dict[str, Any] = {}
        self._native = False

    def read(self) -> Content:
        if self._match.type == "pair":
            return self._pair()
        if self._match.type == "messages":
            return self._chat()
        prompt = self._prompt()
        if self._match.type in SEVERAL:
            return self._several(prompt)
        answer = self._answer("completion", prompt) if "completion" in self.fields else None
        (content,) = self._answered(prompt, [answer])
        if isinstance(content, Chat) and isinstance(prompt, str) and answer is not None:
            # The answers in `history` are the earlier turns of a chat, not part of a prompt.
            return Chat(content.conversation)
        return content

    def _several(self, prompt: Said | None) -> Answers:
        said: list[Any]
        if self._match.type == "choices":
            texts, right = read_choices(self.fields)
            said = [*texts]
        else:
            said, right = listed(self.fields["completions"], "completions"), None
            read = (self._read if isinstance(each, list | dict) else as_text for each in said)
            said = [way(each, "completions") for way, each in zip(read, said, strict=True)]
        if not said:
            raise EmptyError("no answer")
        return Answers(tuple(self._answered(prompt, said)), right)

    def _chat(self) -> Chat | Document:
        fields = self.fields
        messages = self._messages("messages")
        if len(messages) == 1 and messages[0]["role"] == "pretrain" and isinstance(messages[0]["content"], str):
            self.passed += [role for role in fields if role not in ("messages", *MEDIA_ROLES)]
            note_keys({key: value for key, value in messages[0].items() if key not in ("role", "content")}, self._notes)
            return Document(messages[0]["content"])
        if "loss_mask" in fields and not is_blank(fields["loss_mask"]):
            given = len(as_list(fields["messages"], "messages", "a list of messages"))
            messages = with_marks(messages, fields["loss_mask"], given)
        if "completion" in fields:
            if messages and messages[-1]["role"] != "assistant" and not is_blank(fields["completion"]):
                messages = messages + _as_messages(self._answer("completion", messages), "assistant")
            else:
                self.passed.append("completion")
        if not any(map(_says_something, messages)) and all(is_blank(fields.get(role)) for role in MEDIA_ROLES):
            raise EmptyError(NO_CONTENT)
        return Chat(self._finished(self._conversation(messages)))

    def _read(self, value: Any, what: str) -> list[Message]:
        return read_messages(value, what, self._notes, self._match.left_out)

    def _messages(self, role: str) -> list[Message]:
        value = self.fields[role]
        if not isinstance(value, list):
            value = as_structure(value, role, "a list of messages")
        if isinstance(value, dict) and value.get("messages") is not None:
            # A request to OpenAI's API, as its preference files have one.
            rest = {key: cell for key, cell in value.items() if key != "messages" and cell is not None}
            if is_blank(self.fields.get("tools")) and "tools" in rest:
                self.fields["tools"] = rest.pop("tools")
            self.beside |= {f"{self._match.columns[role]}.{key}": cell for key, cell in rest.items()}
            value = value["messages"]
        cell = self.fields[role]
        self._native = isinstance(cell[0] if isinstance(cell, list) and cell else cell, dict)
        return self._read(value, role)

    def _is_text(self, role: str) -> bool:
        return not isinstance(unwrapped(self.fields[role], role), list | tuple | dict)

    def _spelled(self, role: str) -> list[Message]:
        """The messages that a string holds as JSON, if it does."""
        text = as_text(self.fields[role], role)
        if self._as_chat is False or not text.lstrip().startswith(("[", "{")):
            return []
        try:
            value = as_structure(text, role, "messages")
            items = as_list(value.get("messages", value) if isinstance(value, dict) else value, role, "messages")
            spoken = any(isinstance(item, dict) and {"role", "from"} & {*map(plain_name, item)} for item in items)
            return read_messages(items, role) if spoken else []
        except DataError:
            return []

    def _prompt(self) -> Said | None:
        """The prompt, with any `input` on a line below it."""
        fields = self.fields
        if not (roles := [role for role in _PROMPTS if role in fields]):
            return None
        role = roles[0]
        self.passed += [other for other in roles[1:] if other != "input"]
        is_text = role != "messages" and self._is_text(role) and (role == "instruction" or not self._spelled(role))
        prompt = as_text(fields[role], role) if is_text else self._messages(role)
        if role == "input" or "input" not in fields or unwrapped(fields["input"], "input") == []:
            return prompt
        if isinstance(prompt, str):
            return f"{prompt}\n{extra}" if (extra := as_text(fields["input"], "input")).strip() else prompt
        asked = [index for index, message in enumerate(prompt) if message["role"] == "user"]
        extra = as_text(fields["input"], "input") if asked and self._is_text("input") else ""
        if not extra.strip() or any(extra.strip() in text for message in prompt for text in texts_of(message)):
            self.passed.append("input")
        else:
            content, line = prompt[asked[-1]]["content"], f"\n{extra}"
            prompt[asked[-1]]["content"] += line if isinstance(content, str) else [{"type": "text", "text": line}]
        return prompt

    def _answer(self, role: str, prompt: Said | None) -> Said:
        """An answer in a string is text, even if it is JSON, unless the prompt shows that messages are held so."""
        if not self._is_text(role):
            return self._read(self.fields[role], role)
        if (spelled := self._spelled(role)) and spelled[0]["role"] == "assistant":
            if isinstance(prompt, list) and not self._native:
                return self._read(self.fields[role], role)
            if self._as_chat is None and isinstance(prompt, str) and self._match.type != "alpaca":
                raise DataError(
                    f"the column {self._match.columns[role]!r} holds an assistant's message as JSON. To have it read "
                    "as a message, give the prompt in the same form; to learn it as it is typed, set `as_chat`."
                )
        return as_text(self.fields[role], role)

    def _answered(self, prompt: Any, answers: list[Said | None]) -> list[Chat | Completion]:
        """The prompt with each of the answers."""
        if not any(isinstance(part, list) for part in (prompt, *answers)):
            context = [role for role, cell in self.fields.items() if role in OF_CHATS and not is_blank(cell)]
            if self._as_chat is False and context:
                raise DataError(
                    f"found a {context[0]} column, which only a chat has a place for, but as_chat is false. "
                    f"Set as_chat: true, or leave it out with columns: {{{context[0]}: null}}."
                )
            if self.join is not None and not context:
                self.passed += self.fields.keys() & {"chat_template_kwargs"}
                prompt += self.join if prompt and not prompt.endswith(self.join) else ""
                return [Completion(prompt, answer) for answer in answers]  # type: ignore[arg-type]
        self.join = None
        asked = self._conversation(_as_messages(prompt, "user"))
        chats = [asked._replace(messages=asked.messages + _as_messages(answer, "assistant")) for answer in answers]
        return [Chat(self._finished(each), len(asked.messages)) for each in chats]

    def _conversation(self, messages: list[Message]) -> Conversation:
        fields = self.fields
        if not messages or messages[0]["role"] == "pretrain":
            raise DataError("found no message of a chat, expected at least one. Remove the record.")
        if "history" in fields and not is_blank(fields["history"]):
            opening = int(messages[0]["role"] == "system")
            messages = messages[:opening] + self._read(fields["history"], "history") + messages[opening:]
        if "system" in fields and not is_blank(fields["system"]):
            system = {"role": "system", "content": self._system()}
            if messages[0]["role"] != "system":
                messages = [system, *messages]
            elif messages[0]["content"] != system["content"]:
                raise DataError(
                    "found a system column and a different system message, expected one of them. "
                    "Leave the column out with columns: {system: null}."
                )
        variables = {}
        if "chat_template_kwargs" in fields and not is_blank(cell := fields["chat_template_kwargs"]):
            variables = without_nulls(as_object(cell, "chat_template_kwargs", "an object"))
        if "documents" in fields and not is_blank(cell := fields["documents"]):
            is_text = self._is_text("documents") and not as_text(cell, "documents").startswith(("[", "{"))
            listed = [cell] if is_text else without_nulls(as_list(cell, "documents", "a list of documents"))
            variables["documents"] = [d if isinstance(d, dict) else {"text": as_text(d, "documents")} for d in listed]
        return Conversation(messages, read_tools(fields["tools"]) if "tools" in fields else [], variables)

    def _system(self) -> Any:
        """Gemini gives it as a message, and Anthropic as parts."""
        cell = self.fields["system"]
        gemini = isinstance(cell, str) and cell.startswith("{") and '"parts"' in cell
        if gemini and "instruction" in self._match.columns["system"].lower():
            cell = as_structure(cell, "system", "a message")
        elif self._is_text("system"):
            return as_text(cell, "system")
        message = cell if isinstance(cell, dict) and "type" not in cell and "text" not in cell else {"content": cell}
        message = (self._read([message | {"role": "system"}], "system") or [{"content": ""}])[-1]
        note_keys({key: value for key, value in message.items() if key not in ("role", "content")}, self._notes)
        return message["content"]

    def _finished(self, conversation: Conversation) -> Conversation:
        """The conversation, once its last answer has the record's reasoning and its calls have lost their padding."""
        messages = conversation.messages
        if "reasoning" in self.fields and not is_blank(cell := self.fields["reasoning"]):
            last, is_text = messages[-1], self._is_text("reasoning") and unused.word_of(cell) not in unused.SWITCHES
            has_own = last.get("reasoning_content") or any("</think>" in text for text in texts_of(last))
            if last["role"] == "assistant" and is_text and not has_own:
                last["reasoning_content"] = as_text(cell, "reasoning")
            else:
                self.passed.append("reasoning")
        for message in messages:
            if "tool_calls" in message:
                remove_padding(messages, conversation.tools)
                break
        return conversation

    def _pair(self) -> Pair:
        fields = self.fields
        roles = [next(role for role in ("chosen", "completion", "messages") if role in fields), "rejected"]
        chosen, rejected = self._sides(roles)
        prompt: Said | None
        if _is_whole(chosen):
            # A prompt column beside a whole chat should only repeat its beginning.
            self.passed += [role for role in _PROMPTS if role in fields and role not in roles]
            if not _is_whole(rejected):
                rejected = chosen[:-1] + _as_messages(rejected, "assistant")  # type: ignore[operator]
            for side in (chosen, rejected):
                self._finished(self._conversation(side))  # type: ignore[arg-type]
            shared = _shared_messages(chosen, rejected)  # type: ignore[arg-type]
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        elif (prompt := self._prompt()) is None:
            if not (isinstance(chosen, str) and isinstance(rejected, str)):
                raise DataError("found two answers but no prompt. Name its column, as in columns: {prompt: question}.")
            shared = _shared_text(chosen, rejected)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
            self.join = None if self._as_chat else ""
        elif "messages" in fields and prompt and prompt[-1]["role"] == "assistant":  # type: ignore[index]
            raise DataError(
                "the messages end with an answer, expected the prompt of chosen and rejected. "
                "Name the prompt's column, as in columns: {prompt: question, messages: null}."
            )
        return Pair(*self._answered(prompt, [chosen, rejected]))

    def _sides(self, roles: list[str]) -> list[Said]:
        """Strings of JSON are messages only if both sides are, and whole chats only if they begin with the prompt."""
        fields = self.fields
        texts = [role for role in roles if role != "messages" and self._is_text(role)]
        said = {role: self._spelled(role) if role in texts else self._messages(role) for role in roles}
        first, second = said.values()
        prompt = next((role for role in _PROMPTS if role in fields and role not in roles), None)
        plain = prompt not in (None, "messages") and self._is_text(prompt) and not self._spelled(prompt)
        if _is_whole(first) and not _is_whole(second):
            literal = texts[:1] == roles[:1] and prompt is not None
        elif _is_whole(second):
            words = as_text(fields[prompt], prompt).strip() if plain and prompt else ""
            repeated = any(words in text for message in second for text in texts_of(message))
            literal = not (repeated and (prompt is None or first[:1] == second[:1]))
        else:
            literal = not (first and second) or (plain and prompt == "instruction")
        return [
            as_text(fields[role], role) if role in texts and (literal or not said[role]) else self._messages(role)
            for role in roles
        ]


def _says_something(message: Message) -> bool:
    content = message["content"]
    return message["role"] != "system" and (len(message) > 2 or not isinstance(content, str) or bool(content.strip()))


def _is_whole(side: Said) -> bool:
    return isinstance(side, list) and bool(side) and side[0]["role"] != "assistant"


def _as_messages(value: Said | None, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value or []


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
