"""Says which of a chat's answers, and which pieces of them, have a loss, and with what weight."""

from collections.abc import Iterator

from oneshape.core.errors import DataError
from oneshape.records.conversation import Message
from oneshape.records.marks import PIECES, weight_of
from oneshape.text.spans import Span

Weighted = tuple[int, int, float]


def weighted_spans(text: str, spans: list[Span], messages: list[Message], wanted: list[int]) -> list[Weighted]:
    """The ranges of `text` that have a loss, within the spans of the `wanted` messages."""
    chosen = set(wanted)
    found: list[Weighted] = []
    for span in spans:
        if chosen.isdisjoint(span.messages):
            continue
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
