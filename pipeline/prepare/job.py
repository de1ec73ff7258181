"""Encodes some chunks of input into one shard of a store. This is the work that `prepare` spreads over processes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oneshape.collators.errors import DataError
from oneshape.config.where import ABSENT, Where, cell_of, keeps
from oneshape.encoders.source import SourceEncoder
from oneshape.prepare import contents
from oneshape.readers.chunk import Chunk, Record
from oneshape.store.folder import Folder, fingerprint
from oneshape.store.shard import ShardWriter, finished_shard, shard_file


class Task(NamedTuple):
    """The input of one shard: chunks, each with the number and the path of its file, and what those files were."""

    shard: int
    chunks: list[tuple[int, str, Chunk]]
    signatures: dict[str, contents.Signature]


@dataclass(frozen=True)
class ShardJob:
    """What is the same for all shards of a store."""

    folder: Folder
    encoder: SourceEncoder
    skip_errors: bool
    storage_options: dict[str, Any] = field(repr=False)
    where: Where = field(default_factory=dict)

    def __call__(self, task: Task) -> dict[str, Any]:
        """Writes a shard unless it is there. Returns its description, or `error` for the record that stopped it."""
        place = fingerprint([self.folder.name, task.shard, [[file, chunk.size] for file, _, chunk in task.chunks]])
        if (finished := finished_shard(self.folder, task.shard, place)) is not None:
            return finished
        with ExitStack() as cleanup:
            shard = ShardWriter(self.folder, task.shard, cleanup)
            last, sieve = 0, _Sieve(self.where)
            for file, path, chunk in task.chunks:
                last = 0
                for records in _batches(map(sieve, chunk) if self.where else chunk, self.encoder.records_at_once):
                    last = records[-1].number
                    sound = [record for record in records if isinstance(record.value, dict)]
                    encoded, errors = self.encoder.encode([value for _, value in sound], path)  # type: ignore[misc]
                    faults = [(number, value) for number, value in records if isinstance(value, DataError)]
                    faults += [(sound[index].number, error) for index, error in errors.items()]
                    for number, error in sorted(faults, key=lambda fault: fault[0]):
                        if not self.skip_errors:
                            return {"error": [file, number, str(error)]}
                        shard.skip(file, number, str(error))
                    shard.add(file, [each.number for index, each in enumerate(sound) if index not in errors], encoded)
            description = shard.finish() | {"end": [task.chunks[-1][0], last]}
        if self.where:
            description |= {"filtered": sieve.filtered, "where_found": sorted(sieve.found)}
        # This file tells a later run to keep the shard, which it must not if the input changed under this one.
        if contents.signatures(list(task.signatures), self.storage_options) == task.signatures:
            self.folder.write_json(shard_file(task.shard, "json"), {"place": place, "shard": description})
        return description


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
            weight += sum(len(value) for value in record.value.values() if isinstance(value, str | bytes | list))
        if len(batch) == most or weight > 2**20:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch
