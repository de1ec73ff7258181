"""What the names of files say: which are data, in what format, of which split, and with which columns."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence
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
_NEVER_DATA = re.compile(
    r"""/(
        (__MACOSX | __pycache__ | @eaDir | lost\+found | _temporary | _tmp[^/]* | _staging | beam-temp-[^/]*)/.*
        | stores/[0-9a-f]{24}/.* | inputs/[0-9a-f]{24}\.json  # a cache, whatever its folder is called
        | (\._|~\$|\.git)[^/]* | \.DS_Store | Thumbs\.db | desktop\.ini | (md5|sha\d+)sums?(\.txt)?
        | (readme|licen[cs]e|notice|changelog|citation|copying)(\.(txt|md|rst|cff))?
        | _SUCCESS | _(common_)?metadata | _(started|committed)_\w+ | dataset_infos?\.json | features\.json
        | cache-[0-9a-f]{16}\w*\.arrow | [^/]*\.labels\.txt  # of `datasets.map` and TFDS
        | [^/]*((doc|sample|shuffle)_idx | (document|sample|shuffle)_index | \.idx)\.(npy|info)  # of Megatron and NeMo
        | [^/]*(~ | \.(crc|lock|md5|sha\d+|dvc|bak|orig))
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
_UNFINISHED = re.compile(r"\.(part|partial|crdownload|inprogress|aria2|_?\.?gstmp|tmp)$|\.incomplete\w*(/|$)")
_PROSE = (".md", ".rst", ".html", ".pdf")
_CODE = (".py", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".log")
_DOCUMENTS = (*_PROSE, *_CODE, ".c", ".h", ".cc", ".cpp", ".js", ".ts", ".java", ".go", ".rs")

_SPLIT_WORDS = {
    "train": "train training trainset",
    "validation": "val valid validation dev eval evaluation valset devset evalset heldout holdout",
    "test": "test testing testset devtest",
}
_SPLITS = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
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
    if named and not folder:
        chosen = visible
    elif named and named in map(format_of, visible):
        chosen = [path for path in visible if format_of(path) == named or (named != "text" and _is_unknown(path))]
    elif named:
        chosen = [path for path in visible if named == "text" or not path.endswith(_PROSE + _CODE)]
    else:
        # Such a format may keep its index in JSON, or in files that are hidden.
        if foreign := next((path for path in paths if _foreign(path) and not path.endswith(_PROSE)), None):
            raise DataError(f"{unknown_format(foreign)} To read other files beside it, pick them with a pattern.")
        chosen = [path for path in visible if format_of(path)]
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
    _require_one_copy(chosen)
    if "text" in kinds and 2 * sum(os.path.splitext(path)[0] in stems for path in chosen) > len(chosen):
        raise DataError(
            f"{shown(where)}: {_some(chosen)} look like the captions of the media files beside them. Pack both into "
            "a tar with `tar --sort=name`, or read the text alone with the pattern *.txt."
        )
    if left:
        logger.info("%s: not reading %s, which are notes, code or of another format.", shown(where), _some(left))
    return chosen


def marks(name: str) -> list[str]:
    """The split for each word of a name that stands for one."""
    return [_SPLITS[word] for word in _words(name) if word in _SPLITS]


def is_held_out(name: str) -> bool:
    """Whether the name of a split says that it is not to be trained on."""
    return bool(set(marks(name)) - {"train"})


def of_one_split(where: str, root: str, names: dict[str, str], options: ReadOptions) -> list[str]:
    """The files of the split that a source asks for, given the name by which each is judged.

    This is the one rule for folders, patterns and saved datasets. If the source asks for no split, by `split`, `where`
    or its pattern, then no name may be marked as test or validation data where another is not.
    """
    filtered = tuple(f"{column}=" for column in options.where)
    found = {
        path: marks("/".join(part for part in name.split("/") if not part.startswith(filtered)))
        for path, name in names.items()
    }
    by_pattern = is_held_out(where[len(root) :]) and not any("train" in own for own in found.values())
    if options.split == "all" or (options.split is None and by_pattern):
        return list(names)
    if options.split is not None:
        wanted = set(marks(options.split)) if options.split in _SPLITS else None
        chosen = [
            path
            for path, name in names.items()
            if (set(found[path]) - {"train"} or {"train"}) == wanted
            or options.split in re.split("[-./]", name)[-1 if wanted else 0 :]
        ]
        if not chosen:
            raise ConfigError(f"split: no file of {shown(where)} is named as {options.split!r}. Check it, or set all.")
        return chosen
    # A word that all the names have, as in eval_data/train.jsonl and eval_data/test.jsonl, tells none apart.
    counts = {path: (len(own) - own.count("train"), -own.count("train")) for path, own in found.items()}
    other = min(counts, key=counts.__getitem__, default="")
    suspects = [path for path, count in counts.items() if count[0] and count > counts[other]]
    shapes = {_shape(names[path]) for path in counts.keys() - suspects} if suspects else set()
    for path in suspects:
        # The title of a document, such as Turing_test.txt, marks no split.
        is_document = options.document == "file" and (options.format or format_of(path)) == "text"
        plainly = any(not _shape(piece) and is_held_out(piece) for piece in re.split("[/.]", names[path]))
        if not is_document or (not path.endswith(_DOCUMENTS) and (plainly or _shape(names[path]) in shapes)):
            pattern = shown(where if where != root else f"{root}/**")
            raise DataError(
                f"{shown(where)} holds data that is named for evaluation ({names[path]}) beside other data "
                f'({names[other]}). Pick one split, as in {{path: "{pattern}", split: train}}, or set split: all.'
            )
    return list(names)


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


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _shape(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _SPLITS and word != "of")


def _extension(path: str) -> str:
    name = _uncompressed(re.sub(r"-\d+-of-\d+(?=(\.\w+)?$)", "", os.path.basename(shown(path)).lower()))
    return name.rpartition(".")[2] if "." in name else ""


def _foreign(path: str) -> tuple[str, str] | None:
    return _FOREIGN.get("zarr" if path.endswith("/zarr.json") else _extension(path))


def _is_hidden(path: str) -> bool:
    return os.path.basename(path).startswith(".")


def _is_unknown(path: str) -> bool:
    return not (format_of(path) or _foreign(path) or path.endswith(_PROSE + _CODE))


def _require_one_format(where: str, paths: Sequence[str]) -> None:
    examples = {format_of(path): os.path.basename(path) for path in reversed(paths)}
    if len(examples) > 1:
        listed = ", ".join(sorted(f"{name} ({example})" for name, example in examples.items()))
        raise DataError(
            f"{shown(where)} has files of several formats: {listed}. Pick some with a pattern such as *.jsonl; to read "
            "several formats, give `path` a list of patterns."
        )


def _require_one_copy(paths: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for path in paths:
        if (other := seen.setdefault(_uncompressed(path), path)) != path:
            raise DataError(
                f"{shown(other)} and {shown(path)} look like two copies of one file. Pick one with a pattern, or name "
                "both in `path`."
            )


def _uncompressed(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return f"{stem}.tar" if suffix == ".tgz" else stem if suffix.lower() in COMPRESSED_SUFFIXES else path


def _some(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(os.path.basename(path) for path in paths[:3]) + more
