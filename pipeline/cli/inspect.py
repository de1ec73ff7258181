"""`oneshape inspect`."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from oneshape.assemble import Assembler
from oneshape.config import SplitSource, load_config
from oneshape.core.errors import ConfigError, DataError, OversizeError
from oneshape.core.printable import printable
from oneshape.pipeline import Pipeline
from oneshape.schedule.source import Source
from oneshape.tools import inspect


def run(arguments: argparse.Namespace) -> int:
    """Prints the inspection. Examples that do not fit are an error here too, but it is printed last."""
    budgets = dict(map(_budget, arguments.compare)) if arguments.compare else None
    try:
        pipe, refusal = Pipeline.from_config(arguments.config, arguments.split), None
    except OversizeError as error:
        # This is when the comparison of budgets is most wanted.
        pipe, refusal = _lenient(arguments.config, arguments.split, error), error
    inspection = inspect(pipe, budgets=budgets)
    print(json.dumps(inspection.to_json(), indent=2) if arguments.json else inspection)
    if arguments.html:
        page = inspection.to_html()
        try:
            Path(arguments.html).write_text(page, encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {arguments.html}: {error.strerror}.") from None
    if refusal:
        print(f"oneshape: {printable(str(refusal))} The figures above are for overflow: drop.", file=sys.stderr)
    return 1 if refusal else 0


def _lenient(path: str, split: str, refusal: OversizeError) -> Pipeline:
    """The pipeline that drops what the configuration refuses, unless that leaves nothing."""
    try:
        assembler = _DroppingAssembler(load_config(path))
        return Pipeline(assembler.run(split), tokenizer=assembler.tokenizer)
    except DataError:
        raise refusal from None


class _DroppingAssembler(Assembler):
    def _source(self, part: SplitSource, split: str) -> Source:
        try:
            return super()._source(part, split)
        except OversizeError:
            return super()._source(part._replace(source=dataclasses.replace(part.source, overflow="drop")), split)


def _budget(text: str) -> tuple[str, list[int]]:
    name, _, limits = text.rpartition("=")
    try:
        return name or "tokens", [int(limit) for limit in limits.split(",")]
    except ValueError:
        raise ConfigError(
            f"--compare: found {text!r}, expected a budget and its limits, as tokens=1024,4096."
        ) from None
