"""One source with its plan, as an endless stream of rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from oneshape.collators.identity import plan_identity
from oneshape.config import Overflow, PackingMode, RunOptions
from oneshape.core.errors import ConfigError
from oneshape.core.examples import Ragged
from oneshape.planning.build import Grouping, Planned, build_plan
from oneshape.planning.overflow import OverflowRule
from oneshape.planning.permutation import derive
from oneshape.planning.plan import Spans
from oneshape.planning.rest import joined_spans, rest_spans
from oneshape.prepare.plans import for_all_hosts
from oneshape.schedule.position import Cursor
from oneshape.schedule.trees import left_of, plan_trees
from oneshape.selection.members import MARKED
from oneshape.tables.ordered import OrderedPass, spans_of
from oneshape.tables.stored import StoredTable
from oneshape.tables.table import DECODING, Table

_SPANS = 2**20


@dataclass(frozen=True)
class Rules:
    """All that decides a source's plan, besides its examples and the collator."""

    packing: PackingMode
    overflow: Overflow
    shuffle: bool
    grouped_batch_size: int | None

    @classmethod
    def choose(
        cls,
        table: Table,
        run: RunOptions,
        overflow: Overflow | None,
        kinds: Sequence[str] = (),
        packing: PackingMode | None = None,
    ) -> "Rules":
        """Fills in the defaults for records of these kinds, and refuses to cut what would lose its meaning."""
        collator = table.collator
        packing = packing or run.packing or ("concat" if table.needs.wrapped else "whole")
        if objective := table.needs.objective:
            if packing == "concat":
                raise ConfigError(
                    f"packing: concat leaves {objective.name} no room for the tokens that it adds to each piece. "
                    "Use packing: whole, which splits long documents and fills the rows nearly as well."
                )
            if not objective.keeps_places and (others := sorted(set(kinds) - {"text", "tokens"})):
                raise ConfigError(
                    f"{objective.name} takes plain documents, but the source that begins at {table.place(0)} has "
                    f"{others[0]} records. Unset it, or name one column of text, as in columns: {{text: body}}."
                )
        plain = packing == "concat" or (table.cuttable and set(kinds) == {"text"})
        overflow = overflow or run.overflow or ("split" if plain and not table.needs.labelled else "error")
        if packing == "concat" and table.needs.labelled and overflow != "split":
            raise ConfigError(
                "packing: concat cuts examples into pieces, each of which would have the whole example's fields. "
                "Use packing: whole; or if that is meant, set overflow: split."
            )
        if packing == "concat" or overflow == "split":
            setting = "packing: concat" if packing == "concat" else "overflow: split"
            way_out = "Use packing: whole, with overflow: truncate, drop or error."
            if not table.cuttable:
                raise ConfigError(
                    f"{setting} cuts examples into pieces, which {collator.name} does not allow here. {way_out}"
                )
            if others := sorted(set(kinds) - {"text", "tokens"}):
                raise ConfigError(
                    f"{setting} would part answers from their prompts in the {others[0]} records of the source that "
                    f"begins at {table.place(0)}. {way_out}"
                )
        return cls(packing, overflow, run.shuffle, run.batch_size if collator.grouped else None)

    @property
    def cuts(self) -> bool:
        """Whether an example's tokens can lie in several rows."""
        return self.packing == "concat" or self.overflow == "split"

    def overflow_rule(self, table: Table) -> OverflowRule:
        """What becomes of a table's oversize examples."""
        budget, objective = table.collator.budget, table.needs.objective
        return OverflowRule(self.overflow, budget, table.cuttable, table.place, table.shortened_sizes, objective)

    def recipe(self, table: Table) -> dict[str, Any]:
        """All that a stored plan takes from the rules and the collator."""
        recipe = asdict(self) | plan_identity(table.collator)
        if table.masks_failures and self.overflow == "truncate":
            # Such a plan leaves out the oversize examples that cannot be read, where another would stop.
            recipe["on_error"] = "skip"
        return recipe

    def plan(self, table: Table, examples: np.ndarray | None, order: int = 0) -> Planned:
        """Plans these examples of the table, or all."""
        sizes, rule = table.sizes(list(table.collator.budget)), self.overflow_rule(table)
        if table.needs.gathers and table.cuttable:
            members = np.arange(len(table)) if examples is None else examples
            trees = members[table.are_trees(members)]
            if self.packing == "concat" and (len(trees) or not table.exact_sizes):
                raise ConfigError(
                    "packing: concat cuts anywhere, and so cannot take examples of several sequences, or unread ones "
                    "that may be such. Use packing: whole, with overflow: split for long documents."
                )
            if (sizes[trees] > list(rule.budget.values())).any():
                return plan_trees(table, left_of(table, members, None, self.cuts), rule, self.packing, self.shuffle)
        grouping = Grouping(table.sizes(["group"])[:, 0], self.grouped_batch_size) if self.grouped_batch_size else None
        return build_plan(
            sizes if examples is None else sizes[examples], examples, rule, self.packing, self.shuffle, grouping, order
        )


