"""Text preference pairs, for DPO and its relatives and for reward models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oneshape.collators.inputs import IGNORE
from oneshape.collators.parts import Composite, Part, PreferencePairs
from oneshape.collators.parts.part import Fields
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
    """

    name = "preference"
    media_layout = "none"
    exact_needs = True

    @cached_property
    def side(self) -> Composite:
        return self.side_like(_Text)

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens": len(example["chosen_input_ids"]) + len(example["rejected_input_ids"]), "pairs": 1}

    def truncate(self, example: Example) -> Example | None:
        """Cuts the answers' tails, the longer one first. None if the two prompts leave no room for both answers."""
        sides = self.sides(example)
        first, second = (len(side["input_ids"]) for side in sides)
        first = min(first, max(self.length - second, self.length // 2))
        lengths = (first, self.length - first)
        if min(lengths) <= self.prompt_length(sides[0]):
            return None
        heads = [
            self.side.select(side, np.arange(len(side["input_ids"])) < length)
            for side, length in zip(sides, lengths, strict=True)
        ]
        return self._if_comparable(example, heads)

    def _side_spec(self) -> dict[str, ArraySpec]:
        return self.side.row_spec

    def _fill_sides(self, sides: Sequence[Examples], offsets: np.ndarray, batch: Batch) -> Batch:
        in_turn = np.arange(2 * sides[0].count).reshape(2, -1).T.ravel()
        return self.side.fill(Rows(Examples.joined(sides, in_turn), 2 * offsets))

    def _upstream_sides(self, batch: Batch) -> Fields:
        rows = {key: np.concatenate([rows[::2], rows[1::2]]) for key, rows in self.side.to_upstream(batch).items()}
        return rows | {"completion_mask": rows["labels"] != IGNORE}
