"""Finds the tokens of spans for a tokenizer that gives no offsets, by encoding the text up to each edge: its head.

A token that reaches across an edge is where a head's ids part from the whole text's. A head is encoded only from a
little before the last edge, so that the work grows with a chat's length and not with its square. That holds if the
short text has the last ids of the head before it; otherwise the whole head is encoded.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oneshape.text.engine import Encode

_OVERLAP, _SHARED = 256, 4


class _Head(NamedTuple):
    """The text up to `edge` has the first `shared` ids of the whole text, and then its `own`."""

    edge: int
    shared: int
    own: np.ndarray


def ranges_by_heads(encode: Encode, text: str, ids: np.ndarray, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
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
