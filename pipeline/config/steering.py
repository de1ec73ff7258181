"""The keys that say how a run unfolds: its mixture, its stages and what it skips."""

from dataclasses import dataclass
from typing import Annotated, Literal

from oneshape.core.errors import ConfigError, suggest
from oneshape.core.options import Between, NonNegative, Positive
from oneshape.fs.storage import shown

Weight = Annotated[float, Between(0)]
TokenCount = Annotated[float, Between(1, 2**53)]
"""A float, so that it can be written as 2e12."""
Change = Literal["length", "weights", "sources"]
EpochEnd = Literal["pad", "continue"]

Stages = list[tuple[float, list[float | None]]]
"""Where each stage starts, in the unit of the schedule, and the weight of every source in it."""


@dataclass(frozen=True, kw_only=True)
class SkipConfig:
    """Leaves out `batches` batches, so that `step` gets the one after them."""

    step: NonNegative
    batches: Positive


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """New weights from a row or a token of the run on. A source that is not named keeps its weight, unless `only`."""

    start_row: Positive | None = None
    start_tokens: TokenCount | None = None
    weights: dict[str, Weight]
    only: bool = False


@dataclass(frozen=True, kw_only=True)
class MixConfig:
    """How several sources are mixed."""

    by: Literal["tokens", "examples"] = "tokens"
    epoch_rows: Positive | None = None
    schedule: tuple[StageConfig, ...] = ()

    @property
    def in_tokens(self) -> bool:
        """Whether the schedule counts tokens rather than rows."""
        return bool(self.schedule) and self.schedule[0].start_tokens is not None

    def stages(self, labels: list[str], weights: list[float | None]) -> Stages:
        """The stages of sources that have these names and begin with these weights."""
        key, unit = ("start_tokens", "token") if self.in_tokens else ("start_row", "row")
        stages: Stages = [(0, weights)]
        for index, stage in enumerate(self.schedule):
            place, start = f"mix.schedule[{index}]", getattr(stage, key)
            if (stage.start_row is None) == (stage.start_tokens is None):
                raise ConfigError(f"{place}: expected either start_row or start_tokens. Give exactly one of them.")
            if start is None:
                raise ConfigError(f"{place}: expected {key}, as in the first stage. A schedule counts in one unit.")
            if start <= stages[-1][0]:
                raise ConfigError(f"{place}.{key}: found {start:.0f}, expected more than {stages[-1][0]:.0f}.")
            named = {shown(label): weight for label, weight in stage.weights.items()}
            for label in named:
                if labels.count(label) != 1:
                    found = "several sources are" if label in labels else "no source is"
                    raise ConfigError(f"{place}.weights: {found} named {label!r}. {suggest(label, labels)}")
            kept = zip(labels, stages[-1][1], strict=True)
            stages.append((start, [named.get(label, 0 if stage.only else weight) for label, weight in kept]))
        for start, each in stages:
            if all(weight == 0 for weight in each):
                raise ConfigError(f"every weight is 0 from {unit} {start:.0f} on. Give some source a weight above 0.")
            if None in each and any(each):
                when = f" from {unit} {start:.0f} on" if start else ""
                raise ConfigError(
                    f"{labels[each.index(None)]} has no weight{when}, but other sources have one. Give every source a "
                    "weight; or give none, to mix them by their sizes."
                )
        return stages
