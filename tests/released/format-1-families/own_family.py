"""Families as a user wrote them, from the public names of the release."""

from dataclasses import dataclass

import numpy as np

from oneshape.collators import ArraySpec, Collator
from oneshape.collators.parts import Composite, Values


@dataclass(frozen=True, kw_only=True)
class Plain(Composite):
    @property
    def parts(self):
        return []


@dataclass(frozen=True, kw_only=True)
class Labelled(Composite):
    @property
    def parts(self):
        return [Values(key="label", count=self.max_segments, value=ArraySpec((), np.int32), mask="example_mask")]


@dataclass(frozen=True, kw_only=True)
class Counted(Labelled):
    def convert(self, example):
        return super().convert({**example, "label": len(example["input_ids"])})


@dataclass(frozen=True, kw_only=True)
class Reversed(Collator):
    length: int

    @property
    def row_spec(self):
        return {"tokens": ArraySpec((self.length,), np.int32)}

    @property
    def budget(self):
        return {"tokens": self.length}

    def convert(self, example):
        return {"input_ids": np.asarray(example["input_ids"], np.int32)}

    def size(self, example):
        return {"tokens": len(example["input_ids"])}

    def write(self, row, examples):
        ids = np.concatenate([example["input_ids"][::-1] for example in examples])
        row["tokens"][: len(ids)] = ids
