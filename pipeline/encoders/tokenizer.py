"""Loads a tokenizer: one of transformers', or a built-in one that answers to the same few names."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from oneshape.collators.errors import ConfigError
from oneshape.encoders.options import TokenizerOptions


class ByteTokenizer:
    """One token for each byte of UTF-8."""

    bos_token_id, eos_token_id, pad_token_id = 256, 257, 258

    def __len__(self) -> int:
        return 259

    def encode(self, text: str) -> np.ndarray:
        """The ids of a text, with no special token."""
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids."""
        special = {256: b"<bos>", 257: b"<eos>", 258: b"<pad>"}
        return b"".join(special.get(int(i)) or bytes([i]) for i in ids).decode(errors="replace")


def load_tokenizer(options: TokenizerOptions, base: str) -> Any:
    """The tokenizer of a configuration whose paths are relative to `base`."""
    if options.name == "bytes":
        return ByteTokenizer()
    from transformers import AutoTokenizer

    folder = os.path.join(base, os.path.expanduser(options.name))
    try:
        return AutoTokenizer.from_pretrained(
            folder if os.path.isdir(folder) else options.name,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"tokenizer: cannot load {options.name!r}: {str(error).splitlines()[0]}") from error


def token_options(tokenizer: Any) -> dict[str, int]:
    """The collator options that the tokenizer supplies, where the collator takes them and the user has not set them."""
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    ids = {"pad_id": pad, "bos_id": tokenizer.bos_token_id, "eos_id": tokenizer.eos_token_id}
    return {name: value for name, value in ids.items() if value is not None}


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A digest of all that decides how the tokenizer encodes."""
    if isinstance(tokenizer, ByteTokenizer):
        return "bytes"
    return xxhash.xxh3_64_hexdigest(f"{tokenizer.backend_tokenizer.to_str()}{token_options(tokenizer)}".encode())


def tokenize(tokenizer: Any, texts: list[str], special_tokens: bool) -> Sequence[Sequence[int]]:
    """The ids of each text."""
    if isinstance(tokenizer, ByteTokenizer):
        return [tokenizer.encode(text) for text in texts]  # type: ignore[misc]
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
    return [encoding.ids for encoding in encodings]
