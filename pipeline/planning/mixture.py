"""Which source each row of a run comes from. It is all integer arithmetic, and no row depends on the batch size."""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

_RESOLUTION = 2**30


class Stage(NamedTuple):
    """From row `start` on, every `sum(quotas)` rows hold `quotas[s]` rows of source s, evenly spread."""

    start: int
    quotas: tuple[int, ...]


def quotas(weights: Sequence[float | None], amounts: Sequence[int], rows: Sequence[int]) -> tuple[int, ...]:
    """Weights in tokens or examples, of which each source has `amounts` in its `rows`, as weights in rows.

    A missing weight stands for the source's share of the amounts of all sources that are drawn.
    """
    if not any(weights):
        return tuple(count if weight is None else 0 for weight, count in zip(weights, rows, strict=True))
    total = sum(amount for weight, amount in zip(weights, amounts, strict=True) if weight != 0)
    shares = [
        (Fraction(amount, total) if weight is None else Fraction(str(weight))) * count / amount
        for weight, amount, count in zip(weights, amounts, rows, strict=True)
    ]
    return tuple(math.ceil(share / sum(shares) * _RESOLUTION) for share in shares)


class Mixture:
    """Interleaves the sources' endless streams of rows, stage by stage."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = [Stage(start, tuple(q // math.gcd(*parts) for q in parts)) for start, parts in stages]
        self._starts = [stage.start for stage in stages]
        self._before = [[0] * len(stages[0].quotas)]
        for stage, end in zip(self.stages, self._starts[1:], strict=False):
            self._before.append(_plus(self._before[-1], _shares(end - stage.start, stage.quotas)))

    def consumed(self, rows: int) -> list[int]:
        """How many of the run's first `rows` rows each source gives."""
        index = bisect.bisect_right(self._starts, rows) - 1
        return _plus(self._before[index], _shares(rows - self._starts[index], self.stages[index].quotas))

    def begun(self, rows: int) -> list[Stage]:
        """The stages that have a say in the first `rows` rows; always the first."""
        return self.stages[: max(1, bisect.bisect_left(self._starts, rows))]

    def locate(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """For each source that gives any of `rows`: their numbers in its own stream, and -1 for the rest."""
        if len(self._before[0]) == 1:
            return {0: rows}
        found: dict[int, np.ndarray] = {}
        stage_of = np.searchsorted(self._starts, rows, side="right") - 1
        for index in np.unique(stage_of[rows >= 0]).tolist():
            start, parts = self.stages[index]
            places = np.flatnonzero(stage_of == index)
            pending = [(_drawn(parts), places, rows[places] - start)]
            while pending:
                sources, places, numbers = pending.pop()
                if len(sources) == 1:
                    stream = found.setdefault(sources[0], np.full(len(rows), -1))
                    stream[places] = numbers + self._before[index][sources[0]]
                    continue
                left, right, part, whole = _halve(sources, parts)
                # Python's integers take over where the products would not fit 64 bits.
                exact = numbers if whole < 2**31 else numbers.astype(object)
                before = _rounded(exact, part, whole).astype(np.int64)
                is_left = _rounded(exact + 1, part, whole).astype(np.int64) > before
                for side, chosen, own in ((left, is_left, before), (right, ~is_left, numbers - before)):
                    if chosen.any():
                        pending.append((side, places[chosen], own[chosen]))
        return found


def _shares(rows: int, parts: Sequence[int]) -> list[int]:
    counts = [0] * len(parts)
    pending = [(_drawn(parts), rows)]
    while pending:
        sources, rows = pending.pop()
        if len(sources) == 1:
            counts[sources[0]] = rows
        else:
            left, right, part, whole = _halve(sources, parts)
            taken = _rounded(rows, part, whole)
            pending += [(left, taken), (right, rows - taken)]
    return counts


def _drawn(parts: Sequence[int]) -> list[int]:
    return [source for source, part in enumerate(parts) if part]


def _halve(sources: list[int], parts: Sequence[int]) -> tuple[list[int], list[int], int, int]:
    """The two halves of some sources, the quota of the first half, and that of both."""
    left, right = sources[: len(sources) // 2], sources[len(sources) // 2 :]
    return left, right, sum(parts[source] for source in left), sum(parts[source] for source in sources)


def _rounded(rows: Any, part: int, whole: int) -> Any:
    """`rows * part / whole` to the nearest whole number."""
    return rows // whole * part + (rows % whole * part + whole // 2) // whole


def _plus(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]
