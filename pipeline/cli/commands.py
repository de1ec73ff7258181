"""The commands that only read a configuration's batches. Each bears its name, and may return an exit status."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from oneshape import tools
from oneshape.assemble import Assembler
from oneshape.config import SplitSource, load_config
from oneshape.core.errors import ConfigError, DataError, OversizeError
from oneshape.core.printable import one_line
from oneshape.fs.bucket import folder_at
from oneshape.pipeline import Pipeline
from oneshape.schedule.source import Source


def demo(arguments: argparse.Namespace) -> None:
    """Runs the demo of text, or of one family."""
    from oneshape.demo import family, text

    if arguments.collator:
        family.run(arguments.collator)
    else:
        text.run()


def maxtext(arguments: argparse.Namespace) -> None:
    """Runs MaxText's trainer in this process."""
    from oneshape.adapters.maxtext import train

    train(arguments.config, arguments.settings, trainer=arguments.trainer)


def export(arguments: argparse.Namespace) -> None:
    """Exports every epoch of the run, or the first of one that has no end."""
    from oneshape.adapters.export import export_rows

    config = load_config(arguments.config)
    prepared = Assembler(config).run(arguments.split)
    if prepared.timeline.endless:
        prepared = Assembler(load_config(arguments.config, epochs=1)).run(arguments.split)
    timeline, folder = prepared.timeline, folder_at(arguments.folder, os.getcwd(), config.storage_options)
    steps = len(timeline)
    prefix = arguments.split.replace("/", "-")
    written = export_rows(Pipeline(prepared), steps, folder, prefix)
    epochs = timeline.epoch_of(timeline.consumed(steps) - 1) + 1
    print(
        f"Wrote {written['rows']:,} rows, {epochs} epoch{'s' * (epochs > 1)}, to "
        f"{folder.file(prefix)}-*-of-{len(written['files']):05d}.array_record."
    )


def verify(arguments: argparse.Namespace) -> int:
    """Prints each check, and returns 1 if any has failed."""
    pipe = Pipeline.from_config(arguments.config, arguments.split)
    print(result := tools.verify(pipe, hosts=arguments.hosts, steps=arguments.steps))
    return 0 if result else 1


def show(arguments: argparse.Namespace) -> None:
    """Prints a batch, or the places of a record."""
    if (arguments.step, arguments.position, arguments.record) == (None, None, None):
        raise ConfigError("show: expected --step, --record or --position. Give one, as --step 0.")
    if arguments.names and arguments.record:
        raise ConfigError("--names lists the examples of a step. Give it with --step or --position, not --record.")
    file, _, number = ("0" if arguments.record is None else arguments.record).rpartition(":")
    if not number.isdecimal():
        raise ConfigError(f"--record: found {arguments.record!r}, expected a file and a number, as train.jsonl:17.")
    position: Any = None if arguments.position is None else _read_position(arguments.position)
    pipe = Pipeline.from_config(arguments.config, arguments.split)
    pipe = pipe if arguments.position is None else pipe.resume(position)
    if arguments.record:
        places = tools.find(pipe, int(number), file=file or None)
        for step, row, start in places:
            print(f"step {step}, row {row}" + (f", from token {start}" if start else ""))
        if not places:
            print("The run skips this record, has passed it, or ends before it reaches it.")
        return
    batch = tools.show(pipe, arguments.step, rows=arguments.rows)
    if arguments.names:
        batch.write_names(arguments.names)
    print(batch.text(full=arguments.full, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR")))


def contamination(arguments: argparse.Namespace) -> None:
    """Prints each example that `decontaminate` leaves out, with the words that it shares."""
    assembler = Assembler(load_config(arguments.config))
    if (search := assembler.decontamination) is None:
        raise ConfigError(f"{arguments.config} has no key decontaminate. List the benchmarks' files there.")
    here = os.path.join(os.getcwd(), "")
    for source in assembler.config.sources_of("train"):
        table = assembler.table(source)
        for example, place, text in search.matches(table.store, table.needs, source.label):
            places = (one_line(each.removeprefix(here)) for each in (table.place(example), place))
            print(
                "{} shares words with {}:".format(*places), f"  {one_line(' '.join(text.split()[:20])[:240])}", sep="\n"
            )
        for name, count in search.of(table.store, table.needs, source.label)[1].items():
            print(one_line(f"{source.label}: {count:,} examples share words with {name}."))
    for name, count in search.unfindable().items():
        if count:
            print(one_line(f"{name}: {count:,} records are too short, or too like the others, to be looked for."))


def _read_position(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise ConfigError(f"{path} is not JSON. Save the position with json.dump(loader.state_dict(), file).") from None


def inspect(arguments: argparse.Namespace) -> int:
    """Prints the inspection. Examples that do not fit are an error here too, but it is printed last."""
    budgets = dict(map(_budget, arguments.compare)) if arguments.compare else None
    try:
        pipe, refusal = Pipeline.from_config(arguments.config, arguments.split), None
    except OversizeError as error:
        # This is when the comparison of budgets is most wanted.
        pipe, refusal = _lenient(arguments.config, arguments.split, error), error
    inspection = tools.inspect(pipe, budgets=budgets, devices=arguments.devices)
    print(json.dumps(inspection.to_json(), indent=2) if arguments.json else inspection)
    if arguments.html:
        _write_page(Path(arguments.html), inspection.to_html())
    if refusal:
        print(f"oneshape: {refusal} The figures above are for overflow: drop.", file=sys.stderr)
    return 1 if refusal else 0


def _write_page(path: Path, page: str) -> None:
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if b"<title>oneshape: " not in file.read(1024):
                    raise ConfigError(f"--html: {path} exists, and is no page of oneshape's. Name another file.")
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None


def _lenient(path: str, split: str, refusal: OversizeError) -> Pipeline:
    """The pipeline that drops what the configuration refuses, unless that leaves nothing."""
    try:
        assembler = _DroppingAssembler(load_config(path))
        return Pipeline(assembler.run(split), tokenizer=assembler.tokenizer)
    except DataError:
        raise refusal from None


class _DroppingAssembler(Assembler):
    def _source(self, part: SplitSource, *others: Any) -> Source:
        try:
            return super()._source(part, *others)
        except OversizeError:
            return super()._source(part._replace(source=dataclasses.replace(part.source, overflow="drop")), *others)


def _budget(text: str) -> tuple[str, list[int]]:
    name, _, limits = text.rpartition("=")
    try:
        return name or "tokens", [int(limit) for limit in limits.split(",")]
    except ValueError:
        raise ConfigError(
            f"--compare: found {text!r}, expected a budget and its limits, as tokens=1024,4096."
        ) from None
