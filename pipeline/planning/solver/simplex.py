"""Gilmore and Gomory's linear programme, by the revised simplex method with columns from a knapsack.

Its floats only steer: rows are checked, and bounds proved, in integers. They are also the same on every machine, for
the arithmetic is + - * / in a fixed order.
"""

from typing import NamedTuple

import numpy as np

from oneshape.planning.solver.stock import empty_list, kernel

_UNIT = 1 << 28  # The integer value of a whole row.
_INDEX_BITS = 12  # A knapsack's cell holds its value, and under that its last item plus one.
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_TINY = 1e-7


class Relaxation(NamedTuple):
    patterns: np.ndarray
    """`patterns[p, i]` items of weight `i` are in pattern `p`."""
    repeats: np.ndarray
    """How often each pattern is used, as a real number."""
    values: np.ndarray
    """An integer for each weight. No row's values add up to more than `row_value`."""
    row_value: int
    work: int


def relax(
    weights: np.ndarray, demand: np.ndarray, capacity: int, slots: int, *, enough: float, gap: float, work: int
) -> Relaxation:
    """Cover `demand` of ascending `weights` with rows. `slots` is 0 where a row may hold any number of items.

    Stops at `enough` rows, within `gap` rows of the optimum, or after about `work` operations.
    """
    count = len(weights)
    copies = np.minimum(capacity // np.maximum(weights, 1), slots or capacity)
    # Unequal small additions keep the method from stalling on ties.
    amounts = (demand + 1e-5 * (1 + np.arange(count) * 389 % 1021 / 1021)) / copies
    basis, inverse, prices = np.diag(copies), np.diag(1 / copies), 1 / copies
    is_row = np.ones(count, np.bool_)
    table = np.zeros((slots + 1, capacity + 1), np.int64)
    values = np.zeros(count, np.int64)
    row_value, done = _solve(weights, demand, basis, inverse, amounts, prices, is_row, table, values, enough, gap, work)
    used = is_row & (amounts > 1e-3)
    return Relaxation(basis[used], amounts[used], values, row_value, done)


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
