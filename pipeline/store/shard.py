"""Writes one shard of a store."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.core.errors import StoreError
from oneshape.core.examples import Ragged
from oneshape.fs.folder import Folder
from oneshape.store.array_file import ArrayInfo, ArrayWriter
from oneshape.store.digest import Digest
from oneshape.store.payloads import ENDS, PayloadFile, PayloadWriter
from oneshape.store.remote_array import open_array

LISTED_SKIPS = 1000
"""A shard keeps the reasons for this many skipped records, and the places of all."""


class Encoded(NamedTuple):
    """Some examples, in the columns in which they are stored."""

    keys: np.ndarray
    """A hash of each one's record, by which copies are known."""
    hashes: Sequence[int]
    """A hash of each one, from which the digest in a position is made."""
    columns: Mapping[str, Ragged]
    """Flat integers that fit int32."""
    sizes: Mapping[str, np.ndarray]
    payloads: Sequence[bytes | None]
    kinds: Set[str]
    """The layouts of their records."""
    notes: Mapping[str, int]
    """Warnings, each with the number of records that it is about."""
    prompts: np.ndarray | None = None
    """A hash of each one's prompt, which decides the holdout. None stands for `keys`, as with plain documents."""


def shard_file(shard: int | str, suffix: str) -> str:
    """The name of one of a shard's files. A shard goes by its number, unless its description has a `name`."""
    return f"{shard:0>6}.{suffix}"


def forget_shards(folder: Folder) -> None:
    """Sees to it that no shard counts as finished."""
    folder.each(folder.remove, [name for name in folder.names() if re.fullmatch(r"[\d-]+\.json", name)])


def finished_shard(folder: Folder, shard: int | str, place: str) -> dict[str, Any] | None:
    """The description of a shard that an earlier run made for the same place, if all its files are sound."""
    try:
        note = folder.read_json(shard_file(shard, "json"))
        if note is None or note.get("place") != place:
            return None
        description = note["shard"]
        for name, info in description["arrays"].items():
            open_array(folder, [shard_file(shard, f"{name}.npy")], [ArrayInfo(*info)]).verify()
        if description["payload"]:
            PayloadFile(*description["payload"]).verify(folder)
    except StoreError:
        return None
    return description


def temporary_bytes(description: dict[str, Any]) -> int:
    """About how much of the temporary folder it took to write a shard: its values as collected, and then as written."""
    arrays = sum(length * (4 + itemsize) for itemsize, length, _ in description["arrays"].values())
    return arrays + (PayloadFile(*description["payload"]).size if description["payload"] else 0)


class ShardWriter:
    """A shard has one value an example in `file`, `record`, `key` and each `size.NAME`; `column.NAME` has the arrays of
    all examples end to end, and `ends.NAME` a 0 and then where each ends. It has `prompt` only if that differs from
    `key`. If it is `in_place`, the values of its one column are only counted and hashed.
    """

    def __init__(self, folder: Folder, shard: int | str, cleanup: ExitStack, in_place: bool = False) -> None:
        self._left_in_place = xxhash.xxh3_64() if in_place else None
        self._lengths: Counter[str] = Counter()
        self._folder, self._shard, self._cleanup = folder, shard, cleanup
        self._arrays: dict[str, ArrayWriter] = {}
        self._payloads: PayloadWriter | None = None
        self._digest = Digest()
        self._kinds: set[str] = set()
        self._reasons: list[str] = []
        self._notes: Counter[str] = Counter()
        self._has_prompts = False

    def skip(self, file: int, number: int, reason: str) -> None:
        """Notes a record that is left out."""
        self._array("skipped").append(np.array([file, number]))
        if len(self._reasons) < LISTED_SKIPS:
            self._reasons.append(reason)

    def add(self, file: int, numbers: Sequence[int], examples: Encoded) -> None:
        """Appends examples. `numbers` has that of each one's record, and a record may give several."""
        before, nothing = self._digest.examples, np.zeros(len(numbers), np.int64)
        self._array("file").append(nothing + file)
        self._array("record").append(np.array(numbers, np.int64))
        self._array("key").append(examples.keys)
        self._array("prompt").append(prompts := examples.keys if examples.prompts is None else examples.prompts)
        self._has_prompts |= not np.array_equal(prompts, examples.keys)
        for name in self._names("size.", examples.sizes):
            self._array(f"size.{name}", zeros=before).append(examples.sizes.get(name, nothing))
        for name in self._names("ends.", examples.columns):
            column = examples.columns.get(name) or Ragged(nothing[:0], nothing)
            self._array(f"ends.{name}", zeros=before + 1).append(self._lengths[name] + np.cumsum(column.lengths))
            self._lengths[name] += len(column.values)
            if self._left_in_place:
                self._left_in_place.update(column.values.astype("<i4").tobytes())
            else:
                self._array(f"column.{name}", dtype=np.int32).append(column.values)
        if self._payloads is None and any(payload is not None for payload in examples.payloads):
            self._payloads = PayloadWriter(self._folder, shard_file(self._shard, "array_record"), self._cleanup)
            for _ in range(before):
                self._payloads.append(b"")
        for payload in examples.payloads if self._payloads else ():
            self._payloads.append(payload or b"")  # type: ignore[union-attr]
        self._kinds |= examples.kinds
        self._notes.update(examples.notes)
        self._digest = self._digest.extend(examples.hashes)

    def finish(self) -> dict[str, Any]:
        """Writes the files, and returns the shard's part of the manifest."""
        if self._payloads:
            self._array(ENDS).append(np.array(self._payloads.ends))
        if not self._has_prompts:
            self._arrays.pop("prompt", None)
        unwritten = self._left_in_place and {"tokens": self._lengths.total(), "hash": self._left_in_place.hexdigest()}
        return ({"in_place": unwritten} if unwritten else {}) | {
            "examples": self._digest.examples,
            "digest": str(self._digest.value),
            "kinds": sorted(self._kinds),
            "reasons": self._reasons,
            "notes": dict(self._notes),
            "arrays": {name: list(writer.finish()) for name, writer in self._arrays.items()},
            "payload": list(self._payloads.finish()) if self._payloads else None,
        }

    def _names(self, prefix: str, new: Mapping[str, Any]) -> set[str]:
        return {name.removeprefix(prefix) for name in self._arrays if name.startswith(prefix)} | new.keys()

    def _array(self, name: str, *, dtype: type = np.int64, zeros: int = 0) -> ArrayWriter:
        """The writer of an array. One that first appears late starts with `zeros` for the examples before."""
        if name not in self._arrays:
            writer = self._arrays[name] = ArrayWriter(self._folder, shard_file(self._shard, f"{name}.npy"), dtype)
            self._cleanup.callback(writer.discard)
            writer.append(np.zeros(zeros, dtype))
        return self._arrays[name]
