"""Finds the assistant's turns in a rendered chat, and the pieces of them that have a loss.

The chat is rendered a second time with a tag at both ends of every message that is not the assistant's. An answer lies
between two tags, and on both sides of it there is only the template's own text, so no message can pass for a marker:

    ...question[tag]<|im_end|> <|im_start|>assistant  answer<|im_end|>  <|im_start|>user [tag]question...
                    `------------ opening ---------'  `---- span ----'
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from oneshape.core.errors import DataError
from oneshape.records.conversation import Message, texts_of
from oneshape.records.marks import PIECES, weight_of
from oneshape.text.dialect import Dialect, for_reply
from oneshape.text.template import Template

Weighted = tuple[int, int, float]

_LEADING_MARKER = re.compile(r"<[^<>\n]+>")
_BLOCK = -1


class Span(NamedTuple):
    """The characters of an answer with its end-of-turn token, and its message: several if the template merges them."""

    start: int
    stop: int
    messages: range


class Places(NamedTuple):
    """Where things are in a chat's text."""

    messages: dict[int, tuple[int, int]]
    """The text of each message that is rendered and is not the assistant's, by its number."""
    blocks: list[tuple[int, int]]
    """The template's generation blocks."""


def find_places(template: Template, messages: list[Message], tools: list[dict[str, Any]], text: str) -> Places:
    """Where the other roles' messages are in `text`, which is what the template makes of the chat."""
    # Letters and digits pass through any filter unchanged.
    tag = next(tag for salt in itertools.count() if (tag := f"zq{salt}xj") not in text)
    for inside in (False, True):
        tagged = [
            message if _needs_no_tag(message, index) else _tagged(message, f"{tag}{index}{tag}", inside)
            for index, message in enumerate(messages)
        ]
        pieces = template.render(tagged, tools, brackets=(f"{tag}{_BLOCK}{tag}",) * 2).split(tag)
        if "".join(pieces[::2]) != text:
            continue
        found: dict[int, list[int]] = {}
        for position, number in zip(itertools.accumulate(map(len, pieces[::2])), pieces[1::2], strict=False):
            found.setdefault(int(number), []).append(position)
        edges = found.pop(_BLOCK, [])
        places = {
            index: _whole(messages[index], at[-1], text) if inside else (at[0], at[-1]) for index, at in found.items()
        }
        return Places(places, list(zip(edges[::2], edges[1::2], strict=False)))
    raise _lost("it formats a message in a way that depends on its very first or last characters")


def find_spans(dialect: Dialect, messages: list[Message], text: str, places: Places, *, tagged: bool) -> list[Span]:
    """The answers in order. If the template is `tagged` with generation blocks, those decide."""
    spans = []
    begins = sorted(begin for begin, _ in places.messages.values())
    for run in _runs(messages):
        first = run.start
        if any(0 < index < len(messages) and index not in places.messages for index in (first - 1, run.stop)):
            raise _lost(f"it leaves out a message next to message {first}")
        start = places.messages[first - 1][1] if first - 1 in places.messages else 0
        stop = begins[at] if (at := bisect.bisect_right(begins, start)) < len(begins) else None
        if tagged:
            end = len(text) if stop is None else stop
            near = places.blocks[bisect.bisect(places.blocks, (start,)) : bisect.bisect(places.blocks, (end,))]
            blocks = [(a, b) for a, b in near if a < b <= end]
            one_each = len(blocks) == len(run)
            found = [Span(*block, run[at : at + 1] if one_each else run) for at, block in enumerate(blocks)]
        else:
            start = _start(dialect, text, start, stop, messages[first - 1] if first else {"role": ""})
            stop = _stop(dialect, text, start, stop)
            found = list(_divided(dialect, messages, text, Span(start, stop, run)))
        if not found or any(span.start >= span.stop for span in found):
            raise _lost(f"message {first} comes out empty")
        spans += found
    return spans


def end_of_last(dialect: Dialect, text: str) -> int:
    """Where the answer that is a chat's last message ends."""
    return len(text) - len(dialect.trailer) if text.endswith(dialect.trailer) else len(text.rstrip())


def weighted_spans(text: str, spans: list[Span], messages: list[Message], wanted: list[int]) -> list[Weighted]:
    """The ranges of `text` that have a loss, within these spans of the `wanted` messages."""
    chosen = set(wanted)
    found: list[Weighted] = []
    for span in spans:
        own = [messages[index] for index in span.messages]
        if not chosen.issuperset(span.messages):
            raise DataError("the chat template runs an answer with a loss into one without. Make them one message.")
        if len(own) > 1 and (len(set(map(weight_of, own))) > 1 or any(PIECES in message for message in own)):
            raise DataError("the chat template runs answers of different weights together. Make them one message.")
        found += _pieces(text, span, own[0]) if PIECES in own[0] else [(span.start, span.stop, weight_of(own[0]))]
    return found


