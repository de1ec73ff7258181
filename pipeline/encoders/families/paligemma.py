"""A prompt with images and its answer, for PaliGemma, which has no chat template.

<image> <image> BOS prompt \\n answer EOS
"""

from dataclasses import replace

import numpy as np

from oneshape.core.errors import ConfigError, DataError
from oneshape.encoders.base import Context, Record
from oneshape.encoders.media import Side
from oneshape.encoders.processor import ProcessorEncoder
from oneshape.media.items import Item
from oneshape.records.conversation import Message
from oneshape.records.marks import weight_of
from oneshape.records.notes import Notes
from oneshape.records.record_types import Match
from oneshape.text.codec import Rendered
from oneshape.text.ranges import Ranges


class PaliGemmaEncoder(ProcessorEncoder):
    """Images with no marker go first. A `text` column is a caption: the answer to an empty prompt."""

    def __init__(self, context: Context) -> None:
        source, options, family = context.source, context.processor_options, context.collator.name
        if source.loss_on == "all" or options.chat_template:
            key = "processor.chat_template" if options.chat_template else "loss_on"
            raise ConfigError(f"{key}: {family} has one format, whose prefix sees all of itself. Leave this key out.")
        super().__init__(context._replace(source=replace(source, unmarked_media="first")), "{# not used #}")
        self._bos, self._eos = context.tokenizer.bos_token, context.tokenizer.eos_token

    def _join(self, record: Record, match: Match) -> None:
        """The model's own format sets a prompt off from its answer."""

    def _render_side(self, side: Side, notes: Notes) -> list[Rendered]:
        self._require_plain(side, notes)
        token, (prompt, answer) = self._expander.require("image"), self._texts(side)
        if prompt.count(token) != len(side.slots) or token in answer:
            raise DataError(f"found an image in the answer, or {token} as text, but {self._family} takes neither.")
        before, last, after = prompt.rpartition(token)
        prefix = f"{before}{last}{self._bos}{after}\n"
        text = prefix + answer.removesuffix(self._eos) + self._eos
        return [Rendered(text, [(len(prefix), len(text))])]

    def _encode(
        self, rendered: Rendered, items: list[Item], replacements: list[str], templated: bool
    ) -> tuple[np.ndarray, Ranges, list[float]]:
        start = rendered.spans[0][0]
        text, _ = self._expander.expand(rendered.text[:start], items, replacements)
        prefix, suffix = self._spelled.encode([text, rendered.text[start:]])
        ids = prefix if self.source.generation_prompt else np.concatenate([prefix, suffix])
        return ids, [(len(prefix), len(ids))], []

    def _texts(self, side: Side) -> tuple[str, str]:
        """The prompt, with a placeholder for each image, and the answer."""
        messages = side.chat.conversation.messages
        token, roles = self._expander.require("image"), [message["role"] for message in messages]
        texts = [_text(message, token) for message in messages]
        if not side.templated and len(messages) == 1:
            caption = texts[0].replace(token, "")
            return token * texts[0].count(token), caption.strip() if token in texts[0] else caption
        if roles == ["user"] and self.source.generation_prompt:
            return texts[0], ""
        if roles != ["user", "assistant"] or not weight_of(messages[1]):
            raise DataError(
                f"found the turns {roles}, but {self._family} takes one prompt and one answer, which has a loss. "
                "Give each answer a record of its own."
            )
        return texts[0], texts[1]


def _text(message: Message, token: str) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", token) for part in content)
