"""Keras 3 on this environment's JAX. A process has one backend, so this starts its own."""

import sys
from importlib.metadata import version

import numpy as np
import pytest

import bridge
from tests.support import assert_same, run_on_the_jax_backend


@pytest.mark.skipif(version("keras").startswith("2."), reason="Keras 2 has no JAX backend")
def test_a_model_is_saved_loaded_and_traced(tmp_path):
    run_on_the_jax_backend("-m", __name__, tmp_path / "c")


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    import keras

    x = np.ones((2, 3), "f4")
    old, new = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="head")]) for _ in range(2))
    bridge.jax.save(sys.argv[1], {"model": old, "epoch": 3})
    assert bridge.jax.load(sys.argv[1], like={"model": new, "epoch": 0})["epoch"] == 3
    assert_same(new(x), old(x))
    assert bridge.suggest(bridge.jax.trace(old, x), like=bridge.jax.trace(new, x)).check.ok
