"""What all tables have in common."""

import copy
import dataclasses
import itertools
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.objectives.objective import SEED, limits_before, piece_places
from oneshape.core.errors import DataError, located
from oneshape.core.examples import Example, Examples, Ragged, Rows, starts_of
from oneshape.encoders.reading import Reading
from oneshape.fs.folder import fingerprint
from oneshape.planning.build import Planned
from oneshape.planning.permutation import derive
from oneshape.planning.plan import WHOLE, Spans
from oneshape.selection.members import RULES
from oneshape.selection.names import Name
from oneshape.store.digest import Digest

logger = logging.getLogger("oneshape")

SELECTING = ("examples", *RULES, "holdout_by", "split", "order", "bare")
"""The keys of a selection, which picks the examples that a source draws from its table.

`examples` keeps it to the first ones. `without` has the validation sets whose records are left out, each as its `Data`
and its `take`. `order` is the seed of a plan that joins them in one order for all passes. `bare` is the packing of a
plan that cut the tokens as they are stored, with no frame round each piece.
"""
DECODING = ("processor", "processor_kwargs", "given_frames")
"""The keys of an encoding that act when a row is filled, so that the digest of the examples does not cover them."""
_AT_ONCE = 64
_LONGEST_OPTION = 48


def brief(encoding: Mapping[str, Any]) -> dict[str, Any]:
    """An encoding as a position has it: a long option, such as a system prompt, is known by its digest."""
    long = (key for key in encoding if key not in DECODING and len(json.dumps(encoding[key])) > _LONGEST_OPTION)
    return {**encoding, **{key: f"#{fingerprint(encoding[key])[:16]}" for key in long}}


class Data(NamedTuple):
    """Tells a table's examples from any others, wherever and however they are stored."""

    examples: int
    digest: str

    @classmethod
    def of(cls, digest: Digest) -> "Data":
        """The examples that have this digest."""
        return cls(digest.examples, f"{digest.value:023x}")

    def __str__(self) -> str:
        return f"{self.examples} examples ({self.digest})"


