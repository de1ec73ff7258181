"""Sets of a store's examples, each worked out once and kept in the cache with one bit for an example.

A set goes by its mark, which is its size and its digest. That does not change as examples are appended to the store.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.core.errors import PositionError, StoreError
from oneshape.fs.folder import MANIFEST, Folder, fingerprint
from oneshape.store.array_file import ArrayInfo, write_array
from oneshape.store.remote_array import open_array

SELECTING = 1
"""Raised whenever the same store and files come to give another set."""
IN_TURN = "in_turn"
"""The array of a result that lists its examples in the order in which a growing file named them."""


class Result(NamedTuple):
    """What a pass over a store has found: JSON, and flat arrays of integers that are read only when they are needed."""

    facts: dict[str, Any]
    arrays: Mapping[str, Any]


def marked(mask: np.ndarray) -> tuple[str | None, dict[str, np.ndarray]]:
    """The mark of the examples that are true, or None if there are none, and the array that a result keeps of them."""
    if not (count := np.count_nonzero(mask)):
        return None, {}
    bits = np.packbits(mask).tobytes().rstrip(b"\0")
    mark = f"{count}-{xxhash.xxh3_64_hexdigest(bits)}"
    return mark, {mark: np.frombuffer(bits + bytes(len(bits) % 2), "<u2")}


def size_of(mark: str | None) -> int:
    """The number of examples in a set."""
    return int(mark.partition("-")[0]) if mark else 0


class Marks:
    """The results in a cache. A start that finds one there reads only its manifest."""

    def __init__(self, cache: Folder) -> None:
        self._cache, self._folder = cache, cache / "selections"
        self._results: list[Result] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Marks, (self._cache,)

    def result(self, recipe: dict[str, Any], make: Callable[[], Result]) -> Result:
        """The result of a recipe, which is made and written if need be. A read-only cache's stays in memory."""
        recipe = recipe | {"selecting": SELECTING}
        folder = self._folder / fingerprint(recipe)

        def write() -> dict[str, Any]:
            facts, arrays = make()
            return {
                "facts": facts,
                "arrays": {name: list(write_array(folder, f"{name}.npy", arrays[name])) for name in arrays},
            }

        if folder.read_json(MANIFEST) is None and not folder.accepts_files():
            self._results.append(make())
        else:
            self._results.append(_opened(folder, folder.manifest(recipe, write)))
        return self._results[-1]

    def mask(self, mark: str, count: int) -> np.ndarray:
        """Whether each of a store's first `count` examples is in a set, which may be one from before a change."""
        for arrays in self._candidates(mark, count):
            if mark in arrays:
                return np.unpackbits(np.asarray(arrays[mark]).astype("<u2").view(np.uint8), count=count).view(bool)
        raise PositionError(
            f"the run has left out {size_of(mark):,} examples, and the cache does not say which. A file for `exclude` "
            "may be appended to. After any other change, run `oneshape prepare` on the earlier configuration and its "
            "files, with the same cache."
        )

    def _candidates(self, mark: str, count: int) -> Iterator[Mapping[str, Any]]:
        yield from (result.arrays for result in self._results)
        for listed in (np.asarray(arrays[IN_TURN]) for _, arrays in self._results if IN_TURN in arrays):
            mask = np.zeros(count, bool)
            mask[listed[listed < count][: size_of(mark)]] = True
            yield marked(mask)[1]
        for folder in (replace(self._folder / name, survey=None) for name in self._folder.names()):
            with suppress(StoreError):
                if manifest := folder.read_json(MANIFEST):
                    yield _opened(folder, manifest).arrays


def _opened(folder: Folder, manifest: Mapping[str, Any]) -> Result:
    infos = manifest["arrays"].items()
    return Result(
        manifest["facts"], {name: open_array(folder, [f"{name}.npy"], [ArrayInfo(*info)]) for name, info in infos}
    )
