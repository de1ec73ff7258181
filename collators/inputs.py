"""Reads the fields of a user's example, whether they are lists, NumPy arrays or torch tensors."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.core.errors import DataError
from oneshape.core.examples import Example, Examples, Ragged

IGNORE = -100
"""The label of a position with no loss."""

TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""Masks beside token ids. A token has a loss only if it has 1 in each that is there."""

DOCUMENT_BOUNDS = ("seq_lengths", "segment_ids", "position_ids")
"""What may say that the ids of an example are several documents."""

_BESIDE_IDS = frozenset((*TOKEN_MASKS, *DOCUMENT_BOUNDS))
_LARGEST_ID = 2**31 - 1
_INT32 = np.dtype(np.int32)


def require(example: Any, key: str) -> Any:
    """The value under `key`, which must be there."""
    if type(example) is not dict and not isinstance(example, Mapping):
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
    # Streams convert every example as it comes, and `argmin` takes a fifth of the time of `min` on a short array.
    if (
        type(value) is np.ndarray
        and value.dtype is _INT32
        and value.ndim == 1
        and len(value)
        and (value[value.argmin()] >= 0)
    ):
        return value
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


def token_fields(example: Any, prefix: str = "", *, own_labels: bool = True) -> dict[str, np.ndarray]:
    """`input_ids`, and `labels` if there are any, less the padding that an `attention_mask` marks with 0.

    `TOKEN_MASKS` go into the labels. The fields are read under `prefix` and returned without it. Unless
    `own_labels` is false, each label must be its token or -100.
    """
    ids = token_ids(require(example, prefix + "input_ids"), prefix + "input_ids")
    fields = {"input_ids": ids}
    if example.get(prefix + "labels") is not None:
        fields["labels"] = token_ids(example[prefix + "labels"], prefix + "labels", labels=True)
        _require_length(fields["labels"], prefix + "labels", len(ids))
    if prefix or not _BESIDE_IDS.isdisjoint(example):
        for key in (prefix + name for name in TOKEN_MASKS if example.get(prefix + name) is not None):
            fields["labels"] = np.where(_mask(example[key], key, len(ids)), fields.get("labels", ids), np.int32(IGNORE))
        require_one_document(example, prefix, len(ids))
    if example.get(prefix + "attention_mask") is not None:
        mask = as_array(example[prefix + "attention_mask"], prefix + "attention_mask")
        _require_length(mask, prefix + "attention_mask", len(ids))
        if mask.size and mask.max() > 1 and mask[mask != 0].min() != mask.max():
            raise _several_documents(prefix + "attention_mask")
        if not mask.all():
            fields = {key: array[mask != 0] for key, array in fields.items()}
    if not len(fields["input_ids"]):
        raise DataError(f"{prefix + 'input_ids'!r} holds no token, expected at least one. Remove the record.")
    if own_labels:
        require_own_labels(fields, prefix)
    return fields


def require_own_labels(fields: Mapping[str, np.ndarray], prefix: str = "") -> None:
    """Raises unless each label is its own token or -100, as the losses shift the labels themselves."""
    ids, labels = fields["input_ids"], fields.get("labels")
    if labels is None or not (wrong := (labels != ids) & (labels != IGNORE)).any():
        return
    at = int(wrong.argmax())
    if ((labels[:-1] == ids[1:]) | (labels[:-1] == IGNORE)).all():
        advice = "They look shifted, and would be shifted again. Undo that, or for vita set shifted_labels: true."
    else:
        advice = "Correct them; or give a tagger's classes as token_fields, and a decoder's target to seq2seq."
    raise DataError(f"{prefix}labels[{at}] is {labels[at]}, expected -100 or its own token, {ids[at]}. {advice}")


def plain_weight(value: Any) -> bool:
    """Whether an example with this `weight` has a loss, for a family that takes no weights. Words are no weight."""
    try:
        weight = cell_array(value, WEIGHT, ())
    except DataError:
        if isinstance(value, str):
            return True
        raise
    return bool(_zero_or_one(weight, WEIGHT))


def plain_weights(record: Mapping[str, Any], labels: Any, prefix: str = "") -> np.ndarray | None:
    """The labels less those of weight 0, for a family that takes no weights. None if they stay as they are."""
    kept: Any = record.get(WEIGHT) is None or plain_weight(record[WEIGHT])
    if record.get(key := prefix + LOSS_WEIGHTS) is not None:
        kept = kept & _zero_or_one(cell_array(record[key], key, (np.shape(labels)[-1],)), key)
    return None if np.all(kept) else np.where(kept, as_array(labels, "labels"), IGNORE).astype(np.int32)


def document_numbers(value: Any, key: str, length: int) -> np.ndarray:
    """The document of each token, counted from 1, from the documents' lengths. Tokens after the last get 0."""
    lengths = token_ids(unbatched(value, key, 1), key)
    if not 0 < lengths.sum(dtype=np.int64) <= length:
        raise DataError(f"{key!r} adds up to {lengths.sum(dtype=np.int64)}, expected the {length} tokens. Correct it.")
    numbers = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return np.pad(numbers, (0, length - len(numbers)))


