"""The examples of a user's own random-access source, which is read again whenever a row is filled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from oneshape.collators.base import Collator, Example
from oneshape.collators.errors import ConfigError, DataError, located
from oneshape.planning.pack import size_table
from oneshape.run.table import Table
from oneshape.store.digest import Digest


class LiveTable(Table):
    """Reads each example once to learn its size, unless `sizes` gives upper bounds."""

    _present: np.ndarray | None = None

    def __init__(
        self,
        source: Any,
        collator: Collator,
        sizes: Any = None,
        decode: Callable[[Any], Example] | None = None,
        first_number: int = 0,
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
        self._source, self._decode, self._first_number = source, decode, first_number
        self._names = [*collator.budget, *(["group"] if collator.grouped else [])]
        self.exact_sizes = sizes is None
        if sizes is None:
            self._names.append("loss_tokens")
            self._sizes = self._measure()
        else:
            self._sizes = self._declared(sizes)
            self.data = f"{len(self)} examples (sizes {xxhash.xxh3_64_hexdigest(self._sizes.astype('<i8').tobytes())})"

    def __len__(self) -> int:
        return len(self._source)

    def sizes(self, names: Sequence[str], examples: np.ndarray | None = None) -> np.ndarray:
        rows = self._sizes if examples is None else self._sizes[examples]
        return rows[:, [self._names.index(name) for name in names]]

    def members(self, holdout: float | None = None, split: str = "train") -> np.ndarray | None:
        """A filtered Grain dataset has None in place of the examples that it leaves out."""
        return self._present

    def known_loss_tokens(self, examples: np.ndarray) -> np.ndarray | None:
        return super().known_loss_tokens(examples) if self.exact_sizes else None

    def example(self, index: int) -> Example:
        if (record := self._source[index]) is None and not self.exact_sizes:
            return {}
        example = self._convert(record)
        self.require_planned_size(
            example, index, "Give sizes that are upper bounds, and a source that does not change."
        )
        return example

    def measure_oversize(self) -> None:
        """Reads the examples whose bound is over the budget, so that none is refused or lost for a loose bound."""
        budget = self.collator.budget
        over = (self.sizes(list(budget)) > list(budget.values())).any(axis=1)
        for index in [] if self.exact_sizes else np.flatnonzero(over).tolist():
            with located(self.place(index)):
                example = self.example(index)
            size = self.collator.size(example) if example else dict.fromkeys(budget, 1)
            self._sizes[index] = [size.get(name, 0) for name in self._names]

    def place(self, index: int) -> str:
        return f"example {self._first_number + index}"

    def _convert(self, record: Any) -> Example:
        if self._decode is not None and record is not None:
            record = self._decode(record)
        elif isinstance(record, bytes):
            from oneshape.readers import decode_record

            record = decode_record(record)
        return self.collator.convert(record)

    def _measure(self) -> np.ndarray:
        sizes, digest = np.zeros((len(self), len(self._names)), np.int64), Digest()
        present = np.ones(len(self), bool)
        for index in tqdm(range(len(self)), desc="Measuring examples", delay=2):
            if (record := self._source[index]) is None:
                present[index] = False
                continue
            with located(self.place(index)):
                example = self._convert(record)
                size = self.collator.size(example) | {"loss_tokens": self.collator.loss_tokens(example)}
                if not any(size.get(name, 0) for name in self.collator.budget):
                    raise DataError(f"found the size {size}, expected some of {list(self.collator.budget)}. Remove it.")
            sizes[index] = [size.get(name, 0) for name in self._names]
            digest = digest.add(example)
        self.data, self.skipped = str(digest), int((~present).sum())
        self._present = np.flatnonzero(present) if self.skipped else None
        return sizes

    def _declared(self, sizes: Any) -> np.ndarray:
        """Every example is one segment, so that budget may be left out."""
        given = [name for name in self._names if name != "segments" or (isinstance(sizes, Mapping) and name in sizes)]
        table = size_table(sizes, given or ["segments"])
        if len(table) != len(self):
            raise ConfigError(f"sizes: found {len(table)}, expected one for each of the {len(self)} examples.")
        columns = [
            table[:, given.index(name)] if name in given else np.ones(len(table), np.int64) for name in self._names
        ]
        return np.stack(columns, axis=1)
