"""A training run as arithmetic: from a step to its planned rows, and to and from a position. It reads no example."""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from oneshape.collators import Collator
from oneshape.collators.errors import ConfigError, DataError, PositionError
from oneshape.collators.identity import collator_identity
from oneshape.config import Config, MixConfig, RunOptions
from oneshape.planning.mixture import Mixture, Stage, quotas
from oneshape.planning.permutation import derive
from oneshape.planning.plan import Spans
from oneshape.planning.timeline import Timeline
from oneshape.run.source import Source
from oneshape.sharding.position import Position, SourcePosition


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
    """Sources stand in the order in which they are first drawn, so that one that starts later moves no other."""

    collator: Collator
    sources: tuple[Source, ...]
    mixture: Mixture
    timeline: Timeline
    options: RunOptions
    mix: MixConfig
    source_ids: bool = False

    @classmethod
    def of(
        cls,
        sources: Sequence[Source],
        options: RunOptions,
        stages: Sequence[tuple[int, Sequence[float | None]]] = (),
        mix: MixConfig | None = None,
    ) -> "Run":
        """`stages` has the first row of each stage, and each source's weight in it. By default no source has one."""
        mix, stages = mix or MixConfig(), stages or [(0, [None] * len(sources))]
        collator = sources[0].table.collator
        for source in sources:
            if not len(source):
                raise DataError(_nothing_left(source))
        if collator.grouped and (len(sources) > 1 or mix.epoch_rows):
            raise ConfigError(
                "grouped steps cannot be mixed. List all files under the `path` of one source, without `mix`."
            )
        starts = [
            min((start for start, weights in stages if weights[s] != 0), default=math.inf) for s in range(len(sources))
        ]
        order = sorted(range(len(sources)), key=starts.__getitem__)
        sources = [sources[index] for index in order]
        amounts, rows = [_amount(source, mix.by) for source in sources], [len(source) for source in sources]
        mixture = Mixture(
            [Stage(start, quotas([weights[s] for s in order], amounts, rows)) for start, weights in stages]
        )
        epoch_rows = mix.epoch_rows or sum(
            count for count, quota in zip(rows, mixture.stages[0].quotas, strict=True) if quota
        )
        plain = RunOptions(**{field.name: getattr(options, field.name) for field in dataclasses.fields(RunOptions)})
        timeline = Timeline(epoch_rows, options.batch_size, options.epochs)
        return cls(
            collator, tuple(sources), mixture, timeline, plain, mix, isinstance(options, Config) and options.source_ids
        )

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
            SourceRows(index, own, self.sources[index].planned.plan.spans(own, self.key(index)))
            for index, own in self.mixture.locate(rows).items()
        )

    def key(self, source: int) -> int:
        """The key of a source's permutations."""
        return derive(self.options.seed, source) if self.options.shuffle else -1

    def position(self, step: int) -> Position:
        """Where the run stands after `step` steps."""
        step = operator.index(step)
        if not 0 <= step <= len(self.timeline):
            raise IndexError(f"there is no position after {step} steps: the pipeline has {len(self.timeline)}.")
        return self._position(self.timeline.first_step + step, self.timeline.consumed(step))

    def final_identity(self) -> list[Any]:
        """All that decides the rows of every stage, and nothing that only names things."""
        position = self._position(0, self.mixture.stages[-1].start + 1)
        return [position.options, [source.identity for source in position.sources]]

    def resume(self, value: Mapping[str, Any]) -> "Run":
        """The rest of the run after a position."""
        saved = Position.from_json(value)
        if changes := saved.differences(self._position(saved.step, saved.rows)):
            raise PositionError(
                "the position was saved with other data or options, so its rows cannot be found again:\n"
                + "".join(f"  - {change}\n" for change in changes)
                + "Undo these changes, or start the data from the beginning."
            )
        timeline = dataclasses.replace(self.timeline, first_row=saved.rows, first_step=saved.step)
        return dataclasses.replace(self, timeline=timeline)

    def _position(self, step: int, rows: int) -> Position:
        stages = self.mixture.begun(rows)
        drawn = sum(map(any, zip(*(stage.quotas for stage in stages), strict=True)))
        options = {"seed": self.options.seed, "shuffle": self.options.shuffle} | collator_identity(self.collator)
        if drawn > 1:
            shares = (f"{':'.join(map(str, stage.quotas[:drawn]))} rows from row {stage.start}" for stage in stages)
            options["weights"] = ", ".join(shares)
        if self.mix.epoch_rows:
            options["mix.epoch_rows"] = self.mix.epoch_rows
        sources = tuple(
            SourcePosition(
                name=source.name.rsplit("/", 1)[-1][-80:],
                rows=count,
                identity=source.identity,
                encoding=source.encoding,
            )
            for source, count in zip(self.sources[:drawn], self.mixture.consumed(rows), strict=False)
        )
        return Position(step=step, epoch=rows // self.timeline.epoch_rows, rows=rows, options=options, sources=sources)


def _amount(source: Source, by: str) -> int:
    """A source's size in the unit of the weights. A family with no budget of tokens is weighed by examples."""
    counts = source.planned.counts
    examples = counts.examples - counts.dropped
    return counts.used.get("tokens", examples) if by == "tokens" else examples


def _nothing_left(source: Source) -> str:
    if dropped := source.planned.counts.dropped:
        return (
            f"{source.name}: nothing is left to train on, as overflow: {source.rules.overflow} dropped all {dropped:,} "
            f"examples. Raise the collator's budget of {source.table.collator.budget}."
        )
    return f"{source.name}: found no example, expected at least one. Check the source, and any holdout or filter."
