"""Rules for a port that has a model's statistics in its code, or takes ids, against that model's later files."""

import flax.linen as nn
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import bridge
from tests.rules.test_exported_settings import served

ROWS = (np.random.default_rng(0).normal(size=(200, 4, 3)) * [1, 30, 0.2] + [5, 100, -1]).astype("f4")
X = ROWS[:2]


def forecaster(rows, times=1):
    norms = [layers.Normalization() for _ in range(times)]
    for norm in norms:
        norm.adapt(rows)
    return keras.Sequential([keras.Input((4, 3)), *norms, layers.Dense(4, "relu"), layers.GRU(4), layers.Dense(2)])


class Forecaster(nn.Module):
    shift: float = 0

    @nn.compact
    def __call__(self, x):
        standardized = (x - ROWS.mean((0, 1)) - self.shift) / ROWS.std((0, 1))
        return nn.Dense(2)(nn.RNN(nn.GRUCell(4))(nn.relu(nn.Dense(4)(standardized)))[:, -1])


def exported(model, path):
    model.export(path, verbose=False)
    return path


@pytest.mark.parametrize("by_path", [False, True], ids=["live", "path"])
def test_adapted_statistics_may_be_in_the_ports_code(by_path, tmp_path):
    keras.utils.set_random_seed(0)
    first = exported(model := forecaster(ROWS), tmp_path / "first")
    params = Forecaster().init(jax.random.key(0), X)
    source = bridge.tf.trace(first if by_path else model, X)
    rules = bridge.suggest(source, like=bridge.jax.trace(params, X, call=Forecaster().apply))
    trained = jax.tree.map(lambda leaf: np.asarray(leaf) * 1.5, bridge.jax.load(first, like=params, rules=rules))
    expected = Forecaster().apply(trained, X)
    bridge.jax.save(tmp_path / "right", trained, like=first, rules=rules.inverse())
    np.testing.assert_allclose(served(tmp_path / "right", X), expected, atol=1e-4)
    bridge.tf.restore(trained, rebuilt := forecaster(ROWS), rules=rules.inverse())
    np.testing.assert_allclose(rebuilt(X), expected, atol=1e-4)

    later = exported(adapted_again := forecaster(ROWS + 1), tmp_path / "later")
    with pytest.raises(bridge.RuleError, match="is not what it was when the rules were drafted"):
        bridge.jax.load(later, like=params, rules=rules)
    with pytest.raises(bridge.MismatchError, match="normalization"):
        bridge.jax.save(tmp_path / "out", trained, like=later, rules=rules.inverse())
    with pytest.raises(bridge.MismatchError, match="normalization"):
        bridge.tf.restore(trained, adapted_again, rules=rules.inverse())
    with pytest.raises(bridge.MismatchError, match="normalization"):
        bridge.tf.restore(trained, forecaster(ROWS, times=2), rules=rules.inverse())
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        bridge.suggest(source, like=bridge.jax.trace(params, X, call=Forecaster(0.5).apply))


def test_rules_refuse_a_later_file_with_another_vocabulary(tmp_path):
    def lookup(name, words):
        given = keras.Input((), dtype="string")
        ids = layers.StringLookup(vocabulary=words, name="animals")(given)
        return exported(keras.Model(given, layers.Embedding(4, 2)(ids)), tmp_path / name)

    first, retrained = lookup("first", ["cat", "dog", "eel"]), lookup("retrained", ["cat", "dog", "eel"])
    table = {"rows": np.zeros((4, 2), "f4")}
    port = bridge.jax.trace(table, np.int32([3, 1]), call=lambda table, ids: table["rows"][ids])
    rules = bridge.suggest(bridge.tf.trace(first, np.array([b"eel", b"cat"], object)), like=port)
    rows = bridge.jax.load(retrained, like=table, rules=rules)["rows"]
    np.testing.assert_array_equal(rows[3], served(retrained, tf.constant(["eel"]))[0])
    reordered = lookup("reordered", ["eel", "cat", "dog"])
    with pytest.raises(bridge.RuleError, match="animals/static-keys .* when the rules were drafted"):
        bridge.jax.load(reordered, like=table, rules=rules)
    rows = bridge.jax.load(reordered, like=table, rules=rules, exclude="animals/static-*")["rows"]
    np.testing.assert_array_equal(rows[1], served(reordered, tf.constant(["eel"]))[0])


class Counting(layers.Layer):
    def build(self, shape):
        self.count = self.add_weight((), "ones", name="count", trainable=False)

    def call(self, x):
        return x / self.count


def test_rules_do_not_spare_a_float_that_is_named_count():
    def regressor(*more):
        return keras.Sequential([keras.Input((4, 3)), layers.Dense(2, name="fit"), *more])

    params = nn.Dense(2).init(jax.random.key(0), X)
    rules = bridge.suggest(bridge.tf.trace(regressor(), X), like=bridge.jax.trace(params, X, call=nn.Dense(2).apply))
    with pytest.raises(bridge.MismatchError, match="count +not in the checkpoint"):
        bridge.tf.restore(jax.tree.map(np.asarray, params), regressor(Counting()), rules=rules.inverse())
