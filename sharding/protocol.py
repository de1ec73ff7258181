"""What the loaders need of a pipeline. `oneshape.Pipeline` provides it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import grain
import numpy as np

from oneshape.core.spec import ArraySpec, Batch


class BatchSource(Protocol):
    """Global batches that are a pure function of the step, of which any rows can be filled alone."""

    @property
    def spec(self) -> Mapping[str, ArraySpec]:
        """The arrays of a batch. Axis 0 of each runs over its rows."""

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
