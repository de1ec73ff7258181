"""What all of MaxText's programs share: their settings, their feeds, and the steps that are left."""

import logging
from contextlib import ExitStack, closing
from typing import Any

from oneshape.adapters.maxtext.feed import Feed, Stage, Validation
from oneshape.adapters.maxtext.forms import Form
from oneshape.adapters.maxtext.seams import Seams
from oneshape.adapters.maxtext.settings import Data, trained_rows
from oneshape.adapters.seams import MAXTEXT
from oneshape.core.errors import ConfigError, OneshapeError, PositionError
from oneshape.pipeline import Pipeline
from oneshape.sharding.jax import check_hosts_agree

logger = logging.getLogger("oneshape")


class Job:
    """One run of a program, which asks for its iterators, restores a checkpoint, and is then made to call `begin`.

    Elastic training does all that again after each resize. The stack closes the feeds and undoes the replacements.
    """

    def __init__(self, data: Data, seams: Seams, stack: ExitStack) -> None:
        self._data, self._seams, self._stack = data, seams, stack
        self._feeds = stack.enter_context(ExitStack())
        self._settings: Any = None
        self._first_step: int | None = None
        self._stops: list[str] = []
        data.model_tokenizers = seams["tokenizers"]

        def stopping(error: Exception, reason: str) -> None:
            # MaxText raises and catches this one exception for a preemption, a failed batch and a reached target alike.
            Exception.__init__(error, reason)
            self._stops.append(reason)

        stack.enter_context(MAXTEXT.replaced(seams["stop"], "__init__", stopping))
        self._replace("iterators", self._iterators)

    def finish(self) -> None:
        """Raises whatever ended training early. MaxText only logs that, and returns as if it had finished."""
        if self._first_step is None:
            raise MAXTEXT.lacks("the call with which training begins")
        if self._training.error is not None:
            raise self._training.error
        step, settings = self._first_step + self._training.taken, self._settings
        if any(reason.startswith("Target loss") for reason in self._stops):
            return
        if self._has_failed() or step < settings.steps:
            raise OneshapeError(
                f"MaxText stopped after {step} of {settings.steps} steps: "
                f"{' '.join(self._stops) or 'its log says why.'} The same command resumes from the last checkpoint."
            )

    def _has_failed(self) -> bool:
        return bool(self._stops)

    def _replace(self, name: str, value: Any) -> None:
        self._stack.enter_context(self._seams.replaced(name, value))

    def _form(self, settings: Any) -> Form:
        return Form(settings)

    def _microbatches(self, settings: Any) -> tuple[int, int]:
        """Those that MaxText makes of one batch, and those that it asks for one by one."""
        return settings.gradient_accumulation_steps, 1

    def _iterators(self, settings: Any, mesh: Any) -> tuple[Feed, Feed | None]:
        """What MaxText trains and evaluates on."""
        self._data.check(settings)
        self._feeds.close()
        self._settings, self._held_out = settings, list[Pipeline]()
        form, placed = self._form(settings), self._seams["sharding"]
        filler = settings.global_batch_size_to_load - trained_rows(settings)
        self._training = Feed(placed(settings, mesh), form, filler, self._microbatches(settings)[0], form.skips_tiles)
        self._feeds.enter_context(closing(self._training))
        self._whole = self._data.training(settings, form)
        if settings.eval_interval <= 0:
            return self._training, None
        self._held_out.append(pipe := self._data.validation(settings, form))
        if 0 < settings.eval_steps < len(pipe):
            logger.warning(
                "eval_steps=%d evaluates only the first of the validation split's %d batches. Set it to -1 for all.",
                *(settings.eval_steps, len(pipe)),
            )
        filler = settings.global_batch_size_to_load_eval - pipe.batch_size
        sharding = placed(settings, mesh, rules=settings.logical_axis_rules_for_eval)
        validation = self._feeds.enter_context(closing(Validation(sharding, form, filler, 1, form.skips_tiles)))
        validation.start([(pipe, settings.eval_steps if 0 < settings.eval_steps < len(pipe) else len(pipe))])
        return self._training, validation

    def _begin(self, first_step: int, position: dict[str, Any] | None) -> None:
        """Lays out the steps that are left, now that any checkpoint has been restored."""
        settings, stages, step = self._settings, list[Stage](), first_step
        # A loader's own check would go on without a host that is slow to prepare its data.
        for pipe in (self._whole if position is None else self._whole.resume(position), *self._held_out):
            check_hosts_agree(pipe)
        for rows, stop in _batch_sizes(settings):
            if step < stop or (stop == settings.steps and not stages):
                is_whole = rows == self._whole.batch_size
                pipe = self._whole if is_whole else self._data.training(settings, self._training.form, rows)
                pipe = pipe if position is None else pipe.resume(position)
                count = min(max(stop - step, 0), len(pipe))
                stages.append((pipe, count))
                step, position = step + count, pipe.position(count)
        if step < settings.steps:
            raise ConfigError(
                f"steps: found {settings.steps}, but the data ends after {step} steps, where MaxText would stop "
                f"without a last checkpoint. Set steps={step}, or raise `epochs` in {self._data.name} (null: no end)."
            )
        self._training.start(stages, self._microbatches(settings)[1])
        self._first_step = first_step

    def _position(self, steps: int) -> dict[str, Any] | None:
        """That after so many steps of the run, if the feed has them."""
        return None if self._first_step is None else self._training.position(steps - self._first_step)


def _batch_sizes(settings: Any) -> list[tuple[int, int]]:
    """Each batch size of the run, and the step before which it ends."""
    sizes, stop, last = [], 0, trained_rows(settings)
    if settings.enable_rampup_batch_size:
        first, more = settings.global_batch_size_to_load_start, settings.global_batch_size_to_load_increment
        if not 0 < first < last or more <= 0 or (last - first) % more:
            raise ConfigError(
                f"enable_rampup_batch_size: a batch cannot grow from {first} to {last} rows in steps of {more}. "
                "Change per_device_batch_size_start or per_device_batch_size_increment."
            )
        ramp = range(first, last, more)
        for rows in ramp:
            stop += -(-settings.global_rampup_samples // (len(ramp) * rows))
            sizes.append((rows, min(stop, settings.steps)))
    return [*sizes, (last, settings.steps)]


def no_position() -> PositionError:
    """The error for a checkpoint of a run that had other input."""
    return PositionError(
        "this run's checkpoint has no position of oneshape's: it was trained with another input pipeline. To continue "
        "the model with the data from its beginning, give a new run_name and load_full_state_path."
    )
