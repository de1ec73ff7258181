"""Finished stores that are not found by their inputs: one that a source's `path` names, or one that a position does."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import orjson

from oneshape import readers
from oneshape.collators import Collator
from oneshape.collators.identity import code_identity, collator_identity, store_identity
from oneshape.config import SourceConfig
from oneshape.core.errors import ConfigError, StoreError
from oneshape.encoders.source import SourceEncoder, encoder_class
from oneshape.fs import storage
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST, Folder, fingerprint
from oneshape.prepare.stores import READING, stored_options
from oneshape.store import origin
from oneshape.store.reader import Store
from oneshape.store.shard import shard_file

Manifest = dict[str, Any]
_BEGINNING = b'{"checksum":"'
_PARTS = {
    "tokenizer": "tokenizer, or other special tokens",
    "chat_template": "chat template, or other variables for it",
}


def named_store(source: SourceConfig, base: str) -> Folder | None:
    """The folder that a source's `path` names, if that is a store."""
    # A long list of URLs would cost a request each.
    paths = [path for path in source.paths if len(source.paths) == 1 or not storage.is_url(path)]
    folders = (folder_at(path, base, source.storage_options) for path in paths)
    found = next((folder for folder in folders if _is_store(folder, source)), None)
    if found and len(source.paths) > 1:
        raise ConfigError(f"path: found the store {found.path} in a list. Give each store a source of its own.")
    return found


@dataclass
class Cache:
    """The cache folder, in which a store can be looked up by its examples.

    Attributes:
        upgrade: Gives a manifest as this version would have written it.
        in_use: Stores that are found without a look at the folder, wherever they lie.
    """

    folder: Folder
    upgrade: Callable[[Manifest], Manifest]
    in_use: dict[str, Store] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.folder, self.upgrade)

    def open(self, folder: Folder, source: SourceConfig, encoder: SourceEncoder, collator: Collator) -> Store:
        """The store in any folder, if this configuration could have made it. Nothing but that folder is read."""
        store = self._store(replace(folder, survey=self.folder.survey), source.storage_options)
        if store is None:
            raise StoreError(
                f"{folder.path} is a store that is not finished, or not wholly copied: it has no {MANIFEST}."
            )
        is_current = store.manifest["recipe"]["reading"] == READING
        if store.in_place and (is_current or origin.label_of(folder) is None):
            raise ConfigError(f"{folder.path} is only the index of files that are read in place. Name those in `path`.")
        difference = _of_reading(store, stored_options(source), encoder) or _of_collator(store, collator)
        if difference:
            raise ConfigError(
                f"{source.label}: the store {folder.path} was made with {difference}. Use what it was made with, or "
                "prepare another store from the inputs."
            )
        if store.in_place:
            store.verify()
        return store

    def find(self, data: str, collator: Collator) -> list[Store]:
        """The stores of these examples that suit the collator."""
        if data in self.in_use:
            return [self.in_use[data]]
        return [store for store in self._stores.get(data, ()) if not _of_collator(store, collator)]

    @cached_property
    def _stores(self) -> dict[str, list[Store]]:
        def sound(name: str) -> Store | None:
            with suppress(StoreError):
                return self._store(stores / name, {})
            return None

        found, stores = defaultdict(list), self.folder / "stores"
        for store in stores.each(sound, stores.names()):
            if store is not None:
                found[store.manifest["data"]].append(store)
        return found

    def _store(self, folder: Folder, storage_options: dict[str, Any]) -> Store | None:
        if (manifest := replace(folder, known_as=folder.name).read_json(MANIFEST)) is None:
            return None
        folder = replace(folder, known_as=fingerprint(manifest["recipe"]))
        return Store(folder, self.upgrade(manifest), None, storage_options)


def _is_store(folder: Folder, source: SourceConfig) -> bool:
    if folder.remote and (storage.is_pattern(folder.path) or readers.format_of(folder.path) or "?" in folder.path):
        return False
    if not folder.remote and os.path.isfile(folder.file(shard_file(0, "key.npy"))):
        return True
    try:
        # Data may be called manifest.json too, and be large.
        size = storage.size(path := folder.file(MANIFEST), source.storage_options)
        return bool(size) and storage.read_head(path, source.storage_options, size or 0, len(_BEGINNING)) == _BEGINNING
    except (OSError, ValueError):
        return False


def _of_reading(store: Store, options: dict[str, Any], encoder: SourceEncoder) -> str | None:
    made, given, identity = as_stored([store.manifest["recipe"], options, encoder.identity])
    # The keys of text have done their work, and may be left out. Those of media also act when a row is filled.
    needed = made["options"].keys() - {"transform"} if encoder.takes_files else set()
    if key := _first_unlike(made["options"], given, needed | given.keys()):
        return _contrast(key, made["options"], given)
    # Processed examples need no tokenizer, and documents no template.
    idle = set(identity) if not made["encoder"] else {"chat_template"} if store.kinds <= {"text", "tokens"} else set()
    if key := _first_unlike(made["encoder"], identity, (made["encoder"] | identity).keys() - idle):
        if key == "special_tokens":
            return f"collator.wrap: {str(identity[key]).lower()}"
        if key in _PARTS:
            keys = f" (its source had the keys {made['options']})" if made["options"] != given else ""
            return f"another {_PARTS[key]}{keys}" if made["encoder"].get(key) else f"no {key.replace('_', ' ')}"
        return _contrast(key, made["encoder"], identity)
    return None


def _of_collator(store: Store, collator: Collator) -> str | None:
    recipe = store.manifest["recipe"]
    theirs, ours = recipe["collator"] or {}, as_stored(store_identity(collator)) or {}
    if not store.manifest["converted"]:
        # Its sizes hold for the very options that it was made with, from which the fields follow.
        idle, ours = ("fields", "columns", "collator.truncation_side"), as_stored(collator_identity(collator))
        theirs, ours = ({key: each[key] for key in each if key not in idle} for each in (theirs, ours))
    if theirs.get("collator") != ours.get("collator"):
        return f"the collator {theirs.get('collator', 'causal_lm')}"
    if key := _first_unlike(theirs, ours, theirs | ours):
        return _contrast(key, theirs, ours)
    if recipe.get("code") and recipe["code"] != code_identity(collator, encoder_class(collator.needs)):
        return "other code of the collator or its encoder"
    return None


def as_stored(value: Any) -> Any:
    """A value as it comes back from a manifest."""
    return orjson.loads(orjson.dumps(value))


def _first_unlike(first: dict[str, Any], second: dict[str, Any], keys: Any) -> str | None:
    return next((key for key in sorted(keys, reverse=True) if first.get(key) != second.get(key)), None)


def _contrast(key: str, made: dict[str, Any], now: dict[str, Any]) -> str:
    then, here = (repr(values[key]) if key in values else "unset" for values in (made, now))
    return f"{key} {then}, where this configuration has {here}"
