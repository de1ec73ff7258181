"""Finds the bytes that a record refers to: within it, under `media_root`, or at a URL that the user allows."""

import base64
import http.client
import os
import posixpath
import re
import reprlib
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oneshape.config import SourceConfig
from oneshape.config.media import KINDS, Kind
from oneshape.core.errors import DataError, located
from oneshape.fs import storage
from oneshape.media import audio
from oneshape.records.cells import as_list, as_structure, is_blank
from oneshape.records.notes import Notes, note_keys
from oneshape.records.unused import beside_media

_SUFFIXES = {
    "image": "jpg jpeg png webp gif bmp tif tiff avif ppm pgm jp2",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg ts flv wmv",
    "audio": "wav flac mp3 ogg opus m4a aac aif aiff",
}
_EMBEDDED_KEYS = ("bytes", "base64", "data")
_SOURCE_KEYS = (
    *_EMBEDDED_KEYS,
    *KINDS,
    *(f"{kind}_url" for kind in KINDS),
    "input_audio",
    "url",
    "path",
    "array",
    "value",
    "content",
)
# What describes a file. A part's own max_pixels or fps is an error, since the configuration decides those.
_OF_FILES = {*_SOURCE_KEYS, *audio.RATES, "type", "format", "mime_type", "media_type", "filename", "index", "size"}
_OF_FILES |= {"detail", "width", "height", "duration"}
_OF_SOUNDS = {name for role, names in audio.BOUNDS.items() for name in (role, *names)}
_LONGEST_PATH = 4096
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\s]{40,}=*\s*")
# How files of images, sound and video begin.
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|II\*\0|MM\0\*|BM....\0{4}|fLaC|OggS|ID3[\2-\4]|FORM|\xff[\xe3\xf2\xf3\xfa\xfb]"
    rb"|\0...ftyp|\x1aE\xdf\xa3",
    re.DOTALL,
)
_TIMEOUT = 30
_WEB = ("http://", "https://")


class File(NamedTuple):
    """A file's bytes, and a name for messages that does not depend on where the data lies."""

    name: str
    data: bytes


def references(cell: Any, role: str) -> list[Any]:
    """The references in a cell that holds one or several."""
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "[{")):
        return as_list(cell, role, "a list of files")
    if is_blank(cell):
        return []
    if isinstance(cell, str) and cell.startswith('{"'):
        return [as_structure(cell, role, "a file")]
    if audio.is_samples(cell):
        return [{"array": cell}]
    if isinstance(cell, dict) and all(isinstance(value, list) for value in cell.values()):
        return as_list(cell, role, "a list of files")
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def names_a_file(part: Mapping[str, Any]) -> bool:
    """Whether a content part brings its own media, rather than standing for an entry of a column."""
    return _source_key(part) is not None


def frames_of(reference: Any) -> list[Any]:
    """The images of a video that is given as a list of them; none if it is one file."""
    while isinstance(reference, Mapping):
        reference = (key := _source_key(reference)) and reference[key]
    return list(reference) if isinstance(reference, list | tuple) and not audio.is_samples(reference) else []


def members(record: Mapping[str, Any]) -> dict[str, bytes]:
    """The binary members of a WebDataset sample."""
    files = record.get("files")
    return files if isinstance(files, dict) and "__key__" in record else {}


def members_of_kind(record: Mapping[str, Any], *kinds: Kind) -> list[str]:
    """The names of a sample's members of these kinds, in the archive's order."""
    suffixes = [suffix for kind in kinds for suffix in _SUFFIXES[kind].split()]
    return [name for name in members(record) if name.rpartition(".")[2].lower() in suffixes]


def note_part_keys(parts: Iterable[Mapping[str, Any]], notes: Notes) -> None:
    """Notes the keys of content parts that nothing reads. A part that only stands for a file cannot cut it."""
    for part in parts:
        note_keys(_other_keys(part, part["type"] if names_a_file(part) else ""), notes)


def note_file_keys(reference: Mapping[str, Any], kind: str, column: str, notes: Notes) -> None:
    """Notes the keys beside a file in a column, as if they were columns."""
    notes.update(note.replace(":", f":{column}.", 1) for note in beside_media(_other_keys(reference, kind), ()))


def _other_keys(reference: Mapping[str, Any], kind: str) -> dict[str, Any]:
    known = _OF_FILES | _OF_SOUNDS if kind == "audio" else _OF_FILES
    keys = _flat(reference)[0]
    return {key: value for key, value in keys.items() if key not in known and not (np.isscalar(value) and not value)}


