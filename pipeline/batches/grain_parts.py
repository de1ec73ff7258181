"""A pipeline in Grain's terms: a dataset, and a source and operations for a `grain.DataLoader`.

A DataLoader's checkpoint covers only its sampler. It is exact here because one record is a whole step, and no operation
keeps anything between records.
"""

import copy
import itertools
import multiprocessing.util
import os
import pickle
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import grain
import numpy as np

from oneshape.batches.filling import SOURCE_IDS, collate, fill_step, read_examples, source_ids
from oneshape.batches.lookahead import Lookahead
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Example, Rows
from oneshape.core.spec import Batch
from oneshape.fs.folder import using_temporary_files
from oneshape.fs.mapping import private_copy
from oneshape.schedule.schedule import PlannedStep, Schedule

ReadResult = Sequence[Sequence[Example | None]]
_ALIGNED, _WORTH_MAPPING = 64, 2**22


class Steps(Protocol):
    """What Grain's parts need of a `Pipeline`."""

    _schedule: Schedule
    _places: np.ndarray

    def __len__(self) -> int: ...

    def __getitem__(self, step: int) -> Batch: ...


class StepSource:
    """A random-access source whose record N is the planned rows of step N. `ReadRows` takes these.

    Read it in order and unsharded; for one host's rows, make it from `pipe.shard(index, count)`.
    """

    def __init__(self, pipe: Steps) -> None:
        self._schedule, self._lookahead = pipe._schedule, Lookahead(pipe._schedule, pipe._places)

    def __len__(self) -> int:
        return len(self._schedule.timeline)

    def __getitem__(self, step: int) -> PlannedStep:
        return self._lookahead.plan(int(step))

    def __repr__(self) -> str:
        # Grain accepts a checkpoint by this text. It says what the batches are, not where the files lie or whose rows
        # these are.
        schedule = self._schedule
        return f"StepSource(batch_size={schedule.timeline.batch_size}, fingerprint={schedule.fingerprint()})"


class _Fill(grain.transforms.Map):
    """`ReadRows` and `Collate` in one, with nothing between them that could change an example."""

    def __init__(self, pipe: Steps) -> None:
        self._schedule = pipe._schedule

    def map(self, element: PlannedStep) -> Batch:
        return fill_step(self._schedule, element)


class ReadRows(grain.transforms.Map):
    """Reads a `StepSource` record's examples: a list of rows, each a list of examples.

    Your own transforms may follow. They may change, shorten or remove examples, in place too, but a row must still fit
    its budget. Under `source_ids: true` each example has that key, and must keep it.
    """

    def __init__(self, pipe: Steps) -> None:
        self._schedule = pipe._schedule

    def map(self, element: PlannedStep) -> ReadResult:
        if not isinstance(element, PlannedStep):
            raise ConfigError(f"ReadRows found a {type(element).__name__}. Put it first, after a oneshape.StepSource.")
        # What is read may be a view of a store, or of the user's own examples.
        rows = [[copy.deepcopy(example) for example in row] for row in read_examples(self._schedule, element)]
        if not self._schedule.source_ids:
            return rows
        numbered = zip(rows, source_ids(self._schedule, element).tolist(), strict=True)
        return [[example and {**example, SOURCE_IDS: number} for example in row] for row, number in numbered]


class Collate(grain.transforms.Map):
    """Fills the batch from what `ReadRows` gave."""

    def __init__(self, pipe: Steps) -> None:
        self._schedule, self._rows = pipe._schedule, len(pipe._places)

    def map(self, element: ReadResult) -> Batch:
        if isinstance(element, PlannedStep):
            raise ConfigError("Collate found planned rows, expected their examples. Put oneshape.ReadRows before it.")
        if len(element) != self._rows:
            raise ConfigError(
                f"Collate found {len(element)} rows, expected {self._rows}. Empty a row instead of removing it."
            )
        convert = self._schedule.collator.convert
        rows = Rows.of([[None if example is None else convert(example) for example in row] for row in element])
        return collate(
            self._schedule, rows, np.array([*map(_source_id, element)]) if self._schedule.source_ids else None
        )


