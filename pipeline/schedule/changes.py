"""Finds a position's sources among a configuration's, and says in plain figures what has changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oneshape.collators.identity import limits_of
from oneshape.config.steering import Change
from oneshape.core.errors import PositionError
from oneshape.schedule.mixture import Stage
from oneshape.schedule.position import SourcePosition
from oneshape.schedule.source import Source
from oneshape.tables.appended import example_count

_LISTED = 8


class Difference(NamedTuple):
    """One change, and the entry of `allow_changes` that lets it pass, if any does."""

    kind: Change | None
    text: str


def short_name(source: Source) -> str:
    """What a position calls a source."""
    return source.name.rsplit("/", 1)[-1][-80:]


def match(saved: Sequence[SourcePosition], sources: Sequence[Source]) -> dict[int, int]:
    """For each saved source that is still there, its place. The data decides; a name only parts equals."""
    found: dict[int, int] = {}

    def pair(key: Callable[[str, dict[str, Any]], Hashable]) -> None:
        free, taken = defaultdict(list), set(found.values())
        for place, source in enumerate(sources):
            if place not in taken:
                free[key(short_name(source), source.identity)].append(place)
        for index, each in enumerate(saved):
            if index not in found and (places := free[key(each.name, each.identity)]):
                found[index] = places.pop(0)

    def rules(identity: dict[str, Any]) -> str:
        return str(sorted((identity | {"plan": None}).items()))

    pair(lambda name, identity: (name, rules(identity)))
    pair(lambda _, identity: rules(identity))
    pair(lambda name, identity: (name, identity.get("data")))
    pair(lambda _, identity: identity.get("data"))
    free = sorted(set(range(len(sources))) - set(found.values()))
    for index, each in enumerate(saved):
        if index not in found:
            likeliest = sorted(free, key=lambda place: short_name(sources[place]) != each.name)
            longer = next((at for at in likeliest if sources[at].table.begins_with(each.identity["data"])), None)
            if longer is not None:
                found[index] = longer
                free.remove(longer)
    return found


def of_options(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[Difference]:
    """What has changed in the options of the whole run, but for the weights."""
    limits = {f"collator.{name}" for name in limits_of(saved) | limits_of(now)}
    changed = dict(_changed({**saved, "weights": None}, now))
    if changed.keys() & limits:
        changed.pop("budget", None)
    kinds: dict[str, Change] = {**dict.fromkeys(limits, "length"), "mix.epoch_rows": "weights"}
    return [Difference(kinds.get(key), text) for key, text in changed.items()]


def of_source(saved: SourcePosition, source: Source, same_data: bool) -> list[Difference]:
    """What has changed in a source, but for its plan. `same_data` also holds where examples were appended."""
    name, now, found = short_name(source), source.identity, []
    for key, text in _changed(saved.identity | {"plan": None}, now | {"plan": None}):
        if key != "data":
            found.append(Difference("sources" if key == "take" else None, f"{name}: {text}"))
        elif same_data:
            before = example_count(saved.identity["data"])
            found.append(Difference("sources", f"{name}: grew from {before:,} to {len(source.table):,} examples"))
        else:
            causes = [Difference(None, f"{name}: {cause}") for _, cause in _changed(saved.encoding, source.encoding)]
            advice = "" if causes else ". Examples can only be appended; or list new files as a source of their own"
            found += [Difference(None, f"{name}: {text}{advice}"), *causes]
    return found


def of_shares(names: Sequence[str], saved: Sequence[int], now: Sequence[int], when: str = "") -> list[Difference]:
    """The sources whose share of the rows differs between two sets of quotas, by more than their rounding."""
    before, after = ([part / total for part in parts] for parts, total in ((q, sum(q) or 1) for q in (saved, now)))
    shares = zip(names, before, after, strict=True)
    moved = [
        (name, one, other) for name, one, other in shares if not math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-8)
    ]
    return [
        Difference("weights", f"{name}: its weight gave it {one:.2%} of the rows{when}, and now gives it {other:.2%}")
        for name, one, other in sorted(moved, key=lambda each: -abs(each[1] - each[2]))
    ]


def of_stages(names: Sequence[str], saved: Sequence[Stage], now: Sequence[Stage]) -> list[Difference]:
    """The first difference in shares between two lists of stages that begin at the same row."""
    for row in sorted({stage.start for stage in (*saved, *now)}):
        before, after = ([parts for start, parts in stages if start <= row][-1] for stages in (saved, now))
        if found := of_shares(names, before, after, f" from row {row:,}"):
            return found
    return []


def require_allowed(differences: Sequence[Difference], allowed: Collection[Change]) -> None:
    """Raises unless `allow_changes` lets every change pass."""
    refused = sorted(dict.fromkeys(d for d in differences if d.kind not in allowed), key=lambda d: d.kind is not None)
    if not refused:
        return
    lines = [text for _, text in refused[:_LISTED]] + [f"and {len(refused) - _LISTED:,} more"] * (
        len(refused) > _LISTED
    )
    remedy = "Undo these changes, or start the data from the beginning."
    if all(kind for kind, _ in refused):
        kinds = ", ".join(sorted({*allowed, *(kind for kind, _ in refused if kind)}))
        remedy = f"To go on from the position with these changes, set allow_changes: [{kinds}]. Otherwise undo them."
    raise PositionError(
        "the position was saved with other data or options:\n" + "".join(f"  - {line}\n" for line in lines) + remedy
    )


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key in sorted(saved.keys() | now.keys()):
        if saved.get(key) != now.get(key):
            yield key, f"{key} was {saved.get(key, 'the default')} and is now {now.get(key, 'the default')}"
