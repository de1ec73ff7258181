"""Keeps the files of `validation.sources` out of training."""

from collections.abc import Hashable
from dataclasses import replace

from oneshape.config import Config, SourceConfig
from oneshape.config.where import exclusive, keeps
from oneshape.core.errors import ConfigError
from oneshape.fs import storage
from oneshape.prepare.pinned import named_store
from oneshape.readers.listing import find_files


class ValidationFiles:
    """The files that validation reads through sources of its own. A holdout shares its files by design."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._sets: list[tuple[SourceConfig, set[Hashable]]] = []
        for part in config.parts_of("validation") if config.validation else ():
            if part.holdout is None:
                source = self._with_options(part.source)
                paths = _paths(source, config.base)
                self._sets.append((source, {storage.identity(path, source.storage_options) for path in paths}))

    def withheld_from(self, source: SourceConfig) -> set[Hashable]:
        """The identities of those that a training source must not read, as nothing keeps their records apart."""
        withheld: set[Hashable] = set()
        for other, files in self._sets:
            keys = {source.records_key, other.records_key} - {None}
            if len(keys) < 2 and not exclusive(source.where, other.where):
                withheld |= files
        source = self._with_options(source)
        store = named_store(source, self._config.base) if withheld else None
        if store and storage.identity(store.path, source.storage_options) in withheld:
            raise ConfigError(
                f"the store {storage.shown(store.path)} is a source of both training and validation. Use "
                "validation.holdout to part it."
            )
        return withheld

    def _with_options(self, source: SourceConfig) -> SourceConfig:
        return replace(source, storage_options=source.storage_options or self._config.storage_options)


def _paths(source: SourceConfig, base: str) -> list[str]:
    """Its store, or its files but for the partitions that `where` leaves out."""
    if store := named_store(source, base):
        return [store.path]
    files = [(file.path, dict(file.columns)) for file in find_files(source.paths, base, source).files]
    return [path for path, own in files if keeps({name: source.where[name] for name in own.keys() & source.where}, own)]
