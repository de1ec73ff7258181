"""What is noted of a record while it is read. A store counts the records that have each note.

A note is a warning, unless it begins with one of these.
"""

Notes = set[str]

LAYOUT = "layout:"
"""What the record was read as."""
COLUMN = "column:"
"""A column that was not used."""
KEY = "key:"
"""A key of a message, or of one of its parts, that was not used."""
MISSING = "missing:"
"""A column that `columns` names and the record lacks."""
JOINED, TEMPLATED = "joined:", "templated:"
"""A prompt in a string was joined to its answer, or made a chat, for no reason but the columns beside it."""
COUNTED = "counted:"
"""Something that the report counts, but that is often meant."""

FACTS = (LAYOUT, COLUMN, KEY, MISSING, JOINED, TEMPLATED, COUNTED)
