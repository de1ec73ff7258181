"""What is noted of a record while it is read. A store counts the records that have each note.

A note is a warning, unless it begins with one of these.
"""

from collections.abc import Mapping
from typing import Any

from oneshape.core.errors import DataError

Notes = set[str]

TYPE = "type:"
"""What the record was read as. Each record that gives examples has one such note."""
COLUMN = "column:"
"""A column that was not used."""
UNREAD = "unread:"
"""Such a column that is not harmless, perhaps with a tab and the role that it could have. It ends in an error."""
KEY = "key:"
"""A key of a message, a part or a call that was not used. Unless it is harmless, it ends in an error."""
MISSING = "missing:"
"""A column that `columns` names and the record lacks."""
COUNTED = "counted:"
"""Something that the report counts, and that has no bearing on what is learned."""
LEFT_OUT = "left out:"
"""Why the record gave no example."""

FACTS = (TYPE, COLUMN, UNREAD, KEY, MISSING, COUNTED, LEFT_OUT)

NO_CONTENT = "no content"


class EmptyError(DataError):
    """A record has nothing to learn, so it is left out and counted. The message says what it has, as `NO_CONTENT`."""


def note_keys(rest: Mapping[str, Any], notes: Notes) -> None:
    """Notes the keys that are left of a message, a part or a call, unless they are empty."""
    notes.update(KEY + key for key, value in rest.items() if not isinstance(value, str | list | dict) or len(value))
