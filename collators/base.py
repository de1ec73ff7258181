"""What every model family provides, and all that the planner knows of it."""

import dataclasses
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import SUBTREE_ENDS, layout_of
from oneshape.collators.needs import CHATS, TEXT, Limit, LimitOrZero, MediaNeeds, Needs, ProcessorFacts
from oneshape.collators.objectives.objective import SEED, Vocabulary, limits_before
from oneshape.collators.writing import Writer, padded
from oneshape.core.errors import ConfigError, DataError, OneshapeError, located
from oneshape.core.examples import Example, Examples, Rows
from oneshape.core.options import Positive, TokenId, check_fields, convert
from oneshape.core.spec import ArraySpec, Batch

MediaLayout = Literal["any", "none", "own", "tiles", "grids", "positions"]


class Collator(Writer, ABC):
    """Turns the examples of a row into arrays of one shape.

    A family is a frozen dataclass whose fields are its options; they are checked against their annotations. It must
    provide `row_spec`, `budget`, `convert`, `size` and `write`. Every method but `convert` gets converted examples, and
    none may change them. A method that finds an example wrong raises DataError; the caller adds the record's place.
    """

    name: ClassVar[str] = "custom"
    random: ClassVar[bool] = False
    """Whether `write` draws random numbers. A pipeline then gives each example a `seed` for its place and epoch."""
    media_layout: ClassVar[MediaLayout] = "any"
    """The `ProcessorFacts.layout` that it takes. With `none` it takes only text, and with `own` no processor's."""
    several_tokenizers: ClassVar[bool] = False
    """Whether its model may have several text encoders. `pad_id` is then a list."""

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
        """What the rest of oneshape may know of the family. A subclass refines what follows from its declarations."""
        return self._declared_needs

    @classmethod
    def with_vocabulary(cls, options: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        """A configuration's options, with any that the family looks up among the tokenizer's tokens."""
        return dict(options)

    @classmethod
    def from_processor(cls, given: Mapping[str, Any], processor: ProcessorFacts | None) -> dict[str, Any]:
        """The values that a configuration's processor has for options, beside those that the user has `given`."""
        if processor is None:
            return {}
        if cls.media_layout == "none":
            raise ConfigError(f"processor: {cls.name} takes only text. Set `tokenizer`, or another collator.")
        if processor.layout and cls.media_layout not in ("any", processor.layout):
            raise ConfigError(
                f"processor: a {processor.name} does not make the examples of {cls.name}. Choose the family of your "
                "model; or give processed examples, and no processor."
            )
        found = {**processor.options, **(processor.pixels if given.get("pixel_dtype") == "uint8" else {})}
        if processor.layout in ("grids", "positions"):
            found |= processor.patches
        elif processor.layout and "image_seq_length" in option_names(cls):
            found |= processor.tiles()
            if found["image_seq_length"] is None and "image_seq_length" not in given:
                raise ConfigError(
                    f"processor: the tiles of a {processor.name} take differing numbers of tokens. "
                    "Use the collator auto."
                )
        return found

    @abstractmethod
    def convert(self, example: Example) -> Example:
        """Checks an example, and gives it with NumPy arrays in place of lists and tensors. Twice is as good as once."""

    @abstractmethod
    def size(self, example: Example) -> dict[str, int]:
        """What the example takes of each budget. A budget that is left out counts as 0."""

    @abstractmethod
    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        """Writes one or more examples, which fit the budget together, into a row's arrays, which start as padding."""

    def admit(self, example: Any) -> Any:
        """An example from memory, for `convert`, with what a file's reader would have checked. None leaves it out."""
        return example

    def loss_tokens(self, example: Example) -> int:
        """The number of tokens that the example is trained to predict. By default, those in a row of its own."""
        layout, size = layout_of(self._row_arrays), self.size(example)
        if not self._row_arrays.keys() >= set(layout.telling) or (self.random and SEED not in example):
            return 0
        # One that is too large is counted once it has been shortened.
        if any(size.get(name, 0) > limit for name, limit in self.budget.items()):
            return 0
        row = self.fill([[example]])
        trained = row[layout.weights] != 0 if layout.weights else row[layout.targets] != IGNORE
        return int(np.count_nonzero(trained if layout.shifted else trained[..., 1:]))

    def truncate(self, example: Example) -> Example | None:
        """Shortens an oversize example to fit a row, for `overflow: truncate`. None if nothing useful would be left."""
        raise DataError(
            f"{self.name} cannot shorten an example that is over its budget. Raise the budget or use overflow: drop."
        )

    def divide(self, example: Example, start: int, stop: int) -> Iterator[tuple[int, int, dict[str, int]]]:
        """For a family that `gathers`: the sequences that begin in a range of tokens, in as few ranges as fit a row.

        Each range comes with the size of its `piece`. What cannot be divided is a range of its own, whatever its size.
        """
        raise NotImplementedError

    def piece(self, example: Example, start: int, stop: int) -> Example:
        """A range from `divide`, or the head of one, as an example. It gets the tokens that it shared with others."""
        raise NotImplementedError

    def spec(self, batch_size: int) -> dict[str, ArraySpec]:
        """The arrays of a batch of `batch_size` rows."""
        arrays = {**self.row_spec, "row_mask": ArraySpec((), bool)}
        return {key: array.stacked(batch_size) for key, array in arrays.items()}

    def fill(self, rows: Sequence[Sequence[Example]]) -> Batch:
        """The batch of these rows of converted examples. An empty row is filler, and false in `row_mask`."""
        rows = Rows.of(rows)
        filled = padded(self._filled(rows, {}, self._row_arrays, self._example_limits), self._row_arrays, len(rows))
        batch = {key: filled[key].astype(array.dtype, copy=False) for key, array in self._row_arrays.items()}
        batch["row_mask"] = rows.offsets[1:] > rows.offsets[:-1]
        return batch

    # The next two work on many examples at once. A family that defines only the methods above needs neither.

    def convert_batch(self, examples: Sequence[Any]) -> Examples | None:
        """The converted examples in columns, or None if they have to go through `convert` one by one."""
        return None

    def measure(self, examples: Examples) -> dict[str, np.ndarray]:
        """Each converted example's `size`, against every budget, and its `loss_tokens`."""
        sizes = [self.size(example) | {"loss_tokens": self.loss_tokens(example)} for example in examples.each]
        names = [*self.budget, *["group"] * self.grouped, "loss_tokens"]
        return {name: np.array([size.get(name, 0) for size in sizes], np.int64) for name in names}

    def batch_fn(self, batch_size: int) -> Callable[[Sequence[Example | None]], Batch]:
        """A `batch_fn` for Grain: one example a row, no packing. Missing rows, and a None, become filler."""
        return partial(_one_a_row, self, convert(Positive, batch_size, "batch_size"))

    def collate_fn(self, batch_size: int) -> Callable[[Sequence[Example | None]], dict[str, Any]]:
        """`batch_fn` for a torch DataLoader: it gives tensors, and int64 labels."""
        return partial(_as_tensors, self.batch_fn(batch_size))

    @cached_property
    def _row_arrays(self) -> dict[str, ArraySpec]:
        return self.row_spec

    @cached_property
    def _example_limits(self) -> dict[str, int]:
        objective = self.needs.objective
        return self.budget if objective and objective.keeps_places else limits_before(objective, self.budget)

    @cached_property
    def _declared_needs(self) -> Needs:
        """What follows from its arrays, its budgets and the types of its options."""
        hints, arrays = typing.get_type_hints(type(self), include_extras=True), frozenset(self._row_arrays)
        types = {name: (hints[name], *typing.get_args(hints[name])) for name in option_names(type(self))}
        ids = {name: getattr(self, name) for name in types if TokenId in types[name]}
        return Needs(
            encoder=TEXT if self.media_layout == "none" else CHATS,
            limits=tuple(
                name
                for name, kinds in types.items()
                if Limit in kinds or LimitOrZero in kinds or (kinds[0] in (int, int | None) and self._sets_budget(name))
            ),
            text_alone=not self.random,
            pairs="pair_mask" in arrays,
            trees=SUBTREE_ENDS in arrays,
            target="target_tokens" in self.budget,
            columns=None if self.exact_needs else (),
            arrays=arrays,
            token_ids={name: value for name, value in ids.items() if isinstance(value, int)},
            media=MediaNeeds(
                pixel_key="images" if arrays & {"images", "pixel_values"} == {"images"} else "pixel_values"
            ),
        )

    def _sets_budget(self, option: str) -> bool:
        """Whether another value of a whole number gives another budget. The family may refuse some values."""
        value = getattr(self, option) or 1
        for other in (2 * value, value // 2):
            with suppress(OneshapeError, ValueError, ArithmeticError, AssertionError):
                if dataclasses.replace(self, **{option: other}).budget != self.budget:  # type: ignore[type-var]
                    return True
        return False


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
        with located(f"example {index} of the batch"):
            if example is not None and (example := collator.admit(example)) is not None:
                rows[index].append(collator.convert(example))
    return collator.fill(rows)


def _as_tensors(batch_fn: Callable[..., Batch], examples: Sequence[Example | None]) -> dict[str, Any]:
    return to_tensors(batch_fn(examples))
