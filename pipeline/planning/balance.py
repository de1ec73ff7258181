"""What a packed row costs a kernel that skips attention tiles, and how rows are dealt to devices by that cost."""

import numba
import numpy as np

from oneshape.core.examples import starts_of

TILE = 512
"""The side of a tile, in tokens."""


def causal_tiles(length: int) -> int:
    """The tiles of a row that is one example."""
    blocks = -(-length // TILE)
    return blocks * (blocks + 1) // 2


def tiles_of(offsets: np.ndarray, ends: np.ndarray, length: int) -> np.ndarray:
    """The tiles in which a query meets a key, for each row. Its padding is one more example.

    Args:
        offsets: Row `r` has the examples from `offsets[r]` up to `offsets[r + 1]`.
        ends: The place in its row after each example.
        length: That of a row.
    """
    stops = np.insert(ends, offsets[1:], length)
    firsts = offsets + np.arange(len(offsets))
    starts = np.roll(stops, 1)
    starts[firsts[:-1]] = 0
    # A block of queries reaches back to the start of the example in which it begins.
    first, stop = -(-starts // TILE), -(-stops // TILE)
    tiles = (stop - first) * (first + stop + 1 - 2 * (starts // TILE)) // 2
    return np.diff(starts_of(tiles)[firsts])


def waited_for(costs: np.ndarray, hands: np.ndarray) -> int:
    """The cost of a step whose devices wait for each other in each microbatch."""
    return int(costs[hands].sum(-1).max(-1).sum())


def deal(costs: np.ndarray, microbatches: int, devices: int) -> np.ndarray:
    """The rows of each device in each microbatch, `[microbatches, devices, rows]`, so that little is waited for."""
    falling = np.argsort(-costs, kind="stable")
    even = falling[_even(costs[falling], microbatches * devices)]
    tried = [
        # Hands that are all alike, with the dearest of them in one microbatch; or the dearest rows in one.
        even[np.argsort(-costs[even].sum(-1), kind="stable")].reshape(microbatches, devices, -1),
        np.stack([rows[_even(costs[rows], devices)] for rows in falling.reshape(microbatches, -1)]),
        np.arange(len(costs)).reshape(microbatches, devices, -1),
    ]
    hands, totals = min(tried, key=lambda each: waited_for(costs, each)), np.zeros(devices, np.int64)
    # Devices that do not wait between microbatches should have equal totals too.
    for own in hands:
        own[np.argsort(totals, kind="stable")] = own[np.argsort(-costs[own].sum(-1), kind="stable")]
        totals += costs[own].sum(-1)
    return hands


@numba.njit(cache=True, nogil=True)
def _even(falling: np.ndarray, count: int) -> np.ndarray:
    """Hands of equal size. Each row goes to the cheapest hand with room, and then the dearest trades while it gains."""
    size = len(falling) // count
    hands, held, loads = np.empty((count, size), np.int64), np.zeros(count, np.int64), np.zeros(count, np.int64)
    for row in range(len(falling)):
        best = -1
        for hand in range(count):
            if held[hand] < size and (best < 0 or loads[hand] < loads[best]):
                best = hand
        hands[best, held[best]] = row
        held[best] += 1
        loads[best] += falling[row]
    for _ in range(4 * count):
        dearest, gain, other, given, taken = np.argmax(loads), 0, 0, 0, 0
        for hand in range(count):
            for mine in range(size if loads[dearest] - loads[hand] > 2 * gain else 0):
                for theirs in range(size):
                    moved = falling[hands[dearest, mine]] - falling[hands[hand, theirs]]
                    gained = min(moved, loads[dearest] - loads[hand] - moved)
                    if gained > gain:
                        gain, other, given, taken = gained, hand, mine, theirs
        if not gain:
            break
        hands[dearest, given], hands[other, taken] = hands[other, taken], hands[dearest, given]
        loads[dearest], loads[other] = falling[hands[dearest]].sum(), falling[hands[other]].sum()
    return hands
