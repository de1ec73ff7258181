"""Several budgets: those that cannot bind are dropped, and for the rest the best of a few greedy packings is kept."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oneshape.planning.solver.bounds import exact_dot, threshold_bound
from oneshape.planning.solver.programme import on_grid, solve
from oneshape.planning.solver.stock import (
    Patterns,
    Stock,
    as_patterns,
    commit,
    copies_to_draw,
    count_before,
    draw,
    empty_list,
    kernel,
    last_free,
    new_lists,
    new_stock,
    random_below,
    renumbered,
    rows_of,
)
from oneshape.planning.solver.tree import Tree, commit_row, hold, last_fitting, ranked, top_up

_BOUND_POINTS = 128
_BOUND_MOST_SLOTS = 64
_FIRST_FIT_VISITS = 1024
_VISITS = 256
_CHOICES = 4


def _column_totals(column: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
        values, totals = _column_totals(sizes, counts)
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
        patterns = _unmerge(*patterns[:4], new_stock(counts[order]), ends)._replace(lower_bound=patterns.lower_bound)
    return renumbered(patterns, order)


@kernel
def _unmerge(
    repeats: np.ndarray, offsets: np.ndarray, classes: np.ndarray, copies: np.ndarray, stock: Stock, ends: np.ndarray
) -> Patterns:
    written, row = new_lists(), empty_list()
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
            wanted -= commit(stock, row, wanted, written)
    return as_patterns(written)


def pack_vectors(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Patterns:
    """Pack under positive budgets, each of which some example uses. The bound comes from each budget alone."""
    columns = [(*_column_totals(column, counts), int(length)) for column, length in zip(sizes.T, budget, strict=True)]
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


def first_fits(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Iterator[Patterns]:
    """First-fit decreasing by the sum of an example's shares of the budgets, by the largest share, and by each."""
    rankings = [(1 / budget, np.add), (1 / budget, np.maximum)]
    rankings += [((weights + 1e-9) / budget, np.add) for weights in np.eye(len(budget))]
    for scale, combine in rankings:
        order, tree = ranked(sizes, scale, combine)
        yield renumbered(_first_fit(sizes[order], budget, new_stock(counts[order]), tree), order)


@kernel
def _first_fit(sizes: np.ndarray, budget: np.ndarray, stock: Stock, tree: Tree) -> Patterns:
    """Giving each row in turn the greatest examples that fit is the same as giving each example its first row."""
    written, row = new_lists(), empty_list()
    while True:
        top_up(sizes, stock, tree, budget.copy(), np.int64(_FIRST_FIT_VISITS), row)
        if not len(row):
            return as_patterns(written)
        commit_row(stock, tree, row, stock.left[row[0]], written)


class Market(NamedTuple):
    """What is left to pack, for each budget."""

    demand: np.ndarray
    """How many rows it would fill."""
    mean: np.ndarray
    """The mean size."""
    prices: np.ndarray
    """What using one unit is worth: most in the budget that needs the most rows."""


