"""Shortens an example, or both sides of a pair, without dividing a media item."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from oneshape.core.examples import Example


class Shortenable(Protocol):
    """What shortening needs of a `Composite`."""

    @property
    def budget(self) -> dict[str, int]: ...

    def size(self, example: Example) -> dict[str, int]: ...

    def spans(self, example: Example) -> list[slice]: ...

    def select(self, example: Example, keep: np.ndarray) -> Example: ...


def item_spans(
    ids: np.ndarray, places: Iterable[np.ndarray], markers: Iterable[tuple[int | None, int | None]]
) -> list[slice]:
    """The ranges of media items, widened over their markers. Tiles of one image touch, and so become one range."""
    bounds: list[list[int]] = []
    for start, stop in sorted((int(item.min()), int(item.max()) + 1) for item in places if len(item)):
        if bounds and start <= bounds[-1][1]:
            bounds[-1][1] = max(bounds[-1][1], stop)
        else:
            bounds.append([start, stop])
    for opening, closing in markers:
        for bound in bounds:
            if bound[0] > 0 and ids[bound[0] - 1] == opening:
                bound[0] -= 1
            if bound[1] < len(ids) and ids[bound[1]] == closing:
                bound[1] += 1
    return [slice(start, stop) for start, stop in bounds]


def shorten(family: Shortenable, sides: Sequence[Example], useful: Callable[[Example], bool]) -> list[Example] | None:
    """Sides that each fit a row and are `useful`, or None. They share their media, and lose the same items.

    Cutting the tail comes first, since every token that stays then keeps its whole context.
    """
    while True:
        heads = [_head(family, side) for side in sides]
        real = [head for head in heads if head is not None and useful(head)]
        if len(real) == len(sides) and not any(_excess(family, head) for head in real):
            return real
        spans = family.spans(sides[0])
        # An answer about media that is all gone would teach the model to make things up.
        if len(spans) < 2:
            return None
        item = _item_to_remove(family, sides[0], spans)
        sides = [_without(family, side, family.spans(side)[item]) for side in sides]


def _head(family: Shortenable, example: Example) -> Example | None:
    stop, segments = family.budget["tokens"], family.budget.get("segments")
    if segments and "segment_ids" in example:
        stop = min(stop, int(np.count_nonzero(example["segment_ids"] <= segments)))
    stop = next((span.start for span in family.spans(example) if span.start < stop < span.stop), stop)
    return family.select(example, np.arange(len(example["input_ids"])) < stop) if stop else None


def _item_to_remove(family: Shortenable, example: Example, spans: Sequence[slice]) -> int:
    """The last item that counts against an exceeded media budget, or else the last of all."""
    size, over = family.size(example), _excess(family, example) - {"tokens", "segments"}
    for index in reversed(range(len(spans)) if over else ()):
        rest = family.size(_without(family, example, spans[index]))
        if any(rest[name] < size[name] for name in over):
            return index
    return len(spans) - 1


def _without(family: Shortenable, example: Example, span: slice) -> Example:
    keep = np.ones(len(example["input_ids"]), bool)
    keep[span] = False
    return family.select(example, keep)


def _excess(family: Shortenable, example: Example) -> set[str]:
    size = family.size(example)
    return {name for name, limit in family.budget.items() if size.get(name, 0) > limit}
