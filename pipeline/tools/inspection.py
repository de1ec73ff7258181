"""All that can be said of a pipeline before it fills a batch, and what other budgets would give."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oneshape.collators.objectives.objective import limits_before, sizes_after
from oneshape.config import Overflow
from oneshape.core.errors import ConfigError, suggest
from oneshape.core.options import Positive, convert
from oneshape.core.printable import one_line, table
from oneshape.pipeline import Pipeline
from oneshape.planning.build import build_plan
from oneshape.planning.permutation import shuffled_rows
from oneshape.schedule.report import Report, StageReport
from oneshape.schedule.schedule import Schedule
from oneshape.schedule.source import Source
from oneshape.tools.attention import AttentionCost, attention_cost
from oneshape.tools.page import page
from oneshape.tools.sharing import rows_saved

_SAMPLE = 100_000
"""A larger source is judged by this many of its examples."""

_WORTH_SHARING = 0.05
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


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. Print it to read it.

    Attributes:
        rows_saved_by_sharing: The rows that `share_prefixes` would save in a pass over all sources, by a sample.
        attention: The tiles that the rows need, unless a row is no longer than one.
    """

    report: Report
    alternatives: list[Alternative]
    rows_saved_by_sharing: int
    attention: AttentionCost | None
    _pipe: Pipeline = field(repr=False)
    _samples: list[np.ndarray] = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """The figures in plain dicts, lists, strings and numbers."""
        arrays = {
            key: {
                "shape": list(spec.shape),
                "dtype": spec.dtype.name,
                "bytes": math.prod(spec.shape) * spec.dtype.itemsize,
            }
            for key, spec in self._pipe.spec.items()
        }
        budget, sources = self._pipe.collator.budget, self.report.sources
        facts = dataclasses.asdict(self.report) | {
            "collator": self._pipe.collator.name,
            "budget": budget,
            "arrays": arrays,
            "batch_bytes": sum(array["bytes"] for array in arrays.values()),
            "fill_bound": {
                name: sum(s.share * s.fill[name] * s.rows / s.lower_bound for s in sources) for name in budget
            },
            "rows_saved_by_sharing": self.rows_saved_by_sharing,
            "attention": self.attention and dataclasses.asdict(self.attention),
            "alternatives": list(map(dataclasses.asdict, self.alternatives)),
        }
        return json.loads(json.dumps(facts))

    def to_html(self, *, step: int | None = None, tokenizer: Any = None) -> str:
        """One self-contained page: these figures, the histogram of sizes, and a step's rows, as `show` picks them."""
        figures = {"headline": self._headline(), "tables": self._tables(), "report": self.report}
        return page(self._pipe, figures, self._samples, step, tokenizer)

    def __str__(self) -> str:
        # A table of two columns holds words alone, which are aligned to the left.
        tables = {title: table(rows, 2 if len(rows[0]) == 2 else 1) for title, rows in self._tables().items()}
        sections = ("\n".join([title, *lines]) for title, lines in tables.items())
        warnings = (one_line(f"warning: {warning}") for warning in self.report.warnings)
        return "\n\n".join([self._headline(), *sections, *warnings])

    def _headline(self) -> str:
        report, timeline = self.report, self._pipe._schedule.timeline
        epochs = {None: "without end", 1: "for one epoch"}.get(report.epochs, f"for {report.epochs} epochs")
        if any(row is not None for row in (timeline.last_row, timeline.budget_row)):
            epochs = f"for {len(self._pipe):,} steps"
        steps = f"{report.steps_per_epoch:,} steps an epoch, each of {report.batch_size:,} rows"
        return f"{self._pipe.collator.name}: {steps}, {epochs}"

    def _tables(self) -> dict[str, list[list[str]]]:
        facts, sources = self.to_json(), self.report.sources
        arrays = [[key, a["dtype"], str(a["shape"]), f"{a['bytes']:,}"] for key, a in facts["arrays"].items()]
        fills = [
            [name, f"{limit:,}", f"{facts['fill'][name]:.2%}", f"{facts['fill_bound'][name]:.2%}"]
            for name, limit in facts["budget"].items()
        ]
        fates = ("split", "truncated", "dropped", "skipped")
        shares = [
            [s.name, f"{s.share:.1%}", f"{s.repeats:.2f}"]
            + [f"{getattr(s, name):,}" for name in ("examples", "rows", *fates)]
            + [_amounts(s.lost)]
            for s in sources
        ]
        tables = {
            "One batch": [["array", "dtype", "shape", "bytes"], *arrays, ["all", "", "", f"{facts['batch_bytes']:,}"]],
            "Fill": [["budget", "a row", "filled", "no packing beats"], *fills],
            "Sources": [["source", "share", "passes", "examples", "rows", *fates, "lost in a pass"], *shares],
        }
        tables["The run ahead"] = [
            ["source", "from step", "steps", "share", "rows", "tokens", "passes"],
            *(row for number, stage in enumerate(self.report.stages, 1) for row in _stage(number, stage)),
        ]
        read = [[s.name, line] for s in sources for line in s.findings()]
        if read:
            tables["How the records were read"] = [["source", "finding"], *read]
        if (saved := self.rows_saved_by_sharing) > _WORTH_SHARING * (rows := sum(source.rows for source in sources)):
            finding = f"would save {saved:,} of the {rows:,} rows of a pass ({saved / rows:.0%})"
            tables["Shared prefixes"] = [["option", "finding"], ["share_prefixes: true", finding]]
        if self.attention:
            tables["Attention tiles"] = self.attention.table()
        if self.alternatives:
            names = [name for name in self.alternatives[0].fill if any(one.fill[name] for one in self.alternatives)]
            sampled = f", from {_SAMPLE:,} examples a source" if any(s.examples > _SAMPLE for s in sources) else ""
            tables[f"Other budgets, one at a time{sampled}"] = [
                ["budget", "a row", "rows", "do not fit", *(f"fill of {name}" for name in names), ""],
                *(_alternative(one, names) for one in self.alternatives),
            ]
        return tables


