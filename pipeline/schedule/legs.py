"""Carries a source's pass over a change of its rows or its examples.

A position cannot list what has been seen. It lists legs, each the first rows of a plan that can be built again, and
each planned on what the legs before it left. They are forgotten at the first change after their pass has ended.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from oneshape.collators.identity import limits_of, with_limits
from oneshape.core.errors import PositionError
from oneshape.planning.build import Planned
from oneshape.planning.rest import Stretches, plan_stretches, united, unseen
from oneshape.schedule.position import Cursor, Leg, SourcePosition
from oneshape.schedule.source import Source, whole_plan
from oneshape.schedule.trees import left_of, plan_trees
from oneshape.tables.table import SELECTING, Data, Table

_NOTHING = Stretches(*np.empty((3, 0), np.int64))


def data_of(saved: SourcePosition) -> Data:
    """The examples that a source had."""
    return Data(saved.identity["examples"], saved.identity["digest"])


def with_cursor(source: Source, cursor: Cursor, seed: int, seen: Stretches | None = None) -> Source:
    """The source with a cursor, and with the plan of what its legs leave. `seen` saves working out what they hold."""
    source = replace(source, cursor=cursor, rest=None)
    if not cursor.legs:
        return source
    past = {"legs": [asdict(leg) for leg in cursor.legs], "pass": cursor.first_pass, "key": source.key(seed)}
    recipe = source.rules.recipe(source.table) | source.selection | past
    return replace(source, rest=source.table.kept(recipe, lambda: _rest(source, seen or seen_in_legs(source, seed))))


def seen_in_legs(source: Source, seed: int) -> Stretches:
    """All that the legs of a source's cursor hold."""
    cursor, seen = source.cursor, _NOTHING
    # For each example, the copies of it in the sources that it has taken over from so far.
    copies = np.zeros(len(source.table) if cursor.legs else 0, np.int64)
    later = [*(leg.selection for leg in cursor.legs[1:]), source.selection]
    for index, leg in enumerate(cursor.legs):
        if leg.other:
            if (table := source.table.found(data_of(leg.other), leg.other.encoding)) is None:
                raise PositionError(
                    f"{source.name} has taken over examples of {leg.other.name}, whose store is needed until this pass "
                    "ends and is not in the cache. Run `oneshape prepare` on the configuration that had that source."
                )
            other = as_saved(source, leg.other, seed, table)
            seen = united(seen, _moved(other, seen_since(other, leg.other.rows, seed), source.table, leg, copies))
            continue
        then = _earlier(source, leg.limits, leg.selection)
        then = with_cursor(then, replace(cursor, offset=0, legs=cursor.legs[:index]), seed, seen)
        _require_same(source, (then.rest or then.planned).digest, leg.plan)
        seen = united(seen, *(spans[1:] for _, spans in then.scan(range(leg.rows), source.key(seed))))
        if "bare" in leg.selection and "bare" not in later[index]:
            # From here on, places are counted after the token that opens an example.
            seen = Stretches(seen.example, np.maximum(seen.start - 1, 0), seen.stop - 1)
    return seen


def seen_since(source: Source, rows: int, seed: int) -> Stretches:
    """What a source has given of the pass that holds the last of its first `rows` rows."""
    number = source.last_pass(rows)
    before = seen_in_legs(source, seed) if number == source.cursor.first_pass else _NOTHING
    scanned = source.scan(range(source.rows_of(number).start, rows), source.key(seed))
    return united(before, *(spans[1:] for _, spans in scanned))


def as_saved(source: Source, saved: SourcePosition, seed: int, table: Table | None = None) -> Source:
    """A source as it was when a position was saved. `table` has its examples, if they are not those of `source`."""
    identity = saved.identity
    rules = replace(source.rules, packing=identity["packing"], overflow=identity["overflow"])
    if table is not None or (identity, saved.cursor.limits) != (source.identity, limits_of(source.table.collator)):
        source = replace(source, name=saved.name, table=source.table if table is None else table, rules=rules)
        source = _earlier(source, saved.cursor.limits, {key: identity[key] for key in SELECTING if key in identity})
        _require_same(source, source.planned.digest, identity["plan"])
    return with_cursor(source, saved.cursor, seed)


