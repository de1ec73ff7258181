"""Learns from a few trial chats what a template can express, and how it opens and closes the assistant's turns."""

import itertools
import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from oneshape.core.errors import DataError
from oneshape.records.cells import to_json
from oneshape.records.conversation import Message, texts_of
from oneshape.text.template import Template
from oneshape.text.thoughts import Thoughts

_ASK, _ANSWER, _AGAIN, _OTHER, _ARGUMENT, _REPLY, _ABOUT = (f"trial{number}words" for number in range(7))
_NAME, _ID, _OTHER_ID = "trialname", "trialid00", "otherone1"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TRIAL_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _ABOUT, "parameters": _PARAMETERS}}]
_REASONING_KEYS = ("thinking", "reasoning", "thought", "tool_plan")
_MARKER = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]|\[\|\w+\|\]")
_PIECE = re.compile(rf"{_MARKER.pattern}|\w+|.", re.DOTALL)


class Opening(NamedTuple):
    """What stands between a message's text and the answer to it."""

    always: str
    """Before every answer, such as `<|im_end|>\\n<|im_start|>assistant\\n`."""
    given: tuple[str, ...]
    """What may follow and has no loss: the rest of a plain answer's header, and then what a generation prompt adds,
    such as `<think>\\n`. An answer that begins with reasoning or a call may have neither."""
    header: str
    """The end of `always` that does not belong to the message before."""


class Closing(NamedTuple):
    """What stands between an answer and the next message's text."""

    stop: str
    """The end-of-turn token, which has a loss."""
    rest: str
    missing: str
    """What the template leaves off when the answer is the chat's last message, up to the end of that token."""


