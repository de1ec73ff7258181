"""What an earlier version stored must open whole and resume to the same batches.

Each folder in `released/` was written once, by the version that introduced its format, and must never be written again.
For a new format, copy the configurations and data to a new folder, and pass that folder to this file as a script.
"""

import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import grain
import numpy as np
import pytest
import yaml

import oneshape
from oneshape import tools
from oneshape.tables.ordered import spans_of

RELEASED = Path(__file__).with_name("released")
RUNS = sorted(RELEASED.glob("*/*.yaml"))
FAMILIES = RELEASED / "format-1-families"
STEP = 3
# What the changelog says of these runs. The numbers are those of the sources whose examples or holdout have changed.
OTHER_EXAMPLES = {"format-1/mixture": [1]}
REFUSED_FILES = {"format-1-families/own_ids": "found the column 'gain'"}
OTHER_MIXTURE = {"format-1/mixture"}
ADDED_ARRAYS = {"format-1-families/vita": ["shifted_labels"]}


def name_of(run):
    return f"{run.parent.name}/{run.stem}"


def digests(batches):
    exact = [{key: batch[key].tolist() for key in sorted(batch) if batch[key].dtype.kind != "f"} for batch in batches]
    return [hashlib.sha256(json.dumps(batch).encode()).hexdigest()[:16] for batch in exact]


def projections(batches):
    """Two weighted means of each float array. Decoders round differently on other CPUs, so no hash will do."""
    arrays = (
        np.nan_to_num(b[key].ravel(), neginf=-9) for b in batches for key in sorted(b) if b[key].dtype.kind == "f"
    )
    return [float(np.mean(array * wave(np.arange(array.size)))) for array in arrays for wave in (np.sqrt, np.cos)]


def stored_files(folder):
    return {path: path.read_bytes() for path in (folder / "cache" / "stores").rglob("[!.]*") if path.is_file()}


def saved_of(run):
    return json.loads(run.with_suffix(".json").read_text())


def configuration(run):
    """A frozen configuration, after the changelog's steps."""
    config = yaml.safe_load(run.read_text())
    config["sources"] = [{"path": each} if isinstance(each, str) else each for each in config["sources"]]
    if run.stem == "by_module":
        config["collator"]["name"] = "causal_lm"
    if run.stem == "fields":
        config["overflow"] = "split"
    if run.stem == "llama_targets":
        config["collator"]["truncation_side"] = "right"
    return {"epoch_end": "pad"} | config if saved_of(run)["position"]["format"] < 3 else config


def on_its_stores(run, config):
    """The configuration with the folders of the frozen stores in place of the files."""
    if run.stem == "in_place":
        # This index has lost the note of where its tokens lie, so it is found by them.
        return config
    sources = []
    for source in config["sources"]:
        store = json.loads((RELEASED / "stores.json").read_text())[name_of(run)][len(sources)]
        paths = source["path"] if isinstance(source["path"], list) else [source["path"]]
        sources.append({"name": ", ".join(paths)} | source | {"path": f"cache/stores/{store}"})
    return config | {"sources": sources}


def require_same_batches(run, pipe, resumed):
    saved, batches, rest = saved_of(run), list(pipe), list(resumed)
    assert len(saved["batches"]) > STEP
    if name_of(run) in OTHER_MIXTURE:
        # Each source goes on with its own rows, whichever steps they fall to.
        for source in pipe._schedule.sources:
            given, expected = (rows_of(each, source.number) for each in (resumed, pipe))
            before = next(e["rows"] for e in saved["position"]["sources"] if e["name"] == source.name)
            assert given[:-2] == expected[before:][: len(given) - 2]
        assert resumed.position(len(resumed))["rows"] == pipe.position(len(pipe))["rows"]
        return
    added = ADDED_ARRAYS.get(name_of(run), ())
    assert digests({key: batch[key] for key in batch if key not in added} for batch in batches) == saved["batches"]
    assert projections(batches) == pytest.approx(saved.get("floats", []), rel=1e-3, abs=1e-4)
    np.testing.assert_equal(rest, batches[STEP:])


def to_paste(error):
    return [yaml.safe_load(lines) for lines in re.findall(r"(?m)(?:^ {6}\w+: .*\n)+", str(error.value))]


