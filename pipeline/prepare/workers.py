"""Runs the shards of a store on this machine's cores."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import loky

from oneshape.collators.errors import StoreError
from oneshape.prepare.job import ShardJob, Task

_WORTH_PROCESSES = 8 * 2**20
"""Below this many bytes, starting processes costs more than it saves; the tokenizer's own threads use the cores."""

WORKER_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
"""A worker keeps to one core, and leaves the accelerators alone."""


class Pool(NamedTuple):
    """Somewhere that tasks run: `submit` starts one, and up to `width` are started ahead."""

    submit: Callable[[Task], Future[dict[str, Any]]]
    width: int


Workers = Callable[[ShardJob, int], AbstractContextManager[Pool]]
"""Opens a pool for a job and its bytes of input."""


@contextmanager
def local_workers(job: ShardJob, input_bytes: int, count: int | None = None) -> Iterator[Pool]:
    """`count` processes, by default one a core. With one, the work is done in this process."""
    count = count or (loky.cpu_count() if input_bytes > _WORTH_PROCESSES else 1)
    if count == 1:
        yield Pool(lambda task: _done(job(task)), 1)
        return
    # Unlike multiprocessing, loky neither forks a process that may hold a device, nor runs the user's script again.
    processes = loky.ProcessPoolExecutor(count, initializer=_start, initargs=(job, os.getpid()), env=WORKER_ENVIRONMENT)
    try:
        yield Pool(lambda task: processes.submit(_run, task), 2 * count)
    except loky.BrokenProcessPool as error:
        raise StoreError(
            "a process that prepares the store died, perhaps for lack of memory. Prepare again, with fewer --workers; "
            "finished shards are kept."
        ) from error
    finally:
        processes.shutdown(kill_workers=True)


def _done(result: dict[str, Any]) -> Future[dict[str, Any]]:
    future: Future[dict[str, Any]] = Future()
    future.set_result(result)
    return future


def in_order(pool: Pool, tasks: Iterable[Task]) -> Iterator[tuple[Task, dict[str, Any]]]:
    """Each task with its result. Only a few are under way at a time, which bounds memory."""
    running: deque[tuple[Task, Future[dict[str, Any]]]] = deque()
    for task in tasks:
        running.append((task, pool.submit(task)))
        if len(running) >= pool.width:
            first, future = running.popleft()
            yield first, future.result()
    for task, future in running:
        yield task, future.result()


_job: ShardJob


def _start(job: ShardJob, parent: int) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    global _job
    _job = job
    # A worker whose parent was killed would otherwise live on for ever.
    threading.Thread(target=follow_parent, daemon=True).start()


def _run(task: Task) -> dict[str, Any]:
    return _job(task)
