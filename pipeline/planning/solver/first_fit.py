"""First-fit decreasing under several budgets."""

from collections.abc import Iterator

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.stock import (
    Arrays,
    Stock,
    as_arrays,
    as_patterns,
    empty_list,
    kernel,
    new_draft,
    new_stock,
    renumbered,
)
from oneshape.planning.solver.tree import Tree, commit_row, ranked, top_up

_VISITS = 1024


def first_fits(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Iterator[Patterns]:
    """First-fit decreasing by the sum of an example's shares of the budgets, by the largest share, and by each."""
    rankings = [(1 / budget, np.add), (1 / budget, np.maximum)]
    rankings += [((weights + 1e-9) / budget, np.add) for weights in np.eye(len(budget))]
    for scale, combine in rankings:
        order, tree = ranked(sizes, scale, combine)
        yield renumbered(as_patterns(_first_fit(sizes[order], budget, new_stock(counts[order]), tree)), order)


@kernel
def _first_fit(sizes: np.ndarray, budget: np.ndarray, stock: Stock, tree: Tree) -> Arrays:
    """Giving each row in turn the greatest examples that fit is the same as giving each example its first row."""
    draft, row = new_draft(), empty_list()
    while True:
        top_up(sizes, stock, tree, budget.copy(), np.int64(_VISITS), row)
        if not len(row):
            return as_arrays(draft)
        commit_row(stock, tree, row, stock.left[row[0]], draft)
