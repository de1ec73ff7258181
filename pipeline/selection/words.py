"""Reads token ids as words, without case, accents, punctuation or spacing, and hashes runs of those.

Each id stands for some bytes, so no tokenizer is run. Plain text goes the same way, with each byte as its own id.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from oneshape.core.examples import Ragged, starts_of
from oneshape.text.builtin import BuiltinTokenizer

SHORTEST, RUN = 8, 13
"""A run has 13 words, as in GPT-3's report. A text of 8 words or more is a run by itself."""
_BASE, _MIX = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9)
_BREAK, _ALONE, _DIGIT = -1, 1 << 24, 1 << 25
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


class Spelling(NamedTuple):
    """The bytes of all ids end to end, and where those of each begin."""

    data: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, pieces: Sequence[bytes]) -> "Spelling":
        """From the bytes of each id."""
        return cls(
            np.frombuffer(bytearray().join(pieces), np.uint8), starts_of(np.array([*map(len, pieces)], np.int64))
        )


class Words(NamedTuple):
    """The hashes of each text's words, even for a number or a single letter, and the token at which each begins."""

    hashes: Ragged
    places: np.ndarray


def spelling_of(tokenizer: Any) -> Spelling:
    """That of a tokenizer. A special token is a space."""
    if isinstance(tokenizer, BuiltinTokenizer):
        return Spelling.of(tokenizer.pieces())
    tokens = [token or " " for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
    marks = Counter(token[:1] if token[:1] in "Ġ▁" else "##" if token[:2] == "##" else token[-4:] for token in tokens)
    style = max(("▁", "Ġ", "##", "</w>"), key=marks.__getitem__)
    # Byte-level BPE writes the bytes that are not printable as the characters from 256 on.
    hidden = [*range(33), *range(127, 161), 173]
    unhide = {256 + index: byte for index, byte in enumerate(hidden)}

    def spelled(token: str) -> bytes:
        if style == "Ġ":
            return token.translate(unhide).encode("latin-1", errors="replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if style == "##":
            token = token[2:] if token.startswith("##") else f" {token}"
        return token.replace("▁", " ").replace("</w>", " ").encode(errors="replace")

    pieces = list(map(spelled, tokens))
    special = [index for index, token in getattr(tokenizer, "added_tokens_decoder", {}).items() if token.special]
    for index in (*tokenizer.all_special_ids, *special):
        pieces[index] = b" "
    return Spelling.of(pieces)


def words_of(ids: Ragged, spelling: Spelling) -> Words:
    """The words of each run of ids. An id that the tokenizer does not have is a space."""
    hashes, counts, places = _words(ids.values, ids.lengths, *spelling, _folding())
    return Words(Ragged(hashes, counts), places)


def words_of_texts(texts: Sequence[bytes]) -> Words:
    """The words of texts in UTF-8."""
    data, starts = Spelling.of(texts)
    return words_of(
        Ragged(data.astype(np.int32), np.diff(starts)), Spelling(np.arange(256, dtype=np.uint8), np.arange(257))
    )


@functools.cache
def _folding() -> np.ndarray:
    """For each character, up to three that stand for it, with flags; or `_BREAK`; or nothing, as for an accent."""
    table = np.zeros((0x10000, 3), np.int32)
    table[:, 0] = _BREAK
    for code, letter in enumerate(map(chr, range(0x10000))):
        if letter.isalnum():
            plain = [each for each in unicodedata.normalize("NFKD", letter.upper().casefold()) if each.isalnum()][
                :3
            ] or [letter]
            flags = _ALONE if _UNSPACED.match(plain[0]) else _DIGIT * plain[0].isdigit()
            table[code, : len(plain)] = [ord(each.lower()[0]) | flags for each in plain]
        elif unicodedata.category(letter) in ("Mn", "Mc", "Me", "Cf"):
            table[code, 0] = 0
    return table


@numba.njit(cache=True, nogil=True)
def _words(
    ids: np.ndarray, lengths: np.ndarray, data: np.ndarray, starts: np.ndarray, folding: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    room = len(lengths)
    for token in ids:
        room += (starts[token + 1] - starts[token] + 2) // 2 if 0 <= token < len(starts) - 1 else 1
    hashes, places, counts = np.empty(room, np.uint64), np.empty(room, np.int32), np.zeros(len(lengths), np.int64)
    at = found = 0
    for text in range(len(lengths)):
        before, state, size, letters, code, waiting, alone = found, np.uint64(0), 0, 0, 0, 0, False
        for place in range(lengths[text] + 1):
            token = ids[at + place] if place < lengths[text] else -1
            known = 0 <= token < len(starts) - 1
            for index in range(starts[token], starts[token + 1]) if known else range(1):
                byte = data[index] if known else 32
                if byte < 0x80:
                    code, waiting = byte, 0
                elif byte >= 0xC0:
                    waiting = 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
                    code = byte & (0x3F >> waiting)
                elif waiting:
                    code, waiting = code << 6 | byte & 0x3F, waiting - 1
                else:
                    code = 32
                if waiting:
                    continue
                for part in range(3 if code < 0x10000 else 1):
                    letter = folding[code, part] if code < 0x10000 else code | _ALONE if code >= 0x20000 else _BREAK
                    if not letter:
                        break
                    if size and (letter == _BREAK or alone or letter & _ALONE):
                        state = (state ^ state >> np.uint64(31)) * _MIX
                        hashes[found] = state << np.uint64(1) | np.uint64(letters > 1 or alone)
                        found, state, size, letters = found + 1, np.uint64(0), 0, 0
                    if letter != _BREAK:
                        if not size:
                            places[found] = place
                        state, size, alone = (state + np.uint64(letter)) * _BASE, size + 1, bool(letter & _ALONE)
                        letters += not letter & _DIGIT
        counts[text], at = found - before, at + lengths[text]
    return hashes[:found], counts, places[:found]


@numba.njit(cache=True, nogil=True)
def _run_hash(words: np.ndarray, stop: int, length: int) -> Any:
    state = np.uint64(0)
    for at in range(stop - length, stop):
        state = state * _BASE + words[at]
    return state


@numba.njit(cache=True, nogil=True)
def runs_of(words: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each run: its hash, that of its last `SHORTEST` words, its text and its first word.

    One that is nearly all numbers and letters, as a table or a formula is, says little and is left out.
    """
    hashes, ends = np.empty(len(words), np.uint64), np.empty(len(words), np.uint64)
    texts, firsts, at, found = np.empty(len(words), np.int64), np.empty(len(words), np.int64), 0, 0
    for text in range(len(counts)):
        length = min(counts[text], RUN)
        for stop in range(at + length, at + counts[text] + 1 if length >= SHORTEST else 0):
            if (words[stop - length : stop] & np.uint64(1)).sum() >= 3:
                hashes[found], ends[found] = _run_hash(words, stop, length), _run_hash(words, stop, SHORTEST)
                texts[found], firsts[found] = text, stop - length
                found += 1
        at += counts[text]
    return hashes[:found], ends[:found], texts[:found], firsts[:found]


def sieve_of(ends: np.ndarray) -> np.ndarray:
    """Bits that say which hashes may be among these."""
    sieve = np.zeros(1 << (4 * len(ends)).bit_length(), np.uint8)
    slots = (ends * _MIX >> np.uint64(24)) % np.uint64(8 * len(sieve))
    np.bitwise_or.at(sieve, slots >> np.uint64(3), (1 << (slots & np.uint64(7))).astype(np.uint8))
    return sieve


@numba.njit(cache=True, nogil=True)
def find_runs(words: np.ndarray, counts: np.ndarray, in_order: np.ndarray, sieve: np.ndarray) -> np.ndarray:
    """Each place where a text has one of the runs, as `text * len(in_order) + run`."""
    found, at, mask, oldest = [np.int64(0)][:0], 0, np.uint64(8 * len(sieve) - 1), np.uint64(1)
    for _ in range(SHORTEST):
        oldest *= _BASE
    for text in range(len(counts)):
        end = np.uint64(0)
        for stop in range(at + 1, at + counts[text] + 1):
            end = end * _BASE + words[stop - 1]
            if stop - at > SHORTEST:
                end -= oldest * words[stop - 1 - SHORTEST]
            slot = (end * _MIX >> np.uint64(24)) & mask
            if stop - at >= SHORTEST and sieve[slot >> np.uint64(3)] >> (slot & np.uint64(7)) & np.uint64(1):
                for length in range(SHORTEST, min(RUN, stop - at) + 1):
                    wanted = _run_hash(words, stop, length)
                    run = np.searchsorted(in_order, wanted)
                    while run < len(in_order) and in_order[run] == wanted:
                        found.append(text * len(in_order) + run)
                        run += 1
        at += counts[text]
    return np.array(found, np.int64)
