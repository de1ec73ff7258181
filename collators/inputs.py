"""Reads the fields of a user's example, whether they are lists, NumPy arrays or torch tensors."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneshape.collators.errors import DataError

IGNORE = -100
"""The label of a position with no loss."""

_LARGEST_ID = 2**31 - 1


def require(example: Any, key: str) -> Any:
    """The value under `key`, which must be there."""
    if not isinstance(example, Mapping):
        raise DataError(f"found {reprlib.repr(example)}, expected a mapping with {key!r}. Decode the records first.")
    if example.get(key) is None:
        present = ", ".join(repr(name) for name, value in example.items() if value is not None) or "nothing"
        raise DataError(f"the example has no {key!r}; it has {present}. Add or rename that field.")
    return example[key]


def as_array(value: Any, key: str) -> np.ndarray:
    """`value` as an array of numbers or booleans. It may share memory with `value`, so it is only to be read."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{key!r} is {reprlib.repr(value)}, expected numbers in an array or in lists of equal length.")
    return array


def token_ids(value: Any, key: str, *, labels: bool = False) -> np.ndarray:
    """A flat int32 array of token ids. With `labels`, -100 is allowed too."""
    array = as_array(value, key)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DataError(f"{key!r} is {reprlib.repr(value)}, expected a flat list of whole numbers.")
    if array.size and (array.min() < 0 or array.max() > _LARGEST_ID):
        wrong = ((array < 0) | (array > _LARGEST_ID)) & ~((array == IGNORE) & labels)
        if wrong.any():
            index = int(wrong.argmax())
            raise DataError(
                f"{key}[{index}] is {array[index]}, expected a token id from 0 to {_LARGEST_ID}"
                f"{', or -100 for no loss' if labels else ''}. Correct or remove the record."
            )
    return array.astype(np.int32, copy=False)


def token_fields(example: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """`input_ids`, and `labels` if there are any, less the padding that an `attention_mask` marks with 0.

    The fields are read under `prefix` and returned without it.
    """
    ids = token_ids(require(example, prefix + "input_ids"), prefix + "input_ids")
    fields = {"input_ids": ids}
    if example.get(prefix + "labels") is not None:
        fields["labels"] = token_ids(example[prefix + "labels"], prefix + "labels", labels=True)
        _require_length(fields["labels"], prefix + "labels", len(ids))
    if example.get(prefix + "attention_mask") is not None:
        mask = as_array(example[prefix + "attention_mask"], prefix + "attention_mask")
        _require_length(mask, prefix + "attention_mask", len(ids))
        if not mask.all():
            fields = {key: array[mask != 0] for key, array in fields.items()}
    if not len(fields["input_ids"]):
        raise DataError(f"{prefix + 'input_ids'!r} holds no token, expected at least one. Remove the record.")
    return fields


def _require_length(array: np.ndarray, key: str, length: int) -> None:
    if array.shape != (length,):
        raise DataError(f"{key!r} has shape {list(array.shape)}, expected one value for each of the {length} tokens.")
