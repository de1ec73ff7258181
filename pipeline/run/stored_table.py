"""The examples of a store."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from oneshape.collators.base import Collator, Example
from oneshape.collators.families.causal_lm import CausalLM
from oneshape.collators.inputs import IGNORE
from oneshape.collators.token_rows import TokenRows
from oneshape.encoders.base import Encoder
from oneshape.planning.plan import Spans, ranges, starts_of
from oneshape.run.table import Table
from oneshape.store.reader import Store


class StoredTable(Table):
    """Examples of any family, which the encoder restores one at a time."""

    def __init__(self, store: Store, collator: Collator, encoder: Encoder | None, skip_errors: bool = False) -> None:
        super().__init__(collator)
        self.store, self._encoder = store, encoder
        self.data, self.skipped = store.manifest["data"], store.skipped
        # Only payloads are decoded during training; all else was checked when the store was written.
        self.masks_failures = skip_errors and bool(store.payloads)

    def __len__(self) -> int:
        return len(self.store)

    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        columns = [self._size(name, examples) for name in names]
        return columns[0][:, None] if len(columns) == 1 else np.stack(columns, axis=1)

    def example(self, index: int) -> Example:
        shard, local = self.store.locate(np.array([index]))
        columns = {
            name: self.store.tokens(name, shard, *self.store.spans(name, shard, local)) for name in self.store.columns
        }
        stored = {name: array for name, array in columns.items() if len(array)}
        payload = self.store.payloads.read(int(shard[0]), int(local[0]))
        example = self.collator.convert(self._encoder.restore(stored, payload) if self._encoder else stored)
        if payload is not None:
            self.require_planned_size(
                example, index, "The media decodes to more than its header says; encode it again."
            )
        return example

    def read(self, spans: Spans, truncate: bool) -> Sequence[Sequence[Example | None]]:
        self.store.prefetch(spans.example)
        return super().read(spans, truncate)

    def place(self, index: int) -> str:
        return self.store.place(index)

    def members(self, holdout: float | None = None, split: str = "train") -> np.ndarray | None:
        """A record's side depends on its content alone: it stays put as data is added, and its copies go with it."""
        if not holdout:
            return None
        held_out = self.store.all_numbers("key") < int(Fraction(str(holdout)) * 2**63)
        return np.flatnonzero(held_out == (split == "validation"))

    def _size(self, name: str, examples: np.ndarray | None) -> np.ndarray:
        name = f"size.{name}"
        return self.store.all_numbers(name) if examples is None else self.store.numbers(name, examples)


class TokenTable(StoredTable):
    """Examples of `causal_lm`, read a whole batch at a time."""

    collator: CausalLM

    def __init__(self, store: Store, collator: CausalLM) -> None:
        super().__init__(store, collator, None)
        self._labelled = "labels" in store.columns

    def read(self, spans: Spans, truncate: bool) -> TokenRows:
        (tokens, counts), labels = self.store.pieces("input_ids", spans), None
        if self._labelled:
            shard, local = self.store.locate(spans.example)
            first, length = self.store.spans("labels", shard, local)
            has = length > 0
            labels = self.store.tokens("labels", shard[has], (first + spans.start)[has], counts[has])
            if not has.all():
                given, labels = labels, tokens.copy()
                labels[ranges(starts_of(counts)[:-1][has], counts[has])] = given
        return TokenRows(tokens, labels, counts, spans.offsets)

    def loss_tokens(self, spans: Spans, truncate: bool) -> np.ndarray:
        shard, local = self.store.locate(spans.example)
        length = self.store.spans("input_ids", shard, local)[1]
        stop, skip = np.minimum(spans.stop, length), 0 if self.collator.predicts_first_token else 1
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
        length = self.collator.budget["tokens"]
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
        if name == "segments":
            return np.ones(len(self if examples is None else examples), np.int64)
        if examples is None:
            return self.store.all_numbers("ends.input_ids")
        return self.store.spans("input_ids", *self.store.locate(examples))[1]
