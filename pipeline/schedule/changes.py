"""Finds a position's sources among a configuration's, and says in plain figures what has changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from oneshape.collators import Collator
from oneshape.collators.identity import limits_of
from oneshape.core.errors import PositionError
from oneshape.schedule.legs import data_of
from oneshape.schedule.position import SourcePosition
from oneshape.schedule.source import Source

ALWAYS = "always"
"""The kind of a change that needs no permission, since the user has not made it."""
_OWN_STORE = "store"
"""The kind of a change after which a position goes on only from the store on which it was saved."""
_LISTED = 8
_SHOWN_BY_PLAN = ("overflow", "holdout_by", "without", "order")
"""These options count only where they give another plan."""
_FOLLOWING = {
    "without": "other copies of validation examples are left out",
    "order": "its cuts follow the seed",
    "bare": "each piece gets the tokens that open and close its example",
}
"""These follow from the rest of the configuration."""


class Difference(NamedTuple):
    """One change, and the entry of `allow_changes` that lets it pass, if any does."""

    kind: str | None
    text: str


def deciding(identity: Mapping[str, Any]) -> dict[str, Any]:
    """As much of a source's identity as must be equal for its rows to be."""
    return {key: value for key, value in identity.items() if key not in _SHOWN_BY_PLAN}


def match(saved: Sequence[SourcePosition], sources: Sequence[Source]) -> dict[int, int]:
    """For each saved source that is still there, its place. The examples decide; a name only parts equals."""
    found: dict[int, int] = {}

    def pair(key: Callable[[str, dict[str, Any]], Hashable]) -> None:
        free, taken = defaultdict(list), set(found.values())
        for place, source in enumerate(sources):
            if place not in taken:
                free[key(source.short_name, source.identity)].append(place)
        for index, each in enumerate(saved):
            if index not in found and (places := free[key(each.name, each.identity)]):
                found[index] = places.pop(0)

    def rules(identity: dict[str, Any]) -> str:
        return str(sorted((identity | {"plan": None}).items()))

    pair(lambda name, identity: (name, rules(identity)))
    pair(lambda _, identity: rules(identity))
    pair(lambda name, identity: (name, identity["digest"]))
    pair(lambda _, identity: identity["digest"])
    # A source that has grown still begins with the same record, where both sides know theirs.
    free, by_first = set(range(len(sources))) - set(found.values()), defaultdict(list)
    for place in sorted(free):
        by_first[sources[place].table.first_key].append(place)
    for index, each in enumerate(saved):
        if index not in found:
            places = by_first[each.first_key] + by_first[None] if each.first_key else sorted(free)
            likeliest = sorted((at for at in places if at in free), key=lambda at: sources[at].short_name != each.name)
            if (longer := next((at for at in likeliest if sources[at].table.begins_with(data_of(each))), -1)) >= 0:
                found[index] = longer
                free.remove(longer)
    return found


def successors(lost: Mapping[int, SourcePosition], others: Mapping[int, Source]) -> dict[int, int]:
    """For saved sources whose examples are not found, the place of the source that seems to be the same one.

    That is one with the same name or a path in common, one that reads the same files in another way, or any that has
    another tokenizer. It must not pass for a new source.
    """
    known: dict[Hashable, int] = {}
    for place, source in reversed(others.items()):
        names = [source.short_name, *source.name.split(", ")]
        known |= dict.fromkeys([*names, *(f"/{name.rsplit('/', 1)[-1]}" for name in names), source.table.inputs], place)
    tokenizers = {source.table.encoding.get("tokenizer"): place for place, source in others.items()}
    found: dict[int, int] = {}
    for index, entry in lost.items() if others else ():
        table = next(iter(others.values())).table.found(data_of(entry))
        names = [entry.name, *entry.name.split(", ")]
        signs = [*names, *([table.inputs] if table is not None else (f"/{name}" for name in names if name))]
        places = [known[sign] for sign in signs if sign in known]
        places += [place for tokenizer, place in tokenizers.items() if tokenizer != entry.encoding.get("tokenizer")]
        if places := [place for place in places if place not in found.values()]:
            found[index] = places[0]
    return found