def steered(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray, seed: int = 0) -> Patterns:
    """Rows drawn at random, steered so that the scarce budgets run out together. Seeds also differ in how one ends."""
    demand = np.array([exact_dot(column, counts) / int(limit) for column, limit in zip(sizes.T, budget, strict=True)])
    pressure = demand / demand.max()
    order, tree = ranked(sizes, pressure * pressure / budget, np.add)
    market = Market(demand, np.zeros_like(demand), np.zeros_like(demand))
    ending_from, squarings = (4.0, 8.0, 2.0)[seed % 3], (5, 3)[seed % 2]
    attempts = min(32, max(4, 2_000_000 // len(sizes)))
    # No pattern takes a large share of the rows, so that prices can follow the stock.
    most_repeats = 1 + int(demand.max()) // min(32 * len(sizes), 4096)
    stock = new_stock(counts[order], seed)
    patterns = _steered(sizes[order], budget, stock, tree, market, ending_from, squarings, attempts, most_repeats)
    return renumbered(patterns, order)


@kernel
def _steered(
    sizes: np.ndarray,
    budget: np.ndarray,
    stock: Stock,
    tree: Tree,
    market: Market,
    ending_from: float,
    squarings: int,
    attempts: int,
    most_repeats: int,
) -> Patterns:
    """Each row has the greatest example left, random ones until `ending_from` more would fit, and an ending."""
    written, row, trial, ending = new_lists(), empty_list(), empty_list(), empty_list()
    greatest = len(sizes) - 1
    while greatest >= 0:
        _update(market, budget, count_before(stock, len(sizes)), squarings)
        room = budget.copy()
        k, copies, held = greatest, 1, 0
        while k >= 0:
            hold(sizes, stock, room, k, copies, row)
            expected = np.inf
            for d in range(len(budget)):
                expected = min(expected, room[d] / market.mean[d])
            if expected <= ending_from:
                break
            held = min(held + copies, 1 << 60)
            copies = copies_to_draw(int(min(expected, 1e15)), len(row), held)
            k = _choose(sizes, stock, market, room, greatest)
        _close(sizes, stock, tree, market, room, attempts, trial, ending)
        for k in ending:
            hold(sizes, stock, room, k, np.int64(1), row)
        top_up(sizes, stock, tree, room, np.int64(_VISITS), row)
        repeats = commit_row(stock, tree, row, most_repeats, written)
        for d in range(len(budget)):
            market.demand[d] -= (budget[d] - room[d]) / budget[d] * repeats
        greatest = last_free(stock, greatest)
    return as_patterns(written)


@kernel
def _update(market: Market, budget: np.ndarray, examples: int, squarings: int) -> None:
    most = 1e-18
    for d in range(len(budget)):
        most = max(most, market.demand[d])
    for d in range(len(budget)):
        market.mean[d] = max(market.demand[d] * budget[d] / examples, 1e-18)
        price = max(market.demand[d] / most, 0.01)
        for _ in range(squarings):
            price *= price
        market.prices[d] = (price + 0.001) / budget[d]


@kernel
def _choose(sizes: np.ndarray, stock: Stock, market: Market, room: np.ndarray, last: int) -> int:
    """Of a few random examples, the one that promises the fullest row if mean examples follow. -1 if none fits."""
    best, highest = -1, -1.0
    for _ in range(_CHOICES):
        k = draw(stock, np.int64(0), last)
        if k < 0:
            continue
        following = np.inf
        for d in range(len(room)):
            following = min(following, (room[d] - sizes[k, d]) / market.mean[d])
        value = 0.0
        for d in range(len(room)):
            value += market.prices[d] * (sizes[k, d] + following * market.mean[d])
        if following >= 0 and value > highest:
            best, highest = k, value
    return best


@kernel
def _close(
    sizes: np.ndarray,
    stock: Stock,
    tree: Tree,
    market: Market,
    room: np.ndarray,
    attempts: int,
    trial: list[int],
    ending: list[int],
) -> None:
    """Put into `ending` the most valuable of several ways to fill `room`, each of which cuts it into shares."""
    ending.clear()
    if last_fitting(tree, stock, room, np.int64(0)) < 0:
        return
    # A budget that is dear and has much room left asks for many small examples.
    wanted = weight = 0.0
    for d in range(len(room)):
        worth = market.prices[d] * room[d]
        wanted += worth * min(room[d] / market.mean[d], 64.0)
        weight += worth
    most_shares = 2 + int(wanted / weight)
    highest = 0.0
    rest, share = room.copy(), room.copy()
    for attempt in range(attempts):
        for d in range(len(room)):
            rest[d] = room[d]
        shares = 1 + random_below(stock, most_shares) if attempt > 1 else most_shares - 1 if attempt else 1
        value = 0.0
        while len(trial) <= 2 * most_shares:
            fraction = (16 + random_below(stock, np.int64(32))) / (32 * shares) if shares > 1 else 1.0
            k = -1
            while k < 0 and fraction < 1:
                for d in range(len(room)):
                    share[d] = min(rest[d], int(rest[d] * fraction) + 1)
                k = last_fitting(tree, stock, share, np.int64(_VISITS // 8))
                fraction *= 1.5
            if k < 0:
                k = last_fitting(tree, stock, rest, np.int64(_VISITS))
            if k < 0:
                break
            hold(sizes, stock, rest, k, np.int64(1), trial)
            for d in range(len(room)):
                value += market.prices[d] * sizes[k, d]
            shares -= 1
        if value > highest:
            highest = value
            ending.clear()
            ending.extend(trial)
        while len(trial):
            stock.held[trial.pop()] -= 1
