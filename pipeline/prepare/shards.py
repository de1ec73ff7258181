"""Cuts a source's files into shards, and has the workers write those that are missing."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from oneshape import readers
from oneshape.core.errors import DataError
from oneshape.core.printable import one_line
from oneshape.prepare.contents import Signature
from oneshape.prepare.job import ShardJob, Task
from oneshape.prepare.workers import Workers, in_order
from oneshape.readers import megatron
from oneshape.readers.chunk import InputFile
from oneshape.store.digest import Digest
from oneshape.store.shard import forget_shards

logger = logging.getLogger("oneshape")

_ENOUGH_STREAMS = 16
"""So many workers, each with a compressed file of its own, outrun one process that unpacks for any number of them."""
_FETCHED_BY_A_SHARD = 2**31


def write_shards(
    job: ShardJob,
    files: Sequence[InputFile],
    signatures: dict[str, Signature],
    *,
    label: str,
    workers: Workers,
    target: int,
    work: int,
) -> dict[str, Any]:
    """Returns the manifest's `data` and `shards`. `target` is the bytes of a shard, and `work` those of all input."""
    total = sum(file.size for file in files)
    # A byte may become a token of four bytes. What records fetch from the web is not counted in `work`.
    temporary = max(4 * target * work // max(total, 1), _FETCHED_BY_A_SHARD if job.options.fetch_urls else 1)
    shards: list[dict[str, Any]] = []
    # A shard may begin within a file. Its `base` is the file's number and the lines of it that earlier shards hold.
    base, refusal, mismatch = [0, 0], None, None

    def from_start(file: int, number: int) -> list[int]:
        return [file, number + (base[1] if file == base[0] else 0)]

    with (
        workers(job, work) as pool,
        tqdm(total=total, desc=one_line(f"Preparing {label}")[:60], unit="B", unit_scale=True, delay=1) as bar,
    ):
        for size, outcome in in_order(pool, _tasks(job, files, signatures, target, pool.width), temporary):
            if outcome.refusal and not refusal:
                logger.warning("%s: text is left to the slower tokenizer, as %s.", label, refusal := outcome.refusal)
            if mismatch := outcome.mismatch:
                break
            for shard in outcome.shards:
                if shard["name"] == len(shards):
                    del shard["name"]
                shards.append(shard | {"base": base})
                base = from_start(*shard["end"])
            if outcome.error:
                file, number = from_start(*outcome.error[:2])
                place, reason = readers.place(files[file], number), outcome.error[2]
                raise (
                    bad_record(place, reason, job.options.in_place)
                    if outcome.skippable
                    else DataError(f"{place}: {reason}")
                )
            bar.update(min(total - bar.n, size))
    if mismatch:
        logger.warning(
            "%s: fastokens gave other ids than the tokenizer for %s, so the tokenizer itself now encodes all of this "
            "source again. Set `engine: reference` on the source to begin that way.",
            *(label, mismatch),
        )
        forget_shards(job.folder)
        slower = replace(job, use_engine=False)
        return write_shards(slower, files, signatures, label=label, workers=workers, target=target, work=work)
    if again := job.settled(shards):
        return write_shards(again, files, signatures, label=label, workers=workers, target=target, work=work)
    if job.options.in_place:
        _place(shards, files, job)
    digest = functools.reduce(Digest.then, (Digest(int(s["digest"]), s["examples"]) for s in shards), Digest())
    return {"data": str(digest), "shards": shards}


def bad_record(place: str, reason: str, in_place: bool = False) -> DataError:
    """The error for a record that stops `prepare`."""
    way_out = "unset in_place and set on_error: skip" if in_place else "set on_error: skip"
    return DataError(f"{place}: {reason} To leave out and count such records, {way_out}.")


def _tasks(
    job: ShardJob, files: Sequence[InputFile], signatures: dict[str, Signature], target: int, width: int
) -> Iterator[Task]:
    """The input in shards whose bounds follow from the input alone, so that every run writes the same store."""
    total, task, size = sum(file.size for file in files), Task(0, [], {}), 0
    for number, file in enumerate(files):
        own = {path: signatures[path] for path in readers.content_paths(file)}
        if readers.is_stream(file, target):
            if task.chunks:
                yield task
            stream = Task(task.shard + bool(task.chunks), [], own, stream=(number, file, target))
            # A file that is a large share of the work is unpacked here, so that all workers can encode it.
            handed_over = width > 1 and file.size * min(width, _ENOUGH_STREAMS) <= total
            yield from [stream] if handed_over else stream.parts(job.options)
            task, size = Task(stream.shard + 1, [], {}), 0
            continue
        for index, chunk in enumerate(readers.chunks(file, job.options, target)):
            if task.chunks and (index or size + chunk.size > target or job.options.in_place):
                yield task
                task, size = Task(task.shard + 1, [], {}), 0
            task.chunks.append((number, file.path, chunk))
            task.signatures.update(own)
            size += chunk.size
    if task.chunks:
        yield task


def _place(shards: list[dict[str, Any]], files: Sequence[InputFile], job: ShardJob) -> None:
    """Notes where in its file each shard's tokens lie. They follow each other up to the file's end."""
    ends, itemsizes = [file.size for file in files], [megatron.token_bytes(file, job.options) for file in files]
    if 1 in itemsizes:
        raise DataError(f"in_place: the tokens of {files[itemsizes.index(1)]} have one byte, expected more. Unset it.")
    for shard in reversed(shards):
        file = shard["end"][0]
        ends[file] -= shard["in_place"]["tokens"] * itemsizes[file]
        shard["in_place"] |= {"offset": ends[file], "itemsize": itemsizes[file]}
