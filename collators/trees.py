"""Rows in which sequences share their first tokens. For `p q a` and `p q b c`, with a loss after `q`, then `x y`:

    input_ids       p    q    a    q    b    c    x    y  pad
    labels       -100 -100    a -100    b    c -100    y -100
    position_ids    0    1    2    1    2    3    0    1    0
    sequence_ids    1    1    1    2    2    2    3    3    0
    subtree_ends    6    3    3    6    6    6    8    8    9

A sequence leaves out the first tokens that it has in common with the one before it, which is a depth-first order of
their tree. It keeps the token before its first loss, so each label still follows the token that predicts it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numba
import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import ANSWER_LABELS, LOSS_WEIGHTS, SEQUENCE_IDS, SUBTREE_ENDS
from oneshape.core.examples import Examples, Ragged, starts_of
from oneshape.core.spec import ArraySpec, Batch

_OF_TARGETS = {"labels": IGNORE, ANSWER_LABELS: IGNORE, LOSS_WEIGHTS: 0}
"""The arrays whose value at a token belongs to one sequence alone, each with the value that the others have there."""


def sharing(collator: Any) -> Any:
    """A collator that is `shareable`, with its prefixes shared."""
    return replace(collator, share_prefixes=True)


def shared_lengths(sequences: Examples, first: np.ndarray, values: Iterable[str] = ()) -> np.ndarray:
    """How many tokens each sequence leaves out.

    Args:
        sequences: Converted examples. One with no labels has a loss everywhere, and so shares nothing.
        first: Whether each is the first of its tree.
        values: The keys of fields of tokens. A token is shared only where these are equal too.
    """
    ids, labels = sequences.tokens("input_ids"), sequences.ragged("labels")
    starts = starts_of(ids.lengths)
    shared = _before_loss(labels.over(ids) if labels else ids.values, starts) * ~first
    for column in (ids, *filter(None, map(sequences.ragged, values))):
        flat = np.ascontiguousarray(column.values)
        size = max(flat[:1].nbytes, 1)
        shared = _common(flat.reshape(-1).view(np.uint8), starts * size, shared * size) // size
    return shared


def own_tokens(sequences: Examples, shared: np.ndarray, values: Iterable[str] = ()) -> Examples:
    """The sequences without the tokens that they share, to be filled as if they were examples."""
    keys = {"input_ids", *_OF_TARGETS, *values}

    def own(column: Ragged) -> Ragged:
        return column.pieces(slice(None), shared, np.maximum(column.lengths - shared, 0))

    if sequences.items is None:
        columns = {key: own(each) if key in keys else each for key, each in sequences.columns.items()}  # type: ignore[arg-type]
        return Examples(sequences.count, columns)
    pairs = zip(sequences.items, shared.tolist(), strict=True)
    return Examples.of([{key: item[key][skip:] if key in keys else item[key] for key in item} for item, skip in pairs])


def tree_spec(spec: Mapping[str, ArraySpec]) -> dict[str, ArraySpec]:
    """The arrays of a row of trees, from those of an ordinary one."""
    segments = spec["segment_ids"]
    arrays = {SEQUENCE_IDS if key == "segment_ids" else key: array for key, array in spec.items()}
    return arrays | {SUBTREE_ENDS: replace(segments, pad=segments.shape[-1])}


def as_trees(batch: Batch, shared: np.ndarray) -> Batch:
    """A batch of trees, from one of `own_tokens`, whose positions it changes. `shared` has a count for each segment."""
    ends = np.empty_like(batch["segment_ids"])
    _link(batch["segment_ids"], shared.astype(np.int64, copy=False), batch["position_ids"], ends)
    return {SEQUENCE_IDS if key == "segment_ids" else key: array for key, array in batch.items()} | {SUBTREE_ENDS: ends}


def unshared(batch: Mapping[str, np.ndarray], length: int | None = None, values: Iterable[str] | None = None) -> Batch:
    """The ordinary batch of the same sequences, in the same rows and slots, for tools and tests.

    Args:
        batch: Of trees.
        length: The tokens in a row. By default, as many as the longest needs, and no fewer than `batch` has.
        values: The keys of its fields of tokens. By default, those of all arrays that are as long as a row.
    """
    arrays = {key: np.asarray(array) for key, array in batch.items()}
    numbers, ends = arrays.pop(SEQUENCE_IDS), arrays.pop(SUBTREE_ENDS)
    places, rows = np.arange(ends.shape[1]), []
    for number, end in zip(numbers, ends, strict=True):
        lasts = np.flatnonzero((number > 0) & (number != np.append(number[1:], 0)))
        rows.append(np.nonzero((places <= lasts[:, None]) & (lasts[:, None] < end)))
    counts = np.array([len(kept) for _, kept in rows])
    real = np.arange(length or max(counts.max(), len(places))) < counts[:, None]
    segments, kept = np.concatenate(rows, axis=1)
    at = np.repeat(np.arange(len(rows)), counts), kept
    if values is None:
        of_slots = ("pair_mask", "example_mask")
        values = [key for key, each in arrays.items() if each.shape[:2] == ends.shape and key not in of_slots]
    result = arrays | {"segment_ids": np.zeros(real.shape, np.int32)}
    result["segment_ids"][real] = segments + 1
    for key in {"input_ids", "position_ids", *_OF_TARGETS, *values} & arrays.keys():
        array = arrays[key]
        pad = _OF_TARGETS.get(key, np.append(array[numbers == 0], 0)[0])
        result[key] = np.full((*real.shape, *array.shape[2:]), pad, array.dtype)
        result[key][real] = np.where(numbers[at] == segments + 1, array[at], pad) if key in _OF_TARGETS else array[at]
    return result


@numba.njit(cache=True, nogil=True)
def _before_loss(labels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The tokens of each sequence before the one that predicts its first label, or else before its last."""
    counts = np.zeros(len(starts) - 1, np.int64)
    for sequence in range(len(counts)):
        following, count = labels[starts[sequence] + 1 : starts[sequence + 1]], 0
        while count < len(following) and following[count] == IGNORE:
            count += 1
        counts[sequence] = count
    return counts


@numba.njit(cache=True, nogil=True)
def _common(data: np.ndarray, starts: np.ndarray, most: np.ndarray) -> np.ndarray:
    """How many of its first bytes, up to `most`, each run has in common with the one before."""
    counts = np.zeros(len(most), np.int64)
    for run in range(1, len(most)):
        before, own, count = data[starts[run - 1] : starts[run]], data[starts[run] :], 0
        limit = min(most[run], len(before))
        while count < limit and own[count] == before[count]:
            count += 1
        counts[run] = count
    return counts


@numba.njit(cache=True, nogil=True)
def _link(segments: np.ndarray, shared: np.ndarray, positions: np.ndarray, ends: np.ndarray) -> None:
    """Makes the positions count depth, and ends a token's subtree where the next of the same depth or less stands."""
    width, sequence = segments.shape[1], 0
    path = np.empty(width, np.int64)
    for row in range(len(segments)):
        numbers, depths, end = segments[row], positions[row], ends[row]
        depth = at = 0
        while at < width and numbers[at]:
            if not at or numbers[at] != numbers[at - 1]:
                while depth > shared[sequence]:
                    depth -= 1
                    end[path[depth]] = at
                sequence += 1
            path[depth], depths[at] = at, depth
            depth += 1
            at += 1
        for index in range(depth):
            end[path[index]] = at
        end[at:] = width
