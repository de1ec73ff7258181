"""Finds the store of a source, or writes it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from oneshape import readers
from oneshape.collators import Collator
from oneshape.collators.errors import DataError
from oneshape.collators.identity import collator_identity, store_identity
from oneshape.collators.options import changed_fields
from oneshape.config import NOT_STORED, SourceConfig
from oneshape.encoders.source import SourceEncoder
from oneshape.prepare import contents
from oneshape.prepare.contents import Signature
from oneshape.prepare.job import ShardJob, Task
from oneshape.prepare.references import referenced_digest
from oneshape.prepare.workers import Workers, in_order, local_workers
from oneshape.printable import one_line
from oneshape.readers import storage
from oneshape.readers.chunk import InputFile
from oneshape.store.digest import Digest
from oneshape.store.folder import FORMAT, MANIFEST, Folder, fingerprint
from oneshape.store.reader import Store
from oneshape.store.shard import shard_file

REVISION = 1
"""Marks a store whose columnar examples are converted, and whose shards have notes. The first release wrote no mark."""

SMALLEST_SHARD, LARGEST_SHARD = 2**21, 2**28


def prepare_store(
    source: SourceConfig,
    encoder: SourceEncoder,
    collator: Collator,
    *,
    base: str,
    cache: Folder,
    workers: Workers = local_workers,
) -> Store:
    """The store of a source. Of several hosts that share the cache, one writes it and the others wait."""
    files = readers.list_files(source.paths, base, source)
    paths = [path for file in files for path in readers.content_paths(file)]
    signatures = contents.signatures(paths, source.storage_options)
    sizes = {file.path: file.size for file in files}
    _require_unchanged(p for p in paths if p not in signatures or sizes.get(p) not in (None, signatures[p].size))
    digests = contents.digests(signatures, source.storage_options, cache)
    recipe = {
        "format": FORMAT,
        "inputs": fingerprint([[digests[path] for path in paths], [file.format for file in files]]),
        "options": {key: value for key, value in changed_fields(source).items() if key not in NOT_STORED},
        "encoder": encoder.identity,
        "collator": store_identity(collator),
    }
    references, referenced_bytes = None, 0
    if encoder.takes_files:
        key = [{**recipe, "collator": collator_identity(collator)}, base, source.media_root]
        references = functools.partial(referenced_digest, files, source, encoder.referenced_files, cache, key)
        recipe["references"], referenced_bytes = references()
    recipe = _released_recipe(recipe, collator, cache) or recipe
    folder = cache / "stores" / fingerprint(recipe)
    job = ShardJob(folder, encoder, source.on_error == "skip", source.storage_options, source.where)

    def require_same_inputs() -> None:
        now = contents.signatures(paths, source.storage_options)
        _require_unchanged(path for path in paths if now.get(path) != signatures[path])

    def write() -> dict[str, Any]:
        try:
            manifest = _write_shards(job, files, signatures, source, workers, referenced_bytes)
        except DataError:
            # A record that seems broken may only have been half written.
            require_same_inputs()
            raise
        require_same_inputs()
        if references and references()[0] != recipe["references"]:
            for shard in range(len(manifest["shards"])):
                folder.remove(shard_file(shard, "json"))
            _require_unchanged([f"a file that the records of {source.label} name"])
        return manifest

    manifest = folder.manifest(recipe, write)
    store = Store(folder, manifest, files)
    if store.skipped and not job.skip_errors:
        raise _bad_record(*next(store.skips()))
    found = {name for shard in manifest["shards"] for name in shard.get("where_found", ())}
    if (len(store) or store.filtered) and (missing := [name for name in source.where if name not in found]):
        raise DataError(f"{source.label}: where.{missing[0]}: no record has this column. Check its spelling.")
    if not len(store):
        advice = "Check `path`."
        if store.filtered:
            advice = f"`where` leaves out {store.filtered:,} records. Check its values."
        elif store.skipped:
            advice = "All {:,} records are broken; the first is {}: {}".format(store.skipped, *next(store.skips()))
        raise DataError(f"{source.label}: found no example, expected at least one. {advice}")
    return store


def _released_recipe(recipe: dict[str, Any], collator: Collator, cache: Folder) -> dict[str, Any] | None:
    """The recipe of a store that an earlier version wrote for this very collator, if the cache has one."""
    earlier = {**recipe, "collator": collator_identity(collator)}
    if collator.needs.cuttable or earlier == recipe:
        return None
    manifest = (cache / "stores" / fingerprint(earlier)).read_json(MANIFEST)
    return earlier if manifest and "revision" not in manifest else None


def _write_shards(
    job: ShardJob,
    files: Sequence[InputFile],
    signatures: dict[str, Signature],
    source: SourceConfig,
    workers: Workers,
    referenced_bytes: int,
) -> dict[str, Any]:
    """Writes the shards that are missing, and returns the manifest."""
    total = sum(file.size for file in files)
    # A few lines may name gigabytes of media, so a shard gets the records that stand for its share of all the bytes.
    work = total + referenced_bytes
    target = max(1, min(max(work // 1024, SMALLEST_SHARD), LARGEST_SHARD) * total // max(work, 1))
    shards: list[dict[str, Any]] = []
    # A shard may begin within a file. Its `base` is the file's number and the lines of it that earlier shards hold.
    base = [0, 0]
    with (
        workers(job, work) as pool,
        tqdm(total=total, desc=one_line(f"Preparing {source.label}")[:60], unit="B", unit_scale=True, delay=1) as bar,
    ):
        for task, shard in in_order(pool, _tasks(files, signatures, source, target)):
            file, number, *reason = shard.get("error") or shard["end"]
            number += base[1] if file == base[0] else 0
            if reason:
                raise _bad_record(readers.place(files[file], number), *reason)
            shards.append(shard | {"base": base})
            base = [file, number]
            bar.update(min(total - bar.n, sum(chunk.size for *_, chunk in task.chunks)))
    digest = functools.reduce(Digest.then, (Digest(int(s["digest"]), s["examples"]) for s in shards), Digest())
    return {"data": str(digest), "shards": shards, "revision": REVISION}


def _tasks(
    files: Sequence[InputFile], signatures: dict[str, Signature], source: SourceConfig, target: int
) -> Iterator[Task]:
    """The input in shards whose bounds follow from the input alone, so that every run writes the same store."""
    task, size = Task(0, [], {}), 0
    for number, file in enumerate(files):
        for index, chunk in enumerate(readers.chunks(file, source, target)):
            if task.chunks and (index or size + chunk.size > target):
                yield task
                task, size = Task(task.shard + 1, [], {}), 0
            task.chunks.append((number, file.path, chunk))
            task.signatures.update({path: signatures[path] for path in readers.content_paths(file)})
            size += chunk.size
    if task.chunks:
        yield task


def _require_unchanged(changed: Iterable[str]) -> None:
    if (path := next(iter(changed), None)) is not None:
        raise DataError(
            f"{storage.shown(path)} changed while it was being prepared. Prepare again once it is complete."
        )


def _bad_record(place: str, reason: str) -> DataError:
    return DataError(f"{place}: {reason} To leave out and count such records, set on_error: skip.")
