"""Finds a position's sources among a configuration's, and says in plain figures what has changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from oneshape.collators import Collator
from oneshape.collators.identity import limits_of
from oneshape.core.errors import PositionError
from oneshape.prepare.stores import READING
from oneshape.schedule.legs import data_of
from oneshape.schedule.position import SourcePosition
from oneshape.schedule.source import Source
from oneshape.selection.marks import size_of
from oneshape.selection.members import MARKED
from oneshape.tables.table import Data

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
    lost, taken = {index: each for index, each in enumerate(saved) if index not in found}, set(found.values())
    return found | _grown(lost, {place: each for place, each in enumerate(sources) if place not in taken})


def _grown(lost: Mapping[int, SourcePosition], others: Mapping[int, Source]) -> dict[int, int]:
    """For saved sources that have had examples appended, their places. These have the same name or first record."""
    if not others:
        return {}
    groups: dict[Hashable, dict[Data, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, entry in lost.items():
        table = None if entry.first_key else next(iter(others.values())).table.found(data_of(entry))
        for sign in (("name", entry.name), entry.first_key if table is None else table.first_key):
            groups[sign][data_of(entry)].append(index)
    counts = {sign: sorted({data.examples for data in group}) for sign, group in groups.items()}
    found: dict[int, int] = {}
    free = dict(others)
    for by_name in (True, False):
        for place, source in list(free.items()):
            signs = [("name", source.short_name)] if by_name else [source.table.first_key, None]
            heads = ((sign, data) for sign in signs if sign in groups for data in source.table.beginnings(counts[sign]))
            indices = (index for sign, data in heads for index in groups[sign].get(data, ()) if index not in found)
            if len(found) < len(lost) and (first := next(indices, None)) is not None:
                found[first] = place
                del free[place]
    return found


def successors(lost: Mapping[int, SourcePosition], others: Mapping[int, Source]) -> dict[int, int]:
    """For saved sources whose examples are not found, the place of the source that seems to be the same one.

    That is one with the same name or a path in common, one that reads the same files in another way, or any that has
    another tokenizer. It must not pass for a new source.
    """
    known: dict[Hashable, int] = {}
    for place, source in reversed([*others.items()]):
        names = [source.name, source.short_name, *source.name.split(", ")]
        known |= dict.fromkeys([*names, *map(_ending, names), source.table.inputs], place)
    tokenizers = {str(source.table.encoding.get("tokenizer")): place for place, source in others.items()}
    heirs: dict[int, int] = {}
    for index, entry in lost.items() if others else ():
        names = [entry.name, *entry.name.split(", ")]
        signs: list[Hashable] = [*names]
        is_current = entry.encoding.get("reading") == READING
        if (earlier := next(iter(others.values())).table.found(data_of(entry))) is not None:
            signs += [earlier.inputs, *([] if is_current else earlier.made_for.split(", "))]
        else:
            # Nothing but a name is left to go by, and the files may lie in another folder.
            signs += [_ending(name) for name in names if not (is_current and "/" in name)]
        places = [known[sign] for sign in signs if sign in known]
        places += [at for tokenizer, at in tokenizers.items() if tokenizer != str(entry.encoding.get("tokenizer"))]
        if places := [place for place in places if place not in heirs]:
            heirs[places[0]] = index
    return {index: place for place, index in heirs.items()}


def _ending(name: str) -> tuple[str]:
    return (name.rsplit("/", 1)[-1][-32:],)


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
        elif key in MARKED:
            was, is_now = (size_of(identity.get(key)) for identity in (then, now))
            change = f"{is_now:,}" if was != is_now else "others"
            found.append(Difference("sources", f"{name}: {key} left out {was:,} examples, and now leaves out {change}"))
        elif key != "holdout_by" or before == table.data:
            found.append(Difference("sources" if key in ("take", "attach") else None, f"{name}: {text}"))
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
        # A schedule or a split may call it by its paths.
        keys = {"path": table.folder} | ({} if source.is_named else {"name": source.name})
        lines = yaml.safe_dump(keys, width=math.inf, allow_unicode=True, sort_keys=False).splitlines()
        way_out = "To go on with the store that the run was reading, give the source "
        way_out += "\n      ".join(["this line:" if source.is_named else "these lines:", *lines])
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
    # No step is left out, so that one round of edits is enough.
    steps = [text for kind, text in refused if kind == _OWN_STORE]
    lines = [text for kind, text in sorted(refused, key=lambda each: can_be_allowed([each])) if kind != _OWN_STORE]
    lines[_LISTED:] = [f"and {len(lines) - _LISTED:,} more"] if len(lines) > _LISTED else []
    lines[:0] = steps
    remedy = "Undo these changes, or start the data from the beginning."
    if steps:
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
