"""Which rows of a run each step holds."""

import operator
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oneshape.core.errors import ConfigError

MOST_ROWS = 2**62


@dataclass(frozen=True)
class Timeline:
    """A run is one sequence of real rows. Steps take them in order, and an epoch's last step is made up with filler.

    Args:
        epoch_rows: Real rows in an epoch.
        batch_size: Rows in a step.
        epochs: None for no end.
        first_row: Where step 0 begins. After a resume this may be any row, as the batch size may have changed.
        first_step: The steps taken before that row.
        later_epoch: With `later_row`, an epoch and its first row. All rows before that are of the epoch before it,
            which can have any length, as the run was changed in it.
        continues: Whether a batch runs on into the next epoch, so that only the last step has filler.
        skips: Steps of the whole run, from `first_step` on and in order, each with the batches left out before it.
        last_row: Where the data runs out.
        budget_row: No step begins at this row or later.
    """

    epoch_rows: int
    batch_size: int
    epochs: int | None
    first_row: int = 0
    first_step: int = 0
    later_epoch: int = 0
    later_row: int = 0
    continues: bool = False
    skips: tuple[tuple[int, int], ...] = ()
    last_row: int | None = None
    budget_row: int | None = None

    @cached_property
    def steps_per_epoch(self) -> int:
        """The steps of a whole epoch."""
        return -(-self.epoch_rows // self.batch_size)

    @property
    def endless(self) -> bool:
        """Whether neither epochs, nor the data, nor a budget end the run."""
        return self._end is None and self.budget_row is None

    def __len__(self) -> int:
        return self._steps

    def epoch_of(self, row: int) -> int:
        """The epoch that a row belongs to."""
        return self.later_epoch + max(-1, (row - self.later_row) // self.epoch_rows)

    def epoch_stop(self, row: int) -> int:
        """The first row of the epoch after that of `row`."""
        return (
            self.later_row if row < self.later_row else row + self.epoch_rows - (row - self.later_row) % self.epoch_rows
        )

    def consumed(self, step: int) -> int:
        """The real rows of the run that are behind it after `step` steps. A skip at the next step is still ahead."""
        return self._start(step + self._skipped(step - 1))

    def first(self, step: int) -> int:
        """The first row of a step."""
        return self._start(step + self._skipped(step)) if self.skips else self.consumed(step)

    def rows(self, step: int, places: np.ndarray) -> np.ndarray:
        """The run's row at each of these places of a step's batch, or -1 for filler."""
        step, steps = operator.index(step), self._steps
        if not -steps <= step < steps or (step < 0 and self.endless):
            raise IndexError(f"there is no step {step}: the pipeline has {steps} steps, counted from 0.")
        first = self.first(step % steps)
        if first >= MOST_ROWS:
            raise ConfigError(f"step {step} lies past row {MOST_ROWS:,}, the last that a run can reach.")
        left = self.batch_size if self.continues else self.epoch_stop(first) - first
        if self._end is not None:
            left = min(left, self._end - first)
        return first + places if left >= self.batch_size else np.where(places < left, first + places, -1)

    def step_of(self, row: int) -> tuple[int, int] | None:
        """The step that holds a row from `first_row` on, and its place in the batch. None if the row is skipped."""
        batch, place = self._batch_of(row)
        step = self._steps_in(batch)
        return (step, place) if step + self._skipped(step) == batch else None

    def steps_before(self, row: int) -> int:
        """The steps that begin before a row, were there no end."""
        return self._steps_in(self._batch_of(row - 1)[0] + 1) if row > self.first_row else 0

    def gaps(self) -> list[tuple[int, int]]:
        """The first row that each skip leaves out, and the first that it does not."""
        return [(self.consumed(step - self.first_step), self.first(step - self.first_step)) for step, _ in self.skips]

    # A batch is counted here as if nothing were skipped.

    def _start(self, batch: int) -> int:
        if self.continues or batch < self._first_epoch_steps:
            row = self.first_row + batch * self.batch_size
        else:
            epoch, rest = divmod(batch - self._first_epoch_steps, self.steps_per_epoch)
            row = self._first_stop + epoch * self.epoch_rows + rest * self.batch_size
        return row if self._end is None else min(row, self._end)

    def _batch_of(self, row: int) -> tuple[int, int]:
        if self.continues or row < self._first_stop:
            return divmod(row - self.first_row, self.batch_size)
        epoch, rest = divmod(row - self._first_stop, self.epoch_rows)
        batch, place = divmod(rest, self.batch_size)
        return self._first_epoch_steps + epoch * self.steps_per_epoch + batch, place

    def _skipped(self, step: int) -> int:
        """The batches left out before a step's own."""
        return sum(batches for at, batches in self.skips if at <= self.first_step + step) if self.skips else 0

    def _steps_in(self, batches: int) -> int:
        """How many of the first batches are not skipped."""
        for at, skipped in self.skips:
            if batches > at - self.first_step:
                batches = max(at - self.first_step, batches - skipped)
        return batches

    @cached_property
    def _end(self) -> int | None:
        ends = [] if self.last_row is None else [self.last_row]
        if self.epochs is not None:
            whole = self.epochs - self.later_epoch
            ends.append(self.later_row + whole * self.epoch_rows if whole >= 0 else 0)
        return max(min(ends), self.first_row) if ends else None

    @cached_property
    def _steps(self) -> int:
        ends = [self.steps_before(row) for row in (self._end, self.budget_row) if row is not None]
        return min([sys.maxsize, *ends])

    @cached_property
    def _first_stop(self) -> int:
        return self.epoch_stop(self.first_row)

    @cached_property
    def _first_epoch_steps(self) -> int:
        return -(-(self._first_stop - self.first_row) // self.batch_size)
