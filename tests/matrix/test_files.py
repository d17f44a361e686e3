"""The files that this environment's own Keras, Flax and TensorFlow write, and those that we write for them."""

import numpy as np
import pytest
from flax import serialization

import bridge
from tests.frameworks import jax, tf, tf_values
from tests.keras_models import randomise, with_slots
from tests.support import assert_holds, assert_same, random_bits

keras = tf.keras


def model_with_slots():
    layers = [
        keras.layers.Dense(4, name="a"),
        keras.layers.BatchNormalization(name="b"),
        keras.layers.Dense(4, name="c"),
    ]
    model = keras.Sequential([keras.Input((3, 4)), *layers], name="net")
    randomise(model.weights)
    return with_slots(model, keras.optimizers.Adam())


def assert_alike(ours, theirs):
    for a, b in zip(ours.weights + ours.optimizer.variables, theirs.weights + theirs.optimizer.variables, strict=True):
        assert_same(a.numpy(), b.numpy())


@pytest.mark.parametrize("file", ["m.keras", "m.weights.h5", "m.h5"])
def test_a_keras_file_is_read_and_written(file, tmp_path):
    old, new = model_with_slots(), model_with_slots()
    (old.save_weights if "weights" in file else old.save)(str(tmp_path / file))
    values = {name: tensor.read() for name, tensor in bridge.open(tmp_path / file, optimizer=False).items()}
    assert sorted(v.tobytes() for v in values.values()) == sorted(w.tobytes() for w in old.get_weights())
    doubled = {name: 2 * array for name, array in values.items()}
    bridge.convert(doubled, tmp_path / f"new.{file}", like=tmp_path / file, optimizer=False)
    new.load_weights(str(tmp_path / f"new.{file}"))
    for ours, theirs in zip(new.get_weights(), old.get_weights(), strict=True):
        assert_same(ours, 2 * theirs)


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_a_keras_model_resumes_with_its_optimizer(to, tmp_path):
    old, new = model_with_slots(), model_with_slots()
    bridge.tf.save(tmp_path / "run", {"model": old}, to=to, step=7, wait=False)
    bridge.tf.restore(tmp_path / "run", {"model": new})
    assert_alike(new, old)


def test_flax_files_both_ways(tmp_path):
    values = {"w": random_bits((3, 5)), "half": random_bits((4,), "bfloat16")}
    (tmp_path / "theirs.msgpack").write_bytes(serialization.to_bytes(jax.device_put(values)))
    assert_holds(bridge.open(tmp_path / "theirs.msgpack"), values)
    bridge.jax.save(tmp_path / "ours.msgpack", jax.device_put(values), to="flax")
    for name, array in serialization.from_bytes(values, (tmp_path / "ours.msgpack").read_bytes()).items():
        assert_same(array, values[name])


def test_a_name_based_checkpoint_is_read_by_tf(tmp_path):
    kernel = random_bits((3, 5))
    bridge.convert({"dense": {"kernel": kernel}, "global_step": np.int64(4)}, tmp_path / "c", to="tf1")
    found = tf_values(tmp_path / "c")
    assert_same(found["dense/kernel"], kernel)
    assert found["global_step"] == 4
