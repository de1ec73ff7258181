"""Fingerprints of input files. A store is found by what its inputs hold, so moving them costs no new store."""

import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from oneshape.collators.errors import DataError, StoreError
from oneshape.readers import storage
from oneshape.readers.storage import StorageOptions
from oneshape.store.bucket import CONCURRENT_REQUESTS, without_secrets
from oneshape.store.folder import Folder, fingerprint

CLOCK_GRAIN_NS = 2 * 10**9


class Signature(NamedTuple):
    """What changes whenever a file does. No tool can set the change time back, as it can the modification time."""

    size: int
    tag: str | None = None
    """What a URL's service says of its content, if that can be trusted."""
    modified: int = 0
    changed: int = 0
    inode: int = 0


def signatures(paths: Sequence[str], options: StorageOptions) -> dict[str, Signature]:
    """The signature of each of these files that is there."""
    urls = {path: storage.filesystem(path, options) for path in paths if storage.is_url(path)}
    for fs, _ in urls.values():
        fs.invalidate_cache()

    def look(path: str) -> Signature | None:
        try:
            if path in urls:
                fs, inner = urls[path]
                info = storage.retrying(path, lambda: fs.info(inner))
                return Signature(info["size"], _content_tag(path, info))
            status = os.stat(path)
            return Signature(status.st_size, None, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise _unreadable(path, error, options) from None

    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
        found = zip(paths, (threads.map if urls else map)(look, paths), strict=True)
        return {path: signature for path, signature in found if signature}


def digests(files: dict[str, Signature], options: StorageOptions, cache: Folder) -> dict[str, str]:
    """A digest of each file's content. Neither a URL with a tag nor a file that has not changed is read for it."""
    local = {path: signature for path, signature in files.items() if not storage.is_url(path)}
    found = _of_local_files(local, cache) if local else {}
    found |= {path: fingerprint([sign.size, sign.tag]) for path, sign in files.items() if sign.tag}
    return found | _read_all([path for path in files if path not in found], options)


def _content_tag(url: str, info: dict[str, Any]) -> str | None:
    tag = str(info.get("ETag") or info.get("etag") or info.get("blob_id") or "").strip('"')
    # S3 gives an MD5, or one of the parts' MD5s with their number.
    is_hash = re.fullmatch(r"[0-9a-f]{32,}(-\d+)?", tag) is not None
    if url.startswith(("http://", "https://")):
        # Most web servers make their tags of a size and a time, which two contents may share.
        return f"{storage.shown(url)} {tag}" if is_hash else None
    if md5 := info.get("md5Hash"):
        return md5
    # Any other tag of an object store names one version of one object.
    return tag if is_hash else f"{url} {version}" if (version := info.get("generation") or tag) else None


def _of_local_files(files: dict[str, Signature], cache: Folder) -> dict[str, str]:
    first = next(iter(files))
    # The inode keeps apart the notes of hosts that each have a copy under one path.
    notes, name = cache / "inputs", f"{fingerprint([os.fsencode(first).hex(), len(files), files[first].inode])}.json"
    try:
        known = (notes.read_json(name) or {}).get("files", {})
    except StoreError:
        known = {}
    now = time.time_ns()
    keys = {path: fingerprint([os.fsencode(path).hex(), str(list(sign))]) for path, sign in files.items()}
    found = {path: known[key] for path, key in keys.items() if key in known}
    found |= _read_all([path for path in files if path not in found], {})
    # A file written within the last tick of the clock could be written again and keep its signature.
    settled = {keys[path]: found[path] for path, sign in files.items() if now - sign.changed > CLOCK_GRAIN_NS}
    if not settled.keys() <= known.keys():
        # These notes only save time, so a cache that is mounted read-only still serves.
        with suppress(StoreError):
            notes.write_json(name, {"files": settled})
    return found


def _read_all(paths: list[str], options: StorageOptions) -> dict[str, str]:
    def digest_of(path: str) -> str:
        digest = xxhash.xxh3_128()
        try:
            with storage.open_file(path, options) as file:
                while data := file.read(2**20):
                    digest.update(data)
        except OSError as error:
            raise _unreadable(path, error, options) from None
        return digest.hexdigest()

    with ThreadPoolExecutor() as threads:
        return dict(zip(paths, threads.map(digest_of, paths), strict=True))


def _unreadable(path: str, error: OSError, options: StorageOptions) -> DataError:
    return DataError(f"cannot read {storage.shown(path)}: {without_secrets(error.strerror or error, options)}.")
