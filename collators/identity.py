"""Describes a collator in JSON, for the fingerprints of stores and positions."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import orjson

from oneshape.collators.base import Collator
from oneshape.core.code import code_digest
from oneshape.core.options import changed_fields

_OF_ROWS = ("length", "target_length", "max_segments", "max_pairs", "pad_id", "target_padding_side", "truncation_side")
"""Options that say how a row is laid out, and have no bearing on what an example converts to."""


def collator_identity(collator: Collator) -> dict[str, Any]:
    """Its name, its budget, and the options that are not at their defaults."""
    options: dict[str, Any] = changed_fields(collator) if dataclasses.is_dataclass(collator) else {}
    name = type(collator).__qualname__ if collator.name == Collator.name else collator.name
    described = {"collator": name, "budget": collator.budget} | {f"collator.{key}": options[key] for key in options}
    # An option that JSON cannot spell, such as a function, counts by its type: its repr may hold an address.
    flags = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return orjson.loads(orjson.dumps(described, default=lambda value: type(value).__qualname__, option=flags))


def limits_of(collator: Collator, identity: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The options that say how much a row holds, as its own `collator_identity` or another of its kind has them."""
    identity = identity or collator_identity(collator)
    return {name: identity[key] for name in collator.needs.limits if (key := f"collator.{name}") in identity}


def with_limits(collator: Collator, limits: Mapping[str, Any]) -> Collator:
    """The same collator, but with the rows of one whose `limits_of` were these."""
    if not dataclasses.is_dataclass(collator) or limits == limits_of(collator):
        return collator
    # A limit that is not named gets its default.
    kept = {field.name for field in dataclasses.fields(collator) if field.init}.difference(collator.needs.limits)
    return type(collator)(**{name: getattr(collator, name) for name in kept}, **limits)


def without_fields(collator: Collator, names: Collection[str]) -> Collator:
    """The same collator, without the options that give it these fields. A pair's sides share one."""
    sides = [each.split("input_ids") for each in collator.needs.tokens if "input_ids" in each]
    gone = {*names, *(name.removeprefix(before).removesuffix(after) for name in names for before, after in sides)}
    changes: dict[str, Any] = {}
    for option in ("example_fields", "token_fields", "pair_fields"):
        if gone.intersection(given := getattr(collator, option, ())):
            kept = [key for key in given if key not in gone]
            changes[option] = {key: given[key] for key in kept} if isinstance(given, dict) else tuple(kept)
    return dataclasses.replace(collator, **changes) if changes else collator  # type: ignore[type-var]


def store_identity(collator: Collator) -> dict[str, Any] | None:
    """What a store takes from the collator. That of a columnar family serves rows of any size, unless it converts."""
    needs, identity = collator.needs, collator_identity(collator)
    fields = {key: [field.dtype.name, list(field.shape), field.per_token] for key, field in needs.fields.items()}
    if needs.columns is not None or not (needs.cuttable or needs.columnar):
        return identity | {key: value for key, value in (("fields", fields), ("columns", needs.columns)) if value}
    if needs.cuttable:
        found = {"fields": fields, "loss_weights": "collator.loss_weights" in identity} if fields else {}
        return (
            found | ({"share_prefixes": needs.trees, "max_answers": needs.max_answers} if needs.gathers else {}) or None
        )
    own = {key: value for key, value in identity.items() if key.removeprefix("collator.") not in _OF_ROWS}
    return own | {"budget": sorted(collator.budget), "fields": fields, "target": needs.target}


def code_identity(collator: Collator, encoder: type | None) -> str | None:
    """A digest of the user's code that has a say in what a store holds, if any has."""
    code: list[Any] = [encoder]
    if "collator" in (store_identity(collator) or {}):
        options: dict[str, Any] = changed_fields(collator) if dataclasses.is_dataclass(collator) else {}
        code += [type(collator), {name: value for name, value in options.items() if name not in _OF_ROWS}]
    return code_digest(*code)


def plan_identity(collator: Collator) -> dict[str, Any]:
    """What a plan takes from the collator."""
    if (needs := collator.needs).cuttable and not needs.objective:
        return {"budget": collator.budget, "predicts_first_token": needs.trains_first_token}
    return collator_identity(collator)
