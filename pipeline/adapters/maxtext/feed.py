"""The iterator that MaxText reads, and whose position it saves."""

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

from oneshape.core.errors import DataError
from oneshape.core.spec import ArraySpec, Batch
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import JaxLoader

KEYS = ("inputs", "inputs_position", "inputs_segmentation", "targets", "targets_position", "targets_segmentation")


class Feed(grain.experimental.ElasticIterator):
    """Batches on the devices. Only for this base class does MaxText save one position, and not one for each host.

    Attributes:
        restored: The position that MaxText has read from a checkpoint, if any.
        taken: The batches given since the start.
        error: What reading a batch has raised.
    """

    def __init__(self) -> None:
        self.restored: dict[str, Any] | None = None
        self.taken = 0
        self.error: Exception | None = None
        self._batches: Generator[dict[str, jax.Array], None, None] | None = None

    @property
    def local_iterator(self) -> "Feed":
        """Where MaxText looks for the iterator to save."""
        return self

    def place(self, sharding: NamedSharding, vocab_size: int, unused_rows: int) -> None:
        """Says where batches go, and how many rows of filler follow each.

        With less than one row a device, MaxText takes a whole row for each device and uses only the first ones.
        """
        # MaxText splits the sequence itself, after reordering it for context parallelism.
        self._mesh, self._axes = sharding.mesh, PartitionSpec(*sharding.spec[:1])
        self._vocab_size, self._unused_rows = vocab_size, unused_rows

    def start(self, stages: Sequence[tuple[Pipeline, int]]) -> None:
        """Begins to give the first so many batches of each of these pipelines."""
        self._stages = stages
        self.reset()

    def reset(self) -> None:
        """Goes back to the start, as MaxText does before each evaluation."""
        self.close()
        loaders = []
        for pipe, count in self._stages:
            rows = _Rows(pipe, np.arange(pipe.batch_size + self._unused_rows), self._vocab_size)
            loaders.append((JaxLoader(rows, self._mesh, self._axes), count))  # type: ignore[arg-type]
        self._batches, self.taken = self._read(loaders), 0

    def __next__(self) -> dict[str, jax.Array]:
        try:
            assert self._batches is not None, "MaxText asks for a batch before it has found its first step"
            batch = next(self._batches)
        except StopIteration:
            raise
        except Exception as error:
            self.error = error
            raise
        self.taken += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def set_state(self, state: dict[str, Any]) -> None:
        self.restored = state

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()

    def _read(self, loaders: Sequence[tuple[JaxLoader, int]]) -> Generator[dict[str, jax.Array], None, None]:
        for loader, count in loaders:
            with loader as self._loader:
                yield from itertools.islice(loader, count)


@dataclass(frozen=True)
class _Rows:
    """What a loader needs of a pipeline, with MaxText's six arrays alone. Rows past the batch's end are filler."""

    pipe: Pipeline
    rows: np.ndarray
    vocab_size: int

    @property
    def spec(self) -> Mapping[str, ArraySpec]:
        spec = self.pipe.spec
        return {key: dataclasses.replace(spec[key], shape=(len(self.rows), *spec[key].shape[1:])) for key in KEYS}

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
        if self._real is None:
            return {key: spec.empty() for key, spec in self.spec.items()}
        batch = self._real[step]
        # JAX takes an index past the end of the embedding without an error.
        if (largest := max(batch["inputs"].max(), batch["targets"].max())) >= self.vocab_size:
            raise DataError(
                f"found the token {largest} in step {self.position(step)['step']} of the data, expected one below "
                f"MaxText's vocab_size={self.vocab_size}. Use the model's tokenizer, or raise vocab_size."
            )
        real = self.rows < self.pipe.batch_size
        if real.all():
            return {key: batch[key] for key in KEYS}
        padded = {key: spec.empty() for key, spec in self.spec.items()}
        for key, array in padded.items():
            array[real] = batch[key]
        return padded
