"""Reads a value however its file format held it: as bytes, in a list of one, as JSON in a string, or as an array."""

import json
import re
import reprlib
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from oneshape.config.roles import HARMLESS, KEYS
from oneshape.core.errors import DataError
from oneshape.readers.values import TypedFloat, loads

_SEPARATORS = re.compile(r"[\s_-]+")
_HUMPS = re.compile("(?<=[a-z])(?=[A-Z])")
_FLOAT = re.compile(r"\d[.e][-+]?\d|Infinity")


@lru_cache(1024)
def plain_name(name: object) -> str:
    """The name of a column or a role in lower case and with `_` between its words."""
    return _SEPARATORS.sub("_", str(name).strip().lower())


@lru_cache(1024)
def key_name(key: object) -> str:
    """The same for a key inside a cell, which APIs also write as `toolCallId`."""
    return plain_name(_HUMPS.sub("_", str(key)))


def is_harmless(key: object) -> bool:
    """Whether a name is that of an id, a time or the like."""
    return (name := key_name(key)) in HARMLESS or name.endswith("_id")


def our_keys(item: Mapping[str, Any], what: str) -> dict[str, Any]:
    """A message, a part or a call under our names for its keys, and without its nulls."""
    fields: dict[str, Any] = {}
    for key, value in item.items():
        name = KEYS.get(name := key_name(key), name)
        if value is None or (name in fields and is_blank(value)):
            continue
        if name in fields and not is_blank(fields[name]) and repr(fields[name]) != repr(value):
            raise DataError(f"{what}: found two keys for the {name} among {list(item)}, expected one. Remove one.")
        fields[name] = value
    return fields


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
        return loads(value) if value.strip() else None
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


def without_nulls(value: Any) -> Any:
    """A copy without the nulls that Arrow gives an object for each key that only other objects have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def to_json(value: Any, **options: Any) -> str:
    """`json.dumps`, with each number as it was typed."""
    text = json.dumps(value, **options)
    if not _FLOAT.search(text):
        return text
    tag = "typed"
    while tag in text:
        tag += "x"

    def tagged(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: tagged(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [tagged(each) for each in item]
        return f"{tag}{item}" if isinstance(item, TypedFloat) else item

    return re.sub(f'"{tag}([^"]*)"', r"\1", json.dumps(tagged(value), **options))


def opened(record: Mapping[str, Any], path: str, picked: Collection[str]) -> Mapping[str, Any]:
    """The record with a column for a dotted path, such as `data.turns.0`, in place of the one that holds it.

    What lies beside the path gets columns too, so that it is checked as any other. Of a list, only the `picked` do.
    """
    steps = path.split(".")
    for depth in range(1, len(steps)):
        names = {plain_name(key): key for key in record}
        if plain_name(path) in names:
            break
        if (key := names.get(plain_name(".".join(steps[:depth])))) is not None:
            inner = record[key]
            if not (isinstance(inner, list) and steps[depth].isdecimal()):
                try:
                    inner = as_structure(inner, key, "an object")
                except DataError:
                    break
            if isinstance(inner, list):
                items = [(at, cell) for at, cell in enumerate(inner) if plain_name(f"{key}.{at}") in picked]
            else:
                items = list(inner.items()) if isinstance(inner, dict) else []
            record = {name: cell for name, cell in record.items() if name != key}
            record |= {f"{key}.{name}": cell for name, cell in items}
    return record
