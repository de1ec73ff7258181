"""A source's `transform`."""

import importlib
import pickle
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from store_support import files_in, jsonl, python, store_of, trained_on

from oneshape import ConfigError, DataError, Pipeline, cli
from oneshape.prepare.transform import Transform

BASE = {"collator": {"length": 16}, "batch_size": 2}
SHAPES = """
def shape(record):
    assert type(record) is dict
    n = record["n"]
    made = [{"input_ids": [n, copy], "keep": copy < 2} for copy in range(n)]
    return [None, *made[:1], made, iter(made)][n] if n else None
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("data.jsonl").write_text(jsonl({"n": n} for n in range(4)))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("convert", "helper", "steps")]:
        del sys.modules[name]


def run(code=None, transform="convert:shape", path="data.jsonl", **keys):
    if code:
        Path("convert.py").write_text(code)
    return Pipeline.from_config(BASE, sources=[{"path": path, "transform": transform, **keys}])


def constant(value):
    return f"def shape(record):\n    return {{'input_ids': [{value}, 1]}}\n"


def test_a_record_becomes_one_several_or_none_before_where():
    pipe = run(SHAPES, where={"keep": True})
    assert trained_on(pipe) == [[1, 0], [2, 0], [2, 1], [3, 0], [3, 1]]
    store = store_of(pipe)
    assert (store.discarded, store.filtered) == (1, 1)
    assert [store.place(n)[-6:] for n in range(5)] == ["line 2", "line 3", "line 3", "line 4", "line 4"]


def test_numbers_of_a_table_come_as_a_list():
    pq.write_table(pa.table({"ids": [[5, 6]]}), "data.parquet")
    assert trained_on(run("shape = lambda r: {'input_ids': r['ids'] + [2]}", path="data.parquet")) == [[5, 6, 2]]


def test_an_edit_makes_a_new_store_even_within_one_process_and_one_second():
    Path("convert.py").write_text(constant(9))
    sys.path.insert(0, str(Path.cwd()))
    importlib.import_module("convert")
    shutil.rmtree("__pycache__", ignore_errors=True)
    pipes = [run(constant(value)) for value in (3, 4, 3)]
    assert [trained_on(pipe)[0][0] for pipe in pipes] == [3, 4, 3]
    assert store_of(pipes[0]).folder == store_of(pipes[2]).folder != store_of(pipes[1]).folder


@pytest.mark.parametrize("line", ["from helper import VALUE", "from .values import VALUE"])
def test_so_does_an_edit_of_what_it_imports(line):
    Path("steps").mkdir()
    Path("steps/own.py").write_text(f"{line}\n{constant('VALUE')}")
    for value in (3, 4):
        for path in ("helper.py", "steps/values.py"):
            Path(path).write_text(f"VALUE = {value}")
        assert trained_on(run(transform="steps.own:shape"))[0][0] == value


def test_each_configuration_gets_the_module_beside_it():
    Path("convert.py").write_text(constant(9))
    for value in (3, 4):
        (folder := Path(str(value))).mkdir()
        (folder / "convert.py").write_text(constant(value))
        source = {"path": "../data.jsonl", "transform": "convert:shape"}
        (folder / "c.yaml").write_text(yaml.safe_dump(BASE | {"sources": [source]}))
        assert trained_on(Pipeline.from_config(folder / "c.yaml"))[0][0] == value


def test_a_worker_that_cannot_see_the_module_runs_the_code_of_the_digest():
    Path("helper.py").write_text("VALUE = 3")
    Path("convert.py").write_text(f"import helper\n{constant('helper.VALUE')}")
    Path("sent").write_bytes(pickle.dumps(Transform("convert:shape", "")))
    Path("convert.py").unlink()
    Path("helper.py").write_text("VALUE = 4")
    assert "[3, 1]" in python("-c", "import pickle; print(pickle.load(open('sent', 'rb'))({}))")


def test_the_command_runs_it_in_workers_and_a_pinned_store_does_without_it():
    expected = trained_on(run(SHAPES))
    sources = [{"path": "data.jsonl", "transform": "convert:shape"}]
    Path("c.yaml").write_text(yaml.safe_dump(BASE | {"sources": sources, "cache": "other"}))
    assert cli.main(["prepare", "c.yaml", "--workers", "2", "--pin", "pinned.yaml"]) == 0
    assert files_in("other") == files_in(".oneshape")
    Path("convert.py").unlink()
    del sys.modules["convert"]
    assert trained_on(Pipeline.from_config("pinned.yaml")) == expected
    assert trained_on(run(path=str(*Path("other/stores").iterdir()))) == expected


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ("return r['missing']", r"raised KeyError: 'missing' \(convert.py, line 3\)"),
        ("yield 1 / 0", "raised ZeroDivisionError"),
        ("raise SystemExit", "raised SystemExit"),
        ("return 'text'", "returned 'text', expected a dict"),
        ("return [None]", "returned None, expected a dict"),
    ],
)
def test_a_failure_names_the_file_and_the_record(body, finding):
    code = f"def fail(r):\n\n    {body}\nshape = lambda r: fail(r) if r['n'] == 2 else {{'input_ids': [1, 2]}}"
    with pytest.raises(DataError, match=rf"data.jsonl, line 3: the transform convert:shape {finding}"):
        run(code)
    assert store_of(run(on_error="skip")).skipped == 1


@pytest.mark.parametrize(
    ("code", "name", "finding"),
    [
        (SHAPES, "convert", "expected module:function"),
        (SHAPES, "convert:shap", "no function shap"),
        (SHAPES, "absent:shape", "No module named 'absent'"),
        ("def shape(:", "convert:shape", "SyntaxError"),
    ],
)
def test_a_function_that_cannot_be_loaded(code, name, finding):
    with pytest.raises(ConfigError, match=finding):
        run(code, name)


def test_media_that_only_the_transform_names_is_an_input_too():
    from PIL import Image

    Path("convert.py").write_text("shape = lambda record: {'image': 'a.png', 'caption': 'a colour'}")
    collator = {"name": "open_sora_plan", "max_frames": 1, "max_height": 16, "max_width": 16, "prompt_length": 16}
    source = {"path": "data.jsonl", "transform": "convert:shape", "media_root": Path.cwd().as_uri()}
    for colour, mean in (("black", -1), ("white", 1)):
        Image.new("RGB", (16, 16), colour).save("a.png")
        pipe = Pipeline.from_config(BASE, sources=[source], collator=collator, tokenizer="bytes")
        assert pipe[0]["video"].mean() == mean
    pinned = Pipeline.from_config(BASE, sources=[store_of(pipe).folder.path], collator=collator, tokenizer="bytes")
    assert pinned[0]["video"].mean() == 1


def test_a_function_of_the_main_script_reaches_the_workers():
    Path("train.py").write_text(
        "import cloudpickle\nfrom oneshape.prepare.transform import Transform\n"
        f"{constant(3)}open('sent', 'wb').write(cloudpickle.dumps(Transform('__main__:shape', '')))"
    )
    python("train.py")
    assert pickle.loads(Path("sent").read_bytes())({}) == [{"input_ids": [3, 1]}]
