"""The tokens of a store that stay in Megatron's .bin files. Each shard is a stretch of one file, with no checksums."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.errors import StoreError
from oneshape.readers.chunk import InputFile
from oneshape.store import kernels
from oneshape.store.array_file import DTYPES, ArrayInfo
from oneshape.store.bucket import folder_at
from oneshape.store.column import Column
from oneshape.store.folder import Folder


class InPlaceColumn(Column):
    """Local files are mapped, and those at a URL are read by ranges."""

    def __init__(self, files: Sequence[InputFile], shards: Sequence[dict[str, Any]], options: dict[str, Any]) -> None:
        self._arguments = files, shards, options
        self._inputs = [files[shard["end"][0]] for shard in shards]
        self._stretches = [shard["in_place"] for shard in shards]
        self._folders = [folder_at(os.path.dirname(file.path), "", options) for file in self._inputs]
        infos = [ArrayInfo(stretch["itemsize"], stretch["tokens"]) for stretch in self._stretches]
        super().__init__(Folder("", known_as="in place"), [str(file) for file in self._inputs], infos)
        self._verified[:] = 255
        self._remote = [folder for folder in self._folders if folder.remote][:1]

    def __reduce__(self) -> tuple[Any, ...]:
        return InPlaceColumn, self._arguments

    def gather(self, file: np.ndarray, start: np.ndarray, count: np.ndarray, dtype: type = np.int64) -> np.ndarray:
        if not self._remote:
            return super().gather(file, start, count, dtype)
        wanted = [each for each in zip(file.tolist(), start.tolist(), count.tolist(), strict=True) if each[2]]
        parts = self._remote[0].each(lambda each: self._read(*each), wanted)
        return np.concatenate([np.zeros(0, dtype), *parts], dtype=dtype)

    def verify(self) -> None:
        for shard, stretch in enumerate(self._stretches):
            digest = xxhash.xxh3_64()
            for start in range(0, stretch["tokens"], 2**22):
                digest.update(self._read(shard, start, min(2**22, stretch["tokens"] - start)).astype("<i4").tobytes())
            if digest.hexdigest() != stretch["hash"]:
                raise _changed(self._inputs[shard])

    def _read(self, shard: int, start: int, count: int) -> np.ndarray:
        file, itemsize = self._inputs[shard], self._infos[shard].itemsize
        first = self._stretches[shard]["offset"] + start * itemsize
        try:
            raw = self._folders[shard].read_range(
                os.path.basename(file.path), file.size, first, first + count * itemsize
            )
        except StoreError as error:
            raise (_changed(file) if " is damaged: " in str(error) else error) from None
        return np.frombuffer(raw, DTYPES[itemsize])

    def _address(self, file: int) -> int:
        source, info, first = self._inputs[file], self._infos[file], self._stretches[file]["offset"]
        try:
            with open(source.path, "rb") as opened:
                if os.fstat(opened.fileno()).st_size != source.size:
                    raise _changed(source)
                # The kernels expect a header before the first element.
                return self._mapping(opened, first, first + info.length * info.itemsize) - kernels.HEADER
        except OSError as error:
            raise StoreError(f"cannot read {source}, which is trained on in place: {error.strerror}.") from None


def _changed(file: InputFile) -> StoreError:
    return StoreError(
        f"{file} has changed since it was indexed, and is trained on in place. Restore it, or start "
        "again to index it anew."
    )
