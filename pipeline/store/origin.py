"""A note in a store of where it came from, for messages. It is no part of the manifest, which knows no paths."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from oneshape.core.errors import StoreError
from oneshape.fs.folder import Folder
from oneshape.fs.storage import shown
from oneshape.readers.chunk import InputFile

NOTE = "origin.json"


def record(store: Folder, label: str, files: Sequence[InputFile], base: str = "") -> None:
    """Writes the note, if the store can be written to. `base` is the folder from which its files are named."""
    with suppress(StoreError):
        listed = [[encodable(str(file)), file.size, file.format] for file in files]
        paths = [encodable(shown(file.path)) for file in files]
        store.write_json(NOTE, {"source": encodable(label), "files": listed, "paths": paths, "base": encodable(base)})


def label_of(store: Folder) -> str | None:
    """What the configuration that made the store called its source."""
    return _read(store).get("source")


def base_of(store: Folder) -> str | None:
    """The folder of the configuration that made it."""
    return _read(store).get("base")


def paths_of(store: Folder) -> list[str] | None:
    """Where its input files were, if that is noted."""
    return _read(store).get("paths")


def files_of(store: Folder, count: int) -> list[InputFile]:
    """The store's input files, of which it has at least `count`. Without a note they go by their numbers."""
    noted = [InputFile(*file) for file in _read(store).get("files", ())]
    return noted or [InputFile(f"input {number + 1} of {store.path}", 0, "json") for number in range(count)]


def _read(store: Folder) -> dict[str, Any]:
    try:
        return store.read_json(NOTE) or {}
    except StoreError:
        return {}


def encodable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()
