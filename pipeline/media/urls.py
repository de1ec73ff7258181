"""Fetches the URLs that records name, as far as `fetch_urls` allows."""

import http.client
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from oneshape.core.errors import DataError
from oneshape.fs import storage

_TIMEOUT = 30
_WEB = ("http://", "https://")


def fetch(url: str, allowed: bool | tuple[str, ...], limit: int, options: storage.StorageOptions) -> bytes:
    """Up to `limit` bytes. No web server gets `options`, which may hold the credentials of the source's own."""
    _require_allowed(url, allowed)
    if not url.lower().startswith(_WEB):
        return read_stored(url, limit, options)
    opener = urllib.request.build_opener(_CheckedRedirects(allowed))
    try:
        with opener.open(urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=_TIMEOUT) as response:
            data = response.read(limit)
            if len(data) < limit and response.length:
                raise http.client.IncompleteRead(data, response.length)
            return data
    except DataError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise DataError(f"cannot fetch it ({error}). Correct the URL, or remove the record.") from None


def read_stored(url: str, limit: int, options: storage.StorageOptions) -> bytes:
    """Up to `limit` bytes of a file that fsspec reaches."""
    try:
        size = storage.size(url, options)
        if size is None:
            raise DataError("found a folder, expected a file. Correct the path.")
        return storage.read_head(url, options, size, min(size, limit))
    except FileNotFoundError:
        raise DataError("there is no such file. Correct the path, or set media_root to where paths start.") from None
    except OSError as error:
        raise DataError(f"cannot read it ({error}). Check the path and `storage_options`.") from None


def climbs(path: str) -> bool:
    """Whether a server or fsspec could read a URL's path as leading elsewhere: by `..`, or by chaining with `::`."""
    return "::" in path or ".." in urllib.parse.unquote(path).replace("\\", "/").split("/")


def _require_allowed(url: str, allowed: bool | tuple[str, ...]) -> None:
    if isinstance(allowed, bool):
        if allowed and url.lower().startswith(_WEB):
            return
    elif not climbs(url) and any(url.startswith(prefix.rstrip("/") + "/") for prefix in allowed):
        return
    raise DataError(
        f"{storage.shown(url)} is a URL that the source may not fetch. If you trust the records, set fetch_urls to "
        "true for any web address, or to a list of the URLs below which their files lie."
    )


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, allowed: bool | tuple[str, ...]) -> None:
        self._allowed = allowed

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        try:
            _require_allowed(newurl, self._allowed)
        except DataError:
            fp.close()
            raise
        return super().redirect_request(req, fp, code, msg, headers, newurl)
