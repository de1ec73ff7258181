"""The folder of a store or a plan: files appear in it whole or not at all."""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TypeVar

import orjson
import xxhash
from filelock import FileLock, Timeout

from oneshape.core.errors import StoreError

FORMAT = 1
"""The version of stores and plans."""
MANIFEST = "manifest.json"

logger = logging.getLogger("oneshape")
Item = TypeVar("Item")
Result = TypeVar("Result")


def fingerprint(value: Any) -> str:
    """A short digest of a JSON value."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))[:24]


def sealed(value: dict[str, Any]) -> bytes:
    """A value as JSON, with the format version and a checksum."""
    value = {"format": FORMAT, **value}
    return orjson.dumps({**value, "checksum": fingerprint(value)}, option=orjson.OPT_SORT_KEYS)


@dataclass(frozen=True)
class Folder:
    """A folder that need not exist yet.

    Attributes:
        way_out: Ends the message when it cannot be written to.
        known_as: For a store that stands alone, its name in the cache where it was made. Its inputs may be gone.
        survey: Collects the stores and plans that are asked for below it. A missing one is then an error, and not made.
    """

    path: str
    way_out: str = field(
        default="set `cache` to another folder, and prepare again; finished shards are kept", repr=False, compare=False
    )
    known_as: str = field(default="", repr=False, compare=False, kw_only=True)
    survey: list["Folder"] | None = field(default=None, repr=False, compare=False, kw_only=True)
    remote: ClassVar[bool] = False

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=self.file(name), known_as="")

    @property
    def name(self) -> str:
        """The last part of its path, or what that once was. Checksums of payloads and names of plans depend on it."""
        return self.known_as or os.path.basename(self.path)

    def file(self, name: str) -> str:
        """The path of a file in it."""
        return os.path.join(self.path, name)

    def manifest(self, recipe: dict[str, Any], write: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The manifest of what a recipe makes. If there is none, `write` makes the files and returns what to record.

        The manifest is written last, so whoever finds one finds everything.
        """
        if self.survey is not None:
            self.survey.append(self)
        if (manifest := self.read_json(MANIFEST)) is None:
            if self.survey is not None:
                raise StoreError(f"it needs {self.path}, which is not prepared. Run `oneshape prepare` on it first.")
            with self.locked():
                if (manifest := self.read_json(MANIFEST)) is None:
                    manifest = write() | {"recipe": recipe}
                    self.write_json(MANIFEST, manifest)
        if fingerprint(manifest.get("recipe")) != fingerprint(recipe):
            raise self.damaged(MANIFEST, "it belongs in another folder")
        return manifest

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        """Writes a value with the format version and a checksum."""
        with self.writing(name) as path:
            Path(path).write_bytes(sealed(value))

    def read_json(self, name: str) -> dict[str, Any] | None:
        """What `write_json` wrote, or None if the file is not there."""
        return self._unsealed(name, self.read(name))

    def _unsealed(self, name: str, raw: bytes | None) -> dict[str, Any] | None:
        if raw is None:
            return None
        try:
            value = orjson.loads(raw)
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
        way_out = f"Delete {self.file(MANIFEST)} and prepare again; whatever is sound will be kept"
        if self.known_as:
            way_out = "Copy it again, or prepare the store anew from its inputs"
        return StoreError(f"{self.file(name)} is damaged: {finding}. {way_out}.")

    def resized(self, name: str, found: int | None, size: int) -> StoreError:
        """The error for a file that has `found` bytes, or is missing."""
        return self.damaged(name, "it is missing" if found is None else f"it has {found:,} bytes, expected {size:,}")

    # An object store does the rest in its own way.

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Calls a function that reads from here for each item, side by side if reading means waiting."""
        return [function(item) for item in items]

    def names(self) -> list[str]:
        """What is in it."""
        with self._reading(""), suppress(FileNotFoundError):
            return sorted(os.listdir(self.path))
        return []

    def sizes(self) -> dict[str, int]:
        """The bytes of every file below it, by its path from here."""
        found = {}
        for folder, _, names in os.walk(self.path):
            for path in (os.path.join(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    found[os.path.relpath(path, self.path)] = os.lstat(path).st_size
        return found

    def is_locked(self) -> bool:
        """Whether some process is writing here."""
        if not os.path.exists(self.file(".lock")):
            return False
        try:
            with FileLock(self.file(".lock"), timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def delete(self) -> None:
        """Deletes it with all that it holds. The manifest goes first, so that what is left never counts as whole."""
        if os.path.islink(self.path):
            raise StoreError(f"{self.path} is a link, and what it leads to is left alone. Remove it yourself.")
        self.remove(MANIFEST)
        with self._reporting():
            shutil.rmtree(self.path)

    def read(self, name: str) -> bytes | None:
        """A whole file, or None if it is not there."""
        with self._reading(name), suppress(FileNotFoundError, NotADirectoryError):
            return Path(self.file(name)).read_bytes()
        return None

    def read_range(self, name: str, size: int, start: int, stop: int) -> bytes:
        """Some bytes of a file that must have `size` in all."""
        with self.opened(name, size) as file:
            file.seek(start)
            return file.read(stop - start)

    def version(self, name: str) -> str:
        """In an object store, what changes whenever a file is written again, even with the same bytes."""
        return ""

    def require(self, name: str, size: int) -> None:
        """Raises unless the file is there and has this size."""
        self.read_range(name, size, 0, 0)

    @contextmanager
    def opened(self, name: str, size: int) -> Iterator[BinaryIO]:
        """A local file that must have this size."""
        with self._reading(name):
            try:
                with open(self.file(name), "rb") as file:
                    if (found := os.fstat(file.fileno()).st_size) != size:
                        raise self.resized(name, found, size)
                    yield file
            except FileNotFoundError:
                raise self.resized(name, None, size) from None

    def accepts_files(self) -> bool:
        """Tries. It is False for a disk that is mounted read-only, as one that many hosts share often is."""
        try:
            os.makedirs(self.path, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError:
            return False
        return True

    @contextmanager
    def writing(self, name: str) -> Iterator[str]:
        """Gives a local path to write to. On success, that file becomes `name`, safely on disk."""
        partial = self.file(f".{name}.{uuid.uuid4().hex}.partial")
        try:
            with self._reporting():
                os.makedirs(self.path, exist_ok=True)
                yield partial
                with open(partial, "rb") as written:
                    os.fsync(written.fileno())
                os.replace(partial, self.file(name))
        finally:
            with suppress(OSError):
                os.remove(partial)

    def create_json(self, name: str, value: dict[str, Any]) -> None:
        """Like `write_json`, but it may leave a file that is there, since an object takes only one write a second."""
        self.write_json(name, value)

    def remove(self, name: str) -> None:
        """Deletes a file if it is there."""
        with self._reporting():
            Path(self.file(name)).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes and hosts from writing here, and clears away what a killed one left unfinished."""
        with self._reporting():
            os.makedirs(self.path, exist_ok=True)
            lock = FileLock(self.file(".lock"))
            try:
                lock.acquire(timeout=10)
            except Timeout:
                logger.warning("Waiting for another process, which is preparing %s.", self.path)
                lock.acquire()
        with ExitStack() as leaving:
            leaving.callback(lock.release)
            # Hosts that only waited pass through one by one, so they are spared a listing of the folder.
            if not os.path.exists(self.file(MANIFEST)):
                self._remove_unfinished()
                leaving.callback(self._remove_unfinished)
            yield

    def _remove_unfinished(self) -> None:
        for name in self.names():
            if name.endswith(".partial"):
                self.remove(name)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot write to {self.path}: {error.strerror or error}. Make room there, check its permissions or "
                f"{self.way_out}."
            ) from error

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot read {self.file(name)}: {error.strerror or error}. Check the path and its permissions."
            ) from error


@contextmanager
def using_temporary_files() -> Iterator[None]:
    """Reports a failure to write to the system's temporary folder, which may be another disk than the cache's."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot write a temporary file to {tempfile.tempdir or 'any folder'}: {error.strerror or error}. Make "
            "room there or set TMPDIR to another folder, and try again; finished shards are kept."
        ) from error
