"""A port that has in its code the statistics which the old model keeps in variables."""

import keras
import numpy as np
import pytest

import bridge
from tests.formats.test_model_numbers import AMOUNTS, served


def exported(path, amounts):
    (norm := keras.layers.Normalization(name="norm")).adapt(amounts)
    model = keras.Sequential([keras.Input((2,)), norm, keras.layers.Dense(3, bias_initializer="normal")])
    model.export(str(path), verbose=False)
    return path


def port(params, x):
    return (x - AMOUNTS.mean(0)) / AMOUNTS.std(0) @ params["kernel"] + params["bias"]


@pytest.mark.filterwarnings("ignore::bridge.BridgeWarning")  # of what partial=True leaves
@pytest.mark.parametrize("options", [{"exclude": "norm"}, {"partial": True}], ids=str)
def test_its_rules_refuse_a_file_that_was_adapted_again(options, tmp_path):
    old, other = exported(tmp_path / "old", AMOUNTS), exported(tmp_path / "other", AMOUNTS + 1)
    params = {"kernel": np.ones((2, 3), "f4"), "bias": np.ones(3, "f4")}
    rules = bridge.suggest(bridge.tf.trace(old, AMOUNTS), like=bridge.jax.trace(params, AMOUNTS, call=port))
    loaded = bridge.jax.load(old, like=params, rules=rules, **options)
    np.testing.assert_allclose(port(loaded, AMOUNTS), served(old, AMOUNTS), atol=1e-5)
    with pytest.raises(bridge.RuleError, match="not what it was when the rules were drafted"):
        bridge.jax.load(other, like=params, rules=rules, **options)
    bridge.jax.save(tmp_path / "new", params, like=old, rules=rules.inverse(), partial=True)
    np.testing.assert_allclose(served(tmp_path / "new", AMOUNTS), port(params, AMOUNTS), atol=1e-5)
    with pytest.raises(bridge.MismatchError, match="another mean"):
        bridge.jax.save(tmp_path / "refused", params, like=other, rules=rules.inverse(), partial=True)
