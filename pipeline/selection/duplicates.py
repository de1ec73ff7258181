"""Finds the examples that have the same tokens and loss as an earlier one, by a 64-bit hash of those."""

from collections.abc import Iterator, Sequence

import numba
import numpy as np
import xxhash

from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Needs
from oneshape.core.examples import Ragged, starts_of
from oneshape.encoders.carried import KEPT
from oneshape.planning.permutation import derive
from oneshape.store.reader import Store


def duplicates(stores: Sequence[Store], masks: Sequence[np.ndarray], needs: Needs) -> None:
    """Leaves true in the masks, which say what each source has of its store, only the examples that are repeats."""
    hashes, at = np.empty(sum(map(np.count_nonzero, masks)), np.int64), 0
    for store, mask in zip(stores, masks, strict=True):
        for run, found in _hashes(store, needs):
            own = found[mask[run.start : run.stop]]
            hashes[at : at + len(own)], at = own, at + len(own)
    repeated = _repeated(np.sort(hashes))
    seen, at = np.zeros(len(repeated), bool), 0
    for mask in masks:
        at = _keep_repeats(mask, hashes, at, repeated, seen)


def _hashes(store: Store, needs: Needs) -> Iterator[tuple[range, np.ndarray]]:
    idle = {KEPT, *(name for name in needs.fields if name != WEIGHT and not name.endswith(LOSS_WEIGHTS))}
    names = sorted({*store.columns, *(["labels"] if needs.cuttable else [])} - idle)
    for run, columns in store.blocks(names):
        if needs.cuttable:
            # With no labels, every token has a loss. The first has none in any case, unless the family gives it one.
            ids = columns["input_ids"]
            columns["labels"] = Ragged(labels := columns["labels"].over(ids).copy(), ids.lengths)
            labels[starts_of(ids.lengths)[:-1]] *= needs.trains_first_token
        hashes = np.zeros(len(run), np.int64)
        for name in names:
            _absorb(hashes, xxhash.xxh32_intdigest(name.encode()), columns[name].values, columns[name].lengths)
        if store.payloads:
            store.prefetch(examples := np.arange(run.start, run.stop))
            places = zip(*(part.tolist() for part in store.locate(examples)), strict=True)
            found = (store.payloads.read(*place) for place in places)
            hashes ^= np.array([xxhash.xxh3_64_intdigest(data) >> 1 if data else 0 for data in found], np.int64)
        yield run, hashes


@numba.njit(cache=True, nogil=True)
def _absorb(hashes: np.ndarray, column: int, values: np.ndarray, lengths: np.ndarray) -> None:
    at = 0
    for example in range(len(hashes)):
        length = lengths[example]
        if length:
            state = np.uint64(derive(derive(hashes[example], column), length))
            for index in range(at, at + length):
                state = (state ^ np.uint64(np.uint32(values[index]))) * np.uint64(0x9E3779B97F4A7C15)
                state ^= state >> np.uint64(29)
            hashes[example] = np.int64(state)
            at += length


@numba.njit(cache=True, nogil=True)
def _repeated(in_order: np.ndarray) -> np.ndarray:
    """The values that occur several times. It overwrites its argument."""
    count, last = 0, 0
    for at in range(len(in_order)):
        value = in_order[at]
        if at and value == last and not (count and in_order[count - 1] == value):
            in_order[count] = value
            count += 1
        last = value
    return in_order[:count]


@numba.njit(cache=True, nogil=True)
def _keep_repeats(mask: np.ndarray, hashes: np.ndarray, at: int, repeated: np.ndarray, seen: np.ndarray) -> int:
    for example in range(len(mask)):
        if mask[example]:
            place = np.searchsorted(repeated, hashes[at])
            known = place < len(repeated) and repeated[place] == hashes[at]
            mask[example] = known and seen[place]
            if known:
                seen[place] = True
            at += 1
    return at
