"""Text preference pairs, for DPO and its relatives and for reward models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.needs import Needs
from oneshape.collators.parts import Composite, Part, PreferencePairs
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.tokens import PLANES
from oneshape.collators.trees import as_trees, own_tokens, shared_lengths, tree_spec, unshared
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Examples, Rows
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class _Text(Composite):
    name = "preference"

    @property
    def parts(self) -> Sequence[Part]:
        return ()


@dataclass(frozen=True, kw_only=True)
class Preference(PreferencePairs):
    """Packs both sides of each pair into one row of `length` tokens. Pair i has the segments 2i + 1 and 2i + 2:

    input_ids       p    a    p    b    b    q    c    q    d   pad
    labels       -100    a -100    b    b -100    c -100    d  -100
    segment_ids     1    1    2    2    2    3    3    4    4     0
    pair_mask       1    1    0

    `overflow: truncate` cuts the ends of the answers, the longer one first, and never the prompt. It drops and counts a
    pair whose sides would be the same or lack an answer, as when the prompt takes half of `length`.

    `to_upstream` gives TRL's format: a sequence in each row, all chosen ones first, with `attention_mask` and
    `completion_mask`.

    Args:
        share_prefixes: Write a pair's prompt only once.
        length: The tokens in a row. Both sides of a pair count, each with its prompt.
    """

    name = "preference"
    media_layout = "none"
    exact_needs = True

    share_prefixes: bool = False

    @cached_property
    def side(self) -> Composite:
        return self.side_like(_Text)

    @property
    def needs(self) -> Needs:
        return replace(super().needs, shareable=not self.share_prefixes)

    def convert(self, example: Example) -> Example:
        converted = super().convert(example)
        for key in (keys.format("position_ids") for keys in self.side_keys if self.share_prefixes):
            if key in converted and not np.array_equal(converted[key], np.arange(len(converted[key]))):
                raise DataError(f"{key!r} does not count from 0, as positions do with share_prefixes. Leave one out.")
        return converted

    def size(self, example: Example) -> dict[str, int]:
        tokens = len(example["chosen_input_ids"]) + len(example["rejected_input_ids"])
        return {"tokens": tokens - self._saved(example), "pairs": 1}

    def truncate(self, example: Example) -> Example | None:
        """Cuts the answers' tails, the longer one first. None if the two prompts leave no room for both answers."""
        sides, room = self.sides(example), self.length + self._saved(example)
        first, second = (len(side["input_ids"]) for side in sides)
        first = min(first, max(room - second, room // 2))
        lengths = (first, room - first)
        if min(lengths) <= self.prompt_length(sides[0]):
            return None
        heads = [
            self.side.select(side, np.arange(len(side["input_ids"])) < length)
            for side, length in zip(sides, lengths, strict=True)
        ]
        return self._if_comparable(example, heads)

    def _side_spec(self) -> dict[str, ArraySpec]:
        return tree_spec(self.side.row_spec) if self.share_prefixes else self.side.row_spec

    def _saved(self, example: Example) -> int:
        """The tokens of the rejected side that a row does not hold."""
        return int(self._shared(Examples.of(self.sides(example)))[1]) if self.share_prefixes else 0

    def _shared(self, sides: Examples) -> np.ndarray:
        return shared_lengths(sides, np.arange(sides.count) % 2 == 0, self.token_fields)

    def _fill_sides(self, sides: Sequence[Examples], offsets: np.ndarray, batch: Batch) -> Batch:
        in_turn = np.arange(2 * sides[0].count).reshape(2, -1).T.ravel()
        joined = Examples.joined(sides, in_turn)
        if not self.share_prefixes:
            return self.side.fill(Rows(joined, 2 * offsets))
        own = own_tokens(joined, shared := self._shared(joined), [*PLANES, *self.token_fields])
        return as_trees(self.side.fill(Rows(own, 2 * offsets)), shared)

    def _upstream_sides(self, batch: Batch) -> Fields:
        batch = unshared(batch, values=self.token_fields) if self.share_prefixes else batch
        rows = {key: np.concatenate([rows[::2], rows[1::2]]) for key, rows in self.side.to_upstream(batch).items()}
        return rows | {"completion_mask": rows["labels"] != IGNORE}
