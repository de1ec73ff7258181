"""Plans several steps at once for a reader that walks at an even pace. It changes no result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oneshape.planning.plan import Spans
from oneshape.schedule.schedule import PlannedStep, Schedule, SourceRows

_ROWS = 1024


class Lookahead:
    """Filling a batch pushes the planner's code out of the processor's cache, so one step costs about as much as three.

    A reader that jumps about is given single steps. Threads may overwrite each other's notes, which only costs time.
    """

    def __init__(self, schedule: Schedule, places: np.ndarray) -> None:
        self._schedule, self._places = schedule, places
        self._ready: dict[int, PlannedStep] = {}
        self._last = self._stride = 0
        self._fetches = any(source.is_ordered for source in schedule.sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookahead, (self._schedule, self._places)

    def plan(self, step: int) -> PlannedStep:
        """The planned rows of a step."""
        if self._fetches:
            return self._schedule.fetch(step, self._places)
        # Of several workers or threads, each takes every n-th step.
        stride, expected = step - self._last, self._stride
        self._last, self._stride = step, stride
        if (planned := self._ready.get(step)) is not None:
            return planned
        count = min(32, _ROWS // len(self._places))
        steps = range(step, len(self._schedule.timeline), stride)[:count] if stride == expected > 0 and step > 0 else ()
        if len(steps) < 2:
            return self._schedule.plan(step, self._places)
        ready = self._ready = self._plan_all(steps)
        return ready[step]

    def _plan_all(self, steps: Sequence[int]) -> dict[int, PlannedStep]:
        size = len(self._places)
        parts = self._schedule.parts(
            np.concatenate([self._schedule.timeline.rows(step, self._places) for step in steps])
        )
        found: list[list[SourceRows]] = [[] for _ in steps]
        for part in parts:
            # A step has only the sources that give it a row, or a large mixture would be read for nothing.
            present = (
                np.unique(np.flatnonzero(part.rows >= 0) // size).tolist() if len(parts) > 1 else range(len(steps))
            )
            for at in present:
                found[at].append(_some(part, at * size, (at + 1) * size))
        return {step: PlannedStep(step, size, tuple(own)) for step, own in zip(steps, found, strict=True)}


def _some(part: SourceRows, first: int, stop: int) -> SourceRows:
    offsets, example, start, end = part.spans
    low, high = offsets[first], offsets[stop]
    spans = Spans(offsets[first : stop + 1] - low, example[low:high], start[low:high], end[low:high])
    return SourceRows(part.source, part.rows[first:stop], spans)
