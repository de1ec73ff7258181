"""Tells whether a template only appends to a chat like this one, without rendering each of its prompts.

A chat is cut into rounds, each from one message of the user to the next. Long chats repeat a few kinds of round, so a
short chat of stand-ins is tried once for each kind, both as one sequence and answer by answer.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from oneshape.core.errors import DataError
from oneshape.records.conversation import Message, texts_of
from oneshape.text.answers import PreparedChat
from oneshape.text.dialect import TRIAL_CALL, TRIAL_TOOLS
from oneshape.text.lost import reasoning_of

_REMEMBERED = 4096


class _Step(NamedTuple):
    """The kind of a message, with the replies to it. A count of 2 stands for any more."""

    role: str
    text: bool = True
    reasoning: str = ""
    calls: int = 0
    replies: int = 0


_Round = tuple[_Step, ...]
_USER = _Step("user")


def only_appends(chat: PreparedChat) -> bool:
    """Whether the whole chat has each answer as its own sequence would, as far as trials can tell."""
    head, *rounds = _rounds(chat.messages)
    inputs, verdicts = (bool(chat.tools), bool(chat.template.documents)), chat.dialect.verdicts
    # A round that others follow is tried with two more after it.
    for steps in {*(head + each * 3 for each in set(rounds[:-1])), head + (rounds[-1] if rounds else ())}:
        if (verdict := verdicts.get((inputs, steps))) is None:
            if len(verdicts) >= _REMEMBERED:
                verdicts.clear()
            verdict = verdicts[inputs, steps] = _agrees(chat, steps)
        if not verdict:
            return False
    return True


def _rounds(messages: list[Message]) -> list[_Round]:
    """What comes before the user's first message, and each round, without the steps that repeat within it."""
    rounds: list[list[_Step]] = [[]]
    for message in messages:
        role, steps = message["role"], rounds[-1]
        if role == "user":
            rounds.append([_USER])
        elif role == "tool" and steps:
            steps[-1] = _Step(*steps[-1][:4], min(steps[-1].replies + 1, 2))
        else:
            reasoning = "" if not reasoning_of(message) else "key" if message.get("reasoning_content") else "inline"
            steps.append(_Step(role, any(texts_of(message)), reasoning, min(len(message.get("tool_calls", ())), 2)))
    return [(*dict.fromkeys(steps[:-1]), *steps[-1:]) for steps in rounds]


def _agrees(chat: PreparedChat, steps: _Round) -> bool:
    messages = chat.dialect.all_shaped(list(_stand_ins(steps)))
    if not (answers := [index for index, message in enumerate(messages) if message["role"] == "assistant"]):
        return True
    template = chat.template.with_documents(chat.template.documents and [{"title": "trial", "text": "trialdocument"}])
    trial = chat._replace(template=template, messages=messages, tools=TRIAL_TOOLS if chat.tools else [])
    try:
        return trial.split(answers, None)[0] == [trial.whole(answers)[0]]
    except DataError:
        return False


def _stand_ins(steps: _Round) -> Iterator[Message]:
    words = (f"trial{number:04}" for number in itertools.count())
    for role, text, reasoning, calls, replies in steps:
        message: Message = {"role": role, "content": next(words) if text else ""}
        if reasoning == "key":
            message["reasoning_content"] = next(words)
        elif reasoning:
            message["content"] = f"<think>\n{next(words)}\n</think>\n\n{message['content']}"
        ids = [next(words) for _ in range(max(calls, replies))]
        yield message | ({"tool_calls": [TRIAL_CALL | {"id": each} for each in ids[:calls]]} if calls else {})
        for each in ids[:replies]:
            yield {"role": "tool", "content": next(words), "name": TRIAL_CALL["function"]["name"], "tool_call_id": each}
