"""Tells the nulls that Arrow may have added from those that a user wrote."""

from typing import Any


class Struct(dict[str, Any]):
    """A nested struct with nulls. Arrow gives each struct of a column every key that any other has."""
