"""Carries a source's pass over a change of its rows or its examples.

A position cannot list what has been seen. It lists legs, each the first rows of a plan that can be built again, and
each planned on what the legs before it left. They are forgotten at the first change after their pass has ended.
"""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from oneshape.collators.identity import with_limits
from oneshape.core.errors import PositionError
from oneshape.planning.build import Planned
from oneshape.planning.rest import Stretches, plan_stretches, unseen
from oneshape.schedule.position import Course, Leg, SourcePosition
from oneshape.schedule.source import Source, whole_plan
from oneshape.tables.appended import example_count


def on_course(source: Source, course: Course, seed: int, seen: Stretches | None = None) -> Source:
    """The source with a course, and with the plan of what its legs leave. `seen` saves working out what they hold."""
    source = replace(source, course=course, rest=None)
    if not course.legs:
        return source
    past = {"legs": [asdict(leg) for leg in course.legs], "pass": course.first_pass, "key": source.key(seed)}
    recipe = source.rules.recipe(source.table) | source.options | past
    return replace(source, rest=source.table.kept(recipe, lambda: _rest(source, seen or seen_in_legs(source, seed))))


def seen_in_legs(source: Source, seed: int) -> Stretches:
    """All that the legs of a source's course hold."""
    course, seen = source.course, Stretches(*np.empty((3, 0), np.int64))
    for index, leg in enumerate(course.legs):
        then = _earlier(source, leg.limits, leg.examples, leg.take)
        then = on_course(then, replace(course, offset=0, legs=course.legs[:index]), seed, seen)
        _require_same(source, (then.rest or then.planned).digest, leg.plan)
        parts = [seen, *(spans[1:] for _, spans in then.scan(range(leg.rows), source.key(seed)))]
        seen = Stretches(*map(np.concatenate, zip(*parts, strict=True)))
    return seen


def as_saved(source: Source, saved: SourcePosition, course: Course, seed: int) -> Source:
    """A source as it was when a position was saved."""
    then = _earlier(source, course.limits, example_count(saved.identity["data"]), saved.identity.get("take"))
    _require_same(source, then.planned.digest, saved.identity["plan"])
    return on_course(then, course, seed)


def carried_over(then: Source, rows: int, now: Source, limits: dict[str, Any], epoch: int) -> Course:
    """The course on which a source goes on, after it has given `rows` rows as it was `then`."""
    course = then.course
    number = then.pass_of(rows - 1) if rows > course.offset else course.first_pass
    # A pass that has just ended is still the source's if it was this epoch's or the last, so what is new joins it.
    if rows == then.rows_of(number).stop and number < epoch + course.lead and number + 1 != now.max_passes:
        number += 1
    legs, start = course.legs if number == course.first_pass else (), then.rows_of(number).start
    if rows > start and (then.options, course.limits) != (now.options, limits):
        planned = then.rest if legs and then.rest else then.planned
        examples, take = then.options.get("examples", len(then.table)), then.options.get("take")
        leg = Leg(limits=course.limits, examples=examples, take=take, plan=planned.digest, rows=rows - start)
        legs, start = (*legs, leg), rows
    return replace(course, limits=limits, since=rows, first_pass=number, offset=start, legs=legs, lead=number - epoch)


def _earlier(source: Source, limits: dict[str, Any], examples: int, take: float | None) -> Source:
    table = source.table.for_rows_of(with_limits(source.table.collator, limits))
    options = source.options | {"take": take, "examples": examples if examples < len(table) else None}
    options = {key: value for key, value in options.items() if value is not None}
    return replace(source, table=table, options=options, planned=whole_plan(table, source.rules, options))


def _rest(source: Source, seen: Stretches) -> Planned:
    """An example that is never cut is done once it has been seen, even if truncation would now keep more of it."""
    table, rules, members = source.table, source.rules, source.members()
    members = np.arange(len(table)) if members is None else members
    if not rules.cuts:
        return rules.plan(table, np.setdiff1d(members, seen.example))
    rule, lengths = rules.overflow_rule(table), np.zeros(len(table), np.int64)
    items, _ = rule.apply(table.sizes(list(rule.budget))[members], members, cut=False)
    lengths[items.all_codes()] = items.sizes[:, 0]
    return plan_stretches(unseen(lengths, seen), rule, rules.packing, rules.shuffle)


def _require_same(source: Source, found: str, saved: str) -> None:
    if found != saved:
        raise PositionError(
            f"{source.name}: its plan was {saved} and is now {found} under the same options, so the rows that have "
            "been trained on cannot be found again. Undo the change, or start the data from the beginning."
        )
