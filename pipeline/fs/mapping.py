"""Maps files through the C library. Python's own mmap keeps a descriptor open for each, of which a process has few."""

import ctypes
import mmap
import os
import weakref
from typing import BinaryIO

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def private_copy(file: BinaryIO, size: int) -> memoryview:
    """A file's bytes, of which only those that are changed are copied. They last as long as any view of them."""
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno(), 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    # ctypes keeps a class for each size for ever, so the sizes are few.
    data = (ctypes.c_ubyte * (1 << size.bit_length())).from_address(address)
    weakref.finalize(data, libc.munmap, address, size).atexit = False
    return memoryview(data).cast("B")[:size]
