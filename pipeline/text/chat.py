"""Renders a conversation and finds what has a loss. It needs no tokenizer, so a processor's template serves as well."""

import datetime
import itertools
import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from oneshape.config.text import EncodeOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.records.conversation import Conversation, Message
from oneshape.records.marks import DETAILS, MARKS, PIECES, has_loss, weight_of
from oneshape.records.notes import KEY, Notes
from oneshape.records.tools import read_tools
from oneshape.text.dialect import Dialect
from oneshape.text.lost import all_appear, lost_answers, lost_messages, reasoning_of
from oneshape.text.outline import STAND_IN, Outline, with_blocks
from oneshape.text.spans import Span, find_places, find_spans, weighted_spans
from oneshape.text.template import PLAIN_TEMPLATE, RESERVED, Template
from oneshape.text.tool_text import list_tools, spell_out_calls

_LONGEST_OUTLINE, _OUTLINES = 64, 1024
_REMEMBERED = 64
_OF_MESSAGES = {"role", "content", "tool_calls", "reasoning_content", PIECES, *MARKS, *DETAILS}
_TELLING = {"reasoning", "think", "thinking", "thought", "thoughts", "analysis", "plan", "refusal", "calls", "context"}
_RENAME = "Move it into content or reasoning_content, or accept that with allow_unrendered: true."
_EARLIER_REASONING = (
    "the chat template leaves out the reasoning of earlier answers. To train on it, give each "
    "answer a record of its own, with loss_on: last."
)
_NO_STOP = (
    "the chat template ends an answer with no token, so the model is not taught to stop. Set tokenizer.chat_template "
    "to one that writes eos_token after each, or accept it with allow_unrendered: true."
)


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


