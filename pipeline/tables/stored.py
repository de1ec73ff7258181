"""The examples of a store."""

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.identity import without_fields
from oneshape.collators.inputs import IGNORE
from oneshape.collators.layouts import WEIGHT
from oneshape.core.errors import PositionError
from oneshape.core.examples import Example, Examples, Ragged, Rows, starts_of
from oneshape.encoders.carried import KEPT, from_words, words_each
from oneshape.encoders.reading import Reading
from oneshape.encoders.source import Decoder
from oneshape.fs.folder import fingerprint
from oneshape.planning.build import Planned
from oneshape.planning.plan import WHOLE, Spans
from oneshape.prepare.pinned import Cache, as_stored
from oneshape.prepare.plans import stored_plan
from oneshape.selection.choices import Choices
from oneshape.selection.members import chosen
from oneshape.selection.names import Name, Names
from oneshape.store import origin
from oneshape.store.digest import Digest, example_hash
from oneshape.store.reader import Store
from oneshape.tables.table import Data, Table, brief

_HASHED_AT_ONCE = 1024


class StoredTable(Table):
    """Examples of any family. Converted ones go from the store to the collator in columns, with no work for each.

    The sizes of cuttable examples are their lengths, and the loss tokens of any piece of one can be counted.
    """

    def __init__(
        self, choices: Choices, collator: Collator, decoder: Decoder, reading: Reading, skip_errors: bool, cache: Cache
    ) -> None:
        super().__init__(collator)
        self.store = store = choices.names.store
        self.choices, self._decoder, self.reading = choices, decoder, reading
        self._skip_errors, self._cache = skip_errors, cache
        self.data, self.skipped = Data.of(_digest(store.manifest["shards"])), store.skipped
        self.folder, self.unmatched = store.folder.path, {label: n for label, (_, n) in choices.counts.items() if n}
        self._attached = {name: each for each in choices.attachments for name in each.fields}
        self.attached = fingerprint([each.digest for each in choices.attachments])[:16] if self._attached else ""
        self.encoding, self.inputs = _encoding(store), store.manifest["recipe"]["inputs"]
        self._converted = store.manifest["converted"]
        self.cuttable &= self._converted
        # Only payloads are decoded during training; all else was checked when the store was written.
        self.masks_failures = skip_errors and bool(store.payloads)
        self._all = list(dict.fromkeys([*store.columns, *self._attached]))
        self._filled = [name for name in self._all if name != KEPT]
        self._held: Sequence[Ragged] | None = None

    def __len__(self) -> int:
        return len(self.store)

    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        columns = [self._size(name, examples) for name in names]
        return self._inside_frame(columns[0][:, None] if len(columns) == 1 else np.stack(columns, axis=1), names)

    def read(self, spans: Spans, truncate: bool) -> Rows:
        if not self._converted or self._divides(spans):
            return self.examples(spans, truncate)
        examples = self._columns(self._filled, spans, self._held)
        if truncate and not self.cuttable:
            budget = self.collator.budget
            over = np.flatnonzero((self.sizes(list(budget), spans.example) > list(budget.values())).any(axis=1))
            if len(over):
                items, oversize = list(examples.each), Spans(spans.offsets, *(array[over] for array in spans[1:]))
                for at, shortened in zip(over.tolist(), self.pieces(oversize, True), strict=True):
                    items[at] = shortened
                examples = Examples.of(items)
        examples.whole = lambda: self.examples(spans, truncate).examples.each
        return Rows(examples, spans.offsets)

    @property
    def is_far(self) -> bool:
        """Whether each example takes a request to a bucket, and is nothing but its `words`."""
        return self.store.folder.remote and self._converted and not (self.store.payloads or self.store.in_place)

    def words(self, spans: Spans, names: Sequence[str] | None = None) -> list[Ragged]:
        """What is stored for these spans, in each column that it takes to fill a batch."""
        runs = self._framed(spans) if self._frame else None
        return self.store.folder.each(
            lambda name: self._words(name, spans, runs), self._filled if names is None else names
        )

    @property
    def words_identity(self) -> list[Any]:
        """All that decides `words`, besides the store."""
        fields = [field and field.per_token and words_each(field) for field in map(self.needs.fields.get, self._filled)]
        return [self._filled, fields, self.attached, self._frame and repr(self.needs.objective)]

    def holding(self, words: Sequence[Ragged] | None) -> Self:
        if words is None:
            return self
        other = copy.copy(self)
        other._held = words
        return other

    def uncached(self) -> Self:
        """The same, for reading each part of the store once."""
        other = copy.copy(self)
        other.store = self.store.cached(0)
        return other

    def fetch(self, spans: Spans) -> Sequence[Any]:
        if self.store.payloads:
            self.store.prefetch(spans.example)
        if (trees := self.are_trees(spans.example)).any():
            # A part of a tree needs the tokens that it shares with the rest.
            spans = spans._replace(start=spans.start * ~trees, stop=np.where(trees, WHOLE, spans.stop))
        places = zip(*(array.tolist() for array in self.store.locate(spans.example)), strict=True)
        return list(zip(self._columns(self._all, spans).each, places, strict=True))

    def restore(self, fetched: Any, index: int, start: int, stop: int) -> Example:
        columns, place = fetched
        payload = self.store.payloads.read(*place)
        example, kept = self._decoder.example(columns, payload)
        if not (self.cuttable or (self._converted and self.needs.columns is not None)):
            example = self.collator.convert(example if self.needs.columns is None else {**kept, **example})
        if self.needs.gathers in example:
            example = self.cut(example, start, stop)
        if payload is not None and not self._converted:
            advice = "The media decodes to more than its header says; encode it again."
            self.require_planned_size(example, index, advice)
        return {**kept, **example}

    def place(self, index: int) -> str:
        return self.store.place(index)

    def chosen(self, selection: Mapping[str, Any]) -> tuple[np.ndarray | None, dict[str, int]]:
        if not selection:
            return None, {}
        mask, left_out = self.mask(selection)
        return np.flatnonzero(mask), left_out

    def mask(self, selection: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, int]]:
        """`chosen`, with a truth value for each example."""
        return chosen(self.store, selection, self.choices.marks, self._validation_keys)

    def names(self, source: str, examples: np.ndarray) -> list[Name]:
        places = zip(*(numbers.tolist() for numbers in self.store.origins(examples)), strict=True)
        return [Name(source, self.choices.names.files[file], record) for file, record in places]

    def parts(self, examples: np.ndarray) -> np.ndarray:
        return self.choices.names.parts(examples)

    def origins(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.store.origins(examples)

    def keys(self) -> np.ndarray:
        return self.store.all_numbers("key")

    @functools.cached_property
    def first_key(self) -> str:
        return self.store.manifest.get("first_key") or f"{self.store.numbers('key', np.zeros(1, np.int64))[0]:x}"

    @property
    def made_for(self) -> str:
        return origin.label_of(self.store.folder) or ""

    def beginnings(self, counts: Sequence[int]) -> Iterator[Data]:
        """It reads a part of one shard for each count, and no example twice."""
        shards, columns = self.store.manifest["shards"], self.store.columns
        within = np.array(counts[: bisect.bisect_left(counts, len(self))], np.int64)
        ends = self.store.locate(within)[0]
        # Kept columns are hashed only for a family that reads them, and a weight only if the record gave one.
        ways = itertools.product(
            dict.fromkeys([tuple(n for n in columns if n != KEPT), tuple(columns)]), {False, WEIGHT in columns}
        )
        for (names, drop_ones), shard in itertools.product(ways, np.unique(ends).tolist()):
            digest, own = _digest(shards[:shard]), within[ends == shard].tolist()
            hashes = self._hashes(names, drop_ones, range(digest.examples, own[-1]))
            for count in own:
                yield Data.of(digest := digest.extend(list(itertools.islice(hashes, count - digest.examples))))

    def found(self, data: Data, encoding: Mapping[str, Any] | None = None) -> Self | None:
        collator = without_fields(self.collator, self._attached)
        stores, wanted = self._cache.find(str(data), collator), encoding or self.encoding
        if (store := min(stores, key=lambda each: _encoding(each) != wanted, default=None)) is None:
            return None
        return self._plain(store)

    def for_all_hosts(self) -> Self:
        other = copy.copy(self)
        other.store = self.store.for_all_hosts()
        return other

    def kept(self, recipe: dict[str, Any], build: Callable[[], Planned]) -> Planned:
        return stored_plan(self.store, recipe, build)

    def loss_tokens(self, spans: Spans, truncate: bool) -> np.ndarray:
        if not self.cuttable:
            return super().loss_tokens(spans, truncate)
        shard, local = self.store.locate(spans.example)
        length = self.store.spans("input_ids", shard, local)[1]
        stop, skip = np.minimum(spans.stop, length), 0 if self.needs.trains_first_token else 1
        counts = stop - spans.start - skip
        if "labels" in self.store.columns:
            first, labelled = self.store.spans("labels", shard, local)
            has = np.flatnonzero(labelled)
            # The store counts a whole example's labels after the first, so at most that first one is left to read.
            whole = (spans.start[has] == 0) & (stop[has] == length[has])
            unread = np.where(whole, 1 - skip, counts[has])
            labels = self.store.tokens("labels", shard[has], (first + spans.start + skip)[has], unread)
            counted = self.store.numbers("size.loss_tokens", spans.example[has])
            counts[has] = np.diff(starts_of(labels != IGNORE)[starts_of(unread)]) + np.where(whole, counted, 0)
        return counts

    def shortened_sizes(self, examples: np.ndarray) -> np.ndarray:
        if not self.cuttable:
            # An example that truncation drops needs no attached values.
            return Table.shortened_sizes(self._plain(self.store) if self._attached else self, examples)
        length = self.limits["tokens"]
        sizes = np.ones((len(examples), len(self.collator.budget)), np.int64)
        sizes[:, 0] = length
        if "labels" in self.store.columns:
            labelled = np.flatnonzero(self.store.spans("labels", *self.store.locate(examples))[1])
            for part in np.array_split(labelled, len(labelled) * length // 2**22 + 1):
                start = np.zeros(len(part), np.int64)
                heads = Spans(np.arange(len(part) + 1), examples[part], start, start + length)
                sizes[part[self.loss_tokens(heads, True) == 0]] = 0
        return sizes

    def _plain(self, store: Store) -> Self:
        """The table of a store, with nothing attached."""
        choices = Choices(self.choices.marks, Names(store, self.choices.names.base))
        collator = without_fields(self.collator, self._attached)
        return type(self)(choices, collator, self._decoder, Reading(), self._skip_errors, self._cache)

    def _validation_keys(self, examples: int, digest: str, take: float | None) -> np.ndarray:
        if (table := self.found(Data(examples, digest))) is None:
            raise PositionError(
                f"the run has left out the copies of a validation set of {examples:,} examples, whose store is not in "
                "the cache. List that set again, or run `oneshape prepare` on the configuration that had it."
            )
        return table.keys()[table.members({"take": take})]

    def _size(self, name: str, examples: np.ndarray | None) -> np.ndarray:
        store = self.store
        if not self.cuttable:
            return store.all_numbers(f"size.{name}") if examples is None else store.numbers(f"size.{name}", examples)
        if name == "segments" and (listed := self.needs.gathers or "") in store.columns:
            return np.maximum(self._lengths(listed, examples), 1)
        if name != "tokens":
            return np.full(len(self if examples is None else examples), name == "segments", np.int64)
        return self._lengths("input_ids", examples)

    def _lengths(self, column: str, examples: np.ndarray | None) -> np.ndarray:
        if examples is None:
            return self.store.all_numbers(f"ends.{column}")
        return self.store.spans(column, *self.store.locate(examples))[1]

    def _divides(self, spans: Spans) -> bool:
        """Whether any span is a part of a tree."""
        if self.needs.gathers not in self.store.columns:
            return False
        partial = spans.stop - spans.start < self._lengths("input_ids", spans.example)
        return bool(self.are_trees(spans.example[partial]).any())

    def _columns(self, names: Sequence[str], spans: Spans, held: Sequence[Ragged] | None = None) -> Examples:
        each = zip(names, map(self.needs.fields.get, names), held or self.words(spans, names), strict=True)
        return Examples(len(spans.example), {name: from_words(own, f) if f else own for name, f, own in each})

    def _framed(self, spans: Spans) -> Spans:
        """The runs of tokens that make up each piece, three for each."""
        shard, local = self.store.locate(spans.example)
        first, lengths = self.store.spans("input_ids", shard, local)
        ends = [self.store.tokens("input_ids", shard, at, np.ones_like(at)) for at in (first, first + lengths - 1)]
        runs = self.needs.objective.runs(np.stack(ends, axis=1), lengths, spans.start, spans.stop)  # type: ignore[union-attr]
        return Spans(3 * spans.offsets, np.repeat(spans.example, 3), *(each.ravel() for each in runs))

    def _words(self, name: str, spans: Spans, runs: Spans | None) -> Ragged:
        field = self.needs.fields.get(name)
        whole = name == KEPT or (field and not field.per_token)
        _, examples, start, stop = spans if whole or runs is None else runs
        if whole:
            start, stop = np.zeros_like(start), np.full_like(stop, WHOLE)
        elif field and name not in self._attached:
            start, stop = start * (words := words_each(field)), np.minimum(stop, WHOLE // words) * words
        column = self._attached.get(name, self.store).pieces(name, examples, start, stop)
        if runs is not None and not whole:
            column.lengths = column.lengths.reshape(-1, 3).sum(axis=1)
        return column

    def _hashes(self, names: tuple[str, ...], drop_ones: bool, examples: range) -> Iterator[int]:
        """What the encoder's hashes were, wherever the store holds its drafts as they came."""
        store = self.store
        for first in examples[::_HASHED_AT_ONCE]:
            some = np.arange(first, min(first + _HASHED_AT_ONCE, examples.stop))
            columns = [store.pieces(name, some, np.zeros_like(some), np.full_like(some, WHOLE)) for name in names]
            for shard, index, *arrays in zip(*(part.tolist() for part in store.locate(some)), *columns, strict=True):
                present = {name: array for name, array in zip(names, arrays, strict=True) if array is not None}
                if drop_ones and WEIGHT in present and present[WEIGHT].view(np.float32)[0] == 1:
                    del present[WEIGHT]
                payload = store.payloads.read(shard, index) if store.payloads else None
                yield example_hash({"columns": present, "payload": payload})


def _encoding(store: Store) -> dict[str, Any]:
    recipe = as_stored(store.manifest["recipe"])
    return brief({"reading": recipe["reading"]} | recipe["encoder"] | recipe["options"])


def _digest(shards: Sequence[Mapping[str, Any]]) -> Digest:
    return functools.reduce(Digest.then, (Digest(int(each["digest"]), each["examples"]) for each in shards), Digest())
