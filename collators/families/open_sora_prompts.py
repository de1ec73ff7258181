"""A caption as each of a video model's text encoders takes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from oneshape.collators.inputs import as_array, require, token_ids
from oneshape.collators.parts import Part, PixelDtype
from oneshape.collators.parts.part import Fields
from oneshape.collators.parts.slots import float_dtype
from oneshape.collators.signals import finite_floats
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.spec import ArraySpec, Batch


@dataclass(frozen=True, kw_only=True)
class Prompt(Part):
    """One encoder's `prompt_ids` and `prompt_mask`. The example's own padding stays, since CLIP attends to it.

    Args:
        suffix: Ends the names of the keys and of the budget: nothing for the first encoder, then `_2`, `_3`, ...
        length: Tokens in a row.
        pad_id: Fills the places beyond the example's own padding.
        width: The size of a token's features, where they stand in place of its id.
        dtype: The dtype of features.
    """

    suffix: str
    length: int
    pad_id: int
    width: int | None
    dtype: PixelDtype

    @property
    def key(self) -> str:
        return "prompt_ids" + self.suffix

    @property
    def mask(self) -> str:
        return "prompt_mask" + self.suffix

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        tokens = (1, self.length)
        if self.width:
            values = ArraySpec((*tokens, self.width), float_dtype(self.dtype))
        else:
            values = ArraySpec(tokens, np.int32, pad=self.pad_id)
        return {self.key: values, self.mask: ArraySpec(tokens, bool)}

    @property
    def budget(self) -> dict[str, int]:
        return {"tokens" + self.suffix: self.length}

    def convert(self, example: Example) -> Fields:
        value = require(example, self.key)
        values = _unwrapped(value, self.key, finite_floats if self.width else as_array, 2 if self.width else 1)
        item = (self.width,) if self.width else ()
        if values.ndim == 0 or values.shape[1:] != item:
            raise DataError(
                f"{self.key!r} has shape {list(values.shape)}, expected [1, tokens{f', {self.width}' if item else ''}]."
                " For several text encoders give prompt_length a value for each; for text features set prompt_dim."
            )
        mask = np.ones(len(values), bool)
        if example.get(self.mask) is not None:
            mask = _unwrapped(example[self.mask], self.mask, as_array, 1) != 0
        if mask.shape != (len(values),):
            raise DataError(
                f"{self.mask!r} has shape {list(mask.shape)}, expected one value for each of the {len(values)} tokens."
            )
        return {self.key: values if self.width else token_ids(values, self.key), self.mask: mask}

    def size(self, example: Example) -> dict[str, int]:
        return {"tokens" + self.suffix: int(np.flatnonzero(example[self.mask]).max(initial=-1)) + 1}

    def truncate(self, example: Example) -> Fields:
        """The fields of a caption that fits. Ids keep their last token, as a tokenizer keeps its EOS."""
        real = np.flatnonzero(example[self.mask])
        if not len(real) or real[-1] < self.length:
            return {}
        kept = real[: self.length] if self.width else np.append(real[:-1][: self.length - 1], real[-1])
        return {key: example[key][kept] for key in (self.key, self.mask)}

    def write(self, row: Batch, examples: Sequence[Example]) -> None:
        (example,) = examples
        for key in (self.key, self.mask):
            values = example[key][: self.length]
            row[key][0, : len(values)] = values


def by_encoder(example: Example, prompts: Sequence[Prompt]) -> Example:
    """The example with a key for each encoder, in place of `prompt_ids` and `prompt_mask` that list them all."""
    if example.get(extra := f"prompt_ids_{len(prompts) + 1}") is not None:
        raise DataError(f"found {extra!r}, for which there is no text encoder. Give prompt_length a value for each.")
    if len(prompts) > 1 and example.get(prompts[1].key) is not None:
        return example
    fields = dict(example)
    for key in ("prompt_ids", "prompt_mask"):
        value = example.get(key)
        # One encoder's text features may come as a plain list of tokens, each a list.
        listed = _lists_encoders(value, 2 if key == "prompt_ids" and prompts[0].width else 1)
        if value is None or (len(prompts) == 1 and not listed):
            continue
        found = len(value) if listed or getattr(value, "ndim", 0) > 1 else 1
        if found != len(prompts):
            raise DataError(
                f"{key!r} is for {found} text encoder(s), expected {len(prompts)}: one for each value of prompt_length."
            )
        fields |= {key + prompt.suffix: entry for prompt, entry in zip(prompts, value, strict=True)}
    return fields


def _lists_encoders(value: Any, ndim: int) -> bool:
    """Whether `value` is a list whose first entry is a whole caption of `ndim` axes or more, or None."""
    if not isinstance(value, list | tuple) or not value:
        return False
    entry = value[0]
    for _ in range(ndim - 1):
        entry = next(iter(entry), 0) if np.iterable(entry) else 0
    return entry is None or np.iterable(entry)


def _unwrapped(value: Any, key: str, read: Callable[[Any, str], np.ndarray], ndim: int) -> np.ndarray:
    """The array without the leading axes of size 1 that a tokenizer puts round it."""
    array = read(value, key)
    while array.ndim > ndim and len(array) == 1:
        array = array[0]
    return array