def _source_key(reference: Mapping[str, Any]) -> str | None:
    """The key that holds or names the file."""
    return next((key for key in _SOURCE_KEYS if not is_blank(reference.get(key))), None)


class MediaFiles:
    """Reads the references of one source's records."""

    def __init__(self, source: SourceConfig, base: str) -> None:
        roots = (source.media_root,) if isinstance(source.media_root, str) else source.media_root or ()
        self._roots = [root if storage.is_url(root) else os.path.join(base, os.path.expanduser(root)) for root in roots]
        self._base, self._allowed = base, source.fetch_urls
        self._limit, self._storage_options = source.max_record_bytes, source.storage_options

    def read(self, reference: Any, record: Mapping[str, Any], path: str) -> File:
        """The file that a record of the file at `path` refers to."""
        found = _resolve(reference, record)
        if isinstance(found, File):
            return found
        roots = self._roots_for(path)
        with located(storage.shown(found)[:200]):
            if storage.is_url(found):
                name = posixpath.basename(storage.shown(found))
                data = _fetch(found, self._allowed, self._limit + 1, self._storage_options)
            elif storage.is_url(roots[0]):
                name, data = found, _read_stored(_below(roots[0], found), self._limit + 1, self._storage_options)
            else:
                name = os.path.basename(found) if os.path.isabs(found) else found
                data = self._read_local(_inside(roots, found))
            if len(data) > self._limit:
                raise DataError(f"the file has more than {self._limit:,} bytes. Raise max_record_bytes, or shrink it.")
        return File(name, data)

    def read_sound(self, reference: Any, record: Mapping[str, Any], path: str) -> File:
        """Likewise for sound, which may also be an array of samples or a part of a file."""
        keys, inner = _flat(reference)
        samples = inner if audio.is_samples(inner) else keys.get("array")
        try:
            file = self.read(inner, record, path)
        except DataError:
            # `datasets` leaves the path that it decoded beside the samples.
            if is_blank(samples):
                raise
            file = File("array", audio.from_samples(samples, keys, record))
        bounds = {role: [keys[key] for key in (role, *names) if key in keys] for role, names in audio.BOUNDS.items()}
        with located(file.name):
            return file._replace(data=audio.part_of(file.data, **{k: found[0] for k, found in bounds.items() if found}))

    def location(self, reference: Any, record: Mapping[str, Any], path: str) -> str | None:
        """The path or URL that `read` would open, unless it is a record's own web address.

        Links stay in a path, so a new target is noticed.
        """
        roots = self._roots_for(path)
        try:
            if isinstance(found := _resolve(_flat(reference)[1], record), File):
                return None
            if storage.is_url(found):
                _require_allowed(found, self._allowed)
                return None if found.lower().startswith(_WEB) else found
            if storage.is_url(roots[0]):
                return _below(roots[0], found)
            _inside(roots, found)
        except DataError:
            return None
        return os.path.join(roots[0], found)

    def _roots_for(self, path: str) -> list[str]:
        if self._roots:
            return self._roots
        if storage.is_url(path):
            return [path.partition("?")[0].rpartition("/")[0]]
        if os.path.isfile(path):
            return [os.path.dirname(os.path.abspath(path))]
        return [path if os.path.isdir(path) else self._base]

    def _read_local(self, path: str) -> bytes:
        # A pipe or a device would block, or never end.
        if not os.path.isfile(path):
            raise DataError(f"there is no file {path}. Correct the path, or set media_root to where paths start.")
        try:
            with open(path, "rb") as file:
                return file.read(min(os.path.getsize(path), self._limit) + 1)
        except OSError as error:
            raise DataError(f"cannot read the file: {error.strerror}. Check its permissions.") from None


def _flat(reference: Any) -> tuple[dict[str, Any], Any]:
    """All keys of a reference and of those within it, and the innermost one with nothing that names a part."""
    keys: dict[str, Any] = {}
    while isinstance(reference, Mapping):
        keys |= {key: value for key, value in reference.items() if value is not None}
        if (key := _source_key(reference)) is None or key in _EMBEDDED_KEYS:
            return keys, {name: reference[name] for name in (key, "path") if name in reference}
        reference = reference[key]
    return keys, reference


