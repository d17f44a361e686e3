"""Layouts that come from elsewhere than the checkpoint: `layouts=`, Flax's annotations, and a target's devices."""

from unittest import mock

import numpy as np
import pytest

import bridge
from tests.frameworks import dtensor, jax, jax_mesh, tf, tf_mesh, tf_write
from tests.jax_releases import P
from tests.support import assert_same, random_bits


def specs(tree):
    return {name: tensor.layout and tensor.layout.spec for name, tensor in tree.items()}


def shard_shapes(tree):
    return jax.tree.map(lambda array: array.addressable_shards[0].data.shape, tree)


def tf_keras_model(kind):
    import tf_keras as keras

    class Block(keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.query_dense = keras.layers.Dense(4)
            self.output_dense = keras.layers.Dense(8)
            self.d1 = keras.layers.Dense(8)

        def call(self, x):
            return self.d1(self.output_dense(self.query_dense(x)))

    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.d1 = keras.layers.Dense(8)
            self.block = Block()

        def call(self, x):
            return self.block(self.d1(x))

    if kind == "subclassed":
        return Subclassed()
    x = keras.Input((8,))
    return keras.Model(x, Block(name="block")(keras.layers.Dense(8, name="d1")(x)))


@pytest.mark.parametrize("kind", ["subclassed", "functional"])
def test_tf_keras_gives_each_weight_and_slot_the_layout_that_it_gave_the_live_model(kind, tmp_path):
    import tf_keras as keras

    mesh = tf_mesh(batch=2, model=4)
    layout_map = keras.dtensor.experimental.LayoutMap(mesh=mesh)
    layout_map["d1.kernel"] = dtensor.Layout(["unsharded", "model"], mesh)  # which is not block.d1.kernel
    layout_map[".*query_dense.kernel"] = dtensor.Layout(["model", "unsharded"], mesh)
    layout_map["block.*dense.*kernel"] = dtensor.Layout(["unsharded", "batch"], mesh)
    keras.backend.experimental.enable_tf_random_generator()
    try:
        with layout_map.scope():
            model = tf_keras_model(kind)
        if kind == "subclassed":
            model(dtensor.call_with_layout(tf.ones, dtensor.Layout.replicated(mesh, 2), (2, 8)))
        optimizer = keras.optimizers.Adam(mesh=mesh)
        optimizer.build(model.trainable_variables)
    finally:
        keras.backend.experimental.disable_tf_random_generator()
    root = {"model": model, "optimizer": optimizer}
    bridge.tf.save(tmp_path / "live", root)
    live = {name: spec for name, spec in specs(bridge.open(tmp_path / "live")).items() if any(spec or ())}
    found = specs(bridge.open(tf_write(tmp_path / "stock", **root), layouts=layout_map))
    assert len(live) == 3 * 3 and {name: spec for name, spec in found.items() if spec} == live


def test_keras_3_matches_its_variables_paths_and_refuses_two_matches(tmp_path):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, name="up"), keras.layers.Dense(8, name="dense")])
    model.save_weights(tmp_path / "m.weights.h5")
    layout_map = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((2, 4), ["batch", "model"], range(8)))
    layout_map[".*dense.*kernel"] = (None, "model")  # the file's key for `up` is layers/dense too
    bridge.convert(tmp_path / "m.weights.h5", tmp_path / "store", layouts=layout_map)
    loaded = shard_shapes(bridge.jax.load(tmp_path / "store"))[model.name]
    assert (loaded["up"]["kernel"], loaded["dense"]["kernel"]) == ((4, 8), (8, 2))
    layout_map[".*kernel"] = ("model", None)
    with pytest.raises(bridge.BridgeError, match="multiple"):
        bridge.open(tmp_path / "m.weights.h5", layouts=layout_map)


def test_a_layout_follows_its_tensor_through_the_rules_and_slots_follow_their_weights():
    weights = {"query": random_bits((8, 4, 2)), "out": random_bits((8, 16), seed=1), "bias": np.ones(8, "f4")}
    source = {"params": weights, "opt_state": [{"mu": weights, "count": np.int32(3)}]}
    rules = bridge.Rules(
        [
            bridge.Rule("params/query", reshape=[8, 8], transpose=[1, 0]),
            bridge.Rule("params/out", reshape=[8, 4, 4]),
        ]
    )
    layouts = [("^params/query", (None, "model")), ("^params/out", P("data", "model")), (".*", None)]
    like = jax.eval_shape(lambda: bridge.open(source, rules=rules).tree())
    loaded = bridge.jax.load(source, like=like, rules=rules, mesh=jax_mesh(data=2, model=4), layouts=layouts)
    wanted = {"query": (2, 8), "out": (4, 1, 4), "bias": (8,)}
    assert shard_shapes(loaded) == {"params": wanted, "opt_state": [{"mu": wanted, "count": ()}]}
    assert_same(loaded["params"]["query"], weights["query"].reshape(8, 8).T)
    in_tf = bridge.tf.load(source, rules=rules, mesh=tf_mesh(data=2, model=4), layouts=layouts)
    assert in_tf.opt_state[0].mu.query.layout.sharding_specs == ["model", "unsharded"]


