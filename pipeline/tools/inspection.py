"""Everything about a pipeline that can be said before it fills a batch."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oneshape.core.printable import one_line, table
from oneshape.pipeline import Pipeline
from oneshape.schedule.outlook import StageReport
from oneshape.schedule.report import Report
from oneshape.tools.comparison import SAMPLE, Alternative, compare, sample_sizes


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. Print it to read it."""

    report: Report
    alternatives: list[Alternative]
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
        return dataclasses.asdict(self.report) | {
            "collator": self._pipe.collator.name,
            "budget": budget,
            "arrays": arrays,
            "batch_bytes": sum(array["bytes"] for array in arrays.values()),
            "fill_bound": {
                name: sum(s.share * s.fill[name] * s.rows / s.lower_bound for s in sources) for name in budget
            },
            "sources": list(map(dataclasses.asdict, sources)),
            "stages": [
                dataclasses.asdict(stage) | {"sources": list(map(dataclasses.asdict, stage.sources))}
                for stage in self.report.stages
            ],
            "warnings": list(self.report.warnings),
            "alternatives": list(map(dataclasses.asdict, self.alternatives)),
        }

    def to_html(self, *, step: int = 0, tokenizer: Any = None) -> str:
        """One self-contained page: these figures, the histogram of sizes, and the rows of a step, drawn and decoded."""
        from oneshape.tools.page import page

        return page(self._pipe, self._headline(), self._tables(), self.report, self._samples, step, tokenizer)

    def __str__(self) -> str:
        # A table of two columns holds words alone, which are aligned to the left.
        tables = {title: table(rows, 2 if len(rows[0]) == 2 else 1) for title, rows in self._tables().items()}
        sections = ("\n".join([title, *lines]) for title, lines in tables.items())
        warnings = (one_line(f"warning: {warning}") for warning in self.report.warnings)
        return "\n\n".join([self._headline(), *sections, *warnings])

    def _headline(self) -> str:
        report, timeline = self.report, self._pipe._run.timeline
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
        if read := [[s.name, line] for s in sources for line in s.reading.lines()]:
            tables["How the records were read"] = [["source", "finding"], *read]
        if self.alternatives:
            names = [name for name in self.alternatives[0].fill if any(one.fill[name] for one in self.alternatives)]
            sampled = f", from {SAMPLE:,} examples a source" if any(s.examples > SAMPLE for s in sources) else ""
            tables[f"Other budgets, one at a time{sampled}"] = [
                ["budget", "a row", "rows", "do not fit", *(f"fill of {name}" for name in names), ""],
                *(_alternative(one, names) for one in self.alternatives),
            ]
        return tables


def inspect(pipe: Pipeline, *, budgets: Mapping[str, Sequence[int]] | None = None) -> Inspection:
    """Shapes, steps, fill, shares and losses, and what other budgets would give. It reads sizes, and no example.

    Args:
        pipe: The pipeline.
        budgets: The limits to compare, as `{"tokens": [1024, 4096]}`. By default, halves and doubles of each budget.
    """
    samples = [sample_sizes(source) for source in pipe._run.sources]
    return Inspection(pipe.report(), compare(pipe._run, samples, budgets), pipe, samples)


def _amounts(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in amounts.items() if count) or "nothing"


def _stage(number: int, stage: StageReport) -> list[list[str]]:
    rows = sum(draw.rows for draw in stage.sources)
    title = f"stage {number}{', without end; each epoch' if stage.endless else ''}"
    return [
        [title, f"{stage.first_step:,}", f"{stage.steps:,}", "", f"{rows:,}", f"{stage.tokens:,}", ""],
        *(
            [
                f"- {draw.name}",
                "",
                "",
                f"{draw.rows / rows:.1%}",
                f"{draw.rows:,}",
                f"{draw.tokens:,}",
                f"{draw.passes:.2f}",
            ]
            for draw in stage.sources
        ),
    ]


def _alternative(one: Alternative, names: Sequence[str]) -> list[str]:
    marks = ", ".join(mark for mark, holds in (("now", one.current), ("suggested", one.suggested)) if holds)
    fills = (f"{one.fill[name]:.2%}" for name in names)
    return [
        one.budget,
        f"{one.limit:,}",
        f"{one.rows:,}",
        f"{one.oversize:.2%}" if one.oversize else "none",
        *fills,
        marks,
    ]
