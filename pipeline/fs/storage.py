"""Opens and lists files, on this machine or at a URL. Nothing else in the readers knows the difference."""

import errno
import glob
import io
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from oneshape.core.errors import ConfigError, DataError
from oneshape.core.printable import one_line
from oneshape.fs import gcs

T = TypeVar("T")
StorageOptions = Mapping[str, Any]
Info = Mapping[str, Any]
"""What fsspec says of a URL: its `type`, its `size` and whatever else its service keeps."""

CONCURRENT_REQUESTS = 64
RETRY_WAITS = (0.2, 1.0, 3.0, 8.0)
"""Seconds before each further try of a request that failed."""
_BLOCK = 2**22
_LARGEST_UNRANGED = 2**26
_FEW = 3
_PACKAGES = {"gs": "'oneshape[gcs]'", "gcs": "'oneshape[gcs]'", "s3": "s3fs", "http": "aiohttp", "https": "aiohttp"}


def is_url(path: str) -> bool:
    """Whether fsspec is needed to reach it."""
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path) is not None


def shown(path: str) -> str:
    """A path, a chain of URLs or a list of paths as one line, without passwords, queries and fragments."""
    if "://" in path:
        path = "".join(map(_without_credentials, re.split(r"(, |::(?=[A-Za-z][\w+.-]*:[:/]))", path)))
    return one_line(path)


def without_secrets(message: object, options: Any) -> str:
    """A library's message, less the secrets of its URLs and the values of `storage_options` that it quotes."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda url: shown(url[0]), str(message))
    if isinstance(options, Mapping | list | tuple):
        for value in options.values() if isinstance(options, Mapping) else options:
            text = without_secrets(text, value)
    elif isinstance(options, str) and len(options) > 4:
        text = text.replace(options, "...")
    return text


def unreadable(path: str, error: OSError, options: StorageOptions) -> DataError:
    """The error for an input that the disk or the service does not give."""
    return DataError(f"cannot read {shown(path)}: {without_secrets(error.strerror or error, options)}.")


def is_pattern(path: str) -> bool:
    """Whether it has wildcards. A web server cannot be listed, so its addresses have none."""
    return not _is_web(path) and any(character in shown(path) for character in "*?[")


def filesystem(url: str, options: StorageOptions) -> tuple[Any, str]:
    """The fsspec filesystem of a URL, and the path within it."""
    import fsspec

    if _is_web(url):
        # A range of a body that the server compresses on the way is no range of the file.
        options = {**options, "headers": {"Accept-Encoding": "identity", **options.get("headers", {})}}
    try:
        return gcs.filesystem(url, options) if gcs.is_gcs(url) else fsspec.url_to_fs(url, **options)
    except ImportError as error:
        package = _PACKAGES.get(url.partition(":")[0])
        way_out = f"Run `pip install {package}`." if package else str(error)
        raise ConfigError(f"{shown(url)} needs a package that is not installed. {way_out}") from None
    except (TypeError, ValueError) as error:
        reason = without_secrets(error, {})
        raise ConfigError(f"cannot open {shown(url)}: {reason}. Check the URL and `storage_options`.") from None


def retrying(url: str, request: Callable[[], T]) -> T:
    """Repeats a request while its failure may pass. Each filesystem has errors of its own; all become OSError."""
    waits = iter(RETRY_WAITS)
    while True:
        try:
            return request()
        except ConfigError:
            raise
        except Exception as error:
            if gcs.is_gcs(url) and (refusal := gcs.refusal(error)):
                raise PermissionError(refusal) from None
            # fsspec calls a web address missing whatever the reason was, which it keeps as the cause.
            cause = error.__cause__ or error if _is_web(url) else error
            status = getattr(cause, "status", None) or getattr(cause, "code", None)
            if isinstance(cause, FileNotFoundError) or status == 404:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
            refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
            wait = None if refused or isinstance(cause, PermissionError | TypeError) else next(waits, None)
            if wait is None:
                reason = f"HTTP status {status}" if status and _is_web(url) else str(cause) or type(cause).__name__
                raise OSError(
                    f"{without_secrets(reason.replace(url, shown(url)), {})}. Check the URL and `storage_options`"
                ) from None
            time.sleep(wait)


def size(path: str, options: StorageOptions) -> int | None:
    """A file's bytes, or None for a folder. Raises FileNotFoundError where there is neither."""
    if not is_url(path):
        if os.path.isdir(path):
            return None
        found = os.stat(path).st_size
        if not os.path.isfile(path):
            raise OSError("it is a pipe or a device, which cannot be read twice. Save its output to a file")
        return found
    return size_in(_info(path, options))


