"""Applies an overflow rule to the sizes of examples, and counts what it costs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oneshape.collators.objectives.objective import Objective, limits_before, sizes_after
from oneshape.config import Overflow
from oneshape.core.errors import OversizeError
from oneshape.core.examples import ranges
from oneshape.planning.plan import WHOLE


class Items(NamedTuple):
    """What the packer places: examples and pieces of examples, with their sizes of shape [items, budgets]."""

    sizes: np.ndarray
    codes: np.ndarray | None = None
    """`example * pieces + piece` for each item; None where item i is simply example i."""
    pieces: int = 1
    piece_length: int = WHOLE

    def all_codes(self) -> np.ndarray:
        """`codes`, spelled out."""
        return np.arange(len(self.sizes)) if self.codes is None else self.codes

    def numbers(self, rows: int, lower_bound: int) -> dict[str, int]:
        """The numbers of a plan of these items."""
        return {"rows": rows, "lower_bound": int(lower_bound), "pieces": self.pieces, "piece_length": self.piece_length}


@dataclass
class Counts:
    """What became of a source's examples. `used` and `lost` are sums for each budget."""

    examples: int = 0
    split: int = 0
    truncated: int = 0
    dropped: int = 0
    copies: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class OverflowRule:
    """A rule, with what it needs to know beyond the sizes.

    Args:
        rule: Its name.
        budget: What a row holds. Only the first budget is ever split.
        cuttable: Whether examples are plain runs of tokens, which a plan can cut anywhere.
        place: Names an example's file and record.
        shorten: The sizes of these examples after truncation; all zeros where nothing to learn is left.
        objective: The family's. The rule cuts by the tokens as they are read, and leaves room for it.
    """

    rule: Overflow
    budget: Mapping[str, int]
    cuttable: bool
    place: Callable[[int], str]
    shorten: Callable[[np.ndarray], np.ndarray]
    objective: Objective | None = None

    def apply(self, sizes: np.ndarray, examples: np.ndarray | None, *, cut: bool = True) -> tuple[Items, Counts]:
        """The items of `examples` (None for all), of these sizes. Without `cut`, splitting is left to the plan."""
        limits = np.array(list(limits_before(self.objective, self.budget).values()))
        over = np.flatnonzero((sizes > limits).any(axis=1))
        counts = Counts(examples=len(sizes))
        items, before = Items(sizes, examples), sizes.sum(axis=0)
        if len(over):
            ids = items.all_codes()
            if self.rule == "error":
                raise OversizeError(self._complaint(sizes[over], ids[over], len(sizes)))
            if self.rule == "split":
                counts.split = len(over)
                items = _split(sizes, ids, int(limits[0])) if cut else items
            else:
                shorter = self.shorten(ids[over]) if self.rule == "truncate" else np.zeros_like(sizes[over])
                kept = np.ones(len(sizes), bool)
                kept[over] = shorter.any(axis=1)
                counts.truncated = int(kept[over].sum())
                counts.dropped = len(over) - counts.truncated
                sizes = sizes.copy()
                sizes[over] = shorter
                items = Items(sizes[kept], ids[kept], piece_length=int(limits[0]) if self.cuttable else WHOLE)
        after = items.sizes.sum(axis=0)
        counts.used = dict(zip(self.budget, after.tolist(), strict=True))
        counts.lost = dict(zip(self.budget, np.maximum(before - after, 0).tolist(), strict=True))
        return items, counts

    def with_room(self, items: Items, counts: Counts) -> Items:
        """The items of `apply` at the sizes that the objective needs. It sets `counts.used` to what that fills."""
        if not self.objective:
            return items
        sizes = sizes_after(self.objective, self.budget, items.sizes)
        counts.used = dict(zip(self.budget, sizes.sum(axis=0).tolist(), strict=True))
        counts.used["tokens"] -= self.objective.unused(len(sizes), counts.examples - counts.dropped - counts.truncated)
        return items._replace(sizes=sizes)

    def _complaint(self, sizes: np.ndarray, examples: np.ndarray, total: int) -> str:
        limits = limits_before(self.objective, self.budget)
        before = f" before {self.objective.name}" if self.objective else ""
        axis, (name, limit) = next((i, item) for i, item in enumerate(limits.items()) if sizes[0, i] > item[1])
        rules = "split (plain text only), truncate or drop" if self.cuttable else "truncate or drop"
        return (
            f"{self.place(int(examples[0]))}: found {sizes[0, axis]} {name}, but a row holds {limit}{before}. "
            f"{len(examples):,} of {total:,} examples do not fit, and the largest has {sizes[:, axis].max()} {name}. "
            f"Raise the collator's budget, or set overflow to {rules}."
        )


def _split(sizes: np.ndarray, examples: np.ndarray, length: int) -> Items:
    counts = -(-sizes[:, 0] // length)
    pieces = int(counts.max())
    cut = np.repeat(sizes, counts, axis=0)
    cut[:, 0] = length
    cut[np.cumsum(counts) - 1, 0] = sizes[:, 0] - (counts - 1) * length
    return Items(cut, ranges(examples * pieces, counts), pieces, length)
