"""`oneshape prepare`."""

import argparse
from functools import partial

from oneshape.assemble import Assembler
from oneshape.cli import pinning
from oneshape.config import load_config
from oneshape.core.options import Positive, convert
from oneshape.fs.folder import Folder
from oneshape.prepare.workers import Workers, local_workers
from oneshape.schedule.report import report_of
from oneshape.store.reader import Store
from oneshape.tables.stored import StoredTable


def run(arguments: argparse.Namespace) -> None:
    """Prepares every split, and prints its report and each record that was skipped."""
    config = load_config(arguments.config)
    if arguments.pin:
        pinning.check_target(arguments.config, arguments.pin)
    assembler = Assembler(config, _workers(arguments))
    stores: dict[Folder, Store] = {}
    for split in ["train", "validation"] if config.validation else ["train"]:
        prepared = assembler.run(split)
        print(f"{split}: {report_of(prepared)}")
        stores |= {s.table.store.folder: s.table.store for s in prepared.sources if isinstance(s.table, StoredTable)}
    for store in stores.values():
        for place, reason in store.skips():
            print(f"skipped {place}: {reason}")
    if arguments.pin:
        pinning.pin(assembler, arguments.config, arguments.pin)


def _workers(arguments: argparse.Namespace) -> Workers:
    if arguments.ray:
        from oneshape.prepare.cluster import ray_workers

        return partial(ray_workers, address=arguments.ray)
    count = None if arguments.workers is None else convert(Positive, arguments.workers, "--workers")
    return partial(local_workers, count=count)
