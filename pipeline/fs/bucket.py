"""A folder in an object store, such as gs://bucket/cache."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from oneshape.core.errors import ConfigError, StoreError
from oneshape.fs import gcs, storage
from oneshape.fs.folder import MANIFEST, Folder, Item, Result, sealed, using_temporary_files
from oneshape.fs.lease import NAME as LEASE
from oneshape.fs.lease import leased
from oneshape.fs.storage import CONCURRENT_REQUESTS, is_url, without_secrets

_connections: dict[tuple[int, str, str], tuple[Any, str]] = {}


@dataclass(frozen=True)
class BucketFolder(Folder):
    """`options` go to fsspec. They may be secret, so they stay out of files, messages and `repr`."""

    options: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    remote: ClassVar[bool] = True

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        items = list(items)
        if len(items) < 2:
            return super().each(function, items)
        self._connection()
        # Threads are cheap beside a request, and a pool that was kept would survive neither a fork nor nested calls.
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
            return list(threads.map(function, items))

    def names(self) -> list[str]:
        found = self._ask("", lambda fs, path: fs.ls(path.rstrip("/"), detail=False))
        return sorted(os.path.basename(path) for path in found or ())

    def sizes(self) -> dict[str, int]:
        inner = self._connection()[1].strip("/")
        found = self._ask("", lambda fs, path: fs.find(path.rstrip("/"), detail=True)) or {}
        return {path.strip("/").removeprefix(f"{inner}/"): info["size"] for path, info in found.items()}

    def is_locked(self) -> bool:
        return self.read(LEASE) is not None

    def delete(self) -> None:
        self.remove(MANIFEST)
        self.each(self.remove, self.sizes())

    def read(self, name: str) -> bytes | None:
        return self._ask(name, lambda fs, path: fs.cat_file(path))

    def read_json(self, name: str) -> dict[str, Any] | None:
        raw = self.read(name)
        with suppress(StoreError):
            return self._unsealed(name, raw)
        # A zonal bucket shows an object while it is being written, and keeps the part that a killed writer left.
        if gcs.is_unfinalized(self._ask(name, self._info) or {}):
            return None
        return super().read_json(name)

    def read_range(self, name: str, size: int, start: int, stop: int) -> bytes:
        def fetch(fs: Any, path: str) -> bytes | int:
            try:
                # A filesystem that is not asynchronous reads megabytes ahead unless it is told not to.
                data = fs.cat_file(path, start=start, end=stop, **({} if fs.async_impl else {"cache_type": "none"}))
                if len(data) != stop - start:
                    raise OSError(f"asked for {stop - start:,} bytes and got {len(data):,}")
            except Exception:
                # Asking again will not help if the file is too short.
                if (found := self._info(fs, path)["size"]) != size:
                    return found
                raise
            return data

        if not isinstance(found := self._ask(name, fetch), bytes):
            raise self.resized(name, found, size)
        return found

    def version(self, name: str) -> str:
        def ask(fs: Any, path: str) -> str:
            info = self._info(fs, path)
            return str(info.get("generation") or (info.get("ETag"), info.get("LastModified") or fs.ukey(path)))

        return self._ask(name, ask) or ""

    def require(self, name: str, size: int) -> None:
        if (found := self._ask(name, lambda fs, path: self._info(fs, path)["size"])) != size:
            raise self.resized(name, found, size)

    def accepts_files(self) -> bool:
        name = f".{uuid.uuid4().hex}"
        try:
            self.write_json(name, {})
        except StoreError:
            return False
        with suppress(StoreError):
            self.remove(name)
        return True

    @contextmanager
    def writing(self, name: str) -> Iterator[str]:
        with using_temporary_files(), tempfile.NamedTemporaryFile(prefix="oneshape-") as local:
            yield local.name
            with self._reporting():
                self._request(name, lambda fs, path: self._writer(fs).put_file(local.name, path))

    def create_json(self, name: str, value: dict[str, Any]) -> None:
        def create(fs: Any, path: str) -> None:
            try:
                self._writer(fs).pipe_file(path, sealed(value), mode="create")
            except FileExistsError:
                pass
            except Exception:
                if gcs.is_gcs(self.path):
                    raise
                # Not every filesystem knows this mode, nor every service that speaks S3.
                if not fs.exists(path):
                    fs.pipe_file(path, sealed(value))

        with self._reporting():
            self._request(name, create)

    def remove(self, name: str) -> None:
        with self._reporting(), suppress(FileNotFoundError):
            self._request(name, lambda fs, path: fs.rm_file(path))

    def locked(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return leased(self)

    def _ask(self, name: str, request: Callable[[Any, str], Result]) -> Result | None:
        """The answer to a request that only reads, or None if the file is not there."""
        try:
            return self._request(name, request)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read {self.file(name)}: {without_secrets(error, self.options)}.") from None

    def _request(self, name: str, request: Callable[[Any, str], Result]) -> Result:
        fs, inner = self._connection()

        def afresh() -> Result:
            # fsspec remembers listings, but other hosts write here too.
            fs.invalidate_cache()
            return request(fs, f"{inner}/{name}")

        return storage.retrying(self.file(name), afresh)

    def _info(self, fs: Any, path: str) -> storage.Info:
        return gcs.info(fs, path) if gcs.is_gcs(self.path) else fs.info(path)

    def _writer(self, fs: Any) -> Any:
        return gcs.writer(self.path, self.options) if gcs.is_gcs(self.path) else fs

    def _connection(self) -> tuple[Any, str]:
        """The filesystem and the path within it. Threads share one, but a forked process must not."""
        key = os.getpid(), self.path, repr(self.options)
        if key not in _connections:
            options = self.options
            if self.path.startswith("s3"):
                # By default, no more than ten requests are under way.
                pool = {"max_pool_connections": CONCURRENT_REQUESTS, **options.get("config_kwargs", {})}
                options = {**options, "config_kwargs": pool}
            try:
                _connections[key] = storage.filesystem(self.path, options)
            except ConfigError as error:
                raise ConfigError(without_secrets(error, self.options)) from None
        return _connections[key]

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            reason = "there is no such bucket. Create it" if missing else without_secrets(error, self.options)
            raise StoreError(f"cannot write to {self.path}: {reason}, or {self.way_out}.") from None


def folder_at(path: str, base: str, storage_options: dict[str, Any]) -> Folder:
    """The folder that a configuration names: a URL, or a path relative to `base`."""
    path = path.removeprefix("file://")
    if is_url(path):
        return BucketFolder(path.rstrip("/"), options=storage_options)
    return Folder(os.path.normpath(os.path.join(base, os.path.expanduser(path))))