def of_options(saved: Mapping[str, Any], now: Mapping[str, Any], collator: Collator) -> list[Difference]:
    """What has changed in the options of the whole run, but for the weights."""
    limits = {f"collator.{name}" for name in limits_of(collator, saved) | limits_of(collator, now)}
    changed = dict(_changed({**saved, "weights": None}, now))
    if changed.keys() & limits:
        changed.pop("budget", None)
    kinds = {**dict.fromkeys(limits, "length"), "mix.epoch_rows": "weights"}
    return [Difference(kinds.get(key), text) for key, text in changed.items()]


def of_source(saved: SourcePosition, source: Source, same_examples: bool) -> list[Difference]:
    """What has changed in a source, but for its plan. `same_examples` also holds where some were appended or moved."""
    name, before, table = source.short_name, data_of(saved), source.table
    then, now = saved.identity, source.identity
    skipped = {"examples", "digest", "plan", *(_SHOWN_BY_PLAN if then["plan"] == now["plan"] else ())}
    skipped |= {"packing"} if then.get("bare") == "concat" else set()
    causes, found = dict(_changed(saved.encoding, table.encoding)), []
    for key, text in (each for each in _changed(then, now) if each[0] not in skipped):
        if key == "holdout_by" and "reading" in causes and same_examples:
            reason = "its holdout went by the whole record, which validation: {holdout_by: record} keeps"
            found.append(_on_own_store(saved, source, reason))
        elif key in _FOLLOWING:
            found.append(Difference(ALWAYS, f"{name}: {_FOLLOWING[key]}"))
        elif key != "holdout_by" or before == table.data:
            found.append(Difference("sources" if key == "take" else None, f"{name}: {text}"))
    if before == table.data:
        return found
    if same_examples:
        change = "grew" if len(table) > before.examples else "changed"
        return [*found, Difference("sources", f"{name}: {change} from {before.examples:,} to {len(table):,} examples")]
    if "reading" in causes and saved.encoding.get("tokenizer") == table.encoding.get("tokenizer"):
        return [_on_own_store(saved, source, "this version of oneshape reads its files otherwise")]
    advice = "" if causes else ". Examples can only be appended or moved; or list new files as a source of their own"
    texts = [f"data was {before} and is now {table.data}{advice}", *causes.values()]
    return found + [Difference(None, f"{name}: {text}") for text in texts]


def _on_own_store(saved: SourcePosition, source: Source, reason: str) -> Difference:
    table = source.table.found(data_of(saved), saved.encoding)
    if table is None or table.encoding["reading"] != saved.encoding["reading"]:
        way_out = (
            f"The store that the run was reading has {data_of(saved)}, and is not in the cache. Set the source's "
            "`path` to a copy of it, or prepare it again with the version that saved the position."
        )
    else:
        line = yaml.safe_dump({"path": table.folder}, width=math.inf, allow_unicode=True).strip()
        way_out = f"To go on with the store that the run was reading, give the source this line:\n      {line}"
    return Difference(_OWN_STORE, f"{source.short_name}: {reason}. {way_out}")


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


def can_be_allowed(differences: Iterable[Difference]) -> bool:
    """Whether some `allow_changes` lets them all pass."""
    return all(kind not in (None, _OWN_STORE) for kind, _ in differences)


def require_allowed(differences: Sequence[Difference], allowed: Collection[str]) -> None:
    """Raises unless `allow_changes` lets every change pass."""
    refused = dict.fromkeys(each for each in differences if each.kind not in (*allowed, ALWAYS))
    if not refused:
        return
    lines = [text for _, text in sorted(refused, key=lambda each: can_be_allowed([each]))]
    lines[_LISTED:] = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    remedy = "Undo these changes, or start the data from the beginning."
    if any(kind == _OWN_STORE for kind, _ in refused):
        remedy = "Follow these steps and undo any other change, or start the data from the beginning."
    elif can_be_allowed(refused):
        kinds = ", ".join(sorted({*allowed, *(kind for kind, _ in refused if kind)}))
        remedy = f"To go on from the position with these changes, set allow_changes: [{kinds}]. Otherwise undo them."
    raise PositionError(
        "the position was saved with other data or options:\n" + "".join(f"  - {line}\n" for line in lines) + remedy
    )


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key in sorted(saved.keys() | now.keys()):
        if saved.get(key) != now.get(key):
            yield key, f"{key} was {saved.get(key, 'the default')} and is now {now.get(key, 'the default')}"
