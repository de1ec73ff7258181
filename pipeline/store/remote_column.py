"""Reads an array from an object store: only the blocks that are asked for, all at once, each against its checksum."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oneshape.store.array_file import DTYPES, ArrayInfo
from oneshape.store.column import Column
from oneshape.store.fetched import recent
from oneshape.store.folder import Folder
from oneshape.store.kernels import BLOCK, HEADER, block_sums

_PAGE = BLOCK // 8
"""Checksums are fetched for this many blocks at a time."""

Block = tuple[int, int]
"""The number of a file, and of a block in it."""


class _Range(NamedTuple):
    file: int
    start: int
    stop: int


def open_column(folder: Folder, names: Sequence[str], infos: Sequence[ArrayInfo]) -> Column:
    """The column in these files, wherever the folder is."""
    return (RemoteColumn if folder.remote else Column)(folder, names, infos)


class RemoteColumn(Column):
    """A column whose files cannot be mapped."""

    def gather(self, file: np.ndarray, start: np.ndarray, count: np.ndarray, dtype: type = np.int64) -> np.ndarray:
        outside = (count < 0) | (start < 0) | (start + count > self.lengths[file])
        if outside.any():
            raise self._folder.damaged(self._names[file[outside.argmax()]], "it lacks data that is asked of it")
        stretches = [
            _Range(f, HEADER + first * self._infos[f].itemsize, HEADER + (first + n) * self._infos[f].itemsize)
            for f, first, n in zip(file.tolist(), start.tolist(), count.tolist(), strict=True)
            if n
        ]
        blocks = self._blocks({block for stretch in stretches for block in _blocks_under(stretch)})
        out: np.ndarray = np.empty(count.sum(), dtype)
        at = 0
        for stretch in stretches:
            itemsize = self._infos[stretch.file].itemsize
            length = (stretch.stop - stretch.start) // itemsize
            raw = b"".join(blocks[block] for block in _blocks_under(stretch))
            out[at : at + length] = np.frombuffer(raw, DTYPES[itemsize], length, stretch.start % BLOCK)
            at += length
        return out

    def verify(self) -> None:
        # What is at hand says nothing of what the object store holds now.
        for file, info in enumerate(self._infos):
            if info != ArrayInfo():
                self._folder.require(self._names[file], info.file_bytes)
                blocks = list(_blocks_under(_Range(file, 0, info.checked_bytes)))
                for first in range(0, len(blocks), _PAGE):
                    self._blocks(set(blocks[first : first + _PAGE]), afresh=True)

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
        pages = {self._page(run) for run in runs}
        found = {page: data for page in pages if not afresh and (data := recent.get(self._key(*page)))}
        requests = [*runs, *(pages - found.keys())]
        found |= zip(requests, self._folder.each(self._read, requests), strict=True)
        for page in pages:
            recent.put(self._key(*page), found[page])
        sound = {}
        for run in runs:
            data, first = found[run], run.start // BLOCK
            sums = block_sums(np.frombuffer(data, np.uint32), first) ^ np.uint64(self._infos[run.file].salt)
            stored = np.frombuffer(found[self._page(run)], "<u8", len(sums), first % _PAGE * 8)
            for index in np.flatnonzero(sums == stored).tolist():
                sound[run.file, first + index] = block = data[index * BLOCK : (index + 1) * BLOCK]
                recent.put(self._key(run.file, first + index), block)
        return sound

    def _runs(self, blocks: list[Block]) -> Iterator[_Range]:
        """Neighbours share a request, as far as one page of checksums reaches."""
        first = 0
        for index, (file, block) in enumerate(blocks, 1):
            if index == len(blocks) or blocks[index] != (file, block + 1) or (block + 1) % _PAGE == 0:
                yield _Range(file, blocks[first][1] * BLOCK, min((block + 1) * BLOCK, self._infos[file].checked_bytes))
                first = index

    def _page(self, run: _Range) -> _Range:
        """Where the checksums of a run are."""
        info = self._infos[run.file]
        start = info.checked_bytes + run.start // BLOCK // _PAGE * BLOCK
        return _Range(run.file, start, min(start + BLOCK, info.file_bytes))

    def _read(self, part: _Range) -> bytes:
        return self._folder.read_range(self._names[part.file], self._infos[part.file].file_bytes, part.start, part.stop)

    def _key(self, file: int, *where: int) -> Hashable:
        return self._folder.path, self._names[file], self._infos[file].salt, *where


def _blocks_under(stretch: _Range) -> Iterator[Block]:
    return ((stretch.file, block) for block in range(stretch.start // BLOCK, (stretch.stop - 1) // BLOCK + 1))
