"""How a record's columns reach the batch: by `example_fields`, `token_fields` and `loss_weights`, or as `Values`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.inputs import IGNORE, cell_array, exactly, require
from oneshape.collators.layouts import LAYOUTS, LOSS_WEIGHTS, MLM_MASK, SHIFTED, SUBTREE_ENDS, WEIGHT
from oneshape.collators.needs import Field, Limit, Needs
from oneshape.collators.parts.part import ColumnPart, Fields
from oneshape.collators.parts.pixel_format import float_dtype
from oneshape.collators.parts.tokens import at_tokens, segments_of, unpack
from oneshape.collators.unread import Unread
from oneshape.collators.writing import require_room
from oneshape.core.errors import ConfigError, DataError, suggest
from oneshape.core.examples import Example, Examples, Ragged, Rows
from oneshape.core.options import Positive, TokenId, build
from oneshape.core.spec import ArraySpec, Batch

_DTYPES = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
_DTYPES += ("bfloat16", "float16", "float32", "float64")  # type: ignore[assignment]
_RESERVED = {"row_mask", "example_mask", "pair_mask", "source_ids", "skipped", "attention_mask", "input_ids", "labels"}
_RESERVED |= {"segment_ids", "decoder_segment_ids", "encoder_segment_ids", MLM_MASK, SHIFTED, SUBTREE_ENDS}
_RESERVED |= {layout.telling[-1] for layout in LAYOUTS.values()}
_FLOAT = ArraySpec((), np.float32)


@dataclass(frozen=True)
class FieldSpec:
    """The long form of a field: the dtype and the shape of one value."""

    dtype: Any = "float32"
    shape: tuple[Positive, ...] | Positive = ()


@dataclass(frozen=True, kw_only=True)
class Carried(ColumnPart):
    """The arrays of a family's fields. For `a b c` with a score of x, and `d e` with one of y and a weight of 2:

        labels         -100    b    c -100    e -100
        loss_weights      0    1    1    0    2    0
        score             x    y    0
        example_mask      1    1    0

    Args:
        length: Tokens in a row.
        slots: The most segments in a row. An example of several segments gives its value to each.
        per_example: The spec of one value, for each field of an example.
        per_token: Likewise for each field of a token.
        weighted: Whether to give `loss_weights`.
        mask: The name of the array that marks the slots in use, if one is wanted.
    """

    length: int
    slots: int
    per_example: Mapping[str, ArraySpec]
    per_token: Mapping[str, ArraySpec]
    weighted: bool
    mask: str | None

    def __bool__(self) -> bool:
        return bool(self.per_example or self.per_token or self.weighted)

    @cached_property
    def row_spec(self) -> dict[str, ArraySpec]:
        tokens = {**self.per_token, **({LOSS_WEIGHTS: _FLOAT} if self.weighted else {})}
        arrays = {key: replace(value.stacked(self.length), sequence_axis=0) for key, value in tokens.items()}
        arrays |= {key: value.stacked(self.slots) for key, value in self.per_example.items()}
        return arrays | ({self.mask: ArraySpec((self.slots,), bool)} if self.mask else {})

    @cached_property
    def columns(self) -> dict[str, Field]:
        weights = {LOSS_WEIGHTS: Field(_FLOAT.dtype, per_token=True), WEIGHT: Field(_FLOAT.dtype)}
        found = weights if self.weighted else {}
        for per_token, specs in ((False, self.per_example), (True, self.per_token)):
            # A payload cannot hold bfloat16, so floats are only narrowed when a row is filled.
            held = {key: _FLOAT.dtype if "float16" in value.dtype.name else value.dtype for key, value in specs.items()}
            found |= {key: Field(held[key], value.shape, per_token) for key, value in specs.items()}
        return found

    def read(self, example: Example, real: Any = None, real_labels: np.ndarray | None = None) -> Fields:
        """The fields of an example. Of the tokens that it came with, and of its labels, only the `real` ones stay."""
        fields: Fields = {}
        for key, field in self.columns.items():
            weighs = self.weighted and key in (LOSS_WEIGHTS, WEIGHT)
            if example.get(key) is None:
                if not weighs or key in self.per_example:
                    raise DataError(
                        f"{key}: found {'null' if key in example else 'no such column'}, expected a value, as the "
                        "collator has a field of that name. Give every record one, or correct the name."
                    )
                fields |= {key: np.array(1, np.float32)} if key == WEIGHT else {}
                continue
            kept = real_labels if weighs and real_labels is not None else real
            values = cell_array(example[key], key, (len(kept), *field.shape) if field.per_token else field.shape)
            values = values[kept] if field.per_token else values
            fields[key] = exactly(values, field.dtype, key)
            if field.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    finite = np.isfinite(values.astype(self.row_spec.get(key, _FLOAT).dtype))
                if not finite.all():
                    raise DataError(f"{key!r} holds {values[~finite].flat[0]}, expected a finite number. Correct it.")
            if weighs and (values < 0).any():
                raise DataError(f"{key!r} holds {values.min()}, expected a weight of 0 or more. Correct it.")
        return fields

    def masked(self, example: Example) -> Fields:
        """The labels of a converted example, if a weight of 0 takes the loss from any."""
        if not self.weighted or (weights := example[WEIGHT] * example.get(LOSS_WEIGHTS, 1)).all():
            return {}
        return {"labels": np.where(weights == 0, np.int32(IGNORE), example.get("labels", example["input_ids"]))}

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        arrays = self._example_arrays(rows)
        if self.per_token or self.weighted:
            real = batch["segment_ids"] > 0
            for key, value in self.per_token.items():
                arrays[key] = at_tokens(rows.examples.ragged(key), real, value)
            if self.weighted and "labels" in batch:
                arrays[LOSS_WEIGHTS] = loss_weights(rows.examples, "input_ids", real, batch["labels"])
        return arrays

    def _example_arrays(self, rows: Rows) -> Batch:
        """The arrays with a value for each example."""
        arrays = {}
        for key, value in self.per_example.items():
            values, offsets = rows.examples.stacked(key), rows.offsets
            if rows.examples.ragged("segment_ids") is not None:
                firsts = segments_of(rows.examples)[1]
                values, offsets = np.repeat(values, np.diff(firsts), axis=0), firsts[offsets]
            arrays[key], used = _in_slots(values, offsets, self.slots, value)
            arrays |= {self.mask: used} if self.mask else {}
        return arrays

    def select(self, example: Example, keep: np.ndarray) -> Fields:
        return {key: example[key][keep] for key, field in self.columns.items() if field.per_token and key in example}

    def to_upstream(self, batch: Batch) -> Fields:
        keys = [key for key in self.row_spec if key in batch and key != self.mask]
        return {
            key: batch[key][batch[self.mask or "pair_mask"]]
            if key in self.per_example
            else unpack(batch[key], batch["segment_ids"])
            for key in keys
        }


@dataclass(frozen=True, kw_only=True)
class Values(ColumnPart):
    """One value of each example, such as a class or a score, as `[count, *value.shape]` in the examples' order.

    Args:
        key: The field of an example, and the array of a row.
        count: The most examples in a row. Another part must set that budget.
        value: The spec of one value.
        mask: The name of a bool array `[count]` that marks the real values, if one is wanted.
    """

    exact_needs = True

    key: str
    count: int
    value: ArraySpec
    mask: str | None = None

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        mask = {self.mask: ArraySpec((self.count,), bool)} if self.mask else {}
        return {self.key: self.value.stacked(self.count)} | mask

    @property
    def columns(self) -> dict[str, Field]:
        return {self.key: Field(self.value.dtype, self.value.shape)}

    def convert(self, example: Example) -> Fields:
        values = cell_array(require(example, self.key), self.key, self.value.shape)
        return {self.key: exactly(values, self.value.dtype, self.key)}

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        values, used = _in_slots(rows.examples.stacked(self.key), rows.offsets, self.count, self.value)
        return {self.key: values} | ({self.mask: used} if self.mask else {})

    def to_upstream(self, batch: Batch) -> Fields:
        return {self.key: batch[self.key][batch[self.mask]]} if self.mask else {}


def _in_slots(values: np.ndarray, offsets: np.ndarray, count: int, value: ArraySpec) -> tuple[np.ndarray, np.ndarray]:
    """The values of each row's examples in `count` slots, and which slots those are."""
    held = offsets[1:] - offsets[:-1]
    require_room(held, "segments", count)
    used = np.arange(count) < held[:, None]
    slots = np.full((*used.shape, *value.shape), value.pad, value.dtype)
    slots[used] = values.reshape(-1, *value.shape)
    return slots, used


