"""What an encoder is."""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from oneshape.collators.base import Collator
from oneshape.config import SourceConfig
from oneshape.config.media import ProcessorOptions
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.records.notes import TYPE
from oneshape.records.payload import key_of

Record = Mapping[str, Any]


class Context(NamedTuple):
    """What an encoder is made from.

    Attributes:
        source: The keys of the source that it reads.
        collator: The family that gets its examples.
        tokenizers: Those of the configuration, or that of its processor.
        processor: The configuration's processor of transformers, if it has one.
        processor_options: What that is called with.
        base: The folder from which the configuration's paths start.
    """

    source: SourceConfig
    collator: Collator
    tokenizers: Sequence[Any] = ()
    processor: Any = None
    processor_options: ProcessorOptions = ProcessorOptions(name=None)
    base: str = ""

    @property
    def tokenizer(self) -> Any:
        """The first tokenizer, or None."""
        return self.tokenizers[0] if self.tokenizers else None


class Draft(NamedTuple):
    """An example as its encoder makes it, before the collator has checked and measured it.

    It has flat `columns` of whole numbers, and a `payload` for anything else.
    """

    columns: Mapping[str, Any]
    """Flat arrays of whole numbers, such as `input_ids`. They are stored as int32; an empty one reads back absent."""
    payload: Any = None
    """Anything else that is stored, such as compressed media: mappings, lists, numbers, text, bytes and arrays."""
    example: Example | None = None
    """What the collator measures, by default what `decode` gives. Zeros may stand in for what is slow to decode."""
    kind: str = "example"
    """The layout of its record. Only `text` is split by default, and only `text` and `tokens` may be cut at all."""
    key: int | None = None
    """A 63-bit hash of the record's content, whatever the file format and tokenizer. By default, of what is stored."""
    converted: bool = False
    """Whether `example` has been through the collator's `convert` already."""
    weights: Mapping[str, np.ndarray] = {}
    """The weight that its messages give each token, under the name of the field, if any is neither 0 nor 1."""
    notes: Set[str] = frozenset()
    """How its record was read; see `records.notes`."""
    prompt: int | None = None
    """A hash like `key` that all answers to one prompt share, and by which the holdout goes. By default, `key`."""
    answer: int | None = None
    """Its place among the answers of a record that lists several."""
    right: int | None = None
    """If those are choices, the place of the right one, or -1."""


Drafts = Draft | list[Draft]


class Encoder:
    """Turns the records of one source into examples. It is pickled to reach the processes that prepare and load.

    Attributes:
        requires: The key of the configuration without which it cannot work.
        takes_files: Whether records name files. A record may then also be an example that is processed already.
        identity: All that decides its output besides its code, the records, the collator and the source's keys.
    """

    requires: ClassVar[Literal["tokenizer", "processor"] | None] = None
    takes_files: ClassVar[bool] = False

    def __init__(self, context: Context) -> None:
        self.source, self.needs, self._family = context.source, context.collator.needs, context.collator.name
        self._base = context.base
        self.identity: dict[str, Any] = {}

    @classmethod
    def of(cls, context: Context) -> "Encoder | None":
        """The encoder of a source, or None if the configuration lacks what it `requires`."""
        return None if cls.requires and getattr(context, cls.requires) is None else cls(context)

    @cached_property
    def files(self) -> Any:
        """The source's `MediaFiles`, whose `read(reference, record, path).data` is a file that a record names."""
        # Text alone does not wait for this import.
        from oneshape.media.files import MediaFiles

        return MediaFiles(self.source, self._base)

    def encode_record(self, record: Record, path: str) -> Drafts:
        """The example of a record of the file at `path`, or a list of any number. Raises DataError for a bad one."""
        raise NotImplementedError(f"{type(self).__name__} must define encode_record(record, path).")

    def encode(self, records: Sequence[Record], path: str) -> list[Drafts | DataError]:
        """One result for each of these records. An encoder that is faster with many at once overrides this."""
        return [attempt(self.encode_record, record, path) for record in records]

    def references(self, record: Record) -> list[Any]:
        """Whatever the record says of each file that it names. A change of such a file makes a new store."""
        return []

    def decode(self, columns: Example, stored: Any) -> Example:
        """The example for the collator, from a draft's columns and payload. This is where media is decoded."""
        return {**stored, **columns}

    def completed(self, draft: Draft) -> Draft:
        """A draft that has no `key`, with its columns checked and its defaults filled in."""
        columns = {name: _as_column(values, name) for name, values in draft.columns.items()}
        if draft.example is None and draft.payload is not None:
            draft = draft._replace(example=self.decode(columns, draft.payload))
        notes = {TYPE + type(self).__name__, *draft.notes}
        return draft._replace(columns=columns, key=key_of(columns, draft.payload), notes=notes)


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """The result of some work on one record, or the DataError that says what is wrong with the record."""
    try:
        return work(*arguments)
    except DataError as error:
        return error
    except RecursionError:
        return DataError("the record is nested too deeply. Flatten or remove it.")


def _as_column(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "biu" or (array != array.astype(np.int32)).any())):
        raise DataError(
            f"{name}: the encoder gives {array.dtype} of shape {list(array.shape)}, expected a flat array that int32 "
            "holds. Put anything else in the draft's payload."
        )
    return array.astype(np.int32)