def _resolve(reference: Any, record: Mapping[str, Any]) -> File | str:
    """The file, if the record holds it; else its path or URL."""
    if isinstance(reference, Mapping):
        # To ignore a key that asks for a part of a file would pair the text with other media.
        for bound in ("video_start", "video_end", "start", "end", "start_time", "end_time"):
            if (at := reference.get(bound)) not in (None, 0, "", "0"):
                raise DataError(f"found {bound}: {at!r}, but a file is taken whole. Cut it, and remove that key.")
        if key := _source_key(reference):
            value = reference[key]
            if key in _EMBEDDED_KEYS and isinstance(value, str | bytes):
                name = posixpath.basename(str(reference.get("path") or "")) or "embedded file"
                return File(name, value if isinstance(value, bytes) else _from_base64(value.rpartition(",")[2]))
            return _resolve(value, record)
    if isinstance(reference, str | bytes) and (data := _bare_base64(reference)):
        return File("embedded file", data)
    if isinstance(reference, bytes):
        # tf.Example holds paths and files alike as bytes.
        text = reference.decode(errors="replace") if len(reference) < _LONGEST_PATH else "\0"
        if not text.isprintable() or "\ufffd" in text:
            return File("embedded file", reference)
        reference = text
    if not isinstance(reference, str) or not reference.strip():
        raise DataError(
            f"found {reprlib.repr(reference)}, expected the path or the bytes of one file. Correct the record."
        )
    if reference.startswith("data:"):
        return File("embedded file", _from_base64(reference.partition(",")[2]))
    for name, data in members(record).items():
        member = posixpath.basename(name)
        if reference in (name, member, member.partition(".")[2]):
            return File(member, data)
    return urllib.parse.unquote(reference.removeprefix("file://")) if reference.startswith("file://") else reference


def _bare_base64(reference: str | bytes) -> bytes | None:
    """The file that this is the base64 of, if it is that of an image, a sound or a video. No path looks like one."""
    head = reference[:64] if isinstance(reference, str) else reference[:64].decode("latin-1")
    if not (_BASE64.fullmatch(head) and len(head := "".join(head.split())) >= 16):
        return None
    if not _MAGIC.match(base64.b64decode(head[:16] + "==", altchars=b"-_")):
        return None
    text = reference if isinstance(reference, str) else reference.decode("latin-1")
    if not _BASE64.fullmatch(text):
        return None
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    return _from_base64(text + "=" * (-len(text) % 4))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise DataError(f"found {reprlib.repr(text)}, expected a file in base64. Correct the record.") from None


def _inside(roots: list[str], reference: str) -> str:
    """The path with all links followed, which lies in one of the roots."""
    try:
        real = os.path.realpath(os.path.join(roots[0], reference))
    except ValueError as error:
        raise DataError(f"this is no path ({error}). Correct the record.") from None
    if not any(Path(real).is_relative_to(os.path.realpath(root)) for root in roots):
        raise _outside(os.path.normpath(roots[0]))
    return real


def _below(root: str, reference: str) -> str:
    relative = posixpath.normpath(reference)
    if posixpath.isabs(relative) or _climbs(relative):
        raise _outside(storage.shown(root))
    return f"{root.rstrip('/')}/{urllib.parse.quote(relative) if root.lower().startswith('http') else relative}"


def _outside(root: str) -> DataError:
    return DataError(
        f"the path leads outside media_root, which is {root}. If you trust it, set media_root to a list of the folder "
        "where paths start and those that they may lead into."
    )


def _fetch(url: str, allowed: bool | tuple[str, ...], limit: int, options: storage.StorageOptions) -> bytes:
    """Up to `limit` bytes. No web server gets `options`, which may hold the credentials of the source's own."""
    _require_allowed(url, allowed)
    if not url.lower().startswith(_WEB):
        return _read_stored(url, limit, options)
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


def _read_stored(url: str, limit: int, options: storage.StorageOptions) -> bytes:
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


def _climbs(path: str) -> bool:
    """Whether a server or fsspec could read a URL's path as leading elsewhere: by `..`, or by chaining with `::`."""
    return "::" in path or ".." in urllib.parse.unquote(path).replace("\\", "/").split("/")


def _require_allowed(url: str, allowed: bool | tuple[str, ...]) -> None:
    if isinstance(allowed, bool):
        if allowed and url.lower().startswith(_WEB):
            return
    elif not _climbs(url) and any(url.startswith(prefix.rstrip("/") + "/") for prefix in allowed):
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
