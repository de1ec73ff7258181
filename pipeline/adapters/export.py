"""Writes a pipeline's rows as ArrayRecord of tf.Example."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from tqdm import tqdm

from oneshape.core.errors import ConfigError
from oneshape.core.spec import Batch
from oneshape.fs.folder import Folder
from oneshape.pipeline import Pipeline
from oneshape.readers import tf_example
from oneshape.store.payloads import writing_records

_LEAST_FILES = 8
_FILE_BYTES = 2**30
"""There are more files if one would otherwise hold more than this of arrays, before compression."""


def export_rows(pipe: Pipeline, steps: int, folder: Folder, prefix: str) -> dict[str, Any]:
    """Writes the real rows of the first `steps` batches, one a record. The files, read in order, keep their order.

    `PREFIX.json` comes last and marks the export as complete. It has the rows in each file, and the shape and dtype
    of each feature, since a tf.Example is flat. Its content is returned.
    """
    folder = dataclasses.replace(folder, way_out="name another folder. Delete this export's files before another try")
    step_bytes = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in pipe.spec.values())
    count = min(steps, max(_LEAST_FILES, -(-steps * step_bytes // _FILE_BYTES)))
    bounds = [steps * index // count for index in range(count + 1)]
    files: dict[str, int] = {}
    with tqdm(total=steps, desc="Exporting", unit="step", delay=1) as bar:
        for index, (first, stop) in enumerate(itertools.pairwise(bounds)):
            _require_room(folder, prefix, files)
            name, rows = f"{prefix}-{index:05d}-of-{count:05d}.array_record", 0
            with folder.writing(name) as path, writing_records(path, "group_size:1") as write:
                for step in range(first, stop):
                    for record in _records(pipe[step]):
                        write(record)
                        rows += 1
                    bar.update()
                # Writing took a while, in which another export may have begun.
                _require_room(folder, prefix, files)
            files[name] = rows
    features = {
        key: {"shape": list(spec.shape[1:]), "dtype": np.dtype(spec.dtype).name}
        for key, spec in pipe.spec.items()
        if key != "row_mask"
    }
    description = {"rows": sum(files.values()), "files": files, "features": features}
    with folder.writing(f"{prefix}.json") as path:
        Path(path).write_bytes(orjson.dumps(description, option=orjson.OPT_INDENT_2))
    return description


def _records(batch: Batch) -> Iterator[bytes]:
    # NumPy does not count bfloat16 among its floats.
    arrays = {key: array if array.dtype.kind in "biuf" else array.astype(np.float32) for key, array in batch.items()}
    for row in np.flatnonzero(arrays.pop("row_mask")):
        yield tf_example.encode({key: array[row].ravel() for key, array in arrays.items()})


def _require_room(folder: Folder, prefix: str, own: dict[str, int]) -> None:
    """A file of an earlier export is in the way even under another name, as one pattern would match both."""
    for name in sorted(set(folder.names()) - own.keys()):
        if name == f"{prefix}.json" or (name.startswith(f"{prefix}-") and name.endswith(".array_record")):
            raise ConfigError(
                f"{folder.file(name)} is there already, and an export replaces nothing. "
                f"Name another folder, or delete {prefix}-*.array_record and {prefix}.json."
            )
