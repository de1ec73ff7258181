"""From any number of sizes to a small linear programme, and from its prices to a bound.

Many distinct sizes are put on a grid. An example between two points counts towards both, so that its mean size stays:

    size 3.25   ->   0.75 examples of size 3 and 0.25 examples of size 4

Any real row is an average of rows on the grid, so the programme's bound holds for the real sizes.
"""

from typing import Literal, NamedTuple

import numpy as np

from oneshape.planning.solver.bounds import exact_dot
from oneshape.planning.solver.simplex import Relaxation, relax
from oneshape.planning.solver.stock import (
    kernel,
)

_PARTS = 1 << 20

Rounding = Literal["split", "up", "down"]


class Grid(NamedTuple):
    weights: np.ndarray
    """The points that have examples, ascending."""
    demand: np.ndarray
    capacity: int
    lower: np.ndarray
    """For each class, the point at or under its size."""
    parts: np.ndarray
    """For each class, how far it is towards the next point, in units of `1 / _PARTS`, rounded down."""
    placed: np.ndarray
    """`parts` as the demand counts them, which is all the way for a class that was rounded up."""
    exact: bool
    """Whether the points are the sizes themselves."""


def on_grid(
    sizes: np.ndarray, counts: np.ndarray, length: int, limit: int, points: int, rounding: Rounding = "split"
) -> Grid:
    """The finest grid on which about `points` points have examples. `limit` is 0 for any number of examples a row.

    Splitting misleads where one frequent size is a hair over, say, a quarter of the row. For those, "up" rounds the
    frequent sizes up, and "down" rounds all sizes down to the point strictly under them, in a row one point shorter.
    """
    layers = max(limit, 1)
    if len(sizes) <= points and len(sizes) * length * layers <= 48 * points * points and length <= 1 << 20:
        return Grid(sizes, counts.astype(np.float64), length, sizes, np.zeros_like(sizes), np.zeros_like(sizes), True)
    wide = sizes if length < 1 << 27 else sizes.astype(object)
    # Halves, thirds, quarters and fifths of a row are points, because a size's worth jumps there.
    capacity = min(max(1, min(16 * points, 64 * points // layers) // 60) * 60, length)
    raised = counts > (int(counts.sum()) // points if rounding == "up" else counts)
    while True:
        if raised.any() and capacity < length:
            capacity = _snuggest(wide[raised], counts[raised], length, capacity)
        lower, parts = np.divmod((wide * (capacity * _PARTS) // length).astype(np.int64), _PARTS)
        ceiling = (-(-wide * capacity // length)).astype(np.int64)
        exact = capacity == length
        if rounding == "down" and not exact:
            lower, parts = ceiling - 1, np.zeros_like(parts)
        placed = np.where(raised, (ceiling - lower) * _PARTS, parts)
        demand = _spread(lower, placed, counts, np.zeros(capacity + 2))
        weights = np.flatnonzero(demand)
        weights = weights if limit else weights[weights > 0]
        if not len(weights):  # All were rounded down to nothing.
            weights = np.array([1])
        if len(weights) <= points or capacity <= 60:
            capacity -= rounding == "down" and not exact
            return Grid(weights, demand[weights], capacity, lower, parts, placed, exact)
        capacity = max(1, capacity * points // len(weights) // 60) * 60


def _snuggest(sizes: np.ndarray, counts: np.ndarray, length: int, finest: int) -> int:
    """The grid, a little coarser than `finest`, on which rounding these sizes up wastes least."""
    return min(
        range(finest, max(finest * 3 // 4, finest - 600), -6),
        key=lambda capacity: exact_dot(-sizes * capacity % length, counts) // capacity,
    )


@kernel
def _spread(lower: np.ndarray, parts: np.ndarray, counts: np.ndarray, demand: np.ndarray) -> np.ndarray:
    for k in range(len(counts)):
        demand[lower[k]] += counts[k] * (1 - parts[k] / _PARTS)
        demand[lower[k] + 1] += counts[k] * (parts[k] / _PARTS)
    return demand


def solve(
    grid: Grid, counts: np.ndarray, limit: int, *, enough: float, gap: float, work: int
) -> tuple[Relaxation, int]:
    """Solve the programme as `relax` does, and prove a bound for the real sizes from its prices."""
    relaxation = relax(grid.weights, grid.demand, grid.capacity, limit, enough=enough, gap=gap, work=work)
    return relaxation, -(-exact_dot(class_values(grid, relaxation, grid.parts), counts) // relaxation.row_value)


def class_values(grid: Grid, relaxation: Relaxation, parts: np.ndarray) -> np.ndarray:
    """A value for each class. With `grid.parts`, no real row's values add up to more than `row_value`."""
    at_point = np.zeros(grid.capacity + 2, np.int64)
    at_point[grid.weights] = relaxation.values
    return (at_point[grid.lower] * (_PARTS - parts) + at_point[grid.lower + 1] * parts) // _PARTS
