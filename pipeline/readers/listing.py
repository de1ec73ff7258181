"""From the paths of a source to its files."""

import dataclasses
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs import storage
from oneshape.fs.storage import Info
from oneshape.readers import hf_datasets, megatron, names, streams
from oneshape.readers.chunk import InputFile, reading

logger = logging.getLogger("oneshape")

_BRACES = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}|\{([^{}]*,[^{}]*)\}")
_NOTHING = -1
_READ_OUT_OF_ORDER = ("parquet", "arrow", "array_record", "megatron")


class Listing(NamedTuple):
    """A source's files, and what their services said of those at a URL, so that nobody need ask again."""

    files: list[InputFile]
    infos: dict[str, Info | None]


def list_files(paths: Sequence[str], base: str, options: ReadOptions) -> list[InputFile]:
    """The files that a source names, in an order that does not depend on the machine. Paths are relative to `base`."""
    return told_apart(find_files(paths, base, options).files, options)


def find_files(paths: Sequence[str], base: str, options: ReadOptions) -> Listing:
    """Like `list_files`, but no file is opened, so JSON Lines that is named `.json` still has the format `json`."""
    named, known = [one for given in paths for one in _expanded(given, base)], _Known(options)
    urls = [one.rstrip("/") for one in named if storage.is_url(one) and not storage.is_pattern(one)]
    known.ask(urls)
    known.ask(f"{url}{suffix}" for url in urls if known.infos[url] is None for suffix in (".idx", ".bin"))
    known.ask(_partners(urls, options))
    files = [file for one in named for file in _files(one, base, options, known)]
    if not files:
        raise DataError(
            f"found no record in {', '.join(map(storage.shown, paths)) or 'an empty `path`'}. Check `path`."
        )
    _warn_of_repeats(files, options)
    return Listing(files, known.infos)


def told_apart(files: list[InputFile], options: ReadOptions) -> list[InputFile]:
    """The same files, with the format `jsonl` for those of the format `json` that begin as JSON Lines."""
    with ThreadPoolExecutor(32 if any(storage.is_url(file.path) for file in files) else 1) as threads:
        sniffed = threads.map(partial(_as_it_begins, options), [file for file in files if file.format == "json"])
        return [next(sniffed) if file.format == "json" else file for file in files]


