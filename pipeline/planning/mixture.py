"""Which source each row of a run comes from. It is all integer arithmetic, and no row depends on the batch size."""

import bisect
import math
from collections.abc import Mapping, Sequence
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
    # The sum has a huge denominator if there are many sources, and a quotient of Fractions would reduce it each time.
    above, below = sum(shares, Fraction()).as_integer_ratio()
    return tuple(-(-share.numerator * below * _RESOLUTION // (share.denominator * above)) for share in shares)


def reduced(parts: Sequence[int]) -> tuple[int, ...]:
    """Quotas in their lowest terms."""
    divisor = math.gcd(*parts)
    return tuple(part // divisor for part in parts)


class Mixture:
    """Interleaves the sources' endless streams of rows, stage by stage.

    Args:
        stages: The first may start at any row.
        before: The rows that each source has given before it.

    Attributes:
        end: The row at which every source that is drawn has reached its limit, if there is one.
    """

    def __init__(self, stages: Sequence[Stage], before: Sequence[int] | None = None) -> None:
        self.stages, self._starts = [Stage(stages[0].start, reduced(stages[0].quotas))], [stages[0].start]
        self._before = [list(before or [0] * len(stages[0].quotas))]
        self.end: int | None = None
        for stage in stages[1:]:
            self._begin(stage)

    def follow(self, stage: Stage, limits: Mapping[int, int]) -> None:
        """Puts a stage in place of all from its start on. Some sources have limits on the rows that they give in all.

        The others take over at the row that would take a source past its limit, so no earlier row depends on a limit.
        """
        self.end = None
        self._begin(stage)
        while limits and self.end is None:
            (start, parts), given = self.stages[-1], self._before[-1]
            room = {source: max(0, limit - given[source]) for source, limit in limits.items() if parts[source]}
            if not room:
                return
            start += _rows_within(room, _drawn(parts), parts) or 0
            given = self.consumed(start)
            parts = tuple(0 if given[s] >= limits.get(s, math.inf) else part for s, part in enumerate(parts))
            if any(parts):
                self._begin(Stage(start, parts))
            else:
                self.end = start

    def _begin(self, stage: Stage) -> None:
        before, kept = self.consumed(stage.start), bisect.bisect_left(self._starts, stage.start)
        self.stages[kept:] = [Stage(stage.start, reduced(stage.quotas))]
        self._starts[kept:], self._before[kept:] = [stage.start], [before]

    def consumed(self, rows: int) -> list[int]:
        """How many of the run's first `rows` rows each source gives."""
        index = bisect.bisect_right(self._starts, rows) - 1
        return _plus(self._before[index], _shares(rows - self._starts[index], self.stages[index].quotas))

    def locate(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """For each source that gives any of `rows`: their numbers in its own stream, and -1 for the rest."""
        if len(self._before[0]) == 1:
            shift = self._before[0][0] - self._starts[0]
            return {0: np.where(rows < 0, -1, rows + shift) if shift else rows}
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


def _rows_within(room: Mapping[int, int], sources: list[int], parts: Sequence[int]) -> int | None:
    """The most rows that some sources give together before one exceeds its room. This inverts `_shares`."""
    if len(sources) == 1:
        return room.get(sources[0])
    left, right, part, whole = _halve(sources, parts)
    most = []
    if (rows := _rows_within(room, left, parts)) is not None:
        most.append(((rows + 1) * whole - whole // 2 - 1) // part)
    if (rows := _rows_within(room, right, parts)) is not None:
        most.append((rows * whole + whole // 2) // (whole - part))
    return min(most, default=None)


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
