"""What the names of files say: which are data, in what format, of which split, and with which columns."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from urllib.parse import unquote

from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError
from oneshape.fs.storage import shown
from oneshape.readers.streams import COMPRESSED_SUFFIXES

logger = logging.getLogger("oneshape")

_FORMATS = {
    "jsonl": "jsonl ndjson jsonlines",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "text": "txt text",
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "array_record": "array_record arrayrecord array-record",
    "tfrecord": "tfrecord tfrecords tfrec tfr",
    "megatron": "bin idx",
    "npy": "npy",
    "webdataset": "tar",
}
_BY_EXTENSION = {extension: name for name, extensions in _FORMATS.items() for extension in extensions.split()}
_NOT_READ = {
    "mds": ("MosaicML's MDS", "Iterate over it with `streaming.LocalDataset`, and write JSON Lines or Parquet"),
    "lance": ("Lance", "Write `lance.dataset(...).to_table()` as Parquet"),
    "avro": ("Avro", "Read it with `fastavro`, and write JSON Lines"),
    "orc": ("ORC", "Write `pyarrow.orc.read_table(...)` as Parquet"),
    "xlsx xlsm xls ods": ("an Excel or OpenDocument workbook", "Save the sheet as CSV"),
    "h5 hdf5 hdf": ("HDF5", "Read it with `h5py`, and write Parquet, or .npy for token ids"),
    "zarr zarray zgroup": ("Zarr", "Read it with `zarr`, and write Parquet, or .npy for token ids"),
    "pkl pickle pt pth joblib": ("a pickle, which can run code", "Load it yourself, and write Parquet or .npy"),
    "npz safetensors": ("an archive of arrays", "Write its arrays as the columns of Parquet, or token ids as .npy"),
    "sqlite sqlite3 db duckdb": ("a database", "Export the table as Parquet or CSV"),
    "xml warc wet pdf docx": ("markup or a laid-out document", "Extract its text, and write JSON Lines"),
    "zip 7z rar lz4 br snappy": ("packed otherwise than by gzip, zstd, bzip2 or xz", "Unpack it"),
}
_FOREIGN = {extension: told for extensions, told in _NOT_READ.items() for extension in extensions.split()}

_MEDIA = re.compile(r"\.(jpe?g|png|webp|avif|gif|bmp|svg|tiff?|wav|flac|mp3|ogg|opus|m4a|mp4|avi|mov|mkv|webm)$", re.I)
WORK_FOLDER = re.compile(r"/(__MACOSX|__pycache__|@eaDir|lost\+found|_temporary|_tmp[^/]*|_staging|beam-temp-[^/]*)/")
_NEVER_DATA = re.compile(
    WORK_FOLDER.pattern
    + r"""|/(
        stores/[0-9a-f]{24}/.* | inputs/[0-9a-f]{24}\.json  # a cache, whatever its folder is called
        | (\._|~\$|\.git)[^/]* | \.DS_Store | Thumbs\.db | desktop\.ini | (md5|sha\d+)sums?(\.txt)?
        | (readme([-_.][a-z]{2}){0,2}|licen[cs]e(-mit|-apache)?|notice|changelog|citation|copying)(\.(txt|md|rst|cff))?
        | (contributing|code_of_conduct|data(set)?_?card)\.md | (make|docker)file | requirements\.txt | croissant\.json
        | _SUCCESS | _(common_)?metadata | _(started|committed)_\w+ | dataset_infos?\.json | features\.json
        | cache-[0-9a-f]{16}\w*\.arrow | [^/]*\.labels\.txt  # of `datasets.map` and TFDS
        | [^/]*((doc|sample|shuffle)_idx | (document|sample|shuffle)_index | \.idx)\.(npy|info)  # of Megatron and NeMo
        | [^/]*(~ | \.(crc|lock|md5|sha\d+|dvc|bak|orig))
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
_ABOUT_THE_DATA = re.compile(r"/(\d+_|tokenizer_)?(meta(data)?|config|stats|manifest|tokenizer)\.json$")
_UNFINISHED = re.compile(r"\.(part|partial|crdownload|inprogress|aria2|_?\.?gstmp|tmp)$|\.incomplete\w*(/|$)")
_SHARD = re.compile(r"(.*\D)(\d+)-of-(\d+)(?:-[0-9a-f]{16})?(.*)")
_PROSE = (".md", ".rst", ".html", ".pdf", ".docx")
_CODE = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".log", "/nohup.out", ".bib", ".sql", ".R")
_DOCUMENTS = (*_PROSE, *_CODE, ".c", ".h", ".cc", ".cpp", ".js", ".ts", ".java", ".go", ".rs")

