"""One source with its plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oneshape.collators.errors import ConfigError
from oneshape.config import Overflow, Packing, RunOptions
from oneshape.planning.build import Grouping, Planned, build_plan
from oneshape.planning.overflow import OverflowRule
from oneshape.run.table import Table

_DECODING = ("processor", "processor_kwargs", "given_frames")
"""These act when a row is filled, so the digest of the stored examples does not cover them."""


@dataclass(frozen=True)
class Rules:
    """All that decides a source's plan, besides its examples and the collator."""

    packing: Packing
    overflow: Overflow
    shuffle: bool
    grouped_batch_size: int | None

    @classmethod
    def choose(cls, table: Table, run: RunOptions, overflow: Overflow | None, kinds: Sequence[str] = ()) -> "Rules":
        """Fills in the defaults for records of these kinds, and refuses to cut what would lose its meaning."""
        collator = table.collator
        packing = run.packing or ("concat" if table.needs.wrapped else "whole")
        plain = packing == "concat" or (table.cuttable and set(kinds) == {"text"})
        overflow = overflow or run.overflow or ("split" if plain else "error")
        if packing == "concat" or overflow == "split":
            setting = "packing: concat" if packing == "concat" else "overflow: split"
            way_out = "Use packing: whole, with overflow: truncate, drop or error."
            if not table.cuttable:
                raise ConfigError(f"{setting} cuts examples into pieces, which only causal_lm allows. {way_out}")
            if others := sorted(set(kinds) - {"text", "tokens"}):
                raise ConfigError(
                    f"{setting} would part answers from their prompts in the {others[0]} records of the source that "
                    f"begins at {table.place(0)}. {way_out}"
                )
        return cls(packing, overflow, run.shuffle, run.batch_size if collator.grouped else None)

    def plan(self, table: Table, examples: np.ndarray | None) -> Planned:
        """Plans these examples of the table, or all."""
        budget, sizes = table.collator.budget, table.sizes(list(table.collator.budget))
        rule = OverflowRule(self.overflow, budget, table.cuttable, table.place, table.shortened_sizes)
        grouping = Grouping(table.sizes(["group"])[:, 0], self.grouped_batch_size) if self.grouped_batch_size else None
        return build_plan(
            sizes if examples is None else sizes[examples], examples, rule, self.packing, self.shuffle, grouping
        )


@dataclass(frozen=True)
class Source:
    """A table and the plan of its rows.

    Attributes:
        options: What a position must agree on, besides the data, the rules and the plan.
        encoding: What made the data, to explain a refused position.
        number: Its place among the configuration's sources.
    """

    name: str
    table: Table
    rules: Rules
    planned: Planned
    options: dict[str, Any] = field(default_factory=dict)
    encoding: dict[str, Any] = field(default_factory=dict)
    number: int = 0

    def __len__(self) -> int:
        return len(self.planned.plan)

    def members(self) -> np.ndarray | None:
        """The examples that belong to its split, or None for all."""
        return self.table.members(**self.options)

    @property
    def truncates(self) -> bool:
        """Whether its plan holds oversize examples that must be shortened when they are read."""
        return self.rules.overflow == "truncate"

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides its rows."""
        rules: dict[str, Any] = {"packing": self.rules.packing, "overflow": self.rules.overflow}
        if self.rules.grouped_batch_size:
            rules["batch_size"] = self.rules.grouped_batch_size
        decoding = {key: self.encoding[key] for key in _DECODING if key in self.encoding}
        return {"data": self.table.data, "plan": self.planned.digest, **rules, **decoding, **self.options}
