"""What other budgets would give, worked out from the sizes alone."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from oneshape.collators.objectives.objective import limits_before, sizes_after
from oneshape.config import Overflow
from oneshape.core.errors import ConfigError, suggest
from oneshape.core.options import Positive, convert
from oneshape.planning.build import build_plan
from oneshape.planning.permutation import shuffled_rows
from oneshape.schedule.run import Run
from oneshape.schedule.source import Source

SAMPLE = 100_000
"""A larger source is judged by this many of its examples."""

_OUTLIERS = 0.01
_FILL_MARGIN = 0.01
_COUNTS = ("segments", "pairs")


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """One budget changed, and the others as they are. The figures are for one pass over all sources.

    Attributes:
        oversize: The share of examples that do not fit a row. They are split under that rule, and else left out.
        fill: The share of each budget that the rows use.
    """

    budget: str
    limit: int
    rows: int
    oversize: float
    fill: dict[str, float]
    current: bool
    suggested: bool = False


def sample_sizes(source: Source) -> np.ndarray:
    """The sizes of a source's examples, or of an even sample of them."""
    members = source.members()
    count = len(source.table) if members is None else len(members)
    chosen = np.sort(shuffled_rows(np.arange(min(count, SAMPLE)), count, 0))
    return source.table.sizes(list(source.table.collator.budget), chosen if members is None else members[chosen])


def compare(run: Run, samples: Sequence[np.ndarray], wanted: Mapping[str, Sequence[int]] | None) -> list[Alternative]:
    """The alternatives for each budget, of which one is suggested."""
    budget, objective = run.collator.budget, run.collator.needs.objective
    if wanted is None and (run.collator.grouped or run.collator.needs.wrapped):
        # Sizes alone do not give the rows of grouped steps, and wrapped rows are full at any length.
        return []
    if wanted is None:
        largest = np.max([sizes_after(objective, budget, sizes).max(axis=0) for sizes in samples], axis=0).tolist()
        wanted = {name: _candidates(budget[name], most) for name, most in zip(budget, largest, strict=True) if most}
        wanted = {name: limits for name, limits in wanted.items() if name not in _COUNTS}
    found = []
    for name, limits in wanted.items():
        if name not in budget:
            raise ConfigError(f"compare: {run.collator.name} has no budget {name!r}. {suggest(name, budget)}")
        limits = sorted({budget[name], *(convert(Positive, limit, f"compare.{name}") for limit in limits)})
        limits = [limit for limit in limits if limits_before(objective, budget | {name: limit})[next(iter(budget))]]
        tried = [_try(run, samples, name, limit) for limit in limits]
        rules = {source.rules.overflow for source in run.sources}
        # An objective's pieces are bounded by all budgets together, so raising one only leaves its rows emptier.
        any_split = objective and len(objective.room(np.ones(1, np.int64))) > 1 and rules == {"split"}
        best = _best(tried, 1 if any_split else 0 if "error" in rules else _OUTLIERS)
        found += [dataclasses.replace(one, suggested=one is best) for one in tried]
    return found


def _candidates(limit: int, largest: int) -> list[int]:
    """Halves and doubles, up to one past the power of two that holds the largest example."""
    enough = 1 << (largest - 1).bit_length()
    near = [limit // 4, limit // 2, 2 * limit, 4 * limit, enough]
    return [candidate for candidate in near if 0 < candidate <= 2 * max(enough, limit)]


def _try(run: Run, samples: Sequence[np.ndarray], name: str, limit: int) -> Alternative:
    budget = run.collator.budget | {name: limit}
    rows = oversize = examples = 0.0
    used = dict.fromkeys(budget, 0.0)
    for source, sizes in zip(run.sources, samples, strict=True):
        rules, scale = source.rules, source.planned.counts.examples / len(sizes)
        overflow: Overflow = "split" if rules.overflow == "split" else "drop"
        rule = dataclasses.replace(rules.overflow_rule(source.table), rule=overflow, budget=budget)
        plan, counts, _ = build_plan(sizes, None, rule, rules.packing, shuffle=True)
        rows, examples = rows + scale * len(plan), examples + scale * len(sizes)
        oversize += scale * (counts.split + counts.dropped)
        used = {key: total + scale * counts.used[key] for key, total in used.items()}
    fill = {key: used[key] / (rows * budget[key] or 1) for key in budget if key not in _COUNTS}
    current = limit == run.collator.budget[name]
    return Alternative(
        budget=name, limit=limit, rows=round(rows), oversize=oversize / examples, fill=fill, current=current
    )


def _best(tried: Sequence[Alternative], tolerated: float) -> Alternative:
    """The smallest limit that loses as little as any, and fills its rows about as well as any of those.

    Attention costs more for each token the longer the row, so a larger limit must earn its place. Where the overflow
    rule tolerates them, one example in a hundred may be too large, so that a few outliers do not decide.
    """
    allowed = max(min(one.oversize for one in tried), tolerated)
    fitting = [(one, sum(one.fill.values()) / max(1, len(one.fill))) for one in tried if one.oversize <= allowed]
    fullest = max(fill for _, fill in fitting)
    return next(one for one, fill in fitting if fill >= fullest - _FILL_MARGIN)