def rows_of(pipe, number):
    schedule, places = pipe._schedule, np.arange(pipe.batch_size)
    parts = ((step, part) for step in range(len(pipe)) for part in schedule.plan(step, places).parts)
    own = ((step, part) for step, part in parts if schedule.sources[part.source].number == number)
    return [row.tobytes() for step, part in own for row in pipe[step]["input_ids"][part.rows >= 0]]


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """A copy of a frozen configuration, in the working folder with the rest of its set."""
    monkeypatch.syspath_prepend(request.param.parent)
    monkeypatch.chdir(folder := shutil.copytree(request.param.parent, tmp_path / request.param.parent.name))
    return folder / request.param.name


@pytest.mark.parametrize("run", RUNS, ids=name_of, indirect=True)
def test_a_store_gives_the_batches_that_it_gave_and_its_position_resumes(run):
    before = stored_files(run.parent)
    pipe = oneshape.Pipeline.from_config(on_its_stores(run, configuration(run)))
    require_same_batches(run, pipe, pipe.resume(saved_of(run)["position"]))
    # One has a new index, one has gained an option, and one attaches its scores again, for lack of its files' names.
    is_planned_anew = run.stem in ("in_place", "llama_targets", "chosen")
    assert stored_files(run.parent) == before or is_planned_anew, "a stored plan was not used"
    assert tools.verify(pipe, steps=2)


@pytest.mark.parametrize("run", RUNS, ids=name_of, indirect=True)
def test_a_position_resumes_on_a_new_store_or_names_its_own(run):
    config, position = configuration(run), saved_of(run)["position"]
    if name_of(run) in REFUSED_FILES:
        with pytest.raises(oneshape.DataError, match=REFUSED_FILES[name_of(run)]):
            oneshape.Pipeline.from_config(config)
        return
    pipe = oneshape.Pipeline.from_config(config)
    if name_of(run) in OTHER_EXAMPLES:
        with pytest.raises(oneshape.PositionError) as error:
            pipe.resume(position)
        for number, keys in zip(OTHER_EXAMPLES[name_of(run)], to_paste(error), strict=True):
            config["sources"][number] |= keys
        pipe = oneshape.Pipeline.from_config(config)
    require_same_batches(run, pipe, pipe.resume(position))


@pytest.mark.parametrize("run", [RELEASED / "format-1/mixture.yaml"], indirect=True)
@pytest.mark.parametrize("removed", [False, True])
def test_a_source_with_no_name_does_not_restart_and_keeps_its_place_in_the_schedule(run, removed):
    config, position = configuration(run) | {"allow_changes": ["sources", "weights"]}, saved_of(run)["position"]
    rows = position["sources"][1]["rows"]
    if removed:
        position = (
            oneshape.Pipeline.from_config(config, sources=config["sources"][:1], mix={}).resume(position).position(0)
        )
    del config["sources"][1]["name"]
    config["mix"] = {"schedule": [{"start_row": 20, "weights": {"chats.jsonl": 3}}]}
    with pytest.raises(oneshape.PositionError) as error:
        oneshape.Pipeline.from_config(config).resume(position)
    config["sources"][1] |= to_paste(error)[0]
    assert oneshape.Pipeline.from_config(config).resume(position).position(0)["sources"][1]["rows"] == rows
    assert oneshape.Pipeline.from_config(config, "validation/chats.jsonl")


@pytest.mark.parametrize("run", [FAMILIES / "bagel.yaml"], indirect=True)
def test_a_tokenizer_that_a_store_did_not_use_does_not_count(run):
    config = on_its_stores(run, configuration(run))
    pipe = oneshape.Pipeline.from_config(config, tokenizer="bytes", collator=config["collator"] | {"pad_id": 0})
    assert digests(pipe.resume(saved_of(run)["position"])) == saved_of(run)["batches"][STEP:]


def in_memory():
    """Pipelines over lists, and streams, by name. Their positions depend on no store."""
    lines = {name: (FAMILIES / f"{name}.jsonl").read_text().splitlines() for name in ("ids", "labelled", "id_pairs")}
    read = {name: list(map(json.loads, lines[name])) for name in lines}
    read["labelled"] = [{key: record[key] for key in record if key != "gain"} for record in read["labelled"]]
    read["arrays"] = [{key: np.array(ids, np.int32) for key, ids in record.items()} for record in read["ids"]]
    read["bare"] = [{"input_ids": np.array(record["input_ids"])} for record in read["ids"]]
    for name, examples in read.items():
        for family in ["preference"] if name == "id_pairs" else ["causal_lm", "llama"]:
            collator = oneshape.collators.get(family, length=24 if family == "preference" else 10)
            keys = {"batch_size": 2, "overflow": "truncate", "seed": 7}
            pipe = oneshape.Pipeline.from_source(examples, collator, epochs=2, epoch_end="pad", **keys)
            stream = oneshape.PackIterDataset(grain.MapDataset.source(examples * 2), collator, window_rows=5, **keys)
            yield f"{family} of {name}", pipe, iter(stream)


