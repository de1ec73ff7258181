"""Upgrades what earlier releases stored, in memory. No other module knows of them.

Positions of format 1 and 2, and manifests with no `reading` in their recipe, are those of version 0.1.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from oneshape.collators.identity import limits_of
from oneshape.config import SourceConfig
from oneshape.core.errors import ConfigError, OneshapeError, PositionError
from oneshape.core.options import build
from oneshape.schedule.changes import match
from oneshape.schedule.legs import as_saved
from oneshape.schedule.position import FORMAT, Position
from oneshape.schedule.schedule import Schedule, weights_option
from oneshape.tables.table import brief

_VERSIONS = ("version", "media_version")
"""Each encoder had a version of its own, which was never raised."""


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """A store's manifest as this version would have written it for the same examples."""
    recipe = stored["recipe"]
    if "reading" in recipe:
        return stored
    # A key that is now at its default is not listed.
    defaults = vars(SourceConfig(path=""))
    options = {key: value for key, value in recipe["options"].items() if value != defaults.get(key, ...)}
    encoder = {key: value for key, value in recipe["encoder"].items() if key not in _VERSIONS}
    return stored | {
        "recipe": recipe | {"reading": 1, "encoder": encoder, "options": options},
        # The notes were those of another reading, whose warnings a run that goes on has seen.
        "shards": [shard | {"notes": {}} for shard in stored["shards"]],
        # A store that was made for rows of one size held its examples as the encoder gave them.
        "converted": not isinstance((recipe["collator"] or {}).get("budget"), dict),
        "plans_omit": {"planning": 1},
    }


def position(value: Mapping[str, Any], schedule: Schedule) -> Position:
    """Reads a position of any format. What an old one does not say is worked out from the run that is to resume it."""
    found = value.get("format") if isinstance(value, Mapping) else None
    if isinstance(found, int) and found > FORMAT:
        raise PositionError(f"the position has format {found}, but this version reads {FORMAT}. Upgrade oneshape.")
    try:
        if found not in (1, 2):
            return build(Position, value, "position")
        upgraded = build(Position, _in_format_3(value, schedule), "position")
    except ConfigError as error:
        raise PositionError(f"this is not what a loader's state_dict() returned. {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise PositionError(f"this is not what a loader's state_dict() returned: {error!r}.") from None
    return upgraded if value.get("steering") else _with_totals(upgraded, _stages(value)[0][1], schedule)


def _in_format_3(value: Mapping[str, Any], schedule: Schedule) -> dict[str, Any]:
    steering = value.get("steering") or {"tokens": 0, "epoch_rows": 1, "epoch_left": 1, "removed": [], "waiting": []}
    stages, limits = _stages(value), limits_of(schedule.collator, value["options"])
    entries = enumerate(zip(value["sources"], stages[-1][1], strict=True))
    # `llama` cut on the right by default, and BERT's pieces had no tokens of their own round them.
    side = {
        key: side for key, side in schedule.identity.items() if (key, side) == ("collator.truncation_side", "right")
    }
    framed = bool((objective := schedule.collator.needs.objective) and objective.frame)
    return {
        **{key: value[key] for key in ("step", "epoch", "rows")},
        **steering,
        "mixing": 1,
        "options": side | value["options"] | weights_option(stages),
        "sources": [
            _source(entry, quota, {"slot": slot, "limits": limits}, framed) for slot, (entry, quota) in entries
        ],
        "removed": [_source(entry, 0, {}, framed) for entry in steering["removed"]],
        "waiting": [_data(text)["digest"] for text in steering["waiting"]],
    }


def _stages(value: Mapping[str, Any]) -> list[tuple[int, list[int]]]:
    """They were spelled as `3:1 rows from row 0, 1:1 rows from row 20`, and not at all for one source."""
    stages = (
        stage.split(" rows from row ") for stage in value["options"].get("weights", "1 rows from row 0").split(", ")
    )
    return [(int(start), [int(part) for part in parts.split(":")]) for parts, start in stages]


def _data(text: str) -> dict[str, Any]:
    count, digest = text.removesuffix(")").split(" examples (")
    return {"examples": int(count), "digest": digest}


def _source(entry: Mapping[str, Any], quota: int, first_cursor: dict[str, Any], framed: bool) -> dict[str, Any]:
    identity, cursor = dict(entry["identity"]), entry.get("course") or first_cursor
    identity |= {"bare": identity["packing"]} if framed and identity["overflow"] == "split" else {}
    # These could not change, so a leg did not repeat them.
    lasting = {key: identity[key] for key in ("holdout", "split", "bare") if key in identity}
    legs = [
        {
            **{key: leg[key] for key in ("limits", "plan", "rows")},
            "selection": lasting | {key: leg[key] for key in ("examples", "take") if leg[key] is not None},
        }
        for leg in cursor.get("legs", ())
    ]
    encoding = {key: value for key, value in entry["encoding"].items() if key not in _VERSIONS}
    return {
        "name": entry["name"],
        "rows": entry["rows"],
        "quota": quota,
        "identity": _data(identity.pop("data")) | identity,
        "encoding": brief(encoding) | ({"reading": 1} if entry["encoding"] else {}),
        "cursor": cursor | {"legs": legs},
    }


def _with_totals(saved: Position, first_quotas: list[int], schedule: Schedule) -> Position:
    """Format 1 counts no tokens and no rows of its epoch. A removed source has full rows, and none in the epoch."""
    then = {}
    for index, place in match(saved.sources, schedule.listed).items():
        # Whatever keeps a source from resuming is said when the position is compared with the run.
        with suppress(OneshapeError):
            then[index] = as_saved(schedule.listed[place], saved.sources[index], schedule.options.seed)
    full = saved.options["budget"].get("tokens", 0)
    tokens = sum(then[i].tokens(each.rows) if i in then else each.rows * full for i, each in enumerate(saved.sources))
    if whole := saved.options.get("mix.epoch_rows"):
        return replace(saved, tokens=tokens, epoch_rows=whole, epoch_left=whole - saved.rows % whole)
    whole = sum(len(source) for index, source in then.items() if first_quotas[index]) or 1
    left = (saved.epoch + 1) * whole - sum(saved.sources[index].rows for index in then)
    return replace(saved, tokens=tokens, epoch_rows=whole, epoch_left=min(max(left, 1), whole))