def test_layouts_that_cannot_be_meant_are_named():
    source, mesh = {"w": np.ones((6, 8), "f4")}, jax_mesh(x=4)
    uneven = bridge.Layout(bridge.Mesh({"x": 4}), ["x", None])
    for options, error in [
        ({"layouts": [("w", (None, "x"))]}, "Pass mesh="),
        ({"layouts": [("w", (None, "y"))], "mesh": mesh}, "axis 'y'"),
        ({"layouts": [("w", (None, None, "x"))], "mesh": mesh}, "w .*cannot be split"),
        ({"layouts": [("w", uneven)]}, "w .*cannot be split"),
        ({"layouts": [("w(", ("x",))]}, "regular expression"),
        ({"layouts": [("w", "x")]}, "an entry for each dimension"),
        ({"layouts": 5}, "is a LayoutMap"),
    ]:
        with pytest.raises(bridge.BridgeError, match=error):
            bridge.jax.load(source, **options)
    with pytest.warns(bridge.BridgeWarning, match="'kernel' matches no weight"):
        bridge.jax.load(source, layouts=[("kernel", ("x",))], mesh=mesh)


def test_linens_boxes_are_honoured_in_the_weights_and_the_optimizer():
    import flax.linen as nn
    import optax

    init = nn.initializers.ones
    layer = nn.Dense(
        8,
        kernel_init=nn.with_logical_partitioning(init, ("embed", "mlp")),
        bias_init=nn.with_partitioning(init, ("data",)),
    )

    def state():
        params = layer.init(jax.random.key(0), np.ones((1, 4), "f4"))["params"]
        return {"params": params, "opt_state": optax.adam(1.0).init(params)}

    source, like = bridge.open(jax.device_get(nn.unbox(state()))), jax.eval_shape(state)
    mesh = jax_mesh(data=2, model=4)
    with nn.logical_axis_rules([("mlp", "model")]):
        loaded = nn.unbox(bridge.jax.load(source, like=like, mesh=mesh))
    assert shard_shapes(loaded["params"]) == shard_shapes(loaded["opt_state"][0].mu) == {"kernel": (4, 2), "bias": (4,)}
    with pytest.warns(bridge.BridgeWarning, match="'embed' is not in the mesh, nor in Flax's axis rules"):
        bridge.jax.load(source, like=like, mesh=mesh)


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX has no set_mesh")
def test_an_nnx_variables_annotation_is_honoured():
    from flax import nnx

    mesh = jax_mesh(data=2, model=4)
    init = nnx.with_partitioning(nnx.initializers.ones, (None, "mlp"), sharding_rules=(("mlp", "model"),))
    source = {"kernel": random_bits((4, 8)), "bias": np.ones(8, "f4")}
    with jax.set_mesh(mesh):
        under_mesh = nnx.eval_shape(lambda: nnx.Linear(4, 8, kernel_init=init, rngs=nnx.Rngs(0)))
    bare = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), nnx.state(under_mesh))
    for like in (under_mesh, bare):
        bias, kernel = jax.tree.leaves(bridge.jax.load(source, like=like, mesh=mesh))
        assert shard_shapes([kernel, bias]) == [(4, 2), (8,)] and kernel.sharding.mesh == mesh
        assert_same(kernel, source["kernel"])


def test_a_rebuilt_mesh_has_the_order_of_make_mesh(tmp_path):
    from jax._src import mesh_utils

    def ring(shape, devices, **_):
        return np.array(devices)[[0, 1, 3, 2]].reshape(shape)

    with mock.patch.dict(mesh_utils.device_kind_handler_dict, {"cpu": ring}):
        rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), P("x"))
        bridge.jax.save(tmp_path / "c", jax.device_put(np.arange(8, dtype="f4"), rows))
        loaded = bridge.jax.load(tmp_path / "c")
    assert [device.id for device in loaded.sharding.mesh.devices] == [0, 1, 3, 2]
    assert_same(loaded, np.arange(8, dtype="f4"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_targets_device_layout_is_kept(dtype):
    layouts = pytest.importorskip("jax.experimental.layout")
    if not hasattr(layouts, "Format"):
        pytest.skip("this JAX has no Format")
    values = random_bits((64, 256), dtype)
    columns_first = layouts.Format(layouts.Layout((1, 0)), jax.NamedSharding(jax_mesh(x=2), P("x")))
    abstract = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=columns_first)
    for like in (jax.device_put(values, columns_first), abstract):
        loaded = bridge.jax.load({"w": values}, like={"w": like})["w"]
        assert loaded.format.layout.major_to_minor == (1, 0)
        assert_same(loaded, values)
