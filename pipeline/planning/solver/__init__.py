"""Bin packing on a histogram of sizes. docs/packing.md gives the method and what it guarantees.

A plan must be the same on every machine and in every release, so nothing here reads a clock or calls a solver, BLAS,
libm or a library's random numbers, and every sort is stable. Changing a constant changes the order of users' rows.
"""

import numpy as np

from oneshape.planning.solver.bounds import threshold_bound
from oneshape.planning.solver.scalar import pack_scalar
from oneshape.planning.solver.stock import Patterns, no_patterns
from oneshape.planning.solver.vector import binding_budgets, counting_budget, merge, pack_vectors, unmerge

__all__ = ["Patterns", "pack_histogram"]


def pack_histogram(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Patterns:
    """Pack `counts[k]` examples of size `sizes[k]` into as few rows within `budget` as it can.

    All are int64. `sizes` is `[K, D]`: distinct rows in ascending order, each within `budget` and not all zero.
    """
    if not len(counts):
        return no_patterns()
    # Numba compiles a kernel again for each layout, and for read-only arrays.
    sizes, counts, budget = (np.array(array, np.int64, order="C") for array in (sizes, counts, budget))
    kept = binding_budgets(sizes, counts, budget)
    if len(kept) == len(budget):
        return _pack(sizes, counts, budget)
    merged, totals, order, ends = merge(sizes[:, kept], counts)
    return unmerge(_pack(np.ascontiguousarray(merged), totals, budget[kept]), counts, order, ends)


def _pack(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Patterns:
    if len(budget) == 1:
        return pack_scalar(sizes[:, 0], counts, int(budget[0]))
    counting = counting_budget(sizes)
    if len(budget) > 2 or counting is None or not sizes.all():
        return pack_vectors(sizes, counts, budget)

    tokens, length, limit = sizes[:, 1 - counting], int(budget[1 - counting]), int(budget[counting])
    if int(counts.sum()) <= limit * threshold_bound(tokens, counts, length):
        # A limit that no row would reach anyway leaves the plan as it is.
        unlimited = pack_scalar(tokens, counts, length)
        if np.add.reduceat(unlimited.copies, unlimited.offsets[:-1]).max() <= limit:
            return unlimited
    return pack_scalar(tokens, counts, length, limit)
