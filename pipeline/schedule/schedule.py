"""Lays a run out: where its stages start, where its sources run dry, and where it ends."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from oneshape.collators import Collator
from oneshape.collators.identity import collator_identity, limits_of
from oneshape.config import RunOptions
from oneshape.config.steering import MixConfig, Stages
from oneshape.schedule.mixture import Mixture, Stage, quotas, reduced
from oneshape.schedule.position import Course, Origin, Skipped, SourcePosition
from oneshape.schedule.source import Source
from oneshape.schedule.timeline import MOST_ROWS, Timeline


@dataclass(frozen=True)
class Setup:
    """What the configuration says. Sources and their weights stand in its order."""

    sources: tuple[Source, ...]
    options: RunOptions
    stages: Stages
    mix: MixConfig

    @property
    def collator(self) -> Collator:
        """What fills the rows."""
        return self.sources[0].table.collator

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The options that a position must agree on, but for the weights."""
        options = {"seed": self.options.seed, "shuffle": self.options.shuffle} | collator_identity(self.collator)
        return options | ({"mix.epoch_rows": self.mix.epoch_rows} if self.mix.epoch_rows else {})

    @cached_property
    def epoch_rows(self) -> int:
        """The rows of a whole epoch."""
        first = zip(self.sources, self.stages[0][1], strict=True)
        return self.mix.epoch_rows or sum(len(source) for source, weight in first if weight != 0)

    def stage_at(self, rows: int, tokens: int) -> int:
        """The stage that gives the next row after so many rows and tokens."""
        passed = tokens if self.mix.in_tokens else rows
        return max(0, bisect.bisect_right([start for start, _ in self.stages], passed) - 1)

    def is_one_pass(self, stage: int) -> bool:
        """Whether an epoch is one pass over each source that this stage draws."""
        drawn = [weight for weight in self.stages[stage][1] if weight != 0]
        return stage == 0 and not self.mix.epoch_rows and (len(drawn) == 1 or not any(drawn))


@dataclass(frozen=True)
class Past:
    """What a run takes from a position.

    Attributes:
        sources: Those that have a course already, by their place in the setup.
    """

    rows: int = 0
    step: int = 0
    skipped: tuple[Skipped, ...] = ()
    origin: Origin | None = None
    sources: Mapping[int, Source] = field(default_factory=dict)
    removed: tuple[SourcePosition, ...] = ()


