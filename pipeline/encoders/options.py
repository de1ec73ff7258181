"""The keys that say how records become examples."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class EncodeOptions:
    """Keys of a source. Whatever differs from its default is part of the store's fingerprint."""

    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions:
    """The long form of `tokenizer`."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