def _source_id(row: Sequence[Example | None]) -> int:
    found = {example.get(SOURCE_IDS) for example in row if example is not None}
    if None in found or len(found) > 1:
        raise ConfigError(
            f"Collate found a row whose examples have the {SOURCE_IDS} {found}, expected one. A transform must keep "
            "that key of each example, and move no example to a row of another source."
        )
    return found.pop() if found else -1  # type: ignore[return-value]


class BatchDataset(grain.MapDataset[Batch]):
    """What `Pipeline.dataset` returns. `MapDataset.source` would do, but it weighs every element for its statistics."""

    def __init__(self, pipe: Steps) -> None:
        super().__init__()
        self._pipe, self._steps = pipe, len(pipe)

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        # Grain's `repeat` reads past the end, and expects to wrap around.
        return self._pipe[index % (self._steps or 1)]

    def __str__(self) -> str:
        return repr(self._pipe)


class _StepSampler:
    """Every step in order. Unlike Grain's samplers it takes an empty source, and lets `epochs` be raised."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> grain.RecordMetadata:
        if not 0 <= index < self._steps:
            raise IndexError(index)
        return grain.RecordMetadata(index=index, record_key=index)

    def __repr__(self) -> str:
        return "StepSampler()"


@dataclass(frozen=True)
class _Parcel:
    """A file that holds a pickle and then its arrays, in parts of these sizes. It unpickles as the batch itself."""

    path: str
    sizes: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_parcel, (self.path, self.sizes)


def _open_parcel(path: str, sizes: list[int]) -> Batch:
    starts = [0, *itertools.accumulate(size + -size % _ALIGNED for size in sizes)]
    with open(path, "rb") as file:
        os.unlink(path)
        data = private_copy(file, starts[-1])
    # Copying pixels would take a quarter of the time that it took to make them. A small array must not hold the file.
    parts = (data[start : start + size] for start, size in zip(starts, sizes, strict=False))
    head, *arrays = (part if len(part) > _WORTH_MAPPING else bytearray(part) for part in parts)
    return pickle.loads(head, buffers=arrays)


class SendByFile(grain.transforms.Map):
    """Hands a batch from a worker to the loop through a temporary file.

    Grain would put its arrays into shared memory, which it leaves behind when a loop ends early, and of which a
    container has 64 MB. Nor can they go through Grain's pipe: if a worker is killed in the middle of a long message,
    the loop waits for the rest for ever.
    """

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="oneshape-batches-")
        # At exit this comes after Grain's own clean-up, which still opens the parcels that are under way.
        multiprocessing.util.Finalize(self, shutil.rmtree, (self._folder, True), exitpriority=0)

    def map(self, element: object) -> _Parcel:
        arrays: list[pickle.PickleBuffer] = []
        head = pickle.dumps(element, 5, buffer_callback=arrays.append)
        with using_temporary_files(), tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            sizes = []
            for part in (memoryview(head), *(array.raw() for array in arrays)):
                sizes.append(file.write(part))
                file.write(bytes(-sizes[-1] % _ALIGNED))
            return _Parcel(file.name, sizes)

    def close(self) -> None:
        """Deletes the batches that were never taken, once the workers have ended."""
        shutil.rmtree(self._folder, ignore_errors=True)


def data_loader(pipe: Steps, worker_count: int | None, worker_buffer_size: int) -> grain.DataLoader:
    """What `Pipeline.data_loader` returns."""
    by_file = [] if worker_count == 0 else [SendByFile()]
    return grain.DataLoader(
        data_source=StepSource(pipe),
        sampler=_StepSampler(len(pipe)),
        operations=[_Fill(pipe), *by_file],
        worker_count=worker_count,
        worker_buffer_size=worker_buffer_size,
        shard_options=grain.sharding.NoSharding(),
        # Planning a step takes microseconds, so Grain's reading threads would only get in the way.
        read_options=grain.ReadOptions(num_threads=0, prefetch_buffer_size=0),
    )
