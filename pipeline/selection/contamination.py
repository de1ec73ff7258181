"""Finds the examples that share a long run of words with a record of a benchmark, and tells that from boilerplate.

A run is boilerplate if many of a benchmark's records have it, or many of a source's examples. But a question may
have been copied many times, so an example that holds nearly all of a record's text always counts. A run that lies
mostly within boilerplate is no evidence either: by chance, the word after an instruction is often the same.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from oneshape.collators.needs import Needs
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Ragged
from oneshape.fs.folder import Folder
from oneshape.prepare.workers import Workers
from oneshape.records import payload
from oneshape.records.cells import is_harmless
from oneshape.records.unused import strings_of
from oneshape.selection import words
from oneshape.selection.lists import Listed
from oneshape.selection.marks import Marks, Result, marked
from oneshape.store.reader import Store

_FEW_EXAMPLES = 10
_FEW_RECORDS = 2
_MOST_RECORDS = 20
_NEARLY_ALL = 0.8
_TASK_VALUES = 2**24


class Match(NamedTuple):
    """An example, the record of a benchmark that it shares words with, and that record's text from those words on."""

    example: int
    place: str
    text: str


class _Runs(NamedTuple):
    """The runs of all benchmarks, in the order of their hashes. One may stand several times, for several texts.

    Attributes:
        texts: The text of each.
        needed: For each text, how many of its `own` runs make nearly all of it.
        own: Whether it is of a long text, and hardly any other record has it.
    """

    hashes: np.ndarray
    sieve: np.ndarray
    texts: np.ndarray
    own: np.ndarray
    needed: np.ndarray