def test_positions_over_examples_in_memory_resume_to_the_same_batches():
    saved = json.loads((FAMILIES / "in_memory.json").read_text())
    for name, pipe, stream in in_memory():
        assert digests(pipe.resume(saved[name]["position"])) == saved[name]["batches"], name
        stream.set_state(saved[name]["state"])
        assert digests(stream) == saved[name]["streamed"], name


@pytest.mark.parametrize(("name", "keys"), [("format-2", {"epoch_end": "pad"}), ("format-3", {})])
@pytest.mark.parametrize("keep_cache", [True, False], ids=["from its plans", "planned again"])
def test_a_steered_position_resumes_to_the_same_batches(keep_cache, name, keys, tmp_path):
    """`steered.json` has positions after changes: each was resumed under a configuration, and run for two steps."""
    ignored = None if keep_cache else lambda *_: ["cache"]
    folder = shutil.copytree(RELEASED / name, tmp_path / "run", ignore=ignored)
    for saved in json.loads((folder / "steered.json").read_text()):
        pipe = oneshape.Pipeline.from_config(folder / saved["config"], **keys).resume(saved["position"])
        assert digests(pipe) == saved["batches"]


@pytest.fixture
def replanned(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format-2-replanned", tmp_path / "run"))
    return json.loads(Path("saved.json").read_text())


@pytest.mark.parametrize("name", ["bert", "bert_concat", "concat"])
def test_a_run_whose_rows_have_changed_goes_on_with_exactly_its_unread_tokens(replanned, name):
    saved, keys = replanned["positions"][name], {"packing": "whole"} if name == "bert_concat" else {}
    fresh = oneshape.Pipeline.from_config(saved["config"], allow_changes=[], **keys)
    first = fresh.resume(saved["position"])
    second = fresh.resume(first.position(1))
    steps = [(first, 0), *((second, step) for step in range(len(second)))]
    read = [token for pipe, step in steps for row in pipe.examples(step) for each in row for token in each["input_ids"]]
    everything = [
        token for line in Path("ids.jsonl").read_text().splitlines() for token in json.loads(line)["input_ids"]
    ]
    assert sorted(token for token in saved["read"] + read if token > 2) == [token for token in everything if token > 2]
    assert tools.verify(second, steps=1)


def test_the_checkpoint_of_a_grain_loader_resumes(replanned):
    sources = [{"path": "ids.jsonl", "weight": 1}, {"path": "ids.jsonl", "name": "b", "weight": 2}]
    pipe = oneshape.Pipeline.from_config(
        {"sources": sources, "collator": {"length": 8}}, batch_size=2, overflow="split"
    )
    batches = iter(pipe.data_loader())
    batches.set_state(json.dumps(replanned["grain"]).encode())
    np.testing.assert_equal(next(batches), pipe[3])


def test_a_copy_in_the_order_of_training_gives_the_rows_of_its_plan(tmp_path):
    """A bucket is what gets such a copy, and its files are the same anywhere."""
    pipe = oneshape.Pipeline.from_config(shutil.copytree(RELEASED / "format-3", tmp_path / "run") / "trees.yaml")
    source, key = pipe._schedule.sources[0], pipe._schedule.key(0)
    rows, ordered = np.arange(len(source)), source.ordered(0, key)
    spans, words = spans_of(ordered.rows(rows), rows >= 0)
    np.testing.assert_equal(spans, source.spans(rows, key))
    np.testing.assert_equal([*map(vars, words)], [*map(vars, source.table.words(spans))])


def write(folder):
    sys.path.insert(0, str(folder))
    for run in sorted(folder.glob("*.yaml")):
        pipe = oneshape.Pipeline.from_config(run)
        saved = {"position": pipe.position(STEP), "batches": digests(pipe), "floats": projections(pipe)}
        with run.with_suffix(".json").open("x") as file:
            print(json.dumps(saved, indent=1), file=file)
    for path in (folder / "cache").iterdir():
        if path.name not in ("stores", "selections"):
            shutil.rmtree(path)
    # The notes of origin hold the paths of whoever runs this.
    for path in (*folder.rglob(".lock"), *folder.rglob("origin.json")):
        path.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
