"""How far training has come, in a form that does not depend on hosts, workers or the batch size."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oneshape.core.errors import ConfigError, PositionError
from oneshape.core.options import NonNegative, Positive, build

FORMAT = 2
"""Only a position with `steering` has this format. Any other has format 1."""


@dataclass(frozen=True, kw_only=True)
class Leg:
    """The first `rows` rows of a plan that a change replaced in the middle of a pass, and all that rebuilds it."""

    limits: dict[str, Any]
    """The collator's options that said how much a row holds."""
    examples: NonNegative
    """How many the source had, before any were appended."""
    take: int | float | None
    plan: str
    rows: NonNegative


@dataclass(frozen=True, kw_only=True)
class Course:
    """How a source's rows, counted from the start of the run, lie in its passes since the run's last change."""

    slot: NonNegative = 0
    """With the seed, this picks its order. It stays with a source when others are added, removed or moved."""
    limits: dict[str, Any] = field(default_factory=dict)
    since: NonNegative = 0
    """Its rows before the change."""
    first_pass: NonNegative = 0
    offset: NonNegative = 0
    """The row at which `first_pass` begins, or what the legs have left of it."""
    legs: tuple[Leg, ...] = ()
    lead: int = 0
    """The number of the pass that it was in at the change, less that of the epoch."""


@dataclass(frozen=True, kw_only=True)
class SourcePosition:
    """One source that training has drawn from."""

    name: str
    """For messages only: a source may be moved or renamed."""
    rows: NonNegative
    """Its real rows that have been consumed, over all epochs."""
    identity: dict[str, Any]
    """Fingerprints of its data and its plan, and the options behind them."""
    encoding: dict[str, Any]
    """The tokenizer and the options that made the data. They only explain a change: equal data is all that counts."""
    course: Course | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The place of the run's last change, from which its mixture and its epochs are laid out."""

    rows: NonNegative
    tokens: NonNegative
    epoch: NonNegative
    epoch_stop: NonNegative
    """The first row of the next epoch."""


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """An entry of `skip` that the run has passed, with the rows that it left out."""

    step: NonNegative
    batches: Positive
    first_row: NonNegative
    stop_row: NonNegative


@dataclass(frozen=True, kw_only=True)
class Steering:
    """What a run needs in order to go on after changes and skips, or to be changed."""

    tokens: NonNegative
    epoch_rows: Positive
    epoch_left: NonNegative
    """The rows of this epoch that are still ahead."""
    origin: Origin | None
    skipped: tuple[Skipped, ...]
    removed: tuple[SourcePosition, ...]
    """These go on where they were if they come back."""
    waiting: tuple[str, ...]
    """The data of the sources that are listed but have not been drawn."""


@dataclass(frozen=True, kw_only=True)
class Position:
    """The real rows that training has consumed, and all that decides which rows those were."""

    format: int = 1
    step: NonNegative
    """Batches consumed since the run began, at whatever batch sizes."""
    epoch: NonNegative
    rows: NonNegative
    """Real rows consumed since the run began. Filler does not count, and skipped rows do."""
    options: dict[str, Any]
    sources: tuple[SourcePosition, ...]
    steering: Steering | None = None

    def to_json(self) -> dict[str, Any]:
        """The position in plain dicts, lists, strings and numbers."""
        return dataclasses.asdict(self, dict_factory=_plain)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Position":
        """Reads what `to_json` gave."""
        found = value.get("format") if isinstance(value, Mapping) else None
        if isinstance(found, int) and found > FORMAT:
            raise PositionError(f"the position has format {found}, but this version reads {FORMAT}. Upgrade oneshape.")
        try:
            return build(cls, value, "position")
        except ConfigError as error:
            raise PositionError(f"this is not what a loader's state_dict() returned. {error}") from None


def _plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Format 1 lacks the keys that format 2 added."""
    present = ((key, value) for key, value in fields if value is not None or key not in ("course", "steering"))
    return {key: list(value) if isinstance(value, tuple) else value for key, value in present}
