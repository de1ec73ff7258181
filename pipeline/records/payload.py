"""An example's payload: mappings, lists, numbers, text, bytes and arrays, as MessagePack."""

import datetime
import decimal
import io
import reprlib
from typing import Any

import msgpack
import numpy as np
import xxhash

from oneshape.core.errors import DataError

_ARRAY = 1
# What a table's column may hold beside those. Each is stored as its text, under its code here, and read by this.
_SPELLED: dict[int, tuple[type, Any]] = {
    2: (int, int),
    3: (decimal.Decimal, decimal.Decimal),
    4: (datetime.datetime, datetime.datetime.fromisoformat),
    5: (datetime.date, datetime.date.fromisoformat),
    6: (datetime.time, datetime.time.fromisoformat),
}


def pack(value: Any) -> bytes:
    """The bytes of a value, which are the same on every machine."""
    try:
        return msgpack.packb(value, default=_pack_other)
    except (OverflowError, UnicodeEncodeError) as error:
        raise DataError(f"found a value that cannot be stored ({error}). Correct or remove it.") from None


def unpack(payload: bytes) -> Any:
    """The value of these bytes. Tuples come back as lists."""
    return msgpack.unpackb(payload, ext_hook=_unpack_other, strict_map_key=False)


def key_of(*content: Any) -> int:
    """A 63-bit hash, for `Draft.key`."""
    return xxhash.xxh3_64_intdigest(pack(content)) >> 1


def read_array(data: bytes) -> np.ndarray:
    """The array in the bytes of a .npy file."""
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy passes on whatever Python's parser makes of a damaged header.
        raise DataError(f"cannot read the array ({error}). Save plain numbers with numpy.save.") from None


def _unpack_other(code: int, data: bytes) -> Any:
    return read_array(data) if code == _ARRAY else _SPELLED[code][1](data.decode())


def _pack_other(value: Any) -> Any:
    for code, (kind, _) in _SPELLED.items():
        if isinstance(value, kind):
            return msgpack.ExtType(code, str(value).encode())
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise DataError(f"found {reprlib.repr(value)}, expected numbers, text or lists of them. Remove the field.")
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(value, order="C"), allow_pickle=False)
    return msgpack.ExtType(_ARRAY, file.getvalue())
