"""Greedy packings under one budget: rows as random samples, and best-fit decreasing."""

import heapq

import numpy as np

from oneshape.planning.solver.bounds import exact_dot
from oneshape.planning.solver.stock import (
    Patterns,
    Stock,
    as_patterns,
    commit,
    copies_to_draw,
    count_before,
    draw,
    empty_list,
    fill_up,
    kernel,
    last_free,
    last_within,
    new_lists,
    new_stock,
)

_ATTEMPTS = 48
_RANDOM_PICKS = 6


def sampled(sizes: np.ndarray, counts: np.ndarray, length: int, slots: int, *, mix: bool) -> Patterns:
    """Each row has the longest of the ascending `sizes` left, then random ones, then a few chosen to close it exactly.

    Without `mix`, long examples close a row where they can, which saves the short ones.
    """
    tokens = exact_dot(sizes, counts)
    # No pattern takes a large share of the rows, so that the stock keeps its shape while it shrinks.
    most_repeats = 1 + tokens // length // min(8 * len(sizes), max(4096, len(sizes) // 4))
    return _sampled(sizes, new_stock(counts), float(tokens), length, slots, most_repeats, mix)


@kernel
def _sampled(
    sizes: np.ndarray, stock: Stock, tokens: float, length: int, slots: int, most_repeats: int, mix: bool
) -> Patterns:
    written, row, trial, ending = new_lists(), empty_list(), empty_list(), empty_list()
    longest = len(sizes) - 1
    while longest >= 0:
        mean = max(1, int(min(tokens / count_before(stock, len(sizes)), sizes[longest])))
        k, copies, room, free = longest, 1, length, slots
        while k >= 0:
            copies = min(copies, room // sizes[k], stock.left[k] - stock.held[k])
            row.append(k)
            stock.held[k] += copies
            room -= copies * sizes[k]
            free -= copies
            if free <= 2 or room // 3 < (mean if mix else max(mean, sizes[longest] // 2)):
                break
            copies = copies_to_draw(min(room // mean, free), len(row), slots - free)
            last = last_within(sizes, (room - mean) // copies)
            # Examples of the usual size would use up the slots before the tokens, so draw from the longer ones.
            first = min(last, last_within(sizes, room // free)) if room // free > mean else 0
            k = draw(stock, max(first, 0), last)
        room = _close(sizes, stock, room, free, length >> 14, trial, ending)
        for k in ending:
            row.append(k)
            stock.held[k] += 1
        room = fill_up(sizes, stock, room, free - len(ending), row)
        tokens -= float(length - room) * commit(stock, row, most_repeats, written)
        longest = last_free(stock, longest)
    return as_patterns(written)


@kernel
def _close(
    sizes: np.ndarray, stock: Stock, room: int, free: int, negligible: int, trial: list[int], ending: list[int]
) -> int:
    """Put into `ending` the best of several random ways to fill `room`, and return the room that it leaves."""
    ending.clear()
    least = room
    for attempt in range(_ATTEMPTS):
        rest = room
        while len(trial) < min(free, 3 * _RANDOM_PICKS):
            k = last_free(stock, last_within(sizes, rest))
            if k < 0:
                break
            if rest - sizes[k] < least:
                least = rest - sizes[k]
                ending.clear()
                ending.extend(trial)
                ending.append(k)
            if least <= negligible:
                break
            if attempt and len(trial) < _RANDOM_PICKS:
                k = draw(stock, np.int64(0), last_within(sizes, rest - sizes[0]))
                if k < 0:
                    break
            trial.append(k)
            stock.held[k] += 1
            rest -= sizes[k]
        hopeless = attempt > 0 and len(trial) == 0
        while len(trial):
            stock.held[trial.pop()] -= 1
        if least <= negligible or hopeless:
            break
    return least


@kernel
def best_fit(sizes: np.ndarray, counts: np.ndarray, length: int, slots: int) -> Patterns:
    """Best-fit decreasing of ascending `sizes`. Rows with the same contents are one group, and are filled together."""
    # A group is (-room, free slots, rows, last entry), and an entry is (class, copies, entry before). Sizes only fall,
    # so a group that begins to fit is tighter than all that did before: those that fit form a stack, the rest a heap.
    # At the bottom of the stack are the empty rows, and at the bottom of the heap is a group that nothing fits.
    fitting = [(-length, slots, 1 << 62, -1)]
    waiting = [(0, 0, 0, -1)]
    entries = [(0, 0, -1)]
    for k in range(len(sizes) - 1, -1, -1):
        size, left = sizes[k], counts[k]
        while -waiting[0][0] >= size:
            fitting.append(heapq.heappop(waiting))
        while left:
            key, free, rows, entry = fitting.pop()
            copies = min(left, free, -key // size)
            filled = min(rows, left // copies)
            left -= filled * copies
            if filled < rows:
                fitting.append((key, free, rows - filled, entry))
            entries.append((k, copies, entry))
            key = key + copies * size if copies < free else 0
            group = (key, free - copies, filled, len(entries) - 1)
            if -key >= size:
                fitting.append(group)
            else:
                heapq.heappush(waiting, group)

    repeats, offsets, classes, copies_of = written = new_lists()
    for groups in (waiting, fitting):
        for _, _, rows, entry in groups:
            if entry >= 0:
                while entry >= 0:
                    k, copies, entry = entries[entry]
                    classes.append(k)
                    copies_of.append(copies)
                repeats.append(rows)
                offsets.append(len(classes))
    return as_patterns(written)
