"""Finds files that several sources of a configuration read."""

import logging
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

from oneshape.config import Config, SourceConfig
from oneshape.config.where import exclusive
from oneshape.core.errors import OneshapeError
from oneshape.fs import storage
from oneshape.prepare.pinned import named_store
from oneshape.readers.listing import find_files

logger = logging.getLogger("oneshape")


def warn_of_validation_files(config: Config) -> None:
    """Warns if training reads a file of `validation.sources` too, unless their `where` keep them apart.

    The file is not left out, as that would change the batches of a run in progress.
    """
    if not (config.validation and config.validation.sources):
        return
    held_out, trained = _files(config, "validation"), _files(config, "train")
    both = {
        file: (source.label, path)
        for file in trained
        for source, path in trained[file]
        if not all(exclusive(source.where, other.where) for other, _ in held_out.get(file, ()))
    }
    if both:
        label, path = next(iter(both.values()))
        logger.warning(
            "%s is a validation file, but the training source %s reads it too (%d such in all). To keep it out of "
            "training, narrow that source's path or move the file.",
            *(storage.shown(path), label, len(both)),
        )


def _files(config: Config, split: str) -> dict[Hashable, list[tuple[SourceConfig, str]]]:
    """The sources that read each file, and the path by which they do."""
    found: dict[Hashable, list[tuple[SourceConfig, str]]] = {}
    for source in config.sources_of(split):
        source = replace(source, storage_options=source.storage_options or config.storage_options)
        # Whatever is wrong with a source is said when it is prepared.
        with suppress(OneshapeError, OSError):
            store = named_store(source, config.base)
            for path in [store.path] if store else [f.path for f in find_files(source.paths, config.base, source)[0]]:
                found.setdefault(storage.identity(path, source.storage_options), []).append((source, path))
    return found
