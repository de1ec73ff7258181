"""Plans that keep items whole: by pattern, as a list of rows, and in steps of like items."""

import math
from functools import cached_property
from typing import NamedTuple

import numba
import numpy as np

from oneshape.core.examples import ranges, starts_of
from oneshape.planning.overflow import Items
from oneshape.planning.permutation import derive, epoch_key, permute_all, shuffled_rows
from oneshape.planning.plan import Plan, Spans
from oneshape.planning.solver import Patterns, pack_histogram

_PATTERN_ARRAYS = ("row_starts", "entry_starts", "classes", "copies", "ranks", "class_starts")


class Histogram(NamedTuple):
    """The distinct sizes in ascending order, how often each occurs, and the items' indices, class after class."""

    sizes: np.ndarray
    counts: np.ndarray
    members: np.ndarray


def histogram(sizes: np.ndarray) -> Histogram:
    """Sorts non-negative sizes [items, budgets] into classes, stably, and in linear time if their range is modest."""
    if not len(sizes):
        return Histogram(sizes.astype(np.int64), np.empty(0, np.int64), np.empty(0, np.int64))
    keys = _keys(sizes)
    counts = np.bincount(keys)
    starts = starts_of(counts)[:-1]
    members = np.empty(len(keys), np.int32 if len(keys) < 2**31 else np.int64)
    _place(keys, starts.copy(), members)
    present = counts > 0
    return Histogram(sizes[members[starts[present]]].astype(np.int64), counts[present], members)


def _keys(sizes: np.ndarray) -> np.ndarray:
    """A small integer for each item that orders them as their sizes do."""
    columns = [sizes[:, axis] for axis in range(sizes.shape[1])]
    if len(columns) > 1:
        columns = [column for column in columns if column.min() != column.max()] or columns[:1]
    widths = [int(column.max()) + 1 for column in columns]
    if math.prod(widths) >= 2**63:
        return np.unique(sizes, axis=0, return_inverse=True)[1].ravel()
    keys = np.ascontiguousarray(columns[0], np.int64)
    for column, width in zip(columns[1:], widths[1:], strict=True):
        keys = keys * width + column
    if math.prod(widths) > max(4 * len(keys), 2**16):
        return np.unique(keys, return_inverse=True)[1]
    return keys


@numba.njit(cache=True, nogil=True)
def _place(keys: np.ndarray, cursors: np.ndarray, members: np.ndarray) -> None:
    for item in range(len(keys)):
        members[cursors[keys[item]]] = item
        cursors[keys[item]] += 1


