"""The loader for JAX."""

from collections.abc import Generator
from functools import partial

import jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from oneshape.core.errors import ConfigError
from oneshape.sharding.loaders.agreement import Facts, brief, digest, encode, pipeline_facts, require_agreement, shape
from oneshape.sharding.loaders.jax_placement import Placement, sharded_spec
from oneshape.sharding.loaders.progress import BatchSource, Progress


class JaxLoader(Progress[dict[str, jax.Array]]):
    """Yields a pipeline's batches as global `jax.Array`s. Each process fills only the rows that its devices hold.

    A loop continues after the last batch that was consumed; once one has run to the end, the next starts again from
    the start of the pipeline. The loader uses no collective.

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
        self._placement = Placement(self.spec, mesh.local_devices, stacked=microbatches is not None)
        rows = pipe.select(self._placement.rows)
        super().__init__(rows, prefetch=prefetch, thread_count=thread_count, worker_count=worker_count)

    def _batches(self, source: BatchSource, start: int) -> Generator[dict[str, jax.Array], None, None]:
        return self._read(source, start, partial(self._placement.put, expected=source.spec))


def check_hosts_agree(pipe_or_loader: BatchSource | JaxLoader) -> None:
    """Raises on every host unless all have the same data, plan, options, shapes, length and position.

    The error names the hosts that differ, and in what. A loader's mesh and partition spec are compared too. This is
    one collective, so every process must call it; the best place is after a checkpoint has been restored.
    """
    require_agreement(multihost_utils.process_allgather(encode(_facts(pipe_or_loader))), "host")


def _facts(subject: BatchSource | JaxLoader) -> Facts:
    if not isinstance(subject, JaxLoader):
        return pipeline_facts(subject, subject.position(0), len(subject))
    mesh = next(iter(subject.spec.values())).sharding.mesh
    arrays = {key: brief(f"{shape(array)} as {tuple(array.sharding.spec)}") for key, array in subject.spec.items()}
    arrays |= {"mesh": brief(str(dict(mesh.shape))), "device order": digest(mesh.device_ids.tolist())}
    return pipeline_facts(subject.pipe, subject.state_dict(), len(subject)) | {"arrays": arrays}
