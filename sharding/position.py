"""How far training has come, in a form that does not depend on hosts, workers or the batch size."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oneshape.collators.errors import ConfigError, PositionError
from oneshape.collators.options import NonNegative, build

FORMAT = 1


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


@dataclass(frozen=True, kw_only=True)
class Position:
    """The real rows that training has consumed, and all that decides which rows those were."""

    format: int = FORMAT
    step: NonNegative
    """Batches consumed since the run began, at whatever batch sizes."""
    epoch: NonNegative
    rows: NonNegative
    """Real rows consumed since the run began. Filler does not count."""
    options: dict[str, Any]
    sources: tuple[SourcePosition, ...]

    def to_json(self) -> dict[str, Any]:
        """The position in plain dicts, lists, strings and numbers."""
        return dataclasses.asdict(self) | {"sources": [dataclasses.asdict(source) for source in self.sources]}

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

    def differences(self, current: "Position") -> list[str]:
        """What has changed between this saved position and the same place in the current pipeline."""
        changes = _changed(self.options, current.options, "")
        if len(self.sources) != len(current.sources):
            before, now = ([source.name for source in position.sources] for position in (self, current))
            return [*changes, f"the sources in use were {before} and are now {now}"]
        plans = []
        for saved, source in zip(self.sources, current.sources, strict=True):
            prefix = f"{source.name}: "
            changes += _changed({**saved.identity, "plan": None}, {**source.identity, "plan": None}, prefix)
            plans += _changed({"plan": saved.identity.get("plan")}, {"plan": source.identity["plan"]}, prefix)
            if saved.identity.get("data") != source.identity["data"]:
                changes += _changed(saved.encoding, source.encoding, prefix)
        # The plan follows from everything else, so it is only worth a mention where nothing else has changed.
        return list(dict.fromkeys(changes)) or plans


def _changed(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str) -> list[str]:
    return [
        f"{prefix}{key} was {saved.get(key, 'the default')} and is now {current.get(key, 'the default')}"
        for key in sorted(saved.keys() | current.keys())
        if saved.get(key) != current.get(key)
    ]