class Schedule:
    """Every row from the start of the run, or from its last change. It never changes once it is made.

    Attributes:
        origin: Where it begins.
        sources: In the order in which they are first drawn.
        places: Where each of those stands in the setup.
        weights: The stages as the weights alone have them, which is what a position records.
        mixture: The stages as they are drawn, in which sources also finish a pass or run dry.
        skipped: Every skip, behind or ahead.
    """

    def __init__(self, setup: Setup, past: Past) -> None:
        self.setup, self.past, options = setup, past, setup.options
        self.origin = origin = past.origin or Origin(rows=0, tokens=0, epoch=0, epoch_stop=setup.epoch_rows)
        current = setup.stage_at(origin.rows, origin.tokens)
        stages = setup.stages[current:]
        self.places = sorted(
            range(len(setup.sources)),
            key=lambda place: next((at for at, (_, weights) in enumerate(stages) if weights[place] != 0), math.inf),
        )
        self.sources = self._with_courses()
        skips = tuple((skip.step, skip.batches) for skip in options.skip if skip.step >= past.step)
        timeline = Timeline(
            *(setup.epoch_rows, options.batch_size, options.epochs, past.rows, past.step),
            later_epoch=origin.epoch + 1,
            later_row=origin.epoch_stop,
            continues=options.epoch_end == "continue",
            skips=skips,
        )
        self.skipped = past.skipped + tuple(
            Skipped(step=step, batches=batches, first_row=first, stop_row=stop)
            for (step, batches), (first, stop) in zip(skips, timeline.gaps(), strict=True)
        )
        self._mix(stages, setup.is_one_pass(current))
        budget_row = self._row_of(options.max_tokens) if options.max_tokens else None
        self.timeline = replace(timeline, last_row=self.mixture.end, budget_row=budget_row)

    def begun(self, rows: int) -> list[Stage]:
        """The `weights` that have a say in the rows before this one; always the first."""
        return [stage for stage in self.weights if stage.start < rows] or self.weights[:1]

    def in_use(self, rows: int) -> list[bool]:
        """For each source, whether those stages draw it, or it has a course from before them."""
        drawn = map(any, zip(*(stage.quotas for stage in self.begun(rows)), strict=True))
        return [is_drawn or place in self.past.sources for is_drawn, place in zip(drawn, self.places, strict=True)]

    def tokens(self, rows: int) -> int:
        """The tokens that are trained on before a row."""
        return self.origin.tokens + sum(self.tokens_by_source(rows))

    def tokens_by_source(self, rows: int) -> list[int]:
        """The tokens of each source from the origin up to a row, without those that are skipped."""
        first, rows = self.origin.rows, rows if self.mixture.end is None else min(rows, self.mixture.end)
        gaps = [(skip.first_row, min(skip.stop_row, rows)) for skip in self.skipped if first <= skip.first_row < rows]
        edges = [self.mixture.consumed(row) for row in (first, *itertools.chain(*gaps), rows)]
        return [
            sum(map(source.tokens, own[1::2])) - sum(map(source.tokens, own[::2]))
            for source, own in zip(self.sources, zip(*edges, strict=True), strict=True)
        ]

    def _row_of(self, tokens: float) -> int:
        """The fewest rows that hold so many tokens, or all that there are."""
        rows = range(self.origin.rows, MOST_ROWS if self.mixture.end is None else self.mixture.end)
        return rows.start + bisect.bisect_left(rows, tokens, key=self.tokens)

    def _with_courses(self) -> tuple[Source, ...]:
        """A source that has no course yet begins its first pass, in the first slot that is free."""
        past, limits = self.past, limits_of(self.setup.identity)
        taken = {source.course.slot for source in past.sources.values()}
        taken |= {each.course.slot for each in past.removed if each.course}
        free = (slot for slot in itertools.count() if slot not in taken)

        def fresh(source: Source) -> Source:
            return replace(source, course=Course(slot=next(free), limits=limits, lead=-self.origin.epoch))

        return tuple(past.sources[at] if at in past.sources else fresh(self.setup.sources[at]) for at in self.places)

    def _mix(self, stages: Stages, one_pass: bool) -> None:
        origin, mix, sources = self.origin, self.setup.mix, self.sources
        amounts, rows = [source.amount(mix.by) for source in sources], [len(source) for source in sources]
        limits = {index: source.limit for index, source in enumerate(sources) if source.limit is not None}
        parts = [reduced(quotas([weights[place] for place in self.places], amounts, rows)) for _, weights in stages]
        self.weights = [Stage(origin.rows, parts[0])]
        self.mixture = mixture = Mixture(self.weights, [source.course.since for source in sources])
        left = [left_of_pass(s, origin.epoch) if part else 0 for s, part in zip(sources, parts[0], strict=True)]
        if self.past.origin and one_pass and 0 < sum(left) == origin.epoch_stop - origin.rows:
            # Each source is drawn by what it has left, so that all finish their pass with the epoch.
            mixture.follow(Stage(origin.rows, tuple(left)), {})
            mixture.follow(Stage(origin.epoch_stop, parts[0]), limits)
        else:
            mixture.follow(self.weights[0], limits)
        for (start, _), own in zip(stages[1:], parts[1:], strict=True):
            row = self._row_of(start) if mix.in_tokens else int(start)
            # A stage whose sources have all run dry gives way to the next.
            stage = Stage(row if mixture.end is None else min(row, mixture.end), own)
            self.weights = [*(earlier for earlier in self.weights if earlier.start < stage.start), stage]
            mixture.follow(stage, limits)


def left_of_pass(source: Source, epoch: int) -> int:
    """The rows that a source had left of its pass when the run was changed in this epoch."""
    stop = source.rows_of(epoch + source.course.lead).stop
    return max(0, (stop if source.limit is None else min(stop, source.limit)) - source.course.since)


def spelled(stages: Sequence[Stage]) -> str:
    """Stages as a position has them."""
    return ", ".join(f"{':'.join(map(str, parts))} rows from row {start}" for start, parts in stages)


def unspelled(text: str | None, first_row: int = 0) -> list[Stage]:
    """The reverse of `spelled`. A position with one source has no text."""
    stages = (stage.split(" rows from row ") for stage in (text or f"1 rows from row {first_row}").split(", "))
    return [Stage(int(start), tuple(map(int, parts.split(":")))) for parts, start in stages]
