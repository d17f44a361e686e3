"""Configurations that lie in a SavedModel, beside a file of weights or in a TensorFlow.js model pair like layers."""

import json

import flax.linen as nn
import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import jax
from tests.support import CORPUS

X = np.random.default_rng(0).normal(size=(2, 6)).astype(np.float32)


class Port(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(6, name="c")(x))
        x = x + nn.relu(nn.Dense(6, name="a")(x))
        return nn.Dense(6, name="b")(x)


def network(library):
    """Its layers' names are those that Keras gives to positions, in another order."""
    inputs = library.Input((6,))
    x = library.layers.Dense(6, "tanh", bias_initializer="normal", name="dense_1")(inputs)
    inner = library.Sequential([library.layers.Dense(6, "relu", name="branch")], name="inner")
    return library.Model(inputs, library.layers.Dense(6, name="dense")(library.layers.Add()([x, inner(x)])))


@pytest.fixture(scope="module")
def port():
    fresh = Port().init(jax.random.key(0), X)
    return fresh, bridge.jax.trace(fresh, X, call=Port().apply)


def assert_crosses(path, model, port):
    fresh, traced = port
    rules = bridge.suggest(path, like=traced, probes=False)
    assert rules.check.ok
    np.testing.assert_allclose(Port().apply(bridge.jax.load(path, like=fresh, rules=rules), X), model(X), atol=1e-5)


def test_the_metadata_of_a_saved_model(port, tmp_path):
    model = network(tf_keras)
    model.save(str(tmp_path / "sm"), save_traces=False)
    assert_crosses(tmp_path / "sm", model, port)


@pytest.mark.parametrize(("library", "name"), [(tf_keras, "w.h5"), (tf_keras, "m.weights.h5"), (keras, "m.weights.h5")])
def test_json_beside_the_weights(library, name, port, tmp_path):
    model = network(library)
    model.save_weights(str(tmp_path / name))
    (tmp_path / "architecture.json").write_text(model.to_json())
    other = library.Sequential([library.Input((6,)), library.layers.Dense(2, name="other")])
    (tmp_path / "another.json").write_text(other.to_json())
    assert_crosses(tmp_path / name, model, port)
    (tmp_path / "copy.json").write_text(model.to_json())
    assert bridge.suggest(tmp_path / name, like=port[1]).check is None  # neither is known to be theirs


def test_a_layers_model_of_tensorflow_js(port, tmp_path):
    model = network(tf_keras)
    weights = [{"name": w.name.removesuffix(":0"), "shape": list(w.shape), "dtype": "float32"} for w in model.weights]
    (tmp_path / "w.bin").write_bytes(b"".join(values.tobytes() for values in model.get_weights()))
    topology = {"keras_version": "2.15.0", "model_config": json.loads(model.to_json())}
    document = {"modelTopology": topology, "weightsManifest": [{"paths": ["w.bin"], "weights": weights}]}
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert_crosses(tmp_path / "model.json", model, port)


def test_json_beside_a_tf_checkpoint(port, tmp_path):
    model = network(tf_keras)
    model.save_weights(str(tmp_path / "weights"))
    (tmp_path / "model.json").write_text(model.to_json())
    assert_crosses(tmp_path / "weights", model, port)


class KeywordSpotter(nn.Module):
    @nn.compact
    def __call__(self, x):
        def normalized(x):
            return nn.relu(nn.BatchNorm(use_running_average=True, epsilon=1e-3)(x))

        x = normalized(nn.Conv(64, (10, 4), 2)(x))
        for _ in range(4):
            x = normalized(nn.Conv(64, (3, 3), feature_group_count=64)(x))
            x = normalized(nn.Conv(64, (1, 1))(x))
        return nn.softmax(nn.Dense(12)(nn.avg_pool(x, (25, 5), (25, 5)).reshape(len(x), -1)))


