"""Which rows are whose, for every host of a mesh, in one process. Run as a script, it checks the large meshes."""

import os
import subprocess
import sys

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from oneshape.collators import ArraySpec
from oneshape.sharding.loaders.jax_loader import Placement, sharded_spec

AXES = ("data", "fsdp", "context", "model")


def check_every_host(hosts, mesh, partition_spec, batch_size, microbatches):
    """Each device must get what JAX says it holds, from a host that fills no other row. Gives each row's fillers."""
    tokens = np.arange(batch_size * 8, dtype=np.int32).reshape(batch_size, 8)
    batch = {"weight": np.arange(batch_size, dtype=np.int32), "tokens": tokens}
    arrays = {"weight": ArraySpec((batch_size,), np.int32), "tokens": ArraySpec(tokens.shape, "i4", sequence_axis=1)}
    spec = sharded_spec(arrays, mesh, partition_spec, microbatches)
    fillers = np.zeros(batch_size, int)
    for devices in hosts:
        placement = Placement(spec, devices, stacked=microbatches is not None)
        pieces = placement.split({key: array[placement.rows] for key, array in batch.items()})
        for key, array in spec.items():
            indices = array.sharding.devices_indices_map(array.shape)
            for device, piece in zip(devices, pieces[key], strict=True):
                assert np.array_equal(piece, batch[key].reshape(array.shape)[indices[device]])
        assert placement.rows.tolist() == np.unique(pieces["weight"]).tolist()
        fillers[placement.rows] += 1
    assert fillers.min() >= 1
    return fillers


@given(st.data())
def test_any_mesh_of_eight_devices(data):
    doubled = data.draw(st.lists(st.sampled_from(AXES), min_size=3, max_size=3))
    devices = np.array(data.draw(st.permutations(jax.devices())))
    mesh = Mesh(devices.reshape([2 ** doubled.count(axis) for axis in AXES]), AXES)
    axes = data.draw(st.permutations(AXES))
    middle, end = sorted(data.draw(st.tuples(st.integers(0, 4), st.integers(0, 4))))
    partition_spec = P(tuple(axes[:middle]) or None, tuple(axes[middle:end]) or None)
    hosts = np.array(jax.devices()).reshape(data.draw(st.sampled_from([1, 2, 4, 8])), -1)
    check_every_host(hosts, mesh, partition_spec, 48, data.draw(st.sampled_from([None, 1, 2, 3])))


def test_meshes_of_up_to_1024_hosts():
    child = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"JAX_NUM_CPU_DEVICES": "2048"}, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout.split() == ["2", "16", "128", "1024"]


def test_blocks_may_repeat_and_come_in_any_order():
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(3, 2), ("data", "model"))
    spec = sharded_spec({"row": ArraySpec((12,), np.int32)}, mesh, P("data"), 2)
    host = Placement(spec, mesh.devices.ravel()[[4, 0, 5]], stacked=True)
    assert host.rows.tolist() == [0, 1, 4, 5, 6, 7, 10, 11]
    assert host.split({"row": host.rows})["row"][0].tolist() == [[4, 5], [10, 11]]


def check_pod(host_count):
    devices = np.array(jax.devices()[: 2 * host_count])
    hosts, batch_size = devices.reshape(host_count, 2), 4 * host_count
    shuffled = np.random.default_rng(0).permutation(devices)

    def fillers(devices, shape, partition_spec, microbatches=None):
        mesh = Mesh(devices.reshape(shape), AXES)
        return set(check_every_host(hosts, mesh, partition_spec, batch_size, microbatches))

    assert fillers(devices, (-1, 1, 1, 1), P("data")) == {1}
    assert fillers(shuffled, (2, -1, 1, 1), P(("fsdp", "data")), microbatches=2) == {1}
    assert fillers(devices, (-1, 1, 1, 4), P("data")) == {2}
    assert fillers(shuffled, (1, -1, 2, 2), P(("data", "fsdp"), "context"), microbatches=2) <= {2, 3, 4}


if __name__ == "__main__":
    for host_count in (2, 16, 128, 1024):
        check_pod(host_count)
        print(host_count)
