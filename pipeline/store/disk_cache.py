"""The folder in which a host keeps what it has fetched from object stores, and who gets room in it.

    OWNER-CONTENT-BYTES   a copy of one array of the store or plan OWNER, which may grow to BYTES
    ledger                the sum of all BYTES; its lock is held while room is given out
    holds                 each process locks one byte of it for each OWNER that it has open

A copy gets room for all of its array or for none, and keeps it while its owner is open in any process. So data that
does not fit is never fetched in large reads only to be pushed out again.
"""

import errno
import fcntl
import logging
import math
import os
import re
import stat
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from oneshape.fs.folder import Folder, fingerprint

FOLDER_VARIABLE = "ONESHAPE_DISK_CACHE_DIR"
DEFAULT_BYTES = 100 * 10**9
"""The most that is taken unasked. Every host fetches all that fits, so a larger cache also means more traffic."""
LEFT_FREE = 10**9
PATIENCE = 60.0
"""Seconds to wait for another process's lock, and before asking again for what was refused."""

logger = logging.getLogger("oneshape")
_NAME = re.compile(r"([0-9a-f]{15})-[0-9a-f]{24}-(\d+)")


class _Entry(NamedTuple):
    last_used: float
    name: str
    owner: str
    reserved: int
    written: int


class _Hold:
    """While it lives, its owner's copies are kept."""


