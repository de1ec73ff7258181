"""What every kind of plan has in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

WHOLE = 2**62
"""The `stop` of a span that runs to the end of its example."""


class Spans(NamedTuple):
    """The contents of some rows. Row `r` holds the spans from `offsets[r]` up to `offsets[r + 1]`.

    Span `i` is the tokens from `start[i]` up to `stop[i]` of `example[i]`, or to its end. All are int64.
    """

    offsets: np.ndarray
    example: np.ndarray
    start: np.ndarray
    stop: np.ndarray


class Array(Protocol):
    """A flat array of integers, in memory or in a file, of which a plan reads a few elements at a time."""

    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray, /) -> np.ndarray: ...


class Plan(ABC):
    """Decides every row of one source in every epoch. It is nothing but arrays and numbers, so that it can be stored.

    Attributes:
        arrays: What the plan looks up.
        numbers: `rows` in an epoch, their `lower_bound`, and what `cut` needs. An item is an example or a piece of one,
            written as `example * pieces + piece`, and a piece has `piece_length` tokens.
    """

    kind: ClassVar[str]

    def __init__(self, arrays: Mapping[str, Array], numbers: Mapping[str, int]) -> None:
        self.arrays = dict(arrays)
        self.numbers = dict(numbers)

    def __len__(self) -> int:
        return self.numbers["rows"]

    @abstractmethod
    def spans(self, rows: np.ndarray, key: int) -> Spans:
        """The contents of `rows`, which count on through the epochs. Row -1 is filler; key -1 is no shuffle."""

    def look_up(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Some elements of one array, as int64."""
        return self.arrays[name].take(indices).astype(np.int64, copy=False)

    def load(self, name: str) -> np.ndarray:
        """A whole array, as int64."""
        return np.asarray(self.arrays[name]).astype(np.int64, copy=False)

    def cut(self, offsets: np.ndarray, items: np.ndarray) -> Spans:
        """Rows of items as rows of spans."""
        pieces, length = self.numbers["pieces"], self.numbers["piece_length"]
        examples = items // pieces if pieces > 1 else items
        start = (items - examples * pieces) * length
        return Spans(offsets, examples, start, start + length)