class _Index:
    """The texts of the benchmarks: each string of a record, and all of them joined, for a question that is short."""

    def __init__(self, benchmarks: Sequence[Listed]) -> None:
        self.texts: list[bytes] = []
        self.places: list[str] = []
        records: list[int] = []
        of_record: list[int] = []
        for number, listed in enumerate(benchmarks):
            seen = set()
            for entry in listed:
                said = [
                    text.encode(errors="replace")
                    for text in strings_of({key: cell for key, cell in entry.cells.items() if not is_harmless(key)})
                ]
                if (joined := b" ".join(said)) not in seen:
                    seen.add(joined)
                    self.texts += said + [joined] * (len(said) > 1)
                    records += [len(self.places)] * (len(self.texts) - len(records))
                    self.places.append(entry.place)
                    of_record.append(number)
        self.records, self.benchmarks = np.array(records, np.int64), np.array(of_record, np.int64)
        found = words.words_of_texts(self.texts)
        hashes, ends, texts, firsts = words.runs_of(found.hashes.values, found.hashes.lengths)
        order = np.lexsort((texts, hashes))
        order = order[_starts(hashes[order], texts[order])]
        record = self.records[texts[order]]
        groups = np.cumsum(_starts(hashes[order], self.benchmarks[record])) - 1
        having = np.bincount(groups, _starts(hashes[order], record))[groups]
        sizes = np.bincount(self.benchmarks, minlength=len(benchmarks))
        kept = having <= np.clip(sizes // _MOST_RECORDS, _FEW_RECORDS, _MOST_RECORDS)[self.benchmarks[record]]
        places = firsts + texts * words.RUN
        kept = ~_near(places[order], ~kept)
        order, having = order[kept], having[kept]
        self.starts = places[order]
        own = (having <= _FEW_RECORDS) & (found.hashes.lengths[texts[order]] >= words.RUN)
        needed = np.maximum(np.ceil(_NEARLY_ALL * np.bincount(texts[order], own, len(self.texts))), 1)
        self.runs = _Runs(hashes[order], words.sieve_of(ends[order]), texts[order], own, needed)
        self.offsets = found.places[firsts[order]]
        self.unfindable = (sizes - np.bincount(self.benchmarks[np.unique(record[kept])], minlength=len(sizes))).tolist()
        for listed, size, lost in zip(benchmarks, sizes, self.unfindable, strict=True):
            if lost == size:
                raise DataError(
                    f"decontaminate: {listed.label} has no record with {words.SHORTEST} words of its own, so nothing "
                    "could be found. Name the benchmark's text, or leave the file out."
                )


@dataclass(frozen=True)
class _Search:
    """The work on some shards of a store, for any process.

    It gives the pairs of an example and a run that count in any case, those that do if the run turns out to be rare,
    and the runs that are known not to be. A pair is `example * runs + run`.
    """

    folder: Folder
    store: Store
    columns: list[str]
    spelling: words.Spelling
    runs: _Runs

    def __call__(self, shards: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        runs, count = self.runs, len(self.runs.hashes)
        sure, rare, common = [np.empty(0, np.int64)], np.empty(0, np.int64), np.zeros(count, bool)
        for run, columns in self.store.blocks(self.columns, shards):
            texts = (words.words_of(ids, self.spelling).hashes for ids in self._ids(run, columns))
            pairs = [words.find_runs(each.values, each.lengths, runs.hashes, runs.sieve) for each in texts]
            found = np.unique(np.concatenate(pairs)) + run.start * count
            own = found[runs.own[found % count]]
            _, firsts, held = np.unique(own // count * len(runs.needed) + runs.texts[own % count], True, False, True)
            sure.append(own[firsts[held >= runs.needed[runs.texts[own[firsts] % count]]]])
            rare = _still_rare(np.append(rare, found), common)
        return np.concatenate(sure), rare, np.flatnonzero(common)

    def _ids(self, run: range, columns: dict[str, Ragged]) -> Iterator[Ragged]:
        """Examples that were processed already have their ids in their payloads."""
        yield from columns.values()
        if self.store.payloads and len(bare := np.flatnonzero(sum(each.lengths for each in columns.values()) == 0)):
            ids = [np.empty(0, np.int32)] * len(run)
            for at, *place in zip(bare, *(part.tolist() for part in self.store.locate(bare + run.start)), strict=True):
                stored = payload.unpack(self.store.payloads.read(*place) or b"")[1]
                found = [
                    np.ravel(each)
                    for key in stored
                    if "_ids" in key and key.split("_ids")[0].endswith(("input", "text"))
                    for each in ([stored[key]] if isinstance(stored[key], np.ndarray) else stored[key])
                ]
                ids[at] = np.concatenate([ids[at], *found]).astype(np.int32)
            yield Ragged.of(ids)


class Decontamination:
    """Holds stores against the configuration's benchmarks."""

    def __init__(
        self, benchmarks: Sequence[Listed], tokenizer: Any, marks: Marks, workers: Workers, cache: Folder
    ) -> None:
        if tokenizer is None:
            raise ConfigError("decontaminate compares words, but no tokenizer is set. Set the one that made the ids.")
        self._benchmarks, self._tokenizer = benchmarks, tokenizer
        self._marks, self._workers, self._cache = marks, workers, cache

    def of(self, store: Store, needs: Needs, label: str) -> tuple[str | None, dict[str, int]]:
        """The mark of its contaminated examples, and their number for each benchmark."""
        facts = self._result(store, needs, label).facts
        return facts["mark"], {each.label: count for each, count in zip(self._benchmarks, facts["counts"], strict=True)}

    def unfindable(self) -> dict[str, int]:
        """For each benchmark, how many of its records are too short, or too like the others, to be looked for."""
        return {each.label: count for each, count in zip(self._benchmarks, self._index.unfindable, strict=True)}

    def matches(self, store: Store, needs: Needs, label: str) -> Iterator[Match]:
        """One for each contaminated example and benchmark."""
        index = self._index
        for pair in np.asarray(self._result(store, needs, label).arrays["pairs"]).tolist():
            example, run = divmod(pair, len(index.offsets))
            text = index.runs.texts[run]
            yield Match(
                example,
                index.places[index.records[text]],
                index.texts[text][index.offsets[run] :].decode(errors="ignore"),
            )

    @cached_property
    def _index(self) -> _Index:
        return _Index(self._benchmarks)

    @cached_property
    def _spelling(self) -> words.Spelling:
        return words.spelling_of(self._tokenizer)

    def _result(self, store: Store, needs: Needs, label: str) -> Result:
        recipe = {"store": store.folder.name, "decontaminate": [listed.digest for listed in self._benchmarks]}
        return self._marks.result(recipe, lambda: self._search(store, needs, label))

    def _search(self, store: Store, needs: Needs, label: str) -> Result:
        index, count = self._index, len(self._index.offsets)
        columns = [name for name in store.columns if "input_ids" in name]
        columns += ["labels"] if needs.target or (not columns and "labels" in store.columns) else []
        columns = columns or ["input_ids"]
        tasks = store.shard_groups(columns, _TASK_VALUES)
        sure, rare, common = [], np.empty(0, np.int64), np.zeros(count, bool)
        # To read a token takes a small part of the time that it took to make it, so processes pay only on many.
        with self._workers(
            _Search(self._cache, store.cached(0), columns, self._spelling, index.runs),
            (len(tasks) - 1) * _TASK_VALUES // 4,
        ) as pool:
            waiting, started = iter(tasks), deque[Any]()
            for _ in tqdm(tasks, desc=f"Decontaminating {label}"[:60], delay=1):
                started.extend(
                    pool.submit(task) for _, task in zip(range(pool.width - len(started)), waiting, strict=False)
                )
                certain, uncertain, frequent = started.popleft().result()
                sure.append(certain)
                common[frequent] = True
                rare = _still_rare(np.append(rare, uncertain), common)
        pairs = np.concatenate([*sure, rare[~_near(index.starts, common)[rare % count]]])
        benchmarks = index.benchmarks[index.records[index.runs.texts[pairs % count]]]
        order = np.lexsort((index.offsets[pairs % count], benchmarks, pairs // count))
        order = order[_starts(pairs[order] // count, benchmarks[order])]
        mask = np.zeros(len(store), bool)
        mask[pairs // count] = True
        mark, arrays = marked(mask)
        counts = np.bincount(benchmarks[order], minlength=len(self._benchmarks)).tolist()
        return Result({"mark": mark, "counts": counts}, arrays | {"pairs": pairs[order]})


def _still_rare(pairs: np.ndarray, common: np.ndarray) -> np.ndarray:
    """The pairs whose runs are not common, once those that too many of the pairs have are noted as such."""
    runs, counts = np.unique(pairs % len(common), return_counts=True)
    common[runs[counts > _FEW_EXAMPLES]] = True
    return pairs[~common[pairs % len(common)]]


def _near(starts: np.ndarray, boilerplate: np.ndarray) -> np.ndarray:
    """Whether each run, given by the place of its first word, has fewer than `SHORTEST` words beside boilerplate."""
    marked = np.sort(starts[boilerplate])
    return np.searchsorted(marked, starts - words.SHORTEST, "right") < np.searchsorted(marked, starts + words.SHORTEST)


def _starts(*columns: np.ndarray) -> np.ndarray:
    """Whether each place differs in any column from the one before."""
    return np.append(True, np.any([column[1:] != column[:-1] for column in columns], axis=0))[: len(columns[0])]
