"""What an objective tells the planner, what it may ask of a tokenizer, and what the objectives' loops share."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numba
import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example, Examples, ranges, starts_of

SEED = "seed"
"""The column from which an example's noise is drawn."""

# A resumed run must see the same noise, so none of these may change.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


class Vocabulary(NamedTuple):
    """What a tokenizer has.

    Attributes:
        size: The number of its ids.
        mask_id: That of its mask token, if it has one.
        special_ids: Gives those that stand for no text.
        find: Gives the id of a token, or None.
    """

    size: int
    mask_id: int | None
    special_ids: Callable[[], list[int]]
    find: Callable[[str], int | None]

    def ids(self, tokens: Iterable[Any], place: str) -> list[Any]:
        """The ids of tokens that the user has given by name or by id."""
        found = []
        for token in tokens:
            index = self.find(token) if isinstance(token, str) else token
            if index is None or (isinstance(index, int) and index >= self.size):
                raise ConfigError(
                    f"{place}: found {token!r}, which is not among the tokenizer's {self.size} tokens. "
                    "Choose one that is, or add it to the tokenizer and to the model's embedding."
                )
            found.append(index)
        return found


class Objective(ABC):
    """Noise on a run of `input_ids`, or on a piece of one. It is a function of the tokens and their `seed`.

    A plan cuts by the tokens as they are read, and packs by the `room` of each piece.

    Attributes:
        name: What a configuration calls it.
        keeps_places: Whether every token stays where it is, so that labels and token fields still line up. If not, it
            takes no example that has a loss on only some of its tokens.
    """

    name: ClassVar[str]
    keeps_places: ClassVar[bool] = False

    @property
    def frame(self) -> int:
        """The tokens at an example's ends that each piece of it gets too. Sizes and spans count those between."""
        return 0

    def runs(self, ends: np.ndarray, lengths: Any, start: Any, stop: Any) -> tuple[np.ndarray, np.ndarray]:
        """With a `frame`: the starts and stops, `[..., 3]`, of the runs of tokens that make up pieces.

        `ends` has the first and the last token of each piece's example.
        """
        raise NotImplementedError

    def __call__(self, examples: Examples) -> Examples:
        """The `input_ids` that the model gets, and the `labels` unless they are those ids."""
        if not examples.count:
            return examples
        if not examples.has(SEED):
            raise DataError(
                f"found an example with no {SEED!r}, from which {self.name} draws its noise. Use a Pipeline or "
                "PackIterDataset, which give one; or add a whole number that is new for each example and epoch."
            )
        return self.apply(examples, np.ascontiguousarray(examples.stacked(SEED), np.int64))

    @abstractmethod
    def apply(self, examples: Examples, seeds: np.ndarray) -> Examples:
        """The noise itself, on one or more examples."""

    def room(self, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """The most that pieces of these lengths take of each budget but `segments`. It never falls as they grow."""
        return {"tokens": lengths}

    def unused(self, pieces: int, ends: int) -> int:
        """The tokens of `room` that stay empty on average, in so many pieces of which so many end their example."""
        return 0

    def labelled(self, lengths: np.ndarray, seeds: np.ndarray) -> np.ndarray | None:
        """How many labels pieces of these lengths get, or None if that depends on their tokens."""
        return None

    def size(self, example: Example) -> dict[str, int]:
        """What one example with a seed takes of each budget but `segments`."""
        noised, keys = self(Examples.of([example])), {"tokens": "input_ids", "target_tokens": "labels"}
        return {name: int(noised.lengths(keys[name])[0]) for name in self.room(np.ones(1, np.int64))}

    def longest(self, budget: Mapping[str, int]) -> int:
        """The length of the longest piece that fits a row."""

        def is_over(length: int) -> bool:
            return any(size[0] > budget[name] for name, size in self.room(np.array([length])).items())

        return bisect.bisect_left(range(1, sum(budget.values()) + 1), True, key=is_over)

    def check(self, examples: Examples, place: Callable[[int], str] | None = None) -> None:
        """Raises if an example has labels that the noise would overwrite. `place` names an example by its index."""
        if self.keeps_places or not (labels := examples.ragged("labels")):
            return
        ids = examples.tokens("input_ids")
        values, starts = labels.over(ids), starts_of(ids.lengths)
        wrong = values != ids.values
        wrong[starts[:-1]] &= values[starts[:-1]] != IGNORE
        if wrong.any():
            at = int(wrong.argmax())
            where = f"{place(int(np.searchsorted(starts, at, side='right')) - 1)}: " if place else ""
            raise DataError(
                f"{where}found the label {values[at]} on the token {ids.values[at]}, but {self.name} makes the labels "
                "itself. Give plain text, or ids with no labels."
            )


def piece_places(objective: Objective | None, ids: np.ndarray, start: int, stop: int) -> slice | np.ndarray:
    """Which of an example's tokens a span stands for."""
    if not (objective and objective.frame):
        return slice(start, stop)
    starts, stops = objective.runs(ids[[0, -1]], len(ids), start, stop)
    return ranges(starts, stops - starts)


def limits_before(objective: Objective | None, budget: Mapping[str, int]) -> dict[str, int]:
    """What a row holds of one example as it is read, before any noise."""
    return {**budget, "tokens": objective.longest(budget)} if objective else dict(budget)


def sizes_after(objective: Objective | None, budget: Mapping[str, int], sizes: np.ndarray) -> np.ndarray:
    """The room that pieces need, from their sizes as they are read. Both have a column for each budget."""
    if not objective:
        return sizes
    room = objective.room(sizes[:, 0])
    return np.stack([room.get(name, sizes[:, axis]) for axis, name in enumerate(budget)], axis=1)


@numba.njit(cache=True, nogil=True, inline="always")
def uniform(seed: int, index: int) -> float:
    """The number at this index of a seed's sequence, from 0 up to 1. The sequence is SplitMix64's."""
    x = np.uint64(seed) * _MIX_2 + (np.uint64(index) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * _MIX_1
    x = (x ^ (x >> np.uint64(27))) * _MIX_2
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@numba.njit(cache=True, nogil=True, inline="always")
def put(values: np.ndarray, out: np.ndarray, at: int) -> int:
    """Copies values to a place, and gives the place after them."""
    for index in range(np.uint64(len(values))):
        out[np.uint64(at) + index] = values[index]
    return at + len(values)
