"""`tf.train.Example`, without TensorFlow.

bytes_list   one value: a string, or bytes if it is not UTF-8; any other number of values: a list of those
int64_list   an int64 array
float_list   a float32 array
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from oneshape.core.errors import DataError

# `features` is a map, which on the wire is a list of entries. As a list it keeps the order that it was written in.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Int64List" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
}
message_type {
  name: "Features" field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: ".Entry" }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_BYTES }
}
"""


def decode(raw: bytes) -> dict[str, Any]:
    """The features of a serialised example."""
    try:
        example = _example_type().FromString(raw)
    except message.DecodeError:
        example = _example_type()()
    if example.feature_lists:
        raise DataError("found a tf.SequenceExample, expected a tf.Example. Write its feature lists as features.")
    if not (entries := example.features.feature):
        raise DataError(f"found a record that begins {raw[:24]!r}, expected a JSON object or a tf.Example.")
    return {entry.key: _value(entry.value) for entry in entries}


def encode(features: Mapping[str, Any]) -> bytes:
    """Serialises strings, bytes, numbers, and flat lists or arrays of them. The same features give the same bytes."""
    example = _example_type()()
    for name in sorted(features):
        value, feature = features[name], example.features.feature.add(key=name).value
        items = [value] if isinstance(value, str | bytes) else value
        if isinstance(items, list | tuple) and items and all(isinstance(item, str | bytes) for item in items):
            feature.bytes_list.value.extend(item.encode() if isinstance(item, str) else item for item in items)
        else:
            numbers = _numbers(name, value)
            target = feature.float_list if numbers.dtype.kind == "f" else feature.int64_list
            target.SetInParent()
            target.value.extend(numbers.tolist())
    return example.SerializeToString()


@functools.cache
def _example_type() -> Any:
    # A pool of its own cannot clash with TensorFlow's, should that be imported too.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _value(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "bytes_list":
        items = [_text_if_possible(item) for item in feature.bytes_list.value]
        return items[0] if len(items) == 1 else items
    return kind and np.array(getattr(feature, kind).value[:], np.int64 if kind == "int64_list" else np.float32)


def _text_if_possible(item: bytes) -> str | bytes:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return item


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        numbers = np.atleast_1d(np.array(value, np.int64) if isinstance(value, list | tuple) and not value else value)
    except ValueError:
        numbers = np.array([None])
    kind = numbers.dtype.kind
    if numbers.ndim > 1 or kind not in "biuf" or (kind == "u" and numbers.max(initial=0) >= 2**63):
        raise DataError(
            f"{name}: found {repr(value)[:60]}, but a tf.Example holds only flat lists of strings, floats or 64-bit "
            "integers. Flatten it, or write it as JSON text."
        )
    return numbers if kind == "f" else numbers.astype(np.int64)
