"""Finds the tokens of a span from the special tokens near its edges, which spares the tokenizer its offsets.

An answer starts a few tokens after a special token and ends right behind one. The third `<|im_start|>` of the text is
the third of the ids, and if the ids of `<|im_start|>assistant\\n` stand there, the answer starts after them.
"""

from typing import NamedTuple

import numpy as np
import tokenizers

_REACH = 64
_REMEMBERED = 1024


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

    def before(self, text: str, spans: list[tuple[int, int]]) -> list[Landmark] | None:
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


def ranges_after(landmarks: list[Landmark], ids: np.ndarray) -> list[tuple[int, int]] | None:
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
