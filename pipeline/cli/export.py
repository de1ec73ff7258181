"""`oneshape export`."""

import argparse
import os

from oneshape.adapters.export import export_rows
from oneshape.assemble import Assembler
from oneshape.config import load_config
from oneshape.fs.bucket import folder_at
from oneshape.pipeline import Pipeline


def run(arguments: argparse.Namespace) -> None:
    """Exports every epoch of the run, or the first of one that has no end."""
    config = load_config(arguments.config)
    prepared = Assembler(config).run(arguments.split)
    timeline, folder = prepared.timeline, folder_at(arguments.folder, os.getcwd(), config.storage_options)
    steps = timeline.steps_per_epoch if timeline.endless else len(timeline)
    prefix = arguments.split.replace("/", "-")
    written = export_rows(Pipeline(prepared), steps, folder, prefix)
    epochs = timeline.epoch_of(timeline.consumed(steps) - 1) + 1
    print(
        f"Wrote {written['rows']:,} rows, {epochs} epoch{'s' * (epochs > 1)}, to "
        f"{folder.file(prefix)}-*-of-{len(written['files']):05d}.array_record."
    )
