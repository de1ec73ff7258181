"""Which source each row of a run comes from. It is all integer arithmetic, and no row depends on the batch size."""

import bisect
import functools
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
            start += _rows_within(room, parts)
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
    """How many of a stage's first rows each source gives: the halving of `locate`, for all groups at once."""
    if not rows or len(parts) == 1:
        return [rows] * len(parts)
    drawn, sums = _sums(parts, exact=rows >= 2**62)
    # Like `sums`, this has at each place the total of the sources before it.
    given = np.zeros_like(sums)
    given[-1] = rows
    for first, middle, stop in _halvings(len(drawn)):
        part, whole = sums[middle] - sums[first], sums[stop] - sums[first]
        given[middle] = given[first] + _rounded(given[stop] - given[first], part, whole)
    counts = np.zeros(len(parts), sums.dtype)
    counts[drawn] = np.diff(given)
    return counts.tolist()


def _rows_within(room: Mapping[int, int], parts: Sequence[int]) -> int:
    """The most rows that a stage gives before a source exceeds its room. This inverts `_shares`."""
    # Any source bounds the answer, and what lies far beyond that bound need not be known exactly.
    source, total = next(iter(room)), sum(parts)
    endless = 2 * ((room[source] + 64) * total // parts[source] + 2 * total)
    drawn, sums = _sums(parts, exact=endless >= 2**62)
    # A group's answer stands at the place of its first source.
    most = np.array([min(room.get(source, endless), endless) for source in drawn.tolist()], sums.dtype)
    for first, middle, stop in reversed(_halvings(len(drawn))):
        part, whole = sums[middle] - sums[first], sums[stop] - sums[first]
        left = _scaled(most[first] + 1, whole, -(whole // 2) - 1, part, endless)
        most[first] = np.minimum(left, _scaled(most[middle], whole, whole // 2, whole - part, endless))
    return int(most[0])


def _scaled(rows: np.ndarray, whole: np.ndarray, offset: np.ndarray, part: np.ndarray, endless: int) -> np.ndarray:
    """`(rows * whole + offset) // part`, or `endless` where that is about as much or more, with no overflow."""
    times, rest = rows // part, rows % part
    return np.where(times < endless // whole - 1, times * whole + (rest * whole + offset) // part, endless)


def _sums(parts: Sequence[int], exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """The sources that are drawn, and the running sums of their quotas: Python's integers if 64 bits will not do."""
    each = np.array([0, *parts], object if exact or sum(parts) >= 2**31 else np.int64)
    drawn = np.flatnonzero(each[1:])
    return drawn, np.cumsum(each[np.append(0, drawn + 1)])


@functools.lru_cache(4)
def _halvings(count: int) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each round of halving some sources, where each group of several begins, is parted and ends."""
    rounds, first, stop = [], np.array([0]), np.array([count])
    while (several := stop - first > 1).any():
        first, stop = first[several], stop[several]
        rounds.append((first, middle := (first + stop) // 2, stop))
        first, stop = np.concatenate([first, middle]), np.concatenate([middle, stop])
    return rounds


def _drawn(parts: Sequence[int]) -> list[int]:
    return [source for source, part in enumerate(parts) if part]


def _halve(sources: list[int], parts: Sequence[int]) -> tuple[list[int], list[int], int, int]:
    """The two halves of some sources, the quota of the first half, and that of both."""
    left, right = sources[: len(sources) // 2], sources[len(sources) // 2 :]
    return left, right, sum(parts[source] for source in left), sum(parts[source] for source in sources)


def _rounded(rows: Any, part: Any, whole: Any) -> Any:
    """`rows * part / whole` to the nearest whole number."""
    return rows // whole * part + (rows % whole * part + whole // 2) // whole


def _plus(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [a + b for a, b in zip(first, second, strict=True)]
