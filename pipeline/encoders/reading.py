"""How the records of a source were read, from the notes that its encoder left in the store."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oneshape.config import SourceConfig
from oneshape.core.errors import ConfigError, DataError, suggest
from oneshape.records.notes import COLUMN, COUNTED, FACTS, JOINED, KEY, LAYOUT, MISSING, TEMPLATED
from oneshape.store.reader import Store

_LISTED = 12


@dataclass(frozen=True)
class Reading:
    """What a user should know of how a source was read. Each count is one of records.

    Attributes:
        warnings: What may make the run train on something else than was meant. These are logged at every start.
        layouts: What the records were read as.
        unused_columns: The columns that had a value and no part in the examples.
        unused_keys: Likewise for the keys of messages and of their parts.
        remarks: What else was counted.
    """

    warnings: tuple[str, ...] = ()
    layouts: dict[str, int] = field(default_factory=dict)
    unused_columns: dict[str, int] = field(default_factory=dict)
    unused_keys: dict[str, int] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    @classmethod
    def of(cls, store: Store, source: SourceConfig) -> "Reading":
        """That of the source which this store was made from. Raises for what only all its records together show."""
        notes, total = store.notes, len(store)
        unused, joined, templated = (_under(kind, notes) for kind in (COLUMN, JOINED, TEMPLATED))
        for column, count in _under(MISSING, notes).items():
            if count == total:
                hint = suggest(column, unused) if unused else "Correct the name, or leave it out."
                raise ConfigError(f"{source.label}: no record has the column {column!r}, which `columns` names. {hint}")
        for group in joined.keys() & templated.keys():
            raise DataError(
                f"{source.label}: {templated[group]:,} records are chats, by a column such as system or instruction, "
                f"and {joined[group]:,} like them lack it. Set as_chat: true to put all through the chat template."
            )
        layouts = _under(LAYOUT, notes)
        warned = {note: count for note, count in notes.items() if not note.startswith(FACTS)}
        if joined and any(name == "messages" or name.endswith("chat template") for name in layouts):
            mixed = "a prompt is joined to its answer as it stands, though other records are chats. Set as_chat."
            warned[mixed] = sum(joined.values())

        def counted(counts: Mapping[str, int]) -> tuple[str, ...]:
            return tuple(f"in {count:,} of {total:,} records, {note}" for note, count in counts.items())

        filtered = (f"`where` leaves out {store.filtered:,} more records.",) if store.filtered else ()
        return cls(counted(warned), layouts, unused, _under(KEY, notes), counted(_under(COUNTED, notes)) + filtered)

    def lines(self) -> list[str]:
        """What the report says of it."""
        lists = {
            "read as": self.layouts,
            "unused columns": self.unused_columns,
            "unused message keys": self.unused_keys,
        }
        return [*(f"{name}: {_listed(each)}" for name, each in lists.items() if each), *self.remarks, *self.warnings]


def _under(kind: str, notes: Mapping[str, int]) -> dict[str, int]:
    """The notes of one kind, the most common first."""
    found = sorted((-count, note.removeprefix(kind)) for note, count in notes.items() if note.startswith(kind))
    return {name: -count for count, name in found}


def _listed(counts: Mapping[str, int]) -> str:
    names = [f"{name[:60]} ({count:,})" for name, count in list(counts.items())[:_LISTED]]
    return ", ".join(names) + (f" and {len(counts) - _LISTED:,} more" if len(counts) > _LISTED else "")
