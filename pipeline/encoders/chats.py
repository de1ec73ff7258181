"""The one way from a record to rendered text, for text and for media: recognise, read, escape and render."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import xxhash

from oneshape.core.errors import ConfigError, DataError, located
from oneshape.encoders.base import Context, Encoder, Record
from oneshape.records.content import Chat, Content, content_key, text_of
from oneshape.records.layouts import Match, Recogniser
from oneshape.records.marks import PIECES
from oneshape.records.notes import Notes
from oneshape.records.reader import layout_note, read_content
from oneshape.text.chat import ChatFormat, Rendered
from oneshape.text.codec import make_codec
from oneshape.text.spelled import SpelledTokens


class ChatEncoder(Encoder):
    """The base of every encoder that reads documents, prompts, chats and pairs.

    Args:
        context: As for every encoder.
        templates: The chat template, if it is not the tokenizer's.
    """

    def __init__(self, context: Context, templates: Any = None) -> None:
        super().__init__(context)
        source, tokenizer = context.source, context.tokenizer
        if self.needs.pairs and (source.generation_prompt or source.loss_on == "all"):
            setting = "generation_prompt" if source.generation_prompt else "loss_on: all"
            raise ConfigError(f"{setting} does not go with {self._family}, which compares two answers. Leave it out.")
        self._codec: Any = None if tokenizer is None else make_codec(tokenizer)
        self._spelled: Any = self._codec and SpelledTokens(
            tokenizer, self._codec, as_text=source.special_tokens == "text"
        )
        templates = templates or getattr(tokenizer, "chat_template", None)
        self._format = ChatFormat(templates, tokenizer.special_tokens_map, source) if templates else None
        # A model that takes media is a chat model, so a prompt goes through its template unless the user says not to.
        self._as_chat = source.as_chat is not False if self.takes_files else source.as_chat
        self.identity = {"tokenizer": self._codec and self._codec.fingerprint, "chat_template": self._template_hash()}

    @cached_property
    def _recognise(self) -> Recogniser:
        """Made when first needed, since the `columns` of a source of processed examples are not roles."""
        source = self.source
        return Recogniser(
            source.columns, prompts=source.generation_prompt, pairs=self.needs.pairs, prefer_ids=self._codec is None
        )

    def _template_hash(self, more: Any = "") -> str | None:
        return self._format and xxhash.xxh3_64_hexdigest(f"{self._format.identity}{more}".encode())

    def _content(self, record: Record, match: Match, notes: Notes) -> Content:
        """What the record holds, which must be a pair if and only if the family takes pairs."""
        if self.needs.pairs and "pair" not in match.layout:
            raise DataError(
                f"found the columns {list(record)}, but {self._family} needs chosen and rejected. "
                "Name them in `columns`, or use a collator that takes one sequence, such as causal_lm."
            )
        if "pair" in match.layout and not self.needs.pairs:
            raise DataError(
                f"found a chosen and a rejected answer, but {self._family} takes one sequence. Use the collator "
                "preference; or train on one side, with columns: {completion: chosen} or {messages: chosen}."
            )
        prompts = self.source.generation_prompt
        content = read_content(record, match, notes, as_chat=self._as_chat, target=self.needs.target, prompts=prompts)
        notes.add(layout_note(match, content))
        return content

    def _escaped(self, content: Any, notes: Notes) -> tuple[int, Any]:
        """The hash of some content, and the content as it is to be rendered."""
        key = content_key(content, text := text_of(content))
        return key, self._spelled.escaped(content, text, notes) if self._spelled else content

    def _render(self, chat: Chat, notes: Notes) -> Rendered:
        """A chat through the template: with the spans that have a loss, or up to where its answer would begin."""
        if self._format is None:
            raise ConfigError(
                f"{self.source.label} holds chats, but the tokenizer has no chat template. Use the tokenizer of a chat "
                "model, or set tokenizer: {name: ..., chat_template: plain}, or the path of a Jinja file in place of "
                "plain."
            )
        if not self.source.generation_prompt:
            return self._format.render(*chat, notes)
        messages = chat.conversation.messages[: chat.first_answer or None]
        while messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise DataError("found only answers, expected a message to answer. Remove the record.")
        return Rendered(self._format.prompt(chat.conversation._replace(messages=messages), notes), [])

    def _render_pair(self, sides: Sequence[Chat], notes: Notes) -> list[Rendered]:
        """The chosen and the rejected side, whose answers must begin at one place."""
        rendered = []
        for name, side in zip(("chosen", "rejected"), sides, strict=True):
            with located(name):
                if any(PIECES in message for message in side.conversation.messages[side.first_answer :]):
                    raise DataError(
                        "found loss marks on parts of an answer, but a pair compares whole answers. Remove the marks."
                    )
                rendered.append(self._render(side, notes))
        shorter, longer = sorted((each.text[: each.spans[0][0]] for each in rendered), key=len)
        if not longer.startswith(shorter):
            raise DataError(
                "the text before the two answers differs, expected one prompt. With loss_on: last, only the last "
                "messages may differ; and a template must write the prompt alike whatever follows it."
            )
        return rendered
