"""Finds files that several sources of a configuration read."""

import logging
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

from oneshape import readers
from oneshape.collators.errors import OneshapeError
from oneshape.config import Config
from oneshape.readers import storage

logger = logging.getLogger("oneshape")


def warn_of_validation_files(config: Config) -> None:
    """Warns if training reads a file of `validation.sources` too.

    The file is not left out, as that would change the batches of a run in progress.
    """
    if not (config.validation and config.validation.sources):
        return
    held_out, trained = _files(config, "validation"), _files(config, "train")
    if both := [trained[file] for file in trained if file in held_out]:
        label, path = both[0]
        logger.warning(
            "%s is a validation file, but the training source %s reads it too (%d such in all). To keep it out of "
            "training, narrow that source's path or move the file.",
            *(storage.shown(path), label, len(both)),
        )


def _files(config: Config, split: str) -> dict[Hashable, tuple[str, str]]:
    """The source and the path of each file."""
    found = {}
    for source in config.sources_of(split):
        source = replace(source, storage_options=source.storage_options or config.storage_options)
        # Whatever is wrong with a source is said when it is prepared.
        with suppress(OneshapeError, OSError):
            for file in readers.list_files(source.paths, config.base, source):
                found[storage.identity(file.path, source.storage_options)] = source.label, file.path
    return found
