"""Best-fit decreasing on a histogram: rows with the same contents are one group, and are filled together."""

import heapq

import numpy as np

from oneshape.planning.patterns import Patterns
from oneshape.planning.solver.stock import Arrays, as_arrays, as_patterns, kernel, new_draft


def best_fit(sizes: np.ndarray, counts: np.ndarray, length: int, slots: int) -> Patterns:
    """Pack ascending `sizes` into rows of at most `length` tokens and `slots` examples."""
    return as_patterns(_best_fit(sizes, counts, length, slots))


@kernel
def _best_fit(sizes: np.ndarray, counts: np.ndarray, length: int, slots: int) -> Arrays:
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

    draft = new_draft()
    for groups in (waiting, fitting):
        for _, _, rows, entry in groups:
            if entry >= 0:
                while entry >= 0:
                    k, copies, entry = entries[entry]
                    draft[2].append(k)
                    draft[3].append(copies)
                draft[0].append(rows)
                draft[1].append(len(draft[2]))
    return as_arrays(draft)
