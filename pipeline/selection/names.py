"""What a stored example is called."""

import os
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oneshape.core.errors import DataError
from oneshape.fs.storage import shown
from oneshape.store import origin
from oneshape.store.reader import Store


class Name(NamedTuple):
    """Where an example comes from. It does not depend on the tokenizer, the collator, the seed or the other files.

    Attributes:
        source: The source's `name`, or else its paths.
        file: From the configuration's folder, if it lies there. After `from_source` it is empty.
        record: The line, row or record of that file, from 1. After `from_source`, the example's index.
    """

    source: str
    file: str
    record: int


class Names:
    """The files of one store.

    Args:
        store: Its own note says from which folder its files are named, if it stands alone.
        base: The configuration's folder.
    """

    def __init__(self, store: Store, base: str) -> None:
        self.store, self.base = store, base

    @cached_property
    def files(self) -> list[str]:
        """What each is called."""
        home = (self.store.folder.known_as and origin.base_of(self.store.folder)) or self.base
        return [origin.encodable(shown(str(file))).removeprefix(os.path.join(home, "")) for file in self.store.files]

    def number(self, file: str) -> int:
        """The number of the file with this name, this path or this end of a path, or -1."""
        spellings = (file, os.path.normpath(file), os.path.normpath(os.path.join(self.base, file)), shown(file))
        found = next((table[each] for table in self._tables for each in spellings if each in table), [-1])
        if len(found) > 1:
            first, second = (self.files[number] for number in found[:2])
            raise DataError(f"the file {file!r} may be {first} or {second}. Give more of its path.")
        return found[0]

    def parts(self, examples: np.ndarray) -> np.ndarray:
        """How many examples of the same record come before each."""
        parts, own = np.zeros_like(examples), np.stack(self.store.origins(examples))
        open_ = np.flatnonzero(examples)
        while len(open_):
            before = np.stack(self.store.origins(examples[open_] - parts[open_] - 1))
            open_ = open_[(before == own[:, open_]).all(axis=0)]
            parts[open_] += 1
            open_ = open_[parts[open_] < examples[open_]]
        return parts

    @cached_property
    def _tables(self) -> list[dict[str, list[int]]]:
        ends = defaultdict(list)
        for number, file in enumerate(self.store.files):
            steps = origin.encodable(shown(str(file))).split("/")
            for first in range(len(steps)):
                ends["/".join(steps[first:])].append(number)
        return [{name: [number] for number, name in enumerate(self.files)}, dict(ends)]