class Dialect:
    """What trials show of one template.

    Attributes:
        verdicts: What `trials.py` has found out about kinds of chats.
    """

    def __init__(self, template: Template) -> None:
        self._template, self.thoughts = template, Thoughts(template.source)
        self.verdicts: dict[Any, bool] = {}
        self._read: dict[tuple[str, str], bool] = {}
        self._usual_tools: list[dict[str, Any]] | None = None
        if self._raw([_user(_ASK)]) is None and self._raw([_user(_ASK)], TRIAL_TOOLS):
            # A template for tool use may fail without any.
            self._usual_tools = TRIAL_TOOLS
        self.takes_strings = _ASK in (self._raw([_user(_ASK)]) or "")
        parts = [{"type": "text", "text": _ASK}, {"type": "text", "text": _AGAIN}]
        text = self._raw([{"role": "user", "content": parts}]) or ""
        self.takes_parts = _ASK in text and _AGAIN in text and repr(parts) not in text
        self._reasoning_as_part = False
        if self.takes_parts and template.mentions("thinking"):
            # Mistral's templates read a part of the content, and no key.
            self._reasoning_as_part = _OTHER not in self._try([_user(_ASK), _THOUGHTFUL])
            text = self._try([_user(_ASK), _THOUGHTFUL])
            self._reasoning_as_part &= _OTHER in text and not re.search("[\"']thinking[\"']", text)

    def all_shaped(self, messages: list[Message]) -> list[Message]:
        """A chat in a form that the template takes."""
        as_strings = any("tool_calls" in message for message in messages) and self.string_arguments
        return [self.shaped(message, string_arguments=as_strings) for message in messages]

    def shaped(self, message: Message, *, string_arguments: bool = False) -> Message:
        """The message with its content, its reasoning and its calls' arguments in a form that the template takes."""
        content = message["content"]
        if isinstance(content, str):
            if not self.takes_strings and self.takes_parts:
                message = message | {"content": [{"type": "text", "text": content}]}
        elif not self.takes_parts and all(part["type"] == "text" for part in content):
            message = message | {"content": "".join(texts_of(message))}
        else:
            # A template must not get at the objects that hold media.
            plain = [{key: item if isinstance(item, str) else True for key, item in part.items()} for part in content]
            message = message | {"content": plain}
        if reasoning := message.get("reasoning_content"):
            message = dict.fromkeys(filter(self._template.mentions, _REASONING_KEYS), reasoning) | message
            if self._reasoning_as_part:
                content = message["content"]
                parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
                message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
        if string_arguments and "tool_calls" in message:
            message = message | {"tool_calls": [_with_string_arguments(call) for call in message["tool_calls"]]}
        return message

    def reads(self, role: str, key: str) -> bool:
        """Whether this key of a message of this role makes any difference."""
        if not self._template.mentions(key):
            return False
        if (role, key) not in self._read:
            chat = [*(_TOOL_USE if self.knows_calls else [_user(_ASK)]), _assistant(_ANSWER)]
            chat = [{"role": role, "content": _OTHER}, *chat] if role in ("system", "developer") else chat
            values = (None, _ABOUT, TRIAL_TOOLS)
            trials = [[each | {key: v} if each["role"] == role and v else each for each in chat] for v in values]
            self._read[role, key] = len(set(map(self._try, trials))) > 1
        return self._read[role, key]

    @cached_property
    def knows_system(self) -> bool:
        """Whether a system message is rendered."""
        return _OTHER in self._try([{"role": "system", "content": _OTHER}, _user(_ASK)])

    @cached_property
    def keeps_system(self) -> bool:
        """Whether it is so in a chat that ends with an answer."""
        return _OTHER in self._try([{"role": "system", "content": _OTHER}, _user(_ASK), _assistant(_ANSWER)])

    @cached_property
    def knows_tools(self) -> bool:
        """Whether the list of tools is rendered."""
        return _ABOUT in self._try([_user(_ASK)], TRIAL_TOOLS)

    @cached_property
    def knows_reasoning(self) -> bool:
        """Whether the last answer's `reasoning_content` is rendered."""
        return _OTHER in self._try([_user(_ASK), _THOUGHTFUL])

    @cached_property
    def wants_reasoning_apart(self) -> bool:
        """Whether it has a place for reasoning, but would not put a `<think>` block of the content there."""
        if not self.knows_reasoning:
            return self.thoughts.opener not in ("", "<think>")
        inline = _assistant(f"<think>{_OTHER}</think>{_ANSWER}")
        return len({"".join(self._try([_user(_ASK), answer]).split()) for answer in (inline, _THOUGHTFUL)}) > 1

    @cached_property
    def thinking_is_off(self) -> bool:
        """Whether the generation prompt leaves no room for reasoning."""
        return self.thoughts.closed_by(self._try([_user(_ASK)], prompt=True))

    @cached_property
    def has_prompt(self) -> bool:
        """Whether a generation prompt adds anything to a chat."""
        return self._try([_user(_ASK)]) != self._try([_user(_ASK)], prompt=True)

    @cached_property
    def never_stops(self) -> bool:
        """Whether nothing but white space ends an answer."""
        return not (self.closings[0].stop + self._last_tail).strip()

    @cached_property
    def string_arguments(self) -> bool:
        """Whether the arguments of a call must be JSON in a string."""
        return _ARGUMENT not in (self._raw([self.shaped(message) for message in _TOOL_USE]) or "")

    @cached_property
    def knows_calls(self) -> bool:
        """Whether tool calls and the replies to them are rendered."""
        text = self._try(_TOOL_USE)
        return _ARGUMENT in text and _REPLY in text

    @cached_property
    def openings(self) -> dict[str, Opening]:
        """The opening of an answer to a `user` and, if the template knows them, to a `tool`."""
        found = {"user": self._opening([_user(_ASK)], _ASK)}
        return found | {"tool": self._opening(_TOOL_USE, _REPLY)} if self.knows_calls else found

    @cached_property
    def closings(self) -> list[Closing]:
        """The closing of an answer before a user's message and, if the template knows them, of a call."""
        between = _between(self._try([_user(_ASK), _assistant(_ANSWER), _user(_AGAIN)]), _ANSWER, _AGAIN)
        closer = common_start(between, self._unprompted(self._last_tail))
        if not closer.strip() and (marker := _MARKER.match(between.lstrip())):
            # The last turn ends in another way than the others, or only the next role's token ends a turn.
            closer = between[: between.index(marker[0]) + len(marker[0])]
        closings = [_closing(closer, between, self._last_tail)]
        if self.knows_calls:
            between = _between(self._try(_TOOL_USE), _ARGUMENT, _REPLY)
            tail = _between(self._try(_TOOL_USE[:2]), _ARGUMENT)
            closer, stop = common_start(between, self._unprompted(tail)), closings[0].stop
            marker = _MARKER.match(between, len(between) - len(between[len(closer) :].lstrip()))
            if marker and not (stop.strip() and stop in closer) and (marker[0] == stop or not self._last_tail.strip()):
                closer = between[: marker.end()]
            closings.append(_closing(closer, between, tail))
        return closings

    @cached_property
    def trailer(self) -> str:
        """What follows the last answer's end-of-turn token."""
        stop, tail = self.closings[0].stop, self._last_tail
        return tail.partition(stop)[2] if stop.strip() and stop in tail else tail[len(tail.rstrip() or tail) :]

    @cached_property
    def joint(self) -> str:
        """What stands between two answers in a row."""
        text = self._try([_user(_ASK), _assistant(_ANSWER), _assistant(_OTHER), _user(_AGAIN)])
        opening = self.openings["user"]
        lead = _between(text, _ASK, _ANSWER).removeprefix(opening.always).removeprefix(opening.given[0])
        return _between(text, _ANSWER, _OTHER).removesuffix(lead)

    @cached_property
    def _last_tail(self) -> str:
        return _between(self._try([_user(_ASK), _assistant(_ANSWER)]), _ANSWER)

    def _unprompted(self, tail: str) -> str:
        """The end of a chat without the generation prompt, which some templates write even when none is asked for."""
        usual = self.openings["user"]
        opening = (usual.always + usual.given[0]).strip()
        marker = _MARKER.match(opening)
        if marker and tail.rstrip().endswith(opening):
            return tail[: tail.rindex(opening) + marker.end()]
        # The marker that opens a chat's first turn opens the others too.
        text = self._try([_user(_ASK)]).removeprefix(self._template.bos_token)
        if (opener := _MARKER.match(text.lstrip())) and (first := _MARKER.search(tail)):
            # Unless it only stands there alone, as a token that both begins and ends a text does.
            kept = first.start() if _MARKER.match(tail, first.end()) else first.end()
            return tail[:kept] + tail[kept:].partition(opener[0])[0]
        return tail

    def _opening(self, messages: list[Message], last_words: str) -> Opening:
        unprompted = _between(self._try(messages), last_words)
        prompted = _between(self._try(messages, prompt=True), last_words)
        answered = [*messages, _assistant(_ANSWER)]
        last, earlier = (
            _between(self._try(chat), last_words, _ANSWER) for chat in (answered, [*answered, _user(_AGAIN)])
        )
        always = common_start(last, earlier or last)
        if prompted == unprompted and not self.has_prompt:
            # With no generation prompt, all before the answer's text is its header, but for a space that joins a word.
            always = prompted = always.removesuffix(" ")
        shared = common_start(always, prompted)
        rest = always[len(shared) :].strip()
        if rest and unprompted.startswith(shared) and prompted[len(shared) :].rstrip().endswith(rest):
            # The generation prompt comes to the same header by another way.
            prompted = always
        always = plain = common_start(always, prompted)
        others = [(_THOUGHTFUL, _OTHER)]
        others += [(_assistant("") | {"tool_calls": [TRIAL_CALL]}, _ARGUMENT)] if self.knows_calls else []
        for answer, words in others:
            if other := _between(self._try([*messages, answer]), last_words, words):
                always = common_start(always, other) or always
        header = always[len(common_start(always, unprompted)) :]
        header = header if header.strip() else always
        if last_words == _REPLY:
            # What names the call differs from one reply to the next.
            renamed = json.loads(json.dumps(answered).replace(_ID, _OTHER_ID).replace(_NAME, _OTHER_ID))
            other = _between(self._try(renamed), last_words, _ANSWER)
            pairs = zip(_PIECE.findall(last)[::-1], _PIECE.findall(other or last)[::-1], strict=False)
            alike = sum(len(piece) for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            unnamed = always[len(last) - alike :]
            header = unnamed if unnamed.strip() and len(unnamed) < len(header) else header
        return Opening(always, (plain[len(always) :], prompted[len(plain) :]), header)

    def _try(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, *, prompt: bool = False) -> str:
        return self._raw(self.all_shaped(messages), tools, prompt) or ""

    def _raw(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str | None:
        try:
            return self._template.render(messages, tools or self._usual_tools, prompt=prompt)
        except DataError:
            return None


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


TRIAL_CALL: dict[str, Any] = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"x": _ARGUMENT}}}
_THOUGHTFUL = _assistant(_ANSWER) | {"reasoning_content": _OTHER}
_TOOL_USE = [
    _user(_ASK),
    _assistant("") | {"tool_calls": [TRIAL_CALL]},
    {"role": "tool", "content": _REPLY, "name": _NAME, "tool_call_id": _ID},
]


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = to_json(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _between(text: str, first: str, second: str | None = None) -> str:
    """The text after `first`, up to `second` or the end. Empty if one of them is not there."""
    rest = text.partition(first)[2]
    return rest if second is None else rest[: max(rest.find(second), 0)]


def common_start(first: str, second: str) -> str:
    """What two texts begin with, in whole markers and words: `<think>` and `</think>` have nothing in common."""
    pairs = zip(_PIECE.findall(first), _PIECE.findall(second), strict=False)
    return "".join(piece for piece, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _closing(closer: str, between: str, last: str) -> Closing:
    """`closer` begins `between`. `last` is what stands in its place at the end of a chat."""
    closer = closer.rstrip() or closer
    missing = closer[len(last) :] if closer.startswith(last) and closer.strip() else ""
    return Closing(_PIECE.findall(closer)[-1] if closer.strip() else closer, between[len(closer) :], missing)


def for_reply(text: str, message: Message) -> str:
    """A template's own text, as it would be beside this reply of a tool."""
    return text.replace(_ID, str(message.get("tool_call_id", ""))).replace(_NAME, str(message.get("name", "")))
