"""`oneshape cache`."""

import argparse
import os
import re
from typing import NamedTuple

from tqdm import tqdm

from oneshape.assemble import Assembler
from oneshape.config import Config, load_config
from oneshape.core.errors import ConfigError, OneshapeError, StoreError
from oneshape.core.printable import one_line
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST, Folder, surveying
from oneshape.store import origin
from oneshape.tables.stored import StoredTable

_NAME = re.compile(r"[0-9a-f]{24}")


class _Entry(NamedTuple):
    """A store, whose size is without its plans, or a plan."""

    folder: Folder
    size: int
    summary: str
    store: Folder | None = None
    steered: bool = False
    """Whether it plans what a change left of a pass. Only a saved position, and no configuration, leads to it."""


def cache(arguments: argparse.Namespace) -> None:
    """Lists the stores and plans of a cache, and removes those that the configurations do not use."""
    configs = {path: load_config(path) for path in arguments.configs}
    if arguments.prune and not configs:
        raise ConfigError("--prune keeps what the given configurations use, and none is given. Name at least one.")
    folder = _cache(arguments.folder, list(configs.values()))
    used = {place for path, config in configs.items() for place in _used_by(path, config)}
    entries = [entry for name in _names(folder / "stores") for entry in _entries(folder / "stores" / name)]
    busy = {entry.store or entry.folder for entry in entries if entry.folder.is_locked()}
    unused = []
    for entry in entries:
        state = _state(entry, used, busy)
        unused += [entry] if state == "unused" else []
        name = f"{'  plan' if entry.store else 'store '} {entry.folder.name}"
        print(f"{name} {_bytes(entry.size):>8}  {f'{state:8}' if configs else ''}{one_line(entry.summary)}")
    print(f"{folder.path} holds {_total(entries)}.")
    if arguments.prune and not unused:
        print("Nothing is unused.")
    elif arguments.prune and (arguments.yes or _agrees(unused)):
        for entry in reversed(unused):
            entry.folder.delete()
        print(f"Removed {_total(unused)}.")


def _state(entry: _Entry, used: set[str], busy: set[Folder]) -> str:
    if _place(entry.folder) in used:
        return "used"
    if entry.steered and entry.store and _place(entry.store) in used:
        return "kept"
    return "busy" if (entry.store or entry.folder) in busy else "unused"


def _cache(given: str | None, configs: list[Config]) -> Folder:
    if given is not None or not configs:
        return folder_at(given or Config.cache, os.getcwd(), configs[0].storage_options if configs else {})
    caches = [folder_at(config.cache, config.base, config.storage_options) for config in configs]
    if len(places := sorted(set(map(_place, caches)))) > 1:
        raise ConfigError(f"found several caches, {places[0]} and {places[1]}. Choose one with --folder.")
    return caches[0]


def _used_by(path: str, config: Config) -> list[str]:
    try:
        with surveying() as asked:
            assembler = Assembler(config)
            for split in ["train", "validation"] if config.validation else ["train"]:
                tables = [source.table for source in assembler.run(split).sources]
                asked += [table.store.folder for table in tables if isinstance(table, StoredTable)]
    except OneshapeError as error:
        raise type(error)(f"cannot tell what {path} uses: {error}") from None
    return [_place(folder) for folder in asked]


def _place(folder: Folder) -> str:
    """What all spellings of a folder's path have in common."""
    return folder.path.partition("://")[2] if folder.remote else os.path.realpath(folder.path)


def _names(folder: Folder) -> list[str]:
    return [name for name in folder.names() if _NAME.fullmatch(name)]


def _entries(store: Folder) -> list[_Entry]:
    sizes, plans = store.sizes(), []
    for name in _names(store / "plans"):
        size = sum(sizes[path] for path in sizes if path.startswith(f"plans/{name}/"))
        summary, steered = _summary(store / "plans" / name)
        plans.append(_Entry(store / "plans" / name, size, summary, store, steered))
    summary = f"{_summary(store)[0]} of {origin.label_of(store) or 'a source that is not noted'}"
    return [_Entry(store, sum(sizes.values()) - sum(plan.size for plan in plans), summary), *plans]


def _summary(folder: Folder) -> tuple[str, bool]:
    """What a store or a plan holds, and whether it is the plan of a steered run."""
    try:
        manifest = folder.read_json(MANIFEST)
    except StoreError:
        return "an unreadable manifest", False
    if manifest is None:
        return "an unfinished part", False
    if "shards" in manifest:
        return f"{sum(shard['examples'] for shard in manifest['shards']):,} examples", False
    recipe = manifest["recipe"]
    budget = ", ".join(f"{limit:,} {name}" for name, limit in recipe.get("budget", {}).items())
    rest = "the rest of a pass after a change" if (steered := "legs" in recipe) else None
    return ", ".join(filter(None, [f"packing: {recipe.get('packing')}", budget, recipe.get("split"), rest])), steered


def _agrees(unused: list[_Entry]) -> bool:
    print("A store whose inputs are gone cannot be made again, and a job that is reading one will fail.")
    try:
        answer = input(f"Remove {_total(unused)}? [y/N] ")
    except EOFError:
        answer = ""
    if not (agreed := answer.strip().lower() in ("y", "yes")):
        print("Nothing was removed. With --yes, there is no question.")
    return agreed


def _total(entries: list[_Entry]) -> str:
    plans = sum(entry.store is not None for entry in entries)
    return f"{len(entries) - plans:,} store(s) and {plans:,} plan(s), {_bytes(sum(entry.size for entry in entries))}"


def _bytes(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
