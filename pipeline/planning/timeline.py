"""Which rows of a run each step holds."""

import operator
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oneshape.collators.errors import ConfigError

_MOST_ROWS = 2**62


@dataclass(frozen=True)
class Timeline:
    """A run is one sequence of real rows. Steps take them in order, and an epoch's last step is made up with filler.

    Args:
        epoch_rows: Real rows in an epoch.
        batch_size: Rows in a step.
        epochs: None for no end.
        first_row: Where step 0 begins. After a resume this may be any row, as the batch size may have changed.
        first_step: The steps taken before that row.
    """

    epoch_rows: int
    batch_size: int
    epochs: int | None
    first_row: int = 0
    first_step: int = 0

    @cached_property
    def steps_per_epoch(self) -> int:
        """The steps of a whole epoch."""
        return -(-self.epoch_rows // self.batch_size)

    def __len__(self) -> int:
        if self.epochs is None:
            return sys.maxsize
        later_epochs = self.epochs - self.first_row // self.epoch_rows - 1
        return min(sys.maxsize, max(0, self._first_epoch_steps + later_epochs * self.steps_per_epoch))

    def consumed(self, step: int) -> int:
        """The real rows of the run that come before `step`."""
        if step < self._first_epoch_steps:
            return self.first_row + step * self.batch_size
        epoch, rest = divmod(step - self._first_epoch_steps, self.steps_per_epoch)
        return (self.first_row // self.epoch_rows + 1 + epoch) * self.epoch_rows + rest * self.batch_size

    def rows(self, step: int, places: np.ndarray) -> np.ndarray:
        """The run's row at each of these places of a step's batch, or -1 for filler."""
        step, steps = operator.index(step), len(self)
        if not (0 if self.epochs is None else -steps) <= step < steps:
            raise IndexError(f"there is no step {step}: the pipeline has {steps} steps, counted from 0.")
        first = self.consumed(step % steps)
        if first >= _MOST_ROWS:
            raise ConfigError(f"step {step} lies past row {_MOST_ROWS:,}, the last that a run can reach.")
        left = self.epoch_rows - first % self.epoch_rows
        return first + places if left >= self.batch_size else np.where(places < left, first + places, -1)

    def step_of(self, row: int) -> tuple[int, int]:
        """The step that holds a row from `first_row` on, and its place in the batch."""
        epochs_later = row // self.epoch_rows - self.first_row // self.epoch_rows
        if not epochs_later:
            return divmod(row - self.first_row, self.batch_size)
        step, place = divmod(row % self.epoch_rows, self.batch_size)
        return self._first_epoch_steps + (epochs_later - 1) * self.steps_per_epoch + step, place

    @cached_property
    def _first_epoch_steps(self) -> int:
        return -(-(self.epoch_rows - self.first_row % self.epoch_rows) // self.batch_size)