def _pieces(text: str, span: Span, message: Message) -> Iterator[Weighted]:
    """Reasoning, calls and the end of the turn have the message's weight, or else that of its last piece."""
    pieces, own = message[PIECES], weight_of(message)
    whole = "".join(words for words, _ in pieces).strip()
    at = max(text.rfind(whole, span.start, span.stop), span.start)
    edges: list[tuple[int, float]] = []
    for words, weight in pieces:
        if not words.strip():
            continue
        if (start := text.find(words.strip(), at, span.stop)) < 0:
            raise DataError(
                "the chat template rewrites an answer that has loss marks on its parts, so they cannot be followed. "
                "Mark the whole message, or remove the marks."
            )
        # White space goes with the word after it, as it does in most tokens.
        blank = not text[at:start].strip()
        edges.append((at if edges and blank else start, weight))
        at = start + len(words.strip())
    if not edges:
        edges = [(span.start, own)]
    opening = (span.start, own if text[span.start : edges[0][0]].strip() else edges[0][1])
    edges = [opening, *edges, (at, own or edges[-1][1])]
    # Neighbours of one weight are one range.
    edges = [edge for index, edge in enumerate(edges) if not index or edge[1] != edges[index - 1][1]]
    for (start, weight), (stop, _) in zip(edges, [*edges[1:], (span.stop, 0)], strict=True):
        if weight and start < stop:
            yield start, stop, weight


def _needs_no_tag(message: Message, index: int) -> bool:
    # A template may treat an empty system message as none, and a tag would change that.
    empty_system = index == 0 and message["role"] == "system" and not "".join(texts_of(message)).strip()
    return message["role"] == "assistant" or empty_system


def _tagged(message: Message, tag: str, inside: bool) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": _enclosed(content, tag, inside)}
    parts = [
        part | {"text": _enclosed(part["text"], tag, inside)} if part["type"] == "text" else part for part in content
    ]
    return message | {"content": parts if texts_of(message) else [*parts, {"type": "text", "text": tag}]}


def _enclosed(text: str, tag: str, inside: bool) -> str:
    """Tags go within any white space, which templates trim. `inside` spares the ends, which some templates test."""
    start = len(text) - len(text.lstrip())
    if inside:
        start += _marker_length(text.strip())
        return text[:start] + tag + text[start:]
    stop = max(len(text.rstrip()), start)
    return text[:start] + tag + text[start:stop] + tag + text[stop:]


def _marker_length(text: str) -> int:
    marker = _LEADING_MARKER.match(text)
    return marker.end() if marker else 0


def _whole(message: Message, tag: int, text: str) -> tuple[int, int]:
    """The place of a message from that of the one tag inside it."""
    words = (texts_of(message) or [""])[-1].strip()
    start = tag - _marker_length(words)
    if not text.startswith(words, start):
        raise _lost(f"it rewrites the text of a {message['role']} message")
    return start, start + len(words)


def _runs(messages: list[Message]) -> Iterator[range]:
    """The numbers of each run of the assistant's messages."""
    first = None
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            first = index if first is None else first
        elif first is not None:
            yield range(first, index)
            first = None
    if first is not None:
        yield range(first, len(messages))


def _start(dialect: Dialect, text: str, start: int, stop: int | None, before: Message) -> int:
    always, given, header = dialect.openings.get(before["role"]) or dialect.openings["user"]
    if before["role"] == "tool":
        always = for_reply(always, before)
    if before["role"] in dialect.openings and text.startswith(always, start):
        start += len(always)
    elif header.strip() and (found := text.find(header, start, stop)) >= 0:
        # White space, media or the list of tools came first.
        start = found + len(header)
    else:
        raise _lost(f"an answer does not open with {header!r}, as others do")
    for words in given:
        if not text.startswith(words, start):
            break
        start += len(words)
    return start


def _stop(dialect: Dialect, text: str, start: int, stop: int | None) -> int:
    if stop is None:
        return end_of_last(dialect, text)
    for closing in dialect.closings:
        if (closing.stop or closing.rest) and text.endswith(closing.stop + closing.rest, start, stop):
            return stop - len(closing.rest)
    trimmed = start + len(text[start:stop].rstrip())
    for closing in dialect.closings:
        if (rest := closing.rest.rstrip()) and text.endswith(closing.stop + rest, start, trimmed):
            return trimmed - len(rest)
    # The next header holds a tool's name, or media came before the next message's text.
    ends = [
        found + len(closing.stop)
        for closing in dialect.closings
        if closing.stop.strip() and (found := text.rfind(closing.stop, start, stop)) >= 0
    ]
    plain = dialect.closings[0]
    if not ends and plain.rest.strip() and (found := text.rfind(plain.stop + plain.rest.rstrip(), start, stop)) >= 0:
        ends = [found + len(plain.stop)]
    if not ends:
        raise _lost(f"an answer does not close with {plain.stop or plain.rest!r}, as others do")
    return max(ends)


def _divided(dialect: Dialect, messages: list[Message], text: str, run: Span) -> Iterator[Span]:
    """A span for each of several answers in a row, without the headers between them."""
    start, left = run.start, run.messages
    if len(left) > 1 and (joint := dialect.joint).strip():
        stop = dialect.closings[0].stop
        closer = joint.index(stop) + len(stop) if stop in joint else 0
        joints = [match.start() for match in re.compile(re.escape(joint)).finditer(text, run.start, run.stop)]
        quoted = [
            "".join([message.get("reasoning_content", ""), *texts_of(message)]).count(joint)
            for message in messages[left.start : left.stop]
        ]
        if len(joints) != sum(quoted) + len(left) - 1:
            raise _lost(f"it joins the answers from message {left.start} on in an unknown way")
        for index, passed in enumerate(itertools.accumulate(quoted[:-1])):
            yield Span(start, joints[passed + index] + closer, left[:1])
            start, left = joints[passed + index] + len(joint), left[1:]
    yield Span(start, run.stop, left)


def _lost(reason: str) -> DataError:
    return DataError(
        f"cannot tell where the answers are in what the chat template writes: {reason}. Set tokenizer.chat_template "
        "to one with {% generation %} blocks around the answers, or set loss_on: all."
    )
