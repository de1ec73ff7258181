"""Finds what a chat template has left out of a chat."""

import itertools
import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from oneshape.core.errors import DataError
from oneshape.records.conversation import Message, texts_of

_WORD = re.compile(r"[^\W_]+")


def left_out(what: str) -> DataError:
    """The error for one such thing."""
    return DataError(
        f"the chat template leaves out {what}. Set tokenizer.chat_template to one that writes it; or for "
        "tool use, tool_format: text; or accept the loss with allow_unrendered: true."
    )


def lost_messages(messages: list[Message], text: str, is_placed: Callable[[int], bool]) -> Iterator[str]:
    """The messages of the other roles that are not in the text.

    A template may rewrite one, as by taking `/no_think` out of it. Then it is enough that it has a place.
    """
    finder = _Finder(text)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            continue
        texts = texts_of(message)
        if "response" in message and all(map(finder.has_words, _strings(message["response"]))):
            continue
        for words in texts:
            if not finder.has(words) and (len(texts) > 1 or not is_placed(index)):
                yield f"the {message['role']} message {reprlib.repr(words)}"
    for first, second in itertools.pairwise(messages):
        if first["role"] == second["role"] == "tool":
            earlier, later = ("".join(texts_of(each)).strip() for each in (first, second))
            if 0 <= text.rfind(later) < text.find(earlier):
                yield f"the order of the replies {reprlib.repr(earlier)} and {reprlib.repr(later)}"


def lost_answers(messages: list[Message], written: str) -> Iterator[str]:
    """The answers, calls and arguments that are not in `written`."""
    finder = _Finder(written)
    answers = [message for message in messages if message["role"] == "assistant"]
    calls = [call["function"] for message in answers for call in message.get("tool_calls", ())]
    for message in answers:
        for words in texts_of(message):
            answer = parted(words)[1]
            if not finder.has(answer.strip().removeprefix("<think>")):
                yield f"the answer {reprlib.repr(answer)}"
    if calls:
        names, finder = Counter(call["name"] for call in calls), _Finder(written)
        yield from (f"a call of {name!r}" for name, count in names.items() if written.count(name) < count)
        for words in _strings([call["arguments"] for call in calls]):
            if not finder.has_words(words):
                yield f"the argument {reprlib.repr(words)}"


def lost_reasoning(message: Message, written: str) -> Iterator[str]:
    """The pieces of an answer's reasoning that are not in `written`."""
    for words in reasoning_of(message):
        if not _Finder(written).has(words):
            yield f"the reasoning {reprlib.repr(words.strip())}"


def lost_inputs(tools: list[dict[str, Any]], documents: Any, text: str) -> Iterator[str]:
    """The tools that are not named in the text, and the documents whose longest string is not there."""
    finder = _Finder(text)
    for tool in tools:
        if isinstance(function := tool.get("function"), dict) and not finder.has_words(str(function.get("name", ""))):
            yield f"the tool {function['name']!r}"
    for document in documents or ():
        if not finder.has(words := max(_strings(document), key=len, default="")):
            yield f"the document {reprlib.repr(words)}"


def unmatched_replies(messages: list[Message]) -> Iterator[str]:
    """The replies that only an id ties to their call, since an earlier call of the same answer has none."""
    waiting: list[Any] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = [call.get("id") for call in message.get("tool_calls", ())]
        elif (own := message.get("tool_call_id")) is not None and own in waiting[1:] and own != waiting[0]:
            yield f"that a reply answers the call {own!r}, and not the unanswered call {waiting[0]!r} before it"
        else:
            waiting = waiting[1:]


def parted(text: str) -> tuple[str, str]:
    """The reasoning that begins an answer's text, which may lack its `<think>`, and the rest. Other tags are quoted."""
    thought, closer, rest = text.partition("</think>")
    if closer and thought.lstrip().startswith("<think>"):
        return thought.lstrip().removeprefix("<think>"), rest
    quoted = "<think>" in thought or (thought.endswith((" ", "`", "'", '"', "(")) and not rest.startswith("\n"))
    return (thought, rest) if closer and not quoted else ("", text)


def reasoning_of(message: Message) -> list[str]:
    """The pieces of an answer's reasoning, whether it has a key of its own or stands in the content."""
    if "reasoning_content" not in message and type(content := message["content"]) is str and "</think>" not in content:
        return []
    thoughts = [message.get("reasoning_content", ""), *(parted(each)[0] for each in texts_of(message))]
    return [piece for thought in thoughts if thought for piece in re.split("</?think>", thought) if piece.strip()]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class _Finder:
    """Looks from where the last words were found, so that a long chat is searched once and not once a message."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def has(self, words: str) -> bool:
        """Whether the text has these words, as they are or as JSON."""
        words = words.strip()
        if (found := self._text.find(words, self._at)) < 0:
            spellings = words, json.dumps(words, ensure_ascii=False)[1:-1], json.dumps(words)[1:-1]
            found = next((at for each in spellings[1:] if (at := self._text.find(each, self._at)) >= 0), -1)
        self._at = max(self._at, found)
        return found >= 0 or any(each in self._text for each in spellings)

    def has_words(self, value: str) -> bool:
        """The same for a value, whose quotes and other signs a template may write in a way of its own."""
        return self.has(value) or all(map(self.has, _WORD.findall(value)))
