"""`memory=` and `progress=` of the loads into JAX and TF."""

import gc
import weakref

import numpy as np
import pytest
from tensorflow.python.distribute import sharded_variable

import bridge
from bridge.storage import system
from bridge.tf import _device_values
from tests.frameworks import dtensor, jax, tf
from tests.jax_releases import P
from tests.reads.counters import measured
from tests.support import assert_same, flip_bit, largest_file, random_bits, write

MIB = 1 << 20
VALUES = {name: random_bits((2048, 1024), seed=ord(name)) for name in "abc"}  # 8 MiB each


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write(tmp_path_factory.mktemp("stored") / "c", VALUES, "tf")


@pytest.fixture
def host_buffers(monkeypatch):
    """Counts the bytes of a load's large buffers that are alive."""

    class Alive:
        now = most = 0

    def forget(nbytes):
        Alive.now -= nbytes

    def pages(nbytes, at_once=False, ordinary=system.ordinary_pages):
        Alive.now += nbytes
        Alive.most = max(Alive.most, Alive.now)
        weakref.finalize(mapped := ordinary(nbytes), forget, nbytes)
        return mapped

    monkeypatch.setattr(system, "ordinary_pages", pages)
    return Alive


def zeros():
    return {name: tf.Variable(tf.zeros(values.shape)) for name, values in VALUES.items()}


@pytest.mark.parametrize("spec", [P("x"), P(None, ("x", "y"))], ids=["with replicas", "by columns"])
def test_what_jax_copies_goes_shard_by_shard_and_is_not_kept(spec, host_buffers, tmp_path):
    """JAX copies int4 on a CPU, as it does everything on an accelerator."""
    values = random_bits((8192, 2048), "int4")
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()).reshape(4, 2), ("x", "y")), spec)
    like = {"w": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)}
    loaded = bridge.jax.load(write(tmp_path / "c", {"w": values}), like=like, memory="10MiB")["w"]
    gc.collect()
    assert 0 < host_buffers.most <= 10 * MIB and host_buffers.now == 0
    for shard in loaded.addressable_shards:
        assert_same(shard.data, values[shard.index])


@pytest.mark.parametrize("memory", [None, "10MiB"])
@pytest.mark.parametrize("load", ["jax.load", "tf.load", "tf.restore"])
def test_progress_rises_once_to_its_total(load, memory, stored):
    calls, root = [], zeros()
    options = {"progress": lambda *call: calls.append(call), "memory": memory}
    if load == "tf.restore":
        bridge.tf.restore(stored, root, **options)
    else:
        root = (bridge.jax if load == "jax.load" else bridge.tf).load(stored, **options)
    total = 48 * MIB if memory and load == "tf.restore" else 24 * MIB
    assert calls == sorted(calls) and calls[-1] == (total, total) and {of for _, of in calls} == {total}
    for name, values in VALUES.items():
        assert_same(root[name], values)


def test_a_restore_that_is_not_bounded_reads_once(stored):
    root = zeros()
    with measured() as cost:
        bridge.tf.restore(stored, root)
    assert cost.read <= 1.25 * 24 * MIB


def test_a_bounded_restore_checks_within_its_budget(host_buffers, stored):
    peaks = {}

    def note_peak(done, total):
        peaks.setdefault(done / total, host_buffers.most)

    bridge.tf.restore(stored, zeros(), memory="10MiB", progress=note_peak)
    assert 0 < peaks[0.5] <= 10 * MIB  # after that, TF adopts the buffers


def test_a_bounded_restore_checks_everything_before_it_assigns(tmp_path):
    source, root = write(tmp_path / "c", VALUES, "tf"), zeros()
    flip_bit(largest_file(tmp_path), 23 * MIB)
    with pytest.raises(bridge.DamagedError, match="checksum"):
        bridge.tf.restore(source, root, memory="10MiB")
    assert not any(variable.numpy().any() for variable in root.values())


def test_a_bounded_restore_says_if_its_second_read_fails(tmp_path):
    source = write(tmp_path / "c", VALUES, "tf")

    def remove_half_way(done, total):
        if done > total // 2:
            largest_file(tmp_path).write_bytes(b"")

    with pytest.raises(bridge.BridgeError, match="only some variables were restored"):
        bridge.tf.restore(source, zeros(), memory="10MiB", progress=remove_half_way)


@pytest.mark.parametrize("as_accelerators", [False, True])
def test_every_kind_of_variable_is_loaded_in_turns(as_accelerators, stored, monkeypatch):
    monkeypatch.setattr(_device_values, "_is_accelerator", lambda device: as_accelerators)
    layout = dtensor.Layout(["unsharded", "y"], dtensor.create_mesh([("y", 8)], device_type="CPU"))
    halves = [tf.Variable(tf.zeros((1024, 1024))) for _ in range(2)]
    root = zeros() | {
        "a": dtensor.DVariable(dtensor.call_with_layout(tf.zeros, layout, (2048, 1024))),
        "b": sharded_variable.ShardedVariable(halves),
    }
    bridge.tf.restore(stored, root, memory="4MiB")
    assert_same(np.hstack(dtensor.unpack(root["a"].read_value())), VALUES["a"])
    assert_same(np.vstack(halves), VALUES["b"])
    assert_same(root["c"], VALUES["c"])
    assert_same(bridge.tf.load(stored, memory="4MiB").a, VALUES["a"])
    spread = bridge.tf.load(stored, mesh=layout.mesh, shard=True, memory="4MiB").a
    assert_same(np.vstack(dtensor.unpack(spread.read_value())), VALUES["a"])
