"""The errors that a user's mistake raises. The command line prints these without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from oneshape.core.printable import safe_message


class OneshapeError(ValueError):
    """Something that the user can put right; the message says how."""

    def __init__(self, message: str = "") -> None:
        super().__init__(safe_message(str(message)))


class ConfigError(OneshapeError):
    """An option or argument is wrong."""


class DataError(OneshapeError):
    """A file or an example is wrong."""


class OversizeError(DataError):
    """Some examples do not fit a row, and the overflow rule is `error`."""


class StoreError(OneshapeError):
    """A prepared store or plan is damaged, or cannot be written."""


class PositionError(OneshapeError):
    """A saved position does not belong to this pipeline."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` in front of any DataError, for code that sees an example but not where it came from."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from error.__cause__


def suggest(found: object, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest right one, then all of them."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(found).lower(), names, n=1, cutoff=0.55)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The choices are: {', '.join(names)}."
