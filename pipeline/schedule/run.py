"""A training run as arithmetic: from a step to its planned rows, and to and from a position. It reads no example."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from oneshape.collators import Collator
from oneshape.config import RunOptions
from oneshape.config.steering import MixConfig, Stages
from oneshape.core.errors import ConfigError, DataError
from oneshape.planning.plan import Spans
from oneshape.schedule.mixture import Mixture
from oneshape.schedule.position import Position
from oneshape.schedule.resuming import position_at, resumed
from oneshape.schedule.schedule import Past, Schedule, Setup
from oneshape.schedule.source import Source
from oneshape.schedule.timeline import Timeline


class SourceRows(NamedTuple):
    """One source's part of a step. `rows` has, for each row of the batch, its number in the source's stream or -1."""

    source: int
    rows: np.ndarray
    spans: Spans


@dataclass(frozen=True)
class PlannedStep:
    """The planned rows of one step: which part of which example stands where, but not yet the examples."""

    step: int
    row_count: int
    parts: tuple[SourceRows, ...]


@dataclass(frozen=True)
class Run:
    """A schedule of rows, and the timeline that deals them out to steps."""

    schedule: Schedule
    timeline: Timeline
    source_ids: bool = False

    @classmethod
    def of(
        cls,
        sources: Sequence[Source],
        options: RunOptions,
        stages: Stages | None = None,
        mix: MixConfig | None = None,
        source_ids: bool = False,
    ) -> "Run":
        """The run from its beginning. By default no source has a weight."""
        mix, collator = mix or MixConfig(), sources[0].table.collator
        for source in sources:
            if not len(source):
                raise DataError(_nothing_left(source))
        if collator.grouped and (len(sources) > 1 or mix.epoch_rows):
            raise ConfigError(
                "grouped steps cannot be mixed. List all files under the `path` of one source, without `mix`."
            )
        if (options.max_tokens or mix.in_tokens) and "tokens" not in collator.budget:
            raise ConfigError(
                f"max_tokens and start_tokens need a budget of tokens, but {collator.name} has only "
                f"{', '.join(collator.budget)}. Use epochs and start_row."
            )
        plain = RunOptions(**{field.name: getattr(options, field.name) for field in dataclasses.fields(RunOptions)})
        setup = Setup(tuple(sources), plain, stages or [(0, [None] * len(sources))], mix)
        schedule = Schedule(setup, Past())
        return cls(schedule, schedule.timeline, source_ids)

    @cached_property
    def sources(self) -> tuple[Source, ...]:
        """They stand in the order in which they are first drawn, so that one that starts later moves no other."""
        return self.schedule.sources

    @cached_property
    def mixture(self) -> Mixture:
        """Which source gives each row."""
        return self.schedule.mixture

    @cached_property
    def options(self) -> RunOptions:
        """The configuration's keys for the whole run."""
        return self.schedule.setup.options

    @cached_property
    def collator(self) -> Collator:
        """What fills the rows."""
        return self.schedule.setup.collator

    @cached_property
    def masks_failures(self) -> bool:
        """Whether an example that fails during training is masked and counted."""
        return any(source.table.masks_failures for source in self.sources)

    def plan(self, step: int, places: np.ndarray) -> PlannedStep:
        """The rows at these places of a step's global batch."""
        return PlannedStep(step, len(places), self.parts(self.timeline.rows(step, places)))

    def parts(self, rows: np.ndarray) -> tuple[SourceRows, ...]:
        """What these rows of the run hold. A row of -1 is filler."""
        return tuple(
            SourceRows(index, own, self.sources[index].spans(own, self.key(index)))
            for index, own in self.mixture.locate(rows).items()
        )

    def key(self, source: int) -> int:
        """The key of a source's permutations."""
        return self.sources[source].key(self.options.seed)

    def position(self, step: int) -> Position:
        """Where the run stands after `step` steps."""
        step = operator.index(step)
        if not 0 <= step <= len(self.timeline):
            raise IndexError(f"there is no position after {step} steps: the pipeline has {len(self.timeline)}.")
        return position_at(self.schedule, self.timeline.first_step + step, self.timeline.consumed(step))

    def final_identity(self) -> list[Any]:
        """All that decides the rows of every stage, and nothing that only names things."""
        timeline = self.timeline
        position = position_at(self.schedule, 0, self.schedule.weights[-1].start + 1)
        identity = [position.options, [source.identity for source in position.sources]]
        origin, limits = self.schedule.past.origin, [source.limit for source in self.sources]
        steering = {
            "continues": timeline.continues,
            "skips": [[step - timeline.first_step, batches] for step, batches in timeline.skips],
            "limits": any(limit is not None for limit in limits) and limits,
            "changes": origin and [asdict(origin), *(asdict(source.course) for source in self.sources)],
        }
        return identity + [[key, value] for key, value in steering.items() if value]

    def restarted(self, batch_size: int) -> "Run":
        """The configuration's run from its beginning, at a batch size."""
        setup = self.schedule.setup
        options = dataclasses.replace(setup.options, batch_size=batch_size)
        return Run.of(setup.sources, options, setup.stages, setup.mix, self.source_ids)

    def resume(self, value: Mapping[str, Any]) -> "Run":
        """The rest of the run after a position."""
        schedule = resumed(self.schedule.setup, Position.from_json(value))
        return Run(schedule, schedule.timeline, self.source_ids)


def _nothing_left(source: Source) -> str:
    if dropped := source.planned.counts.dropped:
        return (
            f"{source.name}: nothing is left to train on, as overflow: {source.rules.overflow} dropped all {dropped:,} "
            f"examples. Raise the collator's budget of {source.table.collator.budget}."
        )
    return f"{source.name}: found no example, expected at least one. Check the source, and any holdout, take or filter."