class DiskCache:
    """One folder, as this process sees it. No thread lock is used, as a forked process could inherit it held."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._holds: weakref.WeakValueDictionary[str, _Hold] = weakref.WeakValueDictionary()
        self._holds_file: int | None = None
        self._space = self._in_use = 0
        self._surveyed = self._failed = -math.inf
        self._said: dict[str, object] = {}

    @property
    def writable(self) -> bool:
        """False for a while after a failure."""
        return time.monotonic() > self._failed + PATIENCE

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        """Training goes on without the cache if it fails."""
        try:
            yield
        except OSError as error:
            self._failed = time.monotonic()
            self._say_once(
                "failure",
                f"The disk cache {self.path} cannot be used: {error.strerror or error}. What it lacks is read from the "
                f"bucket in small requests. Set {FOLDER_VARIABLE} to another folder, or set disk_cache_gb to 0.",
            )

    def hold(self, owner: str) -> _Hold:
        """Keeps every process from removing an owner's copies, for as long as the result lives."""
        if (hold := self._holds.setdefault(owner, new := _Hold())) is new:
            weakref.finalize(hold, self._release, owner).atexit = False
            with self.forgiving():
                fcntl.lockf(self._enter(), fcntl.LOCK_SH, 1, int(owner, 16))
        return hold

    def admit(self, name: str, size: int, gigabytes: float | None, label: str) -> bool:
        """Whether a copy has room. Its file is made if need be, in place of the longest unused."""
        self._enter()
        path = os.path.join(self.path, name)
        with opened(os.path.join(self.path, "ledger"), os.O_RDWR | os.O_CREAT) as ledger, locked(ledger, 0):
            with suppress(FileNotFoundError):
                os.utime(path)
                return True
            noted = os.pread(ledger, 20, 0)
            reserved = int(noted) if len(noted) == 20 and noted.isdigit() else None
            # Many sources ask one after another, and listing the folder for each would take quadratic time.
            known, limit = time.monotonic() < self._surveyed + PATIENCE, self._limit(gigabytes)
            if not known or reserved is None or self._in_use + size <= limit < reserved + size:
                reserved, limit = self._make_room(size, gigabytes), self._limit(gigabytes)
            fits = reserved + size <= limit
            # The sum comes first, so that a process that is killed here leaves it too high rather than too low.
            os.pwrite(ledger, b"%020d" % (reserved + size * fits), 0)
            if fits:
                os.close(os.open(path, os.O_CREAT | os.O_NOFOLLOW, 0o600))
                self._in_use += size
                return True
        left = max(0, limit - self._in_use)
        self._say_once(
            "size",
            f"{label} takes {size / 1e9:.3g} GB, but the disk cache {self.path} has {left / 1e9:.3g} "
            f"of its {limit / 1e9:.3g} GB left. Whatever does not fit is read from the bucket in small requests. "
            f"To avoid those, set disk_cache_gb to {limit / 1e9:.3g} and run `oneshape prepare`, which then copies the "
            f"rows in the order of training; or raise it, with {FOLDER_VARIABLE} on a larger disk if need be.",
        )
        return False

    def require_space(self) -> None:
        """Raises if others have filled the disk since room was given."""
        if self._free() < LEFT_FREE:
            raise OSError(errno.ENOSPC, f"its disk has less than {LEFT_FREE / 1e9:g} GB free")

    def _limit(self, gigabytes: float | None) -> int:
        wanted = min(self._space // 2, DEFAULT_BYTES) if gigabytes is None else gigabytes * 1e9
        return int(max(0, min(wanted, self._space - LEFT_FREE)))

    def _free(self) -> int:
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize

    def _make_room(self, size: int, gigabytes: float | None) -> int:
        """Removes copies that are not in use, if that lets `size` fit. Returns the bytes reserved for the rest."""
        entries = sorted(self._entries())
        idle = {owner for owner in {entry.owner for entry in entries} if not self._is_held(owner)}
        self._space, self._surveyed = self._free() + sum(entry.written for entry in entries), time.monotonic()
        self._in_use = sum(entry.reserved for entry in entries if entry.owner not in idle)
        reserved, limit = sum(entry.reserved for entry in entries), self._limit(gigabytes)
        if self._in_use + size <= limit < reserved + size:
            for entry in entries:
                # A little more than is needed spares the next small copies a listing each.
                if entry.owner in idle and reserved + size > limit - limit // 32:
                    with suppress(FileNotFoundError):
                        os.remove(os.path.join(self.path, entry.name))
                    reserved -= entry.reserved
        return reserved

    def _entries(self) -> Iterator[_Entry]:
        for name in os.listdir(self.path):
            if found := _NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(self.path, name))
                    yield _Entry(status.st_mtime, name, found[1], int(found[2]), status.st_blocks * 512)

    def _enter(self) -> int:
        """Makes the folder, also anew if it was deleted, and returns the descriptor of `holds`."""
        if self._holds_file is None or not os.fstat(self._holds_file).st_nlink:
            if not hasattr(fcntl, "F_OFD_SETLK"):
                raise OSError("it needs the file locks of Linux")
            os.makedirs(self.path, 0o700, exist_ok=True)
            status = os.lstat(self.path)
            if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise OSError("it is a link, or another user can write to it")
            # It is never closed: closing any descriptor of a file gives up all of a process's locks on it.
            self._holds_file = os.open(os.path.join(self.path, "holds"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            for owner in list(self._holds):
                fcntl.lockf(self._holds_file, fcntl.LOCK_SH, 1, int(owner, 16))
        return self._holds_file

    def _is_held(self, owner: str) -> bool:
        if owner in self._holds:
            return True
        # This only asks, and it sees the locks of every process.
        answer = fcntl.fcntl(self._enter(), fcntl.F_OFD_GETLK, _lock(fcntl.F_WRLCK, int(owner, 16)))
        return struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK

    def _release(self, owner: str) -> None:
        self._surveyed = -math.inf
        if self._holds_file is not None and owner not in self._holds:
            with suppress(OSError):
                fcntl.lockf(self._holds_file, fcntl.LOCK_UN, 1, int(owner, 16))

    def _say_once(self, topic: str, message: str) -> None:
        if self._said.setdefault(topic, mine := object()) is mine:
            logger.warning("%s", message)


_caches: dict[str, DiskCache] = {}


class Shelf:
    """A store's or a plan's part of the host's disk cache. Unpickled on another host, it is a part of that host's.

    Args:
        gigabytes: The size of the whole cache: None for the default, and 0 for none.
        in_memory: Copy to memory what has no room on disk. This is for reads that cover a whole global batch, since
            small requests for those would grow with the number of hosts.
    """

    def __init__(self, folder: Folder, gigabytes: float | None, in_memory: bool = False) -> None:
        self.folder, self.gigabytes, self.in_memory = folder, gigabytes, in_memory
        parent = os.environ.get(FOLDER_VARIABLE) or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        path = os.path.join(os.path.abspath(os.path.expanduser(parent)), f"oneshape-{os.geteuid()}")
        self.cache = _caches.setdefault(path, DiskCache(path))
        self.owner = fingerprint([os.fsencode(folder.path).hex(), os.fsencode(folder.name).hex()])[:15]
        self._hold = None if gigabytes == 0 else self.cache.hold(self.owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.folder, self.gigabytes, self.in_memory)


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """The descriptor of a file in the cache."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(descriptor: int, byte: int) -> Iterator[None]:
    """Locks one byte of a file against whoever has opened it separately, be that a thread or a process."""
    deadline, pause = time.monotonic() + PATIENCE, 0.001
    while True:
        with suppress(BlockingIOError):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _lock(fcntl.F_WRLCK, byte))
            break
        if time.monotonic() > deadline:
            raise OSError(f"another process has held a lock in it for {PATIENCE:g} seconds")
        time.sleep(pause := min(2 * pause, 0.05))
    try:
        yield
    finally:
        # Closing would not do, since a process that was forked meanwhile shares the descriptor.
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _lock(fcntl.F_UNLCK, byte))


def _lock(kind: int, byte: int) -> bytes:
    """A `struct flock`."""
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, byte, 1, 0)
