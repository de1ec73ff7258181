"""What an encoder is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from oneshape.core.errors import DataError
from oneshape.core.examples import Example

Record = Mapping[str, Any]


class Draft(NamedTuple):
    """What an encoder makes of a record, before the collator has checked and measured it."""

    kind: str
    """The layout of its record. Only `text` is split by default, and only `text` and `tokens` may be cut at all."""
    key: int
    """A 63-bit hash of the record's content, whatever the file format and tokenizer. It decides the holdout."""
    columns: dict[str, np.ndarray]
    """Flat int32 arrays, such as `input_ids`. An empty one reads back as absent."""
    payload: Any = None
    """Anything else that is stored, such as compressed media."""
    example: Example | None = None
    """What the collator is given, if more than `columns`. Zeros stand in for what has not been decoded."""
    converted: bool = False
    """Whether `example` has been through the collator's `convert` already."""
    weights: Mapping[str, np.ndarray] = {}
    """The weight that its messages give each token, under the name of the field, if any is neither 0 nor 1."""
    notes: Set[str] = frozenset()
    """How its record was read; see `records.notes`."""


class Encoder(ABC):
    """Reads the records of one source for one task. It is pickled to reach the processes that prepare and load.

    Attributes:
        identity: All that decides its output besides the records, the collator and the source's keys.
    """

    identity: dict[str, Any]

    @abstractmethod
    def encode(self, records: Sequence[Record], path: str) -> list[Draft | DataError]:
        """One result for each of these records of the file at `path`."""

    def references(self, record: Record) -> list[Any]:
        """Whatever the record says of each file that it names, for `MediaFiles`."""
        return []

    def decode(self, columns: Example, stored: Any) -> Example:
        """The example for the collator, when a row is filled. This is where media is decoded."""
        return columns


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """The result of some work on one record, or the DataError that says what is wrong with the record."""
    try:
        return work(*arguments)
    except DataError as error:
        return error
    except RecursionError:
        return DataError("the record is nested too deeply. Flatten or remove it.")
