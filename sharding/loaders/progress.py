"""What both loaders share: reading a pipeline ahead of training, and counting what training has consumed."""

import atexit
import multiprocessing.util  # noqa: F401  (its exit handler ends the workers, and must run after this module's)
import os
import pickle
import sys
import traceback
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import cycle, islice
from typing import Any, Generic, Protocol, Self, TypeVar

import grain
import numpy as np

from oneshape.batches.arrangement import Arrangement
from oneshape.batches.grain_parts import SendByFile
from oneshape.core.errors import ConfigError
from oneshape.core.options import NonNegative, Positive, convert
from oneshape.core.spec import ArraySpec, Batch

T = TypeVar("T")
U = TypeVar("U")

_READINGS: weakref.WeakKeyDictionary[Generator[Any, None, None], int] = weakref.WeakKeyDictionary()
"""Each loop's generator, and the process that began it."""


class BatchSource(Protocol):
    """Global batches that are a pure function of the step, of which any rows can be filled alone."""

    @property
    def spec(self) -> Mapping[str, ArraySpec]:
        """The arrays of a batch. Axis 0 of each runs over its rows."""

    @property
    def batch_size(self) -> int:
        """The rows of the global batch, whichever are selected."""

    @property
    def _plans_loss_tokens(self) -> bool:
        """Whether `loss_tokens` comes from stored counts, and so is cheap."""

    def __len__(self) -> int:
        """The number of steps; `sys.maxsize` if there is no end."""

    def select(self, rows: Sequence[int] | np.ndarray) -> Self:
        """The same steps, with only these rows of each batch, in this order."""

    def __getitem__(self, step: int) -> Batch:
        """The batch of a step. Safe to call from several threads."""

    def dataset(self) -> grain.MapDataset[Batch]:
        """The batches as a Grain dataset, which can be read in threads or worker processes."""

    def loss_tokens(self, step: int) -> int:
        """The number of tokens with a loss in the step's whole global batch, whichever rows are selected."""

    def position(self, step: int) -> dict[str, Any]:
        """The JSON value that stands for having consumed `step` batches. It is the same on every host."""

    def resume(self, position: Mapping[str, Any]) -> Self:
        """The batches that follow a position, counted from 0. Raises PositionError if it is another pipeline's."""

    def with_weights(self, weights: Mapping[str, float], *, step: int = 0, only: bool = False) -> Self:
        """The same run, with other weights for its sources from a step on."""

    def _arranged(self, arrangement: Arrangement) -> Self:
        """The same steps, with their rows or their tokens in another order."""

    def _row_order(self, step: int) -> np.ndarray:
        """The row of the step that stands at each place of its global batch."""


def arrangement_for(
    batch_size: int, microbatches: int, devices: int, pieces: int, *, balance: bool, zigzag: bool
) -> Arrangement | None:
    """What a loader's two options come to, where its devices hold equal blocks of each microbatch."""
    balance, zigzag = convert(bool, balance, "balance"), convert(bool, zigzag, "zigzag")
    if not (balance or zigzag):
        return None
    hands = np.arange(batch_size).reshape(microbatches, devices, -1) if balance else None
    return Arrangement(hands, pieces if zigzag else 1)


