"""Trains MaxText, unmodified, on oneshape's batches."""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from oneshape.adapters.maxtext.settings import KEYS, Data, with_own_data
from oneshape.adapters.seams import MAXTEXT
from oneshape.core.errors import ConfigError, DataError, OneshapeError, PositionError
from oneshape.core.spec import ArraySpec, Batch
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import JaxLoader, check_hosts_agree

__all__ = ["train"]

logger = logging.getLogger("oneshape")


def train(config: str | os.PathLike[str] | Mapping[str, Any], arguments: Sequence[str]) -> None:
    """Runs MaxText's trainer, `maxtext.trainers.pre_train.train`, with a configuration's batches for its input.

    It returns once MaxText has taken all its steps or reached its `target_eval_loss`, and raises otherwise.

    Args:
        config: A YAML file or a dict, as for `Pipeline.from_config`. It may leave out `batch_size` and `collator`.
        arguments: MaxText's own, without the program's name: a YAML file if any, then settings such as `steps=1000`.
    """
    if isinstance(arguments, str):
        raise ConfigError("arguments: found a string, expected a list such as ['run_name=first', 'steps=1000'].")
    data, arguments = Data(config, arguments), with_own_data(arguments)
    trainer = MAXTEXT.module("maxtext.trainers.pre_train.train")
    MAXTEXT.check_version()
    main, first_step = MAXTEXT.require(trainer, "main"), MAXTEXT.require(trainer, "get_first_step")
    data.model_tokenizers = MAXTEXT.require(MAXTEXT.module("maxtext.utils.globals"), "HF_IDS")
    job = _Job(data, stack := ExitStack())

    class StopTraining(MAXTEXT.require(MAXTEXT.module("maxtext.utils.exceptions"), "StopTraining")):  # type: ignore[misc]
        def __init__(self, reason: str) -> None:
            super().__init__(reason)
            job.stops.append(reason)

    replacements = [
        # MaxText raises and catches this one exception for a preemption, a failed batch and a reached target alike.
        ("maxtext.utils.exceptions", "StopTraining", StopTraining),
        ("maxtext.input_pipeline.input_pipeline_interface", "create_data_iterator", job.iterators),
        # MaxText's ramp-up holds rows back in a buffer that no checkpoint has. The feed gives each step its rows.
        ("maxtext.utils.train_utils", "create_rampup_manager", lambda *_, **__: None),
        # This is called between restoring a checkpoint and compiling.
        (trainer.__name__, "get_first_step", lambda *given: job.begin(first_step(*given))),
    ]
    # A target that the last evaluation reaches is noticed after MaxText has stopped catching that.
    with stack, suppress(StopTraining):
        for module, name, replacement in replacements:
            stack.enter_context(MAXTEXT.replaced(MAXTEXT.module(module), name, replacement))
        try:
            _launch(main, [trainer.__file__, *arguments])
        except Exception as error:
            # MaxText looks for the position's file, where its own pipeline has written one for each host.
            if "process_0.json does not exist" in str(error.__cause__):
                raise _no_position() from error
            raise
    job.finish()


def _launch(main: Any, argv: list[str]) -> None:
    """Calls `main` under absl, which MaxText needs for its flags and its log, unless the caller runs under it."""
    from absl import app, flags

    if flags.FLAGS.is_parsed():
        main(argv)
        return
    try:
        app.run(main, argv)
    except SystemExit as stop:
        if stop.code:
            raise


