"""Dropping the budgets that cannot bind, which merges size classes, and telling those classes apart again."""

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.bounds import exact_dot
from oneshape.planning.solver.stock import (
    Arrays,
    Stock,
    as_arrays,
    as_patterns,
    commit,
    empty_list,
    kernel,
    last_free,
    new_draft,
    new_stock,
    renumbered,
)


def histogram(column: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sizes in one budget, ascending, and their counts."""
    sizes, totals, _, _ = merge(column[:, None], counts)
    return sizes[:, 0], totals


def counting_budget(sizes: np.ndarray) -> int | None:
    """The first budget of which every example uses exactly one."""
    return next((d for d, column in enumerate(sizes.T) if (column == 1).all()), None)


def binding_budgets(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> list[int]:
    """The budgets to pack by. A row within them is within all, and every example uses at least one of them."""
    kept = list(range(len(budget)))
    for d in reversed(range(len(budget))):
        column, limit = sizes[:, d], int(budget[d])
        others = [e for e in kept if e != d]
        if not others or not sizes[:, others].any(axis=1).all():
            continue
        if exact_dot(column, counts) <= limit or any(
            _implies(sizes[:, e], int(budget[e]), column, limit, counts) for e in others
        ):
            kept = others
    return kept


def _implies(sizes: np.ndarray, length: int, others: np.ndarray, limit: int, counts: np.ndarray) -> bool:
    """Whether examples whose `sizes` add up to at most `length` are sure to have `others` of at most `limit`."""
    if (others == 1).all():
        values, totals = histogram(sizes, counts)
        shortest = np.diff(np.minimum(np.cumsum(totals), limit + 1), prepend=0)
        return exact_dot(values, shortest) > length
    if length * limit >= 1 << 63:
        sizes, others = sizes.astype(object), others.astype(object)
    return length > 0 and bool((others * length <= sizes * limit).all())


def merge(sizes: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The distinct rows and their counts; the classes in the order of those rows; and where each row's classes end."""
    order = np.lexsort(sizes.T[::-1])
    ordered = sizes[order]
    starts = np.flatnonzero(np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(axis=1)]))
    return ordered[starts], np.add.reduceat(counts[order], starts), order, np.append(starts[1:], len(order))


def unmerge(patterns: Patterns, counts: np.ndarray, order: np.ndarray, ends: np.ndarray) -> Patterns:
    """Turn patterns of merged classes into patterns of the classes that `merge` was given."""
    if len(ends) < len(order):
        arrays = _unmerge(*patterns[:4], new_stock(counts[order]), ends)
        patterns = as_patterns(arrays, patterns.lower_bound)
    return renumbered(patterns, order)


@kernel
def _unmerge(
    repeats: np.ndarray, offsets: np.ndarray, classes: np.ndarray, copies: np.ndarray, stock: Stock, ends: np.ndarray
) -> Arrays:
    draft, row = new_draft(), empty_list()
    for p in range(len(repeats)):
        wanted = repeats[p]
        while wanted:
            for entry in range(offsets[p], offsets[p + 1]):
                missing = copies[entry]
                while missing:
                    k = last_free(stock, ends[classes[entry]] - 1)
                    taken = min(missing, stock.left[k] - stock.held[k])
                    stock.held[k] += taken
                    missing -= taken
                    row.append(k)
            wanted -= commit(stock, row, wanted, draft)
    return as_arrays(draft)