_SPLIT_WORDS = {
    "train": "train training",
    "validation": "val valid validation dev eval evaluation heldout holdout",
    "test": "test tests testing devtest",
}
_SPLITS = {
    word + end: split for split, words in _SPLIT_WORDS.items() for word in words.split() for end in ("", "set", "data")
}
_FILLERS = {"of", "set", "data", "dataset", "split", "part", "shard", "chunk"}
_NO_SPLIT = re.compile(rf"(?<![^/])(dev|val)[-_ ](?!{'|'.join(sorted(_FILLERS))})(?=[a-z]{{3}})", re.IGNORECASE)
_LEADING = {"input", "inputs", "source", "src", "prompt", "prompts", "question", "questions", "text"}
_LEADING |= {"token", "tokens", "id", "ids", "attention"}
_FOLLOWING = {"target", "targets", "tgt", "trg", "output", "outputs", "answer", "answers", "completion", "completions"}
_FOLLOWING |= {"response", "responses", "label", "labels", "mask", "masks", "loss", "lengths", "offsets"}


def format_of(path: str) -> str | None:
    """The format that a file's name shows, as in `a.jsonl.gz` or `a.array_record-00001-of-00008`."""
    return _BY_EXTENSION.get(_extension(path))


def unknown_format(path: str) -> DataError:
    """The error for a file whose name shows no format that is read."""
    if told := _foreign(path):
        return DataError(f"{shown(path)} is {told[0]}, which oneshape does not read. {told[1]}.")
    return DataError(f"{shown(path)}: its extension does not tell its format. Set `format`, as to jsonl.")


def choose(where: str, root: str, found: Collection[str], named: str | None) -> list[str]:
    """The data files, in order, of a folder or a pattern whose fixed part is `root`. A file in doubt is an error.

    `named` is the source's `format`. Of a folder it leaves out the files whose names show another format.
    """
    folder, stems = where == root, {os.path.splitext(path)[0] for path in found if _MEDIA.search(path)}
    indexed = {f"{stem}.idx" for path in found if not path.endswith(".idx") for stem in (path, path.rpartition(".")[0])}
    paths = [p for p in found if not (_NEVER_DATA.search(f"/{p[len(root) :]}") or _MEDIA.search(p) or p in indexed)]
    paths.sort(key=lambda path: path.split("/"))
    if unfinished := next((path for path in paths if _UNFINISHED.search(path, len(root))), None):
        raise DataError(f"{shown(unfinished)} is still being written, or was never finished. Complete or remove it.")
    hidden = set() if os.path.basename(where).startswith(".") and not folder else set(filter(_is_hidden, paths))
    visible = [path for path in paths if path not in hidden]
    kinds = {named} if named else set(map(format_of, visible))
    if named and folder and named in map(format_of, visible):
        chosen = [path for path in visible if format_of(path) == named or (named != "text" and _is_unknown(path))]
    elif named:
        chosen = [path for path in visible if named == "text" or not (folder and path.endswith(_DOCUMENTS))]
    else:
        # Such a format may keep its index in JSON, or in files that are hidden.
        if foreign := next((path for path in paths if _foreign(path) and not path.endswith(_PROSE)), None):
            raise DataError(f"{unknown_format(foreign)} To read other files beside it, pick them with a pattern.")
        chosen = [path for path in visible if format_of(path)]
        data = [path for path in chosen if not _ABOUT_THE_DATA.search(path)]
        chosen = data if data and "json" not in map(format_of, data) else chosen
        _require_one_format(where, chosen)
    left = sorted(set(paths).difference(chosen))
    doubtful = [
        path
        for path in left
        if (format_of(path) in kinds - {None} if path in hidden else _is_unknown(path))
        or ("text" in kinds and path.endswith(_PROSE))
    ]
    if doubtful or not chosen:
        found_here = f"{_some(doubtful)} beside {_some(chosen)}" if chosen else f"no data file, only {_some(left)}"
        raise DataError(
            f"{shown(where)}: found {found_here if paths else 'no data file'}. Pick the data with a pattern such as "
            "*.jsonl, and set `format` for files whose names do not show it."
        )
    if "text" in kinds and 2 * sum(os.path.splitext(path)[0] in stems for path in chosen) > len(chosen):
        raise DataError(
            f"{shown(where)}: {_some(chosen)} look like the captions of the media files beside them. Pack both into "
            "a tar with `tar --sort=name`, or read the text alone with the pattern *.txt."
        )
    if left:
        logger.info("%s: not reading %s, which are notes, code or of another format.", shown(where), _some(left))
    return chosen