class _Job:
    """One run of MaxText, which calls `iterators` and then `begin`. The stack closes its feeds.

    Attributes:
        stops: The reasons that MaxText has given for stopping.
    """

    def __init__(self, data: Data, stack: ExitStack) -> None:
        self._data, self._stack = data, stack
        self.stops: list[str] = []
        self._settings: Any = None
        self._held_out: list[Pipeline] = []
        self._first_step: int | None = None

    def iterators(self, settings: Any, mesh: Any) -> tuple["_Feed", "_Feed | None"]:
        """What MaxText trains and evaluates on."""
        self._data.check(settings)
        self._settings = settings
        sharding = MAXTEXT.require(MAXTEXT.module("maxtext.utils.sharding"), "get_input_data_sharding")
        unused = settings.global_batch_size_to_load - settings.global_batch_size_to_train_on
        self._training = self._stack.enter_context(closing(_Feed(sharding(settings, mesh), settings, unused)))
        self._whole = self._data.training(settings)
        if settings.eval_interval <= 0:
            return self._training, None
        self._held_out.append(pipe := self._data.validation(settings))
        if 0 < settings.eval_steps < len(pipe):
            logger.warning(
                "eval_steps=%d evaluates only the first of the validation split's %d batches. Set it to -1 for all.",
                *(settings.eval_steps, len(pipe)),
            )
        placed = sharding(settings, mesh, rules=settings.logical_axis_rules_for_eval)
        unused = settings.global_batch_size_to_load_eval - settings.global_batch_size_to_eval_on
        validation = self._stack.enter_context(closing(_Feed(placed, settings, unused)))
        validation.start([(pipe, len(pipe))])
        return self._training, validation

    def begin(self, first_step: int) -> int:
        """Lays out the steps that are left, now that any checkpoint has been restored."""
        if self._settings is None:
            raise MAXTEXT.lacks("a call of input_pipeline_interface.create_data_iterator")
        settings, position = self._settings, self._training.restored
        if first_step and position is None:
            if not settings.load_full_state_path:
                raise _no_position()
            if (position := _position_beside(settings.load_full_state_path)) is None:
                logger.warning("load_full_state_path is of another pipeline: step %d begins the data.", first_step)
        # A loader's own check would go on without a host that is slow to prepare its data.
        for pipe in (self._whole if position is None else self._whole.resume(position), *self._held_out):
            check_hosts_agree(pipe)
        stages, step = [], first_step
        for rows, stop in _batch_sizes(settings):
            if step < stop:
                pipe = self._whole if rows == self._whole.batch_size else self._data.training(settings, rows)
                pipe = pipe if position is None else pipe.resume(position)
                count = min(stop - step, len(pipe))
                stages.append((pipe, count))
                step, position = step + count, pipe.position(count)
        if step < settings.steps:
            raise ConfigError(
                f"steps: found {settings.steps}, but the data ends after {step} steps, where MaxText would stop "
                f"without a last checkpoint. Set steps={step}, or raise `epochs` in {self._data.name} (null: no end)."
            )
        self._training.start(stages)
        self._first_step = first_step
        return first_step

    def finish(self) -> None:
        """Raises whatever ended training early. MaxText only logs that, and returns as if it had finished."""
        if self._first_step is None:
            raise MAXTEXT.lacks("a call of train.get_first_step")
        if self._training.error is not None:
            raise self._training.error
        step, settings = self._first_step + self._training.taken, self._settings
        failures = [reason for reason in self.stops if not reason.startswith("Target loss")]
        if failures or (step < settings.steps and not self.stops):
            raise OneshapeError(
                f"MaxText stopped after {step} of {settings.steps} steps: {' '.join(failures) or 'its log says why.'} "
                "The same command resumes from the last checkpoint."
            )


def _batch_sizes(settings: Any) -> list[tuple[int, int]]:
    """Each batch size of the run, and the step before which it ends."""
    sizes, stop = [], 0
    if settings.enable_rampup_batch_size:
        first, more = settings.global_batch_size_to_load_start, settings.global_batch_size_to_load_increment
        last = settings.global_batch_size_to_train_on
        if not 0 < first < last or more <= 0 or (last - first) % more:
            raise ConfigError(
                f"enable_rampup_batch_size: a batch cannot grow from {first} to {last} rows in steps of {more}. "
                "Change per_device_batch_size_start or per_device_batch_size_increment."
            )
        ramp = range(first, last, more)
        for rows in ramp:
            stop += -(-settings.global_rampup_samples // (len(ramp) * rows))
            sizes.append((rows, min(stop, settings.steps)))
    return [*sizes, (settings.global_batch_size_to_train_on, settings.steps)]


def _position_beside(state_path: str) -> dict[str, Any] | None:
    """The position in the checkpoint that `load_full_state_path` names. MaxText reads only the model from there."""
    file = MAXTEXT.module("etils.epath").Path(state_path.rstrip("/").removesuffix("/items"), "iter", "process_0.json")
    state = json.loads(file.read_text()) if file.exists() else {}
    return state if {"rows", "sources"} <= state.keys() else None


def _no_position() -> PositionError:
    return PositionError(
        "this run's checkpoint has no position of oneshape's: it was trained with another input pipeline. To continue "
        "the model with the data from its beginning, give a new run_name and load_full_state_path."
    )


class _Feed(grain.experimental.ElasticIterator):
    """Batches on the devices. Only for this base class does MaxText save one position, and not one for each host.

    Args:
        unused_rows: The filler that follows each batch. With less than one row a device, MaxText takes a whole row for
            each device and uses only the first ones.

    Attributes:
        restored: The position that MaxText has read from a checkpoint, if any.
        taken: The batches given since the start.
        error: What reading a batch has raised.
    """

    def __init__(self, sharding: NamedSharding, settings: Any, unused_rows: int) -> None:
        # MaxText splits the sequence itself, after reordering it for context parallelism.
        self._mesh, self._axes = sharding.mesh, PartitionSpec(*sharding.spec[:1])
        self._vocab_size, self._unused_rows = settings.vocab_size, unused_rows
        self.restored: dict[str, Any] | None = None
        self.taken = 0
        self.error: Exception | None = None
        self._batches = self._read(())

    @property
    def local_iterator(self) -> "_Feed":
        """Where MaxText looks for the iterator to save."""
        return self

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
