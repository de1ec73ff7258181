"""Several budgets: rows drawn at random, and steered so that the scarce budgets run out together."""

from typing import NamedTuple

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.bounds import exact_dot
from oneshape.planning.solver.stock import (
    Arrays,
    Stock,
    as_arrays,
    as_patterns,
    copies_to_draw,
    count_before,
    draw,
    empty_list,
    kernel,
    last_free,
    new_draft,
    new_stock,
    random_below,
    renumbered,
)
from oneshape.planning.solver.tree import Tree, commit_row, hold, last_fitting, ranked, top_up

_VISITS = 256
_CHOICES = 4


class Market(NamedTuple):
    """What is left to pack, for each budget."""

    demand: np.ndarray
    """How many rows it would fill."""
    mean: np.ndarray
    """The mean size."""
    prices: np.ndarray
    """What using one unit is worth: most in the budget that needs the most rows."""


def steered(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray, seed: int = 0) -> Patterns:
    """Pack under positive budgets, each of which some example uses. Seeds also differ in how a row is ended."""
    demand = np.array([exact_dot(column, counts) / int(limit) for column, limit in zip(sizes.T, budget, strict=True)])
    pressure = demand / demand.max()
    order, tree = ranked(sizes, pressure * pressure / budget, np.add)
    market = Market(demand, np.zeros_like(demand), np.zeros_like(demand))
    ending_from, squarings = (4.0, 8.0, 2.0)[seed % 3], (5, 3)[seed % 2]
    attempts = min(32, max(4, 2_000_000 // len(sizes)))
    # No pattern takes a large share of the rows, so that prices can follow the stock.
    most_repeats = 1 + int(demand.max()) // min(32 * len(sizes), 4096)
    stock = new_stock(counts[order], seed)
    arrays = _steered(sizes[order], budget, stock, tree, market, ending_from, squarings, attempts, most_repeats)
    return renumbered(as_patterns(arrays), order)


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
) -> Arrays:
    """Each row has the greatest example left, random ones until `ending_from` more would fit, and an ending."""
    draft, row, trial, ending = new_draft(), empty_list(), empty_list(), empty_list()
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
        repeats = commit_row(stock, tree, row, most_repeats, draft)
        for d in range(len(budget)):
            market.demand[d] -= (budget[d] - room[d]) / budget[d] * repeats
        greatest = last_free(stock, greatest)
    return as_arrays(draft)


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
            for k in trial:
                ending.append(k)
        while len(trial):
            stock.held[trial.pop()] -= 1
