"""What a pipeline's plan uses, repeats and loses."""

import itertools
import math
from dataclasses import asdict, dataclass

from oneshape.core.printable import one_line
from oneshape.encoders.reading import Reading
from oneshape.schedule.schedule import Schedule

_MOST_DRY = 64
"""If more sources run dry, the stages are not parted there: each part lists every source."""


@dataclass(frozen=True, kw_only=True)
class Draw:
    """What a stage takes of one source. `tokens` are those trained on, so skipped rows count only in the others."""

    name: str
    rows: int
    tokens: int
    passes: float


@dataclass(frozen=True, kw_only=True)
class StageReport:
    """A stretch of the run with one mixture. A stage of the schedule is parted where a source runs dry.

    Attributes:
        first_step: Counted from the start of the run. A step belongs to the stage of its first row.
        endless: Whether it goes on for ever. The figures are then those of an epoch's worth of rows.
    """

    first_step: int
    steps: int
    tokens: int
    endless: bool
    sources: tuple[Draw, ...]


@dataclass(frozen=True, kw_only=True)
class SourceReport:
    """One source. All but `share` and `repeats` describe one pass over it.

    Attributes:
        examples: Its examples in this split, before the overflow rule.
        rows: The rows that they fill.
        lower_bound: No packing needs fewer rows.
        used: What the rows hold of each budget.
        fill: That, as a share of what they could hold.
        split: Examples longer than a row that are cut into pieces.
        truncated: Examples that lose their end.
        dropped: Examples that are left out for their size, or because truncation left nothing to learn.
        copies: Examples that are left out because validation has the same record.
        left_out: How many stored examples each of `where`, `deduplicate`, `decontaminate` and `exclude` leaves out,
            beyond those that the rules before it do.
        contaminated: For each benchmark, how many of the store's examples share words with it.
        unmatched: For each file of `exclude` and `attach`, how many of its entries name no example of this source.
        skipped: Records that are left out because they are broken or filtered.
        lost: What truncation and dropping cost of each budget.
        share: Its share of the rows from the run's start or last change to its end; or to that epoch's, if it has none.
        repeats: How many passes over it the run has made by then.
        reading: How its records were read.
    """

    name: str
    examples: int
    rows: int
    lower_bound: int
    used: dict[str, int]
    fill: dict[str, float]
    split: int
    truncated: int
    dropped: int
    copies: int
    left_out: dict[str, int]
    contaminated: dict[str, int]
    unmatched: dict[str, int]
    skipped: int
    lost: dict[str, int]
    share: float
    repeats: float
    reading: Reading

    def findings(self) -> list[str]:
        """How its records were read, and which examples were chosen."""
        return [
            *self.reading.lines(),
            *[f"{self.copies:,} copies of validation examples are left out"] * bool(self.copies),
            *(f"`{rule}` leaves out {count:,} examples" for rule, count in self.left_out.items()),
            *(f"{count:,} examples share words with {name}" for name, count in self.contaminated.items()),
            *(f"{count:,} entries of {name} match no example" for name, count in self.unmatched.items()),
        ]


@dataclass(frozen=True, kw_only=True)
class Report:
    """A whole run.

    Attributes:
        fill: The share of each budget that its real rows use.
        stages: What lies ahead of the pipeline's first step.
        skipped_rows: The rows that `skip` leaves out, behind and ahead.
        warnings: What is allowed, but is seldom meant.
    """

    batch_size: int
    epochs: int | None
    rows_per_epoch: int
    steps_per_epoch: int
    fill: dict[str, float]
    sources: tuple[SourceReport, ...]
    stages: tuple[StageReport, ...] = ()
    skipped_rows: int = 0
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.steps_per_epoch:,} steps an epoch, of {self.batch_size:,} rows; fill: {_shares(self.fill)}"]
        for source in self.sources:
            lines.append(
                f"{source.name}: {source.examples:,} examples in {source.rows:,} rows (no fewer than "
                f"{source.lower_bound:,} are possible); {source.share:.1%} of the rows, {source.repeats:.2f} passes"
            )
            lines += [f"  {line}" for line in source.findings()]
            fates = {name: getattr(source, name) for name in ("split", "truncated", "dropped", "skipped")}
            if any(fates.values()):
                lost = ", ".join(f"{count:,} {name}" for name, count in source.lost.items() if count) or "nothing"
                lines.append(
                    f"  {', '.join(f'{n:,} {fate}' for fate, n in fates.items() if n)}; lost to overflow: {lost}"
                )
        lines += [f"skip leaves out {self.skipped_rows:,} rows"] if self.skipped_rows else []
        return "\n".join(map(one_line, [*lines, *(f"warning: {warning}" for warning in self.warnings)]))


