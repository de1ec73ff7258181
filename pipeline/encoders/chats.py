"""The one way from a record to rendered text, for text and for media: recognise, read, escape and render."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.inputs import IGNORE
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.encoders.base import Context, Encoder, Record
from oneshape.encoders.joins import Joins
from oneshape.records.answers import SEVERAL
from oneshape.records.content import Answers, Chat, Completion, Content, Document, Pair, TokenIds, content_key, text_of
from oneshape.records.conversation import Conversation, texts_of
from oneshape.records.marks import PIECES, has_loss
from oneshape.records.notes import Notes
from oneshape.records.reader import read_content
from oneshape.records.record_types import Match, Recogniser
from oneshape.records.unused import UnreadError
from oneshape.text.builtin import BuiltinTokenizer
from oneshape.text.chat import ChatFormat
from oneshape.text.codec import Rendered, make_codec
from oneshape.text.spelled import SpelledTokens


class ChatEncoder(Encoder):
    """The base of every encoder that reads documents, prompts, chats and pairs.

    Args:
        context: As for every encoder.
        templates: The chat template, if it is not the tokenizer's.

    Attributes:
        continuations: Whether the source's strings are continuations, once that is known; see `joins`.
    """

    continuations: bool | None = None

    def __init__(self, context: Context, templates: Any = None) -> None:
        super().__init__(context)
        source, tokenizer = context.source, context.tokenizer
        if self.needs.pairs and (source.generation_prompt or source.loss_on == "all"):
            setting = "generation_prompt" if source.generation_prompt else "loss_on: all"
            raise ConfigError(f"{setting} does not go with {self._family}, which compares two answers. Leave it out.")
        self._codec: Any = None if tokenizer is None else make_codec(tokenizer)
        self._spelled: Any = self._codec and SpelledTokens(tokenizer, self._codec, source.special_tokens)
        templates = templates or getattr(tokenizer, "chat_template", None)
        self._format = ChatFormat(templates, tokenizer.special_tokens_map, source, self._codec) if templates else None
        self._joins = Joins(
            templated=bool(templates),
            is_rendered=self._spelled.is_rendered if self._spelled else bool,
            toy=isinstance(tokenizer, BuiltinTokenizer) and not self.takes_files,
        )
        self.identity = {"tokenizer": self._codec and self._codec.fingerprint, "chat_template": self._template_hash()}

    @cached_property
    def _recognise(self) -> Recogniser:
        """Made when first needed, since the `columns` of a source of processed examples are not roles."""
        source = self.source
        return Recogniser(
            source.columns,
            prompts=source.generation_prompt,
            pairs=self.needs.pairs,
            compares=bool(self.needs.max_answers),
            prefer_ids=self._codec is None,
            reasons=bool(self._format and source.as_chat is not False and self._format.mentions("think", "reasoning")),
        )

    def _template_hash(self, more: Any = "") -> str | None:
        return xxhash.xxh3_64_hexdigest(f"{self._format.identity}{more}".encode()) if self._format else None

    def _content(self, record: Record, match: Match, notes: Notes, join: str | None) -> Content:
        """What the record holds: a pair if and only if the family takes pairs. `as_chat` overrules `join`."""
        if self.needs.pairs and "pair" not in match.type:
            raise DataError(
                f"found the columns {list(record)}, but {self._family} needs chosen and rejected. "
                "Name them in `columns`, or use a collator that takes one sequence, such as causal_lm."
            )
        if "pair" in match.type and not self.needs.pairs:
            raise DataError(
                f"found a chosen and a rejected answer, but {self._family} takes one sequence. Use the collator "
                "preference; or train on one side, with columns: {completion: chosen} or {messages: chosen}."
            )
        if match.type in SEVERAL and (self.takes_files or (match.type == "choices" and not self.needs.max_answers)):
            raise UnreadError({match.columns[match.type]: (f"the {match.type} in {match.columns[match.type]!r}", "")})
        as_chat, prompts = self.source.as_chat, self.source.generation_prompt
        join = join if as_chat is None else None if as_chat else ""
        return read_content(record, match, notes, as_chat=as_chat, join=join, target=self.needs.target, prompts=prompts)

    def _escaped(self, content: Any, notes: Notes, templated: bool = True) -> tuple[int, Any]:
        """The hash of some content, and the content as it is to be rendered."""
        key = content_key(content, text := text_of(content))
        return key, self._spelled.escaped(content, text, notes, templated=templated) if self._spelled else content

    def _render(self, chat: Chat, notes: Notes, compared: bool = False) -> list[Rendered]:
        """A chat through the template: the sequences that train its answers, or the one that ends before an answer."""
        if self._format is None:
            raise ConfigError(
                f"{self.source.label} holds chats, but the tokenizer has no chat template. Use the tokenizer of a chat "
                "model, or set tokenizer: {name: ..., chat_template: plain}, or the path of a Jinja file in place of "
                "plain."
            )
        if not self.source.generation_prompt:
            if len(sequences := self._format.sequences(*chat, notes)) > 1 and (compared or self.needs.labelled):
                whole = "an answer that is compared with others" if compared else "a chat with example_fields"
                raise DataError(
                    "found several answers that the chat template writes in another way once more follows, but "
                    f"{whole} is one sequence. Give each answer a record of its own; or set loss_on: last; or to "
                    "train on the rewritten ones, set split_chats: false."
                )
            return sequences
        messages = chat.conversation.messages[: chat.first_answer or None]
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise DataError("found only answers, expected a message to answer. Remove the record.")
        text = self._format.prompt(chat.conversation._replace(messages=messages), notes)
        return [Rendered(text, [], messages=len(messages))]

    def _render_pair(self, sides: Sequence[Chat], notes: Notes) -> list[Rendered]:
        """The chosen and the rejected side, whose answers must begin at one place."""
        rendered = []
        for name, side in zip(("chosen", "rejected"), sides, strict=True):
            with located(name):
                if any(PIECES in message for message in side.conversation.messages[side.first_answer :]):
                    raise DataError(
                        "found loss marks on parts of an answer, but a pair compares whole answers. Remove the marks."
                    )
                rendered += self._render(side, notes, compared=True)
        shorter, longer = sorted((each.text[: each.spans[0][0]] for each in rendered), key=len)
        if not longer.startswith(shorter):
            raise DataError(
                "the text before the two answers differs, expected one prompt. With loss_on: last, only the last "
                "messages may differ; and a template must write the prompt alike whatever follows it."
            )
        return rendered


def prompt_length(chat: Chat) -> int:
    """How many messages come before the first answer to learn. A greeting before the user speaks is no answer."""
    messages = chat.conversation.messages
    asked = "user" not in [message["role"] for message in messages]
    for index, message in enumerate(messages):
        if message["role"] == "user":
            asked = True
        elif asked and message["role"] == "assistant" and index >= chat.first_answer and has_loss(message):
            return index
    return len(messages)


def prompt_key(content: Content) -> int | None:
    """The hash that all answers to one prompt share, or None if there is no prompt. It leaves media out."""
    if isinstance(content, Pair | Answers):
        content = content.each[0] if isinstance(content, Answers) else content.chosen
    if isinstance(content, Document):
        return None
    if isinstance(content, TokenIds):
        ids = prompt_ids(content.columns)
        return None if ids is None else content_key(TokenIds({"input_ids": ids}), "")
    if isinstance(content, Completion):
        said = ["user", content.prompt.strip()]
    else:
        (messages, tools, variables), said = content.conversation, []
        for message in messages[: prompt_length(content)]:
            said += message["role"], "".join(texts_of(message)).strip()
        if tools or "documents" in variables:
            said += "tools", text_of(Chat(Conversation([], tools, {"documents": variables.get("documents")})))
    return content_key(content, "\0".join(said)) if any(said[1::2]) else None


def prompt_ids(columns: Mapping[str, Any]) -> np.ndarray | None:
    """The ids before the first loss, of one sequence or of a pair's chosen side, if there are more than a BOS."""
    side = "chosen_" if "chosen_input_ids" in columns else ""
    ids, labels = columns.get(side + "input_ids"), columns.get(side + "labels")
    if ids is None or labels is None or np.shape(ids) != np.shape(labels):
        return None
    return ids[:first] if (first := np.argmax(labels != IGNORE)) > 1 else None
