"""One concern of a family, such as its tokens or its images."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.collators.base import write_row
from oneshape.collators.needs import Field
from oneshape.core.examples import Example, Rows
from oneshape.core.spec import ArraySpec, Batch

Fields = dict[str, Any]


class Part:
    """Some of a row's arrays. The methods mirror `Collator`'s; a part overrides those that concern it."""

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        """The part's arrays of one row."""
        return {}

    @property
    def budget(self) -> dict[str, int]:
        """What those arrays can hold."""
        return {}

    def convert(self, example: Example) -> Fields:
        """Checks the fields that the part reads, and gives them as arrays. Those of earlier parts come converted."""
        return {}

    def size(self, example: Example) -> dict[str, int]:
        """What a converted example takes of the part's budgets."""
        return {}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        """Writes converted examples into the part's arrays."""

    def places(self, example: Example) -> list[np.ndarray]:
        """For each media item, the indices of its placeholders among the example's tokens."""
        return []

    def select(self, example: Example, keep: np.ndarray) -> Fields:
        """The fields that change when only the tokens in the bool array `keep` stay. It never divides an item."""
        return {}

    def to_upstream(self, batch: Batch) -> Fields:
        """The part's arrays of a NumPy batch as the family's own training code lays them out."""
        return {}


class ColumnPart(Part, ABC):
    """A part that fills a whole batch at a time. A family of nothing but these is filled from a store's columns."""

    @property
    @abstractmethod
    def columns(self) -> dict[str, Field]:
        """The columns of a record that it reads, beside the tokens."""

    @abstractmethod
    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        """Its arrays for these rows. `batch` has those of the earlier parts."""

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        write_row(row, self.fill_batch(Rows.of([examples]), {key: array[None] for key, array in row.items()}))
