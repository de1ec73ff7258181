"""The keys of a source that say how its files are read."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Whatever differs from its default is part of the store's fingerprint, except `storage_options`."""

    storage_options: dict[str, Any] = field(default_factory=dict, repr=False)
    """What fsspec needs to reach a URL, such as an endpoint."""
    format: Literal["jsonl"] | None = None
