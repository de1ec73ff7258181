"""Renders a conversation and finds what has a loss. It works on text, so a processor's template serves as well."""

import datetime
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from oneshape.config.text import EncodeOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.records.conversation import Conversation, Message
from oneshape.records.marks import DETAILS, MARKS, PIECES, has_loss, weight_of
from oneshape.records.notes import COUNTED, KEY, Notes
from oneshape.records.tools import read_tools
from oneshape.records.unused import has_prose
from oneshape.text.answers import PreparedChat
from oneshape.text.codec import Codec, Rendered
from oneshape.text.dialect import Dialect
from oneshape.text.lost import left_out, lost_reasoning, reasoning_of, unmatched_replies
from oneshape.text.outline import STAND_IN, Outline, with_blocks
from oneshape.text.template import PLAIN_TEMPLATE, RESERVED, Template
from oneshape.text.thoughts import with_reasoning_apart
from oneshape.text.tool_text import list_tools, spell_out_calls
from oneshape.text.trials import only_appends

_LONGEST_OUTLINE, _OUTLINES = 64, 1024
_REMEMBERED = 64
_OF_MESSAGES = {"role", "content", "tool_calls", PIECES, *MARKS, *DETAILS}
_OF_ROLE = {"assistant": ("reasoning_content",), "tool": ("name", "tool_call_id", "response")}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_EARLIER_REASONING = COUNTED + "the chat template leaves out the reasoning of earlier answers, and split_chats is off."


class _Shortcut(NamedTuple):
    """How the plain chats with one sequence of roles are rendered."""

    template: Template
    dialect: Dialect
    outline: Outline
    stop: str
    """What is added to the template's text."""
    given: tuple[str, ...]
    """If an answer begins with one of these, its span begins later."""


