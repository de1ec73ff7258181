"""Finds what a chat template has left out of a chat."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence

from oneshape.records.conversation import Message, texts_of
from oneshape.text.spans import Places

_THINK_TAGS = re.compile("</?think>")


def lost_messages(messages: list[Message], text: str, places: Places | None) -> Iterator[str]:
    """The messages of the other roles that have no place or, with no `places`, are not in the text."""
    finder = _Finder(text)
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and (places is None or index not in places.messages):
            for words in filter(str.strip, texts_of(message)):
                if places is not None or not finder.has(words):
                    yield f"the {message['role']} message {reprlib.repr(words)}"


def lost_answers(messages: list[Message], written: str) -> Iterator[str]:
    """The answers and calls that are not in `written`."""
    finder, names = _Finder(written), Counter[str]()
    for message in messages:
        if message["role"] == "assistant":
            names.update(call["function"]["name"] for call in message.get("tool_calls", ()))
            for words in texts_of(message):
                answer = words.rpartition("</think>")[2]
                if not finder.has(answer.strip().removeprefix("<think>")):
                    yield f"the answer {reprlib.repr(answer)}"
    yield from (f"a call of {name!r}" for name, count in names.items() if written.count(name) < count)


def reasoning_of(message: Message) -> list[str]:
    """The pieces of an answer's reasoning, whether it has a key of its own or stands in the content."""
    thoughts = [message.get("reasoning_content", ""), *(each.rpartition("</think>")[0] for each in texts_of(message))]
    return [piece for thought in thoughts if thought for piece in _THINK_TAGS.split(thought) if piece.strip()]


def all_appear(pieces: Sequence[str], text: str) -> bool:
    """Whether a template wrote all of these."""
    return all(map(_Finder(text).has, pieces))


class _Finder:
    """Looks from where the last words were found, so that a long chat is searched once and not once a message."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def has(self, words: str) -> bool:
        """Whether the text has these words, as they are or as JSON."""
        words = words.strip()
        if (found := self._text.find(words, self._at)) >= 0:
            self._at = found
            return True
        spellings = (json.dumps(words, ensure_ascii=only)[1:-1] for only in (False, True))
        return words in self._text or any(each in self._text for each in spellings)
