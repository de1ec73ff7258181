"""Writes an `OrderedPass`. Reading the rows one by one would make the very requests that the copy is to spare.

So it is a sort that goes through the bucket, in three rounds of large reads:

    ask      each part of the pass lists the spans that it needs from each group of shards
    answer   each group is read from its start to its end, and its spans are listed by part
    write    each part collects its spans from all groups, and puts them in order
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from oneshape.fs.folder import Folder
from oneshape.planning.plan import Spans
from oneshape.planning.rest import rest_spans
from oneshape.prepare.plans import for_all_hosts
from oneshape.prepare.workers import Pool, Workers
from oneshape.store.array_file import write_array
from oneshape.store.shard import shard_file
from oneshape.tables.ordered import OrderedPass, Pieces, read_records, write_records

PART = 2**28
"""The values of a part, and of a group. A worker holds about three times as many, of four bytes each."""
_SLICES = 32


def write_in_order(copy: OrderedPass, workers: Workers, label: str) -> None:
    """Writes the copy, unless it is there."""

    def write() -> dict[str, Any]:
        store, names, rows = copy.table.store, copy.table.store.columns, len(copy.planned.plan)
        groups, values = store.shard_groups(names, PART), store.value_count(names)
        job = _Sort(copy, max(1, rows * PART // values), np.array([each.start for each in groups]))
        parts = range(-(-rows // job.rows))
        with workers(job, values // 8) as pool, tqdm(total=2 * len(parts) + len(groups), desc=label, delay=1) as bar:
            asked = np.array(_each(pool, bar, (("ask", part) for part in parts)))
            tasks = (("answer", group, asked[:, [group, group + 1, -1]]) for group in range(len(groups)))
            answered = np.array(_each(pool, bar, tasks))
            ends = _each(pool, bar, (("write", part, answered[:, [part, part + 1, -1]]) for part in parts))
        spent = [*(shard_file(at, "asked") for at in parts), *(shard_file(at, "answered") for at in range(len(groups)))]
        copy.folder.each(copy.folder.remove, spent)
        return {"rows_in_a_file": job.rows, "ends": ends}

    copy.folder.manifest(copy.recipe, write)


def _each(pool: Pool, bar: tqdm, tasks: Iterable[Any]) -> list[Any]:
    started, results = deque[Any](), []
    for task in tasks:
        started.append(pool.submit(task))
        if len(started) >= pool.width:
            results.append(started.popleft().result())
        bar.update()
    return results + [each.result() for each in started]


@dataclass(frozen=True)
class _Sort:
    """Until they are written, spans carry two more numbers: their row in the pass, and their place in its part."""

    copy: OrderedPass
    rows: int
    first_shards: np.ndarray

    @property
    def folder(self) -> Folder:
        return self.copy.folder

    def __call__(self, task: Sequence[Any]) -> Any:
        return getattr(self, task[0])(*task[1:])

    def ask(self, part: int) -> np.ndarray:
        plan, rows = for_all_hosts(self.copy.planned).plan, self._rows_of(part)[:-1]
        offsets, *spans = rest_spans(plan, self.copy.number * len(plan) + rows, self.copy.key)
        pieces = Pieces(np.stack([*spans, np.repeat(rows, np.diff(offsets)), np.arange(offsets[-1])]))
        groups = np.searchsorted(self.first_shards, self.copy.table.store.locate(spans[0])[0], "right") - 1
        return self._listed(shard_file(part, "asked"), pieces, groups, len(self.first_shards))

    def answer(self, group: int, places: np.ndarray) -> np.ndarray:
        numbers, table = self._collected("asked", group, places).numbers, self.copy.table.uncached()
        slices = np.array_split(numbers[:, np.lexsort(numbers[1::-1])], _SLICES, axis=1)
        read = (Pieces(own, table.words(Spans(np.array([0, own.shape[1]]), *own[:3].copy()))) for own in slices)
        pieces = Pieces.joined(list(read))
        return self._listed(shard_file(group, "answered"), pieces, pieces.numbers[3] // self.rows, len(places))

    def write(self, part: int, places: np.ndarray) -> list[int]:
        pieces = self._collected("answered", part, places)
        numbers, columns = pieces = pieces.take(np.argsort(pieces.numbers[4]))
        records = Pieces(numbers[:3], columns).records(np.searchsorted(numbers[3], self._rows_of(part)))
        ends = write_records(self.folder, shard_file(part, "rows"), records)
        return list(write_array(self.folder, shard_file(part, "ends.npy"), ends))

    def _rows_of(self, part: int) -> np.ndarray:
        """And the one after its last."""
        return np.arange(part * self.rows, min((part + 1) * self.rows, len(self.copy.planned.plan)) + 1)

    def _listed(self, name: str, pieces: Pieces, takers: np.ndarray, count: int) -> np.ndarray:
        order = np.argsort(takers, kind="stable")
        offsets = np.searchsorted(takers[order], np.arange(count + 1))
        return write_records(self.folder, name, pieces.take(order).records(offsets))

    def _collected(self, suffix: str, taker: int, places: np.ndarray) -> Pieces:
        """One record of each file of the round before. `places` has its start, its end and its file's size."""

        def read(file: int) -> Pieces:
            *ends, size = places[file].tolist()
            return read_records(self.folder, shard_file(file, suffix), size, taker, ends)[0]

        return Pieces.joined(self.folder.each(read, range(len(places))))
