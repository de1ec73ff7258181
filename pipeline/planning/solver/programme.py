"""Gilmore and Gomory's linear programme, by the revised simplex method with columns from a knapsack.

Its floats only steer: rows are checked, and bounds proved, in integers. They are also the same on every machine, for
the arithmetic is + - * / in a fixed order.

Many distinct sizes are put on a grid. An example between two points counts towards both, so that its mean size stays:

    size 3.25   ->   0.75 examples of size 3 and 0.25 examples of size 4

Any real row is an average of rows on the grid, so the programme's bound holds for the real sizes.
"""

from typing import Literal, NamedTuple

import numpy as np

from oneshape.planning.solver.bounds import exact_dot
from oneshape.planning.solver.stock import (
    empty_list,
    kernel,
)

_UNIT = 1 << 28  # The integer value of a whole row.
_INDEX_BITS = 12  # A knapsack's cell holds its value, and under that its last item plus one.
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_TINY = 1e-7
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


class Relaxation(NamedTuple):
    patterns: np.ndarray
    """`patterns[p, i]` items of weight `i` are in pattern `p`."""
    repeats: np.ndarray
    """How often each pattern is used, as a real number."""
    values: np.ndarray
    """An integer for each weight. No row's values add up to more than `row_value`."""
    row_value: int
    work: int


