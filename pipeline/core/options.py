"""Checks options against the annotations of the dataclass that holds them, in collators and configurations."""

import dataclasses
import functools
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from oneshape.core.errors import ConfigError, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Between:
    """Annotates a number with its smallest and largest value."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        return f"of at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"


Positive = Annotated[int, Between(1)]
NonNegative = Annotated[int, Between(0)]
TokenId = Annotated[int, Between(0, 2**31 - 1)]
Probability = Annotated[float, Between(0, 1)]

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def build(cls: type[T], values: object, place: str) -> T:
    """Makes the dataclass `cls` from a mapping. `place` is the path of keys that leads to the mapping."""
    where = f"{place}: " if place else ""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{where}found {values!r}, expected a mapping of keys to values.")
    fields = _fields(cls)
    for key in values:
        if key not in fields:
            raise ConfigError(f"{where}unknown key {key!r}. {suggest(key, fields)}")
    for name, field in fields.items():
        if name not in values and _default(field) is dataclasses.MISSING:
            raise ConfigError(f"{where}the key {name!r} is missing. Add it.")
    hints = _hints(cls)
    return cls(**{key: convert(hints[key], value, f"{place}.{key}".lstrip(".")) for key, value in values.items()})


def check_fields(instance: Any, place: str) -> None:
    """Checks and normalises the fields of a dataclass, frozen or not, in place."""
    hints = _hints(type(instance))
    for name in _fields(instance):
        object.__setattr__(instance, name, convert(hints[name], getattr(instance, name), f"{place}.{name}"))


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields that differ from their defaults. An option that a later version adds leaves the result as it was."""
    values = {name: getattr(instance, name) for name in _fields(instance)}
    return {name: values[name] for name, field in _fields(instance).items() if values[name] != _default(field)}


def convert(hint: Any, value: Any, place: str) -> Any:
    """`value` as the type `hint`, or a ConfigError. Types that a configuration file cannot spell pass unchecked."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if not _has_kind(hint, value):
        words = [str(word) for h in (hint, *args) if typing.get_origin(h) is Literal for word in typing.get_args(h)]
        advice = f". {suggest(value, words)}" if words else f", expected {_describe(hint)}."
        raise ConfigError(f"{place}: found {value!r}{advice}")
    if origin is Annotated:
        value = convert(args[0], value, place)
        if isinstance(args[1], Between) and not args[1].low <= value <= args[1].high:
            raise ConfigError(f"{place}: found {value!r}, expected {_describe(hint)}.")
        return value
    if origin in (typing.Union, types.UnionType):
        return convert(next(arg for arg in args if _has_kind(arg, value)), value, place)
    if origin is tuple:
        hints = [args[0]] * len(value) if args[-1] is Ellipsis else args
        return tuple(convert(hints[i], item, f"{place}[{i}]") for i, item in enumerate(value))
    if origin is dict:
        return {convert(args[0], key, place): convert(args[1], item, f"{place}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(hint) and isinstance(value, Mapping):
        return build(typing.cast(type, hint), value, place)
    if hint is str:
        return os.fspath(value)
    return hint(value) if hint in (int, float) else value


def _has_kind(hint: Any, value: Any) -> bool:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _has_kind(args[0], value)
    if origin in (typing.Union, types.UnionType):
        return any(_has_kind(arg, value) for arg in args)
    if origin is Literal:
        return any(type(value) is type(arg) and value == arg for arg in args)
    if origin is tuple:
        return isinstance(value, list | tuple) and (args[-1] is Ellipsis or len(value) == len(args))
    if origin is dict:
        return isinstance(value, Mapping)
    if dataclasses.is_dataclass(hint):
        return isinstance(value, Mapping | typing.cast(type, hint))
    if hint in (int, float):
        kind = numbers.Integral if hint is int else numbers.Real
        return (
            isinstance(value, kind)
            and not isinstance(value, bool)
            and value == value
            and value not in (math.inf, -math.inf)
        )
    if hint is str:
        return isinstance(value, str | os.PathLike)
    return isinstance(value, hint) if hint in _NAMES else True


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return f"{_describe(args[0])} {args[1]}"
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, args))
    if origin is tuple:
        return "a list" if args[-1] is Ellipsis else f"a list of {len(args)} values"
    return _NAMES.get(hint, "a mapping of keys to values")


@functools.lru_cache(256)
def _hints(cls: Any) -> dict[str, Any]:
    return typing.get_type_hints(cls, include_extras=True)


def _fields(cls: Any) -> dict[str, dataclasses.Field]:
    return {field.name: field for field in dataclasses.fields(cls) if field.init}


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
