"""One concern of a family, such as its tokens or its images."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from oneshape.collators.needs import Field, Needs
from oneshape.collators.writing import InColumns, Writer
from oneshape.core.examples import Example, Rows
from oneshape.core.spec import ArraySpec, Batch

Fields = dict[str, Any]


class Part(Writer):
    """Some of a row's arrays. The methods mirror `Collator`'s; a part overrides those that concern it."""

    exact_needs = True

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

    def declare(self, needs: Needs) -> Needs:
        """The family's needs, with what the part adds to them."""
        return needs

    def places(self, example: Example) -> list[np.ndarray]:
        """For each media item, the indices of its placeholders among the example's tokens."""
        return []

    def select(self, example: Example, keep: np.ndarray) -> Fields:
        """The fields that change when only the tokens in the bool array `keep` stay. It never divides an item."""
        return {}

    def to_upstream(self, batch: Batch) -> Fields:
        """The part's arrays of a NumPy batch as the family's own training code lays them out."""
        return {}


class ColumnPart(InColumns, Part):
    """A part that fills a whole batch at a time. A family of nothing but these is filled from a store's columns."""

    @property
    @abstractmethod
    def columns(self) -> dict[str, Field]:
        """The columns of a record that it reads, beside the tokens."""


def fill_parts(parts: Iterable[Part], rows: Rows, batch: Batch, spec: Mapping[str, ArraySpec]) -> Batch:
    """`batch` with the arrays of these parts. One that writes row by row sees all the arrays of the family's `spec`."""
    for part in parts:
        batch = part._filled(rows, batch, spec, part.budget)
    return batch
