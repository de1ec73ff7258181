"""Families whose example is two sequences that are compared: they stay in one row, and so on one device."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from oneshape.collators.base import option_names
from oneshape.collators.inputs import IGNORE, TOKEN_MASKS, real_tokens, require, token_ids
from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Limit, Needs
from oneshape.collators.parts.composite import Composite, host_arrays, like, shorten, side_data
from oneshape.collators.parts.fields import Carried, WithFields, array_specs
from oneshape.collators.parts.media import Media
from oneshape.collators.parts.part import Fields, Part, fill_parts
from oneshape.collators.writing import InColumns, copy_into, padded, require_room
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example, Examples, Rows
from oneshape.core.options import TokenId
from oneshape.core.spec import ArraySpec, Batch

Side = TypeVar("Side", bound=Composite)


@dataclass(frozen=True, kw_only=True)
class Pairs(InColumns, WithFields):
    """Two sequences an example, each packed as the family `side` packs it, along a new axis of 2. For two pairs:

        input_ids[0]      p   a   a   q   c  pad
        input_ids[1]      p   b   q   d   d  pad
        segment_ids[0]    1   1   1   2   2   0
        segment_ids[1]    1   1   2   2   2   0
        pair_mask         1   1   0

    Args:
        length: Tokens on each side of a row.
        max_pairs: Pair slots in a row.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
        pair_fields: Fields with one number a pair, such as `ref_chosen_logps`, to give as float32 `[max_pairs]`.
            They are `example_fields` with no `example_mask`: for a family of pairs, an example is a pair.
    """

    exact_needs = True

    side_keys: ClassVar[tuple[str, str]]
    """The names of each side's fields, such as `chosen_{}`."""
    shares_media: ClassVar[bool] = False
    """Whether both sides have the same media, which an example and a row then hold once."""

    length: Limit
    max_pairs: Limit = 64
    pad_id: TokenId = 0
    pair_fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if taken := set(self.pair_fields) & {*self.side.row_spec, *self.example_fields, "pair_mask", "row_mask"}:
            raise ConfigError(f"{self.name}.pair_fields: {taken.pop()!r} is an array already. Rename the field.")
        if missing := sorted({*self.token_fields, *[LOSS_WEIGHTS] * self.loss_weights} - self._side_spec().keys()):
            raise ConfigError(f"{self.name}: its sides have no place for {missing[0]!r}. Leave that out.")

    @property
    @abstractmethod
    def side(self) -> Composite:
        """The family of one side."""

    @property
    def pair_parts(self) -> Sequence[Part]:
        """The parts that read the pair as a whole."""
        return [self._carried] if self._carried else []

    def side_like(self, family: type[Side], **options: Any) -> Side:
        """`family`, with this collator's options where they have the same name."""
        shared = {name: getattr(self, name) for name in option_names(family) if name in option_names(type(self))}
        # A pair's own fields are not its sides', and an option that is not set leaves the side's default.
        for name in ("example_fields", *(name for name in ("token_fields", "loss_weights") if not shared[name])):
            del shared[name]
        return family(**shared | options)

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        spec = self._side_spec() | {"pair_mask": ArraySpec((self.max_pairs,), bool)}
        return spec | {key: array for part in self.pair_parts for key, array in part.row_spec.items()}

    @property
    def budget(self) -> dict[str, int]:
        return self.side.budget | {"pairs": self.max_pairs}

    @property
    def needs(self) -> Needs:
        usual, side = super().needs, self.side.needs
        fields = {
            keys.format(key): each for keys in self.side_keys for key, each in side.fields.items() if each.per_token
        }
        fields |= {key: each for key, each in side.fields.items() if key == WEIGHT} | dict(usual.fields)
        return replace(
            usual,
            fields=fields,
            columnar=self._all_in_columns and fields.keys() >= side.fields.keys() - self._text_keys,
            tokens=tuple(keys.format(key) for keys in self.side_keys for key in side.tokens),
            columns=usual.columns if side.columns is None else (),
            media=side.media,
        )

    def convert(self, example: Example) -> Example:
        for keys in self.side_keys:
            require(example, keys.format("input_ids"))
        sides = []
        for keys, side in zip(self.side_keys, self.sides(example), strict=True):
            with located(keys.format("*")):
                sides.append(self._converted(side))
                if self.side.size(sides[-1])["segments"] > 1:
                    raise DataError("found several documents, expected one. Give each pair as an example of its own.")
        for key in self._shared_arrays & sides[0].keys():
            if sides[0][key] is not sides[1][key] and not _same_items(sides[0][key], sides[1][key]):
                raise DataError(f"the sides differ in {key!r}, expected them to share their media. Give it once.")
        fields = {key: value for part in self.pair_parts for key, value in part.convert(example).items()}
        fields |= {WEIGHT: sides[0][WEIGHT]} if self.loss_weights else {}
        fields |= self._carried.read(example)
        return self.with_sides(side_data(example) | fields, sides)

    def sides(self, example: Example) -> list[Example]:
        """The two sides as examples of the family `side`."""
        own: list[Fields] = []
        shared = {key: value for key, value in example.items() if self.shares_media and key not in self._text_keys}
        shared |= {WEIGHT: example.get(WEIGHT)} if self.loss_weights else {}
        for prefix, suffix in (keys.split("{}") for keys in self.side_keys):
            keys = [key for key in example if str(key).startswith(prefix) and str(key).endswith(suffix)]
            own.append({key.removeprefix(prefix).removesuffix(suffix): shared.pop(key, example[key]) for key in keys})
        return [shared | fields for fields in own]

    def with_sides(self, example: Example, sides: Sequence[Example]) -> Example:
        """`example` with these converted sides in place of its own."""
        result = dict(example)
        for keys, side in zip(self.side_keys, sides, strict=True):
            for key, value in side.items():
                if key == WEIGHT and self.loss_weights:
                    continue
                if key in self._text_keys or not self.shares_media:
                    result[keys.format(key)] = value
                elif key not in side_data({key: value}) and key not in self._carried.per_example:
                    result[key] = value
        return result

    def size(self, example: Example) -> dict[str, int]:
        first, second = map(self.side.size, self.sides(example))
        return {name: max(first[name], second[name]) for name in self.side.budget} | {"pairs": 1}

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        held = np.diff(rows.offsets)
        require_room(held, "pairs", self.max_pairs)
        batch = batch | self._fill_sides(self._side_examples(rows.examples), rows.offsets, batch)
        batch["pair_mask"] = np.arange(self.max_pairs) < held[:, None]
        return fill_parts(self.pair_parts, rows, batch, self._row_arrays)

    def to_upstream(self, batch: Mapping[str, Any]) -> Fields:
        """A batch with one sequence a row, all first sides and then all second ones, and the real media for each.

        The shapes vary, so this is for stock models and for checks. It gives tensors for tensors, else NumPy arrays.
        """
        arrays = host_arrays(batch)
        fields = {key: value for part in self.pair_parts for key, value in part.to_upstream(arrays).items()}
        return like(batch, self._upstream_sides(arrays) | fields)

    def _converted(self, side: Example) -> Example:
        """A weight of 0 takes no label from a side, as the labels say where its answer begins."""
        if not self.loss_weights:
            return self.side.convert(side)
        converted = self.side.convert({**side, WEIGHT: None, LOSS_WEIGHTS: None})
        return {**converted, **self.side._carried.read(side, real_tokens(side, "segment_ids", "attention_mask"))}

    def _side_examples(self, examples: Examples) -> list[Examples]:
        if examples.items is None:
            sides = [Examples(examples.count, side) for side in self.sides(examples.columns)]
        else:
            pairs = [self.sides(example) for example in examples.items]
            sides = [Examples.of([pair[index] for pair in pairs]) for index in (0, 1)]
        for index, side in enumerate(sides if examples.whole else ()):
            side.whole = lambda index=index: [self.sides(example)[index] for example in examples.each]
        return sides

    def _fill_sides(self, sides: Sequence[Examples], offsets: np.ndarray, batch: Batch) -> Batch:
        """Media is large, so it is written in place, and once if it is shared."""
        batch, side = padded(batch, self._side_spec(), len(offsets) - 1), self.side
        for index, (examples, arrays) in enumerate(zip(sides, self._side_batches(batch), strict=True)):
            rows = Rows(examples, offsets)
            parts = [part for part in side._all if not (index and self.shares_media and isinstance(part, Media))]
            copy_into(arrays, fill_parts(parts, rows, arrays, side._row_arrays) if side.in_columns else side.fill(rows))
        return batch

    def _side_spec(self) -> dict[str, ArraySpec]:
        shared = self._shared_arrays
        return {key: array if key in shared else array.stacked(2) for key, array in self.side.row_spec.items()}

    def _upstream_sides(self, batch: Batch) -> Fields:
        first, second = self._side_batches(batch)
        return self.side.to_upstream({key: np.concatenate([first[key], second[key]]) for key in first})

    def _side_batches(self, batch: Batch) -> list[Batch]:
        shared, keys = self._shared_arrays, self._side_spec()
        return [{key: batch[key] if key in shared else batch[key][:, index] for key in keys} for index in (0, 1)]

    @property
    def _slots(self) -> int:
        return self.max_pairs

    @cached_property
    def _carried(self) -> Carried:
        """The fields of a pair as a whole. Those of its tokens belong to the sides."""
        fields = array_specs(self.pair_fields) | array_specs(self.example_fields)
        mask = "example_mask" if self.example_fields else None
        return Carried(
            length=self.length, slots=self.max_pairs, per_example=fields, per_token={}, weighted=False, mask=mask
        )

    @cached_property
    def _all_in_columns(self) -> bool:
        return self.side._all_in_columns and all(part is self._carried for part in self.pair_parts)

    @cached_property
    def _text_keys(self) -> set[str]:
        return {*self.side.tokens.row_spec, *self.side._carried.row_spec, "attention_mask"}

    @cached_property
    def _shared_arrays(self) -> set[str]:
        media = [part for part in self.side.parts if self.shares_media and isinstance(part, Media)]
        return {key for part in media for key in part.row_spec}


