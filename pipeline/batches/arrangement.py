"""Another order for the rows of a step, or for the tokens of each row. The step keeps its rows and its position."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oneshape.collators.layouts import PLACES, layout_of
from oneshape.core.errors import ConfigError
from oneshape.core.examples import starts_of
from oneshape.core.spec import ArraySpec, Batch
from oneshape.planning.balance import deal, tiles_of
from oneshape.schedule.schedule import Schedule


@dataclass(frozen=True)
class Arrangement:
    """What a loader asks of a pipeline for `balance` and `zigzag`.

    Attributes:
        hands: To deal rows by their cost: the places in the batch of the rows that each device has in each microbatch,
            as `[microbatches, devices, rows]`.
        pieces: For the zigzag order: the number of devices that share a row. One of them gets the first and the last
            part, the next gets the second and the last but one, and so on.
    """

    hands: np.ndarray | None = None
    pieces: int = 1

    def __str__(self) -> str:
        dealt = "rows in order" if self.hands is None else f"rows dealt as {list(self.hands.shape)}"
        return f"{dealt}, zigzag in {self.pieces}" if self.pieces > 1 else dealt

    def row_order(self, schedule: Schedule, step: int) -> np.ndarray:
        """The row of the step that stands at each place of the batch."""
        order = np.arange(schedule.timeline.batch_size)
        if self.hands is not None:
            order[self.hands] = deal(row_tiles(schedule, step), *self.hands.shape[:2])
        return order

    def spec(self, spec: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        """The arrays of an arranged batch."""
        if self.pieces == 1:
            return spec
        ids = spec[layout_of(spec).ids]
        return spec | {PLACES: ArraySpec(ids.shape, np.int32, sequence_axis=ids.sequence_axis)}

    def reordered(self, batch: Batch, spec: Mapping[str, ArraySpec]) -> Batch:
        """The batch with every array of tokens in the zigzag order, and with the place that each token had."""
        parts = np.arange(spec[PLACES].shape[-1], dtype=np.int32).reshape(2 * self.pieces, -1)
        places = np.stack([parts, parts[::-1]], 1)[: self.pieces].ravel()
        axes = {key: axis for key in batch if (axis := spec[key].sequence_axis) is not None}
        moved = {key: batch[key].take(places, axis) for key, axis in axes.items()}
        return batch | moved | {PLACES: np.tile(places, (*spec[PLACES].shape[:-1], 1))}

    def check(self, schedule: Schedule, spec: Mapping[str, ArraySpec]) -> None:
        """Raises if these batches cannot be arranged so."""
        name, layout = schedule.collator.name, layout_of(spec)
        if self.hands is not None and "tokens" not in schedule.collator.budget:
            raise ConfigError(f"balance: the rows of {name} have no budget of tokens, and so no cost. Leave it out.")
        if self.pieces == 1:
            return
        lengths = {each.shape[each.sequence_axis] for each in spec.values() if each.sequence_axis is not None}
        if layout.ids not in spec or len(lengths) != 1 or layout.encoder or layout.decoder_mask:
            raise ConfigError(f"zigzag: a row of {name} is not one sequence of tokens. Leave it out.")
        if (length := lengths.pop()) % (2 * self.pieces):
            raise ConfigError(
                f"zigzag: a row of {length} tokens does not divide into {2 * self.pieces} parts, two for each device. "
                f"Make the length a multiple of {2 * self.pieces}."
            )
        if not layout.shifted and layout.positions in spec and spec[layout.positions].shape[1:-1] == (3,):
            raise ConfigError(
                "zigzag: M-RoPE's positions do not say which token follows which, so the loss could not find its "
                "targets. Set the collator's text_positions: true."
            )


def row_tiles(schedule: Schedule, step: int) -> np.ndarray:
    """The attention tiles that each row of a step needs, from the sizes of its examples. No token is read."""
    count, length = schedule.timeline.batch_size, schedule.collator.budget["tokens"]
    tiles = tiles_of(np.zeros(count + 1, np.int64), np.zeros(0, np.int64), length)
    for part in schedule.plan(step, np.arange(count)).parts:
        table, (offsets, examples, start, stop) = schedule.sources[part.source].table, part.spans
        ends = starts_of(np.maximum(np.minimum(stop, table.sizes(["tokens"], examples)[:, 0]) - start, 0))
        ends = np.minimum(ends[1:] - np.repeat(ends[offsets[:-1]], np.diff(offsets)), length)
        tiles = np.where(part.rows >= 0, tiles_of(offsets, ends, length), tiles)
    return tiles
