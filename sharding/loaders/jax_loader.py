"""The loader for JAX: how the arrays of a batch lie on a mesh, and which parts of them one host supplies."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from oneshape.core.errors import ConfigError, DataError, suggest
from oneshape.core.options import Positive, convert
from oneshape.core.spec import ArraySpec, Batch, spec_mismatch
from oneshape.sharding.loaders.agreement import (
    Facts,
    brief,
    compare_on,
    digest,
    encode,
    pipeline_facts,
    require_agreement,
    shape,
)
from oneshape.sharding.loaders.progress import BatchSource, Progress, arrangement_for


class JaxLoader(Progress[dict[str, jax.Array]]):
    """Yields a pipeline's batches as global `jax.Array`s. Each process fills only the rows that its devices hold.

    A loop continues after the last batch that was consumed; once one has run to the end, the next starts again from
    the start of the pipeline. Before its first batch, and after a restore, it raises if the hosts of the mesh
    differ in what `check_hosts_agree` compares. The loader uses no collective.

    If you restore a position that was saved at the very end, the first loop yields nothing, so a finished job that is
    restarted does not train again. An error in the data is raised in the loop, at its own step. `len(loader)` counts
    the steps of the whole run, and is `sys.maxsize` if that has no end.

    Leaving a loop or a `with` block ends the threads and workers, and deletes their files. After workers, four idle
    threads of Grain and Python's resource tracker remain until the process exits.

    Args:
        pipe: The whole pipeline, the same on every host; not a shard of it.
        mesh: The devices, in any order.
        partition_spec: The mesh axes that split the rows and, optionally, those that split the sequence, as in
            `PartitionSpec(("data", "fsdp"), "context")`. An array with no sequence axis is replicated over the second.
        microbatches: For gradient accumulation: a batch of B rows comes as `[microbatches, B / microbatches, ...]`. The
            partition spec leaves that first axis out.
        balance: Deals each step's rows to the devices and microbatches so that all have about as many attention tiles.
            The step keeps its rows, and `row_order` says where each has gone.
        zigzag: Reorders the tokens of each row, so that the devices that share it have equal parts of a causal mask.
            The batch gains `places`, where each token stood.
        prefetch: How many batches to hold ready on the devices. With 0, each is read when it is asked for.
        thread_count: Threads that fill batches, in this process or in each worker. One is enough for text; raise it for
            media or a store in a bucket.
        worker_count: Grain worker processes that fill batches in place of this process, for Python code that holds the
            GIL. Each loop restarts them, which takes seconds, and your script needs an `if __name__ == "__main__":`
            guard.

    Attributes:
        pipe: The pipeline.
        spec: The shape, dtype and sharding of each array, for `jax.jit(step).lower(...)`.
    """

    def __init__(
        self,
        pipe: BatchSource,
        mesh: Mesh,
        partition_spec: PartitionSpec,
        *,
        microbatches: int | None = None,
        balance: bool = False,
        zigzag: bool = False,
        prefetch: int = 2,
        thread_count: int = 1,
        worker_count: int = 0,
    ) -> None:
        if not hasattr(pipe, "select"):
            raise ConfigError(
                f"pipe: found a {type(pipe).__name__}, expected a oneshape.Pipeline. "
                "Make one with Pipeline.from_config or Pipeline.from_source."
            )
        row_count = next(iter(pipe.spec.values())).shape[0]
        if row_count != (batch_size := getattr(pipe, "batch_size", row_count)):
            raise ConfigError(
                f"pipe: found a shard with {row_count} of the batch's {batch_size} rows, expected the whole pipeline. "
                "Leave out shard(): the loader reads from the mesh which rows are this host's."
            )
        self.pipe = pipe
        self.spec = sharded_spec(pipe.spec, mesh, partition_spec, microbatches)
        parts = (_parts(mesh, axes) for axes in _entries(mesh, partition_spec))
        self._arrangement = arrangement_for(row_count, microbatches or 1, *parts, balance=balance, zigzag=zigzag)
        if self._arrangement:
            pipe = pipe._arranged(self._arrangement)
            self.spec = sharded_spec(pipe.spec, mesh, partition_spec, microbatches)
        if not mesh.local_devices:
            raise ConfigError(
                f"mesh: it holds no device of process {jax.process_index()}. Make it from all of jax.devices()."
            )
        self._hosts = sorted({device.process_index for device in mesh.devices.flat})
        self._placement = Placement(self.spec, mesh.local_devices, stacked=microbatches is not None)
        rows = pipe.select(self._placement.rows)
        super().__init__(rows, prefetch=prefetch, thread_count=thread_count, worker_count=worker_count)

    def _batches(self, source: BatchSource, start: int) -> Generator[dict[str, jax.Array], None, None]:
        spec = source.spec
        return self._read(source, start, lambda _, batch: self._placement.put(batch, spec))

    def _compare_hosts(self) -> None:
        compare_hosts(self, self._hosts)


def compare_hosts(pipe_or_loader: BatchSource | JaxLoader, hosts: Sequence[int] = ()) -> None:
    """`check_hosts_agree` among these processes, or all, with no collective and no wait for one that never comes."""
    hosts = hosts or range(jax.process_count())
    if len(hosts) > 1:
        compare_on(_Coordinator(), jax.process_index(), hosts, _facts(pipe_or_loader), "host")


class _Coordinator:
    """The key-value store of JAX's coordination service."""

    def __init__(self) -> None:
        if not jax.distributed.is_initialized():
            raise ConfigError("the job's hosts cannot compare their data. Call jax.distributed.initialize() first.")
        self._client: Any = multihost_utils.distributed.global_state.client

    def write(self, folder: str, name: str, text: str) -> None:
        self._client.key_value_set(f"oneshape/{folder}/{name}", text, allow_overwrite=True)

    def read(self, folder: str, names: Sequence[str]) -> list[str] | None:
        found = {key.rpartition("/")[2]: text for key, text in self._client.key_value_dir_get(f"oneshape/{folder}/")}
        return [found[name] for name in names] if found.keys() >= set(names) else None


