"""An export whose Normalization layer computes with other statistics than its variables hold."""

import re

import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import tf

X = np.random.default_rng(0).normal(3, 2, (5, 6)).astype("f4")


def assert_only_served_statistics_load(folder, policy, load):
    def model():
        layers = [keras.layers.Normalization(dtype=policy), keras.layers.Dense(3, dtype="float32")]
        return keras.Sequential([keras.Input((6,)), *layers])

    (adapted := model()).layers[0].adapt(X)
    (assigned := model()).set_weights(adapted.get_weights())
    adapted.export(folder / "adapted", verbose=False)
    assigned.export(folder / "assigned", verbose=False)
    loaded = tf.saved_model.load(str(folder / "assigned"))
    assert not np.allclose(loaded.serve(X), adapted(X), atol=0.1)
    load(folder / "adapted", target := model())
    np.testing.assert_array_equal(target(X), adapted(X))
    bridge.convert(folder / "assigned", folder / "converted")
    for name in ("assigned", "converted"):
        with pytest.raises(bridge.MismatchError, match="does not serve the statistics") as refusal:
            load(folder / name, model())
        load(folder / name, target := model(), exclude=re.findall("exclude='(.*?)'", str(refusal.value)))
        np.testing.assert_array_equal(target(X), adapted(X))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_it_is_no_source_until_the_variables_are_said_to_be_right(policy, tmp_path):
    assert_only_served_statistics_load(tmp_path, policy, bridge.tf.restore)
