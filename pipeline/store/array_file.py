"""One flat array of integers on disk: an ordinary .npy file, followed by a checksum for each block of it.

    128 bytes of header | elements, padded to 8 bytes | one uint64 for each 4,096 bytes before

The checksums are salted with a digest of the whole file, which the manifest holds. So a sound file in the wrong place
fails them too.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np
import xxhash

from oneshape.fs.folder import Folder, using_temporary_files
from oneshape.store.kernels import BLOCK, HEADER, block_sums

DTYPES = {2: "<u2", 4: "<i4", 8: "<i8"}
_PIECE = 1024 * BLOCK
_IN_MEMORY = 4 * _PIECE


class ArrayInfo(NamedTuple):
    """What the manifest records of a file."""

    itemsize: int = 2
    length: int = 0
    salt: int = 0

    @property
    def checked_bytes(self) -> int:
        """The bytes before the checksums."""
        return HEADER + -(-self.length * self.itemsize // 8) * 8

    @property
    def file_bytes(self) -> int:
        """The size of the file."""
        return self.checked_bytes + -(-self.checked_bytes // BLOCK) * 8


class ArrayWriter:
    """Collects an array in bounded memory, then writes it in the narrowest type that holds its values."""

    def __init__(self, folder: Folder, name: str, dtype: type) -> None:
        self._folder, self._name, self._dtype = folder, name, np.dtype(dtype)
        self._held: list[np.ndarray] = []
        self._spool: IO[bytes] | None = None
        self._low = self._high = self.length = 0

    def append(self, values: np.ndarray) -> None:
        """Adds elements at the end. They must not change afterwards."""
        if len(values):
            self._low, self._high = min(self._low, int(values.min())), max(self._high, int(values.max()))
            self.length += len(values)
            self._held.append(values)
            if self.length * self._dtype.itemsize > _IN_MEMORY:
                with using_temporary_files():
                    self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
                    self._spool.writelines(np.ascontiguousarray(each, self._dtype).data for each in self._held)
                self._held.clear()

    def finish(self) -> ArrayInfo:
        """Writes the file."""
        info = ArrayInfo(_itemsize(self._low, self._high), self.length)
        if (spool := self._spool) is None:
            return _write(self._folder, self._name, iter(self._held), info)
        with using_temporary_files(), spool:
            spool.seek(0)
            pieces = (np.frombuffer(raw, self._dtype) for raw in iter(lambda: spool.read(_PIECE), b""))
            return _write(self._folder, self._name, pieces, info)

    def discard(self) -> None:
        """Gives up what was collected."""
        # Closing writes out a buffer, which fails again on a full disk.
        with suppress(OSError):
            if self._spool:
                self._spool.close()


def write_array(folder: Folder, name: str, values: np.ndarray) -> ArrayInfo:
    """Writes an array that is in memory."""
    info = ArrayInfo(_itemsize(int(values.min(initial=0)), int(values.max(initial=0))), len(values))
    return _write(folder, name, (values[at : at + _PIECE] for at in range(0, len(values), _PIECE)), info)


def _itemsize(low: int, high: int) -> int:
    return 2 if low >= 0 and high < 2**16 else 4 if low >= -(2**31) and high < 2**31 else 8


def _write(folder: Folder, name: str, pieces: Iterator[np.ndarray], info: ArrayInfo) -> ArrayInfo:
    description = f"{{'descr': '{DTYPES[info.itemsize]}', 'fortran_order': False, 'shape': ({info.length},), }}"
    pending = b"\x93NUMPY\x01\x00" + (HEADER - 10).to_bytes(2, "little") + f"{description:<{HEADER - 11}}\n".encode()
    digest, sums = xxhash.xxh3_64(), []
    with folder.writing(name) as path, open(path, "wb") as file:

        def emit(data: bytes | memoryview) -> None:
            if len(data):
                sums.append(block_sums(np.frombuffer(data, np.uint32), file.tell() // BLOCK))
                digest.update(data)
                file.write(data)

        for piece in pieces:
            data = np.ascontiguousarray(piece, DTYPES[info.itemsize]).view(np.uint8).data
            pending, data = pending + data[: (rest := -len(pending) % BLOCK)], data[rest:]
            if not len(pending) % BLOCK:
                emit(pending)
                emit(data[: (whole := len(data) // BLOCK * BLOCK)])
                pending = bytes(data[whole:])
        emit(pending + bytes(-len(pending) % 8))
        # 53 bits pass through any JSON reader unharmed.
        salt = digest.intdigest() >> 11
        file.write((np.concatenate(sums) ^ np.uint64(salt)).tobytes())
    return info._replace(salt=salt)
