"""From a record to its content, with a note of whatever goes unused."""

import os
from collections.abc import Mapping
from typing import Any

from oneshape.core.errors import DataError
from oneshape.records.cells import as_object, as_structure, as_text, is_blank, unwrapped, without_nulls
from oneshape.records.content import Chat, Completion, Content, Document, Pair
from oneshape.records.conversation import Conversation, Message, read_history, read_messages, texts_of
from oneshape.records.ids import read_ids
from oneshape.records.layouts import Match
from oneshape.records.marks import with_marks
from oneshape.records.notes import COLUMN, JOINED, LAYOUT, TEMPLATED, Notes
from oneshape.records.tools import read_tools, remove_padding
from oneshape.records.unused import note_dropped, require_desirable, with_mark_columns

Said = str | list[Message]
PROMPTED = ("alpaca", "completion", "pair")
_NAMES = {"completion": "prompt and completion", "alpaca": "Alpaca", "tokens": "token ids", "token_pair": "pair of ids"}
_PROMPTS = ("messages", "instruction", "prompt", "input")


def read_content(
    record: Mapping[str, Any],
    match: Match,
    notes: Notes,
    *,
    as_chat: bool | None = None,
    target: bool = False,
    prompts: bool = False,
) -> Content:
    """The content of a record.

    Args:
        record: Its cells.
        match: What `Recogniser` found.
        notes: Gets those of the record.
        as_chat: Whether a prompt in a string is a chat; None to go by the columns.
        target: Whether labels need not match the ids' length.
        prompts: Whether only its prompt is wanted.
    """
    if match.doubtful and match.layout != "text" and not prompts:
        match = with_mark_columns(record, match)
    notes |= match.unused
    content: Content
    doubtful = match.doubtful
    if match.layout == "text":
        content = Document(as_text(record[match.columns["text"]], "text", numbers=False))
    elif match.layout in ("tokens", "token_pair"):
        content = read_ids({role: record[column] for role, column in match.columns.items()}, target)
    else:
        reader = _Reader({role: record[column] for role, column in match.columns.items()}, match, notes, as_chat)
        content = reader.read()
        if "label" in match.columns:
            notes.add(COLUMN + match.columns["label"])
            if not prompts:
                require_desirable(match.columns["label"], reader.fields["label"], notes)
        for role in reader.passed:
            notes.add(COLUMN + match.columns[role])
            doubtful = doubtful | {match.columns[role]: f"columns: {{{role}: null}}"}
    if doubtful:
        note_dropped(record, doubtful, content, notes)
    return content


def layout_note(match: Match, content: Content) -> str:
    """What a record was read as."""
    note = LAYOUT + _NAMES.get(match.layout, match.layout)
    if match.layout not in PROMPTED:
        return note
    chat = isinstance(content.chosen if isinstance(content, Pair) else content, Chat)
    return note + (" in the chat template" if chat else " with no template")


