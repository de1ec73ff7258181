"""Proves that a store is an earlier one with examples appended."""

import itertools
from collections.abc import Iterator

import numpy as np

from oneshape.collators.layouts import WEIGHT
from oneshape.encoders.carried import KEPT
from oneshape.planning.plan import WHOLE
from oneshape.store.digest import Digest, example_hash
from oneshape.store.reader import Store

_AT_ONCE = 1024


def example_count(data: str) -> int:
    """The examples of a table that has this `data`."""
    return int(data.partition(" ")[0])


def begins_with(store: Store, data: str) -> bool:
    """Whether the first examples of a store have the digest `data`. It reads a part of one shard at most."""
    count, digest = example_count(data), Digest()
    if count >= len(store):
        return False
    for shard in store.manifest["shards"]:
        if digest.examples + shard["examples"] > count:
            break
        digest = digest.then(Digest(int(shard["digest"]), shard["examples"]))
    # Kept columns are hashed only for a family that reads them, and a weight only if the record gave one.
    choices = dict.fromkeys([tuple(name for name in store.columns if name != KEPT), tuple(store.columns)])
    ways = itertools.product(choices, {False, WEIGHT in store.columns})
    hashes = (_hashes(store, names, drop_ones, range(digest.examples, count)) for names, drop_ones in ways)
    return any(str(digest.extend(list(each))) == data for each in hashes)


def _hashes(store: Store, names: tuple[str, ...], drop_ones: bool, examples: range) -> Iterator[int]:
    """What the encoder's hashes were, wherever the store holds its drafts as they came."""
    for first in examples[::_AT_ONCE]:
        some = np.arange(first, min(first + _AT_ONCE, examples.stop))
        columns = [store.pieces(name, some, np.zeros_like(some), np.full_like(some, WHOLE)) for name in names]
        for shard, index, *arrays in zip(*(part.tolist() for part in store.locate(some)), *columns, strict=True):
            present = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
            if drop_ones and WEIGHT in present and present[WEIGHT].view(np.float32)[0] == 1:
                del present[WEIGHT]
            payload = store.payloads.read(shard, index) if store.payloads else None
            yield example_hash({"columns": present, "payload": payload})
