"""What the rows cost an attention kernel that skips tiles."""

import math
from dataclasses import dataclass

import numpy as np

from oneshape.batches.arrangement import row_tiles
from oneshape.core.errors import ConfigError
from oneshape.core.options import Positive, convert
from oneshape.planning.balance import TILE, causal_tiles, deal, waited_for
from oneshape.schedule.schedule import Schedule

_ROWS, _DEVICES = 4096, 8


@dataclass(frozen=True)
class AttentionCost:
    """Counts of tiles in the first steps of a run, which have some 4,000 rows.

    Attributes:
        tiles: Those that the rows need, as a share of the causal ones.
        busiest: Those of each step's busiest device, over the mean of the devices.
        busiest_balanced: The same with `balance=True`.
    """

    steps: int
    devices: int
    tiles: float
    busiest: float
    busiest_balanced: float

    def table(self) -> list[list[str]]:
        """For `inspect`."""
        return [
            ["count", "finding"],
            ["needed", f"{self.tiles:.0%} of the causal tiles of {TILE} tokens, in the first {self.steps:,} steps"],
            [
                f"busiest of {self.devices} devices",
                f"{self.busiest:.2f} times the mean, and {self.busiest_balanced:.2f} with balance=True",
            ],
        ]


def attention_cost(run: Schedule, devices: int | None) -> AttentionCost | None:
    """None if a row is one tile, or has no tokens."""
    rows, length = run.timeline.batch_size, run.collator.budget.get("tokens", 0)
    devices = math.gcd(rows, _DEVICES) if devices is None else convert(Positive, devices, "devices")
    if rows % devices:
        raise ConfigError(f"devices: found {devices}, expected a number that divides the batch's {rows} rows.")
    if length <= TILE or not (steps := min(len(run.timeline), -(-_ROWS // rows), 128)):
        return None
    costs, in_order = [row_tiles(run, step) for step in range(steps)], np.arange(rows).reshape(1, devices, -1)
    total = int(np.sum(costs))
    return AttentionCost(
        steps,
        devices,
        total / (steps * rows * causal_tiles(length)),
        sum(waited_for(each, in_order) for each in costs) * devices / total,
        sum(waited_for(each, deal(each, 1, devices)) for each in costs) * devices / total,
    )