def whole_plan(table: Table, rules: Rules, selection: dict[str, Any]) -> Planned:
    """The plan of a whole pass."""

    def build() -> Planned:
        members, left_out = table.chosen(selection)
        planned = rules.plan(table, members, selection.get("order", 0))
        planned.counts.copies = left_out.get("without", 0)
        planned.counts.left_out = {rule: count for rule, count in left_out.items() if rule in MARKED}
        return planned

    return table.kept(rules.recipe(table) | selection, build)


@dataclass(frozen=True)
class Source:
    """A table and the plan of its rows. These are numbered from the start of the run, through all passes.

    Attributes:
        planned: The plan of a whole pass.
        selection: What picks its examples from the table, which a position must agree on.
        number: Its place among the configuration's sources.
        is_named: False if its paths stand for a name.
        contaminated: For each benchmark, how many of its store's examples share words with it.
        rest: If its cursor has legs, the plan of what they have left of their pass.
        is_ordered: Whether to look for copies of its passes in the order of training.
    """

    name: str
    table: Table
    rules: Rules
    planned: Planned
    selection: dict[str, Any] = field(default_factory=dict)
    number: int = 0
    is_named: bool = True
    max_passes: float | None = None
    contaminated: dict[str, int] = field(default_factory=dict)
    cursor: Cursor = field(default_factory=Cursor)
    rest: Planned | None = None
    is_ordered: bool = False

    @classmethod
    def of(cls, name: str, table: Table, rules: Rules, selection: dict[str, Any], seed: int, **more: Any) -> "Source":
        """Plans a source. Its selection keeps only what turns out to bear on the plan."""
        if rules.packing == "concat" and rules.shuffle and seed and "segments" in table.collator.budget:
            selection = selection | {"order": seed}
        planned = whole_plan(table, rules, selection)
        idle = {"without": not planned.counts.copies, "order": "order_key" not in planned.plan.numbers}
        return cls(name, table, rules, planned, {k: value for k, value in selection.items() if not idle.get(k)}, **more)

    def __len__(self) -> int:
        return len(self.planned.plan)

    @property
    def short_name(self) -> str:
        """What a position calls it."""
        return self.name[-200:]

    def for_all_hosts(self) -> "Source":
        """The same, for a host that looks at every host's rows."""
        planned, rest = for_all_hosts(self.planned), self.rest and for_all_hosts(self.rest)
        return replace(self, table=self.table.for_all_hosts(), planned=planned, rest=rest)

    def members(self) -> np.ndarray | None:
        """The examples that belong to its split, or None for all."""
        return self.table.members(self.selection)

    def key(self, seed: int) -> int:
        """The key of its permutations."""
        return derive(seed, self.cursor.slot) if self.rules.shuffle else -1

    def spans(self, rows: np.ndarray, key: int) -> Spans:
        """The contents of some rows. Row -1 is filler."""
        if self.rest is None and not self._shift:
            return rest_spans(self.planned.plan, rows, key)
        early = (rows >= 0) & (rows < self._rest_stop)
        later = rest_spans(self.planned.plan, np.where(rows < self._rest_stop, -1, rows + self._shift), key)
        if self.rest is None or not early.any():
            return later
        cursor = self.cursor
        key = derive(derive(key, cursor.first_pass), -len(cursor.legs)) if key >= 0 else key
        return joined_spans(rest_spans(self.rest.plan, np.where(early, rows - cursor.offset, -1), key), later)

    def fetched(self, rows: np.ndarray, key: int) -> tuple[Spans, Sequence[Ragged] | None]:
        """`spans`, and also their stored values if all of the rows have been copied in order."""
        real = rows[rows >= 0]
        if self.is_ordered and len(real) and real.min() >= self._rest_stop:
            passes, own = np.divmod(real + self._shift, len(self))
            copies = {number: self.ordered(number, key) for number in np.unique(passes).tolist()}
            if all(each.manifest for each in copies.values()):
                found = {number: iter(each.rows(own[passes == number])) for number, each in copies.items()}
                return spans_of([next(found[number]) for number in passes.tolist()], rows >= 0)
        return self.spans(rows, key), None

    def ordered(self, number: int, key: int) -> OrderedPass:
        """The copy of a pass, which is looked for once."""
        assert isinstance(self.table, StoredTable)
        if (number, key) not in self._ordered:
            self._ordered[number, key] = OrderedPass(self.table, self.planned, key, number)
        return self._ordered[number, key]

    def ordered_passes(self, key: int) -> Iterator[OrderedPass]:
        """The copies that there are."""
        copies = (self.ordered(number, key) for number in (itertools.count() if self.is_ordered else ()))
        return itertools.takewhile(lambda each: each.manifest, copies)

    def scan(self, rows: range, key: int) -> Iterator[tuple[np.ndarray, Spans]]:
        """Many rows in bounded memory: the numbers of some, and what they hold."""
        step = max(1, min(_SPANS, _SPANS * len(self) // max(1, self.planned.counts.examples)))
        for start in range(rows.start, rows.stop, step):
            some = np.arange(start, min(start + step, rows.stop))
            yield some, self.spans(some, key)

    def pass_of(self, row: int) -> int:
        """The pass that a row belongs to."""
        return self.cursor.first_pass if row < self._rest_stop else (row + self._shift) // len(self)

    def last_pass(self, rows: int) -> int:
        """The pass that holds the last of its first `rows` rows, or else that in which it was at the last change."""
        return self.pass_of(rows - 1) if rows > self.cursor.offset else self.cursor.first_pass

    def left_of_pass(self, epoch: int) -> int:
        """The rows that it had left of its pass when the run was changed in this epoch."""
        stop = self.rows_of(epoch + self.cursor.lead).stop
        return max(0, (stop if self.limit is None else min(stop, self.limit)) - self.cursor.since)

    def rows_of(self, number: int) -> range:
        """The rows of a pass from `cursor.first_pass` on; after a change in it, those that are left."""
        if self.rest is not None and number == self.cursor.first_pass:
            return range(self.cursor.offset, self._rest_stop)
        return range(number * len(self) - self._shift, (number + 1) * len(self) - self._shift)

    def passes(self, rows: int) -> float:
        """How many passes its first `rows` rows are."""
        return max(0, rows + self._shift) / len(self)

    def tokens(self, rows: int) -> int:
        """The tokens from `cursor.offset` up to a row, if every row held its plan's mean. Whole passes are exact."""
        total = max(0, rows - self._rest_stop) * self.planned.counts.used.get("tokens", 0) // len(self)
        if self.rest is not None and (count := len(self.rest.plan)):
            total += min(rows - self.cursor.offset, count) * self.rest.counts.used.get("tokens", 0) // count
        return total

    def amount(self, by: str) -> int:
        """Its size in the unit of the weights. A family with no budget of tokens is weighed by examples."""
        counts = self.planned.counts
        examples = counts.examples - counts.dropped
        return counts.used.get("tokens", examples) if by == "tokens" else examples

    @property
    def limit(self) -> int | None:
        """The rows that `max_passes` lets it give in all."""
        if self.max_passes is None:
            return None
        passes = math.ceil(self.max_passes)
        unread = math.floor((passes - Fraction(str(self.max_passes))) * len(self))
        return max(self.rows_of(passes - 1).stop - unread, 0) if passes > self.cursor.first_pass else 0

    @cached_property
    def _ordered(self) -> dict[tuple[int, int], OrderedPass]:
        return {}

    @cached_property
    def _rest_stop(self) -> int:
        return self.cursor.offset + (0 if self.rest is None else len(self.rest.plan))

    @cached_property
    def _shift(self) -> int:
        """From the number of a row after the rest, to its number in the passes of the whole plan."""
        return (self.cursor.first_pass + (self.rest is not None)) * len(self) - self._rest_stop

    @property
    def truncates(self) -> bool:
        """Whether its plan holds oversize examples that must be shortened when they are read."""
        return self.rules.overflow == "truncate"

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides its rows."""
        rules: dict[str, Any] = {"packing": self.rules.packing, "overflow": self.rules.overflow}
        if self.rules.grouped_batch_size:
            rules["batch_size"] = self.rules.grouped_batch_size
        decoding = {key: value for key, value in self.table.encoding.items() if key in DECODING}
        decoding |= {"attach": self.table.attached} if self.table.attached else {}
        return {**self.table.data._asdict(), "plan": self.planned.digest, **rules, **decoding, **self.selection}
