"""An array that tells kinds of token apart by their ids, as many processors give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oneshape.collators.parts.part import Fields, Part
from oneshape.collators.parts.tokens import token_spans, unpack
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class TokenTypes(Part):
    """`key [length]` has the type of each id in `types`, and 0 for any other token and for padding."""

    key: str
    length: int
    types: Mapping[int, int]

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        return {self.key: ArraySpec((self.length,), np.int32, sequence_axis=0)}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        for example, span in token_spans(examples):
            for token, kind in self.types.items():
                row[self.key][span][example["input_ids"] == token] = kind

    def to_upstream(self, batch: Batch) -> Fields:
        return {self.key: unpack(batch[self.key], batch["segment_ids"])}
