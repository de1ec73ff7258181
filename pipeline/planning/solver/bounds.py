"""Lower bounds on the number of rows, in exact integers.

Each gives every size a value such that no row's values add up to more than a known capacity. The values of all
examples, divided by that capacity, are then a bound.
"""

import numpy as np

_MOST_SHARES = 12


def exact_dot(values: np.ndarray, counts: np.ndarray) -> int:
    return int((_widened(counts, int(values.max())) * values).sum())


def _widened(counts: np.ndarray, largest_value: int) -> np.ndarray:
    """`counts`, as Python's integers if a sum of products could overflow."""
    return counts if largest_value * int(counts.sum()) < 1 << 62 else counts.astype(object)


def slot_bound(sizes: np.ndarray, counts: np.ndarray, length: int, slots: int) -> int:
    """Examples over half a row never share one, and each wastes the slots that even the shortest cannot fill."""
    wasted = np.where(sizes > length // 2, np.maximum(slots - 1 - (length - sizes) // sizes[0], 0), 0)
    return -(-(int(counts.sum()) + exact_dot(wasted, counts)) // slots)


def threshold_bound(sizes: np.ndarray, counts: np.ndarray, length: int) -> int:
    """Martello and Toth's bound on ascending `sizes`, alone and with Fekete and Schepers' dual feasible functions."""
    # For each threshold, examples under it count for nothing and those that leave less than it count for a whole row.
    starts = np.arange(np.searchsorted(sizes, length // 2, side="right") + 1)
    thresholds = np.append(sizes[starts[:-1]], length // 2 + 1)
    ends = np.maximum(np.searchsorted(sizes, length - thresholds, side="right"), starts)
    whole_rows = counts.sum() - np.concatenate([[0], np.cumsum(counts)])[ends]

    def bound(values: np.ndarray, capacity: int) -> int:
        running = np.concatenate([[0], np.cumsum(_widened(counts, capacity) * values)])
        return int((whole_rows - (running[starts] - running[ends]) // capacity).max())

    best = bound(sizes, length)
    if length < 1 << 58:
        for shares in range(2, _MOST_SHARES + 1):
            # A row has room for only `shares - 1` examples that are each over one share.
            filled, over = np.divmod(sizes * shares, length)
            best = max(best, bound(filled * np.where(over, shares, shares - 1), shares * (shares - 1)))
    return best
