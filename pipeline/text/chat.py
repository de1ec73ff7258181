"""Renders a conversation and finds what has a loss. It needs no tokenizer, so a processor's template serves as well."""

import datetime
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from oneshape.collators.errors import ConfigError, DataError
from oneshape.config.text import EncodeOptions
from oneshape.records.conversation import Conversation, Message, texts_of
from oneshape.records.marks import DETAILS, MARKS, PIECES, has_loss, weight_of
from oneshape.records.notes import KEY, Notes
from oneshape.records.tools import read_tools
from oneshape.text.dialect import Dialect
from oneshape.text.spans import Places, find_places, find_spans
from oneshape.text.template import RESERVED, Template
from oneshape.text.tool_text import list_tools, spell_out_calls
from oneshape.text.weights import weighted_spans

_THINK_TAGS = re.compile("</?think>")
_REMEMBERED = 64
_OF_MESSAGES = {"role", "content", "tool_calls", "reasoning_content", PIECES, *MARKS, *DETAILS}


class Rendered(NamedTuple):
    """A text, and the ranges of its characters that have a loss. `weights` has one for each, unless all are 1."""

    text: str
    spans: list[tuple[int, int]]
    weights: tuple[float, ...] = ()


class _Prepared(NamedTuple):
    template: Template
    dialect: Dialect
    messages: list[Message]
    tools: list[dict[str, Any]]
    origins: list[int]
    """For each message, its number in the conversation as it was given."""
    notes: Notes


