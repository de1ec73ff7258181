"""Which rows of a global batch a host fills, and where each of its devices finds its own. Arithmetic only."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class HostRows:
    """The rows of one host, from the block of rows that each of its devices holds in every microbatch.

    With 2 microbatches of 6 rows, and devices that hold rows 4:6, 0:2 and 4:6 again:

        global batch   0  1  2  3  4  5  |  6  7  8  9 10 11
        rows           0  1        4  5  |  6  7       10 11
        locate(4:6)                2  3  |              2  3

    Args:
        held: The host's rows within one microbatch, ascending, each once.
        size: The rows in one microbatch, over all hosts.
        microbatches: The microbatches in a global batch.
    """

    held: np.ndarray
    size: int
    microbatches: int = 1

    @classmethod
    def of(cls, blocks: Iterable[slice], size: int, microbatches: int = 1) -> "HostRows":
        """The rows of a host whose devices hold these blocks, which may repeat and come in any order."""
        held = np.zeros(size, bool)
        for block in blocks:
            held[block] = True
        return cls(np.flatnonzero(held), size, microbatches)

    @property
    def rows(self) -> np.ndarray:
        """The rows of the global batch to fill, microbatch after microbatch."""
        return (np.arange(self.microbatches)[:, None] * self.size + self.held).ravel()

    def locate(self, block: slice) -> slice:
        """Where one device's block lies among the host's rows of a microbatch."""
        start, stop, _ = block.indices(self.size)
        first = int(np.searchsorted(self.held, start))
        return slice(first, first + stop - start)
