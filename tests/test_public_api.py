"""What the manual shows stays. After a change, run this file as a script, and read the diff for lines that break."""

import dataclasses
import importlib
import inspect
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import oneshape
from oneshape.collators.registry import family

PINNED = Path(__file__).with_name("public_api.txt")
reference = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "docs" / "reference.py")))


def members(name, cls):
    for key in reference.members(cls, ".parts." in name):
        member = getattr(cls, key, None)
        yield f"{name}.{key}{reference.signature(member) if inspect.isroutine(member) and callable(member) else ''}"


def options(name, cls):
    for field in dataclasses.fields(cls):
        if field.init:
            yield f"{name}: {field.name}{'' if field.default is dataclasses.MISSING else f' = {field.default!r}'}"


def public_api():
    for module in (importlib.import_module(f"oneshape{suffix}") for suffix in reference.MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            is_class = inspect.isclass(value) and not issubclass(value, Exception)
            is_called = inspect.isroutine(value) or (is_class and value is not oneshape.Pipeline)
            yield name + (reference.signature(value) if is_called else "")
            yield from members(name, value) if is_class else ()
    for cls in reference.RESULTS:
        yield from members(cls.__name__, cls)
    for cls in (reference.KEYS | reference.OBJECTIVES).values():
        yield from options(f"key of {cls.__name__}", cls)
    for name in oneshape.collators.names():
        yield from options(f"option of {name}", family(name))
    for name, parser in reference.commands().items():
        yield from (f"oneshape {name} {(action.option_strings or [action.dest])[-1]}" for action in parser._actions)


@pytest.fixture(autouse=True)
def without_torch_xla(monkeypatch):
    """Most platforms have none."""
    monkeypatch.setitem(sys.modules, "torch_xla", None)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_the_reference_pages_are_current():
    assert [path.name for path, text in reference.pages().items() if path.read_text() != text] == [], (
        "run `python docs/reference.py`"
    )


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
