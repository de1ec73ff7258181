"""Describes a collator in JSON, for the fingerprints of stores and positions."""

import dataclasses
from typing import Any

import orjson

from oneshape.collators import Collator
from oneshape.collators.options import changed_fields


def collator_identity(collator: Collator) -> dict[str, Any]:
    """Its name, its budget, and the options that are not at their defaults."""
    options: dict[str, Any] = changed_fields(collator) if dataclasses.is_dataclass(collator) else {}
    name = type(collator).__qualname__ if collator.name == Collator.name else collator.name
    described = {"collator": name, "budget": collator.budget} | {f"collator.{key}": options[key] for key in options}
    # An option that JSON cannot spell, such as a function, counts by its type: its repr may hold an address.
    flags = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return orjson.loads(orjson.dumps(described, default=lambda value: type(value).__qualname__, option=flags))
