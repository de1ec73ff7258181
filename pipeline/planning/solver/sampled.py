"""Rows as samples: the longest example left, then random ones, then a few chosen to close the row exactly."""

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.bounds import exact_dot
from oneshape.planning.solver.stock import (
    Arrays,
    Stock,
    as_arrays,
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
    new_draft,
    new_stock,
)

_ATTEMPTS = 48
_RANDOM_PICKS = 6


def sampled(sizes: np.ndarray, counts: np.ndarray, length: int, slots: int, *, mix: bool) -> Patterns:
    """Pack ascending `sizes`. Without `mix`, long examples close a row where they can, which saves the short ones."""
    tokens = exact_dot(sizes, counts)
    # No pattern takes a large share of the rows, so that the stock keeps its shape while it shrinks.
    most_repeats = 1 + tokens // length // min(8 * len(sizes), max(4096, len(sizes) // 4))
    return as_patterns(_sampled(sizes, new_stock(counts), float(tokens), length, slots, most_repeats, mix))


@kernel
def _sampled(
    sizes: np.ndarray, stock: Stock, tokens: float, length: int, slots: int, most_repeats: int, mix: bool
) -> Arrays:
    draft, row, trial, ending = new_draft(), empty_list(), empty_list(), empty_list()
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
        tokens -= float(length - room) * commit(stock, row, most_repeats, draft)
        longest = last_free(stock, longest)
    return as_arrays(draft)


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
                for chosen in trial:
                    ending.append(chosen)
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