class ChatFormat:
    """A chat template, and a source's options for it. It pickles without transformers.

    Args:
        templates: The `chat_template` of a tokenizer or a processor: Jinja text, or several by name.
        special_tokens: The tokenizer's `special_tokens_map`.
        options: The source's keys.
        codec: The tokenizer, if a sequence is to be tokenized as a whole.
    """

    def __init__(
        self,
        templates: str | Mapping[str, str],
        special_tokens: Mapping[str, Any],
        options: EncodeOptions,
        codec: Codec | None = None,
    ) -> None:
        self._sources = {"default": templates} if isinstance(templates, str) else dict(templates)
        self._variables = {**special_tokens, **options.chat_template_kwargs}
        self._options = options
        self._joins = codec.joins if codec and options.split_chats else None
        self._eos = special_tokens.get("eos_token") or special_tokens.get("sep_token")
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

    def mentions(self, *words: str) -> bool:
        """Whether any of its templates has one of these words."""
        return any(word in source for source in self._sources.values() for word in words)

    def sequences(
        self, conversation: Conversation, first_answer: int = 0, notes: Notes | None = None
    ) -> list[Rendered]:
        """The chat in as few sequences as give each answer its own generation prompt, or in one without `split_chats`.

        The answers from message `first_answer` on have a loss as `loss_on` says, each in exactly one sequence.
        """
        if whole := self._by_outline(conversation, first_answer):
            return [whole]
        return self._sequences(conversation, first_answer, set() if notes is None else notes)

    def prompt(self, conversation: Conversation, notes: Notes | None = None) -> str:
        """The chat, followed by the opening of an answer."""
        chat = self._prepare(conversation, set() if notes is None else notes, prompt=True)
        text = chat.text(prompt=True)
        self._refuse(chat.lost_in(text, prompt=True))
        return text

    def _by_outline(self, conversation: Conversation, first_answer: int) -> Rendered | None:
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
        template, dialect, outline, stop, given = shortcut
        if (dialect.thoughts.opener or dialect.knows_reasoning) and any("</think>" in each for each in contents):
            return None
        shaped = messages if dialect.takes_strings else list(map(dialect.shaped, messages))
        text, blocks = (
            with_blocks(template, shaped) if template.has_generation_tags else (template.render(shaped), None)
        )
        spans = outline.spans_in(text := text + stop, contents)
        if spans is None or (blocks is not None and not blocks.issuperset(spans)):
            return None
        if given and any(text.startswith(given, start) for start, _ in spans):
            return None
        if self._joins and not template.has_generation_tags and any(self._joins(text, start) for start, _ in spans):
            return None
        return Rendered(text, spans)

    def _shortcut(self, roles: tuple[str, ...], first_answer: int) -> _Shortcut | None:
        if not {"system", "user", "assistant"}.issuperset(roles):
            return None
        messages = [{"role": role, "content": STAND_IN.format(index)} for index, role in enumerate(roles)]
        try:
            (text, spans, *_), *others = self._sequences(Conversation(messages, [], {}), first_answer, set())
        except DataError:
            return None
        template, dialect = self._learn(False, {})
        if others or not text.startswith(whole := template.render(dialect.all_shaped(messages))):
            return None
        given = () if template.has_generation_tags else tuple(filter(None, dialect.openings["user"].given))
        outline = Outline.of(text, spans, len(roles))
        return outline and _Shortcut(template, dialect, outline, text[len(whole) :], given)

    def _sequences(self, conversation: Conversation, first_answer: int, notes: Notes) -> list[Rendered]:
        self._require_marks_on_answers(conversation.messages)
        chat = self._prepare(conversation, notes)
        if self._options.loss_on == "all":
            return self._with_every_token(chat, notes)
        wanted = self._wanted(chat, first_answer)
        if not self._options.split_chats:
            whole, lost, stripped = chat.whole(wanted)
            self._refuse(lost)
            self._accept_stripped(chat, stripped, wanted[-1], notes)
            return [chat.rendered(whole, wanted)]
        if only_appends(chat):
            # A template may yet treat this chat's own words in a way that no trial has shown.
            with suppress(DataError):
                whole, lost, stripped = chat.whole(wanted)
                if not stripped and not any(lost) and chat.follows_prompts(whole, self._joins):
                    return [chat.rendered(whole, wanted)]
        found, lacking = chat.split(wanted, self._joins)
        self._refuse(lacking)
        return [chat.rendered(each, wanted) for each in found]

    def _with_every_token(self, chat: PreparedChat, notes: Notes) -> list[Rendered]:
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        text, split = chat.text(), self._options.split_chats
        lost = list(chat.lost_in(text))
        stripped = [index for index in answers if any(lost_reasoning(chat.messages[index], text))]
        if split and answers and (lost or stripped or not only_appends(chat)):
            # This setting also serves templates in whose text the answers cannot be found.
            with suppress(DataError):
                found, lacking = chat.split(answers, None, every_token=True)
                self._refuse(lacking)
                found[-1].spans[-1] = found[-1].spans[-1]._replace(stop=len(found[-1].text))
                return [Rendered(each.text, [span[:2] for span in each.spans], (), chat.held(each)) for each in found]
        self._refuse(lost)
        if stripped:
            self._accept_stripped(chat, stripped, stripped[0] if split else answers[-1], notes)
        text += chat.ending(text)
        return [Rendered(text, [(0, len(text))])]

    def _accept_stripped(self, chat: PreparedChat, stripped: list[int], needed: int, notes: Notes) -> None:
        """Counts a whole chat that lacks the reasoning of these answers, unless the `needed` one is among them."""
        if needed in stripped:
            self._refuse(lost_reasoning(chat.messages[needed], ""))
        elif stripped:
            notes.add(_EARLIER_REASONING)

    def _require_marks_on_answers(self, messages: list[Message]) -> None:
        for message in (message for message in messages if len(message) > 2):
            if self._options.loss_on == "all":
                if weight_of(message) != 1 or PIECES in message:
                    raise DataError("found a message with a weight, but loss_on: all treats all alike. Leave one out.")
            elif message["role"] != "assistant" and (has_loss(message) if PIECES in message else weight_of(message, 0)):
                raise DataError(
                    f"found a {message['role']} message that is marked to be learned, but only answers have a loss. "
                    "Remove its mark; or to learn every message, set loss_on: all."
                )

    def _wanted(self, chat: PreparedChat, first_answer: int) -> list[int]:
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

    def _prepare(self, conversation: Conversation, notes: Notes, *, prompt: bool = False) -> PreparedChat:
        messages, tools, variables = conversation
        # They differ from record to record, and have no bearing on what is learned about the template.
        documents = variables.get("documents")
        variables = {name: value for name, value in variables.items() if name != "documents"}
        template, dialect = self._learn(bool(tools), variables)
        reasons = any(message["role"] == "assistant" and reasoning_of(message) for message in messages)
        exact = self._options.split_chats
        if reasons and exact and not prompt and dialect.thinking_is_off:
            # A model only writes reasoning with thinking on, so that is meant unless the user has said otherwise.
            unset = [name for name in _THINKING_SWITCHES if name not in self._variables | variables]
            variables |= dict.fromkeys(unset if len(unset) == len(_THINKING_SWITCHES) else (), True)
            template, dialect = self._learn(bool(tools), variables)
        unread = (name for name, value in variables.items() if has_prose(value) and not template.mentions(name))
        self._refuse(f"the variable {name!r} of chat_template_kwargs" for name in unread)
        used = set(_OF_MESSAGES)
        for key in ("tools", "functions"):
            if listing := [each for each in messages if each.get(key) and not dialect.reads(each["role"], key)]:
                listed = [tool for message in listing for tool in read_tools(message[key])]
                tools = tools + [tool for at, tool in enumerate(listed) if tool not in tools + listed[:at]]
                template, dialect = self._learn(bool(tools), variables)
                used.add(key)
        for message in messages:
            for key in (message.keys() - used).difference(_OF_ROLE.get(message["role"], ())):
                if message[key] not in ("", []) and not dialect.reads(message["role"], key):
                    notes.add(KEY + key)
        if reasons and not (dialect.knows_reasoning or dialect.thoughts.opener):
            self._refuse(what for each in messages for what in lost_reasoning(each | {"content": ""}, ""))
        elif (always := reasons and exact and dialect.wants_reasoning_apart) or dialect.knows_reasoning:
            messages = [with_reasoning_apart(each, always) for each in messages]
        if not (exact and template.mentions("tool_responses")) and any("response" in each for each in messages):
            messages = [{key: value for key, value in each.items() if key != "response"} for each in messages]
        origins = list(range(len(messages)))
        if any(message["role"] == "developer" for message in messages) and not self.mentions("developer"):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        as_text = calls and self._as_text("tool calls and their replies", dialect.knows_calls, notes)
        if calls and (as_text or not dialect.reads("tool", "tool_call_id")):
            self._refuse(unmatched_replies(messages))
        if as_text:
            messages, origins = spell_out_calls(messages)
        if tools and self._as_text("the list of tools", dialect.knows_tools, notes):
            messages = list_tools(messages, tools, system=dialect.knows_system if prompt else dialect.keeps_system)
            tools, origins = [], [-1] * (len(messages) - len(origins)) + origins
        template = template.with_documents(documents) if documents else template
        eos = "" if self._options.allow_unrendered and not (exact and self._eos) else self._eos
        return PreparedChat(template, dialect, dialect.all_shaped(messages), tools, origins, eos)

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

    def _as_text(self, what: str, known: bool, notes: Notes) -> bool:
        """Whether this part of tool use has to be written into the messages."""
        if known or self._options.tool_format == "text":
            return self._options.tool_format == "text"
        if self._options.tool_format == "template":
            self._refuse([what])
            return False
        notes.add(
            f"{COUNTED}the chat template has no place for {what}, so oneshape writes that into the messages as text."
        )
        return True

    def _refuse(self, lost: Iterable[str]) -> None:
        """Raises for the first thing that the template leaves out, unless the source allows that."""
        for what in () if self._options.allow_unrendered else lost:
            raise left_out(what)


def _with_stand_ins(tokens: dict[str, Any]) -> dict[str, Any]:
    """The variables of `plain`, with SEP and CLS for a tokenizer that has no EOS."""
    if tokens.get("eos_token"):
        return tokens
    if not tokens.get("sep_token"):
        raise ConfigError("the tokenizer has no EOS or SEP token to end an answer. Name one in tokenizer.eos_token.")
    return {"bos_token": tokens.get("cls_token", "")} | tokens | {"eos_token": tokens["sep_token"]}
