"""BERT's masking."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numba
import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.objectives.objective import SEED, Objective, uniform
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Examples, Ragged


@dataclass(frozen=True)
class Masking(Objective):
    """Chooses each token by itself, unless it is special or its label is -100. The options are those of `masked_lm`.

    Each piece of a document has the special tokens at the document's ends, such as CLS and SEP, if it is `framed`.
    """

    name: ClassVar[str] = "masked_lm"
    keeps_places: ClassVar[bool] = True

    rate: float
    mask_share: float
    replace_share: float
    mask_id: int
    vocab_size: int
    special_ids: tuple[int, ...] | None
    framed: bool

    @property
    def frame(self) -> int:
        return 2 * self.framed

    def room(self, lengths: np.ndarray) -> dict[str, np.ndarray]:
        return {"tokens": lengths + self.frame}

    def runs(self, ends: np.ndarray, lengths: Any, start: Any, stop: Any) -> tuple[np.ndarray, np.ndarray]:
        body = np.maximum(lengths - 2, 0)
        opens, closes, stop = np.equal(start, 0), np.greater_equal(stop, body), np.minimum(stop, body)
        if self.special_ids is None and not np.all(opens & closes):
            raise ConfigError("masked_lm: each piece of a long text needs its CLS and SEP. Set special_ids.")
        special, real = (ends[..., None] == np.array(self.special_ids or ())).any(axis=-1), opens | (start < stop)
        head, tail = (opens | special[..., 0]) & real, (closes | special[..., 1]) & real & (lengths > 1)
        starts = np.stack([0 * stop, np.minimum(start, stop) + 1, lengths - tail], axis=-1)
        return starts, np.stack([head, stop + 1, lengths], axis=-1)

    @cached_property
    def special(self) -> np.ndarray:
        """Whether each id is special."""
        special = np.zeros(self.vocab_size, bool)
        special[[*(self.special_ids or ()), self.mask_id] if self.rate else []] = True
        return special

    @cached_property
    def ordinary(self) -> np.ndarray:
        """The ids that may replace a token."""
        return np.flatnonzero(~self.special).astype(np.int32)

    def __call__(self, examples: Examples) -> Examples:
        # Where nothing is chosen, no seed is needed.
        return super().__call__(examples if self.rate else examples.with_values(SEED, np.zeros(examples.count, int)))

    def apply(self, examples: Examples, seeds: np.ndarray) -> Examples:
        ids, own = examples.tokens("input_ids"), examples.ragged("labels")
        labels = own.over(ids).astype(np.int32, copy=False) if own else ids.values
        out, shares = np.empty((2, len(labels)), np.int32), (self.rate, self.mask_share, self.replace_share)
        out[0], out[1] = ids.values, IGNORE
        _mask(labels, ids.lengths, seeds, *shares, self.mask_id, self.special, self.ordinary, out[0], out[1])
        return Examples(len(seeds), {"input_ids": Ragged(out[0], ids.lengths), "labels": Ragged(out[1], ids.lengths)})


@numba.njit(cache=True, nogil=True)
def _mask(
    tokens: np.ndarray,
    lengths: np.ndarray,
    seeds: np.ndarray,
    rate: float,
    mask_share: float,
    replace_share: float,
    mask_id: int,
    special: np.ndarray,
    ordinary: np.ndarray,
    ids: np.ndarray,
    labels: np.ndarray,
) -> None:
    start = 0
    for example in range(len(lengths)):
        seed = seeds[example]
        for index in range(lengths[example]):
            draw = uniform(seed, 2 * index)
            if draw >= rate:
                continue
            token = tokens[start + index]
            if token < 0 or (token < len(special) and special[token]):
                continue
            labels[start + index] = token
            if draw < rate * mask_share:
                ids[start + index] = mask_id
            elif draw < rate * (mask_share + replace_share):
                ids[start + index] = ordinary[int(uniform(seed, 2 * index + 1) * len(ordinary))]
        start += lengths[example]
