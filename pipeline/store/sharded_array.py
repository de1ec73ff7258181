"""Reads an array that lies in one file for each shard. Nothing is returned that has not passed its checksum."""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from oneshape.core.errors import StoreError
from oneshape.core.examples import starts_of
from oneshape.fs.folder import Folder
from oneshape.store import kernels
from oneshape.store.array_file import ArrayInfo

# Python's own mmap keeps a descriptor open for each file, and a large store has more files than a process may open.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class ShardedArray:
    """Files are mapped when first read, so that opening a column costs next to nothing."""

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
        self._lock = threading.Lock()
        self._mappings: list[tuple[int, int]] = []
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
            self._map(np.unique(file[count > 0]))
            fault, culprit = kernels.gather(self._files, self._verified, file, start, count, out)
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

    def _map(self, files: np.ndarray) -> None:
        with self._lock:
            for file in files[self._files[files, kernels.ADDRESS] == 0]:
                self._files[file, kernels.ADDRESS] = self._address(file)

    def _address(self, file: int) -> int:
        size = self._infos[file].file_bytes
        with self._folder.opened(self._names[file], size) as opened:
            return self._mapping(opened, 0, size)

    def _mapping(self, opened: BinaryIO, start: int, stop: int) -> int:
        """Maps these bytes of a file, and returns the address of the first."""
        first = start - start % mmap.PAGESIZE
        address = _libc.mmap(None, stop - first, mmap.PROT_READ, mmap.MAP_SHARED, opened.fileno(), first)
        if address == -1:
            raise StoreError(
                f"cannot map {opened.name}: {os.strerror(ctypes.get_errno())}. "
                "Raise vm.max_map_count, or keep the file on a disk that can be memory-mapped."
            )
        self._mappings.append((address, stop - first))
        return address + start - first


def _unmap(mappings: list[tuple[int, int]]) -> None:
    for address, size in mappings:
        _libc.munmap(address, size)
