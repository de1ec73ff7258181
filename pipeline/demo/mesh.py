"""The mesh that every demo trains on."""

from contextlib import suppress

import jax
from jax.sharding import Mesh

_VIRTUAL_DEVICES = 4


def data_mesh() -> Mesh:
    """A mesh with the one axis `data`, over all accelerators, or over virtual CPU devices where there are none."""
    if jax.config.jax_num_cpu_devices < 0:  # type: ignore[attr-defined]
        # Once JAX has started, its devices are fixed.
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", _VIRTUAL_DEVICES)
    # jax.make_mesh would raise on several TPU slices.
    return Mesh(jax.devices(), ("data",))
