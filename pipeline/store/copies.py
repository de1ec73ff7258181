"""Copies of files in an object store. They are filled a chunk at a time, as reads come to each chunk.

On disk, each 4,096 bytes are followed by a checksum of them, their place and their file's identity. What is not yet
written, half written, damaged or left from another version of the file fails it alike, and is fetched.
"""

import logging
import math
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import cachetools
import xxhash

from oneshape.fs.folder import Folder, fingerprint
from oneshape.store import disk_cache
from oneshape.store.disk_cache import Shelf, locked, opened
from oneshape.store.kernels import BLOCK

CHUNK = 2**21
"""The bytes of a large read."""
MEMORY = 2**30
"""The bound on a process's copies in memory."""
RECENT = 2**27
"""The bound on the small reads that it keeps."""
_STRIDE = BLOCK + 8
_MOST_FETCHES = 2
_ENTRY_OVERHEAD = 300

logger = logging.getLogger("oneshape")


class Range(NamedTuple):
    """Some bytes of the file with this number."""

    file: int
    start: int
    stop: int


Fetch = Callable[[Range], bytes]
Versions = Callable[[set[int]], dict[int, str]]


class _Recent:
    """What this process has lately fetched in small reads, for all its stores, plans and threads."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Starts empty, and with a new lock, since a forked process may inherit one that is held."""
        self._values = cachetools.LRUCache[Hashable, bytes](RECENT, lambda value: len(value) + _ENTRY_OVERHEAD)
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: Hashable, value: bytes) -> None:
        # It refuses a value that is larger than all of it.
        with self._lock, suppress(ValueError):
            self._values[key] = value


recent = _Recent()
os.register_at_fork(after_in_child=recent.clear)


class Copy:
    """The files of one array, which have these `sizes`.

    Args:
        folder: Makes requests side by side.
        shelf: Where it may be kept, if anywhere.
        label: What messages call it.
        identity: A JSON value that changes with the files' contents.
    """

    def __init__(self, folder: Folder, shelf: Shelf | None, label: str, identity: Any, sizes: Sequence[int]) -> None:
        self._folder, self._label, self._sizes = folder, label, sizes
        self._on_disk = _OnDisk(folder, shelf, label, identity, sizes) if shelf and shelf.gigabytes != 0 else None
        self._wants_memory = bool(shelf and shelf.in_memory)
        self._in_memory: dict[Range, bytes] | None = None

    def read(
        self, wanted: Sequence[Range], fetch: Fetch, *, afresh: bool = False, versions: Versions | None = None
    ) -> list[bytes | None]:
        """The bytes of each range, or None where the copy has no room for them. No range may be empty.

        Args:
            fetch: Gets a chunk from the object store.
            afresh: Fetch the chunks again, because what they gave has failed the caller's own check.
            versions: For files that cannot be checked, what changes whenever one is written.
        """
        if not wanted:
            return []
        if self._on_disk and self._in_memory is None and self._on_disk.has_room():
            return self._on_disk.read(wanted, fetch, afresh, versions or (lambda files: dict.fromkeys(files, "")))
        if self._in_memory is None and self._wants_memory and _memory.admit(self, sum(self._sizes), self._label):
            self._in_memory = {}
        if (kept := self._in_memory) is None:
            return [None] * len(wanted)
        under = [_chunks_under(part, self._sizes) for part in wanted]
        missing = sorted({chunk for chunks in under for chunk in chunks if afresh or chunk not in kept})
        kept.update(zip(missing, self._folder.each(fetch, missing), strict=True))
        return [
            b"".join(kept[chunk][max(0, part.start - chunk.start) : part.stop - chunk.start] for chunk in chunks)
            for part, chunks in zip(wanted, under, strict=True)
        ]


class _Memory:
    """Gives out `MEMORY`, to whole arrays."""

    def __init__(self) -> None:
        self._used, self._warned = 0, False

    def admit(self, copy: Copy, size: int, label: str) -> bool:
        if fits := self._used + size <= MEMORY:
            self._add(size)
            weakref.finalize(copy, self._add, -size)
        elif not self._warned:
            self._warned = True
            logger.warning(
                "loss_tokens reads %s for the whole global batch on every host, in small requests, because its %.3g GB "
                "fit neither the disk cache nor memory. Use count_loss_tokens(batch), or raise disk_cache_gb.",
                *(label, size / 1e9),
            )
        return fits

    def _add(self, size: int) -> None:
        self._used += size


_memory = _Memory()


