"""Packing for streams, whose sizes cannot be known first: a window of examples at a time is planned and filled."""

import logging
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import grain
import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.identity import collator_identity
from oneshape.config import Overflow, RunOptions, Seed
from oneshape.core.errors import ConfigError, DataError, PositionError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, convert
from oneshape.core.spec import Batch
from oneshape.fs.folder import fingerprint
from oneshape.planning.permutation import derive
from oneshape.schedule.source import Rules
from oneshape.tables.live import LiveTable, warn_of_weights

logger = logging.getLogger("oneshape")

_COUNTS = ("examples", "split", "truncated", "dropped", "lost_tokens")


@dataclass
class _Packer:
    collator: Collator
    _: KW_ONLY
    batch_size: int
    overflow: Overflow = "error"
    window_rows: int = 512
    seed: int = 0
    _warned = False

    def __post_init__(self) -> None:
        if not isinstance(self.collator, Collator):
            raise ConfigError(
                f"collator: found {self.collator!r}, expected one from oneshape.collators.get(name, ...)."
            )
        if self.collator.grouped:
            raise ConfigError("grouped steps need all sizes in advance. Use Pipeline.from_source.")
        for name, hint in (("batch_size", Positive), ("overflow", Overflow), ("window_rows", Positive), ("seed", Seed)):
            convert(hint, getattr(self, name), name)

    def _next_window(self, stream: Iterator[Any], counts: dict[str, int]) -> list[list[Example]] | None:
        """Reads and packs a window, and adds to `counts`. None at the end of the stream."""
        first = counts["examples"]
        examples, sizes = self._read(stream, first)
        if not examples:
            return None
        table = LiveTable(examples, self.collator, sizes, converted_from=first)
        rules = Rules.choose(table, RunOptions(batch_size=self.batch_size, packing="whole"), self.overflow)
        plan, cost, _ = rules.plan(table, None)
        for name in _COUNTS:
            counts[name] += cost.lost.get("tokens", 0) if name == "lost_tokens" else getattr(cost, name)
        spans = plan.spans(np.arange(len(plan)), derive(self.seed, first))
        return list(table.read(spans, self.overflow == "truncate"))

    def _read(self, stream: Iterator[Any], first: int) -> tuple[list[Example], list[dict[str, int]]]:
        """The converted examples of a window, and their sizes."""
        collator, records, examples, sizes = self.collator, [], [], []
        room = {name: limit * self.window_rows for name, limit in collator.budget.items() if limit}
        for number, record in enumerate(stream, first):
            try:
                example = collator.convert(record)
                if collator.random:
                    example = collator.convert({**example, "seed": derive(self.seed, number)})
            except DataError as error:
                raise DataError(f"example {number}: {error}") from error.__cause__
            records.append(record)
            examples.append(example)
            sizes.append(size := collator.size(example))
            for name in room:
                room[name] -= size.get(name, 0)
            if min(room.values()) <= 0:
                break
        self._warned = self._warned or warn_of_weights(records, collator.needs)
        return examples, sizes


class PackIterDataset(grain.IterDataset[Batch]):
    """Packs a Grain stream into batches of one shape. Its iterator's state is exact, small, and holds no example.

    Only the last batch has filler rows. Each host packs its own stream, so hosts may take different numbers of steps;
    where the data can be read by index, `Pipeline.from_source` has no such fault. The iterator's `counts` say how many
    examples it has read, and what the overflow rule has cost.

    Args:
        parent: The examples. It must give the same ones again from a restored state.
        collator: From `oneshape.collators.get`.
        batch_size: Rows in a batch.
        overflow: `error`, `split`, `truncate` or `drop`.
        window_rows: About this many rows' worth of examples are held and packed together. More is tighter.
        seed: Picks the order of a window's rows.
    """

    def __init__(
        self,
        parent: grain.IterDataset[Any] | grain.MapDataset[Any],
        collator: Collator,
        *,
        batch_size: int,
        overflow: Overflow = "error",
        window_rows: int = 512,
        seed: int = 0,
    ) -> None:
        if not isinstance(parent, grain.IterDataset | grain.MapDataset):
            raise ConfigError(f"found a {type(parent).__name__}, expected a Grain dataset, whose place can be saved.")
        super().__init__(parent.to_iter_dataset() if isinstance(parent, grain.MapDataset) else parent)
        self._packer = _Packer(collator, batch_size=batch_size, overflow=overflow, window_rows=window_rows, seed=seed)

    def __iter__(self) -> grain.DatasetIterator[Batch]:
        # Grain may have put a worker's slice in the parent's place.
        return _PackIterator(self.parents[0].__iter__(), self._packer)


