"""From the sizes of a source's examples to its plan."""

from typing import NamedTuple

import numpy as np
import xxhash

from oneshape.config import PackingMode
from oneshape.planning.concat import ConcatPlan
from oneshape.planning.overflow import Counts, OverflowRule
from oneshape.planning.plan import Plan
from oneshape.planning.whole import GroupedPlan, ListedPlan, PatternPlan

PLANNING = 1
"""Raised whenever the same sizes and options come to give other rows. It is part of a stored plan's fingerprint."""
KINDS: dict[str, type[Plan]] = {plan.kind: plan for plan in (PatternPlan, ListedPlan, GroupedPlan, ConcatPlan)}


class Planned(NamedTuple):
    """A plan, what it cost, and its digest."""

    plan: Plan
    counts: Counts
    digest: str


class Grouping(NamedTuple):
    """The group of every example of the source, and the rows of a step."""

    groups: np.ndarray
    batch_size: int


def build_plan(
    sizes: np.ndarray,
    examples: np.ndarray | None,
    overflow: OverflowRule,
    packing: PackingMode,
    shuffle: bool,
    grouping: Grouping | None = None,
    order: int = 0,
) -> Planned:
    """Plans `examples` (None for all), whose sizes have one column for each of the rule's budgets."""
    budget = overflow.budget
    items, counts = overflow.apply(sizes, examples, cut=packing != "concat")
    items = overflow.with_room(items, counts)
    plan: Plan
    if grouping:
        plan = GroupedPlan.group(items, grouping.groups[items.all_codes() // items.pieces], grouping.batch_size)
    elif packing == "concat":
        plan = ConcatPlan.join(items, budget["tokens"], budget.get("segments"), order if shuffle else -1)
    elif packing == "none":
        plan = ListedPlan.one_a_row(items)
    else:
        packed = PatternPlan.pack(items, np.array(list(budget.values()), np.int64))
        plan = packed if shuffle else ListedPlan.in_order(packed)
    return Planned(plan, counts, plan_digest(plan))


def plan_digest(plan: Plan) -> str:
    """Tells a plan from any other."""
    digest = xxhash.xxh3_64(f"{plan.kind} {len(plan)}".encode())
    for name in sorted(plan.arrays):
        array = np.asarray(plan.arrays[name])
        for start in range(0, len(array), 2**20):
            digest.update(array[start : start + 2**20].astype("<i8").tobytes())
    return digest.hexdigest()
