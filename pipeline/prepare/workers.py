"""Runs the shards of a store on this machine's cores."""

import os
import pickle
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import cloudpickle
import loky

from oneshape.core.errors import StoreError
from oneshape.fs.folder import Folder
from oneshape.prepare.job import Outcome, Task
from oneshape.store.shard import temporary_bytes

_WORTH_PROCESSES = 8 * 2**20
"""Below this many bytes, starting processes costs more than it saves; the tokenizer's own threads use the cores."""
_ENOUGH_TO_JUDGE = 8
"""Once so many shards are finished, the largest of them stands for those to come."""

WORKER_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "JAX_PLATFORMS": "cpu",
    **dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), "1"),
}
"""A worker keeps to one core, and leaves the accelerators alone."""


class Job(Protocol):
    """What is the same for all tasks, such as a `ShardJob`. It is sent to each process once."""

    @property
    def folder(self) -> Folder:
        """What every process must see."""

    def __call__(self, task: Any, /) -> Any: ...


class Pool(NamedTuple):
    """Somewhere that tasks run: `submit` starts one, and up to `width` are started ahead, on so many `hosts`."""

    submit: Callable[[Any], Future[Any]]
    width: int
    hosts: int = 1


Workers = Callable[[Job, int], AbstractContextManager[Pool]]
"""Opens a pool for a job and its bytes of input."""


@contextmanager
def local_workers(job: Job, input_bytes: int, count: int | None = None) -> Iterator[Pool]:
    """`count` processes, by default one a core. With one, the work is done in this process."""
    count = count or (loky.cpu_count() if input_bytes > _WORTH_PROCESSES else 1)
    if count == 1:
        yield Pool(lambda task: _done(job(task)), 1)
        return
    # A process that imported oneshape before it had read all that is sent to it would keep the next from starting.
    start = cloudpickle.dumps(_Start(job, os.getpid()))
    # Unlike multiprocessing, loky neither forks a process that may hold a device, nor runs the user's script again.
    processes = loky.ProcessPoolExecutor(count, initializer=pickle.loads, initargs=(start,), env=WORKER_ENVIRONMENT)
    try:
        yield Pool(lambda task: processes.submit(_run, task), 2 * count)
    except loky.BrokenProcessPool as error:
        raise StoreError(
            "a process that prepares the store died, perhaps for lack of memory. Prepare again, with fewer --workers; "
            "finished shards are kept."
        ) from error
    finally:
        processes.shutdown(kill_workers=True)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def in_order(pool: Pool, tasks: Iterable[Task], guess: int = 1) -> Iterator[tuple[int, Outcome]]:
    """Each task's bytes and outcome. Few are under way, which bounds memory, and a slow one holds up no other.

    Nor are there more than fit into half of the free space for temporary files. `guess` is the bytes that one needs.
    """
    started: deque[tuple[int, Future[Outcome]]] = deque()
    running: set[Future[Outcome]] = set()
    finished, largest, failed = 0, 1, False

    def width() -> int:
        need = largest if finished >= _ENOUGH_TO_JUDGE else max(largest, guess)
        # Small shards need no temporary folder, and a large one says so if there is none.
        with suppress(OSError):
            return min(pool.width, pool.hosts * max(1, shutil.disk_usage(tempfile.gettempdir()).free // 2 // need))
        return pool.width

    for task in tasks:
        size = task.stream[1].size if task.stream else sum(chunk.size for *_, chunk in task.chunks)
        started.append((size, future := pool.submit(task)))
        running.add(future)
        while not failed and len(running) >= width():
            done, running = wait(running, return_when=FIRST_COMPLETED)
            if not (failed := any(each.exception() or each.result().failed for each in done)):
                needs = [temporary_bytes(shard) for each in done for shard in each.result().shards]
                finished, largest = finished + len(needs), max([largest, *needs])
        if failed:
            break
        while started and started[0][1].done():
            size, future = started.popleft()
            yield size, future.result()
    for size, future in started:
        yield size, future.result()


_job: Job


class _Start(NamedTuple):
    """Unpickling this readies a worker."""

    job: Job
    parent: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _start, (self.job, self.parent)


def _start(job: Job, parent: int) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    global _job
    _job = job
    # A worker whose parent was killed would otherwise live on for ever.
    threading.Thread(target=follow_parent, daemon=True).start()


def _run(task: Any) -> Any:
    return _job(task)