def token_weights(examples: Examples, key: str) -> np.ndarray:
    """The weight of each of the examples' tokens under `key`: its own times that of its example."""
    lengths = examples.lengths(key)
    weights = np.repeat(examples.stacked(WEIGHT).astype(np.float32), lengths)
    own = examples.ragged(LOSS_WEIGHTS)
    return weights * own.over(Ragged(np.ones_like(weights), lengths)) if own else weights


def loss_weights(examples: Examples, key: str, real: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`token_weights` at the `real` places of a batch, and 0 wherever its labels have no loss."""
    weights = np.zeros(real.shape, np.float32)
    weights[real] = token_weights(examples, key)
    return weights * (labels != IGNORE)


@dataclass(frozen=True, kw_only=True)
class WithFields(Collator):
    """A family of tokens, with the options that all such families have.

    Args:
        example_fields: Columns with a value for each example: a list, which gives float32, or a mapping from each
            column to its dtype or to `{dtype, shape}`. The dtypes are bool, the integers of 8 to 32 bits, int64,
            bfloat16, and the floats of 16 to 64 bits.
        token_fields: Likewise for columns with a value for each token.
        loss_weights: Give `loss_weights`, from the columns `loss_weights` and `weight` and from messages' weights.
    """

    _examples_only: ClassVar[bool] = False
    """Whether the family lays out tokens of its own, so that no column of a record can line up with them."""

    example_fields: tuple[str, ...] | dict[str, Any] = ()
    token_fields: tuple[str, ...] | dict[str, Any] = ()
    loss_weights: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("example_fields", "token_fields"):
            if isinstance(given := getattr(self, option), dict):
                specs = {key: _field_spec(value, f"{self.name}.{option}.{key}") for key, value in given.items()}
                object.__setattr__(self, option, specs or ())
        if self._examples_only and (self.token_fields or self.loss_weights):
            raise ConfigError(
                f"{self.name} takes no token_fields or loss_weights, but only example_fields. Unset them."
            )
        if not (self.example_fields or self.token_fields):
            return
        if self.example_fields and not self._slots:
            raise ConfigError(f"{self.name}: example_fields needs a fixed number of slots in a row. Set max_segments.")
        taken = {*_RESERVED, *replace(self, example_fields=(), token_fields=()).row_spec}
        for key in (*self.example_fields, *self.token_fields):
            one_number = array_specs(self.example_fields).get(key, _FLOAT.stacked(1)).shape == ()
            misread = key == WEIGHT and self.loss_weights and not one_number
            if key in taken or misread or (key == LOSS_WEIGHTS and not self._takes_raw_weights(key)):
                advice = "Set loss_weights: true in its place" if key == LOSS_WEIGHTS else "Rename the column"
                raise ConfigError(f"{self.name}: the field {key!r} has a name that is in use already. {advice}.")
            taken.add(key)

    @property
    def needs(self) -> Needs:
        return replace(super().needs, fields=self._carried.columns, labelled=bool(self._carried.per_example))

    def admit(self, example: Any) -> Any:
        return self._unread.admit(example)

    @cached_property
    def _unread(self) -> Unread:
        return Unread(self.needs)

    @property
    def _slots(self) -> int | None:
        """The most examples in a row, if there is a limit."""
        return 1

    def _takes_raw_weights(self, key: str) -> bool:
        """Whether `loss_weights` may be a plain token field, which is so where it lines up with the labels."""
        return False

    @cached_property
    def _carried(self) -> Carried:
        return Carried(
            length=self.length,  # type: ignore[attr-defined]
            slots=self._slots or 0,
            per_example=array_specs(self.example_fields),
            per_token=array_specs(self.token_fields),
            weighted=self.loss_weights,
            mask="example_mask" if self.example_fields else None,
        )


@dataclass(frozen=True, kw_only=True)
class Packed(WithFields):
    """A family whose rows hold several examples end to end.

    Args:
        length: Tokens in a row.
        max_segments: The most examples in a row, for attention kernels that have such a limit.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
    """

    length: Limit
    max_segments: Limit | None = None
    pad_id: TokenId = 0

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens": self.length} | ({"segments": self.max_segments} if self.max_segments else {})

    @property
    def _slots(self) -> int | None:
        return self.max_segments


def array_specs(option: tuple[str, ...] | Mapping[str, FieldSpec]) -> dict[str, ArraySpec]:
    """The spec of one value of each field that an option names."""
    if isinstance(option, Mapping):
        return {key: ArraySpec(spec.shape, float_dtype(spec.dtype)) for key, spec in option.items()}  # type: ignore[arg-type]
    return dict.fromkeys(option, _FLOAT)


def _field_spec(value: Any, place: str) -> FieldSpec:
    spec = build(FieldSpec, value, place) if isinstance(value, Mapping) else value
    spec = spec if isinstance(spec, FieldSpec) else FieldSpec(spec)
    name = np.dtype(spec.dtype).name if isinstance(spec.dtype, type | np.dtype) else spec.dtype
    if name not in _DTYPES:
        raise ConfigError(f"{place}: found the dtype {name!r}. {suggest(name, _DTYPES)}")
    return FieldSpec(name, spec.shape if isinstance(spec.shape, tuple) else (spec.shape,))
