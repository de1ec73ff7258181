"""Which files below a folder or a pattern are data, and in what format. This goes by their names alone."""

import logging
import os
import re
from collections.abc import Iterable, Sequence

from oneshape.core.errors import DataError
from oneshape.fs.storage import shown
from oneshape.readers.streams import COMPRESSED_SUFFIXES

logger = logging.getLogger("oneshape")

_FORMATS = {
    "jsonl": ("jsonl", "ndjson", "jsonlines"),
    "json": ("json",),
    "csv": ("csv",),
    "tsv": ("tsv", "tab"),
    "text": ("txt", "text"),
    "parquet": ("parquet", "parq", "pq"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "array_record": ("array_record", "arrayrecord", "array-record"),
    "megatron": ("bin", "idx"),
    "webdataset": ("tar",),
}
_BY_EXTENSION = {extension: name for name, extensions in _FORMATS.items() for extension in extensions}

_NEVER_DATA = re.compile(
    r"""(^|/)(
        __MACOSX/.* | __pycache__/.* | (\._|~\$|\.git)[^/]* | \.DS_Store | Thumbs\.db | desktop\.ini
        | _SUCCESS | _(common_)?metadata | dataset_infos?\.json | features\.json
        | stores/[0-9a-f]{24}/.* | inputs/[0-9a-f]{24}\.json  # a cache, whatever its folder is called
        | [^/]*\.(jpe?g|png|webp|gif|bmp|tiff?|wav|flac|mp3|ogg|opus|m4a|mp4|avi|mov|mkv|webm|crc|lock)
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
_PAPERS = re.compile(r"(readme|licen[cs]e|notice|changelog|citation|copying)(\.\w+)?$", re.IGNORECASE)
_CODE = (".md", ".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml")


def format_of(path: str) -> str | None:
    """The format that a file's name shows, as in `a.jsonl.gz` or `a.array_record-00001-of-00008`."""
    name = _uncompressed(os.path.basename(shown(path)).lower())
    return _BY_EXTENSION.get(os.path.splitext(re.sub(r"-\d+-of-\d+$", "", name))[1][1:])


def choose(where: str, found: Iterable[str], named: str | None, *, folder: bool) -> list[str]:
    """The data files among those found, in order. One warning names whatever is left out and might be data.

    `named` is the source's `format`. Of a folder it picks the files with that format's extension, if there are any.
    """
    paths = sorted((path for path in found if not _NEVER_DATA.search(path)), key=lambda path: path.split("/"))
    hidden_too = not folder and os.path.basename(where).startswith(".")
    visible = [path for path in paths if hidden_too or not os.path.basename(path).startswith(".")]
    candidates = [path for path in visible if not _PAPERS.match(os.path.basename(path))]
    if named is None:
        chosen = [path for path in candidates if format_of(path)]
        _require_one_format(where, chosen)
    elif folder:
        fitting = [path for path in candidates if format_of(path) == named]
        chosen = fitting or [path for path in candidates if named == "text" or not path.endswith(_CODE)]
    else:
        chosen = candidates
    if not chosen:
        others = f", only {_some(candidates)}" if candidates else ""
        raise DataError(f"found no data file at {where}{others}. Check `path`, or set `format`.")
    _require_one_copy(chosen)
    if folder:
        _require_one_split(where, chosen)
    others_seen = {path for path in candidates if not path.endswith(_CODE)}
    if left := sorted(others_seen.union(filter(format_of, paths)).difference(chosen)):
        logger.warning("%s: not reading %s. To read a file, name it in `path`.", where, _some(left))
    return chosen


def _require_one_format(where: str, paths: Sequence[str]) -> None:
    examples = {format_of(path): os.path.basename(path) for path in reversed(paths)}
    if len(examples) > 1:
        listed = ", ".join(sorted(f"{name} ({example})" for name, example in examples.items()))
        raise DataError(
            f"{where} has files of several formats: {listed}. Pick some with a pattern such as *.jsonl; to read "
            "several formats, give `path` a list of patterns."
        )


def _require_one_copy(paths: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for path in paths:
        if (other := seen.setdefault(_uncompressed(path), path)) != path:
            raise DataError(
                f"{other} and {path} look like two copies of one file. Pick one with a pattern, or name both in `path`."
            )


def _require_one_split(folder: str, paths: Sequence[str]) -> None:
    def first_with(words: str) -> str | None:
        word = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        return next((path[len(folder) + 1 :] for path in paths if word.search(path, len(folder))), None)

    train, held_out = first_with("train"), first_with("test|val|valid|validation|dev|eval")
    if train and held_out and train != held_out:
        raise DataError(
            f"{folder} seems to hold data both to train on ({train}) and to evaluate on ({held_out}). "
            f"Pick files with a pattern; {folder}/** takes them all."
        )


def _uncompressed(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}.tar" if suffix == ".tgz" else stem if suffix.lower() in COMPRESSED_SUFFIXES else path


def _some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(os.path.basename(path) for path in paths[:3]) + more
