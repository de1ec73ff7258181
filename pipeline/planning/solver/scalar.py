"""One budget, perhaps with a limit on examples a row: ever dearer methods, until one is close to the bound."""

from typing import NamedTuple

import numpy as np

from oneshape.planning.solver.bounds import slot_bound, threshold_bound
from oneshape.planning.solver.greedy import best_fit, sampled
from oneshape.planning.solver.programme import Grid, Relaxation, Rounding, class_values, on_grid, solve
from oneshape.planning.solver.stock import (
    Patterns,
    Stock,
    as_patterns,
    commit,
    draw,
    empty_list,
    fill_up,
    joined,
    kernel,
    last_free,
    last_within,
    new_lists,
    new_stock,
    no_patterns,
    renumbered,
    rows_of,
)
from oneshape.planning.solver.vector import steered


class _Stage(NamedTuple):
    points: int
    rounding: Rounding
    one_in: int
    """The stage runs, and goes on, while the best packing is over the bound by more than one row and one in so many."""


# The last stages ask only for what is promised, 0.1% and one row, because they can take seconds.
_STAGES = (
    _Stage(64, "split", 5000),
    _Stage(160, "split", 5000),
    _Stage(160, "up", 2500),
    _Stage(360, "split", 1500),
    _Stage(360, "up", 1250),
    _Stage(720, "split", 1000),
    _Stage(720, "up", 1000),
    _Stage(1200, "split", 1000),
)

_MOST_SLOTS = 1024  # The knapsack has a layer for each slot.
_ATTEMPTS = 16
_TURNS = 32
_EXTRA_PLACES = 8


def pack_scalar(sizes: np.ndarray, counts: np.ndarray, length: int, limit: int = 0) -> Patterns:
    """Pack positive ascending `sizes` into rows of `length`, with at most `limit` examples a row unless that is 0."""
    unit = int(np.gcd.reduce(sizes))
    sizes, length = sizes // unit, length // unit
    slots = limit or length
    bound = max(threshold_bound(sizes, counts, length), slot_bound(sizes, counts, length, limit) if limit else 0)

    # Of equals `min` keeps the first, and the first has the best mix of lengths.
    best = sampled(sizes, counts, length, slots, mix=True)
    if rows_of(best) > bound:
        best = min(best, best_fit(sizes, counts, length, slots), key=rows_of)
    if rows_of(best) > bound + bound // 5000:
        best = min(best, _greedy(sizes, counts, length, limit), key=rows_of)
    best = best._replace(lower_bound=bound)

    for stage in _STAGES if limit <= _MOST_SLOTS else ():
        if not _is_close(best, stage):
            best = _improve(best, sizes, counts, length, limit, stage)
    return best


def _greedy(sizes: np.ndarray, counts: np.ndarray, length: int, limit: int) -> Patterns:
    if limit:
        return steered(np.column_stack([sizes, np.ones_like(sizes)]), counts, np.array([length, limit]))
    return sampled(sizes, counts, length, length, mix=False)


def _is_close(patterns: Patterns, stage: _Stage) -> bool:
    bound = patterns.lower_bound
    return rows_of(patterns) <= bound + 1 + bound // stage.one_in


def _improve(best: Patterns, sizes: np.ndarray, counts: np.ndarray, length: int, limit: int, stage: _Stage) -> Patterns:
    """Fix some rows by the linear programme, round after round, and each time finish the rest greedily."""
    slots = limit or length
    work = min(80 * stage.points**3, 15 * 10**9) + 10**7
    gap = max(0.05, best.lower_bound / (8 * stage.one_in))
    if stage.rounding == "up":
        grid = on_grid(sizes, counts, length, limit, stage.points, "down")
        if grid.exact or int(counts.max()) <= int(counts.sum()) // stage.points:
            return best  # The stage before did the same.
        _, bound = solve(grid, counts, limit, enough=float(best.lower_bound), gap=gap, work=work)
        best = best._replace(lower_bound=max(best.lower_bound, bound))

    classes, fixed = np.arange(len(sizes)), no_patterns()
    while work > 0 and not _is_close(best, stage):
        grid = on_grid(sizes, counts, length, limit, stage.points, stage.rounding)
        enough = best.lower_bound - rows_of(fixed) - 0.5 + gap
        relaxation, needed = solve(grid, counts, limit, enough=enough, gap=gap, work=work * 2 // 3)
        work -= relaxation.work + 10**6
        if not rows_of(fixed):
            best = best._replace(lower_bound=max(best.lower_bound, needed))
        if _is_close(best, stage) or rows_of(fixed) + needed >= rows_of(best):
            break

        rows, counts = _guided(grid, relaxation, sizes, counts, length, slots)
        if rows_of(rows) <= needed // 16:
            break  # Hardly any real row matches the patterns.
        fixed = joined(fixed, renumbered(rows, classes))
        left = counts > 0
        classes, sizes, counts = classes[left], sizes[left], counts[left]
        if not len(classes):
            return min(best, fixed, key=rows_of)._replace(lower_bound=best.lower_bound)
        rest = min(_greedy(sizes, counts, length, limit), best_fit(sizes, counts, length, slots), key=rows_of)
        if rows_of(fixed) + rows_of(rest) < rows_of(best):
            best = joined(fixed, renumbered(rest, classes))._replace(lower_bound=best.lower_bound)
    return best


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


def _guided(
    grid: Grid, relaxation: Relaxation, sizes: np.ndarray, counts: np.ndarray, length: int, slots: int
) -> tuple[Patterns, np.ndarray]:
    """Real rows for some of the relaxation's patterns, which on a grid are only a guide, and the counts left."""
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
    return _follow(guide, sizes, stock, length, slots, turns, attempts), stock.left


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
) -> Patterns:
    written, row, trial = new_lists(), empty_list(), empty_list()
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
                wanted -= commit(stock, row, wanted, written)
    return as_patterns(written)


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
