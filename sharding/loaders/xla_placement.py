"""Which rows of a batch this process fills, and how they are moved to its torch devices."""

import math
import traceback
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from oneshape.core.errors import ConfigError, suggest
from oneshape.core.spec import ArraySpec, Batch

Axes = str | int | tuple[str | int, ...] | None
Tensors = dict[str, torch.Tensor]


def rows_each(batch_size: int, count: int, takers: str) -> int:
    """An equal share of a batch's rows."""
    if batch_size % count:
        raise ConfigError(
            f"a batch of {batch_size} rows does not divide among {count} {takers}. "
            f"Set batch_size to a multiple of {count}, such as {-(-batch_size // count) * count}."
        )
    return batch_size // count


def replica_rows(batch_size: int, num_replicas: int, rank: int) -> range:
    """A replica's block of each batch."""
    rows = rows_each(batch_size, num_replicas, "replicas")
    return range(rank * rows, (rank + 1) * rows)


def host_rows(device_rows: Sequence[Sequence[int]]) -> list[int]:
    """The rows of a host's devices, each once, in the order of the devices: torch_xla deals a minibatch out so."""
    return list(dict.fromkeys(row for rows in device_rows for row in rows))


def widen(batch: Batch, rows: Sequence[int], spec: Mapping[str, ArraySpec]) -> Batch:
    """A host's rows at their places in arrays of the global shape. Other hosts' rows are never sent, so stay empty."""
    whole = {key: np.zeros(array.shape, array.dtype) for key, array in spec.items()}
    for key, array in batch.items():
        whole[key][list(rows)] = array
    return whole


