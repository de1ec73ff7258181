"""Walks over every row of a plan, in bounded memory and without reading an example."""

from collections.abc import Iterator

import numpy as np

from oneshape.planning.plan import Spans
from oneshape.run.run import Run

_SPANS = 2**20


def scan_epoch(run: Run, source: int, epoch: int) -> Iterator[tuple[np.ndarray, Spans]]:
    """One pass over a source in parts: the numbers of some rows in its stream, and what they hold."""
    plan, counts, _ = run.sources[source].planned
    step, end = max(1, min(_SPANS, _SPANS * len(plan) // counts.examples)), (epoch + 1) * len(plan)
    for start in range(epoch * len(plan), end, step):
        rows = np.arange(start, min(start + step, end))
        yield rows, plan.spans(rows, run.key(source))