class _OnDisk:
    """One sparse file that holds the files end to end, each from the start of a block."""

    def __init__(self, folder: Folder, shelf: Shelf, label: str, identity: Any, sizes: Sequence[int]) -> None:
        self._folder, self._shelf, self._label, self._sizes = folder, shelf, label, sizes
        self._first_blocks = [0, *accumulate(-(-size // BLOCK) for size in sizes)]
        self._size = -(-self._first_blocks[-1] * _STRIDE // BLOCK) * BLOCK
        self._name = f"{shelf.owner}-{fingerprint([identity, list(sizes)])}-{self._size}"
        self._path = os.path.join(shelf.cache.path, self._name)
        self._admitted, self._refused = False, -math.inf
        self._fetches: Counter[Range] = Counter()

    def has_room(self) -> bool:
        cache = self._shelf.cache
        if self._admitted and os.path.exists(self._path):
            return True
        admitted = False
        if cache.writable and time.monotonic() > self._refused + disk_cache.PATIENCE:
            with cache.forgiving():
                admitted = cache.admit(self._name, self._size, self._shelf.gigabytes, self._label)
            self._refused = -math.inf if admitted else time.monotonic()
            self._fetches.clear()
        self._admitted = admitted
        return admitted

    def read(self, wanted: Sequence[Range], fetch: Fetch, afresh: bool, versions: Versions) -> list[bytes | None]:
        seeds = {file: self._seed(version) for file, version in versions({part.file for part in wanted}).items()}
        found: list[bytes | None] = [None] * len(wanted) if afresh else self._read_all(wanted, seeds)
        if lacking := [at for at, data in enumerate(found) if data is None]:
            chunks = sorted({chunk for at in lacking for chunk in _chunks_under(wanted[at], self._sizes)})
            filled = self._folder.each(lambda chunk: self._fill(chunk, seeds[chunk.file], fetch, afresh), chunks)
            if all(filled) or not afresh:
                for at, data in zip(lacking, self._read_all([wanted[at] for at in lacking], seeds), strict=True):
                    found[at] = data
        return found

    def _seed(self, version: str) -> int:
        return xxhash.xxh3_64_intdigest(f"{self._name} {version}".encode()) >> 1

    def _read_all(self, wanted: Sequence[Range], seeds: dict[int, int]) -> list[bytes | None]:
        with self._shelf.cache.forgiving(), suppress(FileNotFoundError), opened(self._path, os.O_RDONLY) as file:
            return [self._read(file, part, seeds[part.file]) for part in wanted]
        return [None] * len(wanted)

    def _read(self, file: int, part: Range, seed: int) -> bytes | None:
        first, skip = self._first_blocks[part.file] + part.start // BLOCK, part.start % BLOCK
        size = -(-(skip + part.stop - part.start) // BLOCK) * _STRIDE
        if len(raw := os.pread(file, size, first * _STRIDE)) < size:
            return None
        blocks = []
        for number, at in enumerate(range(0, size, _STRIDE), first):
            blocks.append(block := raw[at : at + BLOCK])
            if xxhash.xxh3_64_digest(block, seed + number) != raw[at + BLOCK : at + _STRIDE]:
                return None
        return b"".join(blocks)[skip : skip + part.stop - part.start]

    def _fill(self, chunk: Range, seed: int, fetch: Fetch, afresh: bool) -> bool:
        """Whether the chunk is there now. Of all who want it at once, one fetches it and the others wait."""
        cache, first = self._shelf.cache, self._first_blocks[chunk.file] + chunk.start // BLOCK
        # A chunk that keeps going missing would otherwise cost a large read for every example.
        if not cache.writable or self._fetches[chunk] >= _MOST_FETCHES:
            return False
        with cache.forgiving(), suppress(FileNotFoundError), opened(self._path, os.O_RDWR) as file, locked(file, first):
            if afresh or self._read(file, chunk, seed) is None:
                cache.require_space()
                data = fetch(chunk)
                self._fetches[chunk] += 1
                blocks = (data[at : at + BLOCK].ljust(BLOCK, b"\0") for at in range(0, len(data), BLOCK))
                raw = b"".join(block + xxhash.xxh3_64_digest(block, seed + n) for n, block in enumerate(blocks, first))
                written = 0
                while written < len(raw):
                    written += os.pwrite(file, raw[written:], first * _STRIDE + written)
            return True
        return False


def _chunks_under(part: Range, sizes: Sequence[int]) -> list[Range]:
    starts = range(part.start - part.start % CHUNK, part.stop, CHUNK)
    return [Range(part.file, start, min(start + CHUNK, sizes[part.file])) for start in starts]
