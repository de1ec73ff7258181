"""A finished store as a source's `path`. Nothing but its own folder is read."""

import os
from dataclasses import replace
from typing import Any

import orjson

from oneshape.collators import Collator
from oneshape.collators.identity import collator_identity, store_identity
from oneshape.config import SourceConfig
from oneshape.core.errors import ConfigError, StoreError
from oneshape.encoders.source import SourceEncoder
from oneshape.fs import storage
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import MANIFEST, Folder, fingerprint
from oneshape.readers import selection
from oneshape.store.reader import Store
from oneshape.store.shard import shard_file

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


def open_store(
    folder: Folder, source: SourceConfig, options: dict[str, Any], encoder: SourceEncoder, collator: Collator
) -> Store:
    """The store, if this configuration would have made it. `options` are the source's keys that change examples."""
    manifest = replace(folder, known_as=folder.name).read_json(MANIFEST)
    if manifest is None:
        raise StoreError(f"{folder.path} is a store that is not finished, or not wholly copied: it has no {MANIFEST}.")
    store = Store(replace(folder, known_as=fingerprint(manifest["recipe"])), manifest)
    if store.in_place:
        raise ConfigError(f"{folder.path} is only the index of files that are read in place. Name those in `path`.")
    if difference := _difference(store, options, encoder, collator):
        raise ConfigError(
            f"{source.label}: the store {folder.path} was made with {difference}. Use what it was made with, or "
            "prepare another store from the inputs."
        )
    return store


def _is_store(folder: Folder, source: SourceConfig) -> bool:
    if folder.remote and (storage.is_pattern(folder.path) or selection.format_of(folder.path) or "?" in folder.path):
        return False
    if not folder.remote and os.path.isfile(folder.file(shard_file(0, "key.npy"))):
        return True
    try:
        # Data may be called manifest.json too, and be large.
        size = storage.size(path := folder.file(MANIFEST), source.storage_options)
        return bool(size) and storage.read_head(path, source.storage_options, size or 0, len(_BEGINNING)) == _BEGINNING
    except (OSError, ValueError):
        return False


def _difference(store: Store, options: dict[str, Any], encoder: SourceEncoder, collator: Collator) -> str | None:
    made, given, identity = _as_stored([store.manifest["recipe"], options, encoder.identity])
    # The keys of text have done their work, and may be left out. Those of media also act when a row is filled.
    if key := _first_unlike(made["options"], given, given | made["options"] if encoder.takes_files else given):
        return _contrast(key, made["options"], given)
    # What is stored stays valid when a later version would read the same records otherwise.
    idle = {"version", "chat_template"} if store.kinds <= {"text", "tokens"} else {"version"}
    if key := _first_unlike(made["encoder"], identity, (made["encoder"] | identity).keys() - idle):
        if key == "special_tokens":
            return f"collator.wrap: {str(identity[key]).lower()}"
        if key in _PARTS:
            keys = f" (its source had the keys {made['options']})" if made["options"] != given else ""
            return f"another {_PARTS[key]}{keys}" if made["encoder"].get(key) else f"no {key.replace('_', ' ')}"
        return _contrast(key, made["encoder"], identity)
    ours = _as_stored(store_identity(collator))
    if "revision" not in store.manifest and not collator.needs.cuttable:
        ours = _as_stored(collator_identity(collator))
    theirs, ours = made["collator"] or {}, ours or {}
    if key := _first_unlike(theirs, ours, theirs | ours):
        if theirs.get("collator") != ours.get("collator"):
            return f"the collator {theirs.get('collator', 'causal_lm')}"
        return _contrast(key, theirs, ours)
    return None


def _as_stored(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


def _first_unlike(first: dict[str, Any], second: dict[str, Any], keys: Any) -> str | None:
    return next((key for key in sorted(keys, reverse=True) if first.get(key) != second.get(key)), None)


def _contrast(key: str, made: dict[str, Any], now: dict[str, Any]) -> str:
    then, here = (repr(values[key]) if key in values else "unset" for values in (made, now))
    return f"{key} {then}, where this configuration has {here}"
