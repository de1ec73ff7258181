"""Tells a family what tokens a tokenizer has."""

import functools
from typing import Any

from oneshape.collators.objectives.objective import Vocabulary
from oneshape.text.builtin import BuiltinTokenizer


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Of a tokenizer of transformers, or a built-in one. Its tables are read only if a family asks for them."""
    tokens: Any = functools.cache(getattr(tokenizer, "get_vocab", dict))

    def special_ids() -> list[int]:
        if isinstance(tokenizer, BuiltinTokenizer):
            return list(tokenizer._SPECIAL)
        added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        return sorted({*tokenizer.all_special_ids, *added} - {None})

    mask_id = getattr(tokenizer, "mask_token_id", None)
    return Vocabulary(len(tokenizer), mask_id, special_ids, lambda token: tokens().get(token))
