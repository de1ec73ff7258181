"""The values of records: JSON as every format decodes it, with numbers that keep their spelling."""

import json
import re
from typing import Any, Self

import orjson

from oneshape.config.files import MAX_NESTING
from oneshape.core.errors import DataError
from oneshape.readers.streams import decode_text

_KINDS = {list: "list", str: "string", bool: "boolean", type(None): "null"}
_LONG_LIST, _FEW_FIELDS = 64, 16
_VALUE = re.compile(rb"\s*:\s*([-+.\deE]+)")


class Struct(dict[str, Any]):
    """A nested struct with nulls. Arrow gives each struct of a column every key that any other has."""


class TypedFloat(float):
    """A float whose `str` and `repr` are as it was typed, so that an answer of 1.10 is not trained on as 1.1."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str, value: float | None = None) -> Self:
        number = super().__new__(cls, text if value is None else value)
        number._text = text
        return number

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return TypedFloat, (self._text, float(self))


def typed_float(text: str) -> float:
    """The number, as a plain float if Python spells that the same way."""
    number = float(text)
    return number if repr(number) == text else TypedFloat(text)


loads = json.JSONDecoder(parse_float=typed_float, parse_constant=typed_float).decode
"""`json.loads` of a string, with every number as typed."""


def folded(name: str) -> str:
    """A column's name without what its spellings differ in."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def decode_object(raw: bytes, first_line: int | None = None) -> dict[str, Any]:
    """A record, which may be a bare list of messages or token ids. It begins at `first_line` if it has several."""
    value = decode_value(raw, first_line)
    if type(value) is list and value:
        if type(value[0]) is int:
            return {"input_ids": value}
        if type(value[0]) is dict and any(type(item) is dict and item.keys() & {"role", "from"} for item in value):
            return {"messages": value}
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "number")
        raise DataError(f'found a JSON {kind}, expected an object that names its fields, as in {{"text": ...}}.')
    return value


def decode_value(raw: bytes, first_line: int | None = None) -> Any:
    """Any JSON value, with its numbers as typed."""
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError:
        value = _as_python_writes(raw, first_line)
        _may_differ([value], raw, 0)
        return value
    # orjson forgets a decimal's spelling, and makes a float of an integer past 64 bits. Python's parser is slower.
    differs = _may_differ(value, raw, 1) if type(value) is dict else _may_differ([value], raw, 0)
    return loads(raw.decode()) if differs else value


def _may_differ(container: Any, raw: bytes, depth: int) -> bool:
    """Whether a list or an object holds a float that may have been typed otherwise. Also limits the nesting."""
    if depth > MAX_NESTING:
        raise _too_deep()
    is_object = type(container) is dict
    if not is_object and len(container) > _LONG_LIST and type(container[0]) in (int, float):
        # Token ids or samples of sound. `sum` looks through them far faster than a loop.
        try:
            return type(sum(container)) is float and max(max(container), -min(container)) >= 2**63
        except (TypeError, OverflowError):
            pass
    found = False
    for key, item in container.items() if is_object else enumerate(container):
        kind = type(item)
        if kind is str:
            continue
        if kind is dict:
            # A message holds only strings, and is not worth a call.
            for inner in item.values():
                if type(inner) is not str:
                    break
            else:
                if depth < MAX_NESTING:
                    continue
        if kind is dict or kind is list:
            found |= _may_differ(item, raw, depth + 1)
        elif kind is float and not found:
            found = not (is_object and depth <= 2 and len(container) <= _FEW_FIELDS and _is_typed_so(key, item, raw))
    return found


def _is_typed_so(name: object, number: float, raw: bytes) -> bool:
    """Whether the one field of this name spells its number as Python does, which spares a second parse."""
    key = orjson.dumps(name)
    at = raw.find(key)
    typed = _VALUE.match(raw, at + len(key)) if at >= 0 and raw.find(key, at + 1) < 0 else None
    return typed is not None and typed[1].decode() == repr(number)


def _as_python_writes(raw: bytes, first_line: int | None) -> Any:
    """Python and pandas write NaN and Infinity, which strict JSON lacks."""
    try:
        value = loads(decode_text(raw).removeprefix("\ufeff").rstrip())
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        where = f"column {error.colno}" if first_line is None else f"line {first_line + error.lineno - 1}"
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        finding = error.msg.removesuffix(" at")
        raise DataError(f"found broken JSON at {where}, near {near!r}: {finding}. Mend the record.") from None
    except RecursionError:
        raise _too_deep() from None
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise DataError(f"found {half}, half of a surrogate pair, which is no character. Remove it.") from None
    except DataError:
        raise
    except ValueError:
        raise DataError("found a number with thousands of digits. Put it in quotes.") from None
    return value


def _too_deep() -> DataError:
    return DataError(f"found lists or objects nested more than {MAX_NESTING} deep. Flatten the record.")
