"""Many examples at once, in the form in which they travel from an encoder to a store and from there to a collator."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numba
import numpy as np

Example = Mapping[str, Any]


@dataclass(eq=False)
class Ragged:
    """An array for each example, end to end along the first axis. An example that has none has the length 0.

    values    a b c d e f
    lengths   3     0 2   1      int64
    """

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "Ragged":
        """These arrays, of which any but not all may be None."""
        lengths = np.array([0 if array is None else len(array) for array in arrays], np.int64)
        return cls(np.concatenate([array for array in arrays if array is not None]), lengths)

    def pieces(self, examples: Any, start: Any, count: np.ndarray) -> "Ragged":
        """`count` values of each of these examples, from `start` on."""
        values = np.ascontiguousarray(self.values)
        out = np.empty((count.sum(), *values.shape[1:]), values.dtype)
        size, first = out[:1].nbytes, starts_of(self.lengths)[:-1][examples] + start
        _copy_runs(values.reshape(-1).view(np.uint8), first * size, count * size, out.reshape(-1).view(np.uint8))
        return Ragged(out, count)

    def over(self, others: "Ragged") -> np.ndarray:
        """The values, with those of `others` for the examples that have none."""
        if len(self.values) == len(others.values):
            return self.values
        values = others.values.copy()
        values[ranges(starts_of(others.lengths)[:-1], self.lengths)] = self.values
        return values

    def __iter__(self) -> Iterator[np.ndarray | None]:
        bounds = itertools.pairwise(starts_of(self.lengths).tolist())
        return (self.values[start:stop] if start < stop else None for start, stop in bounds)


Column = Ragged | np.ndarray
"""A plain array has one value for each example."""


@dataclass(eq=False)
class Examples:
    """Either `columns`, or `items`, which has a mapping for each example. Both can be read in either way.

    They may hold no more than it takes to fill a batch. `whole` then reads all that each example keeps, for `each`.
    """

    count: int
    columns: Mapping[str, Column] = field(default_factory=dict)
    items: Sequence[Any] | None = None
    whole: Callable[[], Sequence[Any]] | None = None

    @classmethod
    def of(cls, items: Sequence[Example | None]) -> "Examples":
        """These examples. None stands for one that failed, and must be taken out before a row is filled."""
        return cls(len(items), items=items)

    @classmethod
    def joined(cls, parts: Sequence["Examples"], order: np.ndarray) -> "Examples":
        """The examples of all parts, counted through, in this order."""

        def picked(each: Sequence[Sequence[Any]]) -> list[Any]:
            items = list(itertools.chain(*each))
            return [items[index] for index in order.tolist()]

        def whole() -> list[Any]:
            return picked([part.each for part in parts])

        if any(part.items is not None for part in parts):
            return cls(len(order), items=picked([part.held() for part in parts]), whole=whole)
        columns: dict[str, Column] = {}
        for key in dict.fromkeys(key for part in parts for key in part.columns):
            found: list[Any] = [part.columns.get(key) for part in parts]
            if isinstance(found[0], np.ndarray):
                columns[key] = np.concatenate(found)[order]
                continue
            lengths = np.concatenate([part.lengths(key) for part in parts])
            ragged = Ragged(np.concatenate([column.values for column in found if column]), lengths)
            columns[key] = ragged.pieces(order, 0, lengths[order])
        return cls(len(order), columns, whole=whole)

    def pieces(self, start: np.ndarray, count: np.ndarray) -> "Examples":
        """`count` tokens of each example, from `start` on. Every example must have every column, each of tokens."""
        return Examples(self.count, {key: self.tokens(key).pieces(slice(None), start, count) for key in self.columns})

    @cached_property
    def each(self) -> Sequence[Any]:
        """A mapping for each example."""
        return self.whole() if self.whole else self.held()

    def held(self) -> Sequence[Any]:
        """A mapping for each example, with no more than it takes to fill a batch."""
        if self.items is not None:
            return self.items
        items: list[dict[str, Any]] = [{} for _ in range(self.count)]
        for key, column in self.columns.items():
            for item, value in zip(items, column, strict=True):
                if value is not None:
                    item[key] = value
        return items

    def has(self, key: str) -> bool:
        """Whether there are examples, and all have a key. A column may still be empty for some."""
        return bool(self.count) and (key in self.columns if self.items is None else all(key in e for e in self.items))

    def with_values(self, key: str, values: np.ndarray) -> "Examples":
        """The same examples, each with one of these numbers under a key."""

        def added(items: Sequence[Any]) -> list[Any]:
            return [item and {**item, key: value} for item, value in zip(items, values.tolist(), strict=True)]

        whole = self.whole and (lambda: added(self.each))
        if self.items is None:
            return Examples(self.count, {**self.columns, key: values}, whole=whole)
        return Examples(self.count, items=added(self.items), whole=whole)

    def ragged(self, key: str) -> Ragged | None:
        """The examples' arrays under a key, or None if none has one."""
        if self.items is None:
            return self.columns.get(key)  # type: ignore[return-value]
        arrays = [item.get(key) for item in self.items]
        return Ragged.of(arrays) if any(array is not None for array in arrays) else None

    def tokens(self, key: str) -> Ragged:
        """`ragged`, as int32 and never None."""
        if (column := self.ragged(key)) is None:
            return Ragged(np.empty(0, np.int32), np.zeros(self.count, np.int64))
        return column if column.values.dtype == np.int32 else Ragged(column.values.astype(np.int32), column.lengths)

    def lengths(self, key: str) -> np.ndarray:
        """The length of each example's array under a key."""
        return column.lengths if (column := self.ragged(key)) else np.zeros(self.count, np.int64)

    def stacked(self, key: str) -> np.ndarray:
        """The one value that each example has under a key."""
        return self.columns[key] if self.items is None else np.array([item[key] for item in self.items])  # type: ignore[return-value]


@dataclass(eq=False)
class Rows(Sequence[list[Any]]):
    """Reads as a list of rows, each a list of examples. Row r has those from `offsets[r]` up to `offsets[r + 1]`."""

    examples: Examples
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[Example | None]]) -> "Rows":
        """These rows."""
        if isinstance(rows, Rows):
            return rows
        return cls(Examples.of([each for row in rows for each in row]), starts_of(np.array([*map(len, rows)], int)))

    @classmethod
    def merged(cls, parts: Sequence["Rows"], owner: np.ndarray) -> "Rows":
        """Row r of `parts[owner[r]]`, for every r."""
        before = starts_of(np.array([part.examples.count for part in parts]))
        offsets, row = np.stack([part.offsets for part in parts]), np.arange(len(owner))
        counts = offsets[owner, row + 1] - offsets[owner, row]
        order = ranges(before[owner] + offsets[owner, row], counts)
        return cls(Examples.joined([part.examples for part in parts], order), starts_of(counts))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        row = range(len(self))[row]
        return list(self.examples.each[self.offsets[row] : self.offsets[row + 1]])


def starts_of(counts: np.ndarray) -> np.ndarray:
    """Where each run begins if runs of these lengths stand end to end, and then where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    bounds = starts_of(counts)
    return np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], counts)


@numba.njit(cache=True, nogil=True)
def _copy_runs(values: np.ndarray, starts: np.ndarray, counts: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for run in range(len(starts)):
        source, target = values[starts[run] : starts[run] + counts[run]], out[at:]
        for index in range(len(source)):
            target[index] = source[index]
        at += counts[run]
