"""The run ahead, stage by stage."""

import itertools
from dataclasses import dataclass

from oneshape.schedule.run import Run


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


def stages_ahead(run: Run) -> tuple[StageReport, ...]:
    """From the pipeline's first step to its last."""
    timeline, schedule = run.timeline, run.schedule
    starts = [timeline.first_row, *(stage.start for stage in run.mixture.stages if stage.start > timeline.first_row)]
    end = starts[-1] + timeline.epoch_rows if timeline.endless else timeline.consumed(len(timeline))
    edges = [
        (row, run.mixture.consumed(row), schedule.tokens_by_source(row))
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
            for at, source in enumerate(run.sources)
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