def marks(name: str) -> list[str]:
    """The words of a name that stand for a split."""
    return [word for word in _words(name) if word in _SPLITS]


def is_held_out(*words: str) -> bool:
    """Whether any of them says that a split is not to be trained on."""
    return any(_SPLITS[word] != "train" for word in marks(" ".join(words)))


def of_one_split(where: str, root: str, names: dict[str, str], options: ReadOptions) -> list[str]:
    """The files of the split that a source asks for, given the name by which each is judged.

    This is the one rule for folders, patterns and saved datasets. If the source asks for no split, by `split`, `where`
    or its pattern, then no name may be marked as test or validation data where another is not.
    """
    split, filtered = options.split, tuple(f"{column}=" for column in options.where)
    names = {
        path: "/".join(part for part in name.split("/") if not part.startswith(filtered))
        for path, name in names.items()
    }
    found = {path: Counter(marks(name)) for path, name in names.items()}
    trains = any(not is_held_out(word) for own in found.values() for word in own)
    if split == "all" or (split is None and is_held_out(where[len(root) :]) and not trains):
        return list(names)
    # A word that all the names have, as in eval_data/train.jsonl and eval_data/test.jsonl, tells none apart.
    common = reduce(Counter.__and__, found.values()) if split is None or trains else Counter()
    if split is None or any(own != common for own in found.values()):
        found = {path: own - common for path, own in found.items()}
    held = {path for path, own in found.items() if own and is_held_out(*own)}
    shapes = {_shape(names[path]) for path in names.keys() - held} if held else set()
    # One title in a corpus may have the word `train` by chance.
    by_split = 10 * sum(bool(marks(names[path])) for path in names.keys() - held) >= len(names) - len(held)
    held = {path for path in held if _is_meant(path, names[path], shapes, by_split, options)}
    others = [path for path in names if path not in held]
    if split is None:
        if held and others:
            pattern = shown(where if where != root else f"{root}/**")
            raise DataError(
                f"{shown(where)} holds data that is named for evaluation ({names[min(held)]}) beside other data "
                f'({names[others[0]]}). Pick one split, as in {{path: "{pattern}", split: train}}, or set split: all.'
            )
        return list(names)
    if split not in _SPLITS:
        chosen = [path for path, name in names.items() if split in re.split("[-./]", name)]
    elif is_held_out(split):
        # `dev` and `validation` are one split, unless both are there.
        alike = [path for path in names if path in held and _SPLITS[split] in map(_SPLITS.get, found[path])]
        chosen = [path for path in alike if split in found[path]] or alike
    else:
        chosen = others
    if not chosen:
        raise ConfigError(f"split: no file of {shown(where)} is named as {split!r}. Check it, or set all.")
    return chosen


def require_whole(where: str, root: str, paths: Sequence[str]) -> None:
    """Refuses two copies of a file, and a numbered set that lacks some shards. Half or fewer are a sample."""
    seen: dict[object, str] = {}
    sets: dict[tuple[str, ...], dict[int, re.Match[str]]] = {}
    for path in paths:
        shard = _SHARD.fullmatch(name := _uncompressed(path))
        if (other := seen.setdefault(shard.group(1, 2, 4) if shard else name, path)) != path:
            raise DataError(
                f"{shown(other)} and {shown(path)} look like two copies of one file. Pick one with a pattern, or name "
                "both in `path`."
            )
        if shard:
            sets.setdefault(shard.group(1, 3, 4), {})[int(shard[2])] = shard
    for (start, total, _), shards in sets.items():
        if len(shards) < (count := int(total)) < 2 * len(shards):
            gap, shard = min(set(range(count in shards, count + 1)) - shards.keys()), shards[min(shards)]
            lost = start + str(gap).zfill(len(shard[2])) + seen[shard.group(1, 2, 4)][shard.end(2) :]
            # A pattern may leave it out on purpose.
            if fnmatchcase(lost[len(root) :], f"*{where[len(root) + 1 :].replace('**/', '')}*"):
                raise DataError(
                    f"{shown(where)} has {len(shards)} of {count} shards, and lacks {shown(lost)}. Copy the rest, or "
                    "name those to read, as in part-{00000..00006}-of-00008.jsonl."
                )