def token_columns(examples: Sequence[Any]) -> Examples | None:
    """`token_fields` of many examples at once. None unless all are dicts of the same kind, sound and unpadded."""
    if set(map(type, examples)) != {dict}:
        return None
    keys, columns = set().union(*examples), {}
    if not _BESIDE_IDS.isdisjoint(keys):
        return None
    for key in ("input_ids", *keys & {"labels", "attention_mask"}):
        try:
            arrays = [example[key] for example in examples]
            values, lengths = np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64, len(arrays))
        except (KeyError, TypeError, ValueError, RuntimeError):
            return None
        if values.ndim != 1 or values.dtype.kind not in "iu" or not lengths.all() or values.max() > _LARGEST_ID:
            return None
        if values.min() < (key == "attention_mask") and (key != "labels" or (values[values < 0] != IGNORE).any()):
            return None
        if key == "attention_mask" and values.max() > 1:
            return None
        columns[key] = Ragged(values.astype(np.int32, copy=False), lengths)
        if not np.array_equal(lengths, columns["input_ids"].lengths):
            return None
    columns.pop("attention_mask", None)
    if (labels := columns.get("labels")) and (
        (labels.values != columns["input_ids"].values) & (labels.values >= 0)
    ).any():
        return None
    return Examples(len(examples), columns)


def real_tokens(example: Any, *masks: str) -> np.ndarray:
    """Whether each of a sound example's tokens is real, by the first of these masks that it has."""
    key = next((key for key in masks if example.get(key) is not None), None)
    return (
        unbatched(example[key], key, 1) != 0 if key else np.ones(np.size(unbatched(example["input_ids"], "", 1)), bool)
    )


def prompt_and_target(example: Example, real: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """`input_ids` and `labels` of lengths of their own, and which of the example's ids and labels they are.

    With no labels, the target is empty.
    """
    ids = token_ids(example["input_ids"], "input_ids")
    labels = token_ids([] if example.get("labels") is None else example["labels"], "labels", labels=True)
    trained = labels != IGNORE
    target = np.logical_or.accumulate(trained) & np.logical_or.accumulate(trained[::-1])[::-1]
    if len(labels) == len(ids) and (answer := _last_answer(ids[real], labels[real])):
        number = np.cumsum(real) - 1
        real, target = real & (number < answer.start), real & (answer.start <= number) & (number < answer.stop)
    return {"input_ids": ids[real], "labels": labels[target]}, real, target


def _last_answer(input_ids: np.ndarray, labels: np.ndarray) -> slice | None:
    """The last run of tokens with a loss, if the labels are the ids themselves behind a prompt of -100."""
    trained = labels != IGNORE
    if trained[0] or not trained.any() or not np.array_equal(labels[trained], input_ids[trained]):
        return None
    stop = np.flatnonzero(trained)[-1] + 1
    return slice(np.flatnonzero(~trained[:stop])[-1] + 1, stop)


def cell_array(value: Any, key: str, shape: tuple[int, ...]) -> np.ndarray:
    """A column's value as an array of this shape. CSV holds it as text, and tf.Example as a flat list."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    array = unbatched(value, key, len(shape))
    if array.ndim == 1 and len(shape) > 1 and array.size == np.prod(shape):
        return array.reshape(shape)
    if array.shape != shape:
        expected = f"{list(shape)}" if shape else "one number"
        raise DataError(
            f"{key!r} has shape {list(array.shape)}, expected {expected}. A field of tokens has one value for each "
            "token, special ones included, and the collator's options give the shape of one value."
        )
    return array


def exactly(array: np.ndarray, dtype: np.dtype | type, key: str) -> np.ndarray:
    """`array` as `dtype`. Floats may lose precision, but no value may be rounded to a whole number or wrap round."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast.dtype.kind in "biu" and not np.array_equal(cast, array):
        raise DataError(f"{key!r} holds {array[cast != array].flat[0]}, expected values of type {cast.dtype}.")
    return cast


def unbatched(value: Any, key: str, ndim: int) -> np.ndarray:
    """`value` as an array, less the batch axis of 1 that a processor puts in front of `ndim` axes."""
    array = as_array(value, key)
    return array[0, ...] if array.ndim == ndim + 1 and len(array) == 1 else array


def _require_length(array: np.ndarray, key: str, length: int) -> None:
    if array.shape != (length,):
        raise DataError(f"{key!r} has shape {list(array.shape)}, expected one value for each of the {length} tokens.")


def _zero_or_one(weights: np.ndarray, key: str) -> np.ndarray:
    if (other := weights[(weights != 0) & (weights != 1)]).size:
        raise DataError(
            f"{key!r} holds {other[0]}, but the collator takes only weights of 0 and 1. To weight the loss, set its "
            f"loss_weights: true; to learn all alike, leave the column out, as with columns: {{{key}: null}}."
        )
    return weights != 0


def _mask(value: Any, key: str, length: int) -> np.ndarray:
    mask = unbatched(value, key, 1)
    _require_length(mask, key, length)
    if (other := mask[(mask != 0) & (mask != 1)]).size:
        raise DataError(f"{key!r} holds {other[0]}, expected 0 or 1. For weights, call the column loss_weights.")
    return mask != 0


def require_one_document(example: Any, prefix: str, length: int) -> None:
    """Raises if one of `DOCUMENT_BOUNDS` divides the tokens."""
    mask = example.get(prefix + "attention_mask")
    for name in DOCUMENT_BOUNDS:
        if (value := example.get(key := prefix + name)) is None:
            continue
        values = document_numbers(value, key, length) if name == "seq_lengths" else unbatched(value, key, 1)
        if values.shape == (length,):
            values = values[as_array(mask, key) != 0] if np.shape(mask) == (length,) else values
            if name == "position_ids":
                several = ((values[1:-1] == values[:1]) & (values[2:] == values[:1] + 1)).any()
            else:
                several = len(np.unique(values if name == "seq_lengths" else values[values != 0])) > 1
            if several:
                raise _several_documents(key)


def _several_documents(key: str) -> DataError:
    return DataError(
        f"{key!r} says that the ids are several documents, which would attend to each other here. Give each a record "
        f"of its own, and oneshape packs them; or to join them, leave {key} out, as with columns: {{{key}: null}}."
    )
