"""Encodes a long text piece by piece, since a tokenizer takes over a hundred bytes for each byte that it is given.

Each piece begins with the end of the one before. A cut holds only if both give that stretch the same last tokens, and
no token reaches across the cut. Then the ids are those of the whole text.
"""

import re

import numpy as np

from oneshape.text.engine import Encode

PIECE = 2**16
_OVERLAP, _SHARED = 256, 4
_WORD_END = re.compile(r"(?<=\w)[ \n.,;:!?\"\u3001\u3002\uff0c]")


def in_pieces(encode: Encode, texts: list[str]) -> list[np.ndarray]:
    """The same as `encode(texts)`."""
    if max(map(len, texts), default=0) <= 2 * PIECE:
        return encode(texts)
    short = iter(encode([text for text in texts if len(text) <= 2 * PIECE]))
    return [next(short) if len(text) <= 2 * PIECE else _long(encode, text) for text in texts]


def _long(encode: Encode, text: str) -> np.ndarray:
    parts = []
    # The piece under way begins at `start`, and its first `known` ids belong to the piece before.
    start, known, reach = 0, 0, PIECE
    while found := _WORD_END.search(text, start + reach, len(text) - _OVERLAP):
        cut = found.start()
        overlap, across = encode([text[cut - _OVERLAP : cut], text[cut - _OVERLAP : cut + _OVERLAP]])
        if len(overlap) <= _SHARED or not np.array_equal(across[: len(overlap)], overlap):
            reach = cut + 1 - start
            continue
        (ids,) = encode([text[start:cut]])
        if not np.array_equal(ids[-_SHARED:], overlap[-_SHARED:]):
            reach = 2 * (cut - start)
            continue
        parts.append(ids[known:])
        start, known, reach = cut - _OVERLAP, len(overlap), PIECE
    return np.concatenate([*parts, encode([text[start:]])[0][known:]])
