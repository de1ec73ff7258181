"""Trains MaxText, unmodified, on oneshape's batches."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from oneshape.adapters.maxtext.feed import Feed
from oneshape.adapters.maxtext.settings import Data, with_own_data
from oneshape.adapters.seams import MAXTEXT
from oneshape.core.errors import ConfigError, OneshapeError, PositionError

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
    job = _Job(Data(config, arguments))
    arguments = with_own_data(arguments)
    trainer = MAXTEXT.module("maxtext.trainers.pre_train.train")
    MAXTEXT.check_version()
    main, first_step = MAXTEXT.require(trainer, "main"), MAXTEXT.require(trainer, "get_first_step")
    replacements = [
        ("maxtext.input_pipeline.input_pipeline_interface", "create_data_iterator", job.iterators),
        # MaxText's ramp-up holds rows back in a buffer that no checkpoint has. The feed gives each step its rows.
        ("maxtext.utils.train_utils", "create_rampup_manager", lambda *_, **__: None),
        # This is called between restoring a checkpoint and compiling.
        (trainer.__name__, "get_first_step", lambda *given: job.begin(first_step(*given))),
    ]
    with ExitStack() as stack:
        stack.callback(job.close)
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
    """One run of MaxText, which calls `iterators` and then `begin`."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._settings: Any = None
        self._whole: Any = None
        self._training, self._validation = Feed(), Feed()
        self._first_step: int | None = None

    def iterators(self, settings: Any, mesh: Any) -> tuple[Feed, Feed | None]:
        """What MaxText trains and evaluates on."""
        self._data.check(settings)
        self._settings = settings
        sharding = MAXTEXT.require(MAXTEXT.module("maxtext.utils.sharding"), "get_input_data_sharding")
        unused = settings.global_batch_size_to_load - settings.global_batch_size_to_train_on
        self._training.place(sharding(settings, mesh), settings.vocab_size, unused)
        self._whole = self._data.training(settings)
        if settings.eval_interval <= 0:
            return self._training, None
        pipe = self._data.validation(settings)
        if 0 < settings.eval_steps < len(pipe):
            logger.warning(
                "eval_steps=%d evaluates only the first of the validation split's %d batches. Set it to -1 for all.",
                *(settings.eval_steps, len(pipe)),
            )
        placed = sharding(settings, mesh, rules=settings.logical_axis_rules_for_eval)
        unused = settings.global_batch_size_to_load_eval - settings.global_batch_size_to_eval_on
        self._validation.place(placed, settings.vocab_size, unused)
        self._validation.start([(pipe, len(pipe))])
        return self._training, self._validation

    def begin(self, first_step: int) -> int:
        """Lays out the steps that are left, now that any checkpoint has been restored."""
        settings, position = self._settings, self._training.restored
        if settings is None:
            raise MAXTEXT.lacks("a call of input_pipeline_interface.create_data_iterator")
        if first_step and position is None:
            if not settings.load_full_state_path:
                raise _no_position()
            logger.warning("load_full_state_path brings no position: step %d begins the data anew.", first_step)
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
        if self._training.error is not None:
            raise self._training.error
        if self._first_step is None:
            raise MAXTEXT.lacks("a call of train.get_first_step")
        step, settings = self._first_step + self._training.taken, self._settings
        if step < settings.steps and not settings.target_eval_loss:
            raise OneshapeError(
                f"MaxText stopped after {step} of {settings.steps} steps; its log says why. "
                "The same command resumes from the last checkpoint."
            )

    def close(self) -> None:
        self._training.close()
        self._validation.close()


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


def _no_position() -> PositionError:
    return PositionError(
        "this run's checkpoint has no position of oneshape's: it was trained with another input pipeline. To continue "
        "the model with the data from its beginning, give a new run_name and load_full_state_path."
    )
