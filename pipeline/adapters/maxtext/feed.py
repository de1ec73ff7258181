"""The iterator that MaxText reads: a pipeline's rows in MaxText's arrays, on its mesh."""

import dataclasses
import itertools
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from oneshape.adapters.maxtext.forms import Form
from oneshape.batches.arrangement import Arrangement
from oneshape.core.errors import DataError
from oneshape.core.spec import ArraySpec, Batch
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import JaxLoader

Stage = tuple[Pipeline, int]
"""A pipeline, and how many of its batches are to be given."""


class Feed(grain.experimental.ElasticIterator):
    """Batches on the devices. Only for this base class does MaxText save one position, and not one for each host.

    Args:
        filler: The rows that follow each batch. MaxText loads more than it trains on if it has less than one row for
            each device, or keeps its batch size after a resize.
        microbatches: How many MaxText makes of a batch. It takes their rows in turns.
        balance: Whether to deal the rows by their attention cost.

    Attributes:
        restored: The position that MaxText has read from a checkpoint, if any.
        taken: The batches given since the start.
        error: What reading a batch has raised.
    """

    def __init__(self, sharding: NamedSharding, form: Form, filler: int, microbatches: int, balance: bool) -> None:
        # MaxText splits the sequence itself, after reordering it for context parallelism.
        self._sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
        self.form, self._filler, self._microbatches, self._balance = form, filler, microbatches, balance
        self.restored: dict[str, Any] | None = None
        self.error: Exception | None = None
        self._batches = self._read(())
        self.start(())

    @property
    def local_iterator(self) -> "Feed":
        """Where MaxText looks for the iterator to save."""
        return self

    def start(self, stages: Sequence[Stage], parts: int = 1) -> None:
        """Begins to give these batches, each in so many parts, one after the other."""
        self._stages, self._parts = stages, parts
        self.reset()

    def reset(self) -> None:
        """Goes back to the start, as MaxText does before each evaluation."""
        self.close()
        self._batches, self.taken = self._read(self._stages), 0

    def position(self, batches: int) -> dict[str, Any] | None:
        """That after so many batches, if this feed has as many."""
        for pipe, count in self._stages:
            if 0 <= batches <= count:
                return pipe.position(batches)
            batches -= count
        return None

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> dict[str, jax.Array]:
        try:
            return next(self._batches)
        except StopIteration:
            raise
        except Exception as error:
            self.error = error
            raise

    def get_state(self) -> dict[str, Any]:
        return self.position(self.taken) or {}

    def set_state(self, state: dict[str, Any]) -> None:
        self.restored = state

    def close(self) -> None:
        self._batches.close()

    def _read(self, stages: Sequence[Stage]) -> Generator[dict[str, jax.Array], None, None]:
        for pipe, count in stages:
            rows = _Rows(self._dealt(pipe), np.arange(pipe.batch_size + self._filler), self.form)
            given: Any = (rows, self._sharding.mesh, self._sharding.spec)
            with JaxLoader(*given, microbatches=self._parts if self._parts > 1 else None) as loader:
                for batch in itertools.islice(loader, count):
                    self.taken += 1
                    for part in range(self._parts):
                        yield batch if self._parts == 1 else {key: array[part] for key, array in batch.items()}

    def _dealt(self, pipe: Pipeline) -> Pipeline:
        size, places = self._sharding.mesh.size, np.arange(pipe.batch_size)
        devices = size // self._sharding.shard_shape((size,))[0]
        if not self._balance or self._filler or len(places) % (self._parts * self._microbatches * devices):
            return pipe
        hands = places.reshape(self._parts, devices, -1, self._microbatches).transpose(0, 3, 1, 2)
        return pipe._arranged(Arrangement(hands.reshape(-1, *hands.shape[2:])))


class Validation(Feed):
    """Starts again for each loop, since Tunix does not say when an evaluation begins."""

    def __iter__(self) -> Any:
        self.reset()
        return self

    def __next__(self) -> dict[str, jax.Array]:
        try:
            return super().__next__()
        except StopIteration:
            self.reset()
            raise


@dataclass(frozen=True)
class _Rows:
    """What a loader needs of a pipeline, in MaxText's arrays. Rows past the batch's end are filler."""

    pipe: Pipeline
    rows: np.ndarray
    form: Form

    @cached_property
    def spec(self) -> Mapping[str, ArraySpec]:
        return {key: each.stacked(len(self.rows)) for key, each in self.form.row_spec(self.pipe).items()}

    def __len__(self) -> int:
        return len(self.pipe)

    def select(self, rows: np.ndarray) -> "_Rows":
        return dataclasses.replace(self, rows=self.rows[rows])

    def position(self, step: int) -> dict[str, Any]:
        return self.pipe.position(step)

    @cached_property
    def _real(self) -> Pipeline | None:
        rows = self.rows[self.rows < self.pipe.batch_size]
        return self.pipe.select(rows) if len(rows) else None

    def __getitem__(self, step: int) -> Batch:
        real = self.rows < self.pipe.batch_size
        if self._real is None:
            return {key: spec.empty() for key, spec in self.spec.items()}
        batch = self._real[step]
        try:
            batch = self.form.converted(batch, self.pipe)
        except DataError as error:
            raise DataError(f"step {self.position(step)['step']} of the data: {error}") from None
        if real.all():
            return batch
        padded = {key: spec.empty() for key, spec in self.spec.items()}
        for key, array in padded.items():
            array[real] = batch[key]
        return padded
