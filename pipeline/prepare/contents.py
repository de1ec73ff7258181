"""Fingerprints of input files. A store is found by what its inputs hold, so moving them costs no new store."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from oneshape import readers
from oneshape.config.files import ReadOptions
from oneshape.core.errors import StoreError
from oneshape.fs import gcs, storage
from oneshape.fs.folder import Folder, fingerprint
from oneshape.fs.storage import Info, StorageOptions
from oneshape.prepare.transform import Sieve, Transform
from oneshape.readers.chunk import InputFile

CLOCK_GRAIN_NS = 2 * 10**9
MOUNT_TABLE = "/proc/self/mountinfo"
_CHUNK = 2**24
_SAMPLED = 100


class Signature(NamedTuple):
    """What changes whenever a file does. No tool can set the change time back, as it can the modification time."""

    size: int
    tag: str | None = None
    """What a URL's service says of its content, if that can be trusted."""
    modified: int = 0
    changed: int = 0
    inode: int = 0
    checksum: str | None = None
    """The CRC32C of an object that has no MD5, such as a composite one. Its `tag` names only its version."""


class Note:
    """Spares reading unchanged inputs again. It only saves time, so damage or a read-only cache is no error."""

    def __init__(self, folder: Folder, key: Any) -> None:
        self._folder, self._name = folder, f"{fingerprint(key)}.json"
        try:
            found = folder.read_json(self._name)
        except StoreError:
            found = {}
        self.value: dict[str, Any] = found or {}
        self._is_new = found is None

    def write(self, value: dict[str, Any]) -> None:
        """Of hosts that start together and write the same new note, one does and the others do not queue up."""
        with suppress(StoreError):
            (self._folder.create_json if self._is_new else self._folder.write_json)(self._name, value)


def signatures(
    paths: Sequence[str], options: StorageOptions, listed: Mapping[str, Info | None] | None = None
) -> dict[str, Signature]:
    """The signature of each of these files that is there. `listed` has what a listing has just said of some URLs."""
    infos = dict(listed or {})
    infos |= storage.infos((path for path in paths if storage.is_url(path) and path not in infos), options)
    mounts = _fuse_mounts()

    def look(path: str) -> Signature | None:
        if storage.is_url(path):
            return _of_url(path, info) if (info := infos[path]) else None
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise storage.unreadable(path, error, options) from None
        # FUSE numbers the inodes anew at each mount, and Cloud Storage FUSE keeps no change time.
        kind = mounts.get(status.st_dev)
        changed = status.st_mtime_ns if kind == "fuse.gcsfuse" else status.st_ctime_ns
        return Signature(status.st_size, None, status.st_mtime_ns, changed, 0 if kind else status.st_ino)

    return {path: signature for path in paths if (signature := look(path))}


def digests(files: dict[str, Signature], options: StorageOptions, cache: Folder) -> dict[str, str]:
    """A digest of each file's content. Neither a URL with a tag nor a file that has not changed is read for it."""
    local = {path: signature for path, signature in files.items() if not storage.is_url(path)}
    found = _of_local_files(local, cache) if local else {}
    found |= {path: fingerprint([sign.size, sign.tag]) for path, sign in files.items() if sign.tag}
    found |= {path: fingerprint([sign.size, "crc32c", sign.checksum]) for path, sign in files.items() if sign.checksum}
    return found | _read_all([path for path in files if path not in found], options)


def referenced_digest(
    files: Sequence[InputFile],
    options: ReadOptions,
    referenced_files: Callable[[dict[str, Any], str], Sequence[str]],
    cache: Folder,
    key: Any,
    transform: Transform | None = None,
) -> tuple[str, int]:
    """A digest of the files that the records name, and their bytes. `key` is all that decides which those are."""
    note = Note(cache / "references", [key, [file.path for file in files]])
    if (paths := note.value.get("paths")) is None:
        found: dict[str, None] = {}
        for file in files:
            for chunk in readers.chunks(file, options, _CHUNK):
                for _, record in Sieve(transform, options.where)(chunk):
                    if isinstance(record, dict):
                        found |= dict.fromkeys(referenced_files(record, file.path))
        paths = [path.removeprefix("file://") for path in found]
        note.write(
            {"paths": paths} if all(storage.shown(path) == path for path in paths if storage.is_url(path)) else {}
        )
    present = signatures(
        [path for path in paths if storage.is_url(path) or os.path.isfile(path)], options.storage_options
    )
    known = digests(present, options.storage_options, cache)
    digest = fingerprint([known.get(path) for path in paths])
    sample = [storage.shown(path) for path in list(present)[:: len(present) // _SAMPLED + 1]]
    if (note := Note(cache / "references", digest)).value.get("sample") != sample:
        note.write({"sample": sample})
    return digest, sum(file.size for file in present.values())


def referenced_sample(cache: Folder, digest: str) -> list[str] | None:
    """Some of the files for which `referenced_digest` gave this, if they are noted."""
    return Note(cache / "references", digest).value.get("sample")


def _fuse_mounts() -> dict[int, str]:
    """The type of each device that is mounted through FUSE. On GKE, that of a bucket is plain `fuse`."""
    try:
        table = Path(MOUNT_TABLE).read_text(errors="replace")
    except OSError:
        return {}
    found = re.findall(r"^\d+ \d+ (\d+):(\d+) .* - (fuse(?:\.\S+)?) ", table, re.MULTILINE)
    return {os.makedev(int(major), int(minor)): kind for major, minor, kind in found}


def _of_url(url: str, info: Info) -> Signature:
    by_checksum = gcs.is_gcs(url) and not info.get("md5Hash") and not gcs.is_unfinalized(info)
    return Signature(info["size"], _content_tag(url, info), checksum=info.get("crc32c") if by_checksum else None)


def _content_tag(url: str, info: Info) -> str | None:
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
    note = Note(cache / "inputs", [os.fsencode(first).hex(), len(files), files[first].inode])
    known = note.value.get("files", {})
    now = time.time_ns()
    keys = {path: fingerprint([os.fsencode(path).hex(), str(list(sign[:5]))]) for path, sign in files.items()}
    found = {path: known[key] for path, key in keys.items() if key in known}
    found |= _read_all([path for path in files if path not in found], {})
    # A file written within the last tick of the clock could be written again and keep its signature.
    settled = {keys[path]: found[path] for path, sign in files.items() if now - sign.changed > CLOCK_GRAIN_NS}
    if not settled.keys() <= known.keys():
        note.write({"files": settled})
    return found


def _read_all(paths: list[str], options: StorageOptions) -> dict[str, str]:
    def digest_of(path: str) -> str:
        try:
            with storage.open_file(path, options) as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
        except OSError as error:
            raise storage.unreadable(path, error, options) from None

    with ThreadPoolExecutor() as threads:
        return dict(zip(paths, threads.map(digest_of, paths), strict=True))
