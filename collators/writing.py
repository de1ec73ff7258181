"""How rows are filled: a batch at a time from columns, with the method for one row as an adapter onto that."""

from abc import ABC, abstractmethod
from collections import UserList
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any, ClassVar

import numpy as np

from oneshape.core.errors import DataError, located
from oneshape.core.examples import Example, Rows
from oneshape.core.spec import ArraySpec, Batch

_CLAIMS = {
    "in_columns": ("write",),
    "exact_needs": ("convert", "size", "loss_tokens"),
    "cuttable": ("size", "loss_tokens", "truncate"),
}
"""Each claim of a class, with the methods that it is about."""


class Writer:
    """A family, or a part of one.

    As with Python's `__hash__` and `__eq__`, a subclass that redefines a method loses the claims about it, unless it
    makes them again. So no faster way ever stands in for a method that it does not know.

    Attributes:
        in_columns: `fill_batch` does all that `write` would.
        exact_needs: `convert` reads no column that the family's needs do not name, and what it gives in columns, with
            the sizes of that, is the same for rows of any size.
        cuttable: An example is measured by its length, and shortened by cutting it anywhere.
    """

    in_columns: ClassVar[bool] = False
    exact_needs: ClassVar[bool] = False
    cuttable: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for claim, methods in _CLAIMS.items():
            latest = next(base for base in cls.__mro__ if vars(base).keys() & {claim, *methods})
            if getattr(cls, claim) and claim not in vars(latest):
                setattr(cls, claim, False)

    def size(self, example: Example) -> dict[str, int]:
        """What a converted example takes of each budget."""
        return {}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        """Writes converted examples into a row's arrays."""

    def _filled(self, rows: Rows, batch: Batch, spec: Mapping[str, ArraySpec], limits: Mapping[str, int]) -> Batch:
        """`batch` with these rows written one by one. The arrays of `spec` that it lacks start as padding."""
        arrays = padded(batch, spec, len(rows))
        at_once = cache(partial(self._at_once, rows, batch))
        for number in np.flatnonzero(np.diff(rows.offsets)).tolist():
            examples = _RowExamples.unread(self, rows, number, limits, at_once)
            with located(f"row {number} of the batch"):
                self.write({key: array[number, ...] for key, array in arrays.items()}, examples)
        return arrays

    def _at_once(self, rows: Rows, batch: Batch) -> Batch | None:
        """The writer's own arrays for all rows, if it can give them with no work for each example."""
        return None


class InColumns(Writer, ABC):
    """A writer that fills a whole batch at a time. A subclass may still define `write`, and call this one from it."""

    in_columns = True

    @abstractmethod
    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        """Its arrays for these rows. `batch` has those that there are already, such as the earlier parts'."""

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        # Examples that nobody has looked at are as the batch has them, so its row will do.
        if isinstance(examples, _RowExamples) and (batch := examples.batch_of(self)):
            for key in batch.keys() & row.keys():
                row[key][...] = batch[key][examples.number]
        else:
            arrays = {key: array[None] for key, array in row.items()}
            copy_into(arrays, self.fill_batch(Rows.of([examples]), arrays))

    def _filled(self, rows: Rows, batch: Batch, spec: Mapping[str, ArraySpec], limits: Mapping[str, int]) -> Batch:
        return batch | self.fill_batch(rows, batch) if self.in_columns else super()._filled(rows, batch, spec, limits)

    def _at_once(self, rows: Rows, batch: Batch) -> Batch | None:
        return self.fill_batch(rows, batch) if self._all_in_columns else None

    @property
    def _all_in_columns(self) -> bool:
        """Whether `fill_batch` needs no part that writes row by row."""
        return True


class _RowExamples(UserList[Example]):
    """The examples of a row, which are taken out of their columns only if `write` looks at them."""

    number: int
    _writer: Writer
    _rows: Rows
    _limits: Mapping[str, int]
    _at_once: Callable[[], Batch | None]

    @classmethod
    def unread(cls, writer: Writer, rows: Rows, number: int, limits: Mapping[str, int], at_once: Any) -> "_RowExamples":
        self = cls.__new__(cls)
        self._writer, self._rows, self.number, self._limits, self._at_once = writer, rows, number, limits, at_once
        return self

    @cached_property
    def data(self) -> list[Example]:  # type: ignore[override]
        examples = self._rows[self.number]
        require_fit([self._writer.size(example) for example in examples] if self._limits else [], self._limits)
        return examples

    def batch_of(self, writer: Writer) -> Batch | None:
        return self._at_once() if "data" not in vars(self) and writer is self._writer else None

    def __iter__(self) -> Iterator[Example]:
        return iter(self.data)


def padded(batch: Batch, spec: Mapping[str, ArraySpec], rows: int) -> Batch:
    """The batch, with padding for the arrays of a row's spec that it lacks."""
    return batch | {key: array.stacked(rows).empty() for key, array in spec.items() if key not in batch}


def copy_into(arrays: Batch, filled: Batch) -> None:
    """Copies those of the `filled` arrays that `arrays` has, and that were not written in place."""
    for key in filled.keys() & arrays.keys():
        if filled[key] is not arrays[key]:
            arrays[key][...] = filled[key]


def require_fit(sizes: Sequence[Mapping[str, int]], budget: Mapping[str, int]) -> None:
    """Raises unless examples of these sizes fit one row together."""
    for name, limit in budget.items():
        total = sum(size.get(name, 0) for size in sizes)
        if total > limit:
            raise DataError(
                f"found {total} {name}, but a row holds {limit}. Raise that budget or shorten the examples."
            )


def require_room(used: np.ndarray, name: str, limit: int) -> None:
    """Raises unless what each row of a batch uses of a budget is within it."""
    if used.max(initial=0) > limit:
        row = int((used > limit).argmax())
        with located(f"row {row} of the batch"):
            require_fit([{name: used[row]}], {name: limit})