def require_independent(paths: Iterable[str], by_chance: int = 0) -> None:
    """Refuses parallel files, such as inputs and their targets, in formats that have no names for columns.

    So many pairs of names may look parallel `by_chance`, as the titles of documents do.
    """
    roles = _LEADING | _FOLLOWING
    first: dict[tuple[str, ...], tuple[str, list[str]]] = {}
    for path in (path for path in paths if not path.endswith(_DOCUMENTS)):
        words = re.findall(r"[^\W\d_]+|\d+", shown(path).lower())
        following = [word for word in words if word in _FOLLOWING]
        other, its = first.setdefault(tuple(word for word in words if word not in roles), (path, following))
        if its != following and (by_chance := by_chance - 1) < 0:
            raise DataError(
                f"{shown(other)} and {shown(path)} look like parallel files, whose records belong together one by one. "
                "Join them as columns, such as input_ids and labels or prompt and completion, in Parquet or JSON "
                "Lines. If they are unrelated, give each a source of its own."
            )


def partitions(path: str) -> tuple[tuple[str, str | None], ...]:
    """The columns that Hive's layout keeps in the folders right above a file, as in `lang=en/year=2024/0.parquet`."""
    found = re.search(r"(?:^|/)((?:[^/=]+=[^/]*/)+)[^/]*$", shown(path))
    pairs = (folder.split("=", 1) for folder in (found[1].split("/")[:-1] if found else ()))
    return tuple((unquote(key), None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text)) for key, text in pairs)


def _is_meant(path: str, name: str, shapes: set[tuple[str, ...]], by_split: bool, options: ReadOptions) -> bool:
    """Whether a word such as `test` marks a split. In source code, Turing_test.txt and dev_forum.jsonl it does not.

    It does if the other files are named `by_split`, or if one of their `shapes` is this name without the word.
    """
    if options.document == "file" and (options.format or format_of(path)) == "text":
        if path.endswith(_DOCUMENTS):
            return False
        plainly = any(is_held_out(piece) and not _shape(piece) for piece in re.split("[/.]", name))
    else:
        plainly = is_held_out(_NO_SPLIT.sub("", name))
    return plainly or by_split or _shape(name) in shapes


def _words(name: str) -> list[str]:
    name = re.sub(r"(?i)(h[eo]ld)[-_ ]?out", lambda found: f" {found[1].lower()}out ", name)
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _shape(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _SPLITS and word not in _FILLERS)


def _extension(path: str) -> str:
    name = _uncompressed(re.sub(r"-\d+-of-\d+(?=(\.\w+)?$)", "", os.path.basename(shown(path)).lower()))
    return name.rpartition(".")[2] if "." in name else ""


def _foreign(path: str) -> tuple[str, str] | None:
    return _FOREIGN.get("zarr" if path.endswith("/zarr.json") else _extension(path))


def _is_hidden(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def _is_unknown(path: str) -> bool:
    return not (format_of(path) or _foreign(path) or path.endswith(_DOCUMENTS))


def _require_one_format(where: str, paths: Sequence[str]) -> None:
    examples = {format_of(path): os.path.basename(path) for path in reversed(paths)}
    if len(examples) > 1:
        listed = ", ".join(sorted(f"{name} ({example})" for name, example in examples.items()))
        raise DataError(
            f"{shown(where)} has files of several formats: {listed}. Pick some with a pattern such as *.jsonl; to read "
            "several formats, give `path` a list of patterns."
        )


def _uncompressed(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}.tar" if suffix == ".tgz" else stem if suffix.lower() in COMPRESSED_SUFFIXES else path


def _some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(os.path.basename(path) for path in paths[:3]) + more