class PatternPlan(Plan):
    """Rows as patterns of sizes, and an index of the items by size.

    One keyed permutation picks a row's pattern and its copy of it. That gives each of its slots a rank within a size
    class, and another permutation for each class turns the rank into an item. So row-mates change with every epoch.
    """

    kind = "patterns"

    @classmethod
    def pack(cls, items: Items, budget: np.ndarray) -> "PatternPlan":
        """Packs the items into as few rows as the solver finds."""
        classes = histogram(items.sizes)
        return cls.of(items, classes, pack_histogram(classes.sizes, classes.counts, budget))

    @classmethod
    def of(cls, items: Items, classes: Histogram, patterns: Patterns) -> "PatternPlan":
        """The plan that puts the items of these classes into these patterns."""
        taken = np.repeat(patterns.repeats, np.diff(patterns.offsets)) * patterns.copies
        class_starts = starts_of(classes.counts)
        by_class = np.argsort(patterns.classes, kind="stable")
        ranks = np.empty_like(taken)
        ranks[by_class] = starts_of(taken[by_class])[:-1] - class_starts[patterns.classes[by_class]]
        arrays = {
            "row_starts": starts_of(patterns.repeats),
            "entry_starts": patterns.offsets,
            "classes": patterns.classes,
            "copies": patterns.copies,
            "ranks": ranks,
            "class_starts": class_starts,
            "items": classes.members if items.codes is None else items.codes[classes.members],
        }
        return cls(arrays, items.numbers(int(patterns.repeats.sum()), patterns.lower_bound))

    def items(self, rows: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and the items of `rows`."""
        offsets, slots = _slots(rows, key, *self._patterns)
        return offsets, self.look_up("items", slots)

    def spans(self, rows: np.ndarray, key: int) -> Spans:
        return self.cut(*self.items(rows, key))

    @cached_property
    def _patterns(self) -> tuple[np.ndarray, ...]:
        return tuple(np.ascontiguousarray(self.load(name)) for name in _PATTERN_ARRAYS)


class ListedPlan(Plan):
    """Rows whose items are listed; without `offsets`, one item a row."""

    kind = "listed"

    @classmethod
    def one_a_row(cls, items: Items) -> "ListedPlan":
        """The plan of `packing: none`."""
        return cls({"items": items.all_codes()}, items.numbers(len(items.sizes), len(items.sizes)))

    @classmethod
    def in_order(cls, plan: PatternPlan) -> "ListedPlan":
        """The same rows, as near to the order of the data as packing allows: by their first item, and sorted within."""
        offsets, items = plan.items(np.arange(len(plan)), -1)
        counts = np.diff(offsets)
        firsts = np.minimum.reduceat(items, offsets[:-1]) if len(items) else items
        order = np.lexsort((items, np.repeat(firsts, counts)))
        return cls({"items": items[order], "offsets": starts_of(counts[np.argsort(firsts)])}, plan.numbers)

    def spans(self, rows: np.ndarray, key: int) -> Spans:
        stored = shuffled_rows(rows, len(self), key)
        counts = (stored >= 0).astype(np.int64)
        slots = stored[stored >= 0]
        if "offsets" in self.arrays:
            firsts = self.look_up("offsets", slots)
            counts[stored >= 0] = self.look_up("offsets", slots + 1) - firsts
            slots = ranges(firsts, counts[stored >= 0])
        return self.cut(starts_of(counts), self.look_up("items", slots))


class GroupedPlan(PatternPlan):
    """One item a row, and only items of one group in a step. A pattern here stands for a whole step."""

    kind = "grouped"

    @classmethod
    def group(cls, items: Items, groups: np.ndarray, batch_size: int) -> PatternPlan:
        """Each group's last step is made up with filler, so no item is repeated or left out."""
        classes = histogram(groups[:, None])
        full, rest = np.divmod(classes.counts, batch_size)
        repeats = np.stack([full, rest > 0], axis=1).ravel()
        copies = np.stack([np.full_like(rest, batch_size), rest], axis=1).ravel()
        used = np.flatnonzero(repeats)
        plan = cls.of(items, classes, Patterns(repeats[used], np.arange(len(used) + 1), used // 2, copies[used], 0))
        plan.numbers |= {"rows": len(plan) * batch_size, "lower_bound": len(groups), "batch_size": batch_size}
        return plan

    def spans(self, rows: np.ndarray, key: int) -> Spans:
        step, place = np.divmod(rows, self.numbers["batch_size"])
        steps, which = np.unique(step, return_inverse=True)
        offsets, items = self.items(steps, key)
        real = place < np.diff(offsets)[which]
        return self.cut(starts_of(real), items[(offsets[which] + place)[real]])


@numba.njit(cache=True, nogil=True)
def _slots(
    rows: np.ndarray,
    key: int,
    row_starts: np.ndarray,
    entry_starts: np.ndarray,
    classes: np.ndarray,
    copies: np.ndarray,
    ranks: np.ndarray,
    class_starts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of `rows`, and the place in the index of each of their items."""
    count = row_starts[-1]
    stored = shuffled_rows(rows, count, key)
    patterns = np.zeros(len(rows), np.int64)
    offsets = np.zeros(len(rows) + 1, np.int64)
    for i in range(len(rows)):
        offsets[i + 1] = offsets[i]
        if stored[i] >= 0:
            patterns[i] = np.searchsorted(row_starts, stored[i], side="right") - 1
            for entry in range(entry_starts[patterns[i]], entry_starts[patterns[i] + 1]):
                offsets[i + 1] += copies[entry]
    firsts, wanted, sizes, keys = np.empty((4, offsets[-1]), np.int64)
    at = 0
    for i in range(len(rows)):
        if stored[i] >= 0:
            copy = stored[i] - row_starts[patterns[i]]
            row_key = epoch_key(key, rows[i] // count)
            for entry in range(entry_starts[patterns[i]], entry_starts[patterns[i] + 1]):
                first, last = class_starts[classes[entry]], class_starts[classes[entry] + 1]
                class_key = derive(row_key, classes[entry]) if key >= 0 else key
                rank = ranks[entry] + copy * copies[entry]
                for step in range(copies[entry]):
                    firsts[at], wanted[at], sizes[at], keys[at] = first, rank + step, last - first, class_key
                    at += 1
    return offsets, firsts + permute_all(wanted, sizes, keys)
