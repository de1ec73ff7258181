"""T5's span corruption."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numba
import numpy as np

from oneshape.collators.objectives.objective import Objective, Vocabulary, put, uniform
from oneshape.core.examples import Examples, Ragged
from oneshape.core.options import Between, Probability, TokenId


@dataclass(frozen=True, kw_only=True)
class SpanOptions:
    """The option `span_corruption` of `seq2seq`.

    Args:
        density: The share of tokens that are hidden from the encoder.
        mean_span: The mean length of a hidden span.
        sentinels: The tokens or ids that replace an example's spans. By default they are `<extra_id_0>`, `<extra_id_1>`
            and so on.
    """

    density: Probability = 0.15
    mean_span: Annotated[float, Between(1)] = 3.0
    sentinels: tuple[TokenId, ...] = ()


def with_sentinels(given: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """The option, with the ids of the sentinels that it names or else of the tokenizer's own."""
    if isinstance(named := given.get("sentinels"), list | tuple):
        return {**given, "sentinels": vocabulary.ids(named, "collator.span_corruption.sentinels")}
    own = (vocabulary.find(f"<extra_id_{n}>") or vocabulary.find(f"▁<extra_id_{n}>") for n in itertools.count())
    return {"sentinels": list(itertools.takewhile(lambda index: index is not None, own)), **given}


@dataclass(frozen=True)
class SpanCorruption(Objective):
    """For `a b c d e f eos`, with the sentinels X and Y:

        input_ids   a X d e Y eos
        labels      X b c Y f eos

    A piece that does not end with EOS gets one. Its counts are those of a piece as long that does, so that they follow
    from its length.
    """

    name: ClassVar[str] = "span_corruption"

    options: SpanOptions
    eos_id: int

    def apply(self, examples: Examples, seeds: np.ndarray) -> Examples:
        ids, sentinels = examples.tokens("input_ids"), np.array(self.options.sentinels, np.int32)
        hidden, spans = self._counts(ids.lengths)
        # Only an example that no plan has cut can have more spans than there are sentinels.
        spans = np.minimum(spans, len(sentinels))
        bodies = ids.lengths - (ids.values[np.cumsum(ids.lengths) - 1] == self.eos_id)
        sizes = bodies - hidden + spans + 1, hidden + spans + 1
        inputs, targets = (Ragged(np.empty(size.sum(), np.int32), size) for size in sizes)
        counts = (ids.lengths, bodies, hidden, spans)
        _corrupt(ids.values, *counts, seeds, sentinels, self.eos_id, inputs.values, targets.values)
        return Examples(examples.count, {"input_ids": inputs, "labels": targets})

    def room(self, lengths: np.ndarray) -> dict[str, np.ndarray]:
        hidden, spans = self._counts(lengths)
        return {"tokens": lengths - hidden + spans + 1, "target_tokens": hidden + spans + 1}

    def unused(self, pieces: int, ends: int) -> int:
        return ends

    def labelled(self, lengths: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self.room(lengths)["target_tokens"]

    def longest(self, budget: Mapping[str, int]) -> int:
        lengths, most = range(1, super().longest(budget) + 1), len(self.options.sentinels)
        return bisect.bisect_right(lengths, most, key=lambda length: int(self._counts(np.array(length))[1]))

    def _counts(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The hidden tokens and their spans, as T5 counts them, with no more spans than there are tokens to see."""
        body = lengths - 1
        hidden = np.minimum(np.maximum(np.rint(body * self.options.density), 1), np.maximum(body - 1, 0))
        spans = np.minimum(np.maximum(np.rint(hidden / self.options.mean_span), 1), np.minimum(hidden, body - hidden))
        return hidden.astype(np.int64), spans.astype(np.int64)


@numba.njit(cache=True, nogil=True)
def _corrupt(
    tokens: np.ndarray,
    lengths: np.ndarray,
    bodies: np.ndarray,
    hidden: np.ndarray,
    spans: np.ndarray,
    seeds: np.ndarray,
    sentinels: np.ndarray,
    eos_id: int,
    inputs: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Runs of seen and of hidden tokens take turns. Only the first and the last seen run may be empty."""
    is_end, ends = np.zeros(lengths.max() + 2, np.uint8), np.empty((2, spans.max() + 2), np.int64)
    start = at_input = at_target = 0
    for example in range(len(lengths)):
        count, own, at = spans[example], tokens[start : start + bodies[example]], 0
        _divide(len(own) - hidden[example] + 2, count + 1, seeds[example], 0, is_end, ends[0])
        _divide(hidden[example], count, seeds[example], count, is_end, ends[1])
        for span in range(count):
            seen = ends[0, span] - 1
            first, stop = seen + (ends[1, span - 1] if span else 0), seen + ends[1, span]
            at_input = put(own[at:first], inputs, at_input)
            inputs[at_input] = targets[at_target] = sentinels[span]
            at, at_input, at_target = stop, at_input + 1, put(own[first:stop], targets, at_target + 1)
        at_input = put(own[at:], inputs, at_input)
        inputs[at_input] = targets[at_target] = eos_id
        start, at_input, at_target = start + lengths[example], at_input + 1, at_target + 1


@numba.njit(cache=True, nogil=True, inline="always")
def _divide(size: int, runs: int, seed: int, drawn: int, is_end: np.ndarray, ends: np.ndarray) -> None:
    """Puts in `ends` where each run of so many tokens ends. By Floyd's sampling, every division is as likely."""
    for index in range(1, runs):
        last = size - runs + index
        end = 1 + int(uniform(seed, drawn + index) * last)
        is_end[last if is_end[end] else end] = 1
    found = np.uint64(0)
    for end in range(np.uint64(size)):
        ends[found] = end
        found += is_end[end]
        is_end[end] = 0
    ends[found] = size
