"""The start-up check that all hosts are about to read the same batches."""

from jax.experimental import multihost_utils

from oneshape.sharding.agreement import Facts, brief, digest, encode, pipeline_facts, require_agreement, shape
from oneshape.sharding.jax.loader import JaxLoader
from oneshape.sharding.protocol import BatchSource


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