def test_a_published_saved_model_that_keeps_its_metadata_in_its_graph():
    path = CORPUS.with_name("corpus-released") / "sm2-mlperf-kws"
    if not path.is_dir():
        pytest.skip("the corpus of released models is absent")
    x = np.random.default_rng(0).normal(size=(1, 49, 10, 1)).astype(np.float32)
    shapes = jax.eval_shape(KeywordSpotter().init, jax.random.key(0), x)
    rules = bridge.suggest(path, like=bridge.jax.trace(shapes, x, call=KeywordSpotter().apply), optimizer=False)
    assert rules.paired == (19, 19) and not rules.undecided and not rules.assumed


def chain_of(layers):
    return tf_keras.Sequential([tf_keras.Input((6,)), *layers])


def three_like_layers(*numbers):
    """As a process has them that made them in this order."""
    activations = ("tanh", "tanh", None)
    return chain_of(tf_keras.layers.Dense(6, f, name=f"dense_{n}") for f, n in zip(activations, numbers, strict=True))


MLP = nn.Sequential([nn.Dense(6), nn.tanh, nn.Dense(6), nn.tanh, nn.Dense(6)])


@pytest.fixture(scope="module")
def mlp():
    fresh = MLP.init(jax.random.key(0), X)
    return fresh, bridge.jax.trace(fresh, X, call=MLP.apply)


@pytest.mark.parametrize("name", ["m.h5", "m"])
@pytest.mark.parametrize("numbers", [(2, 3, 1), (4, 5, 6)])
def test_weights_of_another_build_go_by_position_as_in_keras(name, numbers, mlp, tmp_path):
    (tmp_path / "m.json").write_text(three_like_layers(1, 2, 3).to_json())
    three_like_layers(*numbers).save_weights(path := str(tmp_path / name))
    (stock := tf_keras.models.model_from_json((tmp_path / "m.json").read_text())).load_weights(path)
    rules = bridge.suggest(path, like=mlp[1], probes=False)
    assert rules.check.ok
    np.testing.assert_allclose(MLP.apply(bridge.jax.load(path, like=mlp[0], rules=rules), X), stock(X), atol=1e-5)


def test_but_not_inside_a_nested_model_which_freezing_reorders_too(mlp, tmp_path):
    (tmp_path / "m.json").write_text(chain_of([three_like_layers(1, 2, 3)]).to_json())
    chain_of([three_like_layers(2, 3, 1)]).save_weights(path := str(tmp_path / "m.h5"))
    rules = bridge.suggest(path, like=mlp[1], probes=False)
    assert rules.check is None and rules.undecided


def test_the_json_of_other_weights_proves_nothing(mlp, tmp_path):
    (tmp_path / "first.json").write_text((model := three_like_layers(1, 2, 3)).to_json())
    for name in ("first.h5", "second.h5"):
        model.save_weights(str(tmp_path / name))
    assert bridge.suggest(tmp_path / "first.h5", like=mlp[1], probes=False).check.ok
    rules = bridge.suggest(tmp_path / "second.h5", like=mlp[1], probes=False)
    assert rules.check is None and "copy it to second.json" in str(rules.notes)


class Dense(tf_keras.layers.Dense):
    def call(self, x):
        return self.activation(x @ (self.kernel * 0.4) + self.bias)


def tanh(x):
    return tf_keras.activations.tanh(1.5 * x)


@pytest.mark.parametrize(("kind", "activation"), [(Dense, "tanh"), (tf_keras.layers.Dense, tanh)])
def test_a_class_or_a_function_that_only_has_the_name_of_one_of_keras(kind, activation, mlp, tmp_path):
    chain_of([kind(6, activation), kind(6, activation), tf_keras.layers.Dense(6)]).save(str(tmp_path / "sm"))
    rules = bridge.suggest(tmp_path / "sm", like=mlp[1], probes=False)
    assert rules.check is None and "is not Keras's" in str(rules.notes)


def test_the_formulas_of_stock_activations_are_no_such_sign(mlp, tmp_path):
    chain_of(tf_keras.layers.Dense(6, name) for name in ("gelu", "swish", "elu")).save(str(tmp_path / "sm"))
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        assert not bridge.suggest(tmp_path / "sm", like=mlp[1], probes=False).check.ok
