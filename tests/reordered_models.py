"""Keras models that compute one function, whichever order their like layers are made, listed and called in."""

import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import tf
from tests.keras_models import randomise

ROWS = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("f4")


def subclass(order, make, join, given=lambda x, key: x):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = {key: make() for key in order}

        def call(self, x):
            return join({key: part(given(x, key)) for key, part in self.parts.items()})

    return Net()


def dense():
    return keras.layers.Dense(6)


def attend(made):
    return keras.ops.softmax(keras.ops.einsum("bqd,bkd->bqk", made["a"], made["b"]))


def gated(made):
    first, second = (keras.ops.silu(value) if key == "a" else value for key, value in made.items())
    return first * second


class Twice(keras.layers.Layer):
    def __init__(self, order):
        super().__init__()
        self.made = {key: self.add_weight(shape=(6, 6)) for key in order}

    def call(self, x):
        return keras.ops.tanh(x @ self.made["a"]) @ self.made["b"]


# How each is built from an order of "a" and "b", and its input.
REORDERED = {
    "features": (
        lambda order: subclass(order, dense, lambda made: sum(made.values()), lambda x, key: x[key]),
        {"a": ROWS, "b": -ROWS},
    ),
    "heads": (lambda order: subclass(order, dense, dict), ROWS),
    "attention": (lambda order: subclass(order, dense, attend), ROWS),
    "gate": (lambda order: subclass(order, dense, gated), ROWS),
    "own weights": (lambda order: keras.Sequential([keras.Input(ROWS.shape[1:]), Twice(order)]), ROWS),
}


def assert_only_one_order_fits(case, folder, restore, save):
    build, x = REORDERED[case]
    source, same, other = models = [build(order) for order in ("ab", "ab", "ba")]
    for model, name in zip(models, ("source", "same", "other"), strict=True):
        model(x)
        randomise(model.weights)
        model.export(folder / name, verbose=False)
    save(folder / "new", source, like=folder / "same")
    restore(folder / "new", same)
    np.testing.assert_array_equal(keras.tree.flatten(same(x)), keras.tree.flatten(source(x)))
    for refused in (
        lambda: restore(folder / "source", other),
        lambda: save(folder / "refused", source, like=folder / "other"),
        lambda: bridge.convert(folder / "source", folder / "refused", like=folder / "other"),
    ):
        with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
            refused()


def assert_dilated_branches_need_a_trace(folder, restore, trace):
    """Only their settings set them apart, and a sum takes them in either order."""

    def build(rates):
        inputs = keras.Input(ROWS.shape[1:])
        branches = [keras.layers.Conv1D(6, 3, padding="same", dilation_rate=rate)(inputs) for rate in rates]
        return keras.Model(inputs, keras.layers.Add()(branches))

    for name, rates in {"source": (1, 2), "same": (1, 2), "other": (2, 1), "equal": (1, 1)}.items():
        build(rates).export(folder / name, verbose=False)
    source = tf.saved_model.load(str(folder / "source"))
    restore(folder / "equal", build((1, 1)))
    bridge.convert(folder / "source", folder / "new", like=folder / "same")
    published = tf.saved_model.load(str(folder / "new"))
    np.testing.assert_array_equal(published.serve(ROWS), source.serve(ROWS))
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(folder / "source", folder / "refused", like=folder / "other")
    for model in (build((1, 2)), build((2, 1))):
        with pytest.raises(bridge.MismatchError, match="draft rules from a trace"):
            restore(folder / "source", model)
    model = build((1, 2))
    rules = bridge.suggest(bridge.tf.trace(folder / "source", ROWS), like=trace(model, ROWS), probes=False)
    restore(folder / "source", model, rules=rules)
    np.testing.assert_allclose(model(ROWS), source.serve(ROWS), atol=1e-5)
