"""What every model family provides, and all that the planner knows of it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from oneshape.collators.needs import Needs, usual_needs
from oneshape.collators.objectives.objective import Vocabulary
from oneshape.core.errors import DataError, located
from oneshape.core.examples import Example, Examples, Rows
from oneshape.core.options import Positive, check_fields, convert
from oneshape.core.spec import ArraySpec, Batch


class Collator(ABC):
    """Turns the examples of a row into arrays of one shape.

    A family is a frozen dataclass whose fields are its options; they are checked against their annotations. It must
    provide `row_spec`, `budget`, `convert`, `size` and `write`. Every method but `convert` gets converted examples, and
    none may change them. A method that finds an example wrong raises DataError; the caller adds the record's place.
    """

    name: ClassVar[str] = "custom"
    random: ClassVar[bool] = False
    """Whether `write` draws random numbers. A pipeline then gives each example a `seed` for its place and epoch."""
    _text_only: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self, self.name)

    @property
    @abstractmethod
    def row_spec(self) -> dict[str, ArraySpec]:
        """The arrays of one row."""

    @property
    @abstractmethod
    def budget(self) -> dict[str, int]:
        """What one row can hold, such as `{"tokens": 2048, "segments": 16, "patches": 4096}`."""

    @property
    def grouped(self) -> bool:
        """Whether each step takes like examples only, one a row. `size` then also gives a `group`, from 0 to 2**62."""
        return False

    @property
    def needs(self) -> Needs:
        """What the rest of oneshape may know of the family."""
        return usual_needs(self)

    @classmethod
    def with_vocabulary(cls, options: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        """A configuration's options, with any that the family looks up among the tokenizer's tokens."""
        return dict(options)

    @abstractmethod
    def convert(self, example: Example) -> Example:
        """Checks an example, and gives it with NumPy arrays in place of lists and tensors. Twice is as good as once."""

    @abstractmethod
    def size(self, example: Example) -> dict[str, int]:
        """What the example takes of each budget. A budget that is left out counts as 0."""

    @abstractmethod
    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        """Writes one or more examples, which fit the budget together, into a row's arrays, which start as padding."""

    def loss_tokens(self, example: Example) -> int:
        """The number of tokens that the example is trained to predict; 0 for a family with no token loss."""
        return 0

    def truncate(self, example: Example) -> Example | None:
        """Shortens an oversize example to fit a row, for `overflow: truncate`. None if nothing useful would be left."""
        raise DataError(
            f"{self.name} cannot shorten an example that is over its budget. Raise the budget or use overflow: drop."
        )

    def spec(self, batch_size: int) -> dict[str, ArraySpec]:
        """The arrays of a batch of `batch_size` rows."""
        arrays = {**self.row_spec, "row_mask": ArraySpec((), bool)}
        return {key: array.stacked(batch_size) for key, array in arrays.items()}

    def fill(self, rows: Sequence[Sequence[Example]]) -> Batch:
        """The batch of these rows of converted examples. An empty row is filler, and false in `row_mask`."""
        rows = Rows.of(rows)
        batch = self.fill_batch(rows)
        batch["row_mask"] = rows.offsets[1:] > rows.offsets[:-1]
        return batch

    # The next three work on many examples at once. A family that defines only the methods above needs none of them.

    def convert_batch(self, examples: Sequence[Any]) -> Examples | None:
        """The converted examples in columns, or None if they have to go through `convert` one by one."""
        return None

    def measure(self, examples: Examples) -> dict[str, np.ndarray]:
        """Each converted example's `size`, against every budget, and its `loss_tokens`."""
        sizes = [self.size(example) | {"loss_tokens": self.loss_tokens(example)} for example in examples.each]
        names = [*self.budget, *["group"] * self.grouped, "loss_tokens"]
        return {name: np.array([size.get(name, 0) for size in sizes], np.int64) for name in names}

    def fill_batch(self, rows: Rows) -> Batch:
        """The arrays of `row_spec` for these rows."""
        batch = {key: array.stacked(len(rows)).empty() for key, array in self.row_spec.items()}
        for index, examples in enumerate(rows):
            if examples:
                with located(f"row {index} of the batch"):
                    require_fit([self.size(example) for example in examples], self.budget)
                    self.write({key: array[index, ...] for key, array in batch.items()}, examples)
        return batch

    def batch_fn(self, batch_size: int) -> Callable[[Sequence[Example | None]], Batch]:
        """A `batch_fn` for Grain: one example a row, no packing. Missing rows, and a None, become filler."""
        return partial(_one_a_row, self, convert(Positive, batch_size, "batch_size"))

    def collate_fn(self, batch_size: int) -> Callable[[Sequence[Example | None]], dict[str, Any]]:
        """`batch_fn` for a torch DataLoader: it gives tensors, and int64 labels."""
        return partial(_as_tensors, self.batch_fn(batch_size))


def require_fit(sizes: Sequence[Mapping[str, int]], budget: Mapping[str, int]) -> None:
    """Raises unless examples of these sizes fit one row together."""
    for name, limit in budget.items():
        total = sum(size.get(name, 0) for size in sizes)
        if total > limit:
            raise DataError(
                f"found {total} {name}, but a row holds {limit}. Raise that budget or shorten the examples."
            )


def require_room(used: np.ndarray, name: str, limit: int) -> None:
    """Raises unless what each row of a batch uses of a budget is within it."""
    if used.max(initial=0) > limit:
        row = int((used > limit).argmax())
        with located(f"row {row} of the batch"):
            require_fit([{name: used[row]}], {name: limit})


def write_row(row: Batch, batch: Batch) -> None:
    """Copies a batch of one row into those of its arrays that the row has."""
    for key in batch.keys() & row.keys():
        row[key][...] = batch[key][0]


def option_names(family: type[Collator]) -> list[str]:
    """The options that a family takes."""
    return (
        [field.name for field in dataclasses.fields(family) if field.init] if dataclasses.is_dataclass(family) else []
    )


def to_tensors(batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A batch as torch tensors. Labels become int64, which torch's losses need."""
    import torch

    tensors = {}
    for key, array in batch.items():
        if array.dtype.name == "bfloat16":
            # torch does not know NumPy's bfloat16, but the bits are the same.
            tensors[key] = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        elif array.dtype == np.int32 and (key.endswith("labels") or key in ("targets", "decoder_target_tokens")):
            tensors[key] = torch.from_numpy(array).long()
        else:
            tensors[key] = torch.from_numpy(array)
    return tensors


def _one_a_row(collator: Collator, batch_size: int, examples: Sequence[Example | None]) -> Batch:
    if len(examples) > batch_size:
        raise DataError(
            f"found {len(examples)} examples for a batch of {batch_size} rows. Use one batch size for both."
        )
    rows: list[list[Example]] = [[] for _ in range(batch_size)]
    for index, example in enumerate(examples):
        if example is not None:
            with located(f"example {index} of the batch"):
                rows[index].append(collator.convert(example))
    return collator.fill(rows)


def _as_tensors(batch_fn: Callable[..., Batch], examples: Sequence[Example | None]) -> dict[str, Any]:
    return to_tensors(batch_fn(examples))
