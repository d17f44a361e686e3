"""What Keras exports on the JAX backend. A process has one backend, so these share one of their own."""

import os
import sys
from itertools import product
from pathlib import Path

import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import tf
from tests.keras_models import randomise
from tests.support import ROOT, run_python

X = np.random.default_rng(0).normal(size=(2, 4, 6)).astype("f4")


def wired(compute):
    inputs = keras.Input(X.shape[1:])
    return keras.Model(inputs, compute(inputs))


def with_frozen(frozen):
    layers = [keras.layers.Dense(6, "tanh", trainable=number != frozen) for number in range(3)]
    model = wired(lambda x: layers[2](layers[1](layers[0](x))))
    randomise(model.weights)
    return model


def served(path):
    loaded = tf.saved_model.load(str(path))
    return loaded.serve(X)


def step_the_same_layers_must_be_frozen(folder):
    for frozen in range(3):
        with_frozen(frozen).export(folder / str(frozen), verbose=False)
    for exported, live in product(range(3), repeat=2):
        path, model = folder / str(exported), with_frozen(live)
        if exported == live:
            bridge.jax.save(folder / f"new{live}", model, like=path)
            np.testing.assert_allclose(served(folder / f"new{live}"), model(X), atol=1e-5)
            np.testing.assert_allclose(bridge.jax.load(path, like=model)(X), served(path), atol=1e-5)
            continue
        with pytest.raises(bridge.MismatchError, match="freeze the same layers"):
            bridge.jax.load(path, like=model)
        with pytest.raises(bridge.MismatchError, match="freeze the same layers"):
            bridge.jax.save(folder / "refused", model, like=path)


def step_a_traced_model_pairs_with_its_own_export(folder):
    (normalization := keras.layers.Normalization()).adapt(X + 1)
    models = {
        "attention": wired(lambda x: keras.layers.MultiHeadAttention(2, 3)(x, x)),
        "frozen": with_frozen(0),
        "adapted": wired(lambda x: with_frozen(None)(normalization(x))),
    }
    for name, model in models.items():
        model.export(folder / name, verbose=False)
        rules = bridge.suggest(bridge.tf.trace(folder / name, X), like=bridge.jax.trace(model, X), probes=False)
        assert rules.check.ok and not rules.assumed, name


def test_on_the_jax_backend(tmp_path):
    run_python("-m", __name__, tmp_path, cwd=ROOT, env=os.environ | {"KERAS_BACKEND": "jax"})


if __name__ == "__main__":
    step_the_same_layers_must_be_frozen(Path(sys.argv[1]))
    step_a_traced_model_pairs_with_its_own_export(Path(sys.argv[1]))
