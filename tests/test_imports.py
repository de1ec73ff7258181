import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {"collators": ("oneshape.collators",), "sharding": ("oneshape.collators", "oneshape.sharding")}


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(folder):
    own = [(path, name) for path, name in imports_of(folder) if name.split(".")[0] == "oneshape"]
    assert own
    assert [(path, name) for path, name in own if not name.startswith(MAY_IMPORT[folder])] == []


def test_nothing_reaches_into_a_librarys_private_modules():
    names = [name for folder in ("pipeline", "collators", "sharding") for _, name in imports_of(folder)]
    assert [name for name in names if "._src" in name] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(("oneshape", *path.parent.relative_to(ROOT).parts)).replace("oneshape.pipeline", "oneshape")
        for folder in ("pipeline", "collators", "sharding")
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(listed) == found


LIGHT = """
import contextlib, sys
import oneshape
from oneshape.cli import main

with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"numpy", "numba", "jax", "grain"} & sys.modules.keys(), "--help is slow"

open("a.jsonl", "w").write('{"text": "some words"}')
config = {"sources": ["a.jsonl"], "tokenizer": "bytes", "collator": {"length": 8}, "batch_size": 2}
pipe = oneshape.Pipeline.from_config(config)
assert list(pipe.data_loader()) and pipe.dataset()[0]
assert all(getattr(oneshape, name) for name in oneshape.__all__)
assert all(map(oneshape.collators.registry.family, oneshape.collators.names()))
assert not {"torch", "transformers"} & sys.modules.keys()

import jax
# This is refused once a backend has started.
jax.config.update("jax_num_cpu_devices", 3)
assert jax.device_count() == 3
"""


def test_loading_batches_imports_no_framework_and_starts_no_backend(tmp_path):
    result = subprocess.run([sys.executable, "-c", LIGHT], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
