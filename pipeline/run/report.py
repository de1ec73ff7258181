"""What a pipeline's plan uses, repeats and loses."""

from dataclasses import asdict, dataclass

from oneshape.encoders.reading import Reading
from oneshape.printable import printable
from oneshape.run.run import Run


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
        share: Its share of the run's rows; of the first epoch's, if the run has no end.
        repeats: How many passes over it those rows are.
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
    """A whole run. `fill` is the share of each budget that its real rows use."""

    batch_size: int
    epochs: int | None
    rows_per_epoch: int
    steps_per_epoch: int
    fill: dict[str, float]
    sources: tuple[SourceReport, ...]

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
        return printable("\n".join(lines))


def report_of(run: Run) -> Report:
    """Works a report out from the plans, without reading an example."""
    timeline, budget = run.timeline, run.collator.budget
    total = timeline.epoch_rows * (timeline.epochs or 1)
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
            share=drawn / total,
            repeats=drawn / len(source),
            **asdict(source.planned.counts),
        )
        for source, drawn in zip(run.sources, run.mixture.consumed(total), strict=True)
    )
    return Report(
        batch_size=timeline.batch_size,
        epochs=timeline.epochs,
        rows_per_epoch=timeline.epoch_rows,
        steps_per_epoch=timeline.steps_per_epoch,
        fill={name: sum(source.share * source.fill[name] for source in sources) for name in budget},
        sources=sources,
    )


def _shares(fill: dict[str, float]) -> str:
    return ", ".join(f"{share:.2%} of {name}" for name, share in fill.items())