class _Known:
    """Sees to it that a URL is asked about only once, and many of them together."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options.storage_options
        self.infos: dict[str, Info | None] = {}

    def ask(self, paths: Iterable[str]) -> None:
        self.infos |= storage.infos((p for p in paths if storage.is_url(p) and p not in self.infos), self._options)

    def size(self, path: str) -> int | None:
        if not storage.is_url(path):
            return storage.size(path, self._options)
        if path not in self.infos:
            self.ask([path])
        return storage.size_in(self.infos[path])

    def size_or_nothing(self, path: str) -> int | None:
        try:
            return self.size(path)
        except (FileNotFoundError, NotADirectoryError):
            return _NOTHING


def _warn_of_repeats(files: list[InputFile], options: ReadOptions) -> None:
    """A repeat is still read: it may be meant, and the stores and positions of runs in progress count on it."""
    first: dict[object, InputFile] = {}
    repeats = []
    for file in files:
        with reading(file):
            earlier = first.setdefault(storage.identity(file.path, options.storage_options), file)
        repeats += [] if earlier is file else [(earlier, file)]
    if repeats:
        earlier, file = repeats[0]
        logger.warning(
            "`path` matches %s more than once%s%s. A file is read each time that it is matched, so its records repeat "
            "within an epoch. To read it once, change `path`; saved positions then no longer fit.",
            earlier,
            "" if str(earlier) == str(file) else f", also as {file}",
            f" ({len(repeats):,} repeats of files in all)" if len(repeats) > 1 else "",
        )


def _expanded(given: str, base: str) -> Iterator[str]:
    """Spells out `{000..127}` and `{a,b}`, as a shell would."""
    match = _BRACES.search(given)
    if match is None or os.path.lexists(os.path.join(base, given)):
        yield given
        return
    first, last, choices = match.groups()
    words = choices.split(",") if choices else (str(n).zfill(len(first)) for n in range(int(first), int(last) + 1))
    if not choices and int(first) > int(last):
        raise ConfigError(f"path: found {match[0]}, expected the smaller number first.")
    for word in words:
        yield from _expanded(given[: match.start()] + word + given[match.end() :], base)


def _files(given: str, base: str, options: ReadOptions, known: _Known) -> list[InputFile]:
    if storage.is_url(given):
        path = pattern = given.rstrip("/")
    else:
        path, pattern = (
            os.path.normpath(os.path.join(root, os.path.expanduser(given))) for root in (base, glob.escape(base))
        )
    by_name = options.format == "datasets" or any((options.split, options.subset, options.revision))
    where = storage.shown(path)
    with reading(where):
        size = known.size_or_nothing(path)
        if size is None:
            found = storage.walk(path, options.storage_options)
            if by_name and not hf_datasets.is_saved(path, found):
                return hf_datasets.load(path, options)
            return _among(path, found, options, known, folder=True)
        if by_name:
            if size == _NOTHING and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
                return hf_datasets.load(given, options)
            raise ConfigError(
                f"`split`, `subset` and `revision` are for a Hugging Face dataset, but {where} is neither a folder nor "
                "a dataset's name. Check `path`, or leave them out."
            )
        if size != _NOTHING:
            return [_file(path, options.format, known)]
        if storage.is_pattern(given):
            if found := storage.matches(pattern, options.storage_options):
                return _among(path, found, options, known, folder=False)
        elif known.size_or_nothing(f"{path}.idx") != _NOTHING:
            return [_file(f"{path}.bin", "megatron", known)]
    advice = (
        "Check the URL. A web server cannot be listed, so write a pattern for one as part-{000..127}.jsonl."
        if storage.is_url(path)
        else "Paths are relative to the configuration file. For a dataset on the Hugging Face Hub, give its `split`."
    )
    raise DataError(f"found no file at {where}. {advice}")


def _among(
    where: str, found: dict[str, Info | None], options: ReadOptions, known: _Known, *, folder: bool
) -> list[InputFile]:
    """The data among the files of a folder or a pattern, where a saved dataset counts as one."""
    known.infos |= {path: info for path, info in found.items() if info}
    files, rest = [], found
    marked = {os.path.dirname(path) for path in found if path.endswith(("/state.json", "/dataset_dict.json"))}
    for root in sorted(marked):
        if hf_datasets.is_saved(root, rest):
            known.ask(saved := hf_datasets.saved_files(root, rest, options))
            files += [_file(name, "arrow", known) for name in saved]
            rest = {path: info for path, info in rest.items() if not path.startswith(f"{root}/")}
    if len(rest) < len(found):
        if other := min(filter(names.format_of, rest), default=None):
            raise DataError(f"{where} holds both saved datasets and {other}. Name what to read in `path`.")
        return files
    chosen = names.choose(where, found, options.format, folder=folder)
    chosen = [path for path in chosen if not (path.endswith(".idx") and f"{path.removesuffix('.idx')}.bin" in found)]
    known.ask([*chosen, *_partners(chosen, options)])
    return [_file(path, options.format, known) for path in chosen]


def _partners(paths: Iterable[str], options: ReadOptions) -> Iterator[str]:
    """The other file of each of Megatron's pairs."""
    for path in filter(storage.is_url, paths):
        if (options.format or names.format_of(path)) == "megatron":
            yield f"{path.removesuffix('.idx')}.bin" if path.endswith(".idx") else megatron.index_path(path)


def _file(path: str, named: str | None, known: _Known) -> InputFile:
    kind = named or names.format_of(path)
    if kind is None:
        raise DataError(f"{storage.shown(path)}: its extension does not tell its format. Set `format`, as to jsonl.")
    if kind == "megatron":
        if path.endswith(".idx"):
            path = f"{path.removesuffix('.idx')}.bin"
        if ".bin" not in path or known.size_or_nothing(megatron.index_path(path)) == _NOTHING:
            raise DataError(f"{storage.shown(path)}: expected Megatron's pair of NAME.bin and NAME.idx. Check `path`.")
    label = storage.shown(path)
    with reading(label):
        size = known.size(path)
    if kind in _READ_OUT_OF_ORDER and (known.infos.get(path) or {}).get("contentEncoding") == "gzip":
        raise DataError(
            f"{label} is stored with Content-Encoding: gzip, but {kind} is read by ranges, which a compressed object "
            "does not have. Upload it again without compression, such as with no -z or -Z to `gcloud storage cp`."
        )
    return InputFile(path, size or 0, kind, "" if label == path else label)


def _as_it_begins(options: ReadOptions, file: InputFile) -> InputFile:
    """Much JSON Lines is named `.json`. As such it is read by ranges, and its places are lines."""
    with reading(file), streams.open_text(file, options) as stream:
        first, _, rest = stream.read(2**16).lstrip().partition(b"\n")
    one_a_line = first.startswith(b"{") and first.strip() != b"{" and rest.lstrip(b"\r\n").startswith(b"{")
    return dataclasses.replace(file, format="jsonl") if one_a_line and not first.rstrip().endswith(b",") else file
