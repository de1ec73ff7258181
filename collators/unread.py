"""What an example in memory holds beside the values that its family reads: weights, and what may bound its loss."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneshape.collators.inputs import DOCUMENT_BOUNDS, TOKEN_MASKS, as_array, plain_weight, plain_weights
from oneshape.collators.layouts import LOSS_WEIGHTS, WEIGHT
from oneshape.collators.needs import Needs
from oneshape.core.errors import DataError

_OF_TOKENIZERS = ("attention_mask", "token_type_ids", "mm_token_type_ids", "special_tokens_mask", "word_ids")
_PLACE = re.compile(r"start|begin|(^|_)(end|pos|position|tokens)(_|$)|len(gth)?s?(_|$)|offset|boundar", re.IGNORECASE)
"""A number's name that speaks of a place. Other numbers, such as an id or a class, stay beside an example."""


class Unread:
    """Applies weights of 0, and refuses what would change the loss if it were read."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._sides = [key.partition("input_ids")[::2] for key in needs.tokens if "input_ids" in key]
        names = [*TOKEN_MASKS, *DOCUMENT_BOUNDS, *_OF_TOKENIZERS, "input_ids", "labels", "decoder_attention_mask"]
        names += () if needs.columnar else needs.arrays
        self._read = {before + name + after for before, after in [("", ""), *self._sides] for name in names}
        self._read |= {*needs.fields, *(needs.columns or ()), "tokens", "num_samples"}
        self._read |= {"prompt_ids", "chosen_ids", "rejected_ids"} if needs.pairs else set()

    def admit(self, example: Any) -> Any:
        """The example, with no label where its weight is 0. None if that is so for all of it."""
        if (type(example) is not dict and not isinstance(example, Mapping)) or self._read.issuperset(example):
            return example
        unread = {key: value for key, value in example.items() if key not in self._read and value is not None}
        if WEIGHT in unread and not plain_weight(unread.pop(WEIGHT)):
            return None
        for before, after in self._sides:
            if (weights := unread.pop(before + LOSS_WEIGHTS + after, None)) is not None:
                example = {**example, **self._labels(example, weights, before)}
        # A family's own `convert` may read anything.
        before, after = self._sides[0]
        if unread and self._needs.columns is None and (ids := example.get(f"{before}input_ids{after}")) is not None:
            count = as_array(ids, "input_ids").size
            mask = example.get(f"{before}attention_mask{after}")
            real = count if mask is None else int(np.count_nonzero(as_array(mask, "attention_mask")))
            for key, value in unread.items():
                if self._may_bound(str(key), value, count, real):
                    raise DataError(
                        f"found {key!r} beside the token ids, which may say where the loss or a document begins but is "
                        "not read. Put -100 into the labels, give each document an example of its own, or list it in "
                        "token_fields or example_fields; then, or if it means nothing, remove it."
                    )
        return example

    def _labels(self, example: Mapping[str, Any], weights: Any, side: str) -> dict[str, np.ndarray]:
        labels = example.get(side + "labels")
        given = example.get(side + "input_ids") if labels is None else labels
        given = given if given is None else np.atleast_1d(as_array(given, "labels"))
        found = None if given is None else plain_weights({side + LOSS_WEIGHTS: weights}, given, side)
        # A decoder also reads its labels, and a media family's default ones leave out the placeholders.
        aligned = self._needs.columnar or (labels is not None and self._needs.arrays >= {"input_ids", "labels"})
        if given is None or (found is not None and (self._needs.target or not aligned)):
            raise DataError(f"found {side + LOSS_WEIGHTS!r}, which is not read. Set the collator's loss_weights: true.")
        return {} if found is None else {side + "labels": found}

    def _may_bound(self, key: str, value: Any, count: int, real: int) -> bool:
        if isinstance(value, str | bytes | float):
            return False
        try:
            array = as_array(value, key)
        except DataError:
            return False
        whole, names_place = array.dtype.kind != "f", _PLACE.search(key) is not None
        if array.ndim == 0:
            return whole and names_place and bool(0 < array < real)
        # The parts of a family with media read lists of their own.
        is_bounds = whole and array.size > 0 and (self._needs.columnar or names_place)
        return is_bounds or array.shape in ((count,), (1, count))
