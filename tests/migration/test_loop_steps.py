"""A loop's own step beside the counts of its optimizers, and optimizer state under any name."""

import keras
import numpy as np
import optax
import pytest

import bridge
from tests.frameworks import tf


def tf_run(updates, step):
    """One weight and one Adam for each number of updates."""
    root = {"step": tf.Variable(step)}
    for size, count in enumerate(updates, 2):
        weight, optimizer = keras.Variable(np.ones(size, "f4"), name=f"w{size}"), keras.optimizers.Adam()
        optimizer.build([weight])
        optimizer.iterations.assign(count)
        root |= {f"w{size}": weight, f"optimizer{size}": optimizer}
    return root


def saved(root, folder):
    bridge.tf.save(folder / "tf", root)
    return folder / "tf"


def jax_state(root, tx=None):
    weights = {name: np.zeros(root[name].shape, "f4") for name in root if name.startswith("w")}
    return weights | {f"opt{name}": (tx or optax.adam(0.1)).init({name: weights[name]}) for name in weights}


@pytest.mark.parametrize("updates", [(5,), (10, 5)])
def test_the_reversed_rules_fill_a_step_that_jax_does_not_keep(updates, tmp_path):
    root = tf_run(updates, 5)
    rules = bridge.suggest(root, like=jax_state(root))
    assert not rules.assumed and not rules.undecided
    bridge.tf.save(tmp_path / "tf", tf_run([3 * count for count in updates], 15))
    bridge.jax.save(tmp_path / "jax", bridge.jax.load(tmp_path / "tf", like=jax_state(root), rules=rules))
    bridge.tf.restore(tmp_path / "jax", root, rules=rules.inverse())
    assert root["step"].numpy() == 15 and root["optimizer2"].iterations.numpy() == 3 * updates[0]


def test_a_step_that_goes_with_no_optimizer_is_an_assumption_both_ways(tmp_path):
    root = tf_run((10, 20), 7)
    there = bridge.suggest(root, like=jax_state(root))
    assert "step: no optimizer counts as this does" in there.assumed[0]
    state = bridge.jax.load(saved(root, tmp_path), like=jax_state(root), rules=there.accept())
    assert "step: no count of the source's is for this" in bridge.suggest(state, like=root).assumed[0]


def test_injected_settings_are_no_weights_under_any_name(tmp_path):
    root = tf_run((5,), 5)
    like = jax_state(root, optax.inject_hyperparams(optax.adam)(0.1))
    state = bridge.jax.load(saved(root, tmp_path), like=like, rules=bridge.suggest(root, like=like))
    assert state["optw2"].count == 5 and state["optw2"].hyperparams["learning_rate"] == np.float32(0.001)
