"""A fingerprint of a user's code, so that an edit of it makes a new store."""

import functools
import inspect
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import xxhash

_loaded: dict[str, tuple[object, bytes]] = {}


def code_digest(*objects: Any) -> str | None:
    """A digest of the code behind these classes and functions, or None if it is all oneshape's.

    It covers the files of their modules, and of the user's other modules that they use. Libraries are left out. Of the
    main script, which changes for many other reasons, it covers only what they reach.
    """
    own = {getattr(each, "__module__", None) for each in objects}
    found: set[bytes] = set()
    pending, seen = list(objects), {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if not (inspect.isclass(value) or inspect.isfunction(value) or isinstance(value, ModuleType)):
            pending += _within(value)
            continue
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        file = None if name == "__main__" else getattr(sys.modules.get(name), "__file__", None)
        if _is_library(name, file) and (name not in own or name.startswith("oneshape.")):
            pending += [value.__wrapped__] if hasattr(value, "__wrapped__") else []
            continue
        used = [] if isinstance(value, ModuleType) else list(_used_by(value))
        if file:
            found.add(_as_loaded(name, file))
        if not file or "<locals>" in getattr(value, "__qualname__", ""):
            found.add(_spelled([value, *used]).encode())
        pending += used
    return xxhash.xxh3_64_hexdigest(b"\0".join(sorted(found))) if found else None


def _as_loaded(module: str, file: str) -> bytes:
    """A module's file as it first was. A process goes on with that code after an edit, unless it reloads the module."""
    spec = sys.modules[module].__spec__
    if module not in _loaded or _loaded[module][0] is not spec:
        _loaded[module] = spec, Path(file).read_bytes()
    return _loaded[module][1]


def _is_library(module: str, file: str | None) -> bool:
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    installed = bool(file) and (str(file).startswith(folders) or "site-packages" in Path(str(file)).parts)
    return installed or module.partition(".")[0] in ("oneshape", *sys.stdlib_module_names)


def _used_by(value: Any) -> Iterator[Any]:
    """A class's bases and members, or what a function finds in its defaults, its closure and its module."""
    if inspect.isclass(value):
        yield from value.__bases__
        yield from (member for name, member in vars(value).items() if callable(member) or not name.startswith("__"))
        return
    yield from (value.__defaults__, value.__kwdefaults__, *inspect.getclosurevars(value).nonlocals.values())
    names = list(dict.fromkeys(_names(value.__code__)))
    for found in (value.__globals__[name] for name in names if name in value.__globals__):
        yield found
        if isinstance(found, ModuleType) and not _is_library(found.__name__, getattr(found, "__file__", None)):
            yield from (vars(found)[name] for name in names if name in vars(found))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()


def _within(value: Any) -> list[Any]:
    """The code that a value holds or wraps."""
    if isinstance(value, dict | list | tuple):
        return [each for each in (value.values() if isinstance(value, dict) else value) if callable(each)]
    if isinstance(value, property | functools.cached_property | functools.partial):
        return [value.fget if isinstance(value, property) else value.func]
    return [
        type(value),
        inspect.getattr_static(value, "__wrapped__", None),
        *([value.__func__] if hasattr(type(value), "__func__") else ()),
    ]


def _spelled(value: Any) -> str:
    """Code and plain data as text that is the same in every process. Anything else counts by its name or its type."""
    if inspect.isfunction(value) or isinstance(value, CodeType):
        code = getattr(value, "__code__", value)
        return _spelled([code.co_code, code.co_consts, code.co_names])
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = map(_spelled, value.items() if isinstance(value, dict) else value)
        return str(sorted(items) if isinstance(value, set | frozenset) else list(items))
    if isinstance(value, np.ndarray):
        return _spelled(value.tolist())
    is_plain = isinstance(value, str | bytes | int | float | np.generic | re.Pattern)
    return repr(value) if is_plain else getattr(value, "__qualname__", type(value).__qualname__)
