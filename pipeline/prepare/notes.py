"""Notes in the cache that spare reading unchanged inputs again."""

from contextlib import suppress
from typing import Any

from oneshape.core.errors import StoreError
from oneshape.fs.folder import Folder, fingerprint


class Note:
    """It only saves time, so one that is damaged is empty, and a cache that cannot be written to still serves."""

    def __init__(self, folder: Folder, key: Any) -> None:
        self._folder, self._name = folder, f"{fingerprint(key)}.json"
        try:
            found = folder.read_json(self._name)
        except StoreError:
            found = {}
        self.value: dict[str, Any] = found or {}
        self._is_new = found is None

    def write(self, value: dict[str, Any]) -> None:
        """Of hosts that start together and write the same new note, one does and the others do not queue up."""
        with suppress(StoreError):
            (self._folder.create_json if self._is_new else self._folder.write_json)(self._name, value)
