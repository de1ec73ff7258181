"""`oneshape prepare`, and its `--pin`, which writes a configuration whose sources are their stores."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from oneshape.assemble import Assembler
from oneshape.config import SourceConfig, _Loader, _read_yaml, load_config
from oneshape.core.errors import ConfigError
from oneshape.core.options import NonNegative, Positive, convert
from oneshape.core.printable import one_line, safe_message
from oneshape.fs.folder import Folder, fingerprint
from oneshape.fs.storage import is_url, shown
from oneshape.prepare.workers import Workers, local_workers
from oneshape.schedule.report import report_of
from oneshape.store import origin
from oneshape.store.reader import Store
from oneshape.tables.stored import StoredTable

_LARGEST_PINNED = 2**26
_SPENT = ("storage_options", "media_root", "transform")
"""The keys of a source that only serve to read its inputs."""


def prepare(arguments: argparse.Namespace) -> None:
    """Prepares every split, and prints its report and each record that was skipped."""
    config = load_config(arguments.config)
    if arguments.pin:
        _check_target(arguments.config, arguments.pin)
    assembler = Assembler(config, _workers(arguments))
    stores: dict[Folder, Store] = {}
    passes = None if arguments.passes is None else convert(NonNegative, arguments.passes, "--passes")
    for split in ["train", "validation"] if config.validation else ["train"]:
        prepared = assembler.run(split)
        print(f"{split}: {report_of(prepared)}")
        assembler.order(prepared, passes)
        stores |= {s.table.store.folder: s.table.store for s in prepared.sources if isinstance(s.table, StoredTable)}
    for store in stores.values():
        for place, reason in store.skips():
            print(one_line(safe_message(f"skipped {place}: {reason}")))
    if arguments.pin:
        _pin(assembler, arguments.config, arguments.pin)


def _workers(arguments: argparse.Namespace) -> Workers:
    if arguments.ray:
        from oneshape.prepare.cluster import ray_workers

        return partial(ray_workers, address=arguments.ray)
    count = None if arguments.workers is None else convert(Positive, arguments.workers, "--workers")
    return partial(local_workers, count=count)


def _check_target(config: str, target: str) -> None:
    """Raises before the long work, if the file could not be written after it."""
    if os.path.isdir(target) or not os.access(os.path.dirname(os.path.abspath(target)), os.W_OK):
        raise ConfigError(f"--pin: cannot write {target}. Name a file in a folder that you can write to.")
    if os.path.exists(target) and os.path.samefile(config, target):
        raise ConfigError(f"--pin: {target} is the configuration itself, which would lose its inputs. Name another.")
    if os.path.lexists(target) and not _is_as_pinned(target):
        raise ConfigError(f"--pin: {target} exists, and is not as --pin wrote it. Name another file, or delete it.")


def _heading(body: bytes) -> bytes:
    """The first line of a pinned file. By its checksum, a file that the user has edited is the user's."""
    return f"# Written by oneshape prepare --pin ({fingerprint(body.hex())}).\n".encode()


def _is_as_pinned(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.readline(100) == _heading(file.read(_LARGEST_PINNED))


class _Dumper(yaml.SafeDumper):
    """Quotes all text that the configuration's loader would take for something else, such as 1e5."""

    yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers

    def choose_scalar_style(self) -> str:
        # In any other style, some of Unicode's line breaks come back as spaces.
        event: Any = self.event
        return super().choose_scalar_style() if event.value.isprintable() else '"'


def _pin(assembler: Assembler, path: str, target: str) -> None:
    """Writes the configuration at `path` to `target`, with every key as it is but those that hold paths."""
    config, values = assembler.config, dict(_read_yaml(path))
    home = os.path.dirname(os.path.abspath(target))

    def moved(given: Any, always: bool = False) -> Any:
        """What is a path relative to the old file, as one relative to the new."""
        if isinstance(given, list):
            return [moved(each, always) for each in given]
        if isinstance(given, dict):
            return given | {key: moved(given[key], always) for key in ("name", "chat_template", "path") if key in given}
        if not isinstance(given, str) or is_url(given) or given.startswith(("/", "~")) or home == config.base:
            return given
        old = os.path.join(config.base, given)
        return os.path.relpath(old, home) if always or os.path.exists(old) else given

    def pinned(given: Any, source: SourceConfig, trained: bool = True) -> dict[str, Any]:
        keys = dict(given) if isinstance(given, dict) else {"path": given}
        keys |= {key: moved(keys[key], always=True) for key in ("exclude", "attach") if key in keys}
        keys["name"], store = source.label, assembler.table(source, trained).store
        if store.in_place:
            print(f"{source.label} is read in place, so it still needs its files.")
        if store.in_place or store.folder.known_as:
            return keys | {"path": moved(keys["path"], always=True)}
        origin.record(store.folder, source.label, store.files, config.base)
        inner = os.path.join(values["cache"], "stores", store.folder.name)
        spent = {*_SPENT} - ({"storage_options"} if source.listed_paths else set())
        return {key: keys[key] for key in keys if key not in spent} | {"path": inner}

    values |= {key: moved(values[key]) for key in ("tokenizer", "processor") if key in values}
    values |= {"decontaminate": moved(values["decontaminate"], always=True)} if config.decontaminate else {}
    values["cache"] = moved(config.cache, always=True)
    values["sources"] = list(map(pinned, values["sources"], config.sources_of("train")))
    if config.validation and config.validation.sources:
        own = list(map(partial(pinned, trained=False), values["validation"]["sources"], config.validation.sources))
        values["validation"] = values["validation"] | {"sources": own}
    for stage in values["mix"]["schedule"] if config.mix.schedule else ():
        stage["weights"] = {shown(name): weight for name, weight in stage["weights"].items()}
    body = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()
    _check_target(path, target)
    try:
        Path(target).write_bytes(_heading(body) + body)
    except OSError as error:
        raise ConfigError(f"--pin: cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {one_line(target)}, which names the stores.")
