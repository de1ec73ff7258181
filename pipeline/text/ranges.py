"""Finds the tokens that a range of characters touches, in the fastest of three ways that the tokenizer allows.

Landmarks: an answer starts a few tokens after a special token and ends right behind one. The third `<|im_start|>` of
the text is the third of the ids, and if those of `<|im_start|>assistant\\n` stand there, the answer starts after them.

Offsets: the tokenizer says which characters each token covers. The fast engine cannot.

Heads: a token that reaches across an edge is where the ids of the text up to that edge part from the whole text's. A
head is encoded only from a little before the last edge, so the work grows with a chat's length and not with its square.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from oneshape.text.engine import Encode

Ranges = list[tuple[int, int]]

_REACH, _REMEMBERED = 64, 1024
_SHORT_SEARCH = 2**14
_OVERLAP, _SHARED = 256, 4


class Landmark(NamedTuple):
    """The ids before an edge. The first is occurrence `number` of the `total` that its token has in the text."""

    ids: list[int]
    number: int
    total: int


class Landmarks:
    """The landmarks of one tokenizer."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = {index: token.content for index, token in backend.get_added_tokens_decoder().items()}
        self._known: dict[str, list[int]] = {}

    def before(self, text: str, spans: Ranges) -> list[Landmark] | None:
        """A landmark for each edge of each span, or None if an edge has no special token near it."""
        found = []
        # For each token: how far it has been counted, its count up to there, and its total.
        counts: dict[str, tuple[int, int, int]] = {}
        for edge in (edge for span in spans for edge in span):
            reach = max(edge - _REACH, 0)
            start = max(text.rfind("<", reach, edge), text.rfind("[", reach, edge))
            # A space becomes part of the next word's token, and white space runs together.
            merges = text[edge - 1 : edge] == " " or text[edge - 1 : edge + 1].isspace()
            if start < 0 or merges or not (ids := self._ids(text[start:edge])):
                return None
            token = self._added[ids[0]]
            counted, number, total = counts.get(token) or (0, 0, text.count(token))
            number += text.count(token, counted, start) - text.count(token, start, counted)
            counts[token] = start, number, total
            found.append(Landmark(ids, number, total))
        return found

    def _ids(self, words: str) -> list[int]:
        if (ids := self._known.get(words)) is None:
            ids = self._backend.encode(words, add_special_tokens=False).ids
            if not (ids and ids[0] in self._added and words.startswith(self._added[ids[0]])):
                ids = []
            if len(self._known) < _REMEMBERED:
                self._known[words] = ids
        return ids


def ranges_after(landmarks: list[Landmark], ids: np.ndarray) -> Ranges | None:
    """The range of tokens of each span, or None if the ids are not as the landmarks expect."""
    edges = []
    all_places = {token: (ids == token).nonzero()[0] for token in {landmark.ids[0] for landmark in landmarks}}
    for landmark in landmarks:
        places = all_places[landmark.ids[0]]
        if len(places) != landmark.total:
            return None
        start = int(places[landmark.number])
        if ids[start : start + len(landmark.ids)].tolist() != landmark.ids:
            return None
        edges.append(start + len(landmark.ids))
    return list(zip(edges[::2], edges[1::2], strict=True))


def range_by_offsets(encoding: tokenizers.Encoding, text: str, start: int, stop: int) -> tuple[int, int]:
    """The tokens that these characters touch."""
    # `encoding.offsets` would make a tuple for every token. Some tokenizers give white space to no token.
    tokens, offsets = range(len(encoding)), _offsets(encoding)
    first, after = _token_at(encoding, start), _token_at(encoding, stop)
    if first is None:
        first = bisect.bisect_right(tokens, start, key=lambda token: offsets(token)[1])
    if first < len(tokens):
        begin, end = offsets(first)
        # A header's token that takes in the white space after it is still the header's.
        first += begin < start and end < stop and text[start:end].isspace()
    if after is not None and offsets(after)[0] == stop:
        return first, after
    return first, bisect.bisect_left(tokens, stop, first, key=lambda token: offsets(token)[0])


def _token_at(encoding: tokenizers.Encoding, place: int) -> int | None:
    """The first token that covers a character. The tokenizer's own search begins at the first token every time."""
    if place < _SHORT_SEARCH:
        return encoding.char_to_token(place)
    offsets = _offsets(encoding)
    token = bisect.bisect_right(range(len(encoding)), place, key=lambda token: offsets(token)[1])
    return token if token < len(encoding) and offsets(token)[0] <= place else None


def _offsets(encoding: Any) -> Callable[[int], tuple[int, int]]:
    """The characters of a token. Each has some, since these texts are encoded without added special tokens."""
    return encoding.token_to_chars


class _Head(NamedTuple):
    """The text up to `edge` has the first `shared` ids of the whole text, and then its `own`."""

    edge: int
    shared: int
    own: np.ndarray


def ranges_by_heads(encode: Encode, text: str, ids: np.ndarray, spans: Ranges) -> Ranges:
    """The range of the text's `ids` that each span touches."""
    heads = list(_heads(encode, text, ids, [edge for span in spans for edge in span]))
    return [(a.shared, b.shared + bool(len(b.own))) for a, b in zip(heads[::2], heads[1::2], strict=True)]


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The number of ids that two sequences begin with alike."""
    count = min(len(first), len(second))
    different = np.flatnonzero(first[:count] != second[:count])
    return int(different[0]) if len(different) else count


def _heads(encode: Encode, text: str, ids: np.ndarray, edges: list[int]) -> Iterator[_Head]:
    last = _Head(0, 0, ids[:0])
    for edge in edges:
        start, rest = _continued(encode, text, ids, last, edge) or (0, encode([text[:edge]])[0])
        shared = shared_length(ids[start:], rest)
        yield (last := _Head(edge, start + shared, rest[shared:]))


def _continued(encode: Encode, text: str, ids: np.ndarray, last: _Head, edge: int) -> tuple[int, np.ndarray] | None:
    """The ids of the text up to `edge` from some token on, and the number of that token."""
    if not 4 * _OVERLAP < last.edge <= edge or last.shared < _SHARED:
        return None
    before, now = encode([text[last.edge - _OVERLAP : stop] for stop in (last.edge, edge)])
    known = np.concatenate([ids[last.shared - _SHARED : last.shared], last.own])
    at = len(before) - len(known)
    if at > 0 and np.array_equal(before[at:], known) and shared_length(before, now) >= at + _SHARED:
        return last.shared - _SHARED, now[at:]
    return None
