"""Finds the store of a source, or writes it."""

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oneshape import readers
from oneshape.collators import Collator
from oneshape.collators.identity import code_identity, collator_identity, store_identity
from oneshape.config import NOT_STORED, SourceConfig
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import changed_fields
from oneshape.encoders.source import SourceEncoder, encoder_class
from oneshape.fs import storage
from oneshape.fs.folder import FORMAT, Folder, fingerprint
from oneshape.prepare import contents
from oneshape.prepare.contents import Note, referenced_digest
from oneshape.prepare.job import ShardJob
from oneshape.prepare.shards import bad_record, write_shards
from oneshape.prepare.transform import Transform
from oneshape.prepare.workers import Workers, local_workers
from oneshape.readers import listing
from oneshape.readers.chunk import InputFile
from oneshape.records.notes import LEFT_OUT
from oneshape.store import origin
from oneshape.store.reader import Store
from oneshape.store.shard import forget_shards

READING = 2
"""Raised whenever the same files and options come to give other examples. It is part of a store's fingerprint."""
SMALLEST_SHARD, LARGEST_SHARD = 2**21, 2**28
_MUCH_TEXT = 2**26
WORTH_ENGINE = 2**23
"""Below this many bytes, the tokenizer's own threads finish in about the time that the fast engine takes to load."""


def stored_options(source: SourceConfig) -> dict[str, Any]:
    """The keys of a source that change its examples."""
    return {key: value for key, value in changed_fields(source).items() if key not in (*NOT_STORED, "engine")}


def prepare_store(
    source: SourceConfig,
    encoder: SourceEncoder,
    collator: Collator,
    *,
    base: str,
    cache: Folder,
    workers: Workers = local_workers,
    withheld: Collection[Hashable] | None = None,
    eos_id: int | None = None,
    pad_id: int | None = None,
) -> Store:
    """The store of a source. Of several hosts that share the cache, one writes it and the others wait.

    `withheld` has the identities of the files that belong to validation. `eos_id` and `pad_id` are for bare token ids.
    """
    options = stored_options(source)
    transform = Transform(source.transform, base) if source.transform else None
    files, listed = listing.find_files(source.paths, base, source, withheld, eos_id, pad_id)
    if source.in_place:
        _require_indexable(files, source, collator)
    paths = [path for file in files for path in readers.content_paths(file)]
    signatures = contents.signatures(paths, source.storage_options, listed)
    sizes = {file.path: file.size for file in files}
    _require_unchanged(p for p in paths if p not in signatures or sizes.get(p) not in (None, signatures[p].size))
    digests = contents.digests(signatures, source.storage_options, cache)
    files = _told_apart(files, digests, source, cache)
    recipe = {
        "format": FORMAT,
        "reading": READING,
        "inputs": fingerprint([[digests[path] for path in paths], [file.form for file in files]]),
        "options": options,
        "encoder": encoder.identity,
        "collator": store_identity(collator),
        "code": code_identity(collator, encoder_class(collator.needs)),
    }
    if transform:
        recipe["transform"] = transform.digest
    references, referenced_bytes = None, 0
    if encoder.takes_files:
        key = [{**recipe, "collator": collator_identity(collator)}, base, source.media_root]
        references = functools.partial(
            referenced_digest, files, source, encoder.referenced_files, cache, key, transform
        )
        recipe["references"], referenced_bytes = references()
    folder = cache / "stores" / fingerprint(recipe)
    total = sum(file.size for file in files)
    # A few lines may name gigabytes of media, so a shard gets the records that stand for its share of all the bytes.
    work = total + referenced_bytes
    # Text is encoded so fast that the files of a small shard would cost as much again.
    least = SMALLEST_SHARD * (4 if work > _MUCH_TEXT and not encoder.takes_files else 1)
    target = max(1, min(max(work // 1024, least), LARGEST_SHARD) * total // max(work, 1))
    use_engine = source.engine == "auto" and sum(map(readers.unpacked_size, files)) > WORTH_ENGINE
    job = ShardJob(folder, encoder, source.on_error == "skip", source, use_engine, transform)

    def require_same_inputs() -> None:
        now = contents.signatures(paths, source.storage_options)
        _require_unchanged(path for path in paths if now.get(path) != signatures[path])

    def write() -> dict[str, Any]:
        origin.record(folder, storage.shown(source.label), files, base)
        try:
            manifest = write_shards(
                job, files, signatures, label=source.label, workers=workers, target=target, work=work
            )
        except DataError:
            # A record that seems broken may only have been half written.
            require_same_inputs()
            raise
        require_same_inputs()
        if references and references()[0] != recipe["references"]:
            forget_shards(folder)
            _require_unchanged([f"a file that the records of {source.label} name"])
        written, needs = Store(folder, manifest), collator.needs
        first_key = f"{written.numbers('key', np.zeros(1, np.int64))[0]:x}" if len(written) else None
        return manifest | {"converted": needs.cuttable or needs.columnar, "first_key": first_key}

    return Store(folder, folder.manifest(recipe, write), files, source.storage_options)


def _told_apart(
    files: list[InputFile], digests: dict[str, str], source: SourceConfig, cache: Folder
) -> list[InputFile]:
    """The files with their true formats. Telling JSON from JSON Lines at a URL takes a request a file, so is noted."""
    if not any(file.format == "json" and storage.is_url(file.path) for file in files):
        return listing.told_apart(files, source)
    note = Note(
        cache / "inputs", [[[digests[file.path], file.format] for file in files], source.encoding, source.records_key]
    )
    if formats := note.value.get("formats"):
        return [replace(file, format=kind) for file, kind in zip(files, formats, strict=True)]
    files = listing.told_apart(files, source)
    note.write({"formats": [file.format for file in files]})
    return files


def _require_indexable(files: Sequence[InputFile], source: SourceConfig, collator: Collator) -> None:
    if other := next((file for file in files if file.format != "megatron"), None):
        raise ConfigError(f"in_place: {other} is {other.format}, expected Megatron's .bin and .idx. Unset it.")
    if not collator.needs.cuttable or source.where or source.transform:
        culprit = "`where`" if source.where else "`transform`" if source.transform else f"the collator {collator.name}"
        raise ConfigError(f"in_place does not go with {culprit}, which needs a copy of the tokens. Unset it.")


def require_examples(store: Store, source: SourceConfig) -> None:
    """Raises if a store is empty, or has left out records that the source does not allow it to."""
    if store.skipped and source.on_error != "skip":
        raise bad_record(*next(store.skips()))
    found = {name for shard in store.manifest["shards"] for name in shard.get("where_found", ())}
    if (len(store) or store.filtered) and (missing := [name for name in source.where if name not in found]):
        raise DataError(f"{source.label}: where.{missing[0]}: no record has this column. Check its spelling.")
    if not len(store):
        advice = "Check `path`."
        if store.filtered:
            advice = f"`where` leaves out {store.filtered:,} records. Check its values."
        elif store.discarded:
            advice = f"The transform leaves out {store.discarded:,} records. Check what it returns."
        elif whys := [note.removeprefix(LEFT_OUT) for note in store.notes if note.startswith(LEFT_OUT)]:
            advice = f"Its records have {' or '.join(whys)}. Check `columns`."
        elif store.skipped:
            advice = "All {:,} records are broken; the first is {}: {}".format(store.skipped, *next(store.skips()))
        raise DataError(f"{source.label}: found no example, expected at least one. {advice}")


def _require_unchanged(changed: Iterable[str]) -> None:
    if (path := next(iter(changed), None)) is not None:
        raise DataError(
            f"{storage.shown(path)} changed while it was being prepared. Prepare again once it is complete."
        )