def solve(
    grid: Grid, counts: np.ndarray, slots: int, *, enough: float, gap: float, work: int
) -> tuple[Relaxation, int]:
    """Cover the grid's demand with rows, and prove a bound for the real sizes from the prices.

    Stops at `enough` rows, within `gap` rows of the optimum, or after about `work` operations. `slots` is 0 where a row
    may hold any number of items.
    """
    weights, demand, capacity, count = grid.weights, grid.demand, grid.capacity, len(grid.weights)
    copies = np.minimum(capacity // np.maximum(weights, 1), slots or capacity)
    # Unequal small additions keep the method from stalling on ties.
    amounts = (demand + 1e-5 * (1 + np.arange(count) * 389 % 1021 / 1021)) / copies
    basis, inverse, prices = np.diag(copies), np.diag(1 / copies), 1 / copies
    is_row = np.ones(count, np.bool_)
    table = np.zeros((slots + 1, capacity + 1), np.int64)
    values = np.zeros(count, np.int64)
    row_value, done = _solve(weights, demand, basis, inverse, amounts, prices, is_row, table, values, enough, gap, work)
    used = is_row & (amounts > 1e-3)
    relaxation = Relaxation(basis[used], amounts[used], values, row_value, done)
    return relaxation, -(-exact_dot(class_values(grid, relaxation, grid.parts), counts) // row_value)


def class_values(grid: Grid, relaxation: Relaxation, parts: np.ndarray) -> np.ndarray:
    """A value for each class. With `grid.parts`, no real row's values add up to more than `row_value`."""
    at_point = np.zeros(grid.capacity + 2, np.int64)
    at_point[grid.weights] = relaxation.values
    return (at_point[grid.lower] * (_PARTS - parts) + at_point[grid.lower + 1] * parts) // _PARTS


@kernel
def _solve(
    weights: np.ndarray,
    demand: np.ndarray,
    basis: np.ndarray,
    inverse: np.ndarray,
    amounts: np.ndarray,
    prices: np.ndarray,
    is_row: np.ndarray,
    table: np.ndarray,
    best_values: np.ndarray,
    enough: float,
    gap: float,
    most_work: int,
) -> tuple[int, int]:
    count = len(weights)
    values, entering, direction = np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count)
    starts, items = empty_list(), empty_list()
    bound, best_row_value, work = -1.0, table.shape[1] - 1, 0
    for i in range(count):
        best_values[i] = weights[i]
    # Prices swing wildly, so columns are sought between them and the best prices so far (Wentges' smoothing).
    misses = -1
    while True:
        caution = max(0.0, (4 - misses) / 5)
        rows = worth = 0.0
        for i in range(count):
            price = caution * best_values[i] / best_row_value + (1 - caution) * min(max(prices[i], 0.0), 2.0)
            values[i] = int(price * _UNIT)
            worth += demand[i] * values[i]
            rows += amounts[i] * is_row[i]
        work += _knapsack(weights, values, table)
        row_value = max(1, table[-1, -1] >> _INDEX_BITS)
        if worth / row_value > bound:
            bound, best_row_value = worth / row_value, row_value
            for i in range(count):
                best_values[i] = values[i]
        if rows <= max(enough, bound + gap) or work > most_work or misses > 4:
            return best_row_value, work

        _columns(weights, table, starts, items)
        misses += 1
        least_gain = _TINY
        for _ in range(count):
            gain, is_new_row = _entering(prices, starts, items, least_gain, entering)
            if gain <= least_gain:
                break
            leaving, cost = _pivot(inverse, amounts, prices, entering, gain, direction)
            if leaving < 0:
                return best_row_value, work
            misses, least_gain = 0, max(least_gain, gain / 24)
            work += cost + 4 * len(items)
            is_row[leaving] = is_new_row
            for i in range(count):
                basis[leaving, i] = entering[i]


@kernel
def _entering(
    prices: np.ndarray, starts: list[int], items: list[int], gain: float, entering: np.ndarray
) -> tuple[float, bool]:
    """Write the column that gains most, if more than `gain`. Return what it gains, and whether it is a row.

    Besides rows there are free exchanges, which give an item's place to the next smaller one and keep prices ascending.
    """
    column = exchange = -1
    for i in range(len(prices)):
        entering[i] = 0
        excess = (prices[i - 1] if i else 0.0) - prices[i]
        if excess > gain:
            gain, exchange = excess, i
    for c in range(len(starts) - 1):
        excess = -1.0
        for e in range(starts[c], starts[c + 1]):
            excess += prices[items[e]]
        if excess > gain:
            gain, column = excess, c
    if column >= 0:
        for e in range(starts[column], starts[column + 1]):
            entering[items[e]] += 1
    elif exchange >= 0:
        entering[exchange] = -1
        if exchange:
            entering[exchange - 1] = 1
    return gain, column >= 0


@kernel
def _knapsack(weights: np.ndarray, values: np.ndarray, table: np.ndarray) -> int:
    """Fill `table[n, room]` with the best value of up to `n` items, or of any number if it has only one layer."""
    work = 0
    limited = len(table) > 1
    for layer in range(int(limited), len(table)):
        cells, source = table[layer], table[layer - int(limited)]
        for room in range(len(cells)):
            cells[room] = 0
        highest = 0
        for i in range(len(weights)):
            weight = weights[i]
            if values[i] <= (highest if limited else cells[weight] >> _INDEX_BITS):
                continue
            highest = values[i]
            item = (values[i] << _INDEX_BITS) + i + 1
            shifted = cells[weight:]
            for room in range(len(shifted)):
                shifted[room] = max(shifted[room], (source[room] & ~_INDEX_MASK) + item)
            work += len(shifted) * (1 if limited else 2)
    return work + table.size


@kernel
def _columns(weights: np.ndarray, table: np.ndarray, starts: list[int], items: list[int]) -> None:
    """List, for each item, the most valuable row that holds it."""
    starts.clear()
    items.clear()
    starts.append(0)
    step = int(len(table) > 1)
    for first in range(len(weights)):
        layer, room = len(table) - 1 - step, table.shape[1] - 1 - weights[first]
        items.append(first)
        while table[layer, room]:
            i = (table[layer, room] & _INDEX_MASK) - 1
            items.append(i)
            room -= weights[i]
            layer -= step
        starts.append(len(items))


@kernel
def _pivot(
    inverse: np.ndarray,
    amounts: np.ndarray,
    prices: np.ndarray,
    entering: np.ndarray,
    gain: float,
    direction: np.ndarray,
) -> tuple[int, int]:
    """Bring a column into the basis, whose transposed inverse is given. Return its place, or -1, and the work."""
    count = len(amounts)
    for p in range(count):
        direction[p] = 0.0
    for i in range(count):
        if entering[i]:
            for p in range(count):
                direction[p] += entering[i] * inverse[i, p]
    leaving, step = -1, np.inf
    for p in range(count):
        if direction[p] > 1e-6 and amounts[p] / direction[p] < step:
            leaving, step = p, amounts[p] / direction[p]
    if leaving < 0:
        return -1, 0

    for p in range(count):
        amounts[p] = max(0.0, amounts[p] - step * direction[p])
    amounts[leaving] = step
    work = 32 * count
    for i in range(count):
        line = inverse[i]
        factor = line[leaving] / direction[leaving]
        if abs(factor) > 1e-13:
            for p in range(count):
                line[p] -= factor * direction[p]
            line[leaving] = factor
            prices[i] -= gain * factor
            work += count // 2
        else:
            line[leaving] = 0.0
    return leaving, work
