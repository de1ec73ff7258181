"""The examples of a user's own random-access source, which is read again whenever a row is filled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from oneshape.collators.base import Collator
from oneshape.core.errors import ConfigError, DataError, located
from oneshape.core.examples import Example, Examples, Rows
from oneshape.planning.pack import size_table
from oneshape.planning.plan import Spans
from oneshape.store.digest import Digest, example_hashes
from oneshape.tables.table import Data, Table

_MEASURED_AT_ONCE = 512


class LiveTable(Table):
    """Reads each example once to learn its size, unless `sizes` gives upper bounds.

    A window of a stream is converted already: `converted_from` is the number of its first example, and `sizes` has what
    `Collator.size` gave for each.
    """

    _present: np.ndarray | None = None
    _converted = False
    _first = 0

    def __init__(
        self,
        source: Any,
        collator: Collator,
        sizes: Any = None,
        decode: Callable[[Any], Example] | None = None,
        *,
        converted_from: int | None = None,
    ) -> None:
        super().__init__(collator)
        if isinstance(source, Mapping | str | bytes) or not (
            hasattr(source, "__len__") and hasattr(source, "__getitem__")
        ):
            raise ConfigError(
                f"found a {type(source).__name__}, expected examples with a length that can be read by index. "
                "For a stream use PackIterDataset, and for files Pipeline.from_config."
            )
        if len(source) >= 2**62:
            raise ConfigError("the source has no end. Pass it before .repeat(), and set epochs=None.")
        self._source, self._decode = source, decode
        self._names = [*collator.budget, *(["group"] if collator.grouped else [])]
        self._names += ["segments"] if self.needs.gathers and "segments" not in self._names else []
        self.exact_sizes = sizes is None
        if converted_from is not None:
            self.exact_sizes, self._converted, self._first = True, True, converted_from
            self._sizes = np.array([[size.get(name, 0) for name in self._names] for size in sizes], np.int64)
        elif sizes is None:
            self._names.append("loss_tokens")
            self._sizes = self._measure()
        else:
            self._sizes = self._declared(sizes)
            self.data = Data(len(self), f"sizes {xxhash.xxh3_64_hexdigest(self._sizes.astype('<i8').tobytes())}")

    def __len__(self) -> int:
        return len(self._source)

    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        rows = self._sizes if examples is None else self._sizes[examples]
        return self._inside_frame(rows[:, [self._names.index(name) for name in names]], names)

    def chosen(self, selection: Mapping[str, Any]) -> tuple[np.ndarray | None, dict[str, int]]:
        """A filtered Grain dataset has None in place of the examples that it leaves out."""
        return self._present, {}

    def known_loss_tokens(self, examples: np.ndarray) -> np.ndarray | None:
        return super().known_loss_tokens(examples) if self.exact_sizes else None

    def read(self, spans: Spans, truncate: bool) -> Rows:
        records = self.fetch(spans)
        if self._converted and (self.sizes(list(self.limits)) <= list(self.limits.values())).all():
            return Rows(Examples.of(records), spans.offsets)
        if self.cuttable and not self._converted and (examples := self.collator.convert_batch(records)):
            lengths = examples.lengths("input_ids")
            counts = np.minimum(spans.stop + self._frame, lengths) - spans.start
            plain = not self._frame or (counts == lengths).all()
            if plain and (lengths <= self._sizes[spans.example, 0]).all() and counts.min() > 0:
                return Rows(
                    examples if (counts == lengths).all() else examples.pieces(spans.start, counts), spans.offsets
                )
        return self.examples(spans, truncate, records)

    def fetch(self, spans: Spans) -> Sequence[Any]:
        return self._records(spans.example.tolist())

    def restore(self, fetched: Any, index: int, start: int, stop: int) -> Example:
        if fetched is None and not self.exact_sizes:
            return {}
        if self._converted:
            return self.cut(fetched, start, stop)
        example = self.collator.convert(fetched)
        self.require_planned_size(
            example, index, "Give sizes that are upper bounds, and a source that does not change."
        )
        return self.cut(example, start, stop)

    def measure_oversize(self) -> None:
        """Reads the examples whose bound is over the budget, so that none is refused or lost for a loose bound."""
        budget = self.limits
        over = (self.sizes(list(budget)) > list(budget.values())).any(axis=1)
        for index, example in () if self.exact_sizes else self.whole(np.flatnonzero(over)):
            size = self.collator.size(example) if example else dict.fromkeys(budget, 1)
            self._sizes[index] = [size.get(name, 0) for name in self._names]

    def place(self, index: int) -> str:
        return f"example {self._first + index}"

    def _records(self, indices: Sequence[int]) -> list[Any]:
        records = [self._source[index] for index in indices]
        if self._converted:
            return records
        if self._decode is not None or bytes in set(map(type, records)):
            from oneshape.readers import decode_record

            for at, record in enumerate(records):
                if isinstance(record, bytes) or (self._decode and record is not None):
                    with located(self.place(indices[at])):
                        records[at] = (self._decode or decode_record)(record)
        admitted: list[Any] = []
        try:
            admitted.extend(map(self.collator.admit, records))
        except DataError as error:
            raise DataError(f"{self.place(indices[len(admitted)])}: {error}") from error.__cause__
        return admitted

    def _measure(self) -> np.ndarray:
        sizes, digest = np.zeros((len(self), len(self._names)), np.int64), Digest()
        present = np.zeros(len(self), bool)
        # An example with media may take many megabytes.
        step = _MEASURED_AT_ONCE if self.needs.columnar else 1
        for first in tqdm(range(0, len(self), step), desc="Measuring examples", delay=2, unit_scale=step):
            records = self._records(range(first, min(first + step, len(self))))
            indices = first + np.arange(len(records))
            if (examples := self.collator.convert_batch(records)) is None:
                indices = indices[[record is not None for record in records]]
                examples = Examples.of([self._convert(records[index - first], index) for index in indices.tolist()])
            measured = self.collator.measure(examples)
            sizes[indices], present[indices] = np.stack([measured[name] for name in self._names], axis=1), True
            digest = digest.extend(example_hashes(examples))
        if (empty := present & ~sizes[:, : len(self.collator.budget)].any(axis=1)).any():
            place, budgets = self.place(int(empty.argmax())), list(self.collator.budget)
            raise DataError(f"{place}: found the size 0, expected some of {budgets}. Remove it.")
        self.data, self.skipped = Data.of(digest), int((~present).sum())
        self._present = np.flatnonzero(present) if self.skipped else None
        return sizes

    def _convert(self, record: Any, index: int) -> Example:
        with located(self.place(index)):
            return self.collator.convert(record)

    def _declared(self, sizes: Any) -> np.ndarray:
        """Every example is one segment, so that budget may be left out."""
        given = [name for name in self._names if name != "segments" or (isinstance(sizes, Mapping) and name in sizes)]
        given = [name for name in given if name in ("tokens", "segments") or not self.cuttable]
        table = size_table(sizes, given or ["segments"])
        if len(table) != len(self):
            raise ConfigError(f"sizes: found {len(table)}, expected one for each of the {len(self)} examples.")
        columns = [
            table[:, given.index(name)] if name in given else np.ones(len(table), np.int64) for name in self._names
        ]
        return np.stack(columns, axis=1)
