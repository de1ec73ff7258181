"""Tables that keep the files of earlier versions and failed jobs, so that only their log says which are current."""

import os
import re
from contextlib import suppress

from oneshape.core.errors import DataError, located
from oneshape.fs import storage
from oneshape.fs.storage import Info, StorageOptions
from oneshape.readers.names import format_of
from oneshape.readers.values import decode_object

_LOGS = {
    "_delta_log": ("Delta", "deltalake"),
    ".hoodie": ("Hudi", "Spark"),
    "_spark_metadata": ("Spark's streaming", "Spark"),
}
_TRANSACTION = re.compile(r"/part-\d+-tid-(\d+)-[^/]*$")


def current(found: dict[str, Info | None], options: StorageOptions) -> dict[str, Info | None]:
    """The files, less those that Databricks replaced or never committed. A table of any other kind is an error."""
    folders: set[str] = set()
    for folder in (os.path.dirname(path) for path in found if format_of(path) == "parquet"):
        while folder not in folders and re.search(r"[^/:]$", folder):
            folders.add(folder)
            _require_no_table(folder, options)
            folder = os.path.dirname(folder)
    stale: set[str] = set()
    for folder in {os.path.dirname(path) for path in found if _TRANSACTION.search(path)}:
        for path in (beside := storage.walk(folder, options)):
            job = _TRANSACTION.search(path)
            if path.startswith(f"{folder}/_committed_"):
                with storage.open_file(path, options) as log, located(storage.shown(path)):
                    stale.update(f"{folder}/{name}" for name in decode_object(log.read()).get("removed", ()))
            elif job and f"{folder}/_started_{job[1]}" in beside and f"{folder}/_committed_{job[1]}" not in beside:
                stale.add(path)
    return {path: info for path, info in found.items() if path not in stale}


def _require_no_table(folder: str, options: StorageOptions) -> None:
    above, name = os.path.split(folder)
    logs = {} if "=" in name else {f"{folder}/{log}": told for log, told in _LOGS.items()}
    # Iceberg keeps its log beside the folder `data`.
    logs |= {os.path.join(above, "metadata"): ("Iceberg", "pyiceberg")} if name == "data" else {}
    for log, (kind, tool) in logs.items():
        # Some may read a folder who may not look above it.
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if storage.size(log, options) is None and (
                kind != "Iceberg" or any(".metadata.json" in path for path in storage.walk(log, options))
            ):
                raise DataError(
                    f"{storage.shown(folder)} holds the files of a table of {kind}. Only its log says which are "
                    f"current, so they may have deleted and repeated rows. Read the table with {tool}, and write its "
                    "rows to a new folder of Parquet files."
                )
