"""What all tables have in common."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from oneshape.collators.base import Collator, Example
from oneshape.collators.errors import DataError, located
from oneshape.collators.families.causal_lm import CausalLM
from oneshape.planning.plan import WHOLE, Spans

logger = logging.getLogger("oneshape")


class Table(ABC):
    """Numbered examples for one collator.

    Attributes:
        data: A digest of the examples.
        skipped: How many records were left out before planning.
        exact_sizes: False where they are only upper bounds.
        masks_failures: Whether an example that fails while a row is filled is left out, rather than an error.
    """

    data: str
    skipped = 0
    exact_sizes = True
    masks_failures = False

    def __init__(self, collator: Collator) -> None:
        self.collator = collator
        self.cuttable = isinstance(collator, CausalLM)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        """The sizes of these examples, or of all, as int64 with a column for each name."""

    @abstractmethod
    def example(self, index: int) -> Example:
        """One whole, converted example. It is empty where a filtered source turns out to have none."""

    @abstractmethod
    def place(self, index: int) -> str:
        """Where an example comes from, for messages."""

    @abstractmethod
    def members(self, holdout: float | None = None, split: str = "train") -> np.ndarray | None:
        """The examples of a split, or None for all."""

    def known_loss_tokens(self, examples: np.ndarray) -> np.ndarray | None:
        """The loss tokens of whole examples, if the table has them without reading."""
        return self.sizes(["loss_tokens"], examples)[:, 0]

    def read(self, spans: Spans, truncate: bool) -> Sequence[Sequence[Example | None]]:
        """The rows that the spans describe. None stands for an example that failed and is masked."""
        wanted = zip(spans.example.tolist(), spans.start.tolist(), spans.stop.tolist(), strict=True)
        found = [self._piece(index, start, stop, truncate) for index, start, stop in wanted]
        rows = (found[first:last] for first, last in itertools.pairwise(spans.offsets.tolist()))
        # Sizes may be upper bounds, and then a planned piece can lie past the end of its example.
        return [[piece for piece in row if piece != {}] for row in rows]

    def loss_tokens(self, spans: Spans, truncate: bool) -> np.ndarray:
        """The loss tokens of each span. Only examples that were cut are read."""
        counts = self.known_loss_tokens(spans.example)
        if counts is None:
            counts, cut = np.zeros(len(spans.example), np.int64), np.ones(len(spans.example), bool)
        else:
            budget = self.collator.budget
            sizes = self.sizes(list(budget), spans.example)
            cut = (spans.start > 0) | (spans.stop < sizes[:, 0]) | (sizes > list(budget.values())).any(axis=1)
        for i in np.flatnonzero(cut):
            piece = self._piece(int(spans.example[i]), int(spans.start[i]), int(spans.stop[i]), truncate)
            counts[i] = self.collator.loss_tokens(piece) if piece else 0
        return counts

    def shortened_sizes(self, examples: np.ndarray) -> np.ndarray:
        """The sizes of these examples after truncation; zeros where nothing useful is left, or a failure is masked."""
        sizes = np.zeros((len(examples), len(self.collator.budget)), np.int64)
        for row, index in enumerate(examples.tolist()):
            example = self._piece(index, 0, WHOLE, truncate=False)
            with located(self.place(index)):
                if example and (shorter := self.collator.truncate(example)) is not None:
                    size = self.collator.size(shorter)
                    sizes[row] = [size.get(name, 0) for name in self.collator.budget]
        return sizes

    def _piece(self, index: int, start: int, stop: int, truncate: bool) -> Example | None:
        try:
            if not (example := self.example(index)):
                return {}
            if self.cuttable:
                piece = {key: array[start:stop] for key, array in example.items()}
                return piece if len(piece["input_ids"]) else {}
            if truncate and not self._fits(example):
                return self.collator.truncate(example) or {}
            return example
        except DataError as error:
            if not self.masks_failures:
                raise DataError(f"{self.place(index)}: {error}") from error.__cause__
            logger.warning("Masked %s: %s", self.place(index), error)
            return None

    def _fits(self, example: Example) -> bool:
        size = self.collator.size(example)
        return all(size.get(name, 0) <= limit for name, limit in self.collator.budget.items())

    def require_planned_size(self, example: Example, index: int, advice: str) -> None:
        """Raises if an example is larger than its plan allows for."""
        names, size = list(self.collator.budget), self.collator.size(example)
        for name, planned in zip(names, self.sizes(names, np.array([index]))[0].tolist(), strict=True):
            if size.get(name, 0) > planned:
                raise DataError(f"found {size[name]} {name}, but the plan allows for {planned}. {advice}")
