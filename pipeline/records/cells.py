"""Reads a value however its file format held it: as bytes, in a list of one, as JSON in a string, or as an array."""

import re
import reprlib
from typing import Any

import numpy as np

from oneshape.collators.errors import DataError
from oneshape.readers import typed_numbers

_SEPARATORS = re.compile(r"[\s_-]+")


def plain_name(name: object) -> str:
    """The name of a column or a role in lower case and with `_` between its words."""
    return _SEPARATORS.sub("_", str(name).strip().lower())


def unwrapped(value: Any, what: str) -> Any:
    """A string for bytes and for a list of one string, which is how tf.Example holds it. Else the value itself."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | bytes):
        value = value[0]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise DataError(f"{what}: byte {error.start} is not UTF-8, expected text. Save it as UTF-8.") from None
    return value


def as_text(value: Any, what: str, *, numbers: bool = True) -> str:
    """A string. A number reads as it would from a CSV file."""
    value = value if isinstance(value, str) else unwrapped(value, what)
    if isinstance(value, str):
        return value
    if numbers and isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    raise DataError(f"{what}: found {reprlib.repr(value)}, expected text. Correct the record, or set `columns`.")


def as_structure(value: Any, what: str, expected: str) -> Any:
    """The value, parsed if it is JSON in a string. A blank string is None."""
    value = unwrapped(value, what)
    if not isinstance(value, str):
        return value
    try:
        return typed_numbers.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "past the parser's limits")
        raise DataError(
            f"{what}: found {reprlib.repr(value)}, expected {expected}, and it is not JSON ({reason}). Correct it."
        ) from None


def as_list(value: Any, what: str, expected: str) -> list[Any]:
    """A list. One object is a list of one, and an object of equally long lists is a list of objects."""
    value = as_structure(value, what, expected)
    if isinstance(value, dict):
        lists = list(value.values())
        if lists and all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
            return [dict(zip(value, items, strict=True)) for items in zip(*lists, strict=True)]
        return [value]
    if value is None or isinstance(value, list | tuple):
        return list(value or ())
    raise DataError(f"{what}: found {reprlib.repr(value)}, expected {expected}. Correct the record, or set `columns`.")


def as_object(value: Any, what: str, expected: str) -> dict[str, Any]:
    """A dict."""
    value = value if isinstance(value, dict) else as_structure(value, what, expected)
    if not isinstance(value, dict):
        raise DataError(f"{what}: found {reprlib.repr(value)}, expected {expected}. Correct the record.")
    return value


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, as any format writes that."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str | bytes):
        return value.strip() in ("", b"", "[]", b"[]")
    return value is None or (isinstance(value, list | np.ndarray) and not len(value))


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """A copy without the nulls that Arrow gives an object for each key that only other objects have."""
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
