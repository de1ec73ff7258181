"""Finds the file and the text of a record that has one of each, as for speech and for captioned video."""

from collections.abc import Mapping
from typing import Any

from oneshape.config.media import Kind
from oneshape.core.errors import ConfigError, DataError, suggest
from oneshape.media.files import members, members_of_kind, references
from oneshape.records.cells import is_blank, plain_name
from oneshape.records.notes import NO_CONTENT, EmptyError
from oneshape.records.unused import beside_media


class Columns:
    """The columns of a source.

    Args:
        usual: For each role, the other names that its column goes by. An earlier name wins.
        named: The source's `columns`.
    """

    def __init__(self, usual: Mapping[str, tuple[str, ...]], named: Mapping[str, str | None]) -> None:
        self._names = {role: (role, *others) for role, others in usual.items()}
        for key, column in named.items():
            role = next((role for role in usual if plain_name(key) in (role, *usual[role])), None)
            if role is None and column is None:
                continue
            if role is None:
                raise ConfigError(f"columns: unknown role {key!r}; the values are your columns. {suggest(key, usual)}")
            self._names[role] = () if column is None else (plain_name(column),)

    def get(self, record: Mapping[str, Any], role: str) -> Any:
        """The record's value for a role, or None. A blank one counts only if there is no other."""
        key = self._key(record, role)
        return None if key is None else record[key]

    def unused(self, record: Mapping[str, Any]) -> set[str]:
        """A note for each column that fills no role. One that says which part of the file is meant ends in an error."""
        return beside_media(record, {key for role in self._names if (key := self._key(record, role))})

    def require(self, record: Mapping[str, Any], role: str) -> Any:
        """The record's value for a role that it must fill."""
        if (value := self.get(record, role)) is None:
            raise self._missing(record, role)
        return value

    def file(self, record: Mapping[str, Any], role: str, *kinds: Kind) -> Any:
        """The reference to the record's one file: its member of these kinds, in a WebDataset sample."""
        found = members_of_kind(record, *kinds)
        if len(found) != 1:
            found = references(self.get(record, role), role) or found
        if not found:
            raise self._missing(record, role)
        if len(found) > 1:
            raise DataError(f"{role}: found {len(found)} files, expected one. Give each a record of its own.")
        return found[0]

    def _key(self, record: Mapping[str, Any], role: str) -> str | None:
        keys = {plain_name(key): key for key, value in record.items() if value is not None}
        found = [keys[name] for name in self._names[role] if name in keys]
        return next((key for key in found if not is_blank(record[key])), found[0] if found else None)

    def _missing(self, record: Mapping[str, Any], role: str) -> DataError:
        known = {name for names in self._names.values() for name in names}
        own = [cell for key, cell in record.items() if plain_name(key) in known]
        named = any(plain_name(key) in self._names[role] for key in record)
        if all(map(is_blank, own if named and not members(record) else record.values())):
            return EmptyError(NO_CONTENT)
        present = ", ".join(repr(key) for key, value in record.items() if value is not None)
        return DataError(
            f"found the columns {present or '(none)'}, expected the {role} in one of: {', '.join(self._names[role])}. "
            f"Name yours, as in columns: {{{role}: my_column}}."
        )
