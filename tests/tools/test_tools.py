import dataclasses
import itertools
import json
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml
from rows import config_of, from_list, numbered, write_jsonl

import oneshape
from oneshape import tools
from oneshape.cli import main
from oneshape.collators.families.causal_lm import CausalLM

CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"Question {n}?"},
            {"role": "assistant", "content": f"Answer {n}{'!' * n}"},
        ]
    }
    for n in range(1, 8)
]


@pytest.fixture
def cli(tmp_path, capsys):
    def run(command, *arguments, records=CHATS, **keys):
        write_jsonl(tmp_path / "data.jsonl", records)
        config = {"sources": ["data.jsonl"], "tokenizer": "bytes", "collator": {"length": 128}, "batch_size": 2} | keys
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        status = main([command, str(tmp_path / "c.yaml"), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_inspect_gives_scripts_the_figures(cli):
    keys = {
        "records": numbered([4, 4, 6, 2, 8, 20]),
        "tokenizer": None,
        "collator": {"length": 8},
        "overflow": "truncate",
    }
    status, out, _ = cli("inspect", "--json", "--compare", "tokens=4,32", **keys)
    facts = json.loads(out)
    assert (status, facts["steps_per_epoch"], facts["batch_bytes"]) == (0, 2, 4 * 2 * 8 * 4 + 2)
    assert facts["fill"] == facts["fill_bound"] == {"tokens": 1}
    assert (facts["sources"][0]["truncated"], facts["sources"][0]["lost"]) == (1, {"tokens": 12})
    found = [(one["limit"], one["rows"], one["oversize"], one["suggested"]) for one in facts["alternatives"]]
    assert found == [(4, 3, 3 / 6, False), (8, 3, 1 / 6, False), (32, 2, 0, True)]


def test_the_comparison_is_what_that_budget_would_give():
    examples = numbered(np.random.default_rng(0).integers(1, 60, 300))
    for one in tools.inspect(from_list(examples, length=32, overflow="split")).alternatives:
        report = from_list(examples, length=one.limit, overflow="split").report()
        assert (one.rows, one.fill) == (report.rows_per_epoch, pytest.approx(report.fill))


def test_inspect_still_compares_when_examples_do_not_fit(cli):
    status, out, err = cli("inspect", records=numbered([4, 30]), tokenizer=None, collator={"length": 8})
    assert status == 1
    assert "suggested" in out
    assert "line 2: found 30 tokens" in err


def test_show_marks_the_answers_and_names_the_records(cli):
    status, out, _ = cli("show", "--step", 0, shuffle=False, packing="none")
    assert status == 0
    assert "data.jsonl, line 2" in out
    assert "⟦Answer 2!!<eos>⟧" in out
    assert "Question 2?" in out
    assert "Question 3?" not in out


def test_show_takes_a_saved_position(cli, tmp_path):
    _, expected, _ = cli("show", "--step", 3, "--rows", 1, epochs=3)
    (tmp_path / "p.json").write_text(json.dumps(oneshape.Pipeline.from_config(tmp_path / "c.yaml").position(3)))
    assert cli("show", "--position", tmp_path / "p.json", "--rows", 1, epochs=3)[1] == expected
    assert expected.startswith("step 3,")


@pytest.mark.parametrize(
    ("packing", "end"), [("whole", "pad"), ("whole", "continue"), ("concat", "continue"), ("none", "pad")]
)
def test_find_is_the_reverse_of_show(tmp_path, packing, end):
    other = write_jsonl(tmp_path / "other.jsonl", numbered([3, 12, 5], first=50))
    config = config_of(tmp_path, numbered([2, 19, 4, 7, 1]), packing=packing, overflow="split", epochs=2, batch_size=3)
    sources = [{"path": str(tmp_path / "data.jsonl"), "weight": 1}, {"path": other, "weight": 2}]
    pipe = oneshape.Pipeline.from_config(config, sources=sources, epoch_end=end)
    resumed = pipe.resume(pipe.position(2))
    shown = [
        (segment.place, (step, row, segment.start))
        for step in range(len(pipe))
        for row, segments in tools.show(pipe, step).rows.items()
        for segment in segments
    ]
    for file, line in itertools.product(["data.jsonl", "other.jsonl"], [1, 2, 3]):
        expected = sorted(place for name, place in shown if name.endswith(f"{file}, line {line}"))
        assert tools.find(pipe, line, file=file, passes=20) == expected
        assert tools.find(resumed, line, file=file, passes=20) == [p for p in expected if p[0] >= 2]
    assert shown
    assert [tools.show(resumed), tools.show(resumed, 3)] == [tools.show(pipe, 2), tools.show(pipe, 3)]


def test_the_tools_count_from_the_start_of_a_run_whose_batch_size_has_changed(tmp_path):
    config = config_of(tmp_path, numbered([5] * 30), batch_size=4)
    pipe = oneshape.Pipeline.from_config(config, batch_size=2).resume(oneshape.Pipeline.from_config(config).position(5))
    assert (shown := tools.show(pipe, 7, rows=[1])).rows[1][0].example["input_ids"][0] == pipe[2]["input_ids"][1, 0]
    assert tools.find(pipe, int(shown.rows[1][0].place.split()[-1])) == [(7, 1, 0)]
    assert "<h2>Step 5 " in tools.inspect(pipe).to_html() and "<h2>Step 9 " in tools.inspect(pipe).to_html(step=9)
    for step, message in ((4, "the next is 5"), (10, "the run has 10")):
        with pytest.raises(oneshape.ConfigError, match=message):
            tools.show(pipe, step)


def test_find_gives_every_example_of_a_record(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "to_words.py").write_text("def each(record):\n    return [{'text': w} for w in record['text'].split()]")
    path = write_jsonl(tmp_path / "data.jsonl", [{"text": "a b"}, {"text": "toolongforarow c d"}, {"text": "e"}])
    sources = [{"path": path, "transform": "to_words:each"}]
    keys = {"tokenizer": "bytes", "packing": "none", "overflow": "drop", "batch_size": 2, "collator": {"length": 8}}
    pipe = oneshape.Pipeline.from_config({"sources": sources, **keys})
    shown = [tools.show(pipe, step).rows[row][0] for step, row, _ in tools.find(pipe, 2)]
    assert sorted(chr(segment.example["input_ids"][-2]) for segment in shown) == ["c", "d"]
    assert failures(pipe) == {}


def test_the_tools_account_for_copies_of_validation_examples(tmp_path):
    held = write_jsonl(tmp_path / "held.jsonl", numbered([3, 4]))
    pipe = oneshape.Pipeline.from_config(config_of(tmp_path, numbered([3, 4, 5, 6, 7]), validation={"sources": [held]}))
    with pytest.raises(oneshape.DataError, match="line 2 is left out as a copy of a validation example"):
        tools.find(pipe, 2)
    assert "2 copies of validation examples are left out" in str(tools.inspect(pipe))
    assert (verification := tools.verify(pipe)) and "hold 3 examples exactly once" in str(verification)


def test_no_name_forges_a_line_and_no_url_shows_its_secret(tmp_path):
    path = write_jsonl(tmp_path / "a\nFORGED.jsonl", [{"text": "one", "b\nFORGED": 1}])
    write_jsonl(tmp_path / "b.jsonl", [{"text": "two"}])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/b.jsonl?signature=SECRET"
        keys = {"tokenizer": "bytes", "collator": {"length": 8}, "batch_size": 2}
        pipe = oneshape.Pipeline.from_config({"sources": [path, url], **keys})
        server.shutdown()
    with pytest.raises(oneshape.ConfigError, match="Name one of") as error:
        tools.find(pipe, 1)
    inspection = tools.inspect(pipe)
    printed = "\n".join(map(str, (inspection, tools.show(pipe), tools.verify(pipe), error.value)))
    assert "a\\nFORGED" in printed and "\nFORGED" not in printed
    assert "SECRET" not in printed + inspection.to_html() + json.dumps(inspection.to_json())
    assert tools.find(pipe, 1, file=url) == tools.find(pipe, 1, file="b.jsonl") != []


@pytest.mark.parametrize(
    ("arguments", "keys", "message"),
    [
        (["show", "--step", 99], {}, "no step 99"),
        (["show", "--record", "data.jsonl:99"], {}, "no example at 99"),
        (["show", "--record", "other.jsonl:1"], {}, "Name one of"),
        (["show", "--record", "seven"], {}, "expected a file and a number"),
        (["show", "--record", "data.jsonl:7"], {"collator": {"length": 45}, "overflow": "drop"}, "dropped by overflow"),
        (["show", "--position", "missing.json"], {}, "cannot read"),
        (["show", "--record", ""], {}, "expected a file and a number"),
        (["show", "--step", 9 * 10**18], {"epochs": None}, "the last that a run can reach"),
        (["inspect", "--compare", "token=4"], {}, "Did you mean 'tokens'"),
        (["verify", "--hosts", 3], {}, "does not divide"),
    ],
)
def test_a_mistake_prints_one_message(cli, arguments, keys, message):
    status, _, err = cli(*arguments, **keys)
    assert (status, len(err.splitlines())) == (1, 1)
    assert message in err


HOSTILE = "</pre><script>alert(1)</script><img src=x onerror=y> \x1b[2J\x07\u202e\r {{ 6 * 7 }} ⟧"


def test_users_text_stays_text_in_the_terminal(cli):
    _, out, _ = cli("show", "--step", 0, "--full", records=[{"text": HOSTILE}])
    assert not set(out) & set("\x1b\x07\u202e\r")
    assert "\\x1b[2J" in out
    assert out.count("⟧") == out.count("⟦") == 2


def test_users_text_stays_text_in_the_page(cli, tmp_path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    tags, texts = [], []
    sources = [{"path": "data.jsonl", "name": '"><script>'}]
    assert cli("inspect", "--html", tmp_path / "p.html", records=[{"text": HOSTILE}], sources=sources)[0] == 0
    Page().feed((tmp_path / "p.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "img", "link"}
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in tags)
    assert "<script>alert(1)</script>" in "".join(texts)
    assert "{{ 6 * 7 }}" in "".join(texts)


def failures(pipe):
    return {check.name: check.detail for check in tools.verify(pipe).checks if not check.passed}


@pytest.mark.parametrize("packing", ["whole", "concat", "none"])
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_a_sound_pipeline_passes(tmp_path, packing, overflow):
    keys = {"packing": packing, "overflow": overflow, "epochs": None, "validation": {"holdout": 0.2}}
    config = config_of(tmp_path, numbered([1, 5, 9, 20, 8, 3] * 5), **keys)
    for split, end in (("train", "continue"), ("train", "pad"), ("validation", "continue")):
        assert failures(oneshape.Pipeline.from_config(config, split, epoch_end=end)) == {}


def test_verify_exits_with_a_failure_for_a_damaged_store(cli, tmp_path):
    assert cli("verify")[0] == 0
    # No batch needs this file, so only the check of the store can find it.
    (path,) = tmp_path.rglob("*.key.npy")
    data = bytearray(path.read_bytes())
    data[130] ^= 1
    path.write_bytes(data)
    status, out, _ = cli("verify")
    (failed,) = (line for line in out.splitlines() if line.startswith("FAILED"))
    assert (status, failed.split()[1]) == (1, "store")
    assert path.name in failed


def faulty(spoil):
    class Faulty(CausalLM):
        def fill(self, rows):
            return spoil(super().fill(rows))

    return oneshape.Pipeline.from_source(numbered([5] * 9), Faulty(length=8), batch_size=4)


def test_a_short_last_batch_fails_the_shape_check():
    pipe = faulty(lambda batch: {key: array[batch["row_mask"]] for key, array in batch.items()})
    assert "step 2: 'input_ids' is int32[1, 8], expected int32[4, 8]" in failures(pipe)["shape"]
    halved = oneshape.Pipeline.from_source(numbered([5] * 9), pipe.collator, batch_size=2).resume(pipe.position(1))
    assert failures(halved)["shape"].startswith("step 3: ")


def test_rows_that_depend_on_their_batch_fail_the_shards_check():
    pipe = faulty(lambda batch: batch | {"segment_ids": batch["segment_ids"].cumsum(axis=0, dtype=np.int32)})
    assert "'segment_ids'" in failures(pipe)["shards"]


def test_state_that_a_position_does_not_hold_fails_the_resume_check():
    class ChangesOnRestart(list):
        def __reduce__(self):
            return list, (self[::-1],)

    assert list(failures(from_list(ChangesOnRestart(numbered([5] * 9))))) == ["resume"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda items: items.put(0, items[1]), "exactly once"),
        (lambda items: items.put([0, -1], items[[-1, 0]]), "allowed"),
    ],
)
def test_a_wrong_plan_fails_the_coverage_check(spoil, message):
    pipe = from_list(numbered([2] * 8 + [8] * 2))
    spoil(pipe._schedule.sources[0].planned.plan.arrays["items"])
    assert message in failures(pipe)["coverage"]


def test_steps_that_miss_a_row_fail_the_coverage_check():
    pipe = from_list(numbered([8] * 10))

    class Hasty(type(pipe._schedule.timeline)):
        def consumed(self, step):
            return super().consumed(step) + (step == 1)

    pipe._schedule.timeline = Hasty(**dataclasses.asdict(pipe._schedule.timeline))
    assert "skip or repeat" in failures(pipe)["coverage"]
