"""How far training has come, in a form that does not depend on hosts, workers or the batch size."""

import json
from dataclasses import dataclass, field
from typing import Any

from oneshape.core.options import NonNegative, Positive

FORMAT = 3


@dataclass(frozen=True, kw_only=True)
class Leg:
    """Rows that were read in a pass before a change, and all that it takes to find them again.

    They are the first `rows` rows of one of the source's earlier plans, or else what `other` read of these examples.

    Attributes:
        selection: What picked the source's examples then. Its `examples` is how many there were.
        limits: The collator's options that said how much a row holds.
        other: A source from which examples have moved to this one, as it was then.
        first: The examples before this one were this source's already.
    """

    selection: dict[str, Any]
    limits: dict[str, Any] = field(default_factory=dict)
    plan: str = ""
    rows: NonNegative = 0
    other: "SourcePosition | None" = None
    first: NonNegative = 0


@dataclass(frozen=True, kw_only=True)
class Cursor:
    """How a source's rows, counted from the start of the run, lie in its passes since the run's last change.

    Attributes:
        slot: With the seed, this picks its order. It stays with a source when others are added, removed or moved.
        limits: The collator's options that say how much a row holds.
        since: Its rows before the change.
        owed: What its share had come to beyond those, in the mixture's fractions of a row.
        first_pass: The pass that it was in.
        offset: The row at which that pass begins, or what the legs have left of it.
        lead: The number of that pass, less that of the epoch.
    """

    slot: NonNegative = 0
    limits: dict[str, Any] = field(default_factory=dict)
    since: NonNegative = 0
    owed: int = 0
    first_pass: NonNegative = 0
    offset: NonNegative = 0
    legs: tuple[Leg, ...] = ()
    lead: int = 0


@dataclass(frozen=True, kw_only=True)
class SourcePosition:
    """One source that training has drawn from.

    Attributes:
        name: For messages, and to tell a source whose examples have changed from a new one.
        rows: Its real rows that have been consumed, over all epochs.
        owed: What its share has come to beyond those.
        quota: Its part of the rows in the latest stage.
        identity: The number and the digest of its examples, the digest of its plan, and the options behind that.
        encoding: What made the examples. It only explains a change: equal examples are all that counts.
        first_key: The hash of its first record, which spares a search for the source that has it now.
    """

    name: str
    rows: NonNegative
    owed: int = 0
    quota: NonNegative
    identity: dict[str, Any]
    encoding: dict[str, Any]
    first_key: str | None = None
    cursor: Cursor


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
class Weighted:
    """A source's weight."""

    name: str
    weight: float


@dataclass(frozen=True, kw_only=True)
class Reweighting:
    """Weights that the training loop has set, from a row on and until the configuration's next stage.

    Attributes:
        weights: Of every source, in the order in which the mixture has them.
        over: A digest of the configuration's weights that they replace. If those change, these no longer hold.
    """

    row: NonNegative
    weights: tuple[Weighted, ...]
    over: str = ""


@dataclass(frozen=True, kw_only=True)
class Position:
    """The real rows that training has consumed, and all that decides which rows those were.

    Attributes:
        mixing: The version of the rule that dealt the rows to the sources.
        step: Batches consumed since the run began, at whatever batch sizes.
        rows: Real rows consumed since the run began. Filler does not count, and skipped rows do.
        epoch_left: The rows of this epoch that are still ahead, of the `epoch_rows` of a whole one.
        options: Those of the whole run, and under `weights` a digest of the stages since the last change.
        removed: These sources go on where they were if they come back.
        waiting: The digests of the sources that are listed but have not been drawn.
        reweightings: The latest that the run has passed, whose row is then the origin, and those that lie ahead.
    """

    format: int = FORMAT
    mixing: Positive
    step: NonNegative
    epoch: NonNegative
    rows: NonNegative
    tokens: NonNegative
    epoch_rows: Positive
    epoch_left: NonNegative
    options: dict[str, Any]
    sources: tuple[SourcePosition, ...]
    origin: Origin | None = None
    skipped: tuple[Skipped, ...] = ()
    removed: tuple[SourcePosition, ...] = ()
    waiting: tuple[str, ...] = ()
    reweightings: tuple[Reweighting, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The position in plain dicts, lists, strings and numbers."""
        return json.loads(json.dumps(self, default=vars))