class Table(ABC):
    """Numbered examples for one collator.

    Attributes:
        encoding: The tokenizer, the options and the version of reading that made its examples.
        folder: Where its store is.
        inputs: A digest of the files that it was made from.
        attached: A digest of the fields that are joined to its examples, if any are.
        unmatched: For each file of `exclude` and `attach`, how many of its entries name none of its examples.
        skipped: How many records were left out before planning.
        reading: How its records were read.
        exact_sizes: False where they are only upper bounds.
        masks_failures: Whether an example that fails while a row is filled is left out, rather than an error.
    """

    data: Data
    encoding: dict[str, Any]
    folder = inputs = attached = ""
    unmatched: Mapping[str, int] = {}
    skipped = 0
    reading = Reading()
    exact_sizes = True
    masks_failures = False

    def __init__(self, collator: Collator) -> None:
        self.collator, self.needs = collator, collator.needs
        self.cuttable, self.encoding = self.needs.cuttable, {}
        self._frame = self.needs.objective.frame if self.needs.objective else 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        """The sizes of these examples, or of all, as int64 with a column for each name."""

    @abstractmethod
    def fetch(self, spans: Spans) -> Sequence[Any]:
        """What the table holds for each span."""

    @abstractmethod
    def restore(self, fetched: Any, index: int, start: int, stop: int) -> Example:
        """The converted example of a span, or its piece. It is empty where there turns out to be none."""

    @abstractmethod
    def place(self, index: int) -> str:
        """Where an example comes from, for messages."""

    @abstractmethod
    def chosen(self, selection: Mapping[str, Any]) -> tuple[np.ndarray | None, dict[str, int]]:
        """The examples of a selection, or None for all, and how many each of its rules leaves out."""

    def members(self, selection: Mapping[str, Any]) -> np.ndarray | None:
        """The examples of a selection, or None for all."""
        return self.chosen(selection)[0]

    def names(self, source: str, examples: np.ndarray) -> list[Name]:
        """What these examples of a source are called."""
        return [Name(source, "", index) for index in examples.tolist()]

    def parts(self, examples: np.ndarray) -> np.ndarray:
        """How many examples of the same record come before each."""
        return np.zeros_like(examples)

    @property
    def first_key(self) -> str | None:
        """The hash of its first record."""
        return None

    @property
    def made_for(self) -> str:
        """What the source was called for which its store was made, if that is known."""
        return ""

    def origins(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each example's file, and of its record there."""
        return np.zeros_like(examples), examples

    def keys(self) -> np.ndarray:
        """The hash of each example's record. Only a store has them."""
        return np.empty(0, np.int64)

    def beginnings(self, counts: Sequence[int]) -> Iterator[Data]:
        """What its first examples may be known as, for each of these rising counts that is below its length."""
        return iter(())

    def found(self, data: Data, encoding: Mapping[str, Any] | None = None) -> Self | None:
        """Another table for the same collator, if its cache has one with these examples; best, one made in that way."""
        return None

    def for_all_hosts(self) -> Self:
        """The same, for a host that looks at every host's rows."""
        return self

    def holding(self, words: Sequence[Ragged] | None) -> Self:
        """The same, for one `read` whose stored values, if they are given, need not be fetched."""
        return self

    def kept(self, recipe: dict[str, Any], build: Callable[[], Planned]) -> Planned:
        """The plan for a recipe. A table that has a place for plans builds each only once."""
        return build()

    def for_rows_of(self, collator: Collator) -> Self:
        """The same examples, to be planned for a collator that differs only in how much a row holds."""
        other = copy.copy(self)
        other.collator = collator
        return other

    def bare(self) -> Self:
        """The same examples, to be planned as if the family had no objective."""
        other = copy.copy(self)
        other.needs, other._frame = dataclasses.replace(self.needs, objective=None), 0
        return other

    @property
    def limits(self) -> dict[str, int]:
        """The largest `sizes` that fit a row. They are its budget, unless an objective changes the lengths."""
        return limits_before(self.needs.objective, self.collator.budget)

    def are_trees(self, examples: np.ndarray) -> np.ndarray:
        """Whether each holds several sequences, and so is cut only where its family divides it."""
        if not (self.needs.gathers and self.cuttable):
            return np.zeros(len(examples), bool)
        return self.sizes(["segments"], examples)[:, 0] > 1

    def piece_lengths(self, spans: Spans) -> np.ndarray | None:
        """The tokens in each span of cuttable examples, if the table has them without reading."""
        if not self.exact_sizes:
            return None
        return np.minimum(spans.stop, self.sizes(["tokens"], spans.example)[:, 0]) - spans.start

    def known_loss_tokens(self, examples: np.ndarray) -> np.ndarray | None:
        """The loss tokens of whole examples, if the table has them without reading."""
        return self.sizes(["loss_tokens"], examples)[:, 0]

    def read(self, spans: Spans, truncate: bool) -> Rows:
        """The rows that the spans describe, with no more than it takes to fill them."""
        return self.examples(spans, truncate)

    def examples(self, spans: Spans, truncate: bool, fetched: Sequence[Any] | None = None) -> Rows:
        """The same rows, with each example in full. None stands for one that failed and is masked."""
        found = self.pieces(spans, truncate, fetched)
        # Sizes may be upper bounds, and then a planned piece can lie past the end of its example.
        real = np.array([piece != {} for piece in found], bool)
        return Rows(Examples.of(list(itertools.compress(found, real))), starts_of(real)[spans.offsets])

    def pieces(self, spans: Spans, truncate: bool, fetched: Sequence[Any] | None = None) -> list[Example | None]:
        """The example of each span."""
        wanted = zip(fetched or self.fetch(spans), *(array.tolist() for array in spans[1:]), strict=True)
        return [self._piece(*span, truncate=truncate) for span in wanted]

    def whole(self, examples: np.ndarray) -> Iterator[tuple[int, Example | None]]:
        """Each of these examples with its number, read in bounded memory."""
        for start in range(0, len(examples), _AT_ONCE):
            chosen = examples[start : start + _AT_ONCE]
            for index, fetched in zip(chosen.tolist(), self.fetch(whole_spans(chosen)), strict=True):
                yield index, self._piece(fetched, index, 0, WHOLE, truncate=False)

    def loss_tokens(self, spans: Spans, truncate: bool) -> np.ndarray:
        """The loss tokens of each span. Only examples that were cut are read."""
        counts = self.known_loss_tokens(spans.example)
        if counts is None:
            counts, cut = np.zeros(len(spans.example), np.int64), np.ones(len(spans.example), bool)
        else:
            budget = self.collator.budget
            sizes = self.sizes(list(budget), spans.example)
            cut = (spans.start > 0) | (spans.stop < sizes[:, 0]) | (sizes > list(budget.values())).any(axis=1)
        pieces = self.pieces(Spans(spans.offsets, *(array[cut] for array in spans[1:])), truncate) if cut.any() else []
        counts[cut] = [self.collator.loss_tokens(piece) if piece else 0 for piece in pieces]
        return counts

    def shortened_sizes(self, examples: np.ndarray) -> np.ndarray:
        """The sizes of these examples after truncation; zeros where nothing useful is left, or a failure is masked."""
        sizes = np.zeros((len(examples), len(self.collator.budget)), np.int64)
        for row, (index, example) in enumerate(self.whole(examples)):
            with located(self.place(index)):
                if example and (shorter := self.collator.truncate(example)) is not None:
                    size = self.collator.size(shorter)
                    sizes[row] = [size.get(name, 0) for name in self.collator.budget]
        return self._inside_frame(sizes, list(self.collator.budget))

    def _inside_frame(self, sizes: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """These sizes, less the tokens that an objective gives to every piece of an example."""
        if not self._frame:
            return sizes
        return np.maximum(sizes - self._frame * np.array([name == "tokens" for name in names]), sizes > 0)

    def cut(self, example: Example, start: int, stop: int) -> Example:
        """A piece of a converted example, if the family's examples are cut. Each piece has the example's own fields."""
        if not self.cuttable or (start == 0 and stop + self._frame >= len(example["input_ids"])):
            return example
        if self.needs.gathers in example:
            return self.collator.piece(example, start, stop)
        fields, example = self.needs.fields, dict(example)
        # In a stream an example has its seed before it is cut, and each piece needs its own.
        seed = example.pop(SEED, None) if self.needs.objective else None
        kept = piece_places(self.needs.objective, example["input_ids"], start, stop)
        piece = {
            key: value if key in fields and not fields[key].per_token else value[kept] for key, value in example.items()
        }
        piece |= {} if seed is None else {SEED: derive(seed, start)}
        return piece if len(piece["input_ids"]) else {}

    def _piece(self, fetched: Any, index: int, start: int, stop: int, *, truncate: bool) -> Example | None:
        try:
            example = self.restore(fetched, index, start, stop)
            if self.cuttable or not (truncate and example) or self._fits(example):
                return example
            shorter = self.collator.truncate(example)
            return {**shorter, **self.collator.convert(shorter)} if shorter else {}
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
            if size.get(name, 0) > (planned := planned + self._frame * (name == "tokens")):
                raise DataError(f"found {size[name]} {name}, but the plan allows for {planned}. {advice}")


def whole_spans(examples: np.ndarray) -> Spans:
    """One row that holds all of these examples."""
    return Spans(np.array([0, len(examples)]), examples, np.zeros_like(examples), np.full_like(examples, WHOLE))
