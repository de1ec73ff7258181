"""How rows are filled: a batch at a time from columns, with the method for one row as an adapter onto that."""

from abc import ABC, abstractmethod
from collections import UserDict, UserList
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
        for number in np.flatnonzero(np.diff(rows.offsets)).tolist():
            with located(f"row {number} of the batch"):
                self.write(_row_of(arrays, number), self._fitting(rows[number], limits))
        return arrays

    def _fitting(self, examples: list[Example], limits: Mapping[str, int]) -> list[Example]:
        require_fit([self.size(example) for example in examples] if limits else [], limits)
        return examples


class InColumns(Writer, ABC):
    """A writer that fills a whole batch at a time. A subclass may still define `write`, and call this one from it."""

    in_columns = True

    @abstractmethod
    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        """Its arrays for these rows. `batch` has those that there are already, such as the earlier parts'."""

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        if not (isinstance(row, _LazyRow) and row.take_from_batch(self, examples)):
            arrays = {key: array[None] for key, array in row.items()}
            copy_into(arrays, self.fill_batch(Rows.of([examples]), arrays))

    def _filled(self, rows: Rows, batch: Batch, spec: Mapping[str, ArraySpec], limits: Mapping[str, int]) -> Batch:
        if self.in_columns:
            return batch | self.fill_batch(rows, batch)
        if not self._all_in_columns:
            return super()._filled(rows, batch, spec, limits)
        return _Writing(self, rows, batch, spec, limits).run()

    @property
    def _all_in_columns(self) -> bool:
        """Whether `fill_batch` needs no part that writes row by row."""
        return True


@dataclass
class _Writing:
    """Calls a subclass's `write` for each row, with a row and examples that are only made if it looks at them.

    If it hands both on to `InColumns.write` unseen, that row comes from one `fill_batch` of all rows.
    """

    writer: InColumns
    rows: Rows
    batch: Batch
    spec: Mapping[str, ArraySpec]
    limits: Mapping[str, int]

    @cached_property
    def one_by_one(self) -> Batch:
        return padded(self.batch, self.spec, len(self.rows))

    @cached_property
    def at_once(self) -> Batch:
        filled = self.writer.fill_batch(self.rows, self.batch)
        return {key: filled[key].astype(self.spec[key].dtype, copy=False) for key in filled.keys() & self.spec.keys()}

    def run(self) -> Batch:
        numbers, others = np.flatnonzero(np.diff(self.rows.offsets)).tolist(), []
        for number in numbers:
            row, examples = object.__new__(_LazyRow), object.__new__(_LazyExamples)
            row.writing, row.number, row.examples = self, number, examples
            examples.writing, examples.number = self, number
            try:
                self.writer.write(row, examples)  # type: ignore[arg-type]
            except DataError as error:
                # One that `fill_batch` raises names its own row.
                if row.taken and "at_once" not in vars(self):
                    raise
                raise DataError(f"row {number} of the batch: {error}") from error.__cause__
            if not row.taken:
                others.append(number)
        if len(others) == len(numbers):
            return self.one_by_one
        for key, array in self.at_once.items() if others else ():
            array[others] = self.one_by_one[key][others]
        return padded(vars(self).get("one_by_one", self.batch) | self.at_once, self.spec, len(self.rows))


class _LazyExamples(UserList[Example]):
    writing: _Writing
    number: int

    @cached_property
    def data(self) -> list[Example]:  # type: ignore[override]
        return self.writing.writer._fitting(self.writing.rows[self.number], self.writing.limits)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.data)


class _LazyRow(UserDict[str, np.ndarray]):
    writing: _Writing
    number: int
    examples: _LazyExamples | None = None
    taken = False

    @cached_property
    def data(self) -> Batch:  # type: ignore[override]
        return _row_of(self.writing.one_by_one | (self.writing.at_once if self.taken else {}), self.number)

    def take_from_batch(self, writer: Writer, examples: Sequence[Example]) -> bool:
        """Makes it a row of the batch that is filled at once, if nothing can have changed it or its examples."""
        if examples is not self.examples or writer is not self.writing.writer:
            return False
        if "data" in vars(self) or "data" in vars(examples):
            return False
        self.taken = True
        return bool(self.writing.at_once)


def _row_of(arrays: Batch, number: int) -> Batch:
    return {key: array[number, ...] for key, array in arrays.items()}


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
