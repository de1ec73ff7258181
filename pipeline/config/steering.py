"""The keys that say how a run unfolds: its mixture, its stages and what it skips."""

import decimal
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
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
_RAMP_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class SkipConfig:
    """Leaves out some batches, whose rows count as read.

    Args:
        step: The step that gets the batch after them.
        batches: How many, of the size in use at that step.
    """

    step: NonNegative
    batches: Positive


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """New weights from some point of the run on. All stages have `start_row`, or all have `start_tokens`.

    Args:
        start_row: The rows since the start of the run. Skipped rows count, and filler does not.
        start_tokens: The tokens since the start of the run, counted as for `max_tokens`.
        weights: The new weights, by the names of sources.
        only: Whether the sources that are not named get the weight 0, or keep theirs.
        ramp: The shares move to the new ones over so many rows or tokens, in up to 100 equal steps.
    """

    start_row: Positive | None = None
    start_tokens: TokenCount | None = None
    weights: dict[str, Weight]
    only: bool = False
    ramp: TokenCount | None = None


@dataclass(frozen=True, kw_only=True)
class MixConfig:
    """How several sources are mixed.

    Args:
        by: Whether the weights count `tokens` or `examples`.
        temperature: Each weight, or else each source's size, is raised to the power of one over this. A higher one
            evens the shares out.
        epoch_rows: The rows of an epoch. By default, as many as the sources of the first stage have together.
        schedule: A list of stages.
    """

    by: Literal["tokens", "examples"] = "tokens"
    temperature: Annotated[float, Between(0.1, 1000)] = 1
    epoch_rows: Positive | None = None
    schedule: tuple[StageConfig, ...] = ()

    @property
    def in_tokens(self) -> bool:
        """Whether the schedule counts tokens rather than rows."""
        return bool(self.schedule) and self.schedule[0].start_tokens is not None

    def tempered(self, weights: Sequence[float | None], sizes: Sequence[int]) -> Sequence[float | None]:
        """The weights under the temperature. Decimal arithmetic gives every host the same digits."""
        if self.temperature == 1:
            return weights
        given = [size if weight is None else weight for weight, size in zip(weights, sizes, strict=True)]
        exact, most = decimal.Context(prec=15), Decimal(str(max(given, default=0) or 1))
        power = exact.divide(1, Decimal(str(self.temperature)))
        return [float(exact.power(exact.divide(Decimal(str(weight)), most), power)) for weight in given]

    def is_within_ramp(self, start: float) -> bool:
        """Whether one of `stages` is a later step of a ramp."""
        ramps = ((stage.start_row or stage.start_tokens or 0, stage.ramp or 0) for stage in self.schedule)
        return any(first < start < first + length for first, length in ramps)

    def stages(self, labels: list[str], weights: list[float | None]) -> Stages:
        """The stages of sources that have these names and begin with these weights. Each step of a ramp is one."""
        key, unit = ("start_tokens", "token") if self.in_tokens else ("start_row", "row")
        stages: Stages = [(0, weights)]
        for index, stage in enumerate(self.schedule):
            place, start = f"mix.schedule[{index}]", getattr(stage, key)
            if (stage.start_row is None) == (stage.start_tokens is None):
                raise ConfigError(f"{place}: expected either start_row or start_tokens. Give exactly one of them.")
            if start is None:
                raise ConfigError(f"{place}: expected {key}, as in the first stage. A schedule counts in one unit.")
            follows_ramp = index and self.schedule[index - 1].ramp
            if start < stages[-1][0] or (start == stages[-1][0] and not follows_ramp):
                least = "the end of the ramp before it or later, which is" if follows_ramp else "more than"
                raise ConfigError(f"{place}.{key}: found {start:.0f}, expected {least} {stages[-1][0]:.0f}.")
            before = stages.pop()[1] if start == stages[-1][0] else stages[-1][1]
            after = reweighted(labels, before, stage.weights, stage.only, f"{place}.weights")
            if stage.ramp:
                stages += _ramp(before, after, start, int(stage.ramp), place)
            stages.append((start + int(stage.ramp or 0), after))
        for start, each in stages:
            require_weights(labels, each, f" from {unit} {start:.0f} on" if start or not any(each) else "")
        return stages


def reweighted(
    labels: list[str], before: Sequence[float | None], weights: Mapping[str, float], only: bool, place: str
) -> list[float | None]:
    """The weight of every source, once some have been given new ones by name."""
    named = {shown(label): weight for label, weight in weights.items()}
    for label in named:
        if labels.count(label) != 1:
            found = "several sources are" if label in labels else "no source is"
            raise ConfigError(f"{place}: {found} named {label!r}. {suggest(label, labels)}")
    return [named.get(label, 0 if only else weight) for label, weight in zip(labels, before, strict=True)]


def require_weights(labels: list[str], weights: list[float | None], when: str) -> None:
    """Raises unless these say how the sources are mixed."""
    if all(weight == 0 for weight in weights):
        raise ConfigError(f"every weight is 0{when}. Give some source a weight above 0.")
    if None in weights and any(weights):
        raise ConfigError(
            f"{labels[weights.index(None)]} has no weight{when}, but other sources have one. Give every source a "
            "weight; or give none, to mix them by their sizes."
        )


def _ramp(
    before: Sequence[float | None], after: Sequence[float | None], start: float, length: int, place: str
) -> Stages:
    """Each step has the shares of its middle, so the sources get what a straight line would give them."""
    if None in (*before, *after) or not (any(before) and any(after)):
        raise ConfigError(f"{place}.ramp: expected a weight for every source, before this stage and in it. Give those.")
    first, last = ([(each or 0) / math.fsum(filter(None, own)) for each in own] for own in (before, after))
    edges = sorted({length * step // _RAMP_STEPS for step in range(_RAMP_STEPS + 1)})
    return [
        (
            start + low,
            [one + (other - one) * (low + high) / (2 * length) for one, other in zip(first, last, strict=True)],
        )
        for low, high in itertools.pairwise(edges)
    ]