def size_in(info: Info | None) -> int | None:
    """Like `size`, from what `infos` has found."""
    if info is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if info["type"] == "directory":
        return None
    if info["size"] is None:
        raise OSError("the server does not tell its size. Download it, and name the copy")
    return int(info["size"])


def infos(urls: Iterable[str], options: StorageOptions) -> dict[str, Info | None]:
    """What the services now say of these URLs, or None where there is nothing. Many objects are found by listing."""

    def ask(url: str) -> Info | None:
        try:
            return _info(url, options)
        except OSError as error:
            raise unreadable(url, error, options) from None

    urls = list(dict.fromkeys(urls))
    found = _listed(urls, options)
    rest = [url for url in urls if url not in found]
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
        return found | dict(zip(rest, threads.map(ask, rest), strict=True))


def identity(path: str, options: StorageOptions) -> Hashable:
    """What all spellings of a file's path, and all links to it, have in common."""
    if is_url(path):
        fs, path = filesystem(path, options)
        if not getattr(fs, "local_file", False):
            return type(fs).__name__, path
    status = os.stat(path)
    # Some mounted filesystems number no file.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def walk(folder: str, options: StorageOptions) -> dict[str, Info | None]:
    """The files below a folder, but for those in hidden folders, each with its info if the listing has all of that."""
    if not is_url(folder):
        return dict.fromkeys(_walk_local(folder, ()))
    fs, inner = filesystem(folder, options)
    inner = inner.rstrip("/")
    found = retrying(folder, lambda: fs.find(inner, detail=True))
    below = {name[len(inner) :]: _if_whole(folder, info) for name, info in found.items() if not name.endswith("/")}
    return {folder.rstrip("/") + name: info for name, info in below.items() if "/." not in name.rpartition("/")[0]}


def matches(pattern: str, options: StorageOptions) -> dict[str, Info | None]:
    """Like `walk`, for the files that a pattern matches and those below the folders that it matches."""
    found: dict[str, Info | None] = {}
    if is_url(pattern):
        fs, inner = filesystem(pattern, options)
        fs.invalidate_cache()
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        skipped = len(inner.rstrip("/")) - len(pattern.rstrip("/")) + len(fixed)
        for name, info in retrying(pattern, lambda: fs.glob(inner, detail=True)).items():
            # As in a shell, a wildcard does not stand for a leading dot.
            if name[skipped:].count("/.") <= pattern[len(fixed) :].count("/."):
                url = fixed + name[skipped:]
                found |= walk(url, options) if info["type"] == "directory" else {url: _if_whole(url, info)}
    else:
        for name in map(os.path.normpath, glob.glob(pattern, recursive=True)):
            found |= walk(name, options) if os.path.isdir(name) else {name: None}
    return found


def open_file(path: str, options: StorageOptions, known_size: int | None = None) -> BinaryIO:
    """A file to read and to seek in. Of a URL, only the blocks that are read are fetched."""
    if not is_url(path):
        return open(path, "rb", buffering=2**16)
    length = size(path, options) if known_size is None else known_size
    return io.BufferedReader(_Ranges(path, length or 0, options), _BLOCK)


def read_head(path: str, options: StorageOptions, known_size: int, count: int) -> bytes:
    """The first bytes of a file, without reading ahead."""
    return read_range(path, options, known_size, 0, count)


def read_range(path: str, options: StorageOptions, known_size: int, start: int, stop: int) -> bytes:
    """Some bytes of a file, without reading ahead."""
    with _Ranges(path, known_size, options) if is_url(path) else open(path, "rb") as file:
        if start:
            file.seek(start)
        return file.read(stop - start)


