"""Reads an array from an object store, each block against its checksum.

An array that has room for a local copy is fetched in chunks. Of any other, only the blocks that are asked for are.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from oneshape.fs.folder import Folder
from oneshape.store.array_file import DTYPES, ArrayInfo
from oneshape.store.copies import CHUNK, Copy, Range, recent
from oneshape.store.disk_cache import Shelf
from oneshape.store.kernels import BLOCK, HEADER, block_sums
from oneshape.store.sharded_array import ShardedArray

_PAGE = CHUNK // BLOCK
"""Checksums are fetched for this many blocks at a time. They take a block themselves."""

Block = tuple[int, int]
"""The number of a file, and of a block in it."""


def open_array(
    folder: Folder, names: Sequence[str], infos: Sequence[ArrayInfo], shelf: Shelf | None = None
) -> ShardedArray:
    """The column in these files, wherever the folder is."""
    return RemoteArray(folder, names, infos, shelf) if folder.remote else ShardedArray(folder, names, infos)


class RemoteArray(ShardedArray):
    """A column whose files cannot be mapped."""

    def __init__(self, folder: Folder, names: Sequence[str], infos: Sequence[ArrayInfo], shelf: Shelf | None) -> None:
        super().__init__(folder, names, infos)
        self._shelf = shelf
        self._data = self._copy("", [info.checked_bytes for info in infos])
        # These are a 512th of the data, so they may fit where it does not, and then a block takes one request.
        self._sums = self._copy("the checksums of ", [info.file_bytes - info.checked_bytes for info in infos])

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteArray, (self._folder, self._names, self._infos, self._shelf)

    def cached(self, gigabytes: float | None) -> "RemoteArray":
        """The same column, read through a disk cache of this size."""
        return RemoteArray(self._folder, self._names, self._infos, Shelf(self._folder, gigabytes))

    def for_all_hosts(self) -> "RemoteArray":
        """The same column, for reads that cover a whole global batch."""
        shelf = Shelf(self._folder, self._shelf.gigabytes if self._shelf else 0, in_memory=True)
        return RemoteArray(self._folder, self._names, self._infos, shelf)

    def gather(self, file: np.ndarray, start: np.ndarray, count: np.ndarray, dtype: type = np.int64) -> np.ndarray:
        outside = (count < 0) | (start < 0) | (start + count > self.lengths[file])
        if outside.any():
            raise self._folder.damaged(self._names[file[outside.argmax()]], "it lacks data that is asked of it")
        stretches = [
            Range(f, HEADER + first * self._infos[f].itemsize, HEADER + (first + n) * self._infos[f].itemsize)
            for f, first, n in zip(file.tolist(), start.tolist(), count.tolist(), strict=True)
            if n
        ]
        copied = list(zip(stretches, self._data.read(stretches, self._chunk), strict=True))
        blocks = self._blocks({block for stretch, raw in copied if raw is None for block in _blocks_under(stretch)})
        parts: list[np.ndarray] = [np.zeros(0, dtype)]
        for stretch, raw in copied:
            itemsize, skip = self._infos[stretch.file].itemsize, 0
            if raw is None:
                raw, skip = b"".join(blocks[block] for block in _blocks_under(stretch)), stretch.start % BLOCK
            parts.append(np.frombuffer(raw, DTYPES[itemsize], (stretch.stop - stretch.start) // itemsize, skip))
        return np.concatenate(parts, dtype=dtype)

    def verify(self) -> None:
        # What is at hand says nothing of what the object store holds now.
        direct = RemoteArray(self._folder, self._names, self._infos, None)
        for file, info in enumerate(self._infos):
            if info != ArrayInfo():
                self._folder.require(self._names[file], info.file_bytes)
                blocks = list(_blocks_under(Range(file, 0, info.checked_bytes)))
                for first in range(0, len(blocks), _PAGE):
                    direct._blocks(set(blocks[first : first + _PAGE]), afresh=True)

    def _copy(self, what: str, sizes: list[int]) -> Copy:
        label = what + self._folder.file(_pattern(self._names))
        identity = [what, list(self._names), [info.salt for info in self._infos]]
        return Copy(self._folder, self._shelf, label, identity, sizes)

    def _chunk(self, chunk: Range) -> bytes:
        """A large read, all of which is sound."""
        info = self._infos[chunk.file]
        for second_look in (False, True):
            if chunk.stop - chunk.start == info.checked_bytes:
                whole = self._read(chunk._replace(stop=info.file_bytes))
                data, page = whole[: chunk.stop], whole[chunk.stop :]
            else:
                found = self._with_pages([chunk], second_look)
                data, page = found[chunk], found[self._page(chunk)]
            if self._sound(chunk, data, page).all():
                return data
        raise self._folder.damaged(self._names[chunk.file], "a block fails its checksum")

    def _blocks(self, wanted: set[Block], *, afresh: bool = False) -> dict[Block, bytes]:
        blocks = {block: data for block in wanted if not afresh and (data := recent.get(self._key(*block)))}
        # What fails may have been harmed on the way, so it gets a second look.
        for second_look in (False, True):
            if missing := sorted(wanted - blocks.keys()):
                blocks |= self._fetch(missing, afresh or second_look)
        if failed := wanted - blocks.keys():
            raise self._folder.damaged(self._names[min(failed)[0]], "a block fails its checksum")
        return blocks

    def _fetch(self, wanted: list[Block], afresh: bool) -> dict[Block, bytes]:
        """Those of the blocks that arrive sound."""
        runs = list(self._runs(wanted))
        found, sound = self._with_pages(runs, afresh), {}
        for run in runs:
            data, first = found[run], run.start // BLOCK
            for index in np.flatnonzero(self._sound(run, data, found[self._page(run)])).tolist():
                sound[run.file, first + index] = block = data[index * BLOCK : (index + 1) * BLOCK]
                recent.put(self._key(run.file, first + index), block)
        return sound

    def _with_pages(self, runs: list[Range], afresh: bool) -> dict[Range, bytes]:
        """The bytes of some runs, and of the pages that hold their checksums."""
        pages = {self._page(run) for run in runs}
        found = {page: data for page in pages if not afresh and (data := recent.get(self._key(*page)))}
        lacking = list(pages - found.keys())
        within = [self._shifted(page, -1) for page in lacking]
        copied = self._sums.read(within, lambda chunk: self._read(self._shifted(chunk, 1)), afresh=afresh)
        found |= {page: data for page, data in zip(lacking, copied, strict=True) if data}
        requests = [*runs, *(pages - found.keys())]
        found |= zip(requests, self._folder.each(self._read, requests), strict=True)
        for page in pages:
            recent.put(self._key(*page), found[page])
        return found

    def _shifted(self, part: Range, sign: int) -> Range:
        """From a place among a file's checksums to its place in the file, or back."""
        by = sign * self._infos[part.file].checked_bytes
        return Range(part.file, part.start + by, part.stop + by)

    def _sound(self, run: Range, data: bytes, page: bytes) -> np.ndarray:
        """Whether each block of a run passes."""
        first = run.start // BLOCK
        sums = block_sums(np.frombuffer(data, np.uint32), first) ^ np.uint64(self._infos[run.file].salt)
        return sums == np.frombuffer(page, "<u8", len(sums), first % _PAGE * 8)

    def _runs(self, blocks: list[Block]) -> Iterator[Range]:
        """Neighbours share a request, as far as one page of checksums reaches."""
        first = 0
        for index, (file, block) in enumerate(blocks, 1):
            if index == len(blocks) or blocks[index] != (file, block + 1) or (block + 1) % _PAGE == 0:
                yield Range(file, blocks[first][1] * BLOCK, min((block + 1) * BLOCK, self._infos[file].checked_bytes))
                first = index

    def _page(self, run: Range) -> Range:
        """Where the checksums of a run are."""
        info = self._infos[run.file]
        start = info.checked_bytes + run.start // BLOCK // _PAGE * BLOCK
        return Range(run.file, start, min(start + BLOCK, info.file_bytes))

    def _read(self, part: Range) -> bytes:
        return self._folder.read_range(self._names[part.file], self._infos[part.file].file_bytes, part.start, part.stop)

    def _key(self, file: int, *where: int) -> Hashable:
        return self._folder.path, self._names[file], self._infos[file].salt, *where


def _pattern(names: Sequence[str]) -> str:
    """What stands for all of a column's files in a message."""
    return f"*.{names[0].partition('.')[2]}" if len(names) > 1 else "".join(names)


def _blocks_under(stretch: Range) -> Iterator[Block]:
    return ((stretch.file, block) for block in range(stretch.start // BLOCK, (stretch.stop - 1) // BLOCK + 1))