class ChatFormat:
    """A chat template, and a source's options for it. It pickles without transformers.

    Args:
        templates: The `chat_template` of a tokenizer or a processor: Jinja text, or several by name.
        special_tokens: The tokenizer's `special_tokens_map`.
        options: The source's keys.
    """

    def __init__(
        self, templates: str | Mapping[str, str], special_tokens: Mapping[str, Any], options: EncodeOptions
    ) -> None:
        self._sources = {"default": templates} if isinstance(templates, str) else dict(templates)
        self._variables = {**special_tokens, **options.chat_template_kwargs}
        self._options = options
        if taken := [name for name in RESERVED if name in options.chat_template_kwargs]:
            raise ConfigError(f"chat_template_kwargs: {taken[0]!r} comes from the records. Leave it out.")
        try:
            self._today = datetime.date.fromisoformat(str(options.template_date))
        except ValueError:
            raise ConfigError(
                f"template_date: found {options.template_date!r}, expected one as '2025-06-30'."
            ) from None
        self._learned: dict[tuple[str, str], tuple[Template, Dialect]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_learned": {}}

    @property
    def identity(self) -> str:
        """All that decides its output besides the source's keys."""
        return json.dumps([self._sources, self._variables], sort_keys=True, default=str)

    def render(self, conversation: Conversation, first_answer: int = 0, notes: Notes | None = None) -> Rendered:
        """The whole chat, with a loss as `loss_on` says on the answers from message `first_answer` on."""
        chat = self._prepare(conversation, set() if notes is None else notes)
        text = chat.template.render(chat.messages, chat.tools)
        if self._options.loss_on == "all":
            if any(weight_of(message) != 1 or PIECES in message for message in conversation.messages):
                raise DataError("found a message with a weight, but loss_on: all treats all alike. Leave one out.")
            self._require_rendered(chat, text, [text], None)
            return Rendered(text, [(0, len(text))])
        wanted = [
            index
            for index, (message, origin) in enumerate(zip(chat.messages, chat.origins, strict=True))
            if message["role"] == "assistant" and origin >= first_answer and has_loss(message)
        ]
        for message in conversation.messages:
            if message["role"] != "assistant" and (weight_of(message, 0) or (PIECES in message and has_loss(message))):
                chat.notes.add(f"a {message['role']} message is marked to be learned, but only answers have a loss.")
        if not wanted:
            raise DataError(
                "found no answer of the assistant to learn from, expected at least one. Remove the record; or for "
                "prompts alone, set generation_prompt: true."
            )
        places = find_places(chat.template, chat.messages, chat.tools, text)
        self._require_rendered(chat, text, None, places)
        tagged = chat.template.has_generation_tags
        spans = find_spans(chat.dialect, chat.messages, text, places, tagged=tagged)
        # This also proves that no span stops short of its answer. Generation blocks may leave out what they like.
        self._require_rendered(chat, text, [text] if tagged else [text[a:b] for a, b, _ in spans], places)
        chosen = weighted_spans(text, spans, chat.messages, wanted[-1:] if self._options.loss_on == "last" else wanted)
        weights = tuple(float(weight) for *_, weight in chosen)
        return Rendered(text, [span[:2] for span in chosen], () if set(weights) == {1} else weights)

    def prompt(self, conversation: Conversation, notes: Notes | None = None) -> str:
        """The chat, followed by the opening of an answer."""
        chat = self._prepare(conversation, set() if notes is None else notes)
        text = chat.template.render(chat.messages, chat.tools, prompt=True)
        self._require_rendered(chat, text, [text], None)
        return text

    def _prepare(self, conversation: Conversation, notes: Notes) -> _Prepared:
        messages, tools, variables = conversation
        template, dialect = self._learn(bool(tools), variables)
        used = set(_OF_MESSAGES)
        for key in ("tools", "functions"):
            if listing := [each for each in messages if each.get(key) and not dialect.reads(each["role"], key)]:
                listed = [tool for message in listing for tool in read_tools(message[key])]
                tools = tools + [tool for at, tool in enumerate(listed) if tool not in tools + listed[:at]]
                template, dialect = self._learn(bool(tools), variables)
                used.add(key)
        for message in messages:
            notes.update(KEY + key for key in message.keys() - used if not dialect.reads(message["role"], key))
        origins = list(range(len(messages)))
        if any(message["role"] == "developer" for message in messages) and not self._mentions("developer"):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        if calls and self._as_text("tool calls and their replies", dialect.knows_calls, notes):
            (messages, origins), calls = spell_out_calls(messages), False
        if tools and self._as_text("the list of tools", dialect.knows_tools, notes):
            messages, tools = list_tools(messages, tools, system=dialect.knows_system), []
            origins = [-1] * (len(messages) - len(origins)) + origins
        as_strings = calls and dialect.string_arguments
        messages = [dialect.shaped(message, string_arguments=as_strings) for message in messages]
        return _Prepared(template, dialect, messages, tools, origins, notes)

    def _learn(self, tools: bool, variables: dict[str, Any]) -> tuple[Template, Dialect]:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        key = name, repr(variables)
        if key not in self._learned:
            if name not in self._sources:
                raise ConfigError(
                    f"the tokenizer has no default chat template. Set tokenizer.chat_template to one of "
                    f"{', '.join(self._sources)}."
                )
            if len(self._learned) >= _REMEMBERED:
                self._learned.clear()
            template = Template(self._sources[name], self._variables | variables, self._today)
            self._learned[key] = template, Dialect(template)
        return self._learned[key]

    def _mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def _as_text(self, what: str, known: bool, notes: Notes) -> bool:
        """Whether this part of tool use has to be written into the messages."""
        if known or self._options.tool_format == "text":
            return self._options.tool_format == "text"
        if self._options.tool_format == "template":
            self._unrendered(what)
            return False
        self._warn(
            notes,
            f"the chat template has no place for {what}, so oneshape writes that into the messages as text. "
            "Set tool_format: text to say that this is what you want.",
        )
        return True

    def _require_rendered(self, chat: _Prepared, text: str, answers: list[str] | None, places: Places | None) -> None:
        """Checks the other roles' messages against `places`, and the assistant's against `answers`."""
        written = "\n".join(answers or ())
        names: list[str] = []
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                if answers is not None:
                    self._require_answer(chat, index, text, written)
                    names += [call["function"]["name"] for call in message.get("tool_calls", ())]
            elif places is None or index not in places.messages:
                for words in filter(str.strip, texts_of(message)):
                    if places is not None or not _appears(words, text):
                        self._unrendered(f"the {message['role']} message {reprlib.repr(words)}")
        for name in dict.fromkeys(names):
            if written.count(name) < names.count(name):
                self._unrendered(f"a call of {name!r}")

    def _require_answer(self, chat: _Prepared, index: int, text: str, written: str) -> None:
        message = chat.messages[index]
        reasoning = message.get("reasoning_content", "")
        if reasoning.strip() and reasoning.strip() not in text and not chat.dialect.knows_reasoning:
            self._unrendered(f"the reasoning {reprlib.repr(reasoning)}")
        for words in texts_of(message):
            thought, _, answer = words.rpartition("</think>")
            reasoning += thought
            if not _appears(answer.strip().removeprefix("<think>"), written):
                self._unrendered(f"the answer {reprlib.repr(answer)}")
        if reasoning and not all(_appears(piece, text) for piece in _THINK_TAGS.split(reasoning)):
            self._warn(
                chat.notes,
                "the chat template leaves out the reasoning of some answers, usually all before the user's last "
                "message. To train on it, give each answer a record of its own, with loss_on: last.",
            )

    def _unrendered(self, what: str) -> None:
        if not self._options.allow_unrendered:
            raise DataError(
                f"the chat template leaves out {what}. Set tokenizer.chat_template to one that writes it; or for "
                "tool use, tool_format: text; or accept the loss with allow_unrendered: true."
            )

    def _warn(self, notes: Notes, message: str) -> None:
        if not self._options.allow_unrendered:
            notes.add(message)


def _appears(words: str, text: str) -> bool:
    """Whether a template wrote these words, as they are or as JSON."""
    words = words.strip()
    return words in text or any(json.dumps(words, ensure_ascii=only)[1:-1] in text for only in (False, True))
