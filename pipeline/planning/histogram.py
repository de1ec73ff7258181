"""Sorts items into classes of equal size, in linear time wherever the sizes span a modest range."""

import math
from typing import NamedTuple

import numba
import numpy as np

from oneshape.core.examples import starts_of


class Histogram(NamedTuple):
    """The distinct sizes in ascending order, how often each occurs, and the items' indices, class after class."""

    sizes: np.ndarray
    counts: np.ndarray
    members: np.ndarray


def histogram(sizes: np.ndarray) -> Histogram:
    """The histogram of non-negative sizes of shape [items, budgets]. Within a class, items keep their order."""
    if not len(sizes):
        return Histogram(sizes.astype(np.int64), np.empty(0, np.int64), np.empty(0, np.int64))
    keys, key_count = _keys(sizes)
    counts = np.zeros(key_count, np.int64)
    _count(keys, counts)
    starts = starts_of(counts)[:-1]
    members = np.empty(len(keys), np.int32 if len(keys) < 2**31 else np.int64)
    _place(keys, starts.copy(), members)
    present = counts > 0
    return Histogram(sizes[members[starts[present]]].astype(np.int64), counts[present], members)


def _keys(sizes: np.ndarray) -> tuple[np.ndarray, int]:
    """A small integer for each item that orders them as their sizes do, and a bound on those integers."""
    columns = [sizes[:, axis] for axis in range(sizes.shape[1])]
    if len(columns) > 1:
        columns = [column for column in columns if column.min() != column.max()] or columns[:1]
    widths = [int(column.max()) + 1 for column in columns]
    if math.prod(widths) >= 2**63:
        distinct, keys = np.unique(sizes, axis=0, return_inverse=True)
        return keys.ravel(), len(distinct)
    keys = np.ascontiguousarray(columns[0], np.int64)
    for column, width in zip(columns[1:], widths[1:], strict=True):
        keys = keys * width + column
    if math.prod(widths) > max(4 * len(keys), 2**16):
        distinct, keys = np.unique(keys, return_inverse=True)
        return keys, len(distinct)
    return keys, math.prod(widths)


@numba.njit(cache=True, nogil=True)
def _count(keys: np.ndarray, counts: np.ndarray) -> None:
    for key in keys:
        counts[key] += 1


@numba.njit(cache=True, nogil=True)
def _place(keys: np.ndarray, cursors: np.ndarray, members: np.ndarray) -> None:
    for item in range(len(keys)):
        members[cursors[keys[item]]] = item
        cursors[keys[item]] += 1
