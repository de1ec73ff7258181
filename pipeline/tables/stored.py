"""The examples of a store."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from fractions import Fraction
from typing import Any

import numpy as np

from oneshape.collators.base import Collator
from oneshape.collators.inputs import IGNORE
from oneshape.core.examples import Column, Example, Examples, Rows, starts_of
from oneshape.encoders.carried import KEPT, from_words, words_each
from oneshape.encoders.reading import Reading
from oneshape.encoders.source import Decoder
from oneshape.planning.build import Planned
from oneshape.planning.permutation import derive_all
from oneshape.planning.plan import WHOLE, Spans
from oneshape.prepare.plans import stored_plan
from oneshape.store.reader import Store
from oneshape.store.remote_array import RemoteArray
from oneshape.tables.appended import begins_with
from oneshape.tables.table import Table

_TAKE_SALT = 0x74616B65
"""Makes `take` independent of the holdout, which goes by the same hashes."""


class StoredTable(Table):
    """Examples of any family. Those of a columnar one go from the store to the collator with no work for each."""

    def __init__(self, store: Store, collator: Collator, decoder: Decoder, reading: Reading, skip_errors: bool) -> None:
        super().__init__(collator)
        self.store, self._decoder, self.reading = store, decoder, reading
        self.data, self.skipped = store.manifest["data"], store.skipped
        # Only payloads are decoded during training; all else was checked when the store was written.
        self.masks_failures = skip_errors and bool(store.payloads)
        self._converted = self.cuttable or (self.needs.columnar and "revision" in store.manifest)
        self._filled = [name for name in store.columns if name != KEPT]

    def __len__(self) -> int:
        return len(self.store)

    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        columns = [self._size(name, examples) for name in names]
        return columns[0][:, None] if len(columns) == 1 else np.stack(columns, axis=1)

    def read(self, spans: Spans, truncate: bool) -> Rows:
        if not self._converted:
            return self.examples(spans, truncate)
        examples = self._columns(self._filled, spans)
        if truncate and not self.cuttable:
            budget = self.collator.budget
            over = np.flatnonzero((self.sizes(list(budget), spans.example) > list(budget.values())).any(axis=1))
            if len(over):
                items = list(examples.each)
                for at in over.tolist():
                    items[at] = self._piece((items[at], None), spans.example[at], 0, WHOLE, truncate=True)
                examples = Examples.of(items)
        return Rows(examples, spans.offsets)

    def fetch(self, spans: Spans) -> Sequence[Any]:
        if self.store.payloads:
            self.store.prefetch(spans.example)
        places = zip(*(array.tolist() for array in self.store.locate(spans.example)), strict=True)
        return list(zip(self._columns(self.store.columns, spans).each, places, strict=True))

    def restore(self, fetched: Any, index: int, start: int, stop: int) -> Example:
        columns, place = fetched
        payload = place and self.store.payloads.read(*place)
        example, kept = self._decoder.example(columns, payload)
        if not self.cuttable:
            example = self.collator.convert(example if self.needs.columns is None else {**kept, **example})
        if payload is not None:
            advice = "The media decodes to more than its header says; encode it again."
            self.require_planned_size(example, index, advice)
        return {**kept, **example}

    def _columns(self, names: Sequence[str], spans: Spans) -> Examples:
        if self.store.folder.remote:
            context = copy_context()
            found = self.store.folder.each(lambda name: context.copy().run(self._column, name, spans), names)
            columns = dict(zip(names, found, strict=True))
        else:
            columns = {name: self._column(name, spans) for name in names}
        return Examples(len(spans.example), columns)

    def _column(self, name: str, spans: Spans) -> Column:
        _, examples, start, stop = spans
        field = self.needs.fields.get(name)
        if name == KEPT or (field and not field.per_token):
            start, stop = np.zeros_like(start), np.full_like(stop, WHOLE)
        elif field:
            start, stop = start * (words := words_each(field)), np.minimum(stop, WHOLE // words) * words
        column = self.store.pieces(name, examples, start, stop)
        return from_words(column, field) if field else column

    def place(self, index: int) -> str:
        return self.store.place(index)

    def members(self, holdout: float | None = None, split: str = "train") -> np.ndarray | None:
        """A record's side depends on its content alone: it stays put as data is added, and its copies go with it."""
        if not holdout:
            return None
        held_out = self.store.all_numbers("key") < int(Fraction(str(holdout)) * 2**63)
        return np.flatnonzero(held_out == (split == "validation"))

    def taken(self, members: np.ndarray | None, take: float) -> np.ndarray:
        """Those with the lowest hashes, so that a smaller count or share is part of every larger one."""
        members = np.arange(len(self)) if members is None else members
        ranks = derive_all(self.store.all_numbers("key")[members], _TAKE_SALT)
        if isinstance(take, int):
            return members[np.sort(np.argsort(ranks, kind="stable")[:take])]
        return members[ranks <= int(Fraction(str(take)) * 2**63) - 1]

    def begins_with(self, data: str) -> bool:
        return begins_with(self.store, data)

    def kept(self, recipe: dict[str, Any], build: Callable[[], Planned]) -> Planned:
        planned, shelf = stored_plan(self.store.folder, recipe, build), self.store.shelf
        for name, array in planned.plan.arrays.items():
            if shelf and isinstance(array, RemoteArray):
                planned.plan.arrays[name] = array.cached(shelf.gigabytes)
        return planned

    def _size(self, name: str, examples: np.ndarray | None) -> np.ndarray:
        name = f"size.{name}"
        return self.store.all_numbers(name) if examples is None else self.store.numbers(name, examples)


class TokenTable(StoredTable):
    """Examples that are plain runs of tokens. Their sizes are their lengths, and any piece can be counted."""

    @property
    def _labelled(self) -> bool:
        return "labels" in self.store.columns

    def loss_tokens(self, spans: Spans, truncate: bool) -> np.ndarray:
        shard, local = self.store.locate(spans.example)
        length = self.store.spans("input_ids", shard, local)[1]
        stop, skip = np.minimum(spans.stop, length), 0 if self.needs.trains_first_token else 1
        counts = stop - spans.start - skip
        if self._labelled:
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
        length = self.limits["tokens"]
        sizes = np.ones((len(examples), len(self.collator.budget)), np.int64)
        sizes[:, 0] = length
        if self._labelled:
            labelled = np.flatnonzero(self.store.spans("labels", *self.store.locate(examples))[1])
            for part in np.array_split(labelled, len(labelled) * length // 2**22 + 1):
                start = np.zeros(len(part), np.int64)
                heads = Spans(np.arange(len(part) + 1), examples[part], start, start + length)
                sizes[part[self.loss_tokens(heads, True) == 0]] = 0
        return sizes

    def _size(self, name: str, examples: np.ndarray | None) -> np.ndarray:
        if name != "tokens":
            return np.full(len(self if examples is None else examples), name == "segments", np.int64)
        if examples is None:
            return self.store.all_numbers("ends.input_ids")
        return self.store.spans("input_ids", *self.store.locate(examples))[1]
