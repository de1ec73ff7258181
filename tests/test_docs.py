"""The manual's code runs, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest
import yaml
from xla_process import call_in_xla_process

from oneshape.cli.arguments import make_parser
from oneshape.config import load_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    pattern = rf"^(?P<skip> *<!-- not run -->\n)?(?P<indent> *)```{language}\n(?P<code>.*?)^ *```"
    for found in re.finditer(pattern, page.read_text(), re.DOTALL | re.MULTILINE):
        if not found["skip"]:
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


@pytest.mark.parametrize("page", [with_code(page) for page in PAGES if any(blocks(page, "python"))])
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs", ignore=shutil.ignore_patterns(".oneshape"))
    if "import torch_xla" in "".join(blocks(page, "python")):
        call_in_xla_process(run_page, page=page, folder=tmp_path)
    else:
        run_page(page, tmp_path)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
