"""Rows that are about equally full, for items of which a group needs its common part once in each row that it is in."""

import heapq
from functools import partial

import numba
import numpy as np

from oneshape.core.examples import starts_of
from oneshape.planning.overflow import Items
from oneshape.planning.whole import PatternPlan

_ROUNDS = 32
_TOLERANCE = 256
"""Two rows are even if they differ by no more than a row's length divided by this."""


def even_rows(
    sizes: np.ndarray, groups: np.ndarray, common: np.ndarray, length: int, slots: int, batch_size: int, batches: int
) -> tuple[np.ndarray, int]:
    """The row of each item, and the number of batches. That is more than `batches` only if it finds no way to fit them.

    Args:
        sizes: The tokens of each item, without the common part. With it, each must fit a row.
        groups: The group of each item.
        common: The tokens of each group's common part.
        length: Tokens in a row.
        slots: The most items in a row.
        batch_size: Rows in a batch.
        batches: The fewest batches to spread over.
    """

    def least(tokens: int) -> int:
        return max(batches, -(-tokens // (length * batch_size)), -(-len(sizes) // (slots * batch_size)))

    totals = np.bincount(groups, sizes, len(common)).astype(np.int64)
    totals += common * (totals > 0)
    order, alone = np.lexsort((-sizes, groups, -totals[groups])), sizes + common[groups]
    count, rows = least(int(totals.sum())), np.empty_like(sizes)
    deal = partial(_deal, sizes, groups, common, order, slots)
    while (fullest := deal(count * batch_size, length, rows)) < 0:
        count += 1 + count // 64
    trial = np.empty_like(rows)
    # Parting groups repeats their common parts, so it must make the fullest row a tenth shorter.
    while fullest > 0 and common.any() and (fullest := deal(count * batch_size, fullest * 9 // 10, trial)) >= 0:
        rows[:] = trial
    if count > least(int(alone.sum())):
        plan = PatternPlan.pack(Items(np.stack([alone, np.ones_like(alone)], axis=1)), np.array([length, slots]))
        if (fewer := max(batches, -(-len(plan) // batch_size))) < count:
            offsets, items = plan.items(np.arange(len(plan)), -1)
            count, rows[items] = fewer, np.repeat(np.arange(len(plan)), np.diff(offsets))
    for _ in range(_ROUNDS if len(sizes) else 0):
        members, bounds = np.lexsort((groups, rows)), starts_of(np.bincount(rows, minlength=count * batch_size))
        first = np.append(True, (np.diff(rows[members]) != 0) | (np.diff(groups[members]) != 0))
        loads = np.diff(starts_of(np.where(first, alone[members], sizes[members]))[bounds])
        ranked = np.argsort(loads, kind="stable")
        if not _exchange(sizes, groups, common, members, bounds, loads, ranked, slots, length // _TOLERANCE, rows):
            break
    return rows, count


@numba.njit(cache=True, nogil=True)
def _deal(
    sizes: np.ndarray,
    groups: np.ndarray,
    common: np.ndarray,
    order: np.ndarray,
    slots: int,
    count: int,
    length: int,
    rows: np.ndarray,
) -> int:
    """Gives each group in turn to the emptiest of `count` rows, and what that cannot hold to the next.

    Returns the tokens in the fullest row, or -1 if an item is left.
    """
    heap, fullest = [(0, 0, row) for row in range(count)], 0
    rows[:] = -1
    for start in range(len(order)):
        if rows[order[start]] >= 0:
            continue
        if not len(heap):
            return -1
        load, held, row = heapq.heappop(heap)
        group = groups[order[start]]
        load += common[group]
        for item in order[start:]:
            if groups[item] != group or held == slots:
                break
            if rows[item] < 0 and load + sizes[item] <= length:
                rows[item], load, held = row, load + sizes[item], held + 1
        if rows[order[start]] < 0:
            return -1
        if held < slots:
            heapq.heappush(heap, (load, held, row))
        fullest = max(fullest, load)
    return fullest


@numba.njit(cache=True, nogil=True)
def _exchange(
    sizes: np.ndarray,
    groups: np.ndarray,
    common: np.ndarray,
    members: np.ndarray,
    bounds: np.ndarray,
    loads: np.ndarray,
    ranked: np.ndarray,
    slots: int,
    tolerance: int,
    rows: np.ndarray,
) -> bool:
    """Pairs the fullest rows with the emptiest, and evens each pair by moving or swapping items. False if none moves.

    A common part is only repeated if that takes more tokens from the fuller row than it adds to the two.
    """
    held, changed = np.zeros((2, len(common)), np.int64), False
    for pair in range(len(ranked) // 2):
        high, low = ranked[len(ranked) - 1 - pair], ranked[pair]
        above, below = loads[high], loads[low]
        if above - below <= tolerance:
            break
        full, empty = members[bounds[high] : bounds[high + 1]], members[bounds[low] : bounds[low + 1]]
        for item in full:
            held[0, groups[item]] += 1
        for item in empty:
            held[1, groups[item]] += 1
        free = slots - len(empty)
        for item in full:
            group, best, choice = groups[item], 0, (-1, above, below)
            for index in range(-1 if free else 0, len(empty)):
                other = empty[index] if index >= 0 else -1
                if other >= 0 and rows[other] != low:
                    continue
                change = sizes[item] - (sizes[other] if other >= 0 else 0)
                upper, lower = above - change, below + change
                if other < 0 or groups[other] != group:
                    upper -= common[group] * (held[0, group] == 1)
                    lower += common[group] * (held[1, group] == 0)
                    if other >= 0:
                        upper += common[groups[other]] * (held[0, groups[other]] == 0)
                        lower -= common[groups[other]] * (held[1, groups[other]] == 1)
                gain = max(above, below) - max(upper, lower) - max(0, upper + lower - above - below)
                if gain > best:
                    best, choice = gain, (other, upper, lower)
            if best:
                other, above, below = choice
                rows[item], changed = low, True
                held[0, group] -= 1
                held[1, group] += 1
                if other >= 0:
                    rows[other] = high
                    held[0, groups[other]] += 1
                    held[1, groups[other]] -= 1
                else:
                    free -= 1
        for side in (full, empty):
            for item in side:
                held[0, groups[item]] = held[1, groups[item]] = 0
    return changed
