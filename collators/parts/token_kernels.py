"""The loops that write the tokens of a batch. They release the GIL, so that threads fill batches side by side."""

import numba
import numpy as np

from oneshape.collators.inputs import IGNORE


@numba.njit(cache=True, nogil=True)
def fill_segments(
    tokens: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray,
    offsets: np.ndarray,
    pad_id: int,
    max_segments: int,
    label_first: bool,
    left: bool,
    out: np.ndarray,
) -> int:
    """Writes ids, labels, positions and segment ids to `out[0:4]`. Returns the first row that does not fit, or -1."""
    width = out.shape[2]
    read = 0
    for row in range(out.shape[1]):
        first, last = offsets[row], offsets[row + 1]
        used = lengths[first:last].sum()
        if used > width or last - first > max_segments or read + used > min(len(tokens), len(labels)):
            return row
        at = width - used if left else 0
        _copy(tokens[read : read + used], out[0, row], at, pad_id)
        _copy(labels[read : read + used], out[1, row], at, IGNORE)
        out[2, row, :at] = 0
        out[3, row, :at] = 0
        read += used
        row_labels, positions, segments = out[1, row], out[2, row], out[3, row]
        for example in range(first, last):
            if lengths[example] and not label_first:
                row_labels[at] = IGNORE
            # An unsigned index needs no check for a negative value, and so the loop is vectorised.
            start, number = np.uint64(at), np.int32(example - first + 1)
            for index in range(np.uint64(lengths[example])):
                positions[start + index] = index
                segments[start + index] = number
            at += lengths[example]
        out[2, row, at:] = 0
        out[3, row, at:] = 0
    return -1


@numba.njit(cache=True, nogil=True)
def _copy(values: np.ndarray, row: np.ndarray, start: int, pad: int) -> None:
    row[:start] = pad
    rest = row[start:]
    for index in range(len(values)):
        rest[index] = values[index]
    rest[len(values) :] = pad


@numba.njit(cache=True, nogil=True)
def shift_labels_left(out: np.ndarray, pad_id: int) -> None:
    """After `fill_segments`, puts MaxText's targets in `out[4]` and their segment ids in `out[5]`."""
    for row in range(out.shape[1]):
        following, segments, targets, trained = out[1, row, 1:], out[3, row], out[4, row], out[5, row]
        for index in range(len(following)):
            has_loss = following[index] != IGNORE
            targets[index] = following[index] if has_loss else pad_id
            trained[index] = segments[index] if has_loss else 0
        targets[-1] = pad_id
        trained[-1] = 0


@numba.njit(cache=True, nogil=True)
def shift_inputs_right(out: np.ndarray, pad_id: int) -> None:
    """After `fill_segments`, puts T5X's inputs in `out[4]`, its weights in `out[5]` and targets in `out[1]`."""
    for row in range(out.shape[1]):
        ids, targets, positions, segments = out[0, row], out[1, row], out[2, row], out[3, row]
        inputs, weights = out[4, row], out[5, row]
        previous = 0
        for index in range(len(ids)):
            inputs[index] = pad_id if segments[index] == 0 else previous if positions[index] else 0
            previous = ids[index]
            weights[index] = targets[index] != IGNORE
            if targets[index] == IGNORE:
                targets[index] = ids[index]


@numba.njit(cache=True, nogil=True)
def shift_targets_right(out: np.ndarray, start_id: int, pad_id: int) -> None:
    """After `fill_segments` of a decoder's targets, puts its inputs in `out[4]` and its weights in `out[5]`.

    As in transformers, a target of -100 is padding among the ids.
    """
    for row in range(out.shape[1]):
        ids, labels, positions, segments = out[0, row], out[1, row], out[2, row], out[3, row]
        inputs, weights = out[4, row], out[5, row]
        previous = 0
        for index in range(len(ids)):
            inputs[index] = pad_id if segments[index] == 0 else previous if positions[index] else start_id
            weights[index] = labels[index] != IGNORE
            previous = ids[index] = labels[index] if weights[index] else pad_id
