"""The loader for JAX."""

from collections.abc import Generator, Sequence
from typing import Any

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from oneshape.core.errors import ConfigError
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
from oneshape.sharding.loaders.jax_placement import Placement, sharded_spec
from oneshape.sharding.loaders.progress import BatchSource, Progress


class JaxLoader(Progress[dict[str, jax.Array]]):
    """Yields a pipeline's batches as global `jax.Array`s. Each process fills only the rows that its devices hold.

    A loop continues after the last batch that was consumed; once one has run to the end, the next starts again from
    the start of the pipeline. Before its first batch, and after a restore, it raises if the hosts of the mesh
    differ in what `check_hosts_agree` compares. The loader uses no collective.

    Args:
        pipe: The whole pipeline, the same on every host; not a shard of it.
        mesh: The devices, in any order.
        partition_spec: The mesh axes that split the rows and, optionally, those that split the sequence, as in
            `PartitionSpec(("data", "fsdp"), "context")`. An array with no sequence axis is replicated over the second.
        microbatches: For gradient accumulation: a batch of B rows comes as `[microbatches, B / microbatches, ...]`.
            The partition spec leaves that first axis out.
        prefetch: How many batches to hold ready on the devices. With 0, each is read when it is asked for.
        thread_count: Threads that fill batches, in this process or in each worker.
        worker_count: Grain worker processes that fill batches in place of this process.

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
    return pipeline_facts(subject.pipe, subject.state_dict(), len(subject)) | {"arrays": arrays}