def report_of(schedule: Schedule) -> Report:
    """Works a report out from the plans, without reading an example."""
    timeline, budget = schedule.timeline, schedule.collator.budget
    origin = schedule.origin
    end = timeline.epoch_stop(origin.rows) if timeline.endless else timeline.consumed(len(timeline))
    sources = tuple(
        SourceReport(
            name=source.name,
            rows=len(source),
            lower_bound=source.planned.plan.numbers["lower_bound"],
            fill={
                name: source.planned.counts.used[name] / (len(source) * limit or 1) for name, limit in budget.items()
            },
            skipped=source.table.skipped,
            reading=source.table.reading,
            contaminated=source.contaminated,
            unmatched=dict(source.table.unmatched),
            share=(drawn - source.cursor.since) / (end - origin.rows or 1),
            repeats=source.passes(drawn),
            **asdict(source.planned.counts),
        )
        for source, drawn in zip(schedule.sources, schedule.mixture.consumed(end), strict=True)
    )
    return Report(
        batch_size=timeline.batch_size,
        epochs=timeline.epochs,
        rows_per_epoch=timeline.epoch_rows,
        steps_per_epoch=timeline.steps_per_epoch,
        fill={name: sum(source.share * source.fill[name] for source in sources) for name in budget},
        sources=sources,
        stages=_stages_ahead(schedule),
        skipped_rows=sum(skip.stop_row - skip.first_row for skip in schedule.skipped if skip.first_row < end),
        warnings=(*surprises(schedule), *_thin_steps(schedule)),
    )


def _stages_ahead(schedule: Schedule) -> tuple[StageReport, ...]:
    """From the pipeline's first step to its last."""
    timeline, dry = schedule.timeline, list(itertools.islice(schedule.mixture.dry_rows(), _MOST_DRY + 1))
    turns = {stage.start for stage in schedule.mixture.stages} - schedule.ramping
    turns = turns.union(dry if len(dry) <= _MOST_DRY else ()) - {schedule.mixture.end}
    starts = [timeline.first_row, *sorted(row for row in turns if row > timeline.first_row)]
    end = starts[-1] + timeline.epoch_rows if timeline.endless else timeline.consumed(len(timeline))
    edges = [
        (row, schedule.mixture.consumed(row), schedule.tokens_by_source(row))
        for row in (*(start for start in starts if start < end), end)
    ]
    stages = []
    for (start, given, before), (stop, rows, after) in itertools.pairwise(edges):
        draws = tuple(
            Draw(
                name=source.name,
                rows=rows[at] - given[at],
                tokens=after[at] - before[at],
                passes=source.passes(rows[at]) - source.passes(given[at]),
            )
            for at, source in enumerate(schedule.sources)
            if rows[at] > given[at]
        )
        first = timeline.steps_before(start)
        stages.append(
            StageReport(
                first_step=timeline.first_step + first,
                steps=timeline.steps_before(stop) - first,
                tokens=sum(after) - sum(before),
                endless=timeline.endless and stop == end,
                sources=draws,
            )
        )
    return tuple(stages)


def surprises(schedule: Schedule) -> list[str]:
    """Where the run is not what its configuration seems to say. These are logged too."""
    timeline, budget = schedule.timeline, schedule.options.max_tokens
    if not budget or (tokens := schedule.tokens(timeline.consumed(len(timeline)))) >= budget:
        return []
    return [f"the run ends after {tokens:,} tokens, short of max_tokens: {budget:,.0f}. Raise epochs or max_passes."]


def _thin_steps(schedule: Schedule) -> list[str]:
    timeline = schedule.timeline
    size, stop = timeline.batch_size, timeline.epoch_stop(timeline.first_row)
    end = math.inf if timeline.endless else timeline.consumed(len(timeline))
    for rows, row in ((stop - timeline.first_row, stop), (timeline.epoch_rows, stop + timeline.epoch_rows)):
        if not timeline.continues and row < end and 0 < rows % size < size / 2:
            return [
                f"an epoch ends in mid-run with a step in which {rows % size:,} of {size:,} rows are real, so its "
                "gradient is noisy. Set epoch_end: continue."
            ]
    return []


def _shares(fill: dict[str, float]) -> str:
    return ", ".join(f"{share:.2%} of {name}" for name, share in fill.items())