class _Reader:
    """Reads one chat, prompt or pair. `passed` gets the roles that it had no place for."""

    def __init__(self, fields: dict[str, Any], match: Match, notes: Notes, as_chat: bool | None) -> None:
        self.fields, self._match, self._notes, self._as_chat = fields, match, notes, as_chat
        self.passed: list[str] = []
        self._native = False

    def read(self) -> Content:
        if self._match.layout == "pair":
            return self._pair()
        if self._match.layout == "messages":
            return Chat(self._unpadded(self._conversation(self._chat())))
        prompt = self._prompt()
        answer = self._answer("completion", prompt) if "completion" in self.fields else None
        (content,) = self._answered(prompt, [answer])
        if isinstance(content, Chat) and isinstance(prompt, str) and answer is not None:
            # The answers in `history` are the earlier turns of a chat, not part of a prompt.
            return Chat(content.conversation)
        return content

    def _chat(self) -> list[Message]:
        fields = self.fields
        messages = self._messages("messages")
        if "loss_mask" in fields and not is_blank(fields["loss_mask"]):
            messages = with_marks(messages, fields["loss_mask"])
        if "completion" in fields:
            if messages and messages[-1]["role"] != "assistant" and not is_blank(fields["completion"]):
                return messages + _as_messages(self._answer("completion", messages), "assistant")
            self.passed.append("completion")
        return messages

    def _messages(self, role: str) -> list[Message]:
        value = self.fields[role]
        if not isinstance(value, list):
            value = as_structure(value, role, "a list of messages")
        if isinstance(value, dict) and value.get("messages") is not None:
            # A request to OpenAI's API, as its preference files have one.
            if not is_blank(value.get("tools")) and is_blank(self.fields.get("tools")):
                self.fields["tools"] = value["tools"]
            rest = [key for key in value if key not in ("messages", "tools") and value[key] is not None]
            self._notes.update(f"{COLUMN}{self._match.columns[role]}.{key}" for key in rest)
            value = value["messages"]
        cell = self.fields[role]
        self._native = isinstance(cell[0] if isinstance(cell, list) and cell else cell, dict)
        return read_messages(value, role, self._notes)

    def _is_text(self, role: str) -> bool:
        return not isinstance(unwrapped(self.fields[role], role), list | tuple | dict)

    def _spelled(self, role: str) -> list[Message]:
        """The messages that a string holds as JSON, if it does."""
        text = as_text(self.fields[role], role)
        if self._as_chat is False or not text.lstrip().startswith(("[", "{")):
            return []
        try:
            value = as_structure(text, role, "messages")
            return read_messages(value.get("messages", value) if isinstance(value, dict) else value, role)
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
            return read_messages(self.fields[role], role, self._notes)
        if (spelled := self._spelled(role)) and spelled[0]["role"] == "assistant":
            if isinstance(prompt, list) and not self._native:
                return read_messages(self.fields[role], role, self._notes)
            self._notes.add(
                f"the column {self._match.columns[role]!r} holds an assistant's message as JSON, and that text is "
                "learned as it is typed. To have it read as a message, give the prompt in the same form."
            )
        return as_text(self.fields[role], role)

    def _answered(self, prompt: Any, answers: list[Said | None]) -> list[Chat | Completion]:
        """The prompt with each of the answers."""
        if not any(isinstance(part, list) for part in (prompt, *answers)):
            context = [role for role in ("system", "history", "tools") if not is_blank(self.fields.get(role))]
            if self._as_chat is False and context:
                raise DataError(
                    f"found a {context[0]} column, which only a chat has a place for, but as_chat is false. "
                    f"Set as_chat: true, or leave it out with columns: {{{context[0]}: null}}."
                )
            if (chat := self._as_chat) is None:
                chat = self._match.chat
                self._notes.add((TEMPLATED if chat else JOINED) + self._match.group)
            if not chat:
                self.passed += self.fields.keys() & {"chat_template_kwargs"}
                return [Completion(prompt, answer) for answer in answers]  # type: ignore[arg-type]
        asked = self._conversation(_as_messages(prompt, "user"))
        chats = [asked._replace(messages=asked.messages + _as_messages(answer, "assistant")) for answer in answers]
        return [Chat(self._unpadded(each), len(asked.messages)) for each in chats]

    def _conversation(self, messages: list[Message]) -> Conversation:
        fields = self.fields
        if not messages:
            raise DataError("found no message, expected at least one. Remove the record.")
        if "history" in fields and not is_blank(fields["history"]):
            opening = int(messages[0]["role"] == "system")
            messages = messages[:opening] + read_history(fields["history"], self._notes) + messages[opening:]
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
        return read_messages([message | {"role": "system"}], "system", self._notes)[-1]["content"]

    def _unpadded(self, conversation: Conversation) -> Conversation:
        if any("tool_calls" in message for message in conversation.messages):
            remove_padding(conversation.messages, conversation.tools, self._notes)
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
                self._unpadded(self._conversation(side))  # type: ignore[arg-type]
            shared = _shared_messages(chosen, rejected)  # type: ignore[arg-type]
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        elif (prompt := self._prompt()) is None:
            if not (isinstance(chosen, str) and isinstance(rejected, str)):
                raise DataError("found two answers but no prompt. Name its column, as in columns: {prompt: question}.")
            shared = _shared_text(chosen, rejected)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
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
