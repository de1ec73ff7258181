"""Where Cloud Storage and gcsfs differ from the other filesystems of fsspec."""

import bisect
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from oneshape.core.errors import ConfigError

_LEAST_PER_PAGE = 20
"""A listing goes on while its pages answer for this many names each. Otherwise, asking for each name is quicker."""
_FOLDER = {"type": "directory", "size": 0}
_ROLES = "Reading needs the role roles/storage.objectViewer on the bucket, and preparing roles/storage.objectUser"

# A forked process keeps its parent's clients without using them, as freeing one can close the parent's connections.
_clients: dict[tuple[int, bool, str], Any] = {}
_zonal: dict[tuple[str, str], bool] = {}
# gcsfs logs a traceback for each error that it is about to raise. Whoever catches the error reports it.
logging.getLogger("gcsfs").addFilter(lambda record: not (record.exc_info and record.funcName == "retry_request"))


def is_gcs(url: str) -> bool:
    """Whether it is in Cloud Storage."""
    return url.startswith(("gs://", "gcs://"))


def filesystem(url: str, options: Mapping[str, Any], *, grpc: bool = False) -> tuple[Any, str]:
    """A client that speaks only HTTP, unless `grpc` is set, and the path within it.

    gcsfs's default class opens a gRPC channel for any bucket, after which a forked worker may abort or hang.
    """
    import gcsfs.core

    kind = gcsfs.GCSFileSystem if grpc else gcsfs.core.GCSFileSystem
    options = {**kind._get_kwargs_from_urls(url), **options}
    if (key := (os.getpid(), grpc, repr(options))) not in _clients:
        if grpc and any(had_grpc and pid != os.getpid() for pid, had_grpc, _ in list(_clients)):
            raise ConfigError(
                f"cannot write to {url} from a forked process: a zonal bucket is written through gRPC, which does not "
                "survive a fork. Run `oneshape prepare` first, or start workers with the method `spawn`."
            )
        # gcsfs would take the name for an access token, and ask Google about it.
        if isinstance(token := options.get("token"), str) and token.endswith(".json") and not os.path.exists(token):
            raise ValueError("there is no key file at the path that `token` names")
        try:
            _clients[key] = kind(**options)
        except Exception as error:
            # The errors of google-auth share no base class with those of a key file that is missing or broken.
            raise ValueError(str(error).rstrip(".")) from None
    return _clients[key], kind._strip_protocol(url)


def as_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under which an object with `Content-Encoding: gzip` arrives as the bytes that its size counts."""
    session = options.get("session_kwargs") or {}
    headers = {**session.get("headers", {}), "Accept-Encoding": "gzip"}
    return {**options, "session_kwargs": {**session, "headers": headers, "auto_decompress": False}}


def writer(url: str, options: Mapping[str, Any]) -> Any:
    """The client to write with. A zonal bucket takes only gRPC, and gcsfs would leave its objects unfinalized."""
    fs, path = filesystem(url, options)
    if (key := (path.partition("/")[0], repr(options))) not in _zonal:
        try:
            _zonal[key] = fs.call("GET", "b/{}/storageLayout", key[0], json_out=True).get("locationType") == "zone"
        except Exception as error:
            if not (isinstance(error, FileNotFoundError) or refusal(error)):
                raise
            # If the write is refused too, that says more.
            _zonal[key] = False
    return filesystem(url, {**options, "finalize_on_close": True}, grpc=True)[0] if _zonal[key] else fs


def is_unfinalized(metadata: Mapping[str, Any]) -> bool:
    """Whether an object may still grow. In a zonal bucket, it is visible from the moment that its upload begins."""
    return metadata.get("storageClass") == "RAPID" and not metadata.get("timeFinalized")


def info(fs: Any, path: str) -> dict[str, Any]:
    """Like `fs.info`, which also lists the path as a folder each time. A listing costs ten times as much."""
    bucket, name, generation = fs.split_path(path.rstrip("/"))
    if generation or not name:
        return fs.info(path)
    try:
        return _as_file(fs.call("GET", "b/{}/o/{}", bucket, name, json_out=True))
    except FileNotFoundError:
        page = fs.call("GET", "b/{}/o", bucket, prefix=f"{name}/", maxResults=1, json_out=True)
        if page.get("items") or page.get("nextPageToken"):
            return _FOLDER
        raise


def listed(fs: Any, bucket: str, names: Sequence[str]) -> dict[str, dict[str, Any] | None]:
    """What a few pages of a listing say of these names: an object's metadata, that it is a folder, or None if neither.

    Each page starts at the next name that is wanted. Names that lie far apart in a large bucket are left unanswered.
    """
    wanted, done, pages = sorted(set(names)), 0, 0
    # "0" follows "/", so all that is in a folder comes before the folder's name with a "0".
    prefix, end = os.path.commonprefix(wanted), max(f"{name}0" for name in wanted)  # noqa: RUF071
    answers: dict[str, dict[str, Any] | None] = {}
    while done < len(wanted) and done >= _LEAST_PER_PAGE * (pages - 2):
        page = fs.call("GET", "b/{}/o", bucket, prefix=prefix, startOffset=wanted[done], endOffset=end, json_out=True)
        objects = {item["name"]: item for item in page.get("items", ())}
        found = sorted(objects)
        reach = max(found, default="") if page.get("nextPageToken") else end
        first, done, pages = done, bisect.bisect_right(wanted, reach, done), pages + 1
        for name in wanted[first:done]:
            if name in objects:
                answers[name] = _as_file(objects[name])
            elif bisect.bisect_left(found, f"{name}/") < bisect.bisect_left(found, f"{name}0"):
                answers[name] = _FOLDER
            elif f"{name}0" <= reach:
                answers[name] = None
    return answers


def refusal(error: BaseException) -> str | None:
    """Why a request was refused and the way out, if asking again cannot help. gcsfs gives most refusals no status."""
    said = " ".join((str(error).partition("\n")[2] or str(error)).split()).removesuffix(", 401").rstrip(".")
    if str(error).startswith("Forbidden") or getattr(error, "code", None) == 403:
        return f"Cloud Storage denies access (403): {said}. {_ROLES}"
    if getattr(error, "code", None) == 401 or type(error).__name__ == "NonRetryableError":
        return (
            f"Cloud Storage found no valid credentials (401): {said}. Run `gcloud auth application-default login`, "
            "or give the machine a service account"
        )
    if str(error).startswith("Bucket is requester pays"):
        return "the bucket bills the requester. Set `requester_pays` in `storage_options` to the project that pays"
    if str(error).startswith("Bad Request"):
        return f"Cloud Storage rejects the request: {said}. Check the URL and `storage_options`"
    return None


def _as_file(metadata: dict[str, Any]) -> dict[str, Any]:
    return metadata | {"type": "file", "size": int(metadata["size"])}
