"""Encodes a long text piece by piece, since a tokenizer takes over a hundred bytes for each byte that it is given.

Each piece begins with the end of the one before. That overlap is also encoded alone. Its last tokens are those of the
earlier piece, and its first those of the later. Where these two runs share some tokens, neither the earlier piece's
end nor the later one's start has had any effect, so the ids of the pieces are joined there:

    earlier     . . . a b c d e f
    overlap         x y b c d e f
    later           x y b c d g h . . .
"""

import re
import reprlib

import numpy as np

from oneshape.core.errors import DataError
from oneshape.text.engine import Encode
from oneshape.text.ranges import shared_length

PIECE = 2**16
LONGEST = 2**22
"""The most characters that are encoded at once, where no piece can end."""
_OVERLAP, _SHARED, _PHASES = 1024, 4, 128
_WORD_END = re.compile(r"(?<=\w)[\s.,;:!?\"\u3001\u3002\uff0c]")


def in_pieces(encode: Encode, texts: list[str], *, within_words: bool) -> list[np.ndarray]:
    """The same as `encode(texts)`. Only BPE allows a join `within_words`: other models weigh a word as a whole."""
    if max(map(len, texts), default=0) <= 2 * PIECE:
        return encode(texts)
    short = iter(encode([text for text in texts if len(text) <= 2 * PIECE]))
    return [next(short) if len(text) <= 2 * PIECE else _long(encode, text, within_words) for text in texts]


def _long(encode: Encode, text: str, within_words: bool) -> np.ndarray:
    parts = []
    # `ids` are those of the text from `start` to `stop`, and the first `known` of them belong to the piece before.
    start, stop, known = 0, PIECE, 0
    (ids,) = encode([text[:stop]])
    while stop < len(text):
        if within_words or len(_WORD_END.findall(text, max(stop - _OVERLAP, 0), stop)) > _SHARED:
            begin, overlap, settled = _overlap(encode, text, stop, ids[known:])
            (later,) = encode([text[begin : stop + PIECE]])
            if (joint := len(overlap) - settled + _SHARED) + _SHARED <= shared_length(overlap, later):
                parts.append(ids[known : len(ids) - settled + _SHARED])
                start, stop, known, ids = begin, stop + PIECE, joint, later
                continue
        if stop - start >= LONGEST:
            raise DataError(
                f"found over {LONGEST:,} characters from {reprlib.repr(text[start : start + 40])} on in which this "
                "tokenizer has no place to begin anew, expected fewer. Split the text, as with a `transform`."
            )
        stop = start + min(2 * (stop - start), LONGEST)
        (ids,) = encode([text[start:stop]])
    return np.concatenate([*parts, ids[known:]])


def _overlap(encode: Encode, text: str, stop: int, ids: np.ndarray) -> tuple[int, np.ndarray, int]:
    """Where an overlap begins, its ids, and how many of its last ones end `ids` too."""
    # In a run of digits or of one letter, the tokens depend on where the run is entered.
    for phase in range(_PHASES):
        begin = max(stop - _OVERLAP - phase, 0)
        (overlap,) = encode([text[begin:stop]])
        if 2 * (settled := shared_length(overlap[::-1], ids[::-1])) > len(overlap):
            break
    return begin, overlap, settled
