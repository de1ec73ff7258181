"""The folder of a store or a plan: files appear in it whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import xxhash
from filelock import FileLock

from oneshape.collators.errors import StoreError

FORMAT = 1
"""The version of stores and plans."""


def fingerprint(value: Any) -> str:
    """A short digest of a JSON value."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))[:24]


@dataclass(frozen=True)
class Folder:
    """A folder that need not exist yet."""

    path: str

    @classmethod
    def at(cls, path: str, base: str, storage_options: dict[str, Any]) -> "Folder":
        """The folder that a configuration names, relative to `base`."""
        return cls(os.path.normpath(os.path.join(base, os.path.expanduser(path))))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.file(name))

    @property
    def writable(self) -> bool:
        """False for a disk that is mounted read-only, as one that many hosts share often is."""
        return os.access(self.path, os.W_OK)

    def file(self, name: str) -> str:
        """The path of a file in it."""
        return os.path.join(self.path, name)

    @contextmanager
    def writing(self, name: str) -> Iterator[str]:
        """Gives a local path to write to. On success, that file becomes `name`, safely on disk."""
        partial = self.file(f".{name}.{uuid.uuid4().hex}.partial")
        try:
            with self.reporting():
                os.makedirs(self.path, exist_ok=True)
                yield partial
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
                os.replace(partial, self.file(name))
        finally:
            with suppress(OSError):
                os.remove(partial)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes and hosts from writing here, and clears away what a killed one left unfinished."""
        with self.reporting():
            os.makedirs(self.path, exist_ok=True)
            lock = FileLock(self.file(".lock"))
            lock.acquire()
        try:
            self.remove(".*.partial")
            yield
        finally:
            lock.release()

    def remove(self, pattern: str) -> None:
        """Deletes the files that match a glob."""
        for path in Path(self.path).glob(pattern):
            path.unlink(missing_ok=True)

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        """Writes a value with the format version and a checksum."""
        value = {"format": FORMAT, **value}
        with self.writing(name) as path:
            Path(path).write_bytes(orjson.dumps({**value, "checksum": fingerprint(value)}, option=orjson.OPT_SORT_KEYS))

    def read_json(self, name: str) -> dict[str, Any] | None:
        """What `write_json` wrote, or None if the file is not there."""
        try:
            value = orjson.loads(Path(self.file(name)).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except orjson.JSONDecodeError:
            raise self.damaged(name, "it is not JSON") from None
        if not isinstance(value, dict) or value.pop("checksum", None) != fingerprint(value):
            raise self.damaged(name, "its checksum does not match")
        if value["format"] > FORMAT:
            raise StoreError(
                f"{self.file(name)} has format {value['format']}, but this version reads {FORMAT}. Upgrade oneshape."
            )
        return value

    def damaged(self, name: str, finding: str) -> StoreError:
        """The error for a file that is not as it was written."""
        return StoreError(
            f"{self.file(name)} is damaged: {finding}. Delete {self.file('manifest.json')} and prepare again; "
            "whatever is sound will be kept."
        )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turns a failure to write, such as a full disk, into a StoreError."""
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot write to {self.path}: {error.strerror or error}. Make room there or set `cache` to another "
                "folder, and prepare again; finished shards are kept."
            ) from error
