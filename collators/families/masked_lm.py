"""Encoders such as BERT: masked language modelling, and plain packed rows for classification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from oneshape.collators.inputs import IGNORE, as_array
from oneshape.collators.layouts import MLM_MASK
from oneshape.collators.objectives.masking import Masking
from oneshape.collators.objectives.objective import Vocabulary
from oneshape.collators.parts.documents import Documents
from oneshape.collators.parts.tokens import PLANES, Tokens, write_tokens
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import Example, Examples, Rows
from oneshape.core.options import Positive, Probability, TokenId
from oneshape.core.spec import ArraySpec, Batch

_TYPES = "token_type_ids"


@dataclass(frozen=True, kw_only=True)
class MaskedLM(Documents):
    """Packs examples of `input_ids`, and hides some tokens. For `CLS a b SEP` and `CLS c SEP`:

        input_ids       CLS MASK    b  SEP  CLS    x  SEP  pad
        labels         -100    a -100 -100 -100    c -100 -100      aligned with the logits
        mlm_mask          0    1    0    0    0    1    0    0
        position_ids      0    1    2    3    0    1    2    0
        segment_ids       1    1    1    1    2    2    2    0

    Args:
        rate: The chance that a token is chosen, and so has a loss. With 0, the text stays as it is.
        mask_share: The share of the chosen tokens that become `mask_id`.
        replace_share: The share of them that become a random token. The rest are kept.
        mask_id: The mask token.
        vocab_size: The number of ids.
        special_ids: The ids that are never chosen, and replace none. Those at a document's ends frame all its pieces.
    """

    name = "masked_lm"
    exact_needs = True

    rate: Probability = 0.15
    mask_share: Probability = 0.8
    replace_share: Probability = 0.1
    mask_id: TokenId | None = None
    vocab_size: Positive | None = None
    special_ids: tuple[TokenId, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mask_share + self.replace_share > 1 + 1e-9:
            raise ConfigError(
                f"masked_lm: mask_share is {self.mask_share} and replace_share is {self.replace_share}, expected a "
                "sum of at most 1. Lower one."
            )
        for option in ("mask_id", "vocab_size", "special_ids") if self.rate else ():
            if getattr(self, option) is None:
                raise ConfigError(f"masked_lm needs {option}, which no tokenizer has given. Set it.")
        if self.rate and self.vocab_size:
            taken = {self.mask_id or 0, *(self.special_ids or ())}
            if max(taken) >= self.vocab_size or len(taken) == self.vocab_size:
                raise ConfigError(
                    f"masked_lm.vocab_size: found {self.vocab_size}, expected more than the mask and special ids, "
                    f"which go up to {max(taken)}. Correct one of them."
                )
        self._take_objective()

    @classmethod
    def with_vocabulary(cls, options: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        known = {"mask_id": vocabulary.mask_id, "vocab_size": vocabulary.size, "special_ids": vocabulary.special_ids()}
        return known | dict(options)

    @cached_property
    def _objective(self) -> Masking:
        ids = (self.mask_id or 0, self.vocab_size or 1, self.special_ids)
        return Masking(self.rate, self.mask_share, self.replace_share, *ids, framed=self.cuttable)

    @property
    def row_spec(self) -> dict[str, ArraySpec]:
        chosen = {MLM_MASK: ArraySpec((self.length,), bool, sequence_axis=0)}
        return Tokens(length=self.length, pad_id=self.pad_id).row_spec | chosen | self._carried.row_spec

    def convert(self, example: Example) -> Example:
        converted = super().convert(example)
        if (types := example.get(_TYPES)) is not None and _TYPES not in converted and as_array(types, _TYPES).any():
            raise DataError(
                f"found {_TYPES!r} other than 0, which the model would not get. Set token_fields: {{{_TYPES}: int32}}."
            )
        return converted

    def convert_batch(self, examples: Sequence[Any]) -> Examples | None:
        columns = super().convert_batch(examples)
        return None if columns and any(_TYPES in example for example in examples) else columns

    def fill_batch(self, rows: Rows, batch: Batch) -> Batch:
        noised = self._noised(rows)
        planes = write_tokens(noised, self.length, self.max_segments, self.pad_id, label_first=True, numbering=None)
        batch = dict(zip(PLANES, planes, strict=True)) | {MLM_MASK: planes[1] != IGNORE}
        return batch | self._carried.fill_batch(rows, batch)
