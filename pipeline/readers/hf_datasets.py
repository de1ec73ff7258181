"""Hugging Face datasets, as the Arrow files that hold them: saved folders, and whatever `load_dataset` takes."""

import os
import re
from collections.abc import Mapping
from typing import Any

from oneshape.config.files import ReadOptions
from oneshape.core.errors import ConfigError, DataError, located, suggest
from oneshape.fs import storage
from oneshape.readers import names
from oneshape.readers.chunk import InputFile
from oneshape.readers.values import decode_object


def saved_files(folder: str, found: Mapping[str, Any], options: ReadOptions, training: bool) -> dict[str, str]:
    """The files of a saved dataset in its order, each with its folder and the split that it was saved as.

    Beside them may lie the caches of `map`, which are no part of it.
    """
    parts: dict[str, str | None] = {folder: None}
    if f"{folder}/dataset_dict.json" in found:
        splits = _field(f"{folder}/dataset_dict.json", "splits", options)
        chosen = splits if options.split == "all" else [_chosen(storage.shown(folder), splits, options.split, training)]
        parts = dict.fromkeys(f"{folder}/{split}" for split in chosen)
    else:
        # Both parts of a split keep the name of the whole, so the name of the folder says more.
        saved_as = _field(f"{folder}/state.json", "_split", options, required=False)
        parts[folder] = None if names.marks(os.path.basename(folder)) else saved_as
    return {
        f"{part}/{entry['filename']}": f"{part}/{split}" if split else part
        for part, split in parts.items()
        for entry in _field(f"{part}/state.json", "_data_files", options)
    }


def load(path: str, options: ReadOptions, training: bool) -> list[InputFile]:
    """The files in which `load_dataset` caches a split. From version 4 on, it runs no dataset's code."""
    label = storage.shown(path)
    try:
        import datasets
    except ImportError:
        raise ConfigError(
            f"loading {label} by name needs `datasets`. Run `pip install 'oneshape[datasets]'`."
        ) from None
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise ConfigError(f"found datasets {datasets.__version__}, which may run a dataset's code. Install 4 or later.")
    try:
        loaded = datasets.load_dataset(
            path,
            options.subset,
            split=options.split,
            revision=options.revision,
            storage_options=options.storage_options or None,
            keep_in_memory=False,
        )
        split = options.split or _chosen(label, list(loaded), None, training)
        dataset = loaded if options.split else loaded[split]
        if not re.fullmatch(r"[\w.]+", split):
            # A slice such as train[:10%] is a view of the whole split's files. This gives it a file of its own.
            dataset = dataset.flatten_indices()
    except ConfigError:
        raise
    except Exception as error:
        # Its errors share no base class, and for a file that does not parse, the cause is what says why.
        reason = storage.without_secrets(f"{error} {error.__cause__ or ''}", options.storage_options)
        reason = " ".join(reason.split()).rstrip(".")
        raise DataError(f"datasets cannot load {label}: {reason}. Check `path`, `subset` and `split`.") from None
    paths = [entry["filename"] for entry in dataset.cache_files]
    parts = [f", part {number}" if len(paths) > 1 else "" for number in range(1, len(paths) + 1)]
    return [
        InputFile(name, os.path.getsize(name), "arrow", f"{label}, split {split}{part}")
        for name, part in zip(paths, parts, strict=True)
    ]


def _chosen(dataset: str, splits: list[str], split: str | None, training: bool) -> str:
    """The split that a source asks for. It need not ask for the only one, unless it would train on test data."""
    if split is None:
        if len(splits) != 1 or (training and names.is_held_out(splits[0])):
            raise ConfigError(f"{dataset} has the splits {', '.join(splits)}. Name one in `split`.")
        return splits[0]
    if split not in splits:
        raise ConfigError(f"split: {dataset} has none named {split!r}. {suggest(split, splits)}")
    return split


def _field(path: str, name: str, options: ReadOptions, required: bool = True) -> Any:
    with storage.open_file(path, options.storage_options) as file, located(storage.shown(path)):
        value = decode_object(file.read(), 1).get(name)
        if required and not isinstance(value, list):
            raise DataError(f"found no list {name!r}, which `save_to_disk` writes. Save the dataset again.")
    return value
