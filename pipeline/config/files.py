"""The keys of a source that say how its files are read."""

import codecs
from dataclasses import dataclass, field
from typing import Any, Literal

from oneshape.config.where import checked
from oneshape.core.errors import ConfigError
from oneshape.core.options import Positive, TokenId

Format = Literal[
    "jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "datasets",
    "array_record", "tfrecord", "megatron", "npy", "webdataset",
]  # fmt: skip

MAX_RECORD_BYTES = 2**27
MAX_NESTING = 128


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Whatever differs from its default is part of the store's fingerprint, except `storage_options` and `engine`.

    Args:
        storage_options: The top-level key, for this source alone.
        format: By default the file's extension says.
        encoding: That of text files which have no byte-order mark and are not UTF-8, such as `cp1252`.
        max_record_bytes: The largest record or media file.
        document: What one document is in plain text: a `file`, a `line`, or a `paragraph` between blank lines.
        delimiter: The separator in CSV. By default the header shows whether it is a comma, a semicolon, a tab or a bar.
        header: The line of a CSV file's header, or the names of its columns if it has none.
        quoting: False for CSV in which a double quote is an ordinary character, and true to trust every quote.
        records_key: The key under which a JSON file has its list of records, such as `result.items`. By default the
            file shows it.
        eos_id: The token that ends each document in a flat `.npy` file. By default it is the tokenizer's EOS.
        split: The split to read of a folder, a pattern or a Hugging Face dataset.
        subset: That of a Hugging Face dataset, which `load_dataset` calls `name`.
        revision: That of a Hugging Face dataset.
        where: Keeps only the records whose columns have a value, one of a list, one within `{min, max}`, or `{not:
            ...}`.
        engine: `reference` leaves all text to the tokenizer itself, and `auto` uses the fast engine. The ids are the
            same.
        in_place: Trains from Megatron's files where they lie, with only an index in the cache.
    """

    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    format: Format | None = None
    encoding: str | None = None
    max_record_bytes: Positive = MAX_RECORD_BYTES
    document: Literal["file", "line", "paragraph"] = "file"
    delimiter: str | None = None
    header: Positive | tuple[str, ...] | None = None
    quoting: bool | None = None
    records_key: str | None = None
    eos_id: TokenId | None = None
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    where: dict[str, Any] = field(default_factory=dict)
    engine: Literal["auto", "reference"] = "auto"
    in_place: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "where", checked(self.where))
        if self.delimiter is not None and (
            len(self.delimiter) != 1 or not self.delimiter.isascii() or self.delimiter in '"\r\n'
        ):
            raise ConfigError(f'delimiter: found {self.delimiter!r}, expected one ASCII character, as ";" or "\\t".')
        if isinstance(self.header, tuple) and not any(self.header):
            raise ConfigError("header: found no name, expected the names of the columns or a line's number.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except (LookupError, UnicodeError):
                raise ConfigError(
                    f"encoding: found {self.encoding!r}, expected one of Python's text encodings, such as cp1252."
                ) from None


@dataclass(frozen=True, kw_only=True)
class ListConfig(ReadOptions):
    """The long form of a path under `exclude`, `attach` or `decontaminate`, with the keys that say how it is read."""

    path: str
    document: Literal["file", "line", "paragraph"] = "line"


Lists = str | ListConfig | tuple[str | ListConfig, ...]


def as_lists(given: Lists) -> tuple[ListConfig, ...]:
    """Each path in its long form."""
    listed = given if isinstance(given, tuple) else [given]
    return tuple(ListConfig(path=each) if isinstance(each, str) else each for each in listed)
