"""`oneshape cache`."""

import argparse
import os
import re
from typing import Any, NamedTuple

from tqdm import tqdm

from oneshape.assemble import Assembler
from oneshape.config import Config, load_config
from oneshape.core.errors import ConfigError, OneshapeError, StoreError
from oneshape.core.printable import one_line, safe_message
from oneshape.fs import storage
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST, Folder
from oneshape.planning.build import PLANNING
from oneshape.prepare import contents
from oneshape.prepare.stores import READING
from oneshape.store import origin
from oneshape.tables.stored import StoredTable

_NAME = re.compile(r"[0-9a-f]{24}")
_UNFINISHED = "an unfinished part"


class _Entry(NamedTuple):
    """A store, whose size is without its plans, or a plan. `recipe` is None unless it is finished and readable."""

    folder: Folder
    size: int
    summary: str
    recipe: dict[str, Any] | None
    store: Folder | None = None


def cache(arguments: argparse.Namespace) -> None:
    """Lists the stores and plans of a cache, and removes those that are named or that the configurations do not use."""
    prune, words = arguments.prune is not None, [*arguments.configs, *(arguments.prune or ())]
    named = {name for word in words if _NAME.fullmatch(name := os.path.basename(word.rstrip("/")))}
    configs = {path: load_config(path) for path in words if os.path.basename(path.rstrip("/")) not in named}
    if prune and not configs:
        raise ConfigError("--prune keeps what the given configurations use, and none is given. Name at least one.")
    folder = _cache(arguments.folder, list(configs.values()))
    used = {place for path, config in configs.items() for place in _used_by(path, config)}
    entries = [entry for name in _names(folder / "stores") for entry in _entries(folder / "stores" / name)]
    options = next((config.storage_options for config in configs.values()), {})
    states = _states(entries, folder, used, named, options) if configs else {}
    for entry in entries:
        name, state = f"{'  plan' if entry.store else 'store '} {entry.folder.name}", states.get(entry.folder, "")
        print(f"{name} {_bytes(entry.size):>8}  {state:{8 if configs else 0}}{one_line(safe_message(entry.summary))}")
    print(one_line(f"{storage.shown(folder.path)} holds {_total(entries)}."))
    if not prune:
        return
    unused = [entry for entry in entries if states[entry.folder] == "unused"]
    if refused := named - {entry.folder.name for entry in unused}:
        raise ConfigError(f"--prune: {min(refused)} is not in this cache, or is used, busy or a link. Check the name.")
    if {"older", "orphan"} & set(states.values()):
        print("What is older or an orphan cannot be made again. To remove it, give its name after --prune.")
    if not unused:
        print("Nothing is unused.")
    elif arguments.yes or _agrees(unused):
        for entry in reversed(unused):
            entry.folder.delete()
        print(f"Removed {_total(unused)}.")


def _states(
    entries: list[_Entry], cache: Folder, used: set[str], named: set[str], options: dict[str, Any]
) -> dict[Folder, str]:
    """Why each entry stays, or else `unused`. A store comes before its plans."""
    links = {e.folder for e in entries if _place(e.folder) != _place(cache) + e.folder.path.removeprefix(cache.path)}
    busy = {entry.store or entry.folder for entry in entries if entry.folder not in links and entry.folder.is_locked()}
    states: dict[Folder, str] = {}

    def state(entry: _Entry) -> str:
        if _place(entry.folder) in used:
            return "used"
        if (entry.store or entry.folder) in busy:
            return "busy"
        if entry.folder in links:
            return "link"
        with_store = entry.store and states[entry.store] == "unused"
        if with_store or entry.folder.name in named or entry.summary.startswith(_UNFINISHED):
            return "unused"
        if _is_older(entry):
            return "older"
        if entry.store:
            # Only a saved position, and no configuration, leads to the plan of what a change left of a pass.
            return "kept" if states[entry.store] != "used" or "legs" in (entry.recipe or ()) else "unused"
        return "unused" if _has_inputs(entry, cache, options) else "orphan"

    for entry in entries:
        states[entry.folder] = state(entry)
    return states


def _is_older(entry: _Entry) -> bool:
    """Whether this version would make it otherwise. A run that began with it goes on from it."""
    key, version = ("planning", PLANNING) if entry.store else ("reading", READING)
    return entry.recipe is not None and entry.recipe.get(key) != version


def _has_inputs(entry: _Entry, cache: Folder, options: dict[str, Any]) -> bool:
    """Whether a store's input files are known to be there. A web address is noted without its key, so is not tried."""
    if entry.recipe is None or (paths := origin.paths_of(entry.folder)) is None:
        return False
    media = contents.referenced_sample(cache, digest) if (digest := entry.recipe.get("references")) else []
    if media is None or any(path.startswith(("http://", "https://")) for path in paths + media):
        return False
    try:
        return contents.signatures(paths + media, options).keys() == {*paths, *media}
    except OneshapeError:
        return False


def _cache(given: str | None, configs: list[Config]) -> Folder:
    if given is not None or not configs:
        return folder_at(given or Config.cache, os.getcwd(), configs[0].storage_options if configs else {})
    caches = [folder_at(config.cache, config.base, config.storage_options) for config in configs]
    if len(places := sorted(set(map(_place, caches)))) > 1:
        raise ConfigError(f"found several caches, {places[0]} and {places[1]}. Choose one with --folder.")
    return caches[0]


def _used_by(path: str, config: Config) -> list[str]:
    asked: list[Folder] = []
    try:
        assembler = Assembler(config, survey=asked)
        for split in ["train", "validation"] if config.validation else ["train"]:
            run = assembler.run(split)
            tables = [source.table for source in run.sources]
            asked += [table.store.folder for table in tables if isinstance(table, StoredTable)]
            asked += [own.folder for at, s in enumerate(run.sources) for own in s.ordered_passes(run.key(at))]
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
        plans.append(_Entry(store / "plans" / name, size, *_summary(store / "plans" / name), store))
    summary, recipe = _summary(store)
    summary += f" of {origin.label_of(store) or 'a source that is not noted'}"
    entry = _Entry(store, sum(sizes.values()) - sum(plan.size for plan in plans), summary, recipe)
    return [entry._replace(summary=f"{summary}, as another version read it") if _is_older(entry) else entry, *plans]


def _summary(folder: Folder) -> tuple[str, dict[str, Any] | None]:
    """What a store or a plan holds, and its recipe."""
    try:
        manifest = folder.read_json(MANIFEST)
    except StoreError:
        return "an unreadable manifest", None
    if manifest is None:
        return _UNFINISHED, None
    recipe = manifest["recipe"]
    if "shards" in manifest:
        return f"{sum(shard['examples'] for shard in manifest['shards']):,} examples", recipe
    if "ordered" in recipe:
        return f"the rows of pass {recipe['ordered']}, in the order of training", recipe
    budget = ", ".join(f"{limit:,} {name}" for name, limit in recipe.get("budget", {}).items())
    rest = "the rest of a pass after a change" if "legs" in recipe else None
    return ", ".join(filter(None, [f"packing: {recipe.get('packing')}", budget, recipe.get("split"), rest])), recipe


def _agrees(unused: list[_Entry]) -> bool:
    print("A job that is reading one of these will fail.")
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
