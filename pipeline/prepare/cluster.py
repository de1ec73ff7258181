"""Runs the shards of a store on a Ray cluster. A shard is the same wherever it is made, so Ray may try one again."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oneshape.core.errors import ConfigError, OneshapeError, StoreError
from oneshape.prepare.workers import WORKER_ENVIRONMENT, Job, Pool

try:
    import ray
except ImportError:
    raise ConfigError("--ray needs Ray, which is not installed. Run `pip install 'oneshape[ray]'`.") from None

_RETRIES = 8
_LEAST_WIDTH = 16
"""A cluster that scales itself grows only if tasks are waiting."""


@contextmanager
def ray_workers(job: Job, input_bytes: int, address: str) -> Iterator[Pool]:
    """The cluster at `address`. Its nodes need oneshape, and must see the inputs and the cache where this one does."""
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"--ray: cannot join a cluster at {address}: {str(error).rstrip('.')}. "
            "Give the address that `ray start --head` printed, or `auto` on one of its nodes."
        ) from None
    try:
        # Within a list, a reference is passed as it is, so that a worker unpickles the tokenizer only once.
        shared = [ray.put(job)]
        encode = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(encode_shard)
        width = max(_LEAST_WIDTH, 2 * int(ray.cluster_resources().get("CPU", 0)))
        yield Pool(lambda task: encode.remote(shared, task).future(), width, sum(node["Alive"] for node in ray.nodes()))
    except ray.exceptions.RayError as error:
        # Ray would bury the message in a traceback.
        if isinstance(cause := getattr(error, "cause", None), OneshapeError):
            raise cause from None
        raise StoreError(
            "the Ray cluster could not finish a shard. Check that every node has this version of oneshape and enough "
            f"memory, and prepare again; finished shards are kept. Ray says: {error}"
        ) from error
    finally:
        ray.shutdown()


_jobs: dict[Any, Job] = {}


def encode_shard(shared: list[Any], task: Any) -> Any:
    """Runs on a node."""
    if shared[0] not in _jobs:
        os.environ.update(WORKER_ENVIRONMENT)
        _jobs[shared[0]] = ray.get(shared[0])
    job = _jobs[shared[0]]
    if not job.folder.remote and not os.path.isdir(job.folder.path):
        raise ConfigError(
            f"cache: a node of the cluster does not see {job.folder.path}. "
            "Set `cache` to a disk that all nodes mount, or to a URL such as gs://bucket/cache."
        )
    return job(task)
