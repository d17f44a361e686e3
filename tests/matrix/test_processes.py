"""Two processes of JAX save, two of DTensor restore and save, and two of JAX load."""

import os
import subprocess

import numpy as np

import bridge
from tests.network import isolated, python_call
from tests.support import assert_same, random_bits

W = random_bits((8, 8))


def start_jax(rank, rows):
    import jax

    from tests.jax_releases import P

    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    address = "127.0.0.1:7000"
    # Either keeps JAX from looking for a cluster. The first fails in JAX 0.4.
    known = {"cluster_detection_method": "deactivate"} if jax.__version_info__ >= (0, 5) else {"local_device_ids": [0]}
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address, **known)
    return jax, jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()).reshape(rows, -1), ("x", "y")), P("x", "y"))


def jax_saves(folder, rank):
    jax, sharding = start_jax(rank, 2)
    for step, values in enumerate([np.zeros_like(W), W]):
        tree = {"w": jax.make_array_from_callback(W.shape, sharding, values.__getitem__)}
        saving = bridge.jax.save(f"{folder}/jax", tree, step=step, keep=1, wait=False)
    saving.result()
    assert bridge.steps(f"{folder}/jax") == [1]


def dtensor_restores_and_saves(folder, rank):
    os.environ.update(DTENSOR_JOBS="127.0.0.1:7001,127.0.0.1:7002", DTENSOR_CLIENT_ID=rank, DTENSOR_JOB_NAME="worker")
    from tensorflow.experimental import dtensor

    dtensor.initialize_accelerator_system("CPU", num_logical_cpu_devices=2)
    mesh = dtensor.create_distributed_mesh([("x", 4), ("y", 1)], device_type="CPU")
    root = bridge.tf.load(f"{folder}/jax", mesh=mesh)
    assert_same(np.concatenate(dtensor.unpack(root.w.read_value())), np.split(W, 2)[int(rank)])
    bridge.tf.save(f"{folder}/dtensor", root, to="tf")
    dtensor.barrier(mesh)


def jax_loads(folder, rank):
    _, sharding = start_jax(rank, 1)
    array = bridge.jax.load(f"{folder}/dtensor", mesh=sharding.mesh)["w"]
    assert array.sharding == sharding and len(array.addressable_shards) == 2
    for shard in array.addressable_shards:
        assert_same(shard.data, W[shard.index])


def scenario_there_and_back(folder):
    for function in (jax_saves, dtensor_restores_and_saves, jax_loads):
        processes = [subprocess.Popen(python_call(function, folder, rank)) for rank in range(2)]
        assert [process.wait(200) for process in processes] == [0, 0], function


def test_jax_to_dtensor_and_back(tmp_path):
    isolated(scenario_there_and_back, tmp_path)
    assert_same(bridge.open(tmp_path / "dtensor")["w"].read(), W)
