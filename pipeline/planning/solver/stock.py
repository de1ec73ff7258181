"""The examples that are still to be packed, for the methods that build one row at a time.

A method *holds* examples while it tries out a row, and then *commits* the row as often as the stock allows.
"""

from typing import NamedTuple

import numba
import numpy as np

kernel = numba.njit(cache=True, nogil=True)

_DISTINCT = 24

# The fields of `Patterns` before the bound, while a kernel writes them.
Lists = tuple[list[int], list[int], list[int], list[int]]


class Patterns(NamedTuple):
    """Pattern `p` stands for `repeats[p]` rows. Its entries are `offsets[p]` to `offsets[p + 1]`.

    Entry `e` puts `copies[e]` examples of size class `classes[e]` into each of those rows. All arrays are int64, and
    the patterns hold every example of the histogram exactly once. Their number hardly grows with the data.
    """

    repeats: np.ndarray
    offsets: np.ndarray
    classes: np.ndarray
    copies: np.ndarray
    lower_bound: int
    """No packing of these sizes has fewer rows."""


class Stock(NamedTuple):
    left: np.ndarray
    """How many examples of each class no committed row has."""
    held: np.ndarray
    """How many of those are in the row being built."""
    sums: np.ndarray
    """A Fenwick tree over `left`."""
    below: np.ndarray
    """For a class that has run out, an earlier one to try."""
    state: np.ndarray
    """The state of `random_below`."""


def new_stock(counts: np.ndarray, seed: int = 0) -> Stock:
    ends = np.arange(len(counts) + 1)
    running = np.concatenate([[0], np.cumsum(counts)])
    sums = running - running[ends & (ends - 1)]
    return Stock(counts.copy(), np.zeros_like(counts), sums, ends[:-1] - 1, np.array([seed], np.uint64))


def no_patterns() -> Patterns:
    nothing = np.zeros(0, np.int64)
    return Patterns(nothing, np.zeros(1, np.int64), nothing, nothing, 0)


def rows_of(patterns: Patterns) -> int:
    return int(patterns.repeats.sum())


def renumbered(patterns: Patterns, classes: np.ndarray) -> Patterns:
    return patterns._replace(classes=classes[patterns.classes])


def joined(first: Patterns, second: Patterns) -> Patterns:
    """The rows of both, with the bound of the first."""
    return Patterns(
        np.concatenate([first.repeats, second.repeats]),
        np.concatenate([first.offsets, second.offsets[1:] + first.offsets[-1]]),
        np.concatenate([first.classes, second.classes]),
        np.concatenate([first.copies, second.copies]),
        first.lower_bound,
    )


@kernel
def random_below(stock: Stock, limit: int) -> int:
    """SplitMix64, written out so that no library's version decides a plan."""
    stock.state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = stock.state[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(1)) % limit)


@kernel
def last_free(stock: Stock, k: int) -> int:
    """The last class up to `k` with an example that is neither committed nor held, or -1."""
    left, below = stock.left, stock.below
    while k >= 0 and left[k] == stock.held[k]:
        earlier = below[k]
        if earlier >= 0 and left[earlier] == 0:
            below[k] = below[earlier]
        k = below[k]
    return k


@kernel
def last_within(sizes: np.ndarray, room: int) -> int:
    """The last of the ascending `sizes` that is at most `room`, or -1."""
    return int(np.searchsorted(sizes, room, side="right")) - 1


@kernel
def count_before(stock: Stock, k: int) -> int:
    total = 0
    while k > 0:
        total += stock.sums[k]
        k &= k - 1
    return total


@kernel
def draw(stock: Stock, first: int, last: int) -> int:
    """The class of a random example from classes `first` to `last`; failing that an earlier class, or -1."""
    start = count_before(stock, first)
    choices = count_before(stock, last + 1) - start
    if choices <= 0:
        return last_free(stock, last)
    rank = start + random_below(stock, choices)
    step = 1
    while 2 * step <= last:
        step *= 2
    k = 0
    while step:
        if k + step <= last and stock.sums[k + step] <= rank:
            k += step
            rank -= stock.sums[k]
        step >>= 1
    return last_free(stock, k)


@kernel
def copies_to_draw(expected: int, drawn: int, held: int) -> int:
    """How many copies the next draw takes, in a row that `drawn` draws gave `held` examples and `expected` more fit.

    In a row of many examples it is more than one, which keeps the plan small and the work bounded.
    """
    return 1 + max(expected, held if drawn > 8 * _DISTINCT else 0) // _DISTINCT


@kernel
def fill_up(sizes: np.ndarray, stock: Stock, room: int, free: int, row: list[int]) -> int:
    """Hold the longest of the ascending `sizes` that fit, up to `free` examples. Return the room left."""
    while free:
        k = last_free(stock, last_within(sizes, room))
        if k < 0:
            break
        copies = min(free, room // sizes[k], stock.left[k] - stock.held[k])
        row.append(k)
        stock.held[k] += copies
        room -= copies * sizes[k]
        free -= copies
    return room


@kernel
def empty_list() -> list[int]:
    """An empty list whose type Numba knows."""
    values = [0]
    values.pop()
    return values


@kernel
def new_lists() -> Lists:
    return empty_list(), [0], empty_list(), empty_list()


@kernel
def commit(stock: Stock, row: list[int], limit: int, written: Lists) -> int:
    """Write the held examples, whose classes `row` lists, as a pattern of at most `limit` rows. Return how many."""
    repeats, offsets, classes, copies = written
    for k in row:
        limit = min(limit, stock.left[k] // stock.held[k])
    for k in row:
        if stock.held[k]:
            classes.append(k)
            copies.append(stock.held[k])
            taken = limit * stock.held[k]
            stock.held[k] = 0
            stock.left[k] -= taken
            node = k + 1
            while node < len(stock.sums):
                stock.sums[node] -= taken
                node += node & -node
    repeats.append(limit)
    offsets.append(len(classes))
    row.clear()
    return limit


@kernel
def as_patterns(written: Lists) -> Patterns:
    return Patterns(np.array(written[0]), np.array(written[1]), np.array(written[2]), np.array(written[3]), 0)
