"""The files that records point to, such as images. They are inputs too: if one changes, the store is another."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from oneshape import readers
from oneshape.config.files import ReadOptions
from oneshape.fs import storage
from oneshape.fs.folder import Folder, fingerprint
from oneshape.prepare import contents
from oneshape.prepare.notes import Note
from oneshape.readers.chunk import InputFile

_CHUNK = 2**24


def referenced_digest(
    files: Sequence[InputFile],
    options: ReadOptions,
    referenced_files: Callable[[dict[str, Any], str], Sequence[str]],
    cache: Folder,
    key: Any,
) -> tuple[str, int]:
    """A digest of the files that the records name, and their bytes. `key` is all that decides which those are."""
    note = Note(cache / "references", [key, [file.path for file in files]])
    if (paths := note.value.get("paths")) is None:
        found: dict[str, None] = {}
        for file in files:
            for chunk in readers.chunks(file, options, _CHUNK):
                for _, record in chunk:
                    if isinstance(record, dict):
                        found |= dict.fromkeys(referenced_files(record, file.path))
        paths = list(found)
        note.write({"paths": paths})
    present = contents.signatures([path for path in paths if _may_be_file(path)], options.storage_options)
    digests = contents.digests(present, options.storage_options, cache)
    size = sum(file.size for file in present.values())
    return fingerprint([digests.get(path) for path in paths]), size


def _may_be_file(path: str) -> bool:
    # A web address in a record is left alone: there may be millions, each on another server.
    return not path.startswith(("http://", "https://")) if storage.is_url(path) else os.path.isfile(path)
