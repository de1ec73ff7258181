"""A copy of one pass's rows in the order of training, so that a host's share of a step is one request to a bucket.

It is kept like a plan. Each file `NNNNNN.rows` holds as many rows, end to end, and `NNNNNN.ends.npy` says where each
ends. A row is a record: MessagePack, and then a checksum of that, of its file's name and of its number in the file.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import xxhash

from oneshape.core.examples import Ragged, starts_of
from oneshape.fs.folder import MANIFEST, Folder, fingerprint
from oneshape.planning.build import PLANNING, Planned
from oneshape.planning.plan import Spans
from oneshape.store.array_file import DTYPES, ArrayInfo
from oneshape.store.remote_array import open_array
from oneshape.store.shard import shard_file
from oneshape.tables.stored import StoredTable

_AT_ONCE = 1024


class Pieces(NamedTuple):
    """Some spans with their stored values. `numbers` is `[k, spans]`, and begins with example, start and stop."""

    numbers: np.ndarray
    columns: Sequence[Ragged] = ()

    @classmethod
    def joined(cls, parts: Sequence["Pieces"]) -> "Pieces":
        """Those of all parts."""
        columns = [
            Ragged(np.concatenate([c.values for c in own], dtype=np.int32), np.concatenate([c.lengths for c in own]))
            for own in zip(*(part.columns for part in parts), strict=True)
        ]
        return cls(np.concatenate([part.numbers for part in parts], axis=1), columns)

    def take(self, order: np.ndarray) -> "Pieces":
        """These of the spans."""
        return Pieces(self.numbers[:, order], [each.pieces(order, 0, each.lengths[order]) for each in self.columns])

    def records(self, offsets: np.ndarray) -> Iterable[bytes]:
        """The spans between each two offsets, as bytes."""
        numbers = np.vstack([self.numbers, *(each.lengths for each in self.columns)]).astype("<i8")
        sizes = [4 if (each.values >> 16).any() else 2 for each in self.columns]
        values = [each.values.astype(DTYPES[size], copy=False) for each, size in zip(self.columns, sizes, strict=True)]
        bounds = [starts_of(each.lengths)[offsets] for each in self.columns]
        for at, (first, stop) in enumerate(itertools.pairwise(offsets.tolist())):
            own = [each[ends[at] : ends[at + 1]].tobytes() for each, ends in zip(values, bounds, strict=True)]
            yield msgpack.packb([len(numbers), numbers[:, first:stop].tobytes(), sizes, own])

    @classmethod
    def of(cls, record: bytes) -> "Pieces":
        """The reverse of `records`."""
        count, raw, sizes, values = msgpack.unpackb(record)
        numbers, first = np.frombuffer(raw, "<i8").reshape(count, len(raw) // 8 // count), count - len(sizes)
        each = zip(values, sizes, numbers[first:], strict=True)
        return cls(numbers[:first], [Ragged(np.frombuffer(own, DTYPES[size]), lengths) for own, size, lengths in each])


def write_records(folder: Folder, name: str, records: Iterable[bytes]) -> np.ndarray:
    """Writes a file, and returns a 0 and then where each record ends."""
    with folder.writing(name) as path, open(path, "wb") as file:
        sizes = [file.write(each + _checksum(folder, name, at, each)) for at, each in enumerate(records)]
    return starts_of(np.array(sizes))


def read_records(folder: Folder, name: str, size: int, first: int, ends: Sequence[int]) -> list[Pieces]:
    """The records from number `first` on, which lie between these places of a file, with one request."""
    # What fails may have been harmed on the way, so it gets a second look.
    for _ in range(2):
        data = folder.read_range(name, size, ends[0], ends[-1])
        found = [data[start - ends[0] : stop - ends[0]] for start, stop in itertools.pairwise(ends)]
        if all(each[-8:] == _checksum(folder, name, at, each[:-8]) for at, each in enumerate(found, first)):
            return [Pieces.of(each[:-8]) for each in found]
    raise folder.damaged(name, "a row fails its checksum")


def _checksum(folder: Folder, name: str, number: int, record: bytes) -> bytes:
    return xxhash.xxh3_64_digest(record, xxhash.xxh3_64_intdigest(f"{folder.name}/{name}/{number}".encode()))


class OrderedPass:
    """The copy of one pass of a plan under one key, which need not exist."""

    def __init__(self, table: StoredTable, planned: Planned, key: int, number: int) -> None:
        self.table, self.planned, self.key, self.number = table, planned, key, number
        own = {"ordered": number, "key": str(key), "plan": planned.digest, "columns": table.words_identity}
        self.recipe = own | {"store": table.store.folder.name, "planning": PLANNING}
        self.folder = table.store.folder / "plans" / fingerprint(self.recipe)
        self.manifest: dict[str, Any] | None = self.folder.read_json(MANIFEST)
        self._ends: dict[int, np.ndarray] = {}

    def rows(self, rows: np.ndarray) -> list[Pieces]:
        """These rows of the pass, with one request for each run of neighbours."""
        assert self.manifest is not None
        wanted, each = np.unique(rows), self.manifest["rows_in_a_file"]
        runs = np.split(wanted, np.flatnonzero((np.diff(wanted) > 1) | (wanted[1:] % each == 0)) + 1)
        # Threads that replace each other's notes only cost a request.
        known, files = self._ends, np.unique(wanted // each).tolist()
        ends = {file: known[file] if file in known else self._read_ends(file) for file in files}
        self._ends = dict(list((known | ends).items())[-len(files) - 1 :])

        def read(run: np.ndarray) -> list[Pieces]:
            file, first = divmod(int(run[0]), each)
            own = ends[file][first : first + len(run) + 1].tolist()
            return read_records(self.folder, shard_file(file, "rows"), int(ends[file][-1]), first, own)

        found = list(itertools.chain(*self.folder.each(read, runs)))
        return [found[at] for at in np.searchsorted(wanted, rows).tolist()]

    def verify(self) -> None:
        """Reads every row against its checksum."""
        for first in range(0, len(self.planned.plan), _AT_ONCE):
            self.rows(np.arange(first, min(first + _AT_ONCE, len(self.planned.plan))))

    def _read_ends(self, file: int) -> np.ndarray:
        assert self.manifest is not None
        return open_array(self.folder, [shard_file(file, "ends.npy")], [ArrayInfo(*self.manifest["ends"][file])]).read(
            0
        )


def spans_of(rows: Sequence[Pieces], is_real: np.ndarray) -> tuple[Spans, Sequence[Ragged]]:
    """The spans of a batch in which these rows stand among empty ones, and their values."""
    counts, joined = np.zeros(len(is_real), np.int64), Pieces.joined(rows)
    counts[is_real] = [each.numbers.shape[1] for each in rows]
    return Spans(starts_of(counts), *joined.numbers), joined.columns
