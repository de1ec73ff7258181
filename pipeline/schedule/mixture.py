"""Which source each row of a run comes from. It is all integer arithmetic, and no row depends on the batch size."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

VERSION = 2
"""Raised whenever the same stages and limits come to give a row to another source."""
_RESOLUTION = 2**30
"""Quotas add up to about this, and what a source is owed counts in these parts of a row."""


class Stage(NamedTuple):
    """From row `start` on, every `sum(quotas)` rows hold `quotas[s]` rows of source s, evenly spread."""

    start: int
    quotas: tuple[int, ...]


def quotas(weights: Sequence[float | None], amounts: Sequence[int], rows: Sequence[int]) -> tuple[int, ...]:
    """Weights in tokens or examples, of which each source has `amounts` in its `rows`, as weights in rows.

    If no source has a weight above 0, those that have none are mixed by their rows.
    """
    if not any(weights):
        return tuple(count if weight is None else 0 for weight, count in zip(weights, rows, strict=True))
    each = zip(weights, amounts, rows, strict=True)
    shares = [Fraction(str(weight)) * count / amount for weight, amount, count in each]
    # The sum has a huge denominator if there are many sources, and a quotient of Fractions would reduce it each time.
    above, below = sum(shares, Fraction()).as_integer_ratio()
    return tuple(-(-share.numerator * below * _RESOLUTION // (share.denominator * above)) for share in shares)


def reduced(parts: Sequence[int]) -> tuple[int, ...]:
    """Quotas in their lowest terms."""
    divisor = math.gcd(*parts)
    return tuple(part // divisor for part in parts)


class Mixture:
    """Interleaves the sources' endless streams of rows, stage by stage.

    A stage gives each source whole rows. What its share comes to beyond those is owed to it in the next stage, so that
    a small weight holds however short the stages are.

    Args:
        first: It may start at any row.
        before: The rows that each source has given before it.
        owed: What each is owed then.
    """

    def __init__(self, first: Stage, before: Sequence[int] | None = None, owed: Sequence[int] | None = None) -> None:
        nothing = [0] * len(first.quotas)
        self._starts, self._deals = [first.start], [_Deal(first, list(before or nothing), list(owed or nothing), {})]

    @property
    def stages(self) -> list[Stage]:
        """Those that are followed."""
        return [deal.stage for deal in self._deals]

    @property
    def end(self) -> int | None:
        """The row at which every source that is drawn has reached its limit, if there is one."""
        return self._deals[-1].end

    def follow(self, stage: Stage, limits: Mapping[int, int]) -> None:
        """Puts a stage in place of all from its start on. Some sources have limits on the rows that they give in all.

        The others take over where a source's share reaches its limit, so no earlier row depends on a limit.
        """
        deal = _Deal(stage, self.consumed(stage.start), self.owed(stage.start), limits)
        kept = bisect.bisect_left(self._starts, stage.start)
        self._starts[kept:], self._deals[kept:] = [stage.start], [deal]

    def consumed(self, rows: int) -> list[int]:
        """How many of the run's first `rows` rows each source gives."""
        return self._deal_at(rows).consumed(rows)

    def owed(self, rows: int) -> list[int]:
        """What each source's share of those rows comes to beyond what it has given."""
        return self._deal_at(rows).owed(rows)

    def dry_rows(self) -> Iterator[int]:
        """For each source that reaches its limit within a stage, the row after its last."""
        for deal, stop in zip(self._deals, [*self._starts[1:], None], strict=True):
            yield from deal.dry_rows(stop)

    def locate(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """For each source that gives any of `rows`: their numbers in its own stream, and -1 for the rest."""
        if len(before := self._deals[0].before) == 1:
            shift = before[0] - self._starts[0]
            return {0: np.where(rows < 0, -1, rows + shift) if shift else rows}
        found: dict[int, np.ndarray] = {}
        deal_of = np.searchsorted(self._starts, rows, side="right") - 1
        for index in np.unique(deal_of[rows >= 0]).tolist():
            deal, places = self._deals[index], np.flatnonzero(deal_of == index)
            pending = [(0, len(deal.drawn), places, rows[places] - deal.stage.start)]
            while pending:
                first, stop, places, numbers = pending.pop()
                if stop - first == 1:
                    source = deal.drawn[first]
                    found.setdefault(source, np.full(len(rows), -1))[places] = numbers + deal.before[source]
                    continue
                halving, middle = deal.halving(first, stop), (first + stop) // 2
                left = halving.of_each(numbers)
                is_left = halving.of_each(numbers + 1) > left
                for group, chosen, own in (
                    ((first, middle), is_left, left),
                    ((middle, stop), ~is_left, numbers - left),
                ):
                    if chosen.any():
                        pending.append((*group, places[chosen], own[chosen]))
        return found

    def _deal_at(self, row: int) -> "_Deal":
        return self._deals[bisect.bisect_right(self._starts, row) - 1]


class _Line(NamedTuple):
    """From a group's row `start` on, its sources that are not dry share the rows by their quotas.

    Attributes:
        dry: The rows of the dry sources, of which `dry_left` are the first half's.
        whole: The quotas of the others, of which `part` is the first half's.
        rounding: What is added, in parts of `whole`, before a share is rounded down.
    """

    start: int
    dry: int
    dry_left: int
    whole: int
    part: int
    rounding: int

    def left(self, rows: Any) -> Any:
        """The first half's share of so many rows. No product is larger than the square of `whole`."""
        rows = rows - self.dry
        return (
            self.dry_left
            + rows // self.whole * self.part
            + (rows % self.whole * self.part + self.rounding) // self.whole
        )


class _Halving(NamedTuple):
    """How the rows of a group of sources fall to its first half. There is a new line wherever a source runs dry."""

    starts: list[int]
    lines: list[_Line]

    def line_at(self, rows: int) -> _Line:
        return self.lines[bisect.bisect_right(self.starts, rows) - 1]

    def of_each(self, rows: np.ndarray) -> np.ndarray:
        line = self.line_at(int(rows.min()))
        if line.whole < 2**31 and line is self.line_at(int(rows.max())):
            return line.left(rows)
        return np.array([self.line_at(row).left(row) for row in rows.tolist()], np.int64)


class _Deal:
    """One stage. Its rows fall to one half of the sources or the other, and so on within each half."""

    def __init__(self, stage: Stage, before: list[int], owed: list[int], limits: Mapping[int, int]) -> None:
        self.stage, self.before, self._owed = stage._replace(quotas=reduced(stage.quotas)), before, owed
        self._room = {source: limit - before[source] for source, limit in limits.items()}
        self.drawn = [source for source, part in enumerate(stage.quotas) if part and self._room.get(source, 1) > 0]
        endless = any(source not in self._room for source in self.drawn)
        self.end = None if endless else stage.start + sum(self._room[source] for source in self.drawn)
        self._halvings: dict[tuple[int, int], _Halving] = {}

    def halving(self, first: int, stop: int) -> _Halving:
        """That of `drawn[first:stop]`. It is worked out when it is first needed."""
        if (found := self._halvings.get((first, stop))) is not None:
            return found
        parts, group, left = self.stage.quotas, self.drawn[first:stop], set(self.drawn[first : (first + stop) // 2])
        whole, part = (sum(parts[source] for source in some) for some in (group, left))
        # Rounding leans towards the half that is owed more than its share of what the group is owed.
        lean = sum(self._owed[source] for source in left) - sum(self._owed[source] for source in group) * part // whole
        lean = min(max(_RESOLUTION // 2 + lean, 0), _RESOLUTION - 1)
        lines = [_Line(0, 0, 0, whole, part, whole * lean // _RESOLUTION)]
        for source in sorted((source for source in group if source in self._room), key=self._turns.__getitem__):
            (_, dry, dry_left, whole, part, _), room, own = lines[-1], self._room[source], parts[source]
            if whole > own:
                start, is_left = dry - (-room * whole // own), source in left
                dry, dry_left, whole, part = dry + room, dry_left + room * is_left, whole - own, part - own * is_left
                lines.append(_Line(start, dry, dry_left, whole, part, whole * lean // _RESOLUTION))
        found = self._halvings[first, stop] = _Halving([line.start for line in lines], lines)
        return found

    def consumed(self, rows: int) -> list[int]:
        counts, pending = list(self.before), [(0, len(self.drawn), self._within(rows))]
        while pending:
            first, stop, rows = pending.pop()
            if rows and stop - first == 1:
                counts[self.drawn[first]] += rows
            elif rows:
                middle, left = (first + stop) // 2, self.halving(first, stop).line_at(rows).left(rows)
                pending += [(first, middle, left), (middle, stop, rows - left)]
        return counts

    def owed(self, rows: int) -> list[int]:
        if len(self.drawn) < 2 or not (within := self._within(rows)):
            return self._owed
        owed, given, line = list(self._owed), self.consumed(rows), self.halving(0, len(self.drawn)).line_at(within)
        for source in self.drawn:
            share = (within - line.dry) * self.stage.quotas[source] * _RESOLUTION // line.whole
            share = min(share, self._room.get(source, within) * _RESOLUTION)
            owed[source] += share - (given[source] - self.before[source]) * _RESOLUTION
        return owed

    def dry_rows(self, stop: int | None) -> Iterator[int]:
        rows = range(self._within(self.stage.start + 2**62 if stop is None else stop) + 1)
        for place, source in enumerate(self.drawn):
            if source in self._room and self._given(place, rows[-1]) >= self._room[source]:
                yield self.stage.start + bisect.bisect_left(rows, self._room[source], key=partial(self._given, place))

    def _given(self, place: int, rows: int) -> int:
        """How many of the stage's first rows `drawn[place]` gives."""
        first, stop = 0, len(self.drawn)
        while stop - first > 1:
            middle, left = (first + stop) // 2, self.halving(first, stop).line_at(rows).left(rows)
            first, stop, rows = (first, middle, left) if place < middle else (middle, stop, rows - left)
        return rows

    def _within(self, rows: int) -> int:
        return (rows if self.end is None else min(rows, self.end)) - self.stage.start

    @cached_property
    def _turns(self) -> dict[int, int]:
        """The order in which the sources that have limits run dry."""
        limited = (source for source in self.drawn if source in self._room)
        in_turn = sorted(limited, key=lambda source: Fraction(self._room[source], self.stage.quotas[source]))
        return {source: turn for turn, source in enumerate(in_turn)}
