"""A fingerprint of a user's code, so that an edit of it makes a new store."""

import ast
import dataclasses
import enum
import functools
import importlib.util
import inspect
import numbers
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

_GENERATED = ("__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__")
"""Methods that a dataclass writes, in another way in each version of Python."""
_loaded: dict[str, tuple[ModuleSpec, bytes, list[ast.Import | ast.ImportFrom]]] = {}


def code_digest(*objects: Any) -> str | None:
    """A digest of the code behind these classes and values, or None if it is all oneshape's.

    It covers the files of their modules, and of the user's other modules that those import. Libraries are left out,
    but for a package that extends a class of oneshape's. Of the main script, which changes for many other reasons, it
    covers only what they reach.
    """
    walk = _Walk()
    walk.visit(objects)
    found = sorted([*walk.files.values(), *walk.spelled, walk.spell(objects).encode()])
    return xxhash.xxh3_64_hexdigest(b"\0".join(found)) if walk.files or walk.spelled else None


class _Walk:
    """Follows values to the user's code.

    Attributes:
        files: The content of each module that counts as a whole.
        spelled: The code and data that no file shows.
    """

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.spelled: set[bytes] = set()
        self._extensions: set[str] = set()
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            return self._add_module(value.__name__)
        if not isinstance(value, type | FunctionType):
            used = [type(value), *self._within(value)]
        elif self._is_users(value):
            used = list(_held_by(value))
            if _spec(value.__module__):
                self._add_module(value.__module__)
            elif isinstance(value, FunctionType):
                used += _found_by(value)
            if not _spec(value.__module__) or "<locals>" in value.__qualname__:
                self.spelled.add(self.spell([value, *used]).encode())
        else:
            used = [vars(value).get("__wrapped__")]
        for each in used:
            self.visit(each)

    def spell(self, value: Any, around: tuple[int, ...] = ()) -> str:
        """Code and data as text that is the same in every process. Anything else counts by its name or its type."""
        if isinstance(value, str | bytes | numbers.Number | np.generic | np.dtype | re.Pattern | range | enum.Enum):
            return repr(value)
        if isinstance(value, np.ndarray | CodeType):
            parts = (
                value.tolist() if isinstance(value, np.ndarray) else [value.co_code, value.co_consts, value.co_names]
            )
            return self.spell(parts)
        if isinstance(value, FunctionType) and self._is_users(value):
            # The line tells one lambda of a file from another.
            code = value.__code__
            return value.__qualname__ + self.spell(code.co_firstlineno if _spec(value.__module__) else code)
        inner = [] if id(value) in around else [self.spell(each, (*around, id(value))) for each in self._within(value)]
        name = value.__qualname__ if inspect.isclass(value) or inspect.isroutine(value) else type(value).__qualname__
        return f"{name}({', '.join(sorted(inner) if isinstance(value, set | frozenset) else inner)})"

    def _within(self, value: Any) -> list[Any]:
        """What a value holds or wraps."""
        if isinstance(value, dict | list | tuple | set | frozenset):
            return list(value.items() if isinstance(value, dict) else value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property | functools.cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if (attributes := _attributes(value)) and (_is_part(type(value)) or self._is_users(type(value))):
            return [attributes]
        return [attributes["__wrapped__"]] if "__wrapped__" in attributes else []

    def _is_users(self, value: type | FunctionType) -> bool:
        package = _package_of(value.__module__)
        if package != "oneshape" and isinstance(value, type) and _is_part(value):
            self._extensions.add(package)
        return self._counts(package)

    def _counts(self, module: str) -> bool:
        return (package := _package_of(module)) in self._extensions or not _is_library(package)

    def _add_module(self, name: str) -> None:
        if name not in self.files and self._counts(name) and (spec := _spec(name)) and spec.has_location:
            self.files[name], imports = _as_loaded(spec)
            for each in imports:
                self._add_imported(each, spec.parent or "")

    def _add_imported(self, statement: ast.Import | ast.ImportFrom, package: str) -> None:
        names = [alias.name for alias in statement.names]
        if isinstance(statement, ast.ImportFrom):
            if statement.level > package.count(".") + bool(package):
                return
            parent = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            # To look inside a plain module would run it.
            is_package = self._counts(parent) and (spec := _spec(parent)) and spec.submodule_search_locations
            names = [f"{parent}.{name}" if is_package and _spec(f"{parent}.{name}") else parent for name in names]
        for name in names:
            self._add_module(name)


def _spec(module: str) -> ModuleSpec | None:
    """Where a module's file is. The main script counts as having none, as does a notebook."""
    with suppress(ImportError, ValueError):
        return None if module in (None, "__main__", "__mp_main__") else importlib.util.find_spec(module)
    return None


def _as_loaded(spec: ModuleSpec) -> tuple[bytes, list[ast.Import | ast.ImportFrom]]:
    """A module's file as it first was, and its imports. A process keeps that code after an edit, until it reloads."""
    if spec.name not in _loaded or _loaded[spec.name][0] is not spec:
        content = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
        nodes = ast.walk(ast.parse(content)) if str(spec.origin).endswith(".py") else ()
        _loaded[spec.name] = spec, content, [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return _loaded[spec.name][1:]


def _is_library(package: str) -> bool:
    if package == "oneshape" or package in sys.stdlib_module_names:
        return True
    place = (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if (spec := _spec(package)) else ""
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return place.startswith(folders) or "site-packages" in Path(place).parts


def _held_by(value: type | FunctionType) -> Iterator[Any]:
    """A class's bases and members, or a function's defaults and closure."""
    if isinstance(value, FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        return
    members = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("__")}
    if parameters := vars(value).get("__dataclass_params__"):
        generated = (*_GENERATED, *["__init__"] * parameters.init)
        members = {name: each for name, each in members.items() if name not in generated}
        members |= {each.name: (each.default, each.default_factory) for each in dataclasses.fields(value)}
    yield from (*value.__bases__, members)


def _found_by(function: FunctionType) -> Iterator[Any]:
    """The globals that a function names, and the attributes of those that it names, such as `args.count`."""
    names = list(dict.fromkeys(_names(function.__code__)))
    found = {id(each): each for each in (function.__globals__[name] for name in names if name in function.__globals__)}
    pending = list(found.values())
    while pending:
        kind = type(value := pending.pop())
        is_plain = kind.__module__ in ("argparse", "types") or not _is_library(_package_of(kind.__module__))
        if not is_plain or callable(value) or _is_part(kind) or not _attributes(value):
            yield value
            continue
        # A script's settings also hold what differs between hosts and runs.
        yield kind
        methods = (each for each in vars(kind).values() if isinstance(each, FunctionType))
        wanted = {*names, *(name for each in methods if each.__name__[:2] != "__" for name in _names(each.__code__))}
        for name, each in _attributes(value).items():
            if name in wanted and id(each) not in found:
                found[id(each)] = each
                pending.append(each)


def _package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_part(kind: type) -> bool:
    return any(_package_of(base.__module__) == "oneshape" for base in kind.__mro__)


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type | ModuleType | FunctionType):
        return {}
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()
