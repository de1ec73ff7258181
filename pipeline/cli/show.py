"""`oneshape show`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from oneshape.core.errors import ConfigError
from oneshape.pipeline import Pipeline
from oneshape.tools import find, show


def run(arguments: argparse.Namespace) -> None:
    """Prints a batch, or the places of a record."""
    file, _, number = ("0" if arguments.record is None else arguments.record).rpartition(":")
    if not number.isdecimal():
        raise ConfigError(f"--record: found {arguments.record!r}, expected a file and a number, as train.jsonl:17.")
    position: Any = None if arguments.position is None else _read_position(arguments.position)
    pipe = Pipeline.from_config(arguments.config, arguments.split)
    if arguments.record:
        places = find(pipe, int(number), file=file or None)
        for step, row, start in places:
            print(f"step {step}, row {row}" + (f", from token {start}" if start else ""))
        if not places:
            print("The run skips this record, or ends before it reaches it.")
        return
    batch = show(
        pipe if arguments.position is None else pipe.resume(position), arguments.step or 0, rows=arguments.rows
    )
    print(batch.text(full=arguments.full, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))


def _read_position(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise ConfigError(f"{path} is not JSON. Save the position with json.dump(loader.state_dict(), file).") from None