class _PackIterator(grain.DatasetIterator[Batch]):
    """The state is the parent's at the start of the window, and how many of the window's rows have been given out."""

    def __init__(self, parent: grain.DatasetIterator[Any], packer: _Packer) -> None:
        super().__init__(parent)
        self._examples, self._packer = parent, packer
        # The batch size is left out: rows do not depend on it.
        options = [collator_identity(packer.collator), packer.overflow, packer.window_rows, packer.seed]
        self._options = fingerprint(options)
        self._begin_window(dict.fromkeys(_COUNTS, 0))

    def __next__(self) -> Batch:
        before = self.get_state()
        try:
            rows = self._take(self._packer.batch_size)
        except BaseException:
            # Examples that were read before the error must not be lost to a caller that tries again.
            self.set_state(before)
            raise
        if not rows:
            raise StopIteration
        return self._packer.collator.fill(rows + [[]] * (self._packer.batch_size - len(rows)))

    def get_state(self) -> dict[str, Any]:
        return {
            "parent": self._start,
            "counts": dict(self._counts_at_start),
            "taken": self._taken,
            "options": self._options,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if state.get("options") != self._options:
            raise PositionError(
                "the state was saved with another collator, overflow, window_rows or seed. Use the same ones to resume."
            )
        self._examples.set_state(state["parent"])
        self._begin_window(dict(state["counts"]))
        self._taken = state["taken"]

    def _begin_window(self, counts: dict[str, int]) -> None:
        self._start, self._counts_at_start = self._examples.get_state(), dict(counts)
        self._rows: list[list[Example]] | None = None
        self.counts, self._taken = counts, 0

    def _take(self, count: int) -> list[list[Example]]:
        rows: list[list[Example]] = []
        while len(rows) < count:
            if self._rows is not None and self._taken >= len(self._rows):
                self._begin_window(self.counts)
            if self._rows is None:
                self._rows = self._packer._next_window(self._examples, self.counts)
            if self._rows is None:
                break
            more = self._rows[self._taken : self._taken + count - len(rows)]
            self._taken += len(more)
            rows += more
        return rows


class PackOperation(_Packer):
    """The packer of `PackIterDataset` as an operation for a `grain.DataLoader`, in place of its `Batch`.

    It cannot promise an exact resume: a DataLoader saves only its sampler, so the examples held in the window are lost.
    Nor can it promise equal steps on all hosts, or the same batches for any number of workers, as each packs what it
    happens to get. The cure is to plan first: `Pipeline.from_source(source, collator, ...).data_loader()`.

    It takes the arguments of `PackIterDataset`. If the overflow rule has cost anything, it logs the counts at the end.
    """

    def __call__(self, records: Iterator[grain.Record[Any]]) -> Iterator[grain.Record[Batch]]:
        latest = grain.RecordMetadata(index=0)

        def examples() -> Iterator[Any]:
            nonlocal latest
            for record in records:
                latest = record.metadata.remove_record_key()
                yield record.data

        stream, counts = examples(), dict.fromkeys(_COUNTS, 0)
        rows: list[list[Example]] = []
        while (window := self._next_window(stream, counts)) is not None:
            rows += window
            while len(rows) >= self.batch_size:
                yield grain.Record(latest, self.collator.fill(rows[: self.batch_size]))
                del rows[: self.batch_size]
        if counts["truncated"] or counts["dropped"]:
            logger.warning("overflow: %s has cost %s", self.overflow, counts)
        if rows:
            yield grain.Record(latest, self.collator.fill(rows + [[]] * (self.batch_size - len(rows))))
