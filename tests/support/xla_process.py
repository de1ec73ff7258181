"""Runs a test in a process with a fresh torch_xla runtime, in which JAX cannot start a backend.

Importing torch_xla costs seconds and starts nothing, so one process imports it, and each test runs in a fork of that.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import pytest


def in_xla_process(devices=1, fresh=False):
    """With `fresh`, the fork is of a process in which no other test's module has been imported."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            call_in_xla_process(test, devices, fresh, **arguments)

        return pytest.mark.xla(run)

    return decorate


def call_in_xla_process(function, devices=1, fresh=False, **arguments):
    with _parent.__wrapped__() if fresh else nullcontext(_parent()) as parent:
        result, failure = parent.submit(_in_fork, function.__module__, function.__name__, devices, arguments).result()
    if failure:
        pytest.fail(failure, pytrace=False)
    return result


def in_forks(function, argument_lists):
    """The results of calls that run at the same time, each in a fork of its own."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("fork")) for _ in argument_lists]
    futures = [pool.submit(function, *arguments) for pool, arguments in zip(pools, argument_lists, strict=True)]
    try:
        return [future.result() for future in futures]
    finally:
        for pool in pools:
            pool.shutdown()


@functools.cache
def _parent():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_import_all)


def _import_all():
    os.environ |= {"JAX_PLATFORMS": "forbidden", "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    # This compiles the tests' tiny models ten times as fast.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    import torch_xla.distributed.parallel_loader  # noqa: F401

    from oneshape import Pipeline, collators

    # Numba's kernels are loaded once too.
    Pipeline.from_source([{"input_ids": [1, 2]}], collators.get("causal_lm", length=4), batch_size=1)[0]


def _in_fork(module, name, devices, arguments):
    importlib.import_module(module)
    return in_forks(_run, [(module, name, devices, arguments)])[0]


def _run(module, name, devices, arguments):
    import jax

    signal.alarm(300)  # A deadlock ends the test.
    os.environ["CPU_NUM_DEVICES"] = str(devices)
    try:
        result = inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
        # JAX refuses this once it has a backend.
        jax.config.update("jax_num_cpu_devices", 3)
    except BaseException:
        return None, traceback.format_exc()
    return result, None
