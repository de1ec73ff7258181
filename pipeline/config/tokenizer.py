"""The keys of `tokenizer`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions:
    """The long form of `tokenizer`.

    Args:
        name: A hub name, a folder, a tokenizer.json, a SentencePiece model, a tiktoken file, `bytes` or `text8`; or a
            tokenizer of transformers itself.
        revision: A branch, tag or commit on the hub. Pin one, so that all hosts load the same files.
        trust_remote_code: Run the code that comes with the tokenizer.
        chat_template: Replaces the tokenizer's, also on `pipe.tokenizer`: a Jinja file, Jinja text, the name of one of
            its own, or `plain`, which is the format of `bytes` and suits base models.
        bos_token: A token of the vocabulary to use as BOS.
        eos_token: Likewise for EOS.
        pad_token: Likewise for padding.
        pattern: The regular expression that splits text, for a tiktoken file that is not Llama 3's.
        special_tokens: The tokens that follow those of a tiktoken file, in the order of their ids.
    """

    name: str | Any
    revision: str | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    pattern: str | None = None
    special_tokens: tuple[str, ...] = ()
