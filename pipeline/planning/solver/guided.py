"""Real rows from the linear programme's patterns, which on a grid are only a guide."""

from typing import NamedTuple

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.grid import Grid, class_values
from oneshape.planning.solver.simplex import Relaxation
from oneshape.planning.solver.stock import (
    Arrays,
    Stock,
    as_arrays,
    as_patterns,
    commit,
    draw,
    empty_list,
    fill_up,
    kernel,
    last_free,
    last_within,
    new_draft,
    new_stock,
)

_ATTEMPTS = 16
_TURNS = 32
_EXTRA_PLACES = 8


class _Guide(NamedTuple):
    """Pattern `p` has the places `starts[p]` to `starts[p + 1]`, longest first."""

    starts: np.ndarray
    first: np.ndarray
    """For each place, the first class that suits it."""
    last: np.ndarray
    repeats: np.ndarray
    values: np.ndarray
    """What each class is worth."""
    least_values: np.ndarray
    """For each pattern, what a row must be worth. The examples of one that falls short wait for the next round."""


def guided(
    grid: Grid, relaxation: Relaxation, sizes: np.ndarray, counts: np.ndarray, length: int, slots: int
) -> tuple[Patterns, np.ndarray]:
    """Some of the rows that the relaxation asks for, and the counts that they leave."""
    # On a grid a quarter is kept back, so that the next round can make up for the rounding.
    repeats = (relaxation.repeats * (1.0 if grid.exact else 0.75) + 0.01).astype(np.int64)
    # Near the end few patterns are used even once in full. Then those that come closest make up a quarter of the rows.
    missing = 1 + int((relaxation.repeats * 256).astype(np.int64).sum()) // (4 * 256) - int(repeats.sum())
    if missing > 0:
        repeats[np.argsort(repeats - relaxation.repeats, kind="stable")[:missing]] += 1

    pattern, from_end = np.nonzero(relaxation.patterns[:, ::-1])
    points = len(grid.weights) - 1 - from_end
    points = np.repeat(points, relaxation.patterns[pattern, points])
    starts = np.concatenate([[0], np.cumsum(relaxation.patterns.sum(axis=1))])
    first, last = _classes_of_points(grid, counts)
    worth = (relaxation.patterns * relaxation.values).sum(axis=1)
    least_values = np.zeros_like(worth) if grid.exact else worth - worth // 32
    values = class_values(grid, relaxation, grid.placed)
    guide = _Guide(starts, first[points], last[points], repeats, values, least_values)
    stock = new_stock(counts)
    turns, attempts = (1, 1) if grid.exact else (_TURNS, _ATTEMPTS)
    return as_patterns(_follow(guide, sizes, stock, length, slots, turns, attempts)), stock.left


def _classes_of_points(grid: Grid, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last class of each point, when the examples are shared out in order by the points' demands."""
    if grid.exact:
        return np.arange(len(counts)), np.arange(len(counts))
    running = np.cumsum(counts)
    starts = running[-1] - np.cumsum(grid.demand[::-1])[::-1]
    first = np.minimum(np.searchsorted(running, starts, side="right"), len(counts) - 1)
    return first, np.clip(np.searchsorted(running, starts + grid.demand), first, len(counts) - 1)


@kernel
def _follow(
    guide: _Guide, sizes: np.ndarray, stock: Stock, length: int, slots: int, turns: int, attempts: int
) -> Arrays:
    draft, row, trial = new_draft(), empty_list(), empty_list()
    # Patterns take turns, so that none is left with the dregs.
    for turn in range(turns, 0, -1):
        for p in range(len(guide.repeats)):
            wanted = (guide.repeats[p] + p % turn) // turn
            guide.repeats[p] -= wanted
            while wanted:
                least, highest = length, -1
                for _ in range(attempts):
                    room = _try_row(guide, p, sizes, stock, length, slots, trial)
                    value = 0
                    for k in trial:
                        stock.held[k] = 0
                        value += guide.values[k]
                    if value > highest or (value == highest and room < least):
                        least, highest, row, trial = room, value, trial, row
                    trial.clear()
                    if least <= length >> 15 and highest >= guide.least_values[p]:
                        break
                if least == length or highest < guide.least_values[p]:
                    break
                for k in row:
                    stock.held[k] += 1
                fill_up(sizes, stock, least, slots - len(row), row)
                wanted -= commit(stock, row, wanted, draft)
    return as_arrays(draft)


@kernel
def _try_row(guide: _Guide, p: int, sizes: np.ndarray, stock: Stock, room: int, slots: int, row: list[int]) -> int:
    """Hold an example for each place of a pattern but the last, then a few that fit best. Return the room left."""
    start, end = guide.starts[p], guide.starts[p + 1]
    for place in range(start, start + min(slots, end - start + _EXTRA_PLACES)):
        k = last_within(sizes, room)
        if place < end - 1 or place == start:
            k = draw(stock, min(guide.first[place], max(k, 0)), min(guide.last[place], k))
        else:
            k = last_free(stock, k)
        if k >= 0:
            row.append(k)
            stock.held[k] += 1
            room -= sizes[k]
        elif place >= end - 1:
            break
    return room
