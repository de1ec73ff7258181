"""Encodes some chunks of input into one shard of a store. This is the work that `prepare` spreads over processes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oneshape import readers
from oneshape.config.files import ReadOptions
from oneshape.config.where import ABSENT, Where, cell_of, keeps
from oneshape.core.errors import DataError
from oneshape.encoders.source import SourceEncoder
from oneshape.fs.folder import Folder, fingerprint
from oneshape.prepare import contents
from oneshape.readers.chunk import Chunk, InputFile, Record
from oneshape.store.shard import Encoded, ShardWriter, finished_shard, shard_file
from oneshape.text.engine import Trial

_BATCH_WEIGHT = 2**20
_SIZED = (str, bytes, list, np.ndarray)


class Task(NamedTuple):
    """The input of one shard: chunks, each with the number and the path of its file, and what those files were.

    Each chunk of a large compressed file is a `part` of one numbered shard, and a shard in its own right. A task that
    has such a file as its `stream`, with its number and the bytes of a chunk, makes all of those parts.
    """

    shard: int
    chunks: list[tuple[int, str, Chunk]]
    signatures: dict[str, contents.Signature]
    part: int | None = None
    stream: tuple[int, InputFile, int] | None = None

    def parts(self, options: ReadOptions) -> Iterator["Task"]:
        """Itself, or a task for each part of its stream."""
        if self.stream is None:
            yield self
            return
        number, file, target = self.stream
        for part, chunk in enumerate(readers.chunks(file, options, target)):
            yield Task(self.shard, [(number, file.path, chunk)], self.signatures, part)


@dataclass
class Outcome:
    """What a task gives.

    Attributes:
        shards: The description of each shard that is finished.
        error: The file, the number within its chunk and the fault of the record that stopped the next.
        refusal: Why the fast engine was not used.
        mismatch: A text for which it gave wrong ids.
    """

    shards: list[dict[str, Any]] = field(default_factory=list)
    error: tuple[int, int, str] | None = None
    refusal: str | None = None
    mismatch: str | None = None

    @property
    def failed(self) -> bool:
        """Whether there is no use in going on."""
        return bool(self.error or self.mismatch)


@dataclass(frozen=True)
class ShardJob:
    """What is the same for all shards of a store."""

    folder: Folder
    encoder: SourceEncoder
    skip_errors: bool
    options: ReadOptions = field(repr=False)
    use_engine: bool = False

    def __call__(self, task: Task) -> Outcome:
        """Writes the shards of a task, but for those that are there."""
        outcome = Outcome()
        for part in task.parts(self.options):
            self._finish(part, outcome)
            if outcome.failed:
                break
        return outcome

    def _finish(self, task: Task, outcome: Outcome) -> None:
        name = task.shard if task.part is None else f"{task.shard:06d}-{task.part:06d}"
        place = fingerprint([self.folder.name, name, [[file, chunk.size] for file, _, chunk in task.chunks]])
        if (description := finished_shard(self.folder, name, place)) is None:
            if (description := self._write(task, name, outcome)) is None:
                return
            # This file tells a later run to keep the shard, which it must not if the input changed under this one.
            if contents.signatures(list(task.signatures), self.options.storage_options) == task.signatures:
                self.folder.write_json(shard_file(name, "json"), {"place": place, "shard": description})
        outcome.shards.append(description | {"name": name})

    def _write(self, task: Task, name: int | str, outcome: Outcome) -> dict[str, Any] | None:
        where, in_place = self.options.where, self.options.in_place
        with ExitStack() as cleanup:
            shard = ShardWriter(self.folder, name, cleanup, in_place)
            last, sieve, trial = 0, _Sieve(where), Trial()
            for file, path, chunk in task.chunks:
                last = 0
                for records in _batches(map(sieve, chunk) if where else chunk, self.encoder.records_at_once):
                    last = records[-1].number
                    sound = [record for record in records if isinstance(record.value, dict)]
                    values: list[Any] = [value for _, value in sound]
                    encoded, origins, errors = self.encoder.encode(values, path, trial if self.use_engine else None)
                    outcome.refusal, outcome.mismatch = outcome.refusal or trial.refusal, trial.mismatch
                    if outcome.mismatch:
                        return None
                    faults = [(number, value) for number, value in records if isinstance(value, DataError)]
                    faults += [(sound[index].number, error) for index, error in errors.items()]
                    for number, error in sorted(faults, key=lambda fault: fault[0]):
                        if in_place or not self.skip_errors:
                            outcome.error = file, number, str(error)
                            return None
                        shard.skip(file, number, str(error))
                    if in_place and values:
                        _require_as_read(values, encoded)
                    shard.add(file, [sound[index].number for index in origins], encoded)
            description = shard.finish() | {"end": [task.chunks[-1][0], last]}
        return description | ({"filtered": sieve.filtered, "where_found": sorted(sieve.found)} if where else {})


def _require_as_read(records: list[dict[str, Any]], encoded: Encoded) -> None:
    read = np.concatenate([record["input_ids"] for record in records])
    if set(encoded.columns) != {"input_ids"} or not np.array_equal(encoded.columns["input_ids"].values, read):
        raise DataError("in_place: this collator or `columns` stores something else than the files' tokens. Unset it.")


class _Sieve:
    """Blanks the records that `where` leaves out. It counts them, and notes which of its columns exist."""

    def __init__(self, where: Where) -> None:
        self._where, self.filtered = where, 0
        self.found: set[str] = set()

    def __call__(self, record: Record) -> Record:
        number, value = record
        if not isinstance(value, dict):
            return record
        if len(self.found) < len(self._where):
            self.found.update(name for name in self._where if cell_of(value, name) is not ABSENT)
        try:
            if keeps(self._where, value):
                return record
        except DataError as error:
            return Record(number, error)
        self.filtered += 1
        return Record(number, None)


def _batches(records: Iterable[Record], most: int) -> Iterator[list[Record]]:
    """Batches that are large enough for the tokenizer's threads, and small in memory even if records are huge."""
    batch, weight = [], 0
    for record in records:
        batch.append(record)
        if isinstance(record.value, dict):
            for value in record.value.values():
                if isinstance(value, _SIZED):
                    weight += len(value)
        if len(batch) == most or weight > _BATCH_WEIGHT:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch
