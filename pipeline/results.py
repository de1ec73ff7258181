"""Writes a model's results for each example, as files that a source's `attach` can name."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from oneshape.batches.filling import Named
from oneshape.collators.inputs import IGNORE, as_array
from oneshape.collators.layouts import layout_of
from oneshape.core.errors import ConfigError, DataError
from oneshape.core.examples import starts_of
from oneshape.fs.bucket import folder_at
from oneshape.fs.folder import fingerprint
from oneshape.pipeline import Pipeline
from oneshape.selection.lists import FIRST_TOKEN, OF_NAMES, PART

_GROUP_BYTES = 2**25


class ResultWriter:
    """Writes one Parquet file into a folder, with a record for each example. It appears once the writer is closed.

    Several hosts, splits and sources may share a folder. A pass that is run again replaces its own file.

    Args:
        pipe: The pipeline whose batches the model gets. On a host that has only its own rows' results, its shard.
        folder: A path or a URL.
        storage_options: What fsspec needs to reach a URL.
    """

    def __init__(
        self, pipe: Pipeline, folder: str | os.PathLike[str], storage_options: dict[str, Any] | None = None
    ) -> None:
        self._pipe, self._folder = pipe, folder_at(os.fspath(folder), os.getcwd(), storage_options or {})
        self._stack, self._waiting = ExitStack(), list[pa.Table]()
        self._file: Any = None

    def write(
        self, step: int, example_fields: Mapping[str, Any] | None = None, token_fields: Mapping[str, Any] | None = None
    ) -> None:
        """Adds the results of one of the pipeline's steps. Of a JAX array on several hosts, each writes its own rows.

        Args:
            step: The index of the batch in the pipeline.
            example_fields: By name, an array `[B, slots, ...]`, such as one of `example_log_probs` or `pair_log_probs`.
            token_fields: By name, an array `[B, L, ...]` that is aligned with the labels, such as those of
                `top_logits`. Only the values of loss tokens are kept.
        """
        given = {**(example_fields or {}), **(token_fields or {})}
        if not given or given.keys() & {*OF_NAMES}:
            raise ConfigError(
                f"found the fields {list(given)}, expected at least one, and none of {', '.join(OF_NAMES)}."
            )
        count = len(self._pipe._places)
        arrays = {name: _own_rows(values, name, count) for name, values in given.items()}
        if not (rows := sorted(set.intersection(*map(set, arrays.values())))):
            return
        pipe, columns = self._pipe.select(rows), {name: list[Any]() for name in OF_NAMES}
        batch = pipe[step] if token_fields else {}
        for at, (row, examples) in enumerate(zip(rows, pipe.examples(step), strict=True)):
            sizes = [self._pipe.collator.size(each) for each in examples]
            slots = starts_of(np.array([size.get("segments", 1) for size in sizes], np.int64))
            for example, first, stop in zip(examples, slots[:-1].tolist(), slots[1:].tolist(), strict=True):
                table = pipe._schedule.sources[example._source].table
                cells = example.name._asdict() | {
                    PART: int(table.parts(np.array([example._number]))[0]),
                    FIRST_TOKEN: None,
                }
                for name in example_fields or ():
                    if not arrays[name][row].ndim or len(arrays[name][row]) < slots[-1]:
                        raise DataError(f"{name}: expected the shape [rows, slots], with {slots[-1]} slots or more.")
                    cells[name] = arrays[name][row][first]
                if token_fields:
                    own = {name: arrays[name][row] for name in token_fields}
                    cells |= dict(self._of_tokens(example, range(first, stop), {k: batch[k][at] for k in batch}, own))
                for name, value in cells.items():
                    columns.setdefault(name, []).append(value)
        if columns[PART]:
            self._add(step, rows, columns)

    def close(self) -> None:
        """Finishes the file."""
        with self._stack:
            self._flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        """After an error no file appears, so that none passes for a whole pass."""
        if exception[0] is None:
            self.close()
        else:
            self._stack.__exit__(*exception)

    def _of_tokens(
        self, example: Named, slots: range, row: Mapping[str, np.ndarray], fields: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[str, Any]]:
        """The values at a whole example's loss tokens, or at all the tokens of a piece, with the first of those."""
        layout, table = layout_of(row), self._pipe._schedule.sources[example._source].table
        if layout.shifted or layout.segments not in row:
            raise ConfigError("token_fields need a batch with unshifted labels and segment ids. Score in that layout.")
        sizes = table.sizes(list(table.limits), np.array([example._number]))[0]
        whole = (
            example.start == 0 and example._stop >= sizes[0]
            if table.cuttable
            else all(sizes <= [*table.limits.values()])
        )
        segments, trained = row[layout.segments], row[layout.targets] != IGNORE
        sides = {"{}": (segments > slots.start) & (segments <= slots.stop)}
        if table.needs.pairs:
            keys = [key.replace("input_ids", "{}") for key in table.needs.tokens if "input_ids" in key]
            sides = {key: segments == 2 * slots.start + at + 1 for at, key in enumerate(keys)}
            if segments.ndim > 1:
                sides = {key: (segments == slots.stop) & (np.arange(2) == at)[:, None] for at, key in enumerate(keys)}
        elif not (whole or table.cuttable):
            raise DataError(f"{table.place(example._number)}: it is truncated. Score it whole, or use overflow: drop.")
        yield FIRST_TOKEN, None if whole else example.start
        for name, values in fields.items():
            if values.shape[: segments.ndim] != segments.shape:
                raise DataError(
                    f"{name}: found rows of the shape {list(values.shape)}, expected {list(segments.shape)} first."
                )
            for key, own in sides.items():
                found = values[own & trained]
                if not whole:
                    count = min(example._stop, sizes[0]) - example.start
                    places = row[layout.positions][own] if table.needs.pairs else np.arange(count - own.sum(), count)
                    found, real = np.zeros((places.max() + 1, *found.shape[1:]), found.dtype), found
                    found[places[trained[own]]] = real
                yield key.format(name), found

    def _add(self, step: int, rows: list[int], columns: Mapping[str, list[Any]]) -> None:
        arrays = {
            name: pa.array(columns[name], pa.string() if name in OF_NAMES[:2] else pa.int64()) for name in OF_NAMES
        }
        for name, cells in ((name, cells) for name, cells in columns.items() if name not in OF_NAMES):
            flat = pa.array(np.concatenate([np.ravel(cell) for cell in cells]))
            offsets = starts_of(np.array([np.size(cell) for cell in cells]))
            arrays[name] = pa.LargeListArray.from_arrays(offsets, flat) if np.ndim(cells[0]) else flat
        table = pa.table(arrays)
        if self._file is None:
            key = [self._pipe.position(step), self._pipe._places[rows].tolist()]
            path = self._stack.enter_context(self._folder.writing(f"{fingerprint(key)}.parquet"))
            self._file = self._stack.enter_context(parquet.ParquetWriter(path, table.schema, compression="zstd"))
        if table.schema != self._file.schema:
            raise DataError(f"step {step}: found other fields or dtypes than at the first step. Give the same at each.")
        self._waiting.append(table)
        if sum(each.nbytes for each in self._waiting) > _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._file.write_table(pa.concat_tables(self._waiting))
            self._waiting = []


def _own_rows(values: Any, name: str, count: int) -> dict[int, np.ndarray]:
    """The rows of an array that this host is to write, by their numbers."""
    if np.ndim(values) < 2 or len(values) != count:
        raise DataError(f"{name}: found the shape {list(np.shape(values))}, expected {count} rows of slots or tokens.")
    if getattr(values, "is_fully_addressable", True):
        return dict(enumerate(_plain(values, name)))
    if any(shard.data.shape[1:] != values.shape[1:] for shard in values.addressable_shards):
        raise DataError(f"{name}: other hosts hold parts of its rows. Have the step's output split by rows alone.")
    own = (shard for shard in values.addressable_shards if not shard.replica_id)
    return {
        row: each
        for shard in own
        for row, each in zip(range(count)[shard.index[0]], _plain(shard.data, name), strict=True)
    }


def _plain(values: Any, name: str) -> np.ndarray:
    narrow = "float16" in str(getattr(values, "dtype", "")) and not hasattr(values, "detach")
    array = as_array(np.asarray(values, np.float32) if narrow else values, name)
    return array.astype(np.float32) if array.dtype == np.float16 else array
