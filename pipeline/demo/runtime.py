"""What every demo needs of JAX: a mesh of several devices, and JAX's own count of compilations."""

import functools
from contextlib import suppress
from typing import Self

import jax
from jax.sharding import AxisType, Mesh

_VIRTUAL_DEVICES = 4
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def data_mesh() -> Mesh:
    """A mesh with the one axis `data`, over all accelerators, or over virtual CPU devices where there are none."""
    if jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        # Once JAX has started, its devices are fixed.
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", _VIRTUAL_DEVICES)
    return jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))


class Compilations:
    """Counts every program that JAX compiles within a `with` block, however small, in `count`."""

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> Self:
        _counters().append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _counters().remove(self)


@functools.cache
def _counters() -> list[Compilations]:
    """The counters that are running. One listener serves them all, because jax 0.7 cannot remove a listener."""
    running: list[Compilations] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event == _COMPILE_EVENT:
            for counter in running:
                counter.count += 1

    jax.monitoring.register_event_duration_secs_listener(listen)
    return running
