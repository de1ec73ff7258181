"""What a file holds or is called cannot steer the terminal."""

import io
import json
import logging
import sys

import pytest
from tqdm import tqdm

from oneshape import cli
from oneshape.core.printable import PrintableStream

STEERING = "\x1b[31m\r\x07\x9b"


@pytest.mark.parametrize("command", ["prepare", "inspect", "show --step 0", "verify"])
@pytest.mark.parametrize("on_error", ["skip", "error"])
def test_no_command_prints_control_characters(tmp_path, capsys, caplog, command, on_error):
    folder = tmp_path / f"data{STEERING}"
    folder.mkdir()
    (folder / f"a{STEERING}.csv").write_text('text,"\x1b[32mid"\n\x1b[32ma,1\nb,2,3\n')
    (folder / f"README{STEERING}.md").touch()
    config = {"sources": [folder.name], "tokenizer": "bytes", "collator": {"length": 32}, "batch_size": 1}
    (tmp_path / "c.yaml").write_text(json.dumps(config | ({"on_error": "skip"} if on_error == "skip" else {})))
    assert cli.main([*command.split(), str(tmp_path / "c.yaml")]) == (on_error == "error")
    printed = "".join([*capsys.readouterr(), *caplog.messages]).replace("\rPreparing", "")
    assert "\\x1b[31m\\r\\x07\\x9b" in printed and not set(printed) & set("\x1b\r\x07\x9b")


def test_log_records_and_stray_arguments(caplog, capsys):
    logging.getLogger("oneshape").warning("%s is 100%% odd", "%d\x1b")
    assert caplog.messages == ["%d\\x1b is 100% odd"]
    with pytest.raises(SystemExit):
        cli.main(["prepare", "c.yaml", "\x1b.csv"])
    assert "unrecognized arguments: \\x1b.csv" in capsys.readouterr().err


def test_an_unexpected_error_is_printable_too(monkeypatch, capsys):
    def run(arguments):
        raise RuntimeError(STEERING)

    monkeypatch.setattr("oneshape.cli.prepare.prepare", run)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(RuntimeError) as raised:
        cli.main(["prepare", "c.yaml"])
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert "RuntimeError: \\x1b[31m" in capsys.readouterr().err


def test_a_progress_bar_still_redraws_its_line():
    terminal = io.StringIO()
    list(tqdm(range(2), desc="a\r\x1b", file=PrintableStream(terminal, cli._PROGRESS_BAR)))
    before, *drawn = terminal.getvalue().split("\r")
    assert not before and len(drawn) > 1 and all(line.startswith("a\\r\\x1b") for line in drawn)
