"""One JSON object, as every format that holds JSON decodes it."""

import json
from typing import Any

import orjson

from oneshape.collators.errors import DataError
from oneshape.config.reading import MAX_NESTING
from oneshape.readers.streams import decode_text

_KINDS = {list: "list", str: "string", bool: "boolean", type(None): "null"}


def decode_object(raw: bytes, first_line: int | None = None) -> dict[str, Any]:
    """`first_line` is the line of the file where a record of several lines begins."""
    value = decode_value(raw, first_line)
    if not isinstance(value, dict):
        kind = _KINDS.get(type(value), "number")
        raise DataError(f'found a JSON {kind}, expected an object that names its fields, as in {{"text": ...}}.')
    return value


def decode_value(raw: bytes, first_line: int | None = None) -> Any:
    """Any JSON value."""
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError:
        value = _as_python_writes(raw, first_line)
    # Counting brackets is far cheaper than walking the value, and clears nearly every record.
    if raw.count(b"{") + raw.count(b"[") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            members = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
            level = [member for items in members for member in items if type(member) in (dict, list)]
        if level:
            raise _too_deep()
    return value


def _as_python_writes(raw: bytes, first_line: int | None) -> Any:
    """Python and pandas write NaN and Infinity, which strict JSON lacks."""
    try:
        value = json.loads(decode_text(raw).removeprefix("\ufeff").rstrip())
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
