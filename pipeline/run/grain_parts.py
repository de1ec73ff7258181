"""A pipeline in Grain's terms: a dataset, and a source and operations for a `grain.DataLoader`.

A DataLoader's checkpoint covers only its sampler. It is exact here because one record is a whole step, and no operation
keeps anything between records.
"""

import copy
from typing import Any

import grain

from oneshape.collators.errors import ConfigError
from oneshape.collators.spec import Batch
from oneshape.pipeline import Pipeline
from oneshape.run.filling import ReadResult, collate, read_rows
from oneshape.run.lookahead import Lookahead
from oneshape.run.run import PlannedStep
from oneshape.store.folder import fingerprint


class StepSource:
    """A random-access source whose record N is the planned rows of step N. `ReadRows` takes these.

    Read it in order and unsharded; for one host's rows, make it from `pipe.shard(index, count)`.
    """

    def __init__(self, pipe: Pipeline) -> None:
        self._run, self._lookahead = pipe._run, Lookahead(pipe._run, pipe._places)

    def __len__(self) -> int:
        return len(self._run.timeline)

    def __getitem__(self, step: int) -> PlannedStep:
        return self._lookahead.plan(int(step))

    def __repr__(self) -> str:
        # Grain accepts a checkpoint by this text. It says what the batches are, not where the files lie or whose rows
        # these are.
        run = self._run
        identity = [run.final_identity(), run.timeline.first_row]
        return f"StepSource(batch_size={run.timeline.batch_size}, fingerprint={fingerprint(identity)})"


class _ReadRows(grain.transforms.Map):
    """What this gives may be views of a store or of the user's own examples, so only `Collate` may follow."""

    def __init__(self, pipe: Pipeline) -> None:
        self._run = pipe._run

    def map(self, element: PlannedStep) -> ReadResult:
        if not isinstance(element, PlannedStep):
            raise ConfigError(f"ReadRows found a {type(element).__name__}. Put it first, after a oneshape.StepSource.")
        return read_rows(self._run, element)


class ReadRows(_ReadRows):
    """Reads a `StepSource` record's examples: a list of rows, each a list of examples.

    Your own transforms may follow. They may change, shorten or remove examples, in place too, but a row must still fit
    its budget.
    """

    def map(self, element: PlannedStep) -> ReadResult:
        return [[copy.deepcopy(example) for example in row] for row in super().map(element)]


class Collate(grain.transforms.Map):
    """Fills the batch from what `ReadRows` gave."""

    def __init__(self, pipe: Pipeline) -> None:
        self._collator, self._rows, self._count_skipped = pipe.collator, len(pipe._places), pipe._run.masks_failures

    def map(self, element: ReadResult) -> Batch:
        if isinstance(element, PlannedStep):
            raise ConfigError("Collate found planned rows, expected their examples. Put oneshape.ReadRows before it.")
        if len(element) != self._rows:
            raise ConfigError(
                f"Collate found {len(element)} rows, expected {self._rows}. Empty a row instead of removing it."
            )
        return collate(self._collator, element, self._count_skipped)


class BatchDataset(grain.MapDataset[Batch]):
    """What `Pipeline.dataset` returns. `MapDataset.source` would do, but it weighs every element for its statistics."""

    def __init__(self, pipe: Pipeline) -> None:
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


class _ByValue:
    """Hides a batch's arrays from Grain, which would put each into shared memory. It unpickles as the plain dict."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._batch,)


class _SendByValue(grain.transforms.Map):
    def map(self, element: Batch) -> _ByValue:
        return _ByValue(element)


def data_loader(
    pipe: Pipeline, worker_count: int | None, worker_buffer_size: int, shared_memory: bool
) -> grain.DataLoader:
    """What `Pipeline.data_loader` returns."""
    by_value = [] if shared_memory or worker_count == 0 else [_SendByValue()]
    return grain.DataLoader(
        data_source=StepSource(pipe),
        sampler=_StepSampler(len(pipe)),
        operations=[_ReadRows(pipe), Collate(pipe), *by_value],
        worker_count=worker_count,
        worker_buffer_size=worker_buffer_size,
        shard_options=grain.sharding.NoSharding(),
        # Planning a step takes microseconds, so Grain's reading threads would only get in the way.
        read_options=grain.ReadOptions(num_threads=0, prefetch_buffer_size=0),
    )
