"""Reads an array that lies in one file for each shard. Nothing is returned that has not passed its checksum."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from oneshape.core.errors import StoreError
from oneshape.core.examples import starts_of
from oneshape.fs.folder import Folder
from oneshape.fs.mapping import libc
from oneshape.store import kernels
from oneshape.store.array_file import ArrayInfo

KEPT_MAPPINGS = 65530 // 3
"""A third of those that Linux allows a process. The frameworks need the rest."""
with suppress(OSError):
    KEPT_MAPPINGS = int(Path("/proc/sys/vm/max_map_count").read_text()) // 3
PASSING_MAPPINGS = 64
"""How many more one read may have at a time."""
_sizes: dict[int, int] = {}
"""The bytes of each mapping of this process, by its address."""


class ShardedArray:
    """Files are mapped when first read, so that opening a column costs next to nothing.

    A kernel in another thread may hold any address in the table, so those files stay mapped while the array lives. Once
    the process has its `KEPT_MAPPINGS`, each read maps for itself whatever else it needs.
    """

    def __init__(self, folder: Folder, names: Sequence[str], infos: Sequence[ArrayInfo]) -> None:
        self._folder, self._names, self._infos = folder, names, infos
        self._files = np.zeros((len(infos), 6), np.int64)
        self._files[:, kernels.ITEMSIZE : kernels.FIRST_BLOCK] = np.reshape(
            [(info.itemsize, info.length, info.checked_bytes, info.salt) for info in infos], (-1, 4)
        )
        blocks = starts_of(-(-self._files[:, kernels.CHECKED_BYTES] // kernels.BLOCK))
        self._files[:, kernels.FIRST_BLOCK] = blocks[:-1]
        self._verified = np.zeros(blocks[-1] // 8 + 1, np.uint8)
        self.mapped = (self._files, self._verified)
        """What the kernels need. To them, the files of an object store are never mapped."""
        self.lengths = self._files[:, kernels.LENGTH].copy()
        self.complete = bool(self.lengths.all())
        self._mappings: list[int] = []
        # Threads may still be reading when the interpreter exits, and the system unmaps everything then.
        weakref.finalize(self, _unmap, self._mappings).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self._names, self._infos)

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def gather(self, file: np.ndarray, start: np.ndarray, count: np.ndarray, dtype: type = np.int64) -> np.ndarray:
        """`count[i]` elements from `start[i]` of file number `file[i]`, end to end. The arguments are int64."""
        out: np.ndarray = np.empty(count.sum(), dtype)
        fault, culprit = kernels.gather(self._files, self._verified, file, start, count, out)
        if fault == kernels.NOT_MAPPED:
            fault, culprit = self._map_and_gather(file, start, count, out)
        if fault:
            finding = "a block fails its checksum" if fault == kernels.DAMAGED else "it lacks data that is asked of it"
            raise self._folder.damaged(self._names[culprit], finding)
        return out

    def take(self, indices: np.ndarray, /) -> np.ndarray:
        """Single elements of a column that has one file."""
        fault, out = kernels.take(*self.mapped, indices)
        return self.gather(np.zeros_like(out), indices, np.ones_like(out)) if fault else out

    def read(self, file: int) -> np.ndarray:
        """All of one file."""
        return self.gather(np.array([file]), np.zeros(1, np.int64), np.array([self._infos[file].length]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        count = len(self._files)
        return self.gather(np.arange(count), np.zeros(count, np.int64), self.lengths)

    def verify(self) -> None:
        """Reads every element, a bounded number at a time."""
        for file, info in enumerate(self._infos):
            if info != ArrayInfo():
                self._folder.require(self._names[file], info.file_bytes)
            for start in range(0, info.length, 2**20):
                self.gather(np.array([file]), np.array([start]), np.array([min(2**20, info.length - start)]))

    def _map_and_gather(
        self, file: np.ndarray, start: np.ndarray, count: np.ndarray, out: np.ndarray
    ) -> tuple[int, int]:
        if count.min() < 0:
            return kernels.OUT_OF_RANGE, file[count.argmin()]
        addresses = self._files[:, kernels.ADDRESS]
        lacking = []
        for number in np.unique(file[(count > 0) & (addresses[file] == 0)]).tolist():
            if len(_sizes) >= KEPT_MAPPINGS:
                lacking.append(number)
            elif not addresses[number]:
                # If two threads get here at once, both mappings are kept, and either serves.
                addresses[number] = self._address(number, self._mappings)
        if len(lacking) > PASSING_MAPPINGS:
            half = len(file) // 2
            at = count[:half].sum()
            first = self._map_and_gather(file[:half], start[:half], count[:half], out[:at])
            return first if first[0] else self._map_and_gather(file[half:], start[half:], count[half:], out[at:])
        files, passing = self._files.copy() if lacking else self._files, list[int]()
        try:
            for number in lacking:
                files[number, kernels.ADDRESS] = self._address(number, passing)
            return kernels.gather(files, self._verified, file, start, count, out)
        finally:
            _unmap(passing)

    def _address(self, file: int, mappings: list[int]) -> int:
        """Maps a file, and adds it to `mappings`."""
        size = self._infos[file].file_bytes
        with self._folder.opened(self._names[file], size) as opened:
            return map_range(opened, 0, size, mappings)


def map_range(opened: BinaryIO, start: int, stop: int, mappings: list[int]) -> int:
    """Maps these bytes of a file, adds that to `mappings`, and returns the address of the first."""
    first = start - start % mmap.PAGESIZE
    address = libc.mmap(None, stop - first, mmap.PROT_READ, mmap.MAP_SHARED, opened.fileno(), first)
    if address == -1:
        raise StoreError(
            f"cannot map {opened.name}: {os.strerror(ctypes.get_errno())}. "
            "Raise vm.max_map_count, or keep the file on a disk that can be memory-mapped."
        )
    _sizes[address] = stop - first
    mappings.append(address)
    return address + start - first


def _unmap(mappings: list[int]) -> None:
    for address in mappings:
        libc.munmap(address, _sizes.pop(address))
