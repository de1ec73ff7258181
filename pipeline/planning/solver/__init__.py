"""Bin packing on a histogram of sizes."""

import numpy as np

from oneshape.planning.patterns import Patterns

__all__ = ["pack_histogram"]


def pack_histogram(sizes: np.ndarray, counts: np.ndarray, budget: np.ndarray) -> Patterns:
    """Pack `counts[k]` examples of size `sizes[k]` into rows within `budget`, by best-fit decreasing."""
    weights = 1.0 / np.maximum(budget, 1)
    room = np.zeros((16, len(budget)), np.int64)
    repeats: list[int] = []
    contents: list[tuple[tuple[int, int], ...]] = []
    for k in range(len(counts) - 1, -1, -1):
        size, left = sizes[k], int(counts[k])
        used = size > 0
        while left:
            if len(repeats) + 2 > len(room):
                room = np.concatenate([room, np.zeros_like(room)])
            fitting = np.flatnonzero((room[: len(repeats)] >= size).all(axis=1))
            if len(fitting):
                group = int(fitting[(room[fitting] * weights).sum(axis=1).argmin()])
            else:
                group = len(repeats)
                room[group] = budget
                repeats.append(-(-left // int((budget[used] // size[used]).min())))
                contents.append(())
            copies = min(left, int((room[group, used] // size[used]).min()))
            rows = min(repeats[group], left // copies)
            if rows < repeats[group]:
                room[len(repeats)] = room[group]
                repeats.append(repeats[group] - rows)
                contents.append(contents[group])
                repeats[group] = rows
            room[group] -= copies * size
            contents[group] += ((k, copies),)
            left -= rows * copies
    entries = np.array([entry for row in contents for entry in row], np.int64).reshape(-1, 2)
    totals = (sizes.astype(object) * counts.astype(object)[:, None]).sum(axis=0)
    bound = max((-(-int(total) // int(limit)) for total, limit in zip(totals, budget, strict=True) if limit), default=0)
    offsets = np.cumsum([0, *map(len, contents)], dtype=np.int64)
    return Patterns(np.array(repeats, np.int64), offsets, entries[:, 0].copy(), entries[:, 1].copy(), bound)
