"""How the records of a source were read, from the notes that its encoder left in the store."""

from dataclasses import dataclass

from oneshape.config import SourceConfig
from oneshape.store.reader import Store


@dataclass(frozen=True)
class Reading:
    """What a user should know of how a source was read.

    Attributes:
        warnings: What may make the run train on something else than was meant. These are logged at every start.
    """

    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, store: Store, source: SourceConfig) -> "Reading":
        """That of the source which this store was made from."""
        return cls(tuple(f"in {count:,} of {len(store):,} records, {note}" for note, count in store.notes.items()))

    def lines(self) -> list[str]:
        """What the report says of it."""
        return list(self.warnings)