def mesh_axes(
    names: Sequence[str] | None, shape: Sequence[int], partition_spec: Sequence[Axes] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The numbers of the mesh axes that split the rows, and of those that split the tokens."""
    names, numbers = list(names or ()), range(len(shape))
    if partition_spec is None:
        if len(long_axes := [axis for axis in numbers if shape[axis] > 1]) > 1:
            raise ConfigError(
                f"the mesh has several axes, {dict(zip(names or numbers, shape, strict=True))}. "
                "Say which of them split the rows, such as partition_spec=('data',)."
            )
        partition_spec = long_axes or [0]
    if not isinstance(partition_spec, tuple | list) or len(partition_spec) not in (1, 2):
        raise ConfigError(
            f"partition_spec: found {partition_spec!r}, expected the mesh axes for the rows and, optionally, "
            "for the tokens, such as ('data',) or (('data', 'fsdp'), 'sequence')."
        )

    def number(axis: str | int) -> int:
        if axis not in names and axis not in numbers:
            raise ConfigError(
                f"partition_spec: the mesh has no axis {axis!r}. {suggest(axis, names or map(str, numbers))}"
            )
        return names.index(axis) if isinstance(axis, str) else axis

    rows, tokens = (
        tuple(map(number, () if axes is None else axes if isinstance(axes, tuple | list) else (axes,)))
        for axes in (*partition_spec, None)[:2]
    )
    if len({*rows, *tokens}) < len(rows) + len(tokens):
        raise ConfigError(f"partition_spec: {partition_spec!r} names a mesh axis twice. Use each at most once.")
    return rows, tokens


class Spmd:
    """A batch's layout on an SPMD mesh.

    Args:
        mesh: By default the global mesh, or else one axis over all devices.
        partition_spec: The mesh axes that split the rows and, optionally, those that split the tokens of a row.
    """

    def __init__(self, mesh: Any, partition_spec: Sequence[Axes] | None) -> None:
        import torch_xla.distributed.spmd as xs

        self.mesh = mesh or xs.get_global_mesh() or xs.get_1d_mesh("data")
        rows, tokens = mesh_axes(self.mesh.axis_names, self.mesh.mesh_shape, partition_spec)
        self._row_axes, self._token_axes = rows or None, tokens or None
        self.row_shards, self.token_shards = (
            math.prod(self.mesh.mesh_shape[axis] for axis in axes) for axes in (rows, tokens)
        )
        # torch_xla takes per-host minibatches only where every device has rows of its own.
        self.minibatch = self.row_shards == self.mesh.size()

    def device_rows(self, batch_size: int, device: torch.device) -> list[list[int]]:
        """The rows that each of this host's devices holds. The runtime is asked, by sending it the rows' numbers."""
        import torch_xla.core.xla_model as xm
        import torch_xla.distributed.spmd as xs

        rows_each(batch_size, self.row_shards, "shards of the mesh")
        numbers = torch.arange(batch_size, dtype=torch.int32)
        if self.row_shards == 1:
            return [numbers.tolist()]
        [sent] = xm.send_cpu_data_to_device(numbers, device, self._spec((self._row_axes,), minibatch=False))
        return [shard.data.tolist() for shard in xs.XLAShardedTensor(sent).local_shards]

    def sharding(self, key: str, shape: Sequence[int], sequence_axis: int | None = None) -> Any:
        """The ShardingSpec of one array. Each needs its own: torch_xla silently ignores a spec of another rank."""
        if self.mesh.size() == 1:
            return None
        axes = [self._row_axes if axis == 0 else None for axis in range(len(shape))]
        if sequence_axis is not None:
            if shape[sequence_axis] % self.token_shards:
                raise ConfigError(
                    f"{key!r} has {shape[sequence_axis]} tokens a row, which do not divide among {self.token_shards} "
                    f"shards of the mesh. Make the length a multiple of {self.token_shards}."
                )
            axes[sequence_axis] = self._token_axes
        return self._spec(tuple(axes), minibatch=self.minibatch and bool(axes))

    def _spec(self, axes: tuple[Axes, ...], *, minibatch: bool) -> Any:
        import torch_xla.distributed.spmd as xs

        spec = xs.ShardingSpec(self.mesh, axes, minibatch=minibatch)
        if axes and None not in axes:
            # ShardingSpec then forgets to replicate over the mesh's other axes, and fails on `row_mask` as soon as
            # there is a model axis. This is how mark_sharding works out the same four fields.
            fields = self.mesh._get_op_sharding_args(axes)
            spec._tile_assignment, spec._group_assignment, spec._replication_groups, spec._sharding_type = fields
        return spec


def to_device(
    batches: Generator[Tensors, None, None], device: torch.device, sharding: Mapping[str, Any] | None, prefetch: int
) -> Generator[Tensors, None, None]:
    """The batches on the device. On XLA, asking for one ends the step before it, as MpDeviceLoader does.

    torch_xla's MpDeviceLoader is run so that it loses no error and leaves no thread.

    Args:
        batches: Closed when this generator ends. On XLA they are read in MpDeviceLoader's thread.
        device: Any device.
        sharding: Under SPMD, a dict with the ShardingSpec of each key. It is read only once there is a batch.
        prefetch: How many batches to hold ready on an XLA device.
    """
    errors: list[BaseException] = []

    def guarded() -> Iterator[Tensors]:
        # MpDeviceLoader takes an error in its thread for the end of the epoch.
        try:
            yield from batches
        except BaseException as error:
            errors.append(error)

    running = ExitStack()
    running.callback(batches.close)
    # A finalizer also runs at exit, while modules are still whole. Later, stopping the threads would fail, and one
    # that is inside torch would abort the process.
    stop = weakref.finalize(guarded, running.close)
    try:
        if device.type == "xla":
            from torch_xla.distributed.parallel_loader import MpDeviceLoader

            # It waits for a device queue's worth of batches before it sends any, so that queue is kept short.
            loader = MpDeviceLoader(
                guarded(), device, input_sharding=sharding, loader_prefetch_size=1, device_prefetch_size=prefetch
            )
            on_device = iter(loader)
            running.callback(loader._parallel_loader.close)  # The only handle on the threads.
            yield from on_device
        else:
            for batch in guarded():
                yield {key: tensor.to(device) for key, tensor in batch.items()}
    finally:
        stop()
    if errors:
        # The frames hold the DataLoader's iterator, whose workers would live as long as the error does.
        traceback.clear_frames(errors[0].__traceback__)
        raise errors.pop()
