"""Layouts, and restoring onto any devices, against both frameworks' own answers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bridge
from bridge import Layout, Mesh
from bridge.core import regions
from tests.frameworks import (
    assert_dvariable_holds,
    assert_shards_hold,
    dtensor,
    dtensor_indices,
    dvariable,
    jax,
    jax_mesh,
    sharded,
    tf,
    tf_mesh,
    tf_values,
    tf_write,
)
from tests.jax_releases import P, enable_x64
from tests.support import VALUE, assert_same, random_bits, write

W = random_bits((16, 8))
MESH_SHAPES = [(1,), (8,), (4,), (4, 2), (2, 4), (1, 8), (2, 2), (2, 2, 2), (2, 1, 4)]


@given(st.data(), st.sampled_from(MESH_SHAPES), st.permutations(range(8)), st.integers(0, 3))
def test_each_mesh_position_holds_the_same_region_in_both(data, mesh_shape, order, ndim):
    axes = dict(zip("xyz", mesh_shape))
    spec = data.draw(st.permutations([*axes, None, None, None]))[: data.draw(st.integers(0, ndim))]
    shape = (8,) * ndim
    numbers = np.arange(8**ndim, dtype=np.int32).reshape(shape)
    sharding = jax.NamedSharding(jax_mesh([jax.devices()[i] for i in order], **axes), P(*spec))
    layout = bridge.jax.from_sharding(sharding, ndim)
    permuted = dtensor.create_mesh(list(axes.items()), devices=[f"CPU:{i}" for i in order[: layout.mesh.size]])
    in_jax = [numbers[sharding.devices_indices_map(shape)[device]] for device in sharding.mesh.devices.flat]
    for mesh in (None, permuted):
        theirs = bridge.tf.to_dtensor(layout, mesh)
        for a, b, region in zip(in_jax, dtensor_indices(theirs, shape), layout.regions(shape), strict=True):
            assert_same(a, b)
            assert_same(a, numbers[regions.index(region)])
        assert bridge.tf.from_dtensor(theirs) == layout == Layout.from_json(layout.to_json())
    assert bridge.jax.to_sharding(layout, sharding.mesh).is_equivalent_to(sharding, ndim)


def test_single_device_placements():
    layout = bridge.jax.from_sharding(jax.numpy.ones(2).sharding, 1)
    assert layout.mesh.size == 1 and layout.regions((2,)) == [((0, 2),)]
    theirs = bridge.tf.to_dtensor(layout)
    assert theirs.is_single_device() and bridge.tf.from_dtensor(theirs).regions((2,)) == [((0, 2),)]
    assert bridge.jax.to_sharding(bridge.tf.from_dtensor(theirs)).num_devices == 1


@pytest.mark.parametrize("axes", list(itertools.permutations("xy")))
def test_two_axes_on_one_dimension(axes, tmp_path):
    array = sharded(W, jax_mesh(x=4, y=2), axes)
    layout = bridge.jax.from_sharding(array.sharding, 2)
    indices = array.sharding.devices_indices_map(W.shape)
    assert [indices[d][0].indices(16)[:2] for d in array.sharding.mesh.devices.flat] == [
        r[0] for r in layout.regions(W.shape)
    ]
    with pytest.raises(bridge.BridgeError, match="one mesh axis"):
        bridge.tf.to_dtensor(layout)
    bridge.jax.save(tmp_path / "c", {"w": array})
    with pytest.warns(bridge.BridgeWarning, match="DTensor cannot split"):
        variable = bridge.tf.load(tmp_path / "c").w
    assert variable.layout.sharding_specs == [axes[0], "unsharded"]
    assert_dvariable_holds(variable, W)


@pytest.mark.parametrize("axis", ["a,b", "a|b", "scalar", "unsharded", "match", "any", "a b", "a=1", ""])
def test_names_that_crash_tf_never_reach_it(axis, tmp_path):
    with pytest.raises(bridge.BridgeError, match="axis name"):
        bridge.tf.to_dtensor(Layout(Mesh({axis: 2}), [axis]))
    bridge.jax.save(tmp_path / "c", {"w": sharded(W, jax_mesh(**{axis: 2}), axis)})
    with pytest.warns(bridge.BridgeWarning, match="axis names"):
        assert_dvariable_holds(bridge.tf.load(tmp_path / "c").w, W)


@pytest.mark.parametrize("to", ["orbax", "tf"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "uint32", "int64"])
@pytest.mark.parametrize("shape", [(16, 8), (512, 256)])
def test_dtensor_to_jax_and_back_on_other_meshes(to, dtype, shape, tmp_path):
    values = random_bits(shape, dtype)
    bridge.tf.save(tmp_path / "a", {"w": dvariable(values, tf_mesh(x=4, y=2), "x", "y")}, to=to)
    assert bridge.open(tmp_path / "a")["w"].layout == Layout(Mesh({"x": 4, "y": 2}), ["x", "y"])
    with enable_x64():
        array = bridge.jax.load(tmp_path / "a", mesh=jax_mesh(x=2, y=4))["w"]
        assert array.sharding.spec == P("x", "y")
        assert_shards_hold(array, values)
        bridge.jax.save(tmp_path / "b", {"w": array}, to=to)
    target = dvariable(np.zeros_like(values), tf_mesh(other=8), None, "other")
    bridge.tf.restore(tmp_path / "b", {"w": target})
    assert_dvariable_holds(target, values)
    loaded = bridge.tf.load(tmp_path / "b").w
    assert loaded.layout.mesh.shape() == [2, 4]
    assert_dvariable_holds(loaded, values)


def test_load_on_a_mesh_replicates_or_shards(tmp_path):
    values = {"big": random_bits((300, 256)), "small": W, "step": np.int64(3)}
    path, mesh = write(tmp_path / "c", values), tf_mesh(x=8)
    assert bridge.tf.load(path, mesh=mesh).big.layout.is_fully_replicated()
    loaded = bridge.tf.load(path, mesh=mesh, shard=True)
    assert loaded.big.layout.sharding_specs == ["unsharded", "x"] and loaded.small.layout.is_fully_replicated()
    for name, want in values.items():
        assert_dvariable_holds(loaded[name], np.asarray(want))


def test_replicas_train_apart_from_one_another(tmp_path):
    loaded = bridge.tf.load(write(tmp_path / "c", {"w": np.ones((256, 256), "f4")}), mesh=tf_mesh(x=4))
    loaded.w.assign_add(loaded.w)
    assert_dvariable_holds(loaded.w, np.full((256, 256), 2, "f4"))


@pytest.mark.parametrize("writer", ["Checkpoint", "DTensorCheckpoint", "name_based_save"])
def test_reads_what_dtensor_writes(writer, tmp_path):
    mesh, prefix = tf_mesh(x=4, y=2), str(tmp_path / "c")
    variable = dvariable(W, mesh, "x", "y")
    if writer == "name_based_save":
        dtensor.name_based_save(mesh, prefix, {"w": variable})
    elif writer == "DTensorCheckpoint":
        dtensor.DTensorCheckpoint(mesh=mesh, w=variable).write(prefix)
    else:
        tf_write(prefix, w=variable)
    assert_same(bridge.open(prefix)["w"].read(), W)


def sharded_variable(values):
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    return ShardedVariable([tf.Variable(part) for part in np.array_split(values, 3)])


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint32"])
def test_sharded_variables(dtype, tmp_path):
    values = random_bits((10, 3), dtype)
    assert_same(bridge.open(tf_write(tmp_path / "a", w=sharded_variable(values)))["w"].read(), values)
    target = sharded_variable(np.zeros_like(values))
    bridge.tf.restore(tmp_path / "a", {"w": target})
    bridge.tf.save(tmp_path / "b", {"w": target}, to="tf")
    assert_same(tf_values(tmp_path / "b")["w" + VALUE], values)


def test_tf1_partitioners(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        partitioner = tf.compat.v1.fixed_size_partitioner(3, axis=1)
        variable = tf.compat.v1.get_variable("w", (4, 7), partitioner=partitioner)
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "v1"))
        assert_same(bridge.open(tmp_path / "v1")["w"].read(), session.run(variable.as_tensor()))


@pytest.mark.skipif(not hasattr(tf.train.experimental, "MaxShardSizePolicy"), reason="this TF has no such policy")
def test_max_shard_size(tmp_path):
    options = tf.train.CheckpointOptions(experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(100))
    tf.train.Checkpoint(w=tf.Variable(W)).write(str(tmp_path / "v2"), options)
    assert len(list(tmp_path.glob("v2.data*"))) > 4
    assert_same(bridge.open(tmp_path / "v2")["w"].read(), W)


def test_stock_tf_restores_ours_into_another_layout(tmp_path):
    values = np.arange(128, dtype="f4").reshape(16, 8)
    bridge.jax.save(tmp_path / "c", {"w": sharded(values, jax_mesh(x=4, y=2), "x", "y")}, to="tf")
    target = dvariable(np.zeros_like(values), tf_mesh(a=2, b=4), "b", "a")
    tf.train.Checkpoint(w=target).restore(str(tmp_path / "c")).assert_consumed()
    assert_dvariable_holds(target, values)


def test_mirrored_variables_and_two_meshes(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = tf.Variable(np.zeros_like(W))
    zeros = np.zeros_like(W)
    root = {"m": mirrored, "a": dvariable(zeros, tf_mesh(x=4), "x"), "b": dvariable(zeros, tf_mesh(4, y=4), None, "y")}
    bridge.tf.restore(write(tmp_path / "c", dict.fromkeys(root, W)), root)
    for replica in mirrored.values:
        assert_same(replica.numpy(), W)
    assert_dvariable_holds(root["a"], W)
    assert_dvariable_holds(root["b"], W)
    bridge.tf.save(tmp_path / "again", root)
    assert bridge.diff(tmp_path / "c", tmp_path / "again").equal


def test_our_bundle_restores_in_graph_mode(tmp_path):
    prefix = write(tmp_path / "c", {"w": W}, "tf")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variable = tf.Variable(np.zeros_like(W))
        tf.train.Checkpoint(w=variable).restore(str(prefix)).assert_consumed().run_restore_ops(session)
        assert_same(session.run(variable), W)