class Progress(ABC, Generic[T]):
    """A loader's place in its pipeline. A subclass provides `_batches`, usually through `_read`.

    A loop continues after the last batch that was consumed. Once a loop has run to the end, the next one starts again
    from the start of the pipeline. Leaving a loop stops the threads and workers that were reading ahead.
    `source` is the rows of the pipeline that this loader is to fill, and the other arguments are the loaders' own.
    """

    def __init__(self, source: BatchSource, *, prefetch: int = 2, thread_count: int = 1, worker_count: int = 0) -> None:
        self._prefetch = convert(NonNegative, prefetch, "prefetch")
        self._thread_count = convert(Positive, thread_count, "thread_count")
        self._worker_count = convert(NonNegative, worker_count, "worker_count")
        self._whole = source
        self._reading: Generator[T, None, None] | None = None
        self._finished = self._compared = False
        self._steps_to_compare: set[int] = set()
        self._last: tuple[BatchSource, int] | None = None
        self._consumed = 0
        self._start_at(source)
        self._whole_first_step = self._first_step

    @abstractmethod
    def _batches(self, source: BatchSource, start: int) -> Generator[T, None, None]:
        """Every batch of `source` from `start` on. Closing the generator must stop all that it has started."""

    @abstractmethod
    def _compare_hosts(self) -> None:
        """Raises if the other hosts are about to read something else. It runs before the first batch of a position."""

    def __iter__(self) -> Iterator[T]:
        if self._finished:
            self._start_at(self._whole)
        reading = None
        try:
            # All is looked up at each step, so that a position loaded in the middle of a loop takes effect at once.
            while True:
                if not self._compared or self.step in self._steps_to_compare:
                    self._steps_to_compare.discard(self.step)
                    self._compare_hosts()
                    self._compared = True
                if self._consumed >= len(self._source):
                    break
                if self._reading is None:
                    self._reading = self._batches(self._source, self._consumed)
                    _READINGS[self._reading] = os.getpid()
                reading = self._reading
                batch = next(reading)
                self._last, self._consumed = (self._source, self._consumed), self._consumed + 1
                yield batch
            self._finished = True
        finally:
            if reading is self._reading:
                self.close()

    def __len__(self) -> int:
        """The steps of the whole pipeline, consumed ones included; `sys.maxsize` if there is no end."""
        if len(self._source) == sys.maxsize:
            return sys.maxsize
        return self._first_step - self._whole_first_step + len(self._source)

    @property
    def step(self) -> int:
        """The number of batches consumed since the run began, across resumes."""
        return self._first_step + self._consumed

    @property
    def loss_tokens(self) -> int:
        """The tokens with a loss in the batch last yielded, over all hosts and microbatches. It needs no collective."""
        source, step = self._latest("loss_tokens")
        return source.loss_tokens(step)

    @property
    def row_order(self) -> np.ndarray:
        """For each row of the global batch last yielded, over all microbatches, which row of the pipeline's it is."""
        source, step = self._latest("row_order")
        return source._row_order(step)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch last yielded: a small JSON value that is the same on every host."""
        return self._source.position(self._consumed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues after a position that was saved on any number of hosts. Refuses that of another pipeline."""
        self._start_at(self._whole.resume(state))
        self._compared = False

    def set_weights(self, weights: Mapping[str, float], *, step: int | None = None, only: bool = False) -> int:
        """Gives some sources new weights, by name, and returns the step at which they take effect.

        Call it on every host with the same values. The hosts are compared at that step, and the position carries the
        weights, which hold until the next call or the configuration's next stage.

        Args:
            weights: The mixture's `temperature` does not apply to them.
            step: Counted from the start of the run, as `self.step` is. By default it is that of the next batch.
            only: Whether the sources that are not named get the weight 0, or keep theirs.
        """
        step, last = self.step if step is None else convert(NonNegative, step, "step"), self._last
        if step < self.step:
            raise ConfigError(f"step: found {step:,}, but the next batch is that of {self.step:,}. Name a later one.")
        rest = self._whole.resume(self.state_dict())
        self._start_at(rest.with_weights(weights, step=min(step - self.step, len(rest)), only=only))
        self._last = last
        self._steps_to_compare.add(step)
        return step

    def close(self) -> None:
        """Stops reading ahead, and frees the threads and workers. The position is kept."""
        reading, self._reading = self._reading, None
        if reading is not None:
            reading.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _latest(self, name: str) -> tuple[BatchSource, int]:
        if self._last is None:
            raise RuntimeError(f"{name} is that of the batch last yielded, and there is none. Read it in the loop.")
        return self._last

    def _start_at(self, source: BatchSource) -> None:
        self.close()
        self._source = source
        self._first_step: int = source.position(0)["step"]
        self._consumed = 0
        self._last = None
        self._finished = False

    def _read(self, source: BatchSource, start: int, finish: Callable[[int, Batch], U]) -> Generator[U, None, None]:
        """`finish(step, source[step])` for each step from `start` on, made ahead. An error comes at its own step."""
        steps = range(start, len(source))
        if not self._worker_count:
            yield from _ahead(lambda step: finish(step, source[step]), steps, self._prefetch, self._thread_count)
            return
        count = self._worker_count
        threads = grain.ReadOptions(num_threads=self._thread_count, prefetch_buffer_size=self._thread_count)
        one = grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=1)
        with closing(SendByFile()) as send, ExitStack() as stack:
            # An iterator for each worker: one over several workers closes only those that it has already taken from.
            attempt = partial(_attempt, source.dataset())
            shares = (grain.MapDataset.range(first, len(source), count).map(attempt) for first in steps[:count])
            iterators = (iter(share.to_iter_dataset(threads).map(send).mp_prefetch(one)) for share in shares)
            workers = [stack.enter_context(closing(iterator)) for iterator in iterators]
            yield from _ahead(
                lambda step: finish(step, _take(workers[(step - start) % count])), steps, self._prefetch, count
            )


@atexit.register
def _stop_reading() -> None:
    """Python would close an unfinished loop only after it has taken apart the modules that closing needs."""
    for reading, process in list(_READINGS.items()):
        if process == os.getpid():
            # A generator cannot be closed while a daemon thread is within it.
            with suppress(ValueError):
                reading.close()


def _ahead(make: Callable[[int], U], steps: range, depth: int, thread_count: int) -> Generator[U, None, None]:
    """`map(make, steps)` in threads that take turns. Grain's own prefetch does not wait for its threads to stop."""
    if not depth:
        for step in steps:
            yield make(step)
        return
    with ExitStack() as stack:
        threads = [ThreadPoolExecutor(1, thread_name_prefix="oneshape") for _ in range(thread_count)]
        for thread in threads:
            stack.callback(thread.shutdown, cancel_futures=True)
        futures = (thread.submit(make, step) for step, thread in zip(steps, cycle(threads)))
        pending = deque(islice(futures, max(depth, thread_count)))
        while pending:
            result = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield result


def _attempt(batches: grain.MapDataset[Batch], step: int) -> Batch | Exception | None:
    """In a worker: the batch, or the error as a value. Grain would wait for ever for one that does not pickle."""
    try:
        return batches[step]
    except Exception as error:
        trace = f"In a worker process:\n{traceback.format_exc()}"
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            return RuntimeError(trace)
        copy.add_note(trace)
        return copy


def _take(worker: Iterator[Any]) -> Batch:
    result = next(worker)
    if isinstance(result, Exception):
        raise result
    return result
