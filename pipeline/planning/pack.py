"""The planner on its own, for people who bring their sizes and fill their rows themselves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oneshape.core.errors import ConfigError, DataError
from oneshape.core.options import Positive, convert
from oneshape.planning.overflow import Items
from oneshape.planning.whole import PatternPlan


class Packing(Sequence[np.ndarray]):
    """What `pack` returns: `len(plan)` rows, of which `plan[row]` gives the indices of the examples."""

    def __init__(self, plan: PatternPlan) -> None:
        self._plan = plan

    @property
    def lower_bound(self) -> int:
        """No packing of these sizes has fewer rows."""
        return self._plan.numbers["lower_bound"]

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        return np.sort(self._plan.items(np.array([range(len(self))[row]]), -1)[1])

    def __repr__(self) -> str:
        return f"Packing(rows={len(self)}, lower_bound={self.lower_bound})"


def pack(sizes: Any, budget: int | Sequence[int] | Mapping[str, int]) -> Packing:
    """Packs whole examples into as few rows as possible. The result is the same on every machine.

        pack([5, 6, 2, 3], 8)
        pack([[5, 0], [2, 4]], [8, 4])
        pack({"tokens": [5, 2], "patches": [0, 4]}, {"tokens": 8, "patches": 4})

    Rows come grouped by the sizes in them, so shuffle them before training.
    """
    given: Any = budget.items() if isinstance(budget, Mapping) else enumerate(np.atleast_1d(budget).tolist())
    limits = {name: convert(Positive, limit, "budget") for name, limit in given}
    table = size_table(sizes, list(limits))
    for axis, (name, limit) in enumerate(limits.items()):
        if len(table) and table[:, axis].max() > limit:
            index = int((table[:, axis] > limit).argmax())
            unit = f" {name}" if isinstance(name, str) else ""
            raise DataError(
                f"example {index}: found {table[index, axis]}{unit}, but a row holds {limit}. "
                "Cut or remove the example, or raise the budget."
            )
    return Packing(PatternPlan.pack(Items(table), np.array(list(limits.values()), np.int64)))


def size_table(sizes: Any, budgets: Sequence[Any]) -> np.ndarray:
    """A user's sizes as int64 of shape [examples, budgets], from a list, a table, or a mapping of lists by budget."""
    if isinstance(sizes, Mapping):
        if not all(name in sizes for name in budgets) or len({len(sizes[name]) for name in budgets}) != 1:
            raise ConfigError(f"sizes: found {list(sizes)}, expected lists of one length for each of {list(budgets)}.")
        sizes = np.stack([np.asarray(sizes[name]) for name in budgets], axis=1)
    table = np.asarray(sizes)
    if not table.size:
        return np.empty((0, len(budgets)), np.int64)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] != len(budgets) or table.dtype.kind not in "iu":
        raise ConfigError(
            f"sizes: found {table.dtype}{list(np.shape(sizes))}, expected {len(budgets)} whole number(s) "
            "for each example, one for each budget."
        )
    table = table.astype(np.int64, copy=False)
    if table.min() <= 0 and (wrong := (table < 0).any(axis=1) | ~table.any(axis=1)).any():
        index = int(wrong.argmax())
        raise DataError(f"example {index}: found the size {table[index].tolist()}, expected more than 0. Remove it.")
    return table
