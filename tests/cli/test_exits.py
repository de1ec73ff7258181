"""A URL's secret leaves by no exit, and no name forges a line."""

import http.server
import json
import threading
import traceback
from pathlib import Path

import pytest

from oneshape import OneshapeError, Pipeline, cli

SECRET = "0123456789SECRET"
BASE = {"tokenizer": "bytes", "collator": {"length": 32}, "batch_size": 1}
COMMANDS = [
    "prepare",
    "inspect --html page.html",
    "inspect --json",
    "show --step 0",
    "show --record x:1",
    "verify",
    "cache",
]


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


def everything_said(config, capsys, caplog):
    """What the commands and the library print, log and raise."""
    Path("c.yaml").write_text(json.dumps(config))
    for command in COMMANDS:
        cli.main([command.split()[0], "c.yaml", *command.split()[1:]])
    cli.main(["prepare", "c.yaml", "--pin", "pinned.yaml"])
    try:
        pipe = Pipeline.from_config(config)
        said = [str(pipe.report()), repr(pipe.report()), json.dumps(position := pipe.position(1))]
        Pipeline.from_config(config, packing="none").resume(position)
    except OneshapeError as error:
        said = [*locals().get("said", ()), repr(error), "".join(traceback.format_exception(error))]
    return "\n".join([*said, *capsys.readouterr(), *(r.getMessage() for r in caplog.records if r.name == "oneshape")])


@pytest.mark.parametrize("form", [f"http://%s/%s?X-Signature={SECRET}&b=1", f"http://me:{SECRET}@%s/%s"])
@pytest.mark.parametrize(("name", "on_error"), [("a.jsonl", "skip"), ("a.jsonl", "stop"), ("absent.jsonl", "stop")])
def test_a_secret_in_a_url_goes_nowhere(server, capsys, caplog, form, name, on_error):
    Path("a.jsonl").write_text('{"text": "one"}\n{"text": "two"}\nbroken\n')
    Path("b.jsonl").write_text('{"text": "three"}\n')
    sources = [{"path": [form % (server, each) for each in (name, "b.jsonl")]}]
    said = everything_said(BASE | {"sources": sources, "on_error": on_error}, capsys, caplog)
    assert f"{server}/{name}" in said and SECRET not in said
    written = [path for path in Path().rglob("*") if path.is_file() and path.name != "c.yaml"]
    assert [path for path in written if SECRET.encode() in path.read_bytes()] == []


def test_addresses_that_differ_only_in_their_secrets_can_be_weighed_and_pinned(server):
    for name in "ab":
        Path(f"{name}.jsonl").write_text(f'{{"text": "{name}"}}\n' * 40)
    urls = [f"http://{server}/{name}.jsonl?key={SECRET}{n}" for n, name in enumerate("aab")]
    mix = {"schedule": [{"start_row": 2, "weights": {urls[2]: 3}}]}
    Path("c.yaml").write_text(json.dumps(BASE | {"sources": [{"path": url, "weight": 1} for url in urls], "mix": mix}))
    assert cli.main(["prepare", "c.yaml", "--pin", "pinned.yaml"]) == 0
    position = Pipeline.from_config("c.yaml").position(3)
    assert Pipeline.from_config("pinned.yaml").position(3) == position
    assert SECRET not in json.dumps(position) + Path("pinned.yaml").read_text()


def test_nor_does_one_in_media_root(server, capsys, caplog):
    from PIL import Image

    Image.new("RGB", (16, 16)).save("a.png")
    Path("a.jsonl").write_text('{"image": "a.png", "caption": "a"}\n{"image": "absent.png", "caption": "b"}\n')
    collator = {"name": "open_sora_plan", "max_frames": 1, "max_height": 16, "max_width": 16, "prompt_length": 16}
    source = {"path": "a.jsonl", "media_root": f"http://me:{SECRET}@{server}", "on_error": "skip"}
    said = everything_said(BASE | {"sources": [source], "collator": collator}, capsys, caplog)
    assert "1 examples" in said and SECRET not in said
    assert [path for path in Path(".oneshape").rglob("*.json") if SECRET in path.read_text()] == []


@pytest.mark.parametrize("on_error", ["skip", "stop", "absent"])
@pytest.mark.parametrize("forged", ["a\nFORGED", "a:\n  FORGED\u2028FORGED"])
@pytest.mark.parametrize("named", [False, True])
def test_no_name_forges_a_line(capsys, caplog, on_error, forged, named):
    Path(f"{forged}.jsonl").write_text(json.dumps({"text": "one", forged: 1}) + "\nbroken\n")
    source = {"path": f"{forged}.{'csv' if on_error == 'absent' else 'jsonl'}"} | ({"name": forged} if named else {})
    said = everything_said(BASE | {"sources": [source], "on_error": on_error.replace("absent", "stop")}, capsys, caplog)
    assert "FORGED" in said
    assert [line for line in said.splitlines() if line.lstrip().startswith("FORGED")] == []
