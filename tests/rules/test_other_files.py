"""Traced rules on files and options that their draft never saw: they give the right values, or stop."""

import json

import h5py
import jax.numpy as jnp
import keras
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorflow as tf
import tf_keras
from flax.training.train_state import TrainState

import bridge
from tests.keras_models import randomise
from tests.rules.test_identity import PARAMS, X, assert_loads, chain, traced, two_layers
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")


@pytest.fixture(scope="module")
def training():
    model = chain(tf_keras)
    model.compile("adam", "mse")
    model.train_on_batch(X, X)
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(1e-3))
    rules = traced(
        {"model": model, "optimizer": model.optimizer}, state, lambda s, x: two_layers(s.params, x), call=model
    )
    return model, state, rules


def test_the_rules_of_a_training_run_can_take_its_weights_alone(training, tmp_path):
    model, state, rules = training
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "no_optimizer.h5")
    for name in ("m.keras", "no_optimizer.h5"):
        loaded = bridge.jax.load(tmp_path / name, like=state, rules=rules, optimizer=False)
        np.testing.assert_allclose(two_layers(loaded.params, X), model(X), atol=1e-5)
        assert loaded.step == loaded.opt_state[0].count == 0
    with pytest.raises(bridge.RuleError, match="matches nothing"):
        bridge.jax.load(tmp_path / "no_optimizer.h5", like=state, rules=rules)

    bridge.jax.save(tmp_path / "run", state)
    out = tmp_path / "out.keras"
    bridge.convert(tmp_path / "run", out, like=tmp_path / "m.keras", rules=rules.inverse(), optimizer=False)
    back = tf_keras.models.load_model(out)
    np.testing.assert_allclose(back(X), two_layers(PARAMS, X), atol=1e-5)
    assert back.optimizer.iterations == 1


def test_stock_orbax_restores_what_is_made_of_a_file_that_has_metrics(training, tmp_path):
    model, state, rules = training
    model.save(tmp_path / "m.keras")
    bridge.convert(tmp_path / "m.keras", tmp_path / "out", rules=rules)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "out", state)
    assert restored.step == 1
    assert_same(restored.params["p"]["w"], model.get_weights()[0])


def test_a_live_layer_may_make_or_freeze_its_own_weights_otherwise():
    class Twice(keras.layers.Layer):
        def __init__(self, is_trained):
            super().__init__()
            self.u = self.add_weight(name="u", shape=(4, 4), trainable=is_trained)
            self.v = self.add_weight(name="v", shape=(4, 4))

        def call(self, x):
            return keras.ops.tanh(x @ self.u) @ self.v

    first, second = (keras.Sequential([keras.Input((4,)), Twice(is_trained)]) for is_trained in (True, False))
    params = {"a": np.ones((4, 4), "f4"), "b": np.zeros((4, 4), "f4")}
    rules = traced(first, params, lambda params, x: jnp.tanh(x @ params["a"]) @ params["b"])
    loaded = bridge.jax.load(bridge.tf.trace(second, X), like=params, rules=rules)
    assert_same(loaded["a"], second.layers[0].u.numpy())
    bridge.tf.restore(params, second, rules=rules.inverse())
    assert_same(second.layers[0].u.numpy(), params["a"])


def test_a_custom_layer_whose_like_layers_were_frozen_otherwise_is_a_doubt(tmp_path):
    """An .h5 lists frozen weights last, and its configuration does not show the inside of a custom layer."""

    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.up = keras.layers.Dense(4, "tanh")
            self.down = keras.layers.Dense(4, "tanh")

        def build(self, shape):
            self.up.build(shape)
            self.down.build(shape)

        def call(self, x):
            return self.down(self.up(x))

    inputs = keras.Input((4,))
    model = keras.Model(inputs, Block()(inputs))
    rules = traced(model, PARAMS, two_layers)
    model.layers[1].up.trainable = False
    model.save(tmp_path / "m.h5")
    with pytest.raises(bridge.RuleError, match="does not settle which"):
        bridge.jax.load(tmp_path / "m.h5", like=PARAMS, rules=rules)


def test_the_trace_of_a_model_with_lora_is_merged():
    rules = traced(chain(keras), PARAMS, two_layers)
    model = chain(keras, order=(1, 0))
    model.layers[1].enable_lora(2, lora_alpha=6)
    randomise(model.weights)
    assert_loads(bridge.tf.trace(model, X), rules, model)


def test_the_shards_that_transformers_writes_go_by_their_names(tmp_path):
    """They have each variable's name without its model's, and list no layer's weights."""

    class Net(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.first = tf_keras.layers.Dense(4, "tanh", name="h_._0")
            self.head = tf_keras.layers.Dense(4, "tanh", name="head")

        def call(self, x):
            return self.head(self.first(x))

    model = Net()
    model(X)
    randomise(model.weights)
    rules = traced(model, PARAMS, two_layers)
    shards = {}
    for number, weight in enumerate(model.weights):
        name = weight.name.partition("/")[2]
        shards[weight.name] = f"tf_model-{number + 1:05}-of-00004.h5"
        with h5py.File(tmp_path / shards[weight.name], "w") as file:
            file[name] = weight.numpy()
            file.attrs["layer_names"] = [name.encode()]
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_loads(tmp_path / "tf_model.h5.index.json", rules, model)


def test_a_python_float_fits_a_narrower_float_that_holds_it():
    bridge.tf.restore({"scale": 32768.0}, target := {"scale": tf.Variable(1.0)})
    assert target["scale"].numpy() == 32768
    with pytest.raises(bridge.MismatchError, match="cast=True converts"):
        bridge.tf.restore({"scale": 0.1}, target)


def test_leaving_a_targets_lora_as_it_is_is_not_advised(tmp_path):
    chain(keras).save(tmp_path / "plain.keras")
    (adapted := chain(keras)).layers[1].enable_lora(2)
    with pytest.raises(bridge.MismatchError, match="own factors would be added") as error:
        bridge.tf.restore(tmp_path / "plain.keras", adapted)
    assert "partial=True" not in str(error.value)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_layers_own_total_and_count_are_no_metric(library, tmp_path):
    class Centring(library.layers.Layer):
        def build(self, shape):
            self.total = self.add_weight(shape=(3,), initializer="zeros", name="total", trainable=False)
            self.count = self.add_weight(shape=(), initializer="ones", name="count", trainable=False)

        def call(self, x):
            return x - self.total / self.count

    trained, target = (library.Sequential([library.Input((3,)), Centring(), library.layers.Dense(2)]) for _ in range(2))
    trained.layers[0].set_weights([np.float32([1, 2, 3]), np.float32(4)])
    trained.save_weights(path := str(tmp_path / "m.weights.h5"))
    bridge.tf.restore(path, target)
    np.testing.assert_array_equal(target(np.ones((1, 3))), trained(np.ones((1, 3))))
