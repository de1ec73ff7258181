"""Puts special tokens around ids, and gives them their labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import LOSS_WEIGHTS
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Ragged
from oneshape.text.codec import Codec
from oneshape.text.ranges import Ranges, shared_length

Columns = dict[str, np.ndarray]
SIDES = ("chosen_", "rejected_")


class Framing:
    """The special tokens of text that no template formats. Those that the text spells out are not added again.

    Args:
        codec: The tokenizer.
        add_bos: Whether text starts with BOS; None to do as the tokenizer does.
        target: Frame the target of an encoder-decoder model.
    """

    def __init__(self, codec: Codec, add_bos: bool | None, *, target: bool = False) -> None:
        self._bos, self._eos = codec.bos_id, codec.eos_id
        prefix, suffix = (codec.target_prefix, codec.target_suffix) if target else (codec.prefix, codec.suffix)
        if add_bos and self._bos is None:
            raise ConfigError("add_bos: the tokenizer has no BOS or CLS token. Name one in tokenizer.bos_token.")
        if add_bos is False:
            prefix = []
        elif add_bos and self._bos not in prefix:
            prefix = [self._bos, *prefix]  # type: ignore[list-item]
        self._prefix = np.array(prefix, np.int32)
        self._suffix = np.array(suffix if self._eos is None or self._eos in suffix else [*suffix, self._eos], np.int32)
        self._opens_with_bos = self._bos in prefix

    def __call__(self, ids: np.ndarray, *, close: bool = True) -> tuple[np.ndarray, int]:
        """The ids with one BOS at most and, if `close`, one EOS; and how far that moved them."""
        start, stop = 0, len(ids)
        while start < stop and ids[start] == self._bos:
            start += 1
        if start and not self._opens_with_bos:
            start -= 1
        if not close:
            return np.concatenate([self._prefix, ids[start:]]), len(self._prefix) - start
        if self._eos is None:
            raise ConfigError("the tokenizer has no EOS or SEP token to end a text. Name one in tokenizer.eos_token.")
        while stop > start and ids[stop - 1] == self._eos:
            stop -= 1
        return np.concatenate([self._prefix, ids[start:stop], self._suffix]), len(self._prefix) - start

    def all(self, texts: list[np.ndarray]) -> Ragged:
        """The framed ids of many texts."""
        lengths, added = np.array(list(map(len, texts)), np.int64), len(self._prefix) + len(self._suffix)
        if self._eos is not None and lengths.all():
            parts = [self._prefix, self._prefix, self._suffix] * len(texts)
            parts[1::3] = texts
            values, ends = np.concatenate(parts), np.cumsum(lengths + added) - len(self._suffix)
            if not ((values[ends - lengths] == self._bos) | (values[ends - 1] == self._eos)).any():
                return Ragged(values, lengths + added)
        return Ragged.of([self(ids)[0] for ids in texts])


def labelled(ids: np.ndarray, ranges: Ranges) -> Columns:
    """The ids, with a loss on these ranges of them."""
    labels = np.full(len(ids), IGNORE, np.int32)
    for start, stop in ranges:
        labels[start:stop] = ids[start:stop]
    if not any(stop > max(start, 1) for start, stop in ranges):
        raise DataError("found no token to learn, expected an answer after a prompt. Remove the record.")
    return {"input_ids": ids, "labels": labels}


def paired(chosen: tuple[np.ndarray, Ranges], rejected: tuple[np.ndarray, Ranges]) -> Columns:
    """Both sides with one prompt. If an answer's first characters merge into the prompt's last token, both lose it."""
    boundary = min(chosen[1][0][0], rejected[1][0][0], shared_length(chosen[0], rejected[0]))
    columns: Columns = {}
    for side, (ids, ranges) in (("chosen", chosen), ("rejected", rejected)):
        own = labelled(ids, [(boundary, ranges[0][1]), *ranges[1:]])
        columns |= {f"{side}_{name}": array for name, array in own.items()}
    return columns


def from_one_prompt(answers: Sequence[Mapping[str, np.ndarray]]) -> None:
    """Has the labels of these answers begin at one place, as those of a pair do, so that their scores compare."""
    if all("labels" in each for each in answers):
        firsts = [int(np.argmax(each["labels"] != IGNORE)) for each in answers]
        boundary = min(*firsts, *(shared_length(answers[0]["input_ids"], each["input_ids"]) for each in answers))
        for each, first in zip(answers, firsts, strict=True):
            each["labels"][boundary:first] = each["input_ids"][boundary:first]


def weighted(
    prefixes: Sequence[str], sides: Sequence[tuple[np.ndarray, Ranges]], weights: Sequence[Sequence[float]]
) -> Columns:
    """The `loss_weights` of each side whose ranges have weights. Tokens in no range take that of the next."""
    columns = {}
    for prefix, (ids, ranges), own in zip(prefixes, sides, weights, strict=True):
        if own:
            values = columns[prefix + LOSS_WEIGHTS] = np.ones(len(ids), np.float32)
            start = 0
            for (_, stop), weight in zip(ranges, own, strict=True):
                values[start:stop], start = weight, max(start, stop)
    return columns
