import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from oneshape.collators import Collator

ROOT = Path(__file__).parent.parent
FOLDERS = ("collators", "sharding", "pipeline")
# In the order in which data flows. Each may import only those before it.
LAYERS = """core collators fs config readers records text media store planning encoders prepare selection tables
    schedule migrate batches sharding assemble pipeline rollouts results adapters testing tools demo cli
    __main__""".split()  # noqa: SIM905


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def module_name(path):
    parts = ("oneshape", *path.relative_to(ROOT).with_suffix("").parts)
    return ".".join(parts).replace("oneshape.pipeline", "oneshape", 1).removesuffix(".__init__")


def import_graph():
    """For each module, those of oneshape that it imports anywhere, in functions and for type checking too."""
    graph = {module_name(path): set() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
    for path, name in (found for folder in FOLDERS for found in imports_of(folder)):
        if name.split(".")[0] == "oneshape":
            graph[module_name(path)].add(name if name in graph else name.rpartition(".")[0])
    return graph


def test_a_layer_imports_only_those_before_it():
    def rank(module):
        return LAYERS.index(module.split(".")[1]) if "." in module else len(LAYERS)

    edges = [(module, other) for module, others in import_graph().items() for other in others]
    assert len(edges) > 500
    assert [(module, other) for module, other in edges if rank(other) > rank(module)] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(import_graph()).prepare()


def test_the_store_knows_no_encoder_and_no_collator():
    used = set().union(*(others for module, others in import_graph().items() if module.startswith("oneshape.store")))
    assert [name for name in used if name.startswith(("oneshape.collators", "oneshape.encoders"))] == []


CONTRACT = {name for name in vars(Collator) if not name.startswith("_")} - {"row_spec"}


def guesses(source):
    """The expressions that ask a collator for more than its contract, or test its class, its name or its arrays."""

    def is_collator(node):
        return (getattr(node, "id", None) or getattr(node, "attr", "")).lstrip("_") == "collator"

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in (
            "isinstance",
            "getattr",
            "hasattr",
            "type",
        ):
            found = is_collator(node.args[0]) and ast.unparse(node.args[-1]) != "Collator"
        elif isinstance(node, ast.Compare):
            parts = [part for each in (node.left, *node.comparators) for part in ast.walk(each)]
            found = any(getattr(part, "attr", "") in ("name", "spec") and is_collator(part.value) for part in parts)
        else:
            found = isinstance(node, ast.Attribute) and is_collator(node.value) and node.attr not in CONTRACT
        if found:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "guess",
    [
        "isinstance(self._collator, CausalLM)",
        "getattr(run.collator, 'wrap', False)",
        "collator.name in ('llama', 'preference')",
        "'pair_mask' in collator.row_spec",
        "'labels' in collator.spec(1)",
        "pipe.collator.target_length",
    ],
)
def test_each_way_to_guess_at_a_family_is_found(guess):
    assert list(guesses(guess))


def test_outside_the_collators_a_family_is_known_only_by_what_it_declares():
    paths = [path for folder in ("pipeline", "sharding") for path in (ROOT / folder).rglob("*.py")]
    assert [(path, guess) for path in paths for guess in guesses(path.read_text())] == []
    inner = ("oneshape.collators.families", "oneshape.collators.parts", "oneshape.collators.base.option_names")
    found = {name for folder in ("pipeline", "sharding") for _, name in imports_of(folder) if name.startswith(inner)}
    # BAGEL's mask is built on the device, from the numbers that its plans give to the modes of attention.
    assert {name for name in found if ".bagel_plan." not in name} == set()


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
import oneshape.prepare.workers, oneshape.collators.families.causal_lm
assert not {"ml_dtypes", "jax", "grain"} & sys.modules.keys(), "a worker that prepares text is slow to start"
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
