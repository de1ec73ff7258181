"""Fingerprints of input files. A store is found by what its inputs hold, so moving them costs no new store."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import xxhash

from oneshape.collators.errors import DataError, StoreError
from oneshape.store.folder import Folder, fingerprint

_CLOCK_GRAIN_NS = 2 * 10**9


def signature(path: str) -> list[int]:
    """What changes whenever a file does. No tool can set the change time back, as it can the modification time."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def digests(paths: Sequence[str], cache: Folder) -> list[str]:
    """The digest of each file's bytes. One that has not changed since the last call is not read again."""
    notes, name = cache / "inputs", f"{fingerprint([os.fsencode(paths[0]).hex(), len(paths)])}.json"
    try:
        known = (notes.read_json(name) or {}).get("files", {})
    except StoreError:
        known = {}
    now = time.time_ns()
    signatures = [signature(path) for path in paths]
    keys = [fingerprint([os.fsencode(path).hex(), str(sign)]) for path, sign in zip(paths, signatures, strict=True)]
    unknown = {key: path for key, path in zip(keys, paths, strict=True) if key not in known}
    with ThreadPoolExecutor() as threads:
        found = known | dict(zip(unknown, threads.map(_digest, unknown.values()), strict=True))
    # A file written within the last tick of the clock could be written again and keep its signature.
    settled = {key: found[key] for key, sign in zip(keys, signatures, strict=True) if now - sign[2] > _CLOCK_GRAIN_NS}
    if not settled.keys() <= known.keys():
        # These notes only save time, so a cache that is mounted read-only still serves.
        with suppress(StoreError):
            notes.write_json(name, {"files": settled})
    return [found[key] for key in keys]


def _digest(path: str) -> str:
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb") as file:
            while data := file.read(2**20):
                digest.update(data)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()
