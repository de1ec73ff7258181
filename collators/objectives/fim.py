"""Fill-in-the-middle, as in Bavarian et al., 2022."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numba
import numpy as np

from oneshape.collators.objectives.objective import Objective, Vocabulary, put, uniform
from oneshape.core.examples import Examples, Ragged
from oneshape.core.options import Probability, TokenId

_KNOWN_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),
)
_ADDED = 3


@dataclass(frozen=True, kw_only=True)
class FimOptions:
    """The option `fim` of `causal_lm`.

    Args:
        rate: The share of documents, or pieces, that are rearranged.
        spm_rate: The share of those in the order suffix, prefix, middle.
        markers: The tokens or ids for PRE, SUF and MID. They are found for Qwen, CodeGemma, StarCoder, SantaCoder and
            DeepSeek-Coder.
    """

    rate: Probability = 0.5
    spm_rate: Probability = 0.5
    markers: tuple[TokenId, TokenId, TokenId] | None = None


def with_markers(given: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """The option, with the ids of the markers that it names or else of the tokenizer's own."""
    if isinstance(named := given.get("markers"), list | tuple):
        return {**given, "markers": vocabulary.ids(named, "collator.fim.markers")}
    known = ([vocabulary.find(token) for token in tokens] for tokens in _KNOWN_MARKERS)
    return {**given, "markers": named or next((ids for ids in known if None not in ids), None)}


@dataclass(frozen=True)
class FillInTheMiddle(Objective):
    """Cuts at two places that are drawn evenly. A BOS stays first and an EOS last. For `bos a b c d e eos`:

    PSM   bos PRE a b SUF e MID c d eos
    SPM   bos PRE SUF e MID a b c d eos
    """

    name: ClassVar[str] = "fim"

    options: FimOptions
    bos_id: int | None
    eos_id: int

    def apply(self, examples: Examples, seeds: np.ndarray) -> Examples:
        ids, bos_id = examples.tokens("input_ids"), -1 if self.bos_id is None else self.bos_id
        sizes, markers = self.labelled(ids.lengths, seeds), np.array(self.options.markers, np.int32)
        out = np.empty(sizes.sum(), np.int32)
        _rearrange(ids.values, ids.lengths, sizes, seeds, self.options.spm_rate, markers, bos_id, self.eos_id, out)
        return Examples(examples.count, {"input_ids": Ragged(out, sizes)})

    def room(self, lengths: np.ndarray) -> dict[str, np.ndarray]:
        return {"tokens": lengths + _ADDED}

    def unused(self, pieces: int, ends: int) -> int:
        return round(_ADDED * pieces * (1 - self.options.rate))

    def labelled(self, lengths: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return lengths + _ADDED * _chosen(seeds, self.options.rate)


@numba.njit(cache=True, nogil=True)
def _chosen(seeds: np.ndarray, rate: float) -> np.ndarray:
    return np.array([uniform(seed, 0) < rate for seed in seeds], np.bool_)


@numba.njit(cache=True, nogil=True)
def _rearrange(
    tokens: np.ndarray,
    lengths: np.ndarray,
    sizes: np.ndarray,
    seeds: np.ndarray,
    spm_rate: float,
    markers: np.ndarray,
    bos_id: int,
    eos_id: int,
    out: np.ndarray,
) -> None:
    start = at = 0
    for example in range(len(lengths)):
        own, seed = tokens[start : start + lengths[example]], seeds[example]
        start += len(own)
        if sizes[example] == len(own):
            at = put(own, out, at)
            continue
        stop = len(own) - (own[-1] == eos_id)
        first = int(stop > 0 and own[0] == bos_id)
        one, other = int(uniform(seed, 1) * (stop - first + 1)), int(uniform(seed, 2) * (stop - first + 1))
        middle, suffix = first + min(one, other), first + max(one, other)
        if uniform(seed, 3) < spm_rate:
            # The prefix then runs on into the middle, so the two are one stretch.
            middle = first
        at = put(markers[:1], out, put(own[:first], out, at))
        at = put(markers[1:2], out, put(own[first:middle], out, at))
        at = put(markers[2:], out, put(own[suffix:stop], out, at))
        at = put(own[stop:], out, put(own[middle:suffix], out, at))
