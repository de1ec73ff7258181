"""Encodes some chunks of input into one shard of a store. This is the work that `prepare` spreads over processes."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from oneshape import readers
from oneshape.config import SourceConfig
from oneshape.config.files import ReadOptions
from oneshape.core.errors import DataError
from oneshape.encoders.joins import JOIN, TAKEN_AS, continues
from oneshape.encoders.source import SourceEncoder
from oneshape.fs.folder import Folder, fingerprint
from oneshape.prepare import contents
from oneshape.prepare.transform import Sieve, Transform
from oneshape.readers.chunk import Chunk, InputFile, Record
from oneshape.records.unused import UnreadError
from oneshape.store.shard import Encoded, ShardWriter, finished_shard, shard_file
from oneshape.text.engine import Trial

_BATCH_WEIGHT = 2**20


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
        skippable: Whether `on_error: skip` would go on after it.
        refusal: Why the fast engine was not used.
        mismatch: A text for which it gave wrong ids.
    """

    shards: list[dict[str, Any]] = field(default_factory=list)
    error: tuple[int, int, str] | None = None
    skippable: bool = True
    refusal: str | None = None
    mismatch: str | None = None
    _unread: UnreadError | None = None

    def add_unread(self, file: int, number: int, error: UnreadError) -> None:
        """Notes values that nothing uses. The shard is read to its end, so that one error lists them all."""
        self._unread = self._unread or error
        self._unread.add(error)
        file, number = self.error[:2] if self.error else (file, number)
        self.error, self.skippable = (file, number, str(self._unread)), False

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
    options: SourceConfig = field(repr=False)
    use_engine: bool = False
    transform: Transform | None = None
    continuations: bool | None = field(default=None, kw_only=True)
    """Whether the source's strings are continuations, once all its records have been seen; see `encoders.joins`."""

    def __call__(self, task: Task) -> Outcome:
        """Writes the shards of a task, but for those that are there."""
        outcome = Outcome()
        for part in task.parts(self.options):
            self._finish(part, outcome)
            if outcome.failed:
                break
        return outcome

    def settled(self, shards: list[dict[str, Any]]) -> "ShardJob | None":
        """The job that writes again those of all the source's shards which joined strings in the wrong way, if any."""
        looks = sum((Counter(shard.get("joins")) for shard in shards), Counter[str]())
        if self.continuations is not None or TAKEN_AS[not (continuations := continues(looks))] not in looks:
            return None
        self.encoder.settle(continuations)
        return replace(self, continuations=continuations)

    def _finish(self, task: Task, outcome: Outcome) -> None:
        name = task.shard if task.part is None else f"{task.shard:06d}-{task.part:06d}"
        place = fingerprint([self.folder.name, name, [[file, chunk.size] for file, _, chunk in task.chunks]])
        description = finished_shard(self.folder, name, place)
        wrong = None if self.continuations is None else TAKEN_AS[not self.continuations]
        if description is None or wrong in description.get("joins", ()):
            if (description := self._write(task, name, outcome)) is None:
                return
            # This file tells a later run to keep the shard, which it must not if the input changed under this one.
            if contents.signatures(list(task.signatures), self.options.storage_options) == task.signatures:
                self.folder.write_json(shard_file(name, "json"), {"place": place, "shard": description})
        outcome.shards.append(description | {"name": name})

    def _write(self, task: Task, name: int | str, outcome: Outcome) -> dict[str, Any] | None:
        in_place = self.options.in_place
        with ExitStack() as cleanup:
            shard = ShardWriter(self.folder, name, cleanup, in_place)
            last, sieve, trial = 0, Sieve(self.transform, self.options.where), Trial()
            for file, path, chunk in task.chunks:
                last = 0
                for records in _batches(sieve(chunk), self.encoder.records_at_once):
                    last = records[-1].number
                    sound = [record for record in records if isinstance(record.value, dict)]
                    values: list[Any] = [value for _, value in sound]
                    numbers, engine = [number for number, _ in sound], trial if self.use_engine else None
                    with _uncollected():
                        encoded, origins, errors = self.encoder.encode(values, path, engine, numbers)
                    outcome.refusal, outcome.mismatch = outcome.refusal or trial.refusal, trial.mismatch
                    if outcome.mismatch:
                        return None
                    faults = [(number, value) for number, value in records if isinstance(value, DataError)]
                    faults += [(sound[index].number, error) for index, error in errors.items()]
                    for number, error in sorted(faults, key=lambda fault: fault[0]):
                        if isinstance(error, UnreadError):
                            outcome.add_unread(file, number, error)
                        elif self.skip_errors and not in_place:
                            shard.skip(file, number, str(error))
                        else:
                            outcome.error = outcome.error or (file, number, str(error))
                            return None
                    if in_place and values:
                        _require_as_read(values, encoded)
                    shard.add(file, [numbers[index] for index in origins], encoded)
            if outcome.error:
                return None
            description: dict[str, Any] = shard.finish() | {"end": [task.chunks[-1][0], last]}
        notes = description["notes"]
        if joins := {note: notes.pop(note) for note in sorted(notes) if note.startswith(JOIN)}:
            description["joins"] = joins
        return description | sieve.counts


@contextmanager
def _uncollected() -> Iterator[None]:
    """A batch makes many small objects and no garbage. Collections would walk the whole heap for it again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _require_as_read(records: list[dict[str, Any]], encoded: Encoded) -> None:
    read = np.concatenate([record["input_ids"] for record in records])
    if set(encoded.columns) != {"input_ids"} or not np.array_equal(encoded.columns["input_ids"].values, read):
        raise DataError("in_place: this collator or `columns` stores something else than the files' tokens. Unset it.")


def _batches(records: Iterable[Record], most: int) -> Iterator[list[Record]]:
    """Batches that are large enough for the tokenizer's threads, and small in memory even if records are huge."""
    batch: list[Record] = []
    weight = 0
    for record in records:
        # What a transform has made of one record stays together.
        if (len(batch) >= most or weight > _BATCH_WEIGHT) and record.number != batch[-1].number:
            yield batch
            batch, weight = [], 0
        batch.append(record)
        weight += _weight(record.value)
    if batch:
        yield batch


def _weight(value: Any) -> int:
    """About the characters, bytes and numbers in a value, at any depth."""
    weight, waiting = 0, [*value.values()] if type(value) is dict else [value]
    for each in waiting:
        if (kind := type(each)) is str or kind is bytes:
            weight += len(each)
        elif kind is dict:
            waiting += each.values()
        elif kind is list:
            if each and type(each[0]) in (int, float):
                weight += len(each)
            else:
                waiting += each
        elif kind is np.ndarray:
            weight += each.size
    return weight
