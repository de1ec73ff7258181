"""Preference pairs for trainers that pad the prompt on the left and the answers on the right, as Tunix does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oneshape.collators.families.preference import Preference
from oneshape.collators.inputs import IGNORE
from oneshape.collators.needs import Limit
from oneshape.collators.parts.fields import WithFields
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import TokenId
from oneshape.core.spec import ArraySpec, Batch

_SIDES = ("chosen", "rejected")


@dataclass(frozen=True, kw_only=True)
class PaddedPairs(WithFields):
    """One pair a row, with both answers at a fixed place. It takes what `preference` takes. For the prompt `p q`:

        input_ids[0]     pad    p    q    a  pad
        input_ids[1]     pad    p    q    b    b
        labels[0]       -100 -100 -100    a -100
        segment_ids[0]     0    1    1    1    0
        position_ids[0]    0    0    1    2    0

    `overflow: truncate` cuts the answers, and drops a pair whose prompt does not fit. Tunix uses one mask for an
    answer's attention and its loss, so an answer ends at its last loss token, and one of several turns is an error.

    Args:
        max_prompt_length: Places for the prompt.
        max_response_length: Places for each answer.
        pad_id: The id of unused places. No mask depends on it, so it may be a real token.
    """

    name = "padded_pairs"
    media_layout = "none"
    _examples_only = True
    exact_needs = True

    max_prompt_length: Limit
    max_response_length: Limit
    pad_id: TokenId = 0

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        shape = (2, self.length)
        pads = {"input_ids": self.pad_id, "labels": IGNORE, "position_ids": 0, "segment_ids": 0}
        spec = {key: ArraySpec(shape, np.int32, pad=pad, sequence_axis=1) for key, pad in pads.items()}
        return spec | {"pair_mask": ArraySpec((1,), bool)} | self._carried.row_spec

    @property
    def budget(self) -> dict[str, int]:
        return {"prompt_tokens": self.max_prompt_length, "response_tokens": self.max_response_length, "pairs": 1}

    def convert(self, example: Example) -> Example:
        converted = dict(self._pairs.convert(example))
        for side in _SIDES:
            trained = np.flatnonzero(converted[f"{side}_labels"] != IGNORE)
            if trained[-1] - trained[0] >= len(trained):
                raise DataError(
                    f"{side}: found tokens with no loss inside the answer, but {self.name} takes an answer as one "
                    "piece. Set `loss_on: last`, or use the collator preference."
                )
            # What follows the last loss, such as a template's line break, would be trained if it stayed.
            for key in (f"{side}_input_ids", f"{side}_labels"):
                converted[key] = converted[key][: trained[-1] + 1]
        return converted | self._carried.read(example)

    def size(self, example: Example) -> dict[str, int]:
        prompt, *answers = self._parts(example)
        return {"prompt_tokens": len(prompt), "response_tokens": max(map(len, answers)), "pairs": 1}

    def loss_tokens(self, example: Example) -> int:
        return sum(map(len, self._parts(example)[1:]))

    def truncate(self, example: Example) -> Example | None:
        """Cuts the answers' tails. None if the prompt does not fit, or if what is left of the answers is the same."""
        (prompt, chosen, rejected), most = self._parts(example), self.max_response_length
        if len(prompt) > self.max_prompt_length or np.array_equal(chosen[:most], rejected[:most]):
            return None
        keys = (f"{side}_{key}" for side in _SIDES for key in ("input_ids", "labels"))
        return {**example, **{key: example[key][: len(prompt) + most] for key in keys}}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        (example,) = examples
        start = self.max_prompt_length - len(self._parts(example)[0])
        for index, side in enumerate(_SIDES):
            count = len(example[f"{side}_input_ids"])
            places = (index, slice(start, start + count))
            row["input_ids"][places], row["labels"][places] = example[f"{side}_input_ids"], example[f"{side}_labels"]
            row["position_ids"][places], row["segment_ids"][places] = np.arange(count), 1
        row["pair_mask"][0] = True
        self._carried.write(row, examples)

    @property
    def length(self) -> int:
        """Tokens on each side of a row."""
        return self.max_prompt_length + self.max_response_length

    @cached_property
    def _pairs(self) -> Preference:
        return Preference(length=2 * self.length)

    def _parts(self, example: Example) -> list[np.ndarray]:
        """The prompt, and each answer."""
        start = int(np.argmax(example["chosen_labels"] != IGNORE))
        return [example["chosen_input_ids"][:start], *(example[f"{side}_input_ids"][start:] for side in _SIDES)]
