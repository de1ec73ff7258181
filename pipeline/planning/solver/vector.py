"""Several budgets that all may bind: the best of a few greedy packings, and a bound from each budget alone."""

import itertools

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.bounds import threshold_bound
from oneshape.planning.solver.budgets import counting_budget, histogram
from oneshape.planning.solver.first_fit import first_fits
from oneshape.planning.solver.grid import on_grid, solve
from oneshape.planning.solver.steered import steered
from oneshape.planning.solver.stock import rows_of

_BOUND_POINTS = 128
_BOUND_MOST_SLOTS = 64


def pack_vectors(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Patterns:
    """Pack under positive budgets, each of which some example uses."""
    columns = [(*histogram(column, counts), int(length)) for column, length in zip(sizes.T, budget, strict=True)]
    bound = max(threshold_bound(*column) for column in columns)
    best = steered(sizes, counts, budget)

    counting = counting_budget(sizes)
    if counting is not None and budget[counting] <= _BOUND_MOST_SLOTS:
        # A long example leaves slots of its row unused, which neither budget shows alone.
        limit = int(budget[counting])
        for values, totals, length in columns:
            if rows_of(best) > bound + 1 + bound // 100:
                grid = on_grid(values, totals, length, limit, _BOUND_POINTS)
                bound = max(bound, solve(grid, totals, limit, enough=float(bound), gap=bound / 5000, work=10**8)[1])

    # Small inputs get more tries: they cost little, and one row is a larger share of them.
    fits = itertools.islice(first_fits(sizes, counts, budget), 2 if len(sizes) > 100_000 else None)
    retries = (steered(sizes, counts, budget, seed) for seed in range(1, 1 + min(24, 8000 // len(best.classes))))
    others = itertools.chain(fits, retries)
    while rows_of(best) > bound + bound // 5000 and (other := next(others, None)):
        best = min(best, other, key=rows_of)
    return best._replace(lower_bound=bound)
