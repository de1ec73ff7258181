"""Records of text, or of token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.base import Example
from oneshape.collators.errors import ConfigError, DataError
from oneshape.collators.inputs import token_fields
from oneshape.encoders.encoded import Encoded
from oneshape.encoders.options import EncodeOptions
from oneshape.encoders.tokenizer import tokenize, tokenizer_fingerprint


@dataclass(frozen=True)
class TextEncoder:
    """Each document ends with one EOS; token ids are taken as they are."""

    options: EncodeOptions
    tokenizer: Any
    special_tokens: bool

    @property
    def identity(self) -> dict[str, Any]:
        tokenizer = None if self.tokenizer is None else tokenizer_fingerprint(self.tokenizer)
        return {"tokenizer": tokenizer, "special_tokens": self.special_tokens}

    def encode(self, records: Sequence[dict[str, Any]], path: str) -> list[Encoded | DataError]:
        results: list[Any] = []
        for record in records:
            try:
                results.append(self._read(record))
            except DataError as error:
                results.append(error)
        texts = [index for index, result in enumerate(results) if isinstance(result, str)]
        if texts and self.tokenizer is None:
            raise ConfigError(f"{path} holds text, but no tokenizer is set. Set `tokenizer`.")
        tokens = tokenize(self.tokenizer, [results[i] for i in texts], self.special_tokens) if texts else []
        for index, ids in zip(texts, tokens, strict=True):
            array, eos = np.array(ids, np.int32), self.tokenizer.eos_token_id
            array = array if len(array) and array[-1] == eos else np.append(array, np.int32(eos))
            results[index] = Encoded(
                "text", xxhash.xxh3_64_intdigest(results[index].encode()) >> 1, {"input_ids": array}
            )
        return results

    def restore(self, columns: dict[str, np.ndarray], payload: bytes | None) -> Example:
        return columns

    def _read(self, record: dict[str, Any]) -> str | Encoded:
        fields = record | {role: record.get(column) for role, column in self.options.columns.items()}
        if fields.get("input_ids") is not None:
            columns = token_fields(fields)
            if self.tokenizer is not None and (largest := max(a.max() for a in columns.values())) >= len(
                self.tokenizer
            ):
                raise DataError(f"found the token id {largest}, but the tokenizer has {len(self.tokenizer)} tokens.")
            return Encoded("tokens", xxhash.xxh3_64_intdigest(columns["input_ids"].tobytes()) >> 1, columns)
        if not isinstance(fields.get("text"), str):
            raise DataError(f"found the columns {list(record)}, expected text or input_ids. Name yours in `columns`.")
        return fields["text"]
