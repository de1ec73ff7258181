"""Plans what is left of examples of which some stretches have been trained on."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oneshape.config import PackingMode
from oneshape.core.examples import starts_of
from oneshape.planning.build import Planned, build_plan, plan_digest
from oneshape.planning.overflow import Counts, OverflowRule
from oneshape.planning.plan import Plan, Spans

_ARRAYS = ("stretch_examples", "stretch_starts", "stretch_stops")


class Stretches(NamedTuple):
    """The tokens from `start[i]` up to `stop[i]` of `example[i]`, or to its end. No two overlap."""

    example: np.ndarray
    start: np.ndarray
    stop: np.ndarray


def united(*parts: Sequence[np.ndarray]) -> Stretches:
    """All that any of these stretches hold. No example has 2**31 tokens."""
    example, start, stop = map(np.concatenate, zip(*parts, strict=True))
    low, high = (np.sort((example << 31) + np.minimum(edge, 2**31 - 1)) for edge in (start, stop))
    apart = np.flatnonzero(low[1:] > high[:-1])
    low, high = np.append(low[:1], low[apart + 1]), np.append(high[apart], high[-1:])
    return Stretches(low >> 31, low % 2**31, high % 2**31)


def unseen(lengths: np.ndarray, seen: Stretches) -> Stretches:
    """The longest stretches of examples of these lengths that hold no seen token, in the order of the data."""
    bounds = starts_of(lengths)
    low, high = (bounds[seen.example] + np.minimum(edge, lengths[seen.example]) for edge in (seen.start, seen.stop))
    # What is left begins where an example does or where something seen ends, and ends at the next such place.
    starts, stops = np.sort(np.concatenate([bounds[:-1], high])), np.sort(np.concatenate([bounds[1:], low]))
    starts, stops = starts[starts < stops], stops[starts < stops]
    example = np.searchsorted(bounds, starts, side="right") - 1
    return Stretches(example, starts - bounds[example], stops - bounds[example])


def plan_stretches(left: Stretches, rule: OverflowRule, packing: PackingMode, shuffle: bool, order: int) -> Planned:
    """Plans each stretch as if it were an example. Read the plan with `rest_spans`."""
    sizes = np.ones((len(left.example), len(rule.budget)), np.int64)
    sizes[:, 0] = left.stop - left.start
    plan, counts, _ = build_plan(sizes, None, dataclasses.replace(rule, rule="split"), packing, shuffle, order=order)
    return of_stretches(plan, counts, left)


def of_stretches(plan: Plan, counts: Counts, stretches: Stretches) -> Planned:
    """A plan whose examples stand for these stretches."""
    plan.arrays |= dict(zip(_ARRAYS, stretches, strict=True))
    return Planned(plan, counts, plan_digest(plan))


def rest_spans(plan: Plan, rows: np.ndarray, key: int) -> Spans:
    """`plan.spans`, in terms of examples even if the plan is one of stretches."""
    spans = plan.spans(rows, key)
    if _ARRAYS[0] not in plan.arrays:
        return spans
    example, start, stop = (plan.look_up(name, spans.example) for name in _ARRAYS)
    return Spans(spans.offsets, example, start + spans.start, np.minimum(start + spans.stop, stop))


def joined_spans(one: Spans, other: Spans) -> Spans:
    """Two parts of the same rows as one."""
    rows = [np.repeat(np.arange(len(part.offsets) - 1), np.diff(part.offsets)) for part in (one, other)]
    order = np.argsort(np.concatenate(rows), kind="stable")
    arrays = (np.concatenate(pair)[order] for pair in zip(one[1:], other[1:], strict=True))
    return Spans(one.offsets + other.offsets, *arrays)
