"""The source key `where`: which records to keep, by the values of their columns.

A cell is read as the text that a CSV file would hold, and then as the type that the condition has. So every format
gives the same records.
"""

import datetime
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from oneshape.core.errors import ConfigError, DataError

Where = Mapping[str, Any]
ABSENT = object()
LENGTH = "len(tokens)"
"""The name under which `where` tests an example's length."""

# YAML reads `lang: no` as false, which must still find the text "no".
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def checked(where: Where) -> dict[str, Any]:
    """The conditions as JSON holds them: each is a list of values, or bounds, or either under `not`."""
    return {name: _condition(given, f"where.{name}") for name, given in where.items()}


def cell_of(record: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or ABSENT. A name such as `meta.lang` reaches into objects."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    return cell_of(record[outer], inner) if inner and isinstance(record.get(outer), dict) else ABSENT


def keeps(where: Where, record: Mapping[str, Any]) -> bool:
    """Whether a record meets every condition."""
    return all(
        _meets(condition, text_of(cell_of(record, name), f"where.{name}"), name) for name, condition in where.items()
    )


def exclusive(first: Where, second: Where) -> bool:
    """Whether no record can meet both."""
    return any(_apart(first[name], second[name]) for name in first.keys() & second.keys())


def _condition(given: Any, place: str) -> Any:
    if isinstance(given, Mapping) and list(given) == ["not"]:
        return {"not": _condition(given["not"], f"{place}.not")}
    if isinstance(given, Mapping):
        bounds = {key: _plain(value, place) for key, value in given.items()}
        dates = all(isinstance(bound, str) and len(bound) == 10 and _date(bound) for bound in bounds.values())
        numbers = all(type(bound) in (int, float) for bound in bounds.values())
        if not bounds or bounds.keys() - {"min", "max"} or not (dates or numbers):
            raise ConfigError(
                f"{place}: found {given!r}, expected min, max or both, as numbers or as dates; or `not` alone."
            )
        if len(bounds) == 2 and bounds["min"] > bounds["max"]:
            raise ConfigError(f"{place}: min is above max, so no record could be kept. Swap them.")
        return bounds
    values = [_plain(value, place) for value in (given if isinstance(given, list | tuple) else [given])]
    if not values:
        raise ConfigError(f"{place}: found an empty list, expected at least one value to keep.")
    return values


def _plain(value: Any, place: str) -> Any:
    if type(value) is datetime.date:
        return value.isoformat()
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | None) or (isinstance(value, int | float) and abs(value) < 2**63):
        return None if value == "" else value
    raise ConfigError(
        f"{place}: found {reprlib.repr(value)}, expected text, a number below 2**63, a date, true, false or null; "
        "a list of those; or {min: ..., max: ...}."
    )


def text_of(cell: Any, name: str) -> str:
    """A cell as text, which is empty if it holds nothing."""
    if isinstance(cell, list | np.ndarray) and len(cell) <= 1:
        # tf.Example holds every value in a list.
        cell = cell[0] if len(cell) else None
    if isinstance(cell, list | np.ndarray | dict):
        raise DataError(f"{name}: found {reprlib.repr(cell)}, expected a single value. Name another column.")
    if cell is None or cell is ABSENT or cell != cell:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _meets(condition: Any, text: str, name: str) -> bool:
    if isinstance(condition, list):
        return any(_equals(value, text) for value in condition)
    if "not" in condition:
        return not _meets(condition["not"], text, name)
    dates = isinstance(next(iter(condition.values())), str)
    if text.strip().lower() in ("", "nan"):
        return False
    if (value := _date(text) if dates else _number(text)) is None:
        expected = "a date such as 2024-12-31" if dates else "a number"
        raise DataError(f"where.{name}: found {reprlib.repr(text)}, expected {expected} to compare. Correct it.")
    return condition.get("min", value) <= value <= condition.get("max", value)


def _equals(value: Any, text: str) -> bool:
    if value is None or isinstance(value, str):
        return text == (value or "")
    return _TRUTH.get(text.strip().lower()) is value if isinstance(value, bool) else _number(text) == value


def _number(text: str) -> float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return None if "_" in text else kind(text)
    return None


def _date(text: str) -> str | None:
    """The day of a date or a time, in the form that sorts."""
    with suppress(ValueError):
        return datetime.date.fromisoformat(text[:10]).isoformat() if text[4:5] == "-" else None
    return None


def _apart(first: Any, second: Any) -> bool:
    if isinstance(first, list) or isinstance(second, list):
        pairs = [(a, b) for a, b in ((first, second), (second, first)) if isinstance(a, list)]
        with suppress(DataError):
            return not any(_meets(other, text_of(value, ""), "") for values, other in pairs for value in values)
        return True
    if "not" in first or "not" in second:
        return first == {"not": second} or second == {"not": first}
    with suppress(TypeError):
        return any(a["max"] < b["min"] for a, b in ((first, second), (second, first)) if "max" in a and "min" in b)
    return True
