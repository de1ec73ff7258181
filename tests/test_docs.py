"""The manual's code runs and imports only public names, and its links lead somewhere."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import yaml
from xla_process import call_in_xla_process

from oneshape import cli
from oneshape.cli.arguments import make_parser
from oneshape.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGH = ROOT / "docs/walkthrough.md"


def blocks(page, language, skipped_too=False):
    pattern = rf"^(?P<skip> *<!-- not run -->\n)?(?P<indent> *)```{language}\n(?P<code>.*?)^ *```"
    for found in re.finditer(pattern, page.read_text(), re.DOTALL | re.MULTILINE):
        if skipped_too or not found["skip"]:
            yield re.sub(rf"(?m)^{found['indent']}", "", found["code"])


def run_page(page, folder):
    os.chdir(folder)
    # A page may name a family of its own by its module.
    module = sys.modules["page"] = types.ModuleType("page")
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), vars(module))


def with_code(page):
    needs_torch = "torch" in "".join(blocks(page, "python")) or "sharding.xla" in "".join(blocks(page, "python"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.xla] if needs_torch else [])


@pytest.mark.parametrize(
    "page", [with_code(page) for page in PAGES if page != WALKTHROUGH and any(blocks(page, "python"))]
)
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs", ignore=shutil.ignore_patterns(".oneshape"))
    # A model that a page registers would otherwise stay registered for the other tests.
    if re.search("import torch_xla|register_model", "".join(blocks(page, "python"))):
        call_in_xla_process(run_page, page=page, folder=tmp_path)
    else:
        run_page(page, tmp_path)


def run_command(line, capsys):
    """What a line of a shell block prints. oneshape's own commands run in this process, which is quicker."""
    if line.startswith("oneshape "):
        assert not cli.main(shlex.split(line)[1:])
        return capsys.readouterr().out
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(line, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_shows(shown, printed):
    """A line of three dots stands for any lines, and a loss may differ in its last digit from one CPU to another."""
    losses = []
    pattern = "".join("(?:.*\n)*?" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines())
    pattern = re.sub(
        r"loss\\ (\d+)\\\.(\d+)", lambda m: losses.append(float(f"{m[1]}.{m[2]}")) or r"loss (\S+)", pattern
    )
    found = re.fullmatch(pattern, printed)
    assert found, printed
    assert [float(loss) for loss in found.groups()] == pytest.approx(losses, abs=0.002)


def test_the_walkthrough_runs_as_written_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    outputs = []
    for skip, language, code in re.findall(r"(?ms)^(<!-- not run -->\n)?```(\w+)\n(.*?)^```", WALKTHROUGH.read_text()):
        if language in ("python", "yaml"):
            with open(re.match(r"# ([\w.]+)", code)[1], "a") as file:
                file.write(code)
        elif language == "text":
            assert_shows(code, outputs[-1])
        elif not skip:
            outputs.append("".join(run_command(line, capsys) for line in code.splitlines()))

    stopped, resumed = (re.findall(r"step (\d+)/\d+: (\d+) loss tokens, loss (\S+)", out) for out in outputs[-2:])
    assert np.array(resumed[:2], float) == pytest.approx(np.array(stopped[-2:], float), abs=0.002)


def oneshape_names(code):
    """Each dotted name under `oneshape` that some code imports or spells out."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (name for name in names if re.fullmatch(r"oneshape(\.\w+)+", name))


def private_names(code):
    public = set(re.findall(r"(?m)^oneshape(?:\.\w+)+", (ROOT / "tests/public_api.txt").read_text()))
    modules = {name.rsplit(".", cut)[0] for name in public for cut in range(1, name.count("."))}
    # The members of an object, such as `oneshape.Pipeline.from_config`, are as public as the object.
    members = tuple(f"{name}." for name in public - modules)
    return [name for name in oneshape_names(code) if name not in public | modules and not name.startswith(members)]


def test_private_names_are_told_from_public_ones():
    public = "from oneshape import tools\nimport oneshape.sharding.jax\noneshape.Pipeline.from_config(a).spec"
    assert private_names(public) == []
    for private in (
        "from oneshape.demo.model import Transformer",
        "from oneshape import run",
        "oneshape.collators.base",
    ):
        assert private_names(private), private


@pytest.mark.parametrize("path", [*PAGES, *sorted((ROOT / "examples").glob("*.py"))], ids=lambda path: path.name)
def test_pages_and_examples_use_only_public_names(path):
    code = path.read_text() if path.suffix == ".py" else "".join(blocks(path, "python", skipped_too=True))
    assert private_names(code) == []


def test_the_yaml_of_the_pages_is_valid():
    found = [yaml.safe_load(code) for page in PAGES for code in blocks(page, "yaml")]
    assert found
    for keys in found:
        load_config({"sources": ["a"], "collator": {}, "batch_size": 1} | keys)


def test_the_commands_of_the_pages_parse():
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [re.sub(r"[][]", "", line).replace(" N", " 1") for line in lines if line.startswith("oneshape ")]
    assert commands
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True)[1:])


def anchors(page):
    """The anchors that GitHub gives a page's headings. A comment in a code block is not a heading."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
