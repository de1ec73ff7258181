"""The one way in which a source's examples are picked from its store. Each rule clears some places of one mask."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from oneshape.planning.permutation import derive_all
from oneshape.selection.marks import Marks
from oneshape.store.reader import Store

RULES = ("where", "holdout", "take", "without", "deduplicate", "decontaminate", "exclude")
"""In the order in which they apply. So to exclude an example brings no other in its place, not even a copy of it."""
MARKED = ("where", "deduplicate", "decontaminate", "exclude")
"""The rules whose value in a selection is the mark of the examples that they leave out."""
_TAKE_SALT = 0x74616B65
"""Makes `take` independent of the holdout, which may go by the same hashes."""


def chosen(
    store: Store, selection: Mapping[str, Any], marks: Marks, held_out: Callable[..., np.ndarray]
) -> tuple[np.ndarray, dict[str, int]]:
    """Whether each example belongs to a selection, and how many each of its rules has left out.

    `held_out` gives the keys of a validation set that `without` lists.
    """
    count, left_out = selection.get("examples", len(store)), {}
    mask = np.ones(count, bool)
    for rule in RULES:
        if (value := selection.get(rule)) is None or value == []:
            continue
        before = np.count_nonzero(mask)
        if rule in MARKED:
            mask &= ~marks.mask(value, count)
        elif rule == "holdout":
            # A side depends on the content alone: it stays put as data is added, and copies go with their original.
            name, bound = (
                "prompt" if selection.get("holdout_by") == "prompt" else "key",
                int(Fraction(str(value)) * 2**63),
            )
            mask &= (store.all_numbers(name)[:count] < bound) == (selection["split"] == "validation")
        elif rule == "take":
            _take(mask, derive_all(store.all_numbers("key")[:count], _TAKE_SALT), value)
        else:
            _without(
                mask, store.all_numbers("key")[:count], np.sort(np.concatenate([held_out(*each) for each in value]))
            )
        left_out[rule] = int(before - np.count_nonzero(mask))
    return mask, left_out


def _take(mask: np.ndarray, ranks: np.ndarray, take: float) -> None:
    """Those with the lowest hashes are taken, so that a smaller count or share is part of every larger one."""
    if not isinstance(take, int):
        mask &= ranks <= int(Fraction(str(take)) * 2**63) - 1
    elif take < np.count_nonzero(mask):
        (own := ranks[mask]).partition(take - 1)
        last = own[take - 1]
        del own
        ties = np.flatnonzero(mask & (ranks == last))
        mask &= ranks < last
        mask[ties[: take - np.count_nonzero(mask)]] = True


def _without(mask: np.ndarray, keys: np.ndarray, in_order: np.ndarray) -> None:
    for first in range(0, len(keys), 2**20):
        some = keys[first : first + 2**20]
        mask[first : first + 2**20] &= np.searchsorted(in_order, some, "right") == np.searchsorted(in_order, some)
