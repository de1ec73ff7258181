"""The tokens of a store that stay in Megatron's .bin files. Each shard is a stretch of one file, with no checksums."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from oneshape.core.errors import StoreError
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import Folder
from oneshape.readers.chunk import InputFile
from oneshape.store import kernels
from oneshape.store.array_file import DTYPES, ArrayInfo
from oneshape.store.copies import Copy, Range
from oneshape.store.disk_cache import Shelf
from oneshape.store.sharded_array import ShardedArray, map_range


class InPlaceArray(ShardedArray):
    """Local files are mapped, and those at a URL are read by ranges."""

    def __init__(
        self, files: Sequence[InputFile], shards: Sequence[dict[str, Any]], options: dict[str, Any], shelf: Shelf | None
    ) -> None:
        self._arguments = files, shards, options, shelf
        self._inputs = [files[shard["end"][0]] for shard in shards]
        self._stretches = [shard["in_place"] for shard in shards]
        self._folders = [folder_at(os.path.dirname(file.path), "", options) for file in self._inputs]
        infos = [ArrayInfo(stretch["itemsize"], stretch["tokens"]) for stretch in self._stretches]
        super().__init__(Folder("", known_as="in place"), [str(file) for file in self._inputs], infos)
        self._verified[:] = 255
        self._remote = [folder for folder in self._folders if folder.remote][:1]
        self._versions: dict[str, str] = {}
        if self._remote:
            sizes = [info.length * info.itemsize for info in infos]
            self._copy = Copy(self._remote[0], shelf, f"the source of {self._inputs[0]}", self._stretches, sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return InPlaceArray, self._arguments

    def gather(self, file: np.ndarray, start: np.ndarray, count: np.ndarray, dtype: type = np.int64) -> np.ndarray:
        if not self._remote:
            return super().gather(file, start, count, dtype)
        wanted = [
            self._range(*each) for each in zip(file.tolist(), start.tolist(), count.tolist(), strict=True) if each[2]
        ]
        found = dict(zip(wanted, self._copy.read(wanted, self._read, versions=self._versions_of), strict=True))
        lacking = [part for part, raw in found.items() if raw is None]
        found.update(zip(lacking, self._remote[0].each(self._read, lacking), strict=True))
        parts = [self._tokens(part, found[part] or b"") for part in wanted]
        return np.concatenate([np.zeros(0, dtype), *parts], dtype=dtype)

    def verify(self) -> None:
        for shard, stretch in enumerate(self._stretches):
            digest = xxhash.xxh3_64()
            for start in range(0, stretch["tokens"], 2**22):
                part = self._range(shard, start, min(2**22, stretch["tokens"] - start))
                digest.update(self._tokens(part, self._read(part)).astype("<i4").tobytes())
            if digest.hexdigest() != stretch["hash"]:
                raise _changed(self._inputs[shard])

    def _range(self, shard: int, start: int, count: int) -> Range:
        itemsize = self._infos[shard].itemsize
        return Range(shard, start * itemsize, (start + count) * itemsize)

    def _tokens(self, part: Range, raw: bytes) -> np.ndarray:
        return np.frombuffer(raw, DTYPES[self._infos[part.file].itemsize])

    def _versions_of(self, shards: set[int]) -> dict[int, str]:
        """A file that is overwritten under a job and then restored must not live on in the disk cache."""
        paths = {shard: self._inputs[shard].path for shard in shards}
        unknown = {path: self._folders[shard] for shard, path in paths.items() if path not in self._versions}
        found = self._remote[0].each(lambda path: unknown[path].version(os.path.basename(path)), unknown)
        self._versions.update(zip(unknown, found, strict=True))
        return {shard: self._versions[path] for shard, path in paths.items()}

    def _read(self, part: Range) -> bytes:
        file, first = self._inputs[part.file], self._stretches[part.file]["offset"]
        try:
            return self._folders[part.file].read_range(
                os.path.basename(file.path), file.size, first + part.start, first + part.stop
            )
        except StoreError as error:
            raise (_changed(file) if " is damaged: " in str(error) else error) from None

    def _address(self, file: int, mappings: list[int]) -> int:
        source, info, first = self._inputs[file], self._infos[file], self._stretches[file]["offset"]
        try:
            with open(source.path, "rb") as opened:
                if os.fstat(opened.fileno()).st_size != source.size:
                    raise _changed(source)
                # The kernels expect a header before the first element.
                return map_range(opened, first, first + info.length * info.itemsize, mappings) - kernels.HEADER
        except OSError as error:
            raise StoreError(f"cannot read {source}, which is trained on in place: {error.strerror}.") from None


def _changed(file: InputFile) -> StoreError:
    return StoreError(
        f"{file} has changed since it was indexed, and is trained on in place. Restore it, or start "
        "again to index it anew."
    )