@dataclass(frozen=True, kw_only=True)
class PreferencePairs(Pairs):
    """Pairs of a chosen and a rejected answer to one prompt, which holds any media.

    An example has `chosen_input_ids` and `rejected_input_ids`, each a prompt and an answer, with `chosen_labels` and
    `rejected_labels`; without labels, the prompt is what the two start with. Or it has TRL's `prompt_ids`,
    `chosen_ids` and `rejected_ids`.
    """

    side_keys: ClassVar[tuple[str, str]] = ("chosen_{}", "rejected_{}")
    shares_media: ClassVar[bool] = True
    exact_needs = True

    def convert(self, example: Example) -> Example:
        if isinstance(example, Mapping) and example.get("chosen_ids") is not None:
            example = _joined(example)
        converted = super().convert(example)
        sides = self.sides(converted)
        if all(example.get(keys.format(key)) is None for keys in self.side_keys for key in ("labels", *TOKEN_MASKS)):
            prompt = min(_shared_length(sides), *(len(side["input_ids"]) - 1 for side in sides))
            sides = [{**side, "labels": _without_prompt(side["labels"], prompt)} for side in sides]
        self._require_one_prompt(sides)
        return self.with_sides(converted, sides)

    def loss_tokens(self, example: Example) -> int:
        return sum(map(self.side.loss_tokens, self.sides(example)))

    def truncate(self, example: Example) -> Example | None:
        """Cuts the answers' tails, and removes the same media items from both prompts. The prompt's text stays."""
        sides = shorten(self.side, self.sides(example))
        return self._if_comparable(example, sides) if sides else None

    def prompt_length(self, side: Example) -> int:
        """The number of tokens before a converted side's first loss."""
        return int(np.argmax(self.side.tokens.labels(side) != IGNORE))

    def _if_comparable(self, example: Example, sides: Sequence[Example]) -> Example | None:
        """The shortened pair, unless the cut took all that told its answers apart."""
        same = np.array_equal(sides[0]["input_ids"], sides[1]["input_ids"])
        return None if same else self.with_sides(example, sides)

    def _require_one_prompt(self, sides: Sequence[Example]) -> None:
        for keys, side in zip(self.side_keys, sides, strict=True):
            if not self.side.loss_tokens(side):
                raise DataError(f"{keys.format('*')}: found no token with a loss, expected an answer. Remove the pair.")
        prompts, shared = [self.prompt_length(side) for side in sides], _shared_length(sides)
        if prompts[0] != prompts[1] or shared < prompts[0]:
            raise DataError(
                f"the prompts differ: they have {prompts[0]} and {prompts[1]} tokens, and the sides agree on the first "
                f"{shared}. Start the labels of both at one place, no later than that; or leave the labels out."
            )
        if any(span.max() >= shared for side in sides for span in self.side.places(side)):
            raise DataError("found media where the sides differ, expected all of it in the prompt that they share.")


def _same_items(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same_items, first, second))
    return np.array_equal(first, second, equal_nan=True)


def _joined(example: Example) -> Example:
    """TRL's prompt and two answers as two whole sequences."""
    joined = {key: value for key, value in example.items() if key not in ("prompt_ids", "chosen_ids", "rejected_ids")}
    prompt = token_ids(require(example, "prompt_ids"), "prompt_ids")
    for side in ("chosen", "rejected"):
        ids = np.concatenate([prompt, token_ids(require(example, f"{side}_ids"), f"{side}_ids")])
        joined |= {f"{side}_input_ids": ids, f"{side}_labels": _without_prompt(ids, len(prompt))}
        joined.pop(f"{side}_attention_mask", None)
    return joined


def _without_prompt(labels: np.ndarray, prompt: int) -> np.ndarray:
    return np.where(np.arange(len(labels)) < prompt, IGNORE, labels)


def _shared_length(sides: Sequence[Example]) -> int:
    first, second = (side["input_ids"] for side in sides)
    count = min(len(first), len(second))
    return int(np.argmax(np.append(first[:count] != second[:count], True)))
