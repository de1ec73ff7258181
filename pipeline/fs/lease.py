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

from oneshape.core.errors import StoreError
from oneshape.fs import gcs
from oneshape.fs.folder import MANIFEST, Folder, fingerprint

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
    if not (won := _acquire(folder, holder)):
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
            # A holder that stalled may have lost the lease to another, who is still at work.
            if _holds(folder, NAME, holder):
                folder.remove(NAME)
            if won != NAME:
                folder.each(folder.remove, [name for name in folder.names() if name.startswith(f"{NAME}.")])


def _acquire(folder: Folder, holder: str) -> str | None:
    """The name of the file by which this host won, if it did."""
    # Hosts' clocks differ, so a lease's age is the number of looks at which it has not changed.
    seen, age, looks = None, 0, 0
    while folder.read_json(MANIFEST) is None:
        lease = folder.read(NAME)
        seen, age, looks = lease, age + 1 if lease == seen else 0, looks + 1
        if lease is None:
            if _claim(folder, NAME, holder):
                return NAME
        elif age and age % PATIENCE == 0:
            # Deleting a lapsed lease could delete its successor's. So the right to overwrite it is a file of its own,
            # and there is a further one each time that this much patience runs out, in case its winner dies too.
            if _claim(folder, ticket := f"{NAME}.{fingerprint(lease.hex())}.{age // PATIENCE}", holder):
                if folder.read(NAME) == lease:
                    _sign(folder, holder)
                    return ticket
                folder.remove(ticket)
        elif looks == 10:
            logger.warning("Waiting for another process, which is preparing %s.", folder.path)
        time.sleep(PAUSE)
    return None


def _claim(folder: Folder, name: str, holder: str) -> bool:
    """Whether this host is the one that creates the file. The file is what says so, as an answer may get lost."""
    try:
        folder.create_json(name, {"holder": holder, "time": time.time()})
    except StoreError:
        if folder.read(name) is None:
            raise
    if not gcs.is_gcs(folder.path):
        # This service may let several hosts create one file. Then the last one's name stays.
        time.sleep(PAUSE)
    return _holds(folder, name, holder)


def _holds(folder: Folder, name: str, holder: str) -> bool:
    return holder.encode() in (folder.read(name) or b"")


def _sign(folder: Folder, holder: str) -> None:
    # If the service refuses all writes, the next shard will say so.
    with suppress(StoreError):
        folder.write_json(NAME, {"holder": holder, "time": time.time()})
