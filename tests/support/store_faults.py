"""Prepares in forked processes that are killed, run out of room or start together. Forking spares each the imports."""

import itertools
import json
import os
import resource
import signal
import sys
from pathlib import Path

from store_support import SHARD_BYTES, prepare_both

from oneshape.core.errors import StoreError
from oneshape.prepare import stores


def fork(function, *arguments):
    if child := os.fork():
        return child
    try:
        function(*arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def status(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def before_each_file(action):
    """A file counts as written once it has its name, so these are all the states that a killed run can leave."""
    sys.addaudithook(lambda event, arguments: event == "os.rename" and "/stores/" in arguments[1] and action(arguments))


def killed(folder, point):
    count = itertools.count()
    before_each_file(lambda _: next(count) == point and os.kill(os.getpid(), signal.SIGKILL))
    prepare_both(folder, folder / f"killed-{point}")


def full(folder, room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        prepare_both(folder, folder / f"full-{room}")
    except StoreError as error:
        print(json.dumps({"room": room, "error": str(error)}), flush=True)


def together(folder, gate, opener):
    written = []
    before_each_file(lambda arguments: written.append(os.path.relpath(arguments[1], folder / "together")))
    os.close(opener)
    os.read(gate, 1)
    pipe, _ = prepare_both(folder, folder / "together")
    for name in written:
        os.write(1, f"{json.dumps({'wrote': name})}\n".encode())
    os.write(1, f"{json.dumps({'batch': pipe[1]['input_ids'].sum().item()})}\n".encode())


def main(folder):
    stores.SMALLEST_SHARD = SHARD_BYTES
    prepare_both(folder, folder / "unbroken")
    point = 0
    while (outcome := status(fork(killed, folder, point))) == -signal.SIGKILL:
        point += 1
    outcomes = [outcome] + [status(fork(full, folder, room)) for room in (0, 100, 200, 500, 1000, 1500, 3000, 70_000)]
    gate, opener = os.pipe()
    hosts = [fork(together, folder, gate, opener) for _ in range(4)]
    os.close(opener)
    sys.exit(any(outcomes + [status(host) for host in hosts]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
