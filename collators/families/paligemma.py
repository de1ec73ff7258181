"""PaliGemma and PaliGemma 2: a prefix of images and a prompt that sees all of itself, and a causal answer."""

from dataclasses import dataclass, replace

import numpy as np

from oneshape.collators.inputs import IGNORE, cell_array, require, unbatched
from oneshape.collators.needs import Needs
from oneshape.collators.parts import Tokens
from oneshape.collators.parts.tiles import TileFamily
from oneshape.collators.parts.tokens import documents
from oneshape.core.errors import DataError
from oneshape.core.examples import Example
from oneshape.core.options import Positive, TokenId
from oneshape.core.spec import ArraySpec

_TYPES = "token_type_ids"


@dataclass(frozen=True, kw_only=True)
class PaliGemma(TileFamily):
    """What `PaliGemmaProcessor` gives with a `suffix`. Either of `labels` and `token_type_ids` tells the other.

    input_ids         <i>  <i>  BOS    a   \\n    b  EOS
    labels           -100 -100 -100 -100 -100    b  EOS
    token_type_ids      0    0    0    0    0    1    1
    """

    name = "paligemma"
    exact_needs = True

    image_size: Positive = 224
    image_token_id: TokenId = 257152

    @property
    def tokens(self) -> Tokens:
        return replace(super().tokens, fields={_TYPES: ArraySpec((), np.int32)})

    @property
    def needs(self) -> Needs:
        usual = super().needs
        fields = {key: field for key, field in usual.fields.items() if key != _TYPES}
        return replace(
            usual, encoder="oneshape.encoders.families.paligemma:PaliGemmaEncoder", text_alone=False, fields=fields
        )

    def convert(self, example: Example) -> Example:
        ids = unbatched(require(example, "input_ids"), "input_ids", 1)
        given = example.get(_TYPES) is not None
        if example.get("labels") is None:
            if not given:
                raise DataError(f"found no 'labels' and no {_TYPES!r}, so nothing says where the prefix ends. Add one.")
            example = {**example, "labels": np.where(cell_array(example[_TYPES], _TYPES, ids.shape), ids, IGNORE)}
        converted = dict(super().convert(example if given else {**example, _TYPES: np.zeros(ids.shape, np.int32)}))
        types, trained = converted[_TYPES], converted["labels"] != IGNORE
        for part in documents(converted):
            if not given:
                types[part] = np.maximum.accumulate(trained[part])
            if (np.diff(types[part]) < 0).any() or (trained[part] & (types[part] == 0)).any():
                raise DataError(
                    f"found a label in the prefix, or a prefix after the answer, expected {_TYPES!r} of 0 and then 1, "
                    "and labels only under the 1s. The prefix sees all of itself, so nothing in it can be predicted."
                )
        return converted
