"""The files that `exclude`, `attach` and `decontaminate` name, and how their entries find a store's examples."""

import functools
import itertools
import reprlib
from array import array
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape import readers
from oneshape.config.files import ListConfig
from oneshape.config.where import cell_of, text_of
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import ranges
from oneshape.core.options import changed_fields
from oneshape.encoders.carried import KEPT, kept_of
from oneshape.fs import storage
from oneshape.fs.folder import Folder, fingerprint
from oneshape.prepare import contents
from oneshape.prepare.transform import Sieve
from oneshape.readers import listing
from oneshape.readers.chunk import InputFile
from oneshape.selection.names import Names

PART, FIRST_TOKEN = "part", "first_token"
"""Beside a name: which of its record's examples is meant, and the token at which the values of a piece begin."""
OF_NAMES = ("source", "file", "record", PART, FIRST_TOKEN)
_AT_ONCE = 2**18
_RECORD_BITS = 40
_NO_KEY = -1


class Entry(NamedTuple):
    """One record of a list."""

    file: InputFile
    number: int
    cells: dict[str, Any]

    @property
    def place(self) -> str:
        """For messages."""
        return readers.place(self.file, self.number)


class Listed:
    """The files of one path, in any format.

    Attributes:
        digest: Covers what they hold, and how they are read.
    """

    def __init__(self, config: ListConfig, base: str, cache: Folder) -> None:
        self.config, self.label, self._cache = config, storage.shown(config.path), cache
        self.files, listed = listing.find_files([config.path], base, config)
        paths = [path for file in self.files for path in readers.content_paths(file)]
        digests = contents.digests(
            contents.signatures(paths, config.storage_options, listed), config.storage_options, cache
        )
        options = {
            key: value for key, value in changed_fields(config).items() if key not in ("path", "storage_options")
        }
        self.digest = fingerprint([[digests.get(path) for path in paths], [file.form for file in self.files], options])

    def __iter__(self) -> Iterator[Entry]:
        for file in listing.told_apart(self.files, self.config):
            before = 0
            for chunk in readers.chunks(file, self.config, 2**24):
                number = 0
                for number, value in Sieve(None, self.config.where)(chunk):
                    if isinstance(value, DataError):
                        raise DataError(f"{readers.place(file, before + number)}: {value}")
                    if value:
                        yield Entry(file, before + number, value)
                before += number

    @functools.cached_property
    def columns(self) -> list[str]:
        """Those of its first records."""
        note = contents.Note(self._cache / "inputs", ["columns", self.digest])
        if "columns" not in note.value:
            note.value = {"columns": [*{key: None for entry in itertools.islice(self, 1000) for key in entry.cells}]}
            note.write(note.value)
        return note.value["columns"]

    def key_columns(self, kept: Sequence[str]) -> tuple[str, ...]:
        """The columns by which it names examples: `OF_NAMES`, one of the `kept` ones, or none for lines of text."""
        if {"file", "record"} <= {*self.columns} or not self.columns:
            return OF_NAMES
        if column := next((name for name in sorted(kept, key="id".__ne__) if name in self.columns), None):
            return (column,)
        if "record" in self.columns:
            return OF_NAMES
        if all(file.format == "text" for file in self.files):
            return ()
        likely = "id" if "id" in self.columns else self.columns[0]
        raise ConfigError(
            f"{self.label}: found the columns {', '.join(self.columns)}, expected file and record, or one that the "
            f"source keeps. To go by {likely!r}, give the source keep_columns: [{likely}]."
        )