def inspect(
    pipe: Pipeline, *, budgets: Mapping[str, Sequence[int]] | None = None, devices: int | None = None
) -> Inspection:
    """Shapes, steps, fill, shares and losses, and what other budgets would give. It reads sizes, and few examples.

    Other budgets are tried on the sizes of up to 100,000 examples of each source. Among the values that fit the most
    examples, it suggests the smallest whose fill is within one percentage point of the best. Unless `overflow` is
    `error`, it tolerates 1% of examples that are too large. There is no suggestion in wrap mode, or under `group_by`.

    Args:
        pipe: The pipeline.
        budgets: The limits to compare, as `{"tokens": [1024, 4096]}`. By default, halves and doubles of each budget.
        devices: Those that share a batch's rows, for the count of attention tiles. By default 8, or what divides that.
    """
    samples = [_sample_sizes(source) for source in pipe._schedule.sources]
    run, alternatives = pipe._schedule, _compare(pipe._schedule, samples, budgets)
    return Inspection(pipe.report(), alternatives, rows_saved(run), attention_cost(run, devices), pipe, samples)


def _amounts(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in amounts.items() if count) or "nothing"


def _stage(number: int, stage: StageReport) -> Iterator[list[str]]:
    rows = sum(draw.rows for draw in stage.sources)
    title = f"stage {number}{', without end; each epoch' if stage.endless else ''}"
    yield [title, f"{stage.first_step:,}", f"{stage.steps:,}", "", f"{rows:,}", f"{stage.tokens:,}", ""]
    for draw in stage.sources:
        figures = (f"{draw.rows / rows:.1%}", f"{draw.rows:,}", f"{draw.tokens:,}", f"{draw.passes:.2f}")
        yield [f"- {draw.name}", "", "", *figures]


def _alternative(one: Alternative, names: Sequence[str]) -> list[str]:
    marks = ", ".join(mark for mark, holds in (("now", one.current), ("suggested", one.suggested)) if holds)
    oversize, fills = f"{one.oversize:.2%}" if one.oversize else "none", (f"{one.fill[name]:.2%}" for name in names)
    return [one.budget, f"{one.limit:,}", f"{one.rows:,}", oversize, *fills, marks]


def _sample_sizes(source: Source) -> np.ndarray:
    """The sizes of a source's examples, or of an even sample of them."""
    members = source.members()
    count = len(source.table) if members is None else len(members)
    chosen = np.sort(shuffled_rows(np.arange(min(count, _SAMPLE)), count, 0))
    return source.table.sizes(list(source.table.collator.budget), chosen if members is None else members[chosen])


def _compare(
    run: Schedule, samples: Sequence[np.ndarray], wanted: Mapping[str, Sequence[int]] | None
) -> list[Alternative]:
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


def _try(run: Schedule, samples: Sequence[np.ndarray], name: str, limit: int) -> Alternative:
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
