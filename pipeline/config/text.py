"""The keys that say how records become examples."""

import datetime
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class EncodeOptions:
    """Keys of a source. Whatever differs from its default is part of the store's fingerprint.

    Args:
        columns: The column that plays each role, such as `{prompt: question}`, or a dotted path into one. None leaves
            out a role, any other column, or as `messages.KEY` a key of messages.
        loss_on: `answers` trains on every answer, `last` on the last one, and `all` on every token.
        as_chat: True puts a prompt and an answer that are strings through the chat template, and false joins them with
            nothing between. By default the source's records decide.
        generation_prompt: Leave out the last answer and end where the model would begin it.
        add_bos: Whether text that no template formats starts with BOS. By default, as the tokenizer does it.
        tool_format: Who writes tools, calls and replies. Under `auto`, oneshape writes as text what the template
            ignores. `text` always does, which also suits a template that takes one call in a message. Under `template`,
            it is an error if anything is ignored.
        allow_unrendered: Accept a chat of which the template leaves something out.
        special_tokens: Whether a special token that a record spells is that `token`, as in transformers, or plain
            `text`. With `auto` it is text, except in a chat that is already rendered and for markup such as `<think>`.
        split_chats: Whether a chat becomes several examples where its template rewrites earlier turns.
        chat_template_kwargs: Variables for the template, such as `{enable_thinking: false}`. A column of this name adds
            variables for its record.
        template_date: What a template gets for today's date, so that all hosts and runs agree.
    """

    columns: dict[str, str | None] = field(default_factory=dict)
    loss_on: Literal["answers", "last", "all"] = "answers"
    as_chat: bool | None = None
    generation_prompt: bool = False
    add_bos: bool | None = None
    tool_format: Literal["auto", "template", "text"] = "auto"
    allow_unrendered: bool = False
    special_tokens: Literal["auto", "token", "text"] = "auto"
    split_chats: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    template_date: str | datetime.date = "2025-01-01"

    def __post_init__(self) -> None:
        # YAML reads a date that is not in quotes as one.
        object.__setattr__(self, "template_date", str(self.template_date))
