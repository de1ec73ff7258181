"""The block of reasoning that begins an answer, which a generation prompt may already have opened or closed."""

import re
import reprlib

from oneshape.records.conversation import Message, texts_of
from oneshape.records.marks import PIECES
from oneshape.text.lost import lost_reasoning, parted, reasoning_of

_MARKERS = (("<think>", "</think>", "\n\n"), ("<|channel>thought", "<channel|>", ""))
"""What opens and closes a block, and what follows it."""


class Thoughts:
    """How one template marks reasoning. If it has none of the known markers, `opener` is empty and no text changes."""

    def __init__(self, source: str) -> None:
        known = (each for each in _MARKERS if each[0] in source or each[1] in source)
        self.opener, self._closer, self._gap = next(known, ("", "", ""))
        self._empty = re.compile(rf"\s*(?:{re.escape(self.opener)}\s*)?{re.escape(self._closer)}\s*")

    def before(self, prompt: str) -> str:
        """A prompt without the open or empty block at its end."""
        for marker in (self._closer, self.opener):
            if marker and prompt.rstrip().endswith(marker):
                prompt = prompt[: prompt.rindex(marker)]
        return prompt

    def closed_by(self, prompt: str) -> bool:
        """Whether a prompt leaves no room for reasoning."""
        return bool(self._closer) and prompt.rstrip().endswith(self._closer)

    def without_empty(self, answer: str) -> str:
        """An answer without the empty block that it may begin with."""
        return answer[found.end() :] if self.opener and (found := self._empty.match(answer)) else answer

    def continued(self, prompt: str, answer: str, message: Message, lost: list[str]) -> str:
        """What the model must write after the prompt, given what the template writes for the answer."""
        if not self.opener:
            return answer
        if self.closed_by(prompt):
            if reasoning := reasoning_of(message):
                lost.append(
                    f"the reasoning {reprlib.repr(reasoning[0].strip())}, since its generation prompt has thinking "
                    "switched off (see chat_template_kwargs)"
                )
                return answer.partition(self._closer)[2].lstrip() or answer
            return self.without_empty(answer)
        if any(lost_reasoning(message, answer)):
            # DeepSeek-R1's template takes the reasoning even from the last answer.
            answer = self._block(message) + self.without_empty(answer).lstrip()
        if not prompt.rstrip().endswith(self.opener):
            return answer
        if answer.lstrip().startswith(self.opener):
            rest = answer.lstrip().removeprefix(self.opener)
            return rest.removeprefix(prompt[len(prompt.rstrip()) :])
        quoted = parted("".join(texts_of(message)))[1].count(self._closer)
        return answer if answer.count(self._closer) > quoted else self._closer + self._gap + answer

    def _block(self, message: Message) -> str:
        if given := message.get("reasoning_content", "").strip():
            return f"{self.opener}\n{given}\n{self._closer}{self._gap}"
        thought, rest = parted("".join(texts_of(message)))
        return self.opener + thought + self._closer + rest[: len(rest) - len(rest.lstrip())]


def with_reasoning_apart(message: Message, always: bool) -> Message:
    """An answer with the reasoning that begins its content as its `reasoning_content`.

    Unless `always`, only if it quotes `</think>`, at which a template would cut a content that lacks that key.
    """
    content = message["content"]
    if message["role"] != "assistant" or not isinstance(content, str) or "</think>" not in content:
        return message
    thought, rest = parted(content)
    if message.get("reasoning_content") or PIECES in message or not (always or "</think>" in rest):
        return message
    return message | {"reasoning_content": thought.strip(), "content": rest.lstrip()}
