"""How the records of a source were read, from the notes that its encoder left in the store."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from oneshape.config import SourceConfig
from oneshape.core.errors import ConfigError, suggest
from oneshape.records.notes import COLUMN, COUNTED, FACTS, KEY, LEFT_OUT, MISSING, TYPE
from oneshape.store.reader import Store

_LISTED = 12


@dataclass(frozen=True)
class Reading:
    """What a user should know of how a source was read. Each count is one of records.

    Attributes:
        warnings: What the user may not expect, though it leaves no doubt of what is learned. Every start logs these.
        record_types: What the records were read as.
        unused_columns: The columns that had a harmless value and no part in the examples.
        unused_keys: Likewise for the keys of messages and of their parts.
        remarks: What else was counted.
    """

    warnings: tuple[str, ...] = ()
    record_types: dict[str, int] = field(default_factory=dict)
    unused_columns: dict[str, int] = field(default_factory=dict)
    unused_keys: dict[str, int] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()

    @classmethod
    def of(cls, store: Store, source: SourceConfig) -> "Reading":
        """That of the source which this store was made from. Raises for what only all its records together show."""
        notes = store.notes
        types, unused = _under(TYPE, notes), _under(COLUMN, notes)
        total = sum(types.values())
        for column, count in _under(MISSING, notes).items():
            if count == total:
                hint = suggest(column, unused) if unused else "Correct the name, or leave it out."
                raise ConfigError(f"{source.label}: no record has the column {column!r}, which `columns` names. {hint}")
        warned = {note: count for note, count in notes.items() if not note.startswith(FACTS)}

        def counted(counts: Mapping[str, int]) -> tuple[str, ...]:
            return tuple(f"in {count:,} of {total:,} records, {note}" for note, count in counts.items())

        remarks = [*counted(_under(COUNTED, notes))]
        remarks += [f"{total:,} records give {len(store):,} examples."] if 0 < total < len(store) else []
        remarks += [
            f"{count:,} more records have {why}, and are left out." for why, count in _under(LEFT_OUT, notes).items()
        ]
        remarks += [f"`where` leaves out {store.filtered:,} more records."] if store.filtered else []
        remarks += [f"`transform` leaves out {store.discarded:,} more records."] if store.discarded else []
        return cls(counted(warned), types, unused, _under(KEY, notes), tuple(remarks))

    def lines(self) -> list[str]:
        """What the report says of it."""
        lists = {
            "read as": self.record_types,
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
