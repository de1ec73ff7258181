"""Puts each answer of a chat after the text that the model gets for it at inference, in as few sequences as can be.

That text is the generation prompt of the messages before the answer. Most templates only ever append, so the whole chat
has every such prompt as a prefix, and is one sequence. Others rewrite earlier turns:

    answer 1    <user> Q1 <assistant> <think> R1 </think> A1 <end>
    answer 2    <user> Q1 <assistant> A1 <end> <user> Q2 <assistant> <think> R2 </think> A2 <end>

An answer then shares the sequence of a later one only if that begins with all of its own.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oneshape.core.errors import ConfigError, DataError
from oneshape.records.conversation import Message, texts_of
from oneshape.text.codec import BREAK, Rendered
from oneshape.text.dialect import Dialect, common_start
from oneshape.text.lost import left_out, lost_answers, lost_inputs, lost_messages, lost_reasoning
from oneshape.text.spans import Places, Span, end_of_last, find_places, find_spans, weighted_spans
from oneshape.text.template import Template

Joins = Callable[[str, int], bool]

_TAG = "zq0placed"


class Laid(NamedTuple):
    """A sequence, the answers in it that have a loss, and the number of messages that it holds."""

    text: str
    spans: list[Span]
    messages: int


class PreparedChat(NamedTuple):
    """A chat in the form that its template reads.

    Attributes:
        origins: For each message, its number in the conversation as it was given.
        eos: What ends an answer if the template has nothing for that. None if the tokenizer has no such token.
    """

    template: Template
    dialect: Dialect
    messages: list[Message]
    tools: list[dict[str, Any]]
    origins: list[int]
    eos: str | None

    def text(self, count: int | None = None, *, prompt: bool = False) -> str:
        """What the template makes of the first `count` messages."""
        return self.template.render(self.messages[:count], self.tools, prompt=prompt)

    def ending(self, text: str, last: int = -1) -> str:
        """What the template leaves off a text that ends with this message, without which a model would not stop."""
        message, closings = self.messages[last], self.dialect.closings
        closing = closings[-1] if "tool_calls" in message else closings[0]
        if message["role"] != "assistant":
            return ""
        if self.dialect.never_stops:
            if self.eos is None:
                raise ConfigError(
                    "the chat template ends an answer with no token, and the tokenizer has no EOS, so the model would "
                    "not learn to stop. Name one in tokenizer.eos_token."
                )
            return "" if text.rstrip().endswith(self.eos) else self.eos
        return "" if text.rstrip().endswith(closing.stop) else closing.missing

    def lost_in(self, text: str, *, prompt: bool = False) -> Iterator[str]:
        """What a text of the whole chat lacks, but for reasoning."""
        yield from lost_messages(self.messages, text, lambda index: self._is_placed(index, prompt=prompt))
        yield from lost_answers(self.messages, text)
        yield from lost_inputs(self.tools, self.template.documents, text)

    def whole(self, wanted: list[int]) -> tuple[Laid, Iterator[str], list[int]]:
        """The chat as one sequence, what that lacks, and the `wanted` answers whose reasoning it lacks."""
        messages, text = self.messages, self.text()
        places = self._places(text)
        lacking = list(lost_messages(messages, text, places.messages.__contains__))
        tagged = self.template.has_generation_tags
        try:
            spans = find_spans(self.dialect, messages, text, places, tagged=tagged)
        except DataError as error:
            raise left_out(lacking[0]) if lacking else error from None
        # This also proves that no span stops short of its answer. Generation blocks may leave out what they like.
        own = {index: text if tagged else text[span.start : span.stop] for span in spans for index in span.messages}
        written = text if tagged else "\n".join(text[start:stop] for start, stop, _ in spans)
        lost = itertools.chain(
            lacking, lost_answers(messages, written), lost_inputs(self.tools, self.template.documents, text)
        )
        stripped = [index for index in wanted if any(lost_reasoning(messages[index], own.get(index, "")))]
        if wanted[-1] == len(messages) - 1 and not text[spans[-1].stop :].strip() and (stop := self.ending(text)):
            text += stop
            spans[-1] = spans[-1]._replace(stop=len(text))
        chosen = set(wanted)
        spans = [span for span in spans if not chosen.isdisjoint(span.messages)]
        return Laid(text, spans, len(messages)), lost, stripped

    def follows_prompts(self, laid: Laid, joins: Joins | None) -> bool:
        """Whether each answer in the whole chat has all of its prompt's end before it, and no token across that."""
        if self.template.has_generation_tags:
            return True
        openings = self.dialect.openings
        for start, _, run in laid.spans:
            opening = openings.get(self.messages[run.start - 1]["role"]) or openings["user"]
            if not laid.text.endswith("".join(opening.given), 0, start) or (joins and joins(laid.text, start)):
                return False
        return True

    def split(
        self, wanted: list[int], joins: Joins | None, *, every_token: bool = False
    ) -> tuple[list[Laid], list[str]]:
        """The fewest sequences that have each `wanted` answer as at inference, and what they lack.

        With `every_token`, the span of an answer begins where the answer before it ends.
        """
        found: list[Laid] = []
        lost: list[str] = []
        done = count = len(self.messages)
        for before, index in reversed(list(itertools.pairwise([-1, *wanted]))):
            if index >= done:
                continue
            own, prompt = self._alone(index, joins, lost)
            done, last = own.spans[0].messages.start, not found
            lost += self._lost_before(prompt, before + 1, done)
            if last:
                lost += lost_inputs(self.tools, self.template.documents, own.text)
            if last and index < count - 1:
                found.append(Laid(whole := self.text(), [], count))
                lost += self._lost_before(whole, index + 1, count)
            host, spans = next(((each, spans) for each in found if (spans := self._within(own, each.text))), (None, []))
            if host is None:
                found.append(host := own._replace(spans=[]))
                spans = own.spans
            if every_token:
                spans = [spans[-1]._replace(start=self._end_of(before, index + 1, len(prompt)))]
            host.spans[:0] = spans
        if every_token and wanted[-1] < count - 1:
            rest = self._end_of(wanted[-1], count, len(found[0].text))
            found[0].spans.append(Span(rest, len(found[0].text), range(wanted[-1] + 1, count)))
        return [each for each in reversed(found) if each.spans], lost

    def rendered(self, laid: Laid, wanted: list[int]) -> Rendered:
        """A sequence with the weights that its answers have."""
        chosen = weighted_spans(laid.text, laid.spans, self.messages, wanted)
        weights = tuple(float(weight) for *_, weight in chosen)
        spans = [span[:2] for span in chosen]
        return Rendered(laid.text, spans, () if set(weights) == {1} else weights, self.held(laid))

    def held(self, laid: Laid) -> int:
        """The number of the given messages that a sequence holds, or 0 for all."""
        return 0 if laid.messages == len(self.messages) else self.origins[laid.messages - 1] + 1

    def _alone(self, index: int, joins: Joins | None, lost: list[str]) -> tuple[Laid, str]:
        """The sequence that ends with this answer, and its prompt."""
        dialect, template, first = self.dialect, self.template, index
        try:
            prompt, text = self.text(index, prompt=True) if index else None, self.text(index + 1)
        except DataError:
            if any(message["role"] == "user" for message in self.messages[:index]):
                raise
            prompt = None
        if prompt is None:
            # A greeting before any question has no prompt that the template would write.
            laid = self.whole([index])[0]
            text, spans = laid.text[: laid.spans[-1].stop], laid.spans
            lost += [*lost_answers([self.messages[index]], text), *lost_reasoning(self.messages[index], text)]
            return Laid(text, spans, index + 1), text[: spans[0].start]
        header, as_marked = dialect.thoughts.before(prompt), template.has_generation_tags or not dialect.has_prompt
        if as_marked or not text.startswith(header):
            spans = [span for span in self._spans(index + 1, text) if index in span.messages]
            if (first := spans[0].messages.start) < index:
                prompt = self.text(first, prompt=True) if first else text[: spans[0].start]
            start = len(prompt) if text.startswith(prompt) else spans[0].start
        else:
            start = len(prompt if text.startswith(prompt) else header)
            spans = [Span(start, end_of_last(dialect, text), range(index, index + 1))]
        answers = self.messages[first : index + 1]
        own = prompt + dialect.thoughts.continued(prompt, text[start:], answers[0], lost)
        if not (as_marked and own == text):
            spans = [Span(len(prompt), spans[-1].stop + len(own) - len(text), spans[0].messages)]
        written = own[len(prompt) :]
        lost += [*lost_answers(answers, written), *(what for each in answers for what in lost_reasoning(each, written))]
        if not own[spans[-1].stop :].strip() and (stop := self.ending(own, index)):
            own += stop
            spans[-1] = spans[-1]._replace(stop=len(own))
        if template.holds_reply(self.messages[index + 1 : index + 2]):
            # The reply is written inside the answer's turn, which therefore does not end here.
            shared = len(common_start(own, self.text(index + 2)))
            if own[shared:].strip() == dialect.closings[0].stop:
                own, spans[-1] = own[:shared], spans[-1]._replace(stop=shared)
        start = spans[0].start
        if joins and not template.has_generation_tags and joins(own, start):
            own = own[:start] + BREAK + own[start:]
            spans = [span._replace(start=span.start + 1, stop=span.stop + 1) for span in spans]
        return Laid(own, spans, index + 1), prompt

    def _within(self, own: Laid, text: str) -> list[Span]:
        """The spans of an answer in a longer sequence, if that has it after the same prompt and with the same words."""
        start, stop = own.spans[0].start, own.spans[-1].stop
        if text.startswith(own.text[:stop]):
            return own.spans
        # Qwen3 writes an empty block of reasoning only in the last answer. It is none of the answer's own words.
        thoughts, prompt = self.dialect.thoughts, own.text[:start]
        bare = thoughts.without_empty(own.text[start:stop])
        alike = len(own.spans) == 1 and thoughts.before(prompt) == prompt and text.startswith(prompt + bare)
        return [own.spans[0]._replace(stop=start + len(bare))] if alike else []

    def _end_of(self, answer: int, count: int, most: int) -> int:
        """Where an earlier answer ends in the text of the first `count` messages."""
        spans = self._spans(count, self.text(count)) if answer >= 0 else []
        return min(max((span.stop for span in spans if answer in span.messages), default=0), most)

    def _lost_before(self, text: str, start: int, stop: int) -> Iterator[str]:
        """Of messages with no loss. What an answer says beside a call counts as reasoning in some templates."""
        messages = self.messages[start:stop]
        yield from lost_messages(
            messages, text, lambda index: self._is_placed(start + index, stop, prompt=stop < len(self.messages))
        )
        yield from lost_answers([each | {"content": ""} if "tool_calls" in each else each for each in messages], text)

    def _is_placed(self, index: int, count: int | None = None, *, prompt: bool = False) -> bool:
        """Whether a message is written to its very end in the text of the first `count`."""
        changed = list(self.messages)
        changed[index] = self.dialect.shaped(changed[index] | {"content": "".join(texts_of(changed[index])) + _TAG})
        return _TAG in self._replace(messages=changed).text(count, prompt=prompt)

    def _places(self, text: str, count: int | None = None) -> Places:
        return find_places(self.template, self.messages[:count], self.tools, text)

    def _spans(self, count: int, text: str) -> list[Span]:
        places, tagged = self._places(text, count), self.template.has_generation_tags
        return find_spans(self.dialect, self.messages[:count], text, places, tagged=tagged)
