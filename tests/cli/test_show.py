import json
import re
from pathlib import Path

from store_support import jsonl

from oneshape import Pipeline, cli


def test_with_a_position_steps_count_from_the_start_of_the_run(tmp_path, monkeypatch, capsys):
    def show(*arguments, status=0):
        assert cli.main(["show", "c.yaml", *arguments]) == status
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text(jsonl({"text": f"<{n}> " + "x" * n} for n in range(1, 30)))
    config = {"sources": ["a.jsonl"], "tokenizer": "bytes", "collator": {"length": 40}, "batch_size": 2, "epochs": 2}
    Path("p.json").write_text(json.dumps(Pipeline.from_config(config, batch_size=3).position(4)))
    Path("c.yaml").write_text(json.dumps(config))
    places = re.findall(r"step (\d+), row (\d)", show("--record", "a.jsonl:7", "--position", "p.json"))
    assert places
    for step, row in places:
        assert "line 7:" in show("--position", "p.json", "--step", step, "--rows", row)
    assert show("--position", "p.json") == show("--position", "p.json", "--step", "4")
    show("--position", "p.json", "--step", "3", status=1)
    show(status=1)
