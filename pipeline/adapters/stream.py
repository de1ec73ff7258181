"""Packing for streams, whose sizes cannot be known first: a window of examples at a time is planned and filled."""

import copy
import json
import logging
import sys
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
from oneshape.planning.rest import rest_spans
from oneshape.schedule.source import Rules
from oneshape.tables.live import LiveTable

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
        examples, sizes = self._read(stream, counts)
        if not examples:
            return None
        table = LiveTable(list(examples.values()), self.collator, sizes, converted_from=first)
        # The examples that were left out have numbers too.
        vars(table).update(place=lambda index: f"example {list(examples)[index]}")
        rules = Rules.choose(table, RunOptions(batch_size=self.batch_size, packing="whole"), self.overflow)
        plan, cost, _ = rules.plan(table, None)
        for name in _COUNTS[1:]:
            counts[name] += cost.lost.get("tokens", 0) if name == "lost_tokens" else getattr(cost, name)
        spans = rest_spans(plan, np.arange(len(plan)), derive(self.seed, first))
        return list(table.read(spans, self.overflow == "truncate"))

    def _read(self, stream: Iterator[Any], counts: dict[str, int]) -> tuple[dict[int, Example], list[dict[str, int]]]:
        """The converted examples of a window by their numbers in the stream, and their sizes."""
        collator, examples, sizes = self.collator, {}, []
        room = {name: limit * self.window_rows for name, limit in collator.budget.items() if limit}
        for number, record in enumerate(stream, counts["examples"]):
            counts["examples"] += 1
            try:
                if (admitted := collator.admit(record)) is None:
                    continue
                example = collator.convert(admitted)
                if collator.random:
                    example = collator.convert({**example, "seed": derive(self.seed, number)})
            except DataError as error:
                raise DataError(f"example {number}: {error}") from error.__cause__
            examples[number] = example
            sizes.append(size := collator.size(example))
            for name in room:
                room[name] -= size.get(name, 0)
            if min(room.values()) <= 0:
                break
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
            if self._taken > len(self._rows or ()):
                raise PositionError(
                    f"the state is {self._taken} rows into a window, but the stream now gives {len(self._rows or ())}. "
                    "Restore it into a new iterator over the same examples."
                )
            if self._rows is None:
                break
            more = self._rows[self._taken : self._taken + count - len(rows)]
            self._taken += len(more)
            rows += more
        return rows


class PackOperation(_Packer):
    """The packer of `PackIterDataset` as an operation for a `grain.DataLoader`, in place of its `Batch`.

    The loader's checkpoints are exact. Each worker packs its own examples, so the batches depend on the number of
    workers, and hosts may take different numbers of steps. `Pipeline.from_source(...).data_loader()` has neither limit.

    It takes the arguments of `PackIterDataset`. If the overflow rule has cost anything, it logs the counts at the end.
    """

    def __call__(self, records: Iterator[grain.Record[Any]]) -> Iterator[grain.Record[Batch]]:
        if not isinstance(records, grain.DatasetIterator):
            raise ConfigError(
                f"PackOperation: found a {type(records).__name__}, expected the records of a grain.DataLoader, whose "
                "checkpoint must hold the packer's place too. List it in `operations` itself, or use PackIterDataset."
            )
        return _OperationIterator(records, self)


class _LoaderExamples(grain.DatasetIterator[Any]):
    """The examples in a loader's records, with the state that those had before `_OperationIterator` took it over."""

    def __init__(self, records: grain.DatasetIterator[grain.Record[Any]]) -> None:
        super().__init__(records)
        self._records, self._get, self._set = records, records.get_state, records.set_state
        self.latest = grain.RecordMetadata(index=0)

    def __next__(self) -> Any:
        record = next(self._records)
        self.latest = record.metadata
        return record.data

    def get_state(self) -> dict[str, Any]:
        return self._get()

    def set_state(self, state: dict[str, Any]) -> None:
        self._set(state)


class _OperationIterator(Iterator[grain.Record[Batch]]):
    """Puts the packer's state into a loader's checkpoint.

    A loader asks only an operation's input for its state, and saves one integer of that for each worker. So this
    answers in the input's place, with an integer whose bytes are the packer's state in JSON.
    """

    def __init__(self, records: grain.DatasetIterator[grain.Record[Any]], packer: _Packer) -> None:
        self._examples, self._packer = _LoaderExamples(records), packer
        self._batches = _PackIterator(self._examples, packer)
        self._first = self._batches.get_state()
        vars(records).update(get_state=self._get_state, set_state=self._set_state)

    def __next__(self) -> grain.Record[Batch]:
        if (batch := next(self._batches, None)) is None:
            if (counts := self._batches.counts)["truncated"] or counts["dropped"]:
                logger.warning("overflow: %s has cost %s", self._packer.overflow, counts)
            raise StopIteration
        index, rng = self._examples.latest.index, self._examples.latest.rng
        if rng is not None:
            # A window's batches share its last record, but a random transform must not depend on the batches before.
            rng = np.random.default_rng([copy.deepcopy(rng).integers(2**63), self._batches.get_state()["taken"]])
        return grain.Record(grain.RecordMetadata(index=index, rng=rng), batch)

    def _get_state(self) -> dict[str, Any]:
        return {"next_index": int.from_bytes(json.dumps(self._batches.get_state()).encode())}

    def _set_state(self, state: dict[str, Any]) -> None:
        if (number := state.get("next_index", 0)) > sys.maxsize:
            self._batches.set_state(json.loads(number.to_bytes((number.bit_length() + 7) // 8)))
        else:
            # This is from a loader with no packer, such as one that ended in `Batch`.
            self._batches.set_state(self._first | {"parent": state})
