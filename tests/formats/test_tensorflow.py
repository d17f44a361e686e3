"""TF bundles and their names, judged by stock TF."""

import keras
import numpy as np
import pytest
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

import bridge
from bridge.core import dtypes, regions
from bridge.formats.tensorflow.protobufs import DTYPE_NUMBERS
from tests.frameworks import GRAPH, orbax_restore, tf, tf_raw_write, tf_values, tf_write
from tests.support import VALUE, assert_same, random_bits, write

NUMERIC = [name for name in DTYPE_NUMBERS if name not in dtypes.OPAQUE]


def through_store(prefix, folder):
    bridge.convert(prefix, folder / "store")
    bridge.convert(folder / "store", folder / "back", to="tf")
    return str(folder / "back")


@pytest.mark.parametrize("name", NUMERIC)
def test_every_dtype_keeps_its_bytes(name, tmp_path):
    values = random_bits((3, 5), dtypes.QUANTIZED.get(name, name))
    if name == "float4_e2m1fn" and not hasattr(tf.dtypes.experimental, name):
        pytest.skip(f"TensorFlow {tf.__version__} has no {name}")
    dtype = tf.as_dtype(DTYPE_NUMBERS[name])
    tensor = tf.bitcast(values, dtype) if dtype.is_quantized else tf.constant(values)
    tf_raw_write(tmp_path / "a", {"v": tensor})
    assert_same(bridge.open(tmp_path / "a")["v"].read(), values)
    back = through_store(tmp_path / "a", tmp_path)
    (restored,) = tf.raw_ops.RestoreV2(prefix=back, tensor_names=["v"], shape_and_slices=[""], dtypes=[dtype])
    assert restored.numpy().tobytes() == values.tobytes()
    assert orbax_restore(tmp_path / "store")["v"].tobytes() == values.tobytes()


def test_strings_zero_size_and_odd_keys(tmp_path):
    values = {
        "text": np.array([[b"", b"\xff\0"], [b"x" * 300, b"end\0"]], object),
        "no_text": np.empty((0, 2), object),
        "empty": np.zeros((0, 3), np.float32),
        "/leading": np.float32(-0.0),
        "a//b/../c": np.int64(1),
        "bias": np.float32(1),
        "bias/other": np.float32(2),
        "a.b": np.float32(3),
        "a/b": np.float32(4),
        "é": np.float32(5),
    }
    tensors = {key: tf.constant(value, tf.string if value.dtype == object else None) for key, value in values.items()}
    back = tf_values(through_store(tf_raw_write(tmp_path / "a", tensors), tmp_path))
    assert back.keys() == values.keys()
    for key, value in values.items():
        assert_same(back[key], value)
    restored = orbax_restore(tmp_path / "store")
    assert restored["bias"] == {"_value": 1, "other": 2}
    assert (restored["a%2Eb"], restored["a"]["b"]) == (3, 4)


