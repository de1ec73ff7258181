"""The plan of `packing: concat`: all examples end to end, cut into full rows."""

from functools import cached_property

import numba
import numpy as np

from oneshape.core.examples import ranges, starts_of
from oneshape.planning.overflow import Items
from oneshape.planning.permutation import derive, epoch_key, permutation, shuffled_rows
from oneshape.planning.plan import Plan, Spans

_MOST_BLOCKS = 2**16
"""Laying out an epoch takes a step for each block, so their number is bounded and the blocks grow with the data."""


class ConcatPlan(Plan):
    """Examples form blocks of neighbours. Each epoch joins the blocks in another order, cuts, and shuffles the rows.

    `bounds` has the place of each example among all tokens in the order of the data, and `landmarks` the example at
    every row's length of those, so that a row is found with no search on disk. Under a limit on segments some rows must
    close early. Their number would then vary with the order, so the seed picks one for all epochs, and `cuts`
    lists its rows.
    """

    kind = "concat"
    _layout: tuple[int, np.ndarray, np.ndarray] | None = None

    @classmethod
    def join(cls, items: Items, length: int, max_segments: int | None, order_key: int) -> "ConcatPlan":
        """Joins the items, whose first size is their number of tokens. `order_key` is for an order that must stay."""
        sizes = np.ascontiguousarray(items.sizes[:, 0], np.int64)
        bounds = starts_of(sizes)
        rows = -(-int(bounds[-1]) // length)
        block = max(1, -(-len(sizes) // _MOST_BLOCKS))
        block_starts = np.append(np.arange(0, len(sizes), block), len(sizes))
        arrays = {
            "items": items.all_codes(),
            "bounds": bounds,
            "landmarks": np.searchsorted(bounds, np.arange(rows + 1) * length, side="right") - 1,
            "block_starts": block_starts,
            "block_bounds": bounds[block_starts],
        }
        numbers = items.numbers(rows, rows) | {"length": length}
        if max_segments is not None and _may_exceed(sizes, length, max_segments):
            numbers["order_key"] = order_key
            order = permutation(len(block_starts) - 1, order_key)
            joined = sizes[ranges(block_starts[order], np.diff(block_starts)[order])]
            arrays["cuts"] = _cuts(joined, length, max_segments)
            numbers |= {"rows": len(arrays["cuts"]) - 1, "lower_bound": max(rows, -(-len(sizes) // max_segments))}
        return cls(arrays, numbers)

    def spans(self, rows: np.ndarray, key: int) -> Spans:
        stored = shuffled_rows(rows, len(self), key)
        epochs = rows // len(self)
        # The empty part gives the result its types when every row is filler.
        parts = [np.empty((4, 0), np.int64)]
        for epoch in np.unique(epochs[rows >= 0]):
            chosen = np.flatnonzero(epochs == epoch)
            order_key = self.numbers.get("order_key", derive(epoch_key(key, epoch), 0) if key >= 0 else key)
            which, *rest = self._read(stored[chosen], order_key)
            parts.append(np.stack([chosen[which], *rest]))
        found = np.concatenate(parts, axis=1)
        row, example, start, stop = np.ascontiguousarray(found[:, np.argsort(found[0], kind="stable")])
        return Spans(starts_of(np.bincount(row, minlength=len(rows))), example, start, stop)

    def _read(self, stored: np.ndarray, order_key: int) -> tuple[np.ndarray, ...]:
        """For each span of these rows of one epoch: which of the rows it is in, its example, its start and its stop."""
        length = self.numbers["length"]
        block_starts, block_bounds = self._blocks
        order, joined = self._lay_out(order_key)
        if "cuts" in self.arrays:
            low, high = self.look_up("cuts", stored), self.look_up("cuts", stored + 1)
        else:
            low, high = stored * length, np.minimum((stored + 1) * length, joined[-1])

        # A row is one stretch of tokens from each block that it touches.
        first = np.searchsorted(joined, low, side="right") - 1
        touched = np.searchsorted(joined, high, side="left") - first
        row, place = np.repeat(np.arange(len(stored)), touched), ranges(first, touched)
        block = order[place]
        shift = block_bounds[block] - joined[place]
        low, high = np.maximum(low[row], joined[place]) + shift, np.minimum(high[row], joined[place + 1]) + shift

        # The landmarks on either side of a stretch bound the examples that it can touch.
        first = np.maximum(self.look_up("landmarks", low // length), block_starts[block])
        last = np.minimum(self.look_up("landmarks", -(-high // length)) + 1, block_starts[block + 1])
        stretch, item = np.repeat(np.arange(len(low)), last - first), ranges(first, last - first)
        begins = self.look_up("bounds", item)
        start = np.maximum(low[stretch], begins) - begins
        stop = np.minimum(high[stretch], self.look_up("bounds", item + 1)) - begins
        hit = start < stop
        return row[stretch[hit]], self.look_up("items", item[hit]), start[hit], stop[hit]

    def _lay_out(self, order_key: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the blocks in an epoch, and where each then begins. The latest is kept."""
        layout = self._layout
        if layout is None or layout[0] != order_key:
            sizes = np.diff(self._blocks[1])
            order = permutation(len(sizes), order_key)
            layout = self._layout = (order_key, order, starts_of(sizes[order]))
        return layout[1], layout[2]

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, np.ndarray]:
        return self.load("block_starts"), self.load("block_bounds")


def _may_exceed(sizes: np.ndarray, length: int, max_segments: int) -> bool:
    """Whether some order puts too many segments into a row: the shortest examples, and one token on either side."""
    if len(sizes) <= max_segments:
        return False
    return int(np.partition(sizes, max_segments - 1)[: max_segments - 1].sum()) + 2 <= length


@numba.njit(cache=True, nogil=True)
def _cuts(sizes: np.ndarray, length: int, max_segments: int) -> np.ndarray:
    """Where rows begin if each closes when it is full or has `max_segments`, and then where the last one ends."""
    cuts = np.zeros(sizes.sum() // length + len(sizes) // max_segments + 2, np.int64)
    rows = end = segments = 0
    for size in sizes:
        end += size
        segments += 1
        while end - cuts[rows] >= length:
            cuts[rows + 1] = cuts[rows] + length
            rows += 1
            segments = 1 if end > cuts[rows] else 0
        if segments == max_segments:
            rows += 1
            cuts[rows] = end
            segments = 0
    if end > cuts[rows]:
        rows += 1
        cuts[rows] = end
    return cuts[: rows + 1]
