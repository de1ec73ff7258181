"""From the paths of a source to its files."""

import glob
import logging
import os
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs import storage
from oneshape.fs.storage import Info
from oneshape.readers import hf_datasets, logs, megatron, names, streams
from oneshape.readers.chunk import InputFile, reading

logger = logging.getLogger("oneshape")

_BRACES = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}|\{([^{}]*,[^{}]*)\}")
_NOTHING = -1
_READ_OUT_OF_ORDER = ("parquet", "arrow", "array_record", "megatron")
_NOT_IN_DATASETS = {"array_record", "tfrecord", "megatron", "npy"}


class Listing(NamedTuple):
    """A source's files, and what their services said of those at a URL, so that nobody need ask again."""

    files: list[InputFile]
    infos: dict[str, Info | None]


def list_files(paths: Sequence[str], base: str, options: ReadOptions) -> list[InputFile]:
    """The files that a source names, in an order that does not depend on the machine. Paths are relative to `base`."""
    return told_apart(find_files(paths, base, options).files, options)


def find_files(
    paths: Sequence[str],
    base: str,
    options: ReadOptions,
    withheld: Collection[Hashable] | None = None,
    eos_id: int | None = None,
    pad_id: int | None = None,
) -> Listing:
    """Like `list_files`, but no data file is opened, so JSON Lines that is named `.json` still has the format `json`.

    A source that is trained on has `withheld`, the identities of validation's files. The ids are the tokenizer's.
    """
    named, finder = [one for given in paths for one in _expanded(given, base)], _Finder(base, options, withheld)
    urls = [one.rstrip("/") for one in named if storage.is_url(one) and not storage.is_pattern(one)]
    finder.ask(urls)
    finder.ask(f"{url}{suffix}" for url in urls if finder.infos[url] is None for suffix in (".idx", ".bin"))
    finder.ask(_partners(urls, options))
    once: dict[Hashable, InputFile] = {}
    for file in (file for one in named for file in finder.files(one)):
        with reading(file):
            once.setdefault(storage.identity(file.path, options.storage_options), file)
    files = [file for identity, file in once.items() if identity not in (withheld or ())]
    label = storage.shown(", ".join(paths)) or "an empty `path`"
    if left := [file for identity, file in once.items() if identity in (withheld or ())]:
        if not files:
            raise DataError(
                f"{label} has only files of validation.sources, such as {left[0]}, which are never trained on. To part "
                "a file, use validation.holdout, or give both sources a `where`, such that no record meets both."
            )
        logger.info("%s: %d validation files are left out of training, such as %s.", label, len(left), left[0])
    if not files:
        raise DataError(f"found no record in {label}. Check `path`.")
    names.require_independent(file.path for file in files if file.format in ("megatron", "npy"))
    texts = [file.path for file in files if file.format == "text"]
    names.require_independent(texts, by_chance=len(texts) // 10)
    if options.records_key is not None and (other := next((file for file in files if file.format != "json"), None)):
        raise ConfigError(f"records_key: {other} is {other.format}, expected json. Unset it, or set format: json.")
    eos_id = eos_id if options.eos_id is None else options.eos_id
    files = [replace(file, eos_id=eos_id, pad_id=pad_id) if file.format == "npy" else file for file in files]
    return Listing(files, finder.infos)


def told_apart(files: list[InputFile], options: ReadOptions) -> list[InputFile]:
    """The same files, with the format `jsonl` for those of the format `json` that begin as JSON Lines."""
    with ThreadPoolExecutor(32 if any(storage.is_url(file.path) for file in files) else 1) as threads:
        sniffed = threads.map(partial(_as_it_begins, options), [file for file in files if file.format == "json"])
        return [next(sniffed) if file.format == "json" else file for file in files]


class _Finder:
    """Finds the files of one source. A URL is asked about only once, and many of them together."""

    def __init__(self, base: str, options: ReadOptions, withheld: Collection[Hashable] | None) -> None:
        self._base, self._options, self._storage = base, options, options.storage_options
        self._withheld, self._training = withheld or (), withheld is not None
        self.infos: dict[str, Info | None] = {}

    def ask(self, paths: Iterable[str]) -> None:
        self.infos |= storage.infos((p for p in paths if storage.is_url(p) and p not in self.infos), self._storage)

    def files(self, given: str) -> list[InputFile]:
        """What one entry of `path` stands for."""
        options = self._options
        if storage.is_url(given):
            path = pattern = given.rstrip("/")
        else:
            roots = (self._base, glob.escape(self._base))
            path, pattern = (os.path.normpath(os.path.join(root, os.path.expanduser(given))) for root in roots)
        by_name = options.format == "datasets" or any((options.subset, options.revision))
        where = storage.shown(path)
        with reading(where):
            if (size := self._size_or_nothing(path)) is None:
                found = storage.walk(path, self._storage)
                current = logs.current(found, self._storage)
                if (by_name or options.split) and self._is_for_datasets(path, found, current, by_name):
                    return hf_datasets.load(path, options, self._training)
                return self._among(path, path, current)
            if size == _NOTHING and storage.is_pattern(given) and not by_name:
                if found := logs.current(storage.matches(pattern, self._storage), self._storage):
                    wild = re.search(r"[^/]*[*?\[].*", given.rstrip("/"))
                    return self._among(path, path.removesuffix(wild[0] if wild else "").rstrip("/"), found)
            elif by_name or options.split:
                if size == _NOTHING and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", given):
                    return hf_datasets.load(given, options, self._training)
                raise ConfigError(
                    f"`split`, `subset` and `revision` are for a Hugging Face dataset, but {where} is neither a folder "
                    "nor a dataset's name. Check `path`, or leave them out."
                )
            elif size != _NOTHING:
                return [self._file(path, options.format)]
            elif self._size_or_nothing(f"{path}.idx") != _NOTHING:
                return [self._file(f"{path}.bin", "megatron")]
        advice = (
            "Check the URL. A web server cannot be listed, so write a pattern for one as part-{000..127}.jsonl."
            if storage.is_url(path)
            else "Paths are relative to the configuration file. For a dataset on Hugging Face's Hub, give its `split`."
        )
        raise DataError(f"found no file at {where}. {advice}")

    def _is_for_datasets(self, folder: str, found: Collection[str], current: Collection[str], by_name: bool) -> bool:
        """Whether `load_dataset` is to read a folder. It knows fewer formats, and not which files to leave out."""
        if _saved_datasets(found):
            return False
        data = {path: path[len(folder) :] for path in found if names.format_of(path)}
        held = {path for path, name in data.items() if names.is_held_out(name)}
        trained = sorted(data.keys() - held)
        unwanted = [p for p in trained if p not in current or self._is_withheld(p) or names.WORK_FOLDER.search(data[p])]
        if by_name:
            if unwanted:
                raise DataError(f"datasets would also load {storage.shown(unwanted[0])}. Pick files with a pattern.")
            return True
        if f"{folder}/README.md" not in found and self._options.split == "train":
            names.require_whole(folder, folder, trained)
            # Where no name says train, its train split may be every file.
            unwanted += [] if any(names.marks(data[path]) for path in trained) else held
        kinds = {self._options.format} if self._options.format else set(map(names.format_of, data))
        return not unwanted and kinds.isdisjoint(_NOT_IN_DATASETS)

    def _is_withheld(self, path: str) -> bool:
        return bool(self._withheld) and storage.identity(path, self._storage) in self._withheld

    def _among(self, where: str, root: str, found: dict[str, Info | None]) -> list[InputFile]:
        """The data among the files of a folder or a pattern, whose fixed part is `root`."""
        self.infos |= {path: info for path, info in found.items() if info}
        options, kind = self._options, self._options.format
        named: dict[str, str] = {}
        if saved := _saved_datasets(found):
            inside = tuple(f"{folder}/" for folder in saved)
            if other := min(
                (path for path in found if names.format_of(path) and not path.startswith(inside)), default=""
            ):
                raise DataError(
                    f"{storage.shown(where)} holds both saved datasets and {storage.shown(other)}. Name what to read."
                )
            kind = "arrow"
            for folder in saved:
                named |= hf_datasets.saved_files(folder, found, options, self._training)
        else:
            named = {path: path for path in names.choose(where, root, found, kind)}
        # What validation reads is left out later, and is no cause for an error here. A dataset's name is its folder's.
        left = set(filter(self._is_withheld, named))
        above = os.path.dirname(root) if root in saved else root
        judged = {path: name.removeprefix(f"{above}/") for path, name in named.items() if path not in left}
        wanted = left.union(names.of_one_split(where, root, judged, options) if judged else ())
        chosen = [path for path in named if path in wanted]
        names.require_whole(where, root, chosen)
        self.ask([*chosen, *_partners(chosen, options)])
        return [self._file(path, kind) for path in chosen]

    def _file(self, path: str, named: str | None) -> InputFile:
        if (kind := named or names.format_of(path)) is None:
            raise names.unknown_format(path)
        if kind == "megatron":
            if path.endswith(".idx"):
                path = f"{path.removesuffix('.idx')}.bin"
            if ".bin" not in path or self._size_or_nothing(megatron.index_path(path)) == _NOTHING:
                raise DataError(
                    f"{storage.shown(path)}: expected Megatron's pair of NAME.bin and NAME.idx. Check `path`. Bare "
                    "token ids can be read as .npy, after `numpy.save(new, numpy.memmap(old, dtype, 'r'))`."
                )
        label = storage.shown(path)
        with reading(label):
            size = self._size(path)
        if kind in _READ_OUT_OF_ORDER and (self.infos.get(path) or {}).get("contentEncoding") == "gzip":
            raise DataError(
                f"{label} is stored with Content-Encoding: gzip, but {kind} is read by ranges, which a compressed "
                "object does not have. Upload it again without compression, such as with no -z or -Z to `gcloud "
                "storage cp`."
            )
        columns = names.partitions(path.removeprefix(f"{self._base}/"))
        return InputFile(path, size or 0, kind, "" if label == path else label, columns)

    def _size(self, path: str) -> int | None:
        if not storage.is_url(path):
            return storage.size(path, self._storage)
        if path not in self.infos:
            self.ask([path])
        return storage.size_in(self.infos[path])

    def _size_or_nothing(self, path: str) -> int | None:
        try:
            return self._size(path)
        except (FileNotFoundError, NotADirectoryError):
            return _NOTHING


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


def _saved_datasets(found: Collection[str]) -> list[str]:
    """The folders that `save_to_disk` wrote, without those of their splits."""
    saved = {
        folder
        for folder, name in map(os.path.split, found)
        if name == "dataset_dict.json" or (name == "state.json" and f"{folder}/dataset_info.json" in found)
    }
    return sorted(folder for folder in saved if os.path.dirname(folder) not in saved)


def _partners(paths: Iterable[str], options: ReadOptions) -> Iterator[str]:
    """The other file of each of Megatron's pairs."""
    for path in filter(storage.is_url, paths):
        if (options.format or names.format_of(path)) == "megatron":
            yield f"{path.removesuffix('.idx')}.bin" if path.endswith(".idx") else megatron.index_path(path)


def _as_it_begins(options: ReadOptions, file: InputFile) -> InputFile:
    """Much JSON Lines is named `.json`. As such it is read by ranges, and its places are lines."""
    with reading(file), streams.open_text(file, options) as stream:
        first, _, rest = stream.read(2**16).lstrip().partition(b"\n")
    first, following = first.rstrip(), rest.lstrip(b"\r\n")[:1]
    objects = first[:1] == following == b"{" and not first.endswith((b",", b"{", b"["))
    lists = following == b"[" and re.fullmatch(rb'\[\s*(\d.*|\{.*"(role|from)".*)\]', first)
    return replace(file, format="jsonl") if (objects or lists) and options.records_key is None else file