class Join:
    """Finds the examples of a list's entries. Read all of `entries` first, and then `pairs`.

    Args:
        listed: The list.
        names: Those of the store.
        kept: The source's `keep_columns`.
        others: The other sources that have this list. Entries that name one of them are passed over.
    """

    def __init__(self, listed: Listed, names: Names, kept: Sequence[str], others: Collection[str]) -> None:
        self._listed, self._names, self._others = listed, names, others
        self._columns = listed.key_columns(kept)
        self._by = (
            None if self._columns == OF_NAMES else next(iter(self._columns or sorted(kept, key="id".__ne__)), None)
        )
        self._file = functools.cache(names.number)
        self._keys, self._parts = array("q"), array("i")
        self._matched = np.zeros(0, bool)

    def entries(self) -> Iterator[Entry]:
        """Those that may be meant for this source."""
        for entry in self._listed:
            try:
                if self._by is None and self._others and text_of(entry.cells.get("source"), "source") in self._others:
                    continue
                self._keys.append(self._key(entry.cells))
                if self._columns == OF_NAMES and PART in self._listed.columns:
                    self._parts.append(whole_number(entry.cells, PART, -1))
            except DataError as error:
                raise DataError(f"{entry.place}: {error}") from None
            yield entry

    def pairs(self) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
        """For each run of the store's examples: all pairs of an example and an entry's number, in that order."""
        keys, parts = np.frombuffer(self._keys, np.int64), np.frombuffer(self._parts, np.int32)
        order, self._matched = np.argsort(keys, kind="stable"), np.zeros(len(keys), bool)
        keys.sort()
        for run, own in self._of_examples():
            low, high = np.searchsorted(keys, own), np.searchsorted(keys, own, "right")
            counts = (high - low) * (own != _NO_KEY)
            examples, entries = np.repeat(np.arange(run.start, run.stop), counts), order[ranges(low, counts)]
            if len(parts):
                meant = (parts[entries] < 0) | (parts[entries] == self._names.parts(examples))
                examples, entries = examples[meant], entries[meant]
            self._matched[entries] = True
            yield run, examples, entries

    @property
    def counts(self) -> list[int]:
        """How many entries have found an example, and how many have not."""
        return [matched := int(np.count_nonzero(self._matched)), len(self._matched) - matched]

    def _key(self, cells: dict[str, Any]) -> int:
        if self._by:
            if (
                key := _hashed(cell := cells.get(self._columns[0]) if self._columns else cells["text"].strip())
            ) == _NO_KEY:
                raise DataError(f"{self._by}: found {cell!r}, expected the value of an example. Correct the entry.")
            return key
        if not self._columns:
            cells = dict(zip(("file", "record"), cells["text"].strip().rpartition(":")[::2], strict=True))
        record, file = whole_number(cells, "record"), text_of(cells.get("file"), "file")
        if not file and len(self._names.files) > 1:
            raise DataError("found no file, but the source has several. Give the entry one.")
        number = self._file(file) if file else 0
        return _NO_KEY if number < 0 or record >> _RECORD_BITS else number << _RECORD_BITS | record

    def _of_examples(self) -> Iterator[tuple[range, np.ndarray]]:
        store = self._names.store
        if self._by:
            for run, columns in store.blocks([KEPT]):
                kept = (None if words is None else cell_of(kept_of(words), self._by) for words in columns[KEPT])
                yield run, np.fromiter(map(_hashed, kept), np.int64, len(run))
            return
        for first in range(0, len(store), _AT_ONCE):
            run = range(first, min(first + _AT_ONCE, len(store)))
            file, record = store.origins(np.arange(run.start, run.stop))
            yield run, file << _RECORD_BITS | record


def whole_number(cells: dict[str, Any], column: str, default: int | None = None) -> int:
    """The value of a column that counts something."""
    if not (text := text_of(cells.get(column), column).strip().removesuffix(".0")) and default is not None:
        return default
    if not (text.isdecimal() and len(text) < 18):
        raise DataError(
            f"{column}: found {reprlib.repr(cells.get(column))}, expected a whole number. An entry has a file and a "
            "record, or a column that the source lists in keep_columns."
        )
    return int(text)


def _hashed(cell: Any) -> int:
    """A value counts as the text that a CSV file would hold. pandas writes whole numbers beside a null as floats."""
    text = text_of(int(cell) if isinstance(cell, float) and cell.is_integer() else cell, "the kept column")
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 1 if text else _NO_KEY
