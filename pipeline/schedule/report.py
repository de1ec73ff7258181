"""What a pipeline's plan uses, repeats and loses."""

import math
from dataclasses import asdict, dataclass

from oneshape.core.printable import printable
from oneshape.encoders.reading import Reading
from oneshape.schedule.outlook import StageReport, stages_ahead
from oneshape.schedule.run import Run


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
    skipped: int
    lost: dict[str, int]
    share: float
    repeats: float
    reading: Reading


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
            lines += [f"  {line}" for line in source.reading.lines()]
            fates = {name: getattr(source, name) for name in ("split", "truncated", "dropped", "skipped")}
            if any(fates.values()):
                lost = ", ".join(f"{count:,} {name}" for name, count in source.lost.items() if count) or "nothing"
                lines.append(
                    f"  {', '.join(f'{n:,} {fate}' for fate, n in fates.items() if n)}; lost to overflow: {lost}"
                )
        lines += [f"skip leaves out {self.skipped_rows:,} rows"] if self.skipped_rows else []
        return printable("\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)]))


def report_of(run: Run) -> Report:
    """Works a report out from the plans, without reading an example."""
    timeline, budget = run.timeline, run.collator.budget
    origin = run.schedule.origin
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
            share=(drawn - source.course.since) / (end - origin.rows or 1),
            repeats=source.passes(drawn),
            **asdict(source.planned.counts),
        )
        for source, drawn in zip(run.sources, run.mixture.consumed(end), strict=True)
    )
    return Report(
        batch_size=timeline.batch_size,
        epochs=timeline.epochs,
        rows_per_epoch=timeline.epoch_rows,
        steps_per_epoch=timeline.steps_per_epoch,
        fill={name: sum(source.share * source.fill[name] for source in sources) for name in budget},
        sources=sources,
        stages=stages_ahead(run),
        skipped_rows=sum(skip.stop_row - skip.first_row for skip in run.schedule.skipped if skip.first_row < end),
        warnings=(*surprises(run), *_thin_steps(run)),
    )


def surprises(run: Run) -> list[str]:
    """Where the run is not what its configuration seems to say. These are logged too."""
    setup, timeline, found = run.schedule.setup, run.timeline, []
    amounts = [source.amount(setup.mix.by) for source in setup.sources]
    for _, weights in setup.stages:
        given = sum(weight or 0 for weight in weights)
        if given > 1 and None in weights:
            place, drawn = weights.index(None), sum(a for a, w in zip(amounts, weights, strict=True) if w != 0)
            others = sum(amount for amount, weight in zip(amounts, weights, strict=True) if weight is None) / drawn
            share = amounts[place] / drawn / (given + others)
            found.append(
                f"{setup.sources[place].name} has no weight, so it gets {share:.1%} "
                f"of the {setup.mix.by}: a missing weight is at most 1, and the others add up to {given:g}. "
                "Give every source a weight."
            )
            break
    if (budget := run.options.max_tokens) and (
        tokens := run.schedule.tokens(timeline.consumed(len(timeline)))
    ) < budget:
        found.append(
            f"the run ends after {tokens:,} tokens, short of max_tokens: {budget:,.0f}. Raise epochs or max_passes."
        )
    return found


def _thin_steps(run: Run) -> list[str]:
    timeline = run.timeline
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
