"""One budget, perhaps with a limit on examples a row: ever dearer methods, until one is close to the bound."""

from typing import NamedTuple

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.best_fit import best_fit
from oneshape.planning.solver.bounds import slot_bound, threshold_bound, volume_bound
from oneshape.planning.solver.grid import Rounding, on_grid, solve
from oneshape.planning.solver.guided import guided
from oneshape.planning.solver.sampled import sampled
from oneshape.planning.solver.steered import steered
from oneshape.planning.solver.stock import joined, renumbered, rows_of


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


def pack_scalar(sizes: np.ndarray, counts: np.ndarray, length: int, limit: int = 0) -> Patterns:
    """Pack positive ascending `sizes` into rows of `length`, with at most `limit` examples a row unless that is 0."""
    unit = int(np.gcd.reduce(sizes))
    sizes, length = sizes // unit, length // unit
    slots = limit or length
    bound = max(volume_bound(sizes, counts, length), slot_bound(sizes, counts, length, limit) if limit else 0)

    # Of equals `min` keeps the first, and the first has the best mix of lengths.
    best = sampled(sizes, counts, length, slots, mix=True)
    if rows_of(best) > bound:
        bound = max(bound, threshold_bound(sizes, counts, length))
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

    classes = np.arange(len(sizes))
    fixed = Patterns(classes[:0], np.zeros(1, np.int64), classes[:0], classes[:0], 0)
    while work > 0 and not _is_close(best, stage):
        grid = on_grid(sizes, counts, length, limit, stage.points, stage.rounding)
        enough = best.lower_bound - rows_of(fixed) - 0.5 + gap
        relaxation, needed = solve(grid, counts, limit, enough=enough, gap=gap, work=work * 2 // 3)
        work -= relaxation.work + 10**6
        if not rows_of(fixed):
            best = best._replace(lower_bound=max(best.lower_bound, needed))
        if _is_close(best, stage) or rows_of(fixed) + needed >= rows_of(best):
            break

        rows, counts = guided(grid, relaxation, sizes, counts, length, slots)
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
