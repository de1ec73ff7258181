"""BERT's masking."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numba
import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.objectives.objective import SEED, Objective, uniform
from oneshape.core.examples import Examples, Ragged


@dataclass(frozen=True)
class Masking(Objective):
    """Chooses each token by itself, unless it is special or its label is -100. The options are those of `masked_lm`."""

    name: ClassVar[str] = "masked_lm"
    resizes: ClassVar[bool] = False

    rate: float
    mask_share: float
    replace_share: float
    mask_id: int
    vocab_size: int
    special_ids: tuple[int, ...]

    @cached_property
    def special(self) -> np.ndarray:
        """Whether each id is special."""
        special = np.zeros(self.vocab_size, bool)
        special[[*self.special_ids, self.mask_id]] = True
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
