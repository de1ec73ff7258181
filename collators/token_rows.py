"""Rows of token examples in a few flat arrays: the form in which a store hands them to the fill kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from oneshape.collators.base import Example, Rows


@dataclass(frozen=True, eq=False)
class TokenRows(Sequence[list[Example]]):
    """Reads as a list of rows, each a list of examples, but makes those objects only when asked.

    tokens    a b c d e f      int32; `labels` is like it, or None where every token is its own label
    lengths   3     2   1      int64, one for each example
    offsets   0         2 3    int64; row r holds the examples from offsets[r] up to offsets[r + 1]
    """

    tokens: np.ndarray
    labels: np.ndarray | None
    lengths: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: Rows) -> "TokenRows":
        """Flattens rows of converted examples."""
        if isinstance(rows, TokenRows):
            return rows
        examples = list(itertools.chain.from_iterable(rows))
        nothing = np.empty(0, np.int32)
        tokens = np.concatenate([nothing, *(example["input_ids"] for example in examples)], dtype=np.int32)
        labels = None
        if any("labels" in example for example in examples):
            labels = np.concatenate(
                [example.get("labels", example["input_ids"]) for example in examples], dtype=np.int32
            )
        lengths = np.array([len(example["input_ids"]) for example in examples], np.int64)
        return cls(tokens, labels, lengths, np.cumsum([0, *map(len, rows)], dtype=np.int64))

    @classmethod
    def merge(cls, parts: Sequence["TokenRows"], owner: np.ndarray) -> "TokenRows":
        """Row r of `parts[owner[r]]`, for every r."""
        labelled = any(part.labels is not None for part in parts)
        tokens, labels, lengths = [], [], []
        for row, index in enumerate(owner.tolist()):
            part = parts[index]
            first, last = part.offsets[row : row + 2].tolist()
            stretch = slice(part._bounds[first], part._bounds[last])
            tokens.append(part.tokens[stretch])
            labels.append((part.tokens if part.labels is None else part.labels)[stretch])
            lengths.append(part.lengths[first:last])
        offsets = np.cumsum([0, *map(len, lengths)], dtype=np.int64)
        return cls(
            np.concatenate(tokens), np.concatenate(labels) if labelled else None, np.concatenate(lengths), offsets
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        row = range(len(self))[row]
        columns = {"input_ids": self.tokens} | ({} if self.labels is None else {"labels": self.labels})
        bounds = self._bounds[self.offsets[row] : self.offsets[row + 1] + 1]
        return [{key: flat[a:b] for key, flat in columns.items()} for a, b in itertools.pairwise(bounds)]

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *np.cumsum(self.lengths).tolist()]
