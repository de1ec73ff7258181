"""Lets one of many hosts prepare a folder in an object store, which has no locks.

This only saves work. Should two hosts both go ahead, they write the same bytes under the same names, and the manifest
comes last, so the folder is sound either way.
"""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oneshape.collators.errors import StoreError
from oneshape.store.folder import MANIFEST, Folder

NAME = ".lease"
PAUSE = 1.0
"""Seconds between two looks at a lease. Its holder renews it every five pauses."""
PATIENCE = 30
"""A lease has lapsed if it is the same at this many looks."""

logger = logging.getLogger("oneshape")


@contextmanager
def leased(folder: Folder) -> Iterator[None]:
    """Waits until this host holds the lease, or another has written the manifest."""
    holder = uuid.uuid4().hex
    if not _acquire(folder, holder):
        yield
        return
    over = threading.Event()

    def renew() -> None:
        while not over.wait(5 * PAUSE):
            _sign(folder, holder)

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        over.set()
        renewing.join()
        with suppress(StoreError):
            folder.remove(NAME)


def _acquire(folder: Folder, holder: str) -> bool:
    # Hosts' clocks differ, so a lease's age is the number of looks at which it has not changed.
    seen, age, looks = None, 0, 0
    while folder.read(MANIFEST) is None:
        lease = folder.read(NAME)
        seen, age, looks = lease, age + 1 if lease == seen else 0, looks + 1
        if lease is None or age >= PATIENCE:
            _sign(folder, holder)
            # Of hosts that sign together, the last one's name stays.
            time.sleep(PAUSE)
            signed = folder.read(NAME)
            if signed in (None, lease) or holder.encode() in signed:
                return True
        elif looks == 10:
            logger.warning("Waiting for another process, which is preparing %s.", folder.path)
        time.sleep(PAUSE)
    return False


def _sign(folder: Folder, holder: str) -> None:
    # A service may refuse many writes to one name. If it refuses all, the first shard will say so.
    with suppress(StoreError):
        folder.write_json(NAME, {"holder": holder, "time": time.time()})
