"""A finished store, read by example number."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oneshape import readers
from oneshape.core.examples import Ragged, starts_of
from oneshape.fs.folder import Folder
from oneshape.fs.storage import is_url
from oneshape.readers.chunk import InputFile
from oneshape.store import kernels, origin
from oneshape.store.array_file import ArrayInfo
from oneshape.store.disk_cache import Shelf
from oneshape.store.in_place import InPlaceArray
from oneshape.store.payloads import ENDS, PayloadFile, Payloads
from oneshape.store.remote_array import open_array
from oneshape.store.shard import shard_file
from oneshape.store.sharded_array import ShardedArray

_BLOCK_VALUES = 2**20


class Store:
    """Opening a store reads its manifest and nothing else. Examples are numbered in the order of the input."""

    def __init__(
        self,
        folder: Folder,
        manifest: dict[str, Any],
        files: Sequence[InputFile] | None = None,
        storage_options: dict[str, Any] | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        """`files` are its inputs, unless it stands alone. `storage_options` reach those that are read in place."""
        self.folder, self.manifest, self._files, self._storage_options = folder, manifest, files, storage_options or {}
        self._shards, self.shelf = manifest["shards"], shelf
        self._starts = starts_of(np.array([shard["examples"] for shard in self._shards], np.int64))
        self._arrays: dict[str, ShardedArray] = {}
        names = set().union(*(shard["arrays"] for shard in self._shards))
        self.names = sorted(names)
        self.columns = [name.removeprefix("ends.") for name in self.names if name.startswith("ends.")]
        self.in_place = bool(manifest.get("recipe", {}).get("options", {}).get("in_place"))
        self.kinds = set().union(*(shard["kinds"] for shard in self._shards))
        self.skipped = sum(ArrayInfo(*shard["arrays"].get("skipped", ())).length // 2 for shard in self._shards)
        self.filtered: int = sum(shard.get("filtered", 0) for shard in self._shards)
        self.discarded: int = sum(shard.get("discarded", 0) for shard in self._shards)
        self.notes: Counter[str] = sum((Counter(shard.get("notes")) for shard in self._shards), Counter())
        with_payloads = {i: PayloadFile(*shard["payload"]) for i, shard in enumerate(self._shards) if shard["payload"]}
        ends = self._open(ENDS, range(len(self._shards) if with_payloads else 0), shelf)
        self.payloads = Payloads(folder, with_payloads, ends, shelf)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.manifest, self._files, self._storage_options, self.shelf)

    def cached(self, gigabytes: float | None, in_memory: bool = False) -> "Store":
        """The same store. What it reads from a URL goes through a disk cache of this size; None is the default size."""
        if not (self.folder.remote or (self.in_place and any(is_url(file.path) for file in self.files))):
            return self
        shelf = Shelf(self.folder, gigabytes, in_memory)
        return Store(self.folder, self.manifest, self._files, self._storage_options, shelf)

    def for_all_hosts(self) -> "Store":
        """The same store, for reads that cover a whole global batch."""
        return self.cached(self.shelf.gigabytes if self.shelf else 0, in_memory=True)

    @property
    def files(self) -> Sequence[InputFile]:
        """The files that it was made from, which may be gone."""
        if self._files is None:
            count = self._shards[-1]["end"][0] + 1
            self._files = origin.files_of(self.folder, count)
        return self._files

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each example, and its number within that shard."""
        return kernels.locate(self._starts, examples)

    def spans(self, column: str, shard: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where these examples' arrays begin in a column, and their lengths."""
        bounds = self._values(f"ends.{column}", shard, index, 2)
        return bounds[0::2], bounds[1::2] - bounds[0::2]

    def tokens(self, column: str, shard: np.ndarray, start: np.ndarray, count: np.ndarray) -> np.ndarray:
        """Stretches of a column, end to end, as int32."""
        return self._array(f"column.{column}").gather(shard, start, count, np.int32)

    def pieces(self, column: str, examples: np.ndarray, start: np.ndarray, stop: np.ndarray) -> Ragged:
        """The values from `start` up to `stop` of each example's array, or to its end, as int32."""
        ends, values = self._array(f"ends.{column}"), self._array(f"column.{column}")
        fault, tokens, counts = kernels.pieces(self._starts, *ends.mapped, *values.mapped, examples, start, stop)
        if fault:
            shard, index = self.locate(examples)
            first, length = self.spans(column, shard, index)
            counts = np.where(length > 0, np.minimum(stop, length) - start, 0)
            tokens = self.tokens(column, shard, first + np.where(length > 0, start, 0), counts)
        return Ragged(tokens, counts)

    def prefetch(self, examples: np.ndarray) -> None:
        """Readies the sizes and payloads that will be read one by one."""
        if not self.folder.remote:
            return
        shard, index = self.locate(np.unique(examples))

        def fetch(name: str) -> None:
            if name.startswith("size."):
                self._values(name, shard, index, 1)
            elif name == ENDS:
                self.payloads.prefetch(shard, index)

        self.folder.each(fetch, self.names)

    def numbers(self, name: str, examples: np.ndarray) -> np.ndarray:
        """The `key`, `file`, `record` or `size.NAME` of these examples."""
        return self._values(name, *self.locate(examples), 1)

    def all_numbers(self, name: str) -> np.ndarray:
        """`numbers` of every example, or its `prompt`; or for `ends.NAME`, its length in that column."""
        values = np.zeros(len(self), np.int64)

        def fill(shard: int) -> None:
            arrays = self._shards[shard]["arrays"]
            if (stored := "key" if name == "prompt" and name not in arrays else name) in arrays:
                # A column of its own is unmapped at once, so that a pass over everything leaves no pages behind.
                part = self._open(stored, [shard]).read(0)
                part = np.diff(part) if name.startswith("ends.") else part
                values[self._starts[shard] : self._starts[shard + 1]] = part

        self.folder.each(fill, range(len(self._shards)))
        return values

    def blocks(self, columns: Sequence[str], shards: range | None = None) -> Iterator[tuple[range, dict[str, Ragged]]]:
        """These columns of every example, in runs of bounded size. It leaves no pages behind."""
        for shard in range(len(self._shards)) if shards is None else shards:
            first, count = int(self._starts[shard]), self._shards[shard]["examples"]
            held = [name for name in columns if f"ends.{name}" in self._shards[shard]["arrays"]]
            ends = {name: self._open(f"ends.{name}", [shard]).read(0) for name in held}
            values = {name: self._open(f"column.{name}", [shard]) for name in held}
            sizes = sum(ends.values(), 16 * np.arange(count + 1))[:-1]
            cuts = np.flatnonzero(np.diff(sizes // _BLOCK_VALUES, prepend=-1)).tolist()
            for start, stop in itertools.pairwise([*cuts, count]):
                block = {name: Ragged(np.empty(0, np.int32), np.zeros(stop - start, np.int64)) for name in columns}
                for name in held:
                    own = ends[name][start : stop + 1]
                    block[name] = Ragged(
                        values[name].gather(own[:1] * 0, own[:1], own[-1:] - own[:1], np.int32), np.diff(own)
                    )
                yield range(first + start, first + stop), block

    @property
    def column_bytes(self) -> int:
        """The bytes of all columns, which in a store of text are nearly all of it."""
        infos = (info for shard in self._shards for name, info in shard["arrays"].items() if name.startswith("column."))
        return sum(ArrayInfo(*info).file_bytes for info in infos)

    def value_count(self, columns: Sequence[str]) -> int:
        """How many values these columns hold."""
        return sum(self._values_by_shard(columns))

    def shard_groups(self, columns: Sequence[str], values: int) -> list[range]:
        """Its shards, in groups that hold about so many values of these columns."""
        sizes = self._values_by_shard(columns)
        cuts = np.flatnonzero(np.diff(starts_of(np.array(sizes))[:-1] // values, prepend=-1)).tolist()
        return [range(*bounds) for bounds in itertools.pairwise([*cuts, len(sizes)])]

    def origins(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each example's file, and of its line or record in that file."""
        shard, index = self.locate(examples)
        file, record = self._values("file", shard, index, 1), self._values("record", shard, index, 1)
        base = np.array([description["base"] for description in self._shards], np.int64)[shard]
        return file, record + np.where(file == base[:, 0], base[:, 1], 0)

    def place(self, example: int) -> str:
        """An example's file and record, for messages."""
        file, record = self.origins(np.array([example]))
        return readers.place(self.files[file[0]], int(record[0]))

    def skips(self) -> Iterator[tuple[str, str]]:
        """The place of each record that was skipped, and why."""
        for shard, description in enumerate(self._shards):
            if "skipped" in description["arrays"]:
                reasons, (base_file, base) = iter(description["reasons"]), description["base"]
                for file, record in self._array("skipped").read(shard).reshape(-1, 2).tolist():
                    place = readers.place(self.files[file], record + (base if file == base_file else 0))
                    yield place, next(reasons, "too many records were skipped here to keep every reason.")

    def verify(self) -> None:
        """Reads every byte of every file against its checksum."""
        files = [(name, [shard]) for shard, description in enumerate(self._shards) for name in description["arrays"]]
        self.folder.each(lambda file: self._open(*file).verify(), files)
        self.payloads.verify()
        if self.in_place:
            self._array("column.input_ids").verify()

    def _values_by_shard(self, columns: Sequence[str]) -> list[int]:
        return [
            shard.get("in_place", {}).get("tokens", 0)
            + sum(ArrayInfo(*shard["arrays"].get(f"column.{name}", ())).length for name in columns)
            for shard in self._shards
        ]

    def _values(self, name: str, shard: np.ndarray, index: np.ndarray, width: int) -> np.ndarray:
        """`width` values from each index. A shard that lacks the array has zeros."""
        array, count = self._array(name), np.full(len(shard), width)
        if array.complete:
            return array.gather(shard, index, count)
        present = array.lengths[shard] > 0
        values = np.zeros((len(shard), width), np.int64)
        values[present] = array.gather(shard[present], index[present], count[present]).reshape(-1, width)
        return values.ravel()

    def _array(self, name: str) -> ShardedArray:
        if name not in self._arrays:
            self._arrays[name] = self._open(name, range(len(self._shards)), self.shelf)
        return self._arrays[name]

    def _open(self, name: str, shards: Sequence[int], shelf: Shelf | None = None) -> ShardedArray:
        if self.in_place and name == "column.input_ids":
            return InPlaceArray(self.files, [self._shards[shard] for shard in shards], self._storage_options, shelf)
        infos = [ArrayInfo(*self._shards[shard]["arrays"].get(name, ())) for shard in shards]
        names = [shard_file(self._shards[shard].get("name", shard), f"{name}.npy") for shard in shards]
        return open_array(self.folder, names, infos, shelf)
