"""The forms of a record's content, which owe nothing to the file format or the tokenizer."""

import json
from typing import Any, NamedTuple

import numpy as np
import xxhash

from oneshape.core.errors import DataError
from oneshape.records.conversation import Conversation


class Document(NamedTuple):
    """Plain text."""

    text: str


class TokenIds(NamedTuple):
    """Ids that are taken as they are, of one sequence or of a pair."""

    columns: dict[str, np.ndarray]
    padded: dict[str, Any] | None = None
    """The lists as they came, if they have an attention mask. A field of tokens is as long as these."""


class Completion(NamedTuple):
    """A prompt, and its completion if it has one, that no template formats."""

    prompt: str
    completion: str | None


class Chat(NamedTuple):
    """A conversation whose messages before `first_answer` are a prompt, with no loss even if the assistant's."""

    conversation: Conversation
    first_answer: int = 0


class Pair(NamedTuple):
    """Two answers, each with the prompt that they share."""

    chosen: Chat | Completion
    rejected: Chat | Completion


class Answers(NamedTuple):
    """Several answers, each with the prompt that they share.

    Attributes:
        right: Of choices, the index of the right one, or -1 if that is not known. None where all are to be learned.
    """

    each: tuple[Chat | Completion, ...]
    right: int | None = None


Content = Document | TokenIds | Completion | Chat | Pair | Answers


def text_of(content: Content) -> str:
    """All of the content in one string, to be hashed or searched."""
    if isinstance(content, Document):
        return content.text
    return "" if isinstance(content, TokenIds) else _JSON.encode(content)


def content_key(content: Content, text: str) -> int:
    """A 63-bit hash of the content, given its `text_of`."""
    if isinstance(content, TokenIds):
        data = b"".join(ids.astype("<i4").tobytes() for name, ids in content.columns.items() if "input_ids" in name)
        return xxhash.xxh3_64_intdigest(data) >> 1
    try:
        return xxhash.xxh3_64_intdigest(text.encode()) >> 1
    except UnicodeEncodeError as error:
        found = text[error.start]
        raise DataError(f"found {found!a}, which is half of a character, expected whole ones. Remove it.") from None


def _hashable(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tobytes()
    return xxhash.xxh3_64_hexdigest(value) if isinstance(value, bytes) else str(value)


_JSON = json.JSONEncoder(ensure_ascii=False, sort_keys=True, check_circular=False, default=_hashable)