def current_pass(then: Source, rows: int, max_passes: float | None, epoch: int) -> int:
    """The pass in which a source goes on after so many rows."""
    number = then.last_pass(rows)
    # A pass that has just ended is still the source's if it was this epoch's or the last, so what is new joins it.
    is_over = rows == then.rows_of(number).stop and number < epoch + then.cursor.lead and number + 1 != max_passes
    return number + is_over


def carried_over(then: Source, saved: SourcePosition, now: Source, epoch: int, moves: tuple[Leg, ...]) -> Cursor:
    """The cursor with which a source goes on, after it has given the saved rows as it was `then`.

    `moves` has the legs for what other sources have read of its examples.
    """
    cursor, rows, limits = then.cursor, saved.rows, limits_of(now.table.collator)
    number = current_pass(then, rows, now.max_passes, epoch)
    legs, start = cursor.legs if number == cursor.first_pass else (), then.rows_of(number).start
    if then.table.data != now.table.data:
        # Its examples stand in another store, so what it has read comes back as that of any other source does.
        legs, start = (), rows
    elif rows > start and (moves or (then.selection, cursor.limits) != (now.selection, limits)):
        planned = then.rest if legs and then.rest else then.planned
        selection = {"examples": len(then.table)} | then.selection
        leg = Leg(selection=selection, limits=cursor.limits, plan=planned.digest, rows=rows - start)
        legs, start = (*legs, leg), rows
    cursor = replace(cursor, limits=limits, since=rows, owed=saved.owed, offset=start, legs=legs + moves)
    return replace(cursor, first_pass=number, lead=number - epoch)


def _moved(other: Source, seen: Stretches, table: Table, leg: Leg, copies: np.ndarray) -> Stretches:
    """What another source has read, in terms of a table's examples. Its copies of each record are added to `copies`.

    The copies of a record cannot be told apart, so those of the other sources stand for the table's own in turn.
    """
    theirs, ours = other.table.keys(), table.keys()[leg.first : leg.selection["examples"]]
    their_order, our_order = np.argsort(theirs, kind="stable"), np.argsort(ours, kind="stable")
    keys, places, theirs = theirs[seen.example], np.argsort(their_order)[seen.example], theirs[their_order]
    low, high = (np.searchsorted(ours[our_order], keys, side) for side in ("left", "right"))
    here, examples = low < high, leg.first + our_order
    turns = (places - np.searchsorted(theirs, keys))[here] + copies[examples[low[here]]]
    copies[leg.first : leg.first + len(ours)] += np.searchsorted(theirs, ours, "right") - np.searchsorted(theirs, ours)
    return Stretches(examples[low[here] + turns % (high - low)[here]], seen.start[here], seen.stop[here])


def _earlier(source: Source, limits: dict[str, Any], selection: dict[str, Any]) -> Source:
    table = source.table.for_rows_of(with_limits(source.table.collator, limits))
    selection = {key: value for key, value in selection.items() if (key, value) != ("examples", len(table))}
    rules = source.rules
    if "bare" in selection:
        table, rules = table.bare(), replace(rules, packing=selection["bare"])
    return replace(source, table=table, rules=rules, selection=selection, planned=whole_plan(table, rules, selection))


def _rest(source: Source, seen: Stretches) -> Planned:
    """An example that is never cut is done once it has been seen, even if truncation would now keep more of it."""
    table, rules, members = source.table, source.rules, source.members()
    members = np.arange(len(table)) if members is None else members
    if table.are_trees(members).any():
        left = left_of(table, members, seen, rules.cuts)
        return plan_trees(table, left, rules.overflow_rule(table), rules.packing, rules.shuffle)
    if not rules.cuts:
        return rules.plan(table, np.setdiff1d(members, seen.example))
    rule, lengths = rules.overflow_rule(table), np.zeros(len(table), np.int64)
    items, _ = rule.apply(table.sizes(list(rule.budget))[members], members, cut=False)
    lengths[items.all_codes()] = items.sizes[:, 0]
    return plan_stretches(unseen(lengths, seen), rule, rules.packing, rules.shuffle, source.selection.get("order", 0))


def _require_same(source: Source, found: str, saved: str) -> None:
    if found != saved:
        raise PositionError(
            f"{source.name}: its plan was {saved} and is now {found} under the same options, so the rows that have "
            "been trained on cannot be found again. Undo the change, or start the data from the beginning."
        )