@given(
    st.data(), st.lists(st.integers(1, 200), min_size=1, max_size=3), st.sampled_from(["float32", "int8", "float16"])
)
def test_any_slicing_is_put_together(tmp_path_factory, data, shape, dtype):
    shape = (shape[0], *(dim % 7 + 1 for dim in shape[1:]))
    values, parts = random_bits(shape, dtype), [regions.whole(shape)]
    for _ in range(data.draw(st.integers(0, 5))):  # cuts that need not form a grid
        part = parts.pop(data.draw(st.integers(0, len(parts) - 1)))
        axis = data.draw(st.integers(0, len(shape) - 1))
        start, stop = part[axis]
        cut = data.draw(st.integers(start, stop))
        parts += [regions.with_axis(part, axis, span) for span in ((start, cut), (cut, stop)) if span[0] < span[1]]
    specs = [" ".join(map(str, shape)) + " " + ":".join(f"{a},{b - a}" for a, b in part) for part in parts]
    prefix = str(tmp_path_factory.mktemp("sliced") / "c")
    pieces = [values[regions.index(part)] for part in parts]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["w"] * len(parts), shape_and_slices=specs, tensors=pieces)
    assert_same(bridge.open(prefix)["w"].read(), values)
    assert_same(
        bridge.open(prefix)["w"][shape[0] // 2 :, ..., ::-1] if len(shape) > 1 else values,
        values[shape[0] // 2 :, ..., ::-1] if len(shape) > 1 else values,
    )


def test_an_index_of_many_blocks(tmp_path):
    values = {f"{'long_name_' * 10}{i}/w": np.int32(i) for i in range(6000)}
    back = tf_values(write(tmp_path / "c", values, "tf"))
    assert all(back[name + VALUE] == value for name, value in values.items())


def test_large_tensors_stream_under_a_small_budget(tmp_path):
    values = {
        "rows": random_bits((3001, 517)),
        "wide": random_bits((3, 700_001), "float16"),
        "flat": random_bits((900_001,)),
    }
    tf_raw_write(tmp_path / "a", values)
    bridge.convert(tmp_path / "a", tmp_path / "store", memory="1MiB")
    bridge.convert(tmp_path / "store", tmp_path / "back", to="tf", memory="1MiB")
    for key, value in values.items():
        assert_same(orbax_restore(tmp_path / "store")[key], value)
        assert_same(tf_values(tmp_path / "back")[key], value)
        assert_same(bridge.open(tmp_path / "store")[key][1:, ...][-2:], value[-2:])


def test_tied_variables_cycles_lists_and_escapes(tmp_path):
    module = tf.Module()
    module.embed = tf.Module()
    module.embed.table, module.embed.parent = tf.Variable([1.0]), module
    module.head = {"tied": module.embed.table, "a/b.c": tf.Variable(2.0)}
    module.stack = [tf.Variable(3.0), tf.Variable(4.0)]
    checkpoint = bridge.open(tf_write(tmp_path / "c", m=module))
    assert sorted(checkpoint) == ["m/embed/table", "m/head/a/b.c", "m/stack/0", "m/stack/1"]
    assert checkpoint["m/embed/table"].aliases == ("m/head/tied",)
    assert checkpoint["m/embed/parent/embed/parent/stack/1"].read() == 4
    assert checkpoint["m/head/a/b.c"].key == "m/head/a.Sb..c" + VALUE
    assert checkpoint.tree()["m"]["stack"] == [3, 4]
    assert sorted(bridge.open(tmp_path / "c", names="keys")) == sorted(tf_values(tmp_path / "c").keys() - {GRAPH})
    with pytest.raises(KeyError, match="closest: m/embed/table"):
        checkpoint["m/embedding/table"]


def trained(library, optimizer):
    layers = library.layers
    model = library.Sequential(
        [library.Input((4,)), layers.Dense(4, name="frozen", trainable=False), layers.Dense(4, name="stem"),
         layers.BatchNormalization(name="bn"), layers.Dense(4, name="head")], name="net",
    )  # fmt: skip
    model.compile(optimizer, "mse")
    model.fit(np.random.default_rng(0).normal(size=(8, 4)), np.ones((8, 4)), verbose=0)
    return model


@pytest.mark.parametrize("writer", ["keras3", "tf-keras", "legacy"])
def test_keras_weights_and_slots_take_layer_names(writer, tmp_path):
    library = keras if writer == "keras3" else tf_keras
    optimizer = library.optimizers.legacy.Adam() if writer == "legacy" else library.optimizers.Adam(use_ema=True)
    model = trained(library, optimizer)
    checkpoint = bridge.open(tf_write(tmp_path / "c", model=model, optimizer=optimizer))
    scope = "net/" if writer == "keras3" else ""
    assert {f"{scope}bn/moving_mean", f"{scope}frozen/kernel", f"{scope}head/bias"} <= set(checkpoint)
    for position, variable in enumerate(model.trainable_variables):
        name = variable.path if writer == "keras3" else variable.name[:-2]
        assert_same(checkpoint[name].read(), variable.numpy())
        for slot, held in (("m", "_momentums"), ("v", "_velocities")):
            want = optimizer.get_slot(variable, slot) if writer == "legacy" else getattr(optimizer, held)[position]
            assert checkpoint[f"optimizer/{slot}/{name}"].name == f"optimizer/{slot}/{name}"
            assert_same(checkpoint[f"optimizer/{slot}/{name}"].read(), want.numpy())
    by_path = bridge.open(tmp_path / "c", names="paths")
    assert by_path[checkpoint[f"{scope}head/bias"].key].name.startswith("model/")
    fresh = trained(library, type(optimizer).from_config(optimizer.get_config()))
    tf.train.Checkpoint(model=fresh, optimizer=fresh.optimizer).read(
        through_store(tmp_path / "c", tmp_path)
    ).assert_consumed()
    assert_same(fresh.weights[-2].numpy(), model.weights[-2].numpy())
    assert list(bridge.open(tmp_path / "store", names="paths")) == list(by_path)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_an_export_has_layer_names(library, tmp_path):
    model = trained(library, "sgd")
    model.export(str(tmp_path / "export"))
    tensor = bridge.open(tmp_path / "export")["net/stem/kernel" if library is keras else "stem/kernel"]
    assert tensor.key.startswith("variables/") and tensor.name.endswith("stem/kernel")
    assert_same(tensor.read(), model.get_layer("stem").kernel.numpy())


def test_tf1_saver_slots_and_round_trip(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        w = tf.compat.v1.get_variable("enc/w", initializer=[1.0, 2.0])
        optimizer = tf.compat.v1.train.AdamOptimizer()
        step, saver = optimizer.minimize(tf.reduce_sum(w * w)), tf.compat.v1.train.Saver()
        session.run(tf.compat.v1.global_variables_initializer())
        session.run(step)
        saver.save(session, str(tmp_path / "c"))
        want, second_moment = session.run([w, optimizer.get_slot(w, "v")])
        checkpoint = bridge.open(tmp_path)
        assert sorted(checkpoint) == ["beta1_power", "beta2_power", "enc/w", "optimizer/m/enc/w", "optimizer/v/enc/w"]
        assert_same(checkpoint["optimizer/v/enc/w"].read(), second_moment)
        session.run(step)
        saver.restore(session, through_store(tmp_path / "c", tmp_path))
        assert_same(session.run(w), want)


def test_repeated_variable_names_link_no_slot(tmp_path):
    module, optimizer = tf.Module(), tf_keras.optimizers.Adam()
    module.a, module.b, module.c = tf.Variable([1.0]), tf.Variable([2.0]), tf.Variable([1.0, 2.0])
    optimizer.build([module.a, module.b, module.c])
    names = set(bridge.open(tf_write(tmp_path / "c", model=module, optimizer=optimizer)))
    assert {"model/a", "optimizer/m/model/c"} <= names and "optimizer/m/model/a" not in names