@contextmanager
def local_copy(path: str, options: StorageOptions, known_size: int, ranges: Iterable[tuple[int, int]]) -> Iterator[str]:
    """A local path, for a library that takes nothing else. Of a URL it has only these ranges, and holes between."""
    if not is_url(path):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="oneshape-") as copy, _Ranges(path, known_size, options) as file:
        copy.truncate(known_size)
        for start, stop in ranges:
            copy.seek(file.seek(start))
            for at in range(start, stop, 8 * _BLOCK):
                copy.write(file.read(min(8 * _BLOCK, stop - at)))
        copy.flush()
        yield copy.name


def _is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def _without_credentials(url: str) -> str:
    """Outside the web, `?` may be a wildcard, `#` a part of a name, and what precedes `@` the name of a container."""
    before, mark, rest = url.partition("://")
    web = before.lower().endswith(("http", "https"))
    # A password may hold a slash, as the keys of S3 do, but a port is no password.
    rest = re.sub(r"^[^/:?\[]*:(?!\d+(?:[/?#]|$))[^@]*(?:@[^/@?]*)*@", "", rest)
    return before + mark + re.sub(r"(?s)^[^/?]*@|[?#].*" if web else r"(?s)[?#][\w.%-]+=.*", "", rest)


def _info(url: str, options: StorageOptions) -> Info | None:
    fs, inner = filesystem(url, options)
    fs.invalidate_cache()
    with suppress(FileNotFoundError):
        return retrying(url, lambda: gcs.info(fs, inner) if gcs.is_gcs(url) else fs.info(inner))
    return None


def _if_whole(url: str, info: Info) -> Info | None:
    """Other filesystems may list a file without its content tag."""
    return info if gcs.is_gcs(url) or url.startswith(("s3://", "s3a://")) else None


def _listed(urls: list[str], options: StorageOptions) -> dict[str, Info | None]:
    """As much of `infos` as the listings of Cloud Storage give cheaply."""
    names = defaultdict(list)
    for url in filter(gcs.is_gcs, urls):
        # Either mark may name a generation.
        if match := re.fullmatch(r"(\w+://[^/]+)/([^#?]*[^#?/])", url):
            names[match[1]].append(match[2])
    found: dict[str, Info | None] = {}
    for root in (root for root in names if len(names[root]) > _FEW):
        try:
            answers = retrying(root, partial(gcs.listed, *filesystem(root, options), names[root]))
        except (PermissionError, FileNotFoundError):
            # Some may read objects who may not list them.
            continue
        except OSError as error:
            raise unreadable(root, error, options) from None
        found |= {f"{root}/{name}": info for name, info in answers.items()}
    return found


def _walk_local(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """Follows links, except one that leads back to a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if not entry.is_dir():
            yield entry.path
        elif not entry.name.startswith("."):
            yield from _walk_local(entry.path, (*above, real))


class _Ranges(io.RawIOBase):
    """Each read is one request for a range, so a failed one can be repeated without losing the place."""

    def __init__(self, url: str, length: int, options: StorageOptions) -> None:
        self._url, self._length, self._at = url, length, 0
        self._fs, self._path = filesystem(url, gcs.as_stored(options) if gcs.is_gcs(url) else options)
        self._whole: bytes | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._length)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, end = self._at, min(self._at + len(buffer), self._length)
        if start >= end:
            return 0
        if self._whole is None:
            data = retrying(self._url, lambda: self._fetch(start, end))
            if len(data) > end - start:
                if len(data) > _LARGEST_UNRANGED:
                    raise OSError("the server sends no parts of files. Download it, and name the copy")
                self._whole = data
        buffer[: end - start] = data if self._whole is None else self._whole[start:end]
        self._at = end
        return end - start

    def _fetch(self, start: int, end: int) -> bytes:
        data = self._fs.cat_file(self._path, start=start, end=end)
        if len(data) not in (end - start, self._length):
            raise OSError(f"asked for {end - start:,} bytes and got {len(data):,}")
        return data
