"""What the packers return: rows as patterns with repeat counts, so that their number hardly grows with the data."""

from typing import NamedTuple

import numpy as np


class Patterns(NamedTuple):
    """Pattern `p` stands for `repeats[p]` rows. Its entries are `offsets[p]` to `offsets[p + 1]`.

    Entry `e` puts `copies[e]` examples of size class `classes[e]` into each of those rows. All arrays are int64, and
    the patterns hold every example of the histogram exactly once.
    """

    repeats: np.ndarray
    offsets: np.ndarray
    classes: np.ndarray
    copies: np.ndarray
    lower_bound: int
    """No packing of these sizes has fewer rows."""