class _Shortcut(NamedTuple):
    """How the plain chats with one sequence of roles are rendered."""

    template: Template
    dialect: Dialect
    outline: Outline
    stop: str
    """What is added to the template's text."""
    given: tuple[str, ...]
    """If an answer begins with one of these, its span begins later."""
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
        self._shortcuts: dict[tuple[Any, ...], _Shortcut | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_learned": {}, "_shortcuts": {}}

    @property
    def identity(self) -> str:
        """All that decides its output besides the source's keys."""
        return json.dumps([self._sources, self._variables], sort_keys=True, default=str)

    def render(self, conversation: Conversation, first_answer: int = 0, notes: Notes | None = None) -> Rendered:
        """The whole chat, with a loss as `loss_on` says on the answers from message `first_answer` on."""
        notes = set() if notes is None else notes
        return self._by_outline(conversation, first_answer, notes) or self._by_tags(conversation, first_answer, notes)

    def prompt(self, conversation: Conversation, notes: Notes | None = None) -> str:
        """The chat, followed by the opening of an answer."""
        chat = self._prepare(conversation, set() if notes is None else notes, prompt=True)
        text = chat.template.render(chat.messages, chat.tools, prompt=True)
        self._refuse(lost_messages(chat.messages, text, None), lost_answers(chat.messages, text))
        self._require_reasoning(chat, [], text, [])
        return text

    def _by_outline(self, conversation: Conversation, first_answer: int, notes: Notes) -> Rendered | None:
        messages, tools, variables = conversation
        if tools or variables or len(messages) > _LONGEST_OUTLINE or self._options.loss_on == "all":
            return None
        contents = [
            text for each in messages if len(each) == 2 and type(text := each["content"]) is str and text.strip()
        ]
        if len(contents) < len(messages):
            return None
        key: tuple[Any, ...] = (first_answer, *[message["role"] for message in messages])
        if key not in self._shortcuts:
            if len(self._shortcuts) >= _OUTLINES:
                self._shortcuts.clear()
            self._shortcuts[key] = self._shortcut(key[1:], first_answer)
        if (shortcut := self._shortcuts[key]) is None:
            return None
        template, dialect, outline, stop, given, usual = shortcut
        shaped = messages if dialect.takes_strings else list(map(dialect.shaped, messages))
        text, blocks = (
            with_blocks(template, shaped) if template.has_generation_tags else (template.render(shaped), None)
        )
        spans = outline.spans_in(text := text + stop, contents)
        if spans is None or (blocks is not None and not blocks.issuperset(spans)):
            return None
        if given and any(text.startswith(given, start) for start, _ in spans):
            return None
        notes |= usual
        return Rendered(text, spans)

    def _shortcut(self, roles: tuple[str, ...], first_answer: int) -> _Shortcut | None:
        if not {"system", "user", "assistant"}.issuperset(roles):
            return None
        messages = [{"role": role, "content": STAND_IN.format(index)} for index, role in enumerate(roles)]
        notes: Notes = set()
        try:
            text, spans, _ = self._by_tags(Conversation(messages, [], {}), first_answer, notes)
        except DataError:
            return None
        template, dialect = self._learn(False, {})
        stop = text[len(template.render(list(map(dialect.shaped, messages)))) :]
        given = () if template.has_generation_tags else tuple(filter(None, dialect.openings["user"].given))
        outline = Outline.of(text, spans, len(roles))
        return outline and _Shortcut(template, dialect, outline, stop, given, notes)

    def _by_tags(self, conversation: Conversation, first_answer: int, notes: Notes) -> Rendered:
        chat = self._prepare(conversation, notes)
        messages, text = chat.messages, chat.template.render(chat.messages, chat.tools)
        if self._options.loss_on == "all":
            if any(weight_of(message) != 1 or PIECES in message for message in conversation.messages):
                raise DataError("found a message with a weight, but loss_on: all treats all alike. Leave one out.")
            self._refuse(lost_messages(messages, text, None), lost_answers(messages, text))
            answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            self._require_reasoning(chat, answers, text, [])
            text += _missing_stop(chat, text)
            return Rendered(text, [(0, len(text))])
        wanted = self._wanted(chat, first_answer)
        for message in conversation.messages:
            if message["role"] != "assistant" and (weight_of(message, 0) or (PIECES in message and has_loss(message))):
                notes.add(f"a {message['role']} message is marked to be learned, but only answers have a loss.")
        places = find_places(chat.template, messages, chat.tools, text)
        self._refuse(lost_messages(messages, text, places))
        tagged = chat.template.has_generation_tags
        spans = find_spans(chat.dialect, messages, text, places, tagged=tagged)
        # This also proves that no span stops short of its answer. Generation blocks may leave out what they like.
        written = text if tagged else "\n".join(text[start:stop] for start, stop, _ in spans)
        self._refuse(lost_answers(messages, written))
        self._require_reasoning(chat, wanted, written, [(span, text[span.start : span.stop]) for span in spans])
        ends_open = wanted[-1] == len(messages) - 1 and not text[spans[-1].stop :].strip()
        if ends_open and (stop := _missing_stop(chat, text)):
            text += stop
            spans[-1] = spans[-1]._replace(stop=len(text))
        if not tagged and not chat.dialect.closings[0].stop.strip():
            self._warn(notes, _NO_STOP)
        chosen = weighted_spans(text, spans, messages, wanted)
        weights = tuple(float(weight) for *_, weight in chosen)
        return Rendered(text, [span[:2] for span in chosen], () if set(weights) == {1} else weights)

    def _wanted(self, chat: _Prepared, first_answer: int) -> list[int]:
        """The answers that have a loss."""
        wanted = [
            index
            for index, (message, origin) in enumerate(zip(chat.messages, chat.origins, strict=True))
            if message["role"] == "assistant" and origin >= first_answer and has_loss(message)
        ]
        if not wanted:
            raise DataError(
                "found no answer of the assistant to learn from, expected at least one. Remove the record; or for "
                "prompts alone, set generation_prompt: true."
            )
        return wanted[-1:] if self._options.loss_on == "last" else wanted

    def _prepare(self, conversation: Conversation, notes: Notes, *, prompt: bool = False) -> _Prepared:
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
            for key in message.keys() - used:
                if message[key] not in ("", []) and not dialect.reads(message["role"], key):
                    notes.add(KEY + key)
                    if not _TELLING.isdisjoint(key.split("_")):
                        self._warn(notes, f"the chat template does not write the key {key!r} of a message. {_RENAME}")
        origins = list(range(len(messages)))
        if any(message["role"] == "developer" for message in messages) and not self._mentions("developer"):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        if calls and self._as_text("tool calls and their replies", dialect.knows_calls, notes):
            (messages, origins), calls = spell_out_calls(messages), False
        if tools and self._as_text("the list of tools", dialect.knows_tools, notes):
            messages, tools = (
                list_tools(messages, tools, system=dialect.knows_system if prompt else dialect.keeps_system),
                [],
            )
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
            variables = self._variables | variables
            if self._sources[name] == PLAIN_TEMPLATE:
                variables = _with_stand_ins(variables)
            template = Template(self._sources[name], variables, self._today)
            self._learned[key] = template, Dialect(template)
        return self._learned[key]

    def _mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def _as_text(self, what: str, known: bool, notes: Notes) -> bool:
        """Whether this part of tool use has to be written into the messages."""
        if known or self._options.tool_format == "text":
            return self._options.tool_format == "text"
        if self._options.tool_format == "template":
            self._refuse([what])
            return False
        self._warn(
            notes,
            f"the chat template has no place for {what}, so oneshape writes that into the messages as text. "
            "Set tool_format: text to say that this is what you want.",
        )
        return True

    def _require_reasoning(
        self, chat: _Prepared, wanted: list[int], written: str, spans: list[tuple[Span, str]]
    ) -> None:
        """The reasoning of the `wanted` answers must be `written`, unless a later message outdates it."""
        own = {index: words for span, words in spans for index in span.messages}
        learned, warned = set(wanted), False
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or not (reasoning := reasoning_of(message)):
                continue
            unknown = message.get("reasoning_content", "").strip() and not chat.dialect.knows_reasoning
            needed = unknown or index in wanted[-1:]
            if not (needed or (index in learned and not warned)):
                continue
            if all_appear(reasoning, own.get(index, "")) or all_appear(reasoning, written):
                continue
            if needed or not all_appear(reasoning, chat.template.render(chat.messages[: index + 1], chat.tools)):
                self._refuse([f"the reasoning {reprlib.repr(reasoning[0].strip())}"])
            warned = True
            self._warn(chat.notes, _EARLIER_REASONING)

    def _refuse(self, *lost: Iterable[str]) -> None:
        """Raises for the first thing that the template leaves out, unless the source allows that."""
        for what in () if self._options.allow_unrendered else itertools.chain(*lost):
            raise DataError(
                f"the chat template leaves out {what}. Set tokenizer.chat_template to one that writes it; or for "
                "tool use, tool_format: text; or accept the loss with allow_unrendered: true."
            )

    def _warn(self, notes: Notes, message: str) -> None:
        if not self._options.allow_unrendered:
            notes.add(message)


def _missing_stop(chat: _Prepared, text: str) -> str:
    """The end-of-turn token of the last message, if that is an answer and the template leaves it off."""
    last, closings = chat.messages[-1], chat.dialect.closings
    closing = closings[-1] if "tool_calls" in last else closings[0]
    return closing.missing if last["role"] == "assistant" and not text.rstrip().endswith(closing.stop) else ""


def _with_stand_ins(tokens: dict[str, Any]) -> dict[str, Any]:
    """The variables of `plain`, with SEP and CLS for a tokenizer that has no EOS."""
    if tokens.get("eos_token"):
        return tokens
    if not tokens.get("sep_token"):
        raise ConfigError("the tokenizer has no EOS or SEP token to end an answer. Name one in tokenizer.eos_token.")
    return {"bos_token": tokens.get("cls_token", "")} | tokens | {"eos_token": tokens["sep_token"]}
