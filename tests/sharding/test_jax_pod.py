"""Four JAX processes on loopback train, are killed, and resume on two."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import jax
import jax_host
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax_support import pipeline, plain

from oneshape.sharding.jax import JaxLoader
from oneshape.sharding.loaders import agreement


def run_until_killed(folder, hosts):
    """Each host's report. A host waits in its training loop once it has reported, and gets SIGKILL there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    logs = [folder / f"host-{index}-of-{hosts}.log" for index in range(hosts)]
    children = []

    def kill_all():
        for child in children:
            child.send_signal(signal.SIGKILL)

    with ExitStack() as stack:
        for index, log in enumerate(logs):
            child = subprocess.Popen(
                [sys.executable, jax_host.__file__, *map(str, (folder / "checkpoints", port, hosts, index))],
                env=env | {"JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(log.open("w")),
            )
            children.append(stack.enter_context(child))
            stack.callback(kill_all)
        watchdog = threading.Timer(300, kill_all)
        watchdog.start()
        stack.callback(watchdog.cancel)
        # Gloo writes to standard output too.
        reports = [next((line for line in child.stdout if line.startswith(b"{")), None) for child in children]
    assert all(reports), "\n".join(log.read_text() for log in logs)
    assert [child.returncode for child in children] == [-signal.SIGKILL] * hosts
    return [json.loads(report) for report in reports]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    return {hosts: run_until_killed(folder, hosts) for hosts in (4, 2)}


@pytest.fixture(scope="module")
def unbroken():
    mesh = Mesh(jax.devices()[:1], ("data",))
    loader = JaxLoader(pipeline(jax_host.EXAMPLES, epochs=2, epoch_end="pad"), mesh, P("data"))
    model, step, results = jax_host.start(mesh), jax_host.make_step(mesh), {}
    for batch in loader:
        model, loss, _ = step(model, batch, loader.loss_tokens)
        results[str(loader.step)] = {"loss": pytest.approx(float(loss), rel=1e-5), "batch": plain([batch])[0]}
    # Otherwise a model that was not restored would pass.
    assert results["8"]["loss"].expected < 0.9 * results["1"]["loss"].expected
    return results


@pytest.mark.parametrize(("hosts", "steps"), [(4, "12345"), (2, "45678")])
def test_batches_and_losses_are_those_of_an_unbroken_run(runs, unbroken, hosts, steps):
    for report in runs[hosts]:
        assert report["steps"] == {step: unbroken[step] for step in steps}


def test_every_process_compiles_once(runs):
    assert [report["compilations"] for report in runs[4] + runs[2]] == [1] * 6


def test_a_host_reads_only_the_examples_of_its_own_rows(runs, unbroken):
    ids = np.array([unbroken[step]["batch"]["input_ids"] for step in "45678"])
    for report, rows in zip(runs[2], (ids[:, 4:], ids[:, :4]), strict=True):
        assert {index + 1 for index in report["read"]} == set(rows.flat) - {0}


def test_evaluation_on_fewer_examples_than_hosts(runs):
    assert [report["evaluated"] for report in runs[4]] == [[2]] * 4


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("other seed", "seed: 1 on host 2; 0 on hosts 0, 1, 3"),
        ("other data", "steps: 2 on host 0; 4 on hosts 1, 2, 3"),
        ("other step", "current step: 0 on hosts 0, 2; 1 on hosts 1, 3"),
        ("loader at another step", "current step: 0 on hosts 0, 2; 1 on hosts 1, 3"),
        ("loader of other data", "on host 3; "),
    ],
)
def test_every_host_is_told_which_hosts_differ_and_in_what(runs, case, line):
    for report in runs[4]:
        assert line in report[case]


def test_a_mixture_too_large_to_spell_out_is_still_compared():
    def sent(last):
        sources = {f"source {number} data": f"{number:032}" for number in range(999)} | {"last": last}
        return json.loads(agreement.encode({"run": {"steps": "7"}, "sources": sources}).tobytes())

    hosts = dict.fromkeys(range(1024), sent("a"))
    assert not agreement._differences(hosts)
    (line,) = agreement._differences(hosts | {700: sent("b")})
    assert line.startswith("sources: ")
    assert "on host 700; " in line
    assert line.endswith("on hosts 0, 1, 2, 3, 4, 5, 6, 7 and 1015 more")