def check_hosts_agree(pipe_or_loader: BatchSource | JaxLoader) -> None:
    """Raises on every host unless all have the same data, plan, options, shapes, length and position.

    The error names the hosts that differ, and in what. A loader's mesh and partition spec are compared too. This is
    one collective, so every process must call it. A loader makes the same check by itself, with a limited wait.
    """
    require_agreement(multihost_utils.process_allgather(encode(_facts(pipe_or_loader))), "host")


def _facts(subject: BatchSource | JaxLoader) -> Facts:
    if not isinstance(subject, JaxLoader):
        return pipeline_facts(subject, subject.position(0), len(subject))
    mesh = next(iter(subject.spec.values())).sharding.mesh
    arrays = {key: brief(f"{shape(array)} as {tuple(array.sharding.spec)}") for key, array in subject.spec.items()}
    arrays |= {"mesh": brief(str(dict(mesh.shape))), "device order": digest(mesh.device_ids.tolist())}
    arrays["order"] = brief(str(subject._arrangement or "as planned"))
    return pipeline_facts(subject.pipe, subject.state_dict(), len(subject)) | {"arrays": arrays}


def sharded_spec(
    spec: Mapping[str, ArraySpec], mesh: Mesh, partition_spec: PartitionSpec, microbatches: int | None
) -> dict[str, jax.ShapeDtypeStruct]:
    """The global arrays of a batch. Refuses a batch or a length that the mesh does not divide."""
    row_axes, sequence_axes = _entries(mesh, partition_spec)
    leading = () if microbatches is None else (convert(Positive, microbatches, "microbatches"),)
    arrays = {}
    for key, array in spec.items():
        _require_rows_divide(array.shape[0], mesh, row_axes, math.prod(leading))
        entries = [row_axes]
        if sequence_axes is not None and array.sequence_axis is not None:
            length, parts = array.shape[array.sequence_axis], _parts(mesh, sequence_axes)
            if length % parts:
                raise ConfigError(
                    f"{key!r} has a length of {length}, which does not divide into the {parts} parts of the mesh axis "
                    f"{sequence_axes!r}. Use a length of {_multiples(length, parts)}."
                )
            entries += [None] * (array.sequence_axis - 1) + [sequence_axes]
        arrays[key] = jax.ShapeDtypeStruct(
            (*leading, array.shape[0] // math.prod(leading), *array.shape[1:]),
            jax.dtypes.canonicalize_dtype(array.dtype),
            sharding=NamedSharding(mesh, PartitionSpec(*[None] * len(leading), *entries)),
        )
    return arrays


class Placement:
    """One host's part of each batch: the `rows` that it fills, and the piece of them that each of its devices gets.

    With 2 microbatches of 6 rows, and devices that hold rows 4:6, 0:2 and 4:6 again:

        global batch   0  1  2  3  4  5  |  6  7  8  9 10 11
        rows           0  1        4  5  |  6  7       10 11
        piece of 4:6               2  3  |              2  3

    Args:
        spec: The global arrays, from `sharded_spec`.
        devices: The host's devices in the mesh.
        stacked: Whether the arrays have a leading axis of microbatches.
    """

    def __init__(self, spec: Mapping[str, jax.ShapeDtypeStruct], devices: Sequence[Any], *, stacked: bool) -> None:
        self._spec = spec
        axis = int(stacked)
        indices = {}
        for key, array in spec.items():
            everywhere = array.sharding.devices_indices_map(array.shape)
            indices[key] = [everywhere[device] for device in devices]
        # Rows are split in the same way in every array, so any one of them will do.
        key = next(iter(spec))
        leading, size = spec[key].shape[:axis], spec[key].shape[axis]
        held = np.unique(np.concatenate([np.arange(size)[index[axis]] for index in indices[key]]))
        self.rows = (np.arange(math.prod(leading))[:, None] * size + held).ravel()
        self._indices = indices
        self._shapes = {key: (*leading, len(held), *array.shape[axis + 1 :]) for key, array in spec.items()}

        def piece(index: tuple[slice, ...]) -> tuple[slice, ...]:
            start, stop = np.searchsorted(held, index[axis].indices(size)[:2]).tolist()
            return (*index[:axis], slice(start, stop), *index[axis + 1 :])

        self._pieces = {key: list(map(piece, indices[key])) for key in spec}

    def split(self, batch: Batch) -> dict[str, list[np.ndarray]]:
        """From a batch of the host's rows, each device's piece of each array."""
        pieces = {}
        for key, own_shape in self._shapes.items():
            array = _narrowed(key, batch[key], self._spec[key].dtype).reshape(own_shape)
            pieces[key] = [array[index] for index in self._pieces[key]]
        return pieces

    def put(self, batch: Batch, expected: Mapping[str, ArraySpec]) -> dict[str, jax.Array]:
        """The global arrays, from a batch of the host's rows. No other host takes part."""
        if mismatch := spec_mismatch(batch, expected):
            raise DataError(f"a batch departs from its spec: {mismatch}. Make the collator fill what it declares.")
        return {key: self._global_array(key, pieces) for key, pieces in self.split(batch).items()}

    def _global_array(self, key: str, pieces: list[np.ndarray]) -> jax.Array:
        # JAX sends a callback's pieces in one call, in a fraction of the time of a `device_put` for each.
        spec, indices = self._spec[key], self._indices[key]
        return jax.make_array_from_callback(spec.shape, spec.sharding, lambda index: pieces[indices.index(index)])


def _narrowed(key: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array in JAX's dtype, which has 32 bits unless `jax_enable_x64` is set."""
    if array.dtype == dtype:
        return array
    narrow = array.astype(dtype)
    if array.dtype.kind in "iu" and not np.array_equal(narrow, array):
        raise DataError(f"{key!r} holds {array[narrow != array][0]}, which does not fit {dtype}. Set jax_enable_x64.")
    return narrow


def _entries(mesh: Mesh, partition_spec: PartitionSpec) -> tuple[Any, Any]:
    """The mesh axes that split the rows, and those that split the sequence."""
    if not isinstance(mesh, Mesh):
        raise ConfigError(f"mesh: found {mesh!r}, expected a jax.sharding.Mesh of devices, as jax.make_mesh gives.")
    if not isinstance(partition_spec, PartitionSpec) or any(entry is not None for entry in partition_spec[2:]):
        raise ConfigError(
            f"partition_spec: found {partition_spec!r}, expected PartitionSpec(rows) or PartitionSpec(rows, sequence), "
            "such as PartitionSpec('data'). Leave out the axis of microbatches."
        )
    rows, sequence, *_ = *partition_spec, None, None
    names = [*_names(rows), *_names(sequence)]
    for name in names:
        if name not in mesh.axis_names:
            raise ConfigError(f"partition_spec: the mesh has no axis {name!r}. {suggest(name, mesh.axis_names)}")
        if names.count(name) > 1:
            raise ConfigError(f"partition_spec: found the mesh axis {name!r} twice. Name each axis once.")
    return rows, sequence


def _require_rows_divide(batch_size: int, mesh: Mesh, axes: Any, microbatches: int) -> None:
    parts = _parts(mesh, axes)
    if batch_size % (parts * microbatches):
        stacks = f"{microbatches} microbatches, each in " if microbatches > 1 else ""
        raise ConfigError(
            f"batch_size: found {batch_size} rows, which do not divide into {stacks}the {parts} parts of the mesh axis "
            f"{axes!r}. Use a batch_size of {_multiples(batch_size, parts * microbatches)}."
        )


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _parts(mesh: Mesh, entry: Any) -> int:
    return math.prod(mesh.shape[name] for name in _names(entry))


def _multiples(size: int, unit: int) -> str:
    below = size // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)
