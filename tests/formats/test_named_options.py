"""The options of a custom layer in a Keras file, which has no code to show what they do."""

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats.test_model_numbers import AMOUNTS, OUTSIDE, centred, custom, files_of, network, served
from tests.frameworks import tf


def in_a_range(x, low, high):
    return np.float32(low) + (x + 1) * 0.5 * np.subtract(high, low, dtype="f4")


def by_feature(x, of):
    return tf.stack([x[:, 0] - of["age"]["mu"], x[:, 1] - of["fare"]["mu"]], 1)


# What a layer computes, its options, and those of another.
LAYERS = {
    "one value twice": (centred, {"mean": 0.5, "std": 0.5}, {"mean": 0.0, "std": 0.5}),
    "integer": (lambda x, divisor: x / divisor, {"divisor": 255}, {"divisor": 4095}),
    "flag": (lambda x, rescale: x / 2 if rescale else x, {"rescale": True}, {"rescale": False}),
    "none": (lambda x, cap: x if cap is None else tf.minimum(x, cap), {"cap": None}, {"cap": 2.5}),
    "period": (lambda x, base: x + np.sin(np.float32([1, 2]) / base), {"base": 10000}, {"base": 500}),
    "a size": (lambda x, max_len: x / max_len, {"max_len": 10}, {"max_len": 20}),
    "a rate": (lambda x, rate: x * rate, {"rate": 0.85}, {"rate": 1.1}),
    "a range": (in_a_range, {"low": [-1.0, 0.0], "high": [1.0, 2.0]}, {"low": [-1.0, 0.0], "high": [2.0, 1.0]}),
    "as a literal": (
        lambda x, width: tf.cast(tf.cast(x * 10, "int32") // width, "float32"),
        {"width": 10},
        {"width": 5},
    ),
    "preset": (lambda x, dataset: x - len(dataset), {"dataset": "imagenet"}, {"dataset": "cifar"}),
    "exchanged": (by_feature, *({"of": {"age": {"mu": mu}, "fare": {"mu": 6 - mu}}} for mu in (2.5, 3.5))),
}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("case", LAYERS)
def test_each_must_be_the_same_under_its_name(library, case, tmp_path):
    compute, options, others = LAYERS[case]
    source, same, other = (network(library, custom(library, compute, **given)) for given in (options, options, others))
    for name, model in {"source.keras": source, "source.h5": source, "same.keras": same, "other.keras": other}.items():
        model.save(str(tmp_path / name))
    bridge.tf.save(tmp_path / "saved", source)
    export = files_of(other, tmp_path / "other")[-1]
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.convert(tmp_path / "source.keras", tmp_path / "refused", like=export)
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.convert(export, tmp_path / "refused.keras", like=tmp_path / "same.keras")
    for name in ("source.keras", "source.h5", "saved"):
        bridge.convert(tmp_path / name, tmp_path / "new.keras", like=tmp_path / "same.keras", overwrite=True)
        bridge.tf.restore(tmp_path / name, same)
        np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.convert(tmp_path / name, tmp_path / "refused.keras", like=tmp_path / "other.keras")
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(tmp_path / name, other)


@pytest.mark.parametrize("case", ["one value twice", "integer", "exchanged", "a size", "a rate", "a range"])
def test_an_export_shows_the_numbers_among_them(case, tmp_path):
    compute, options, _ = LAYERS[case]
    path, _, export = files_of(source := network(keras, custom(keras, compute, **options)), tmp_path / "files")
    bridge.convert(path, tmp_path / "new", like=export)
    np.testing.assert_allclose(served(tmp_path / "new", AMOUNTS), source(AMOUNTS), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{"max_len": 8}, {"rate": 0.5}], ids=str)
def test_a_live_layers_code_tells_whether_a_size_or_a_rate_is_applied(options, tmp_path):
    class Progress(keras.layers.Layer):
        def __init__(self, max_len=4, rate=0.25, **others):
            super().__init__(**others)
            self.max_len, self.rate = max_len, rate

        def call(self, x):
            return tf.tanh(x / self.max_len) * self.rate

    network(keras, between=Progress()).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", network(keras, between=Progress()))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "m.keras", network(keras, between=Progress(**options)))


def test_and_whether_a_rate_is_a_dropouts(tmp_path):
    class Thinned(keras.layers.Layer):
        def __init__(self, rate, **options):
            super().__init__(**options)
            self.thin = keras.layers.Dropout(rate)

        def call(self, x):
            return self.thin(x)

    (source := network(keras, Thinned(rate=0.1))).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", target := network(keras, Thinned(rate=0.3)))
    np.testing.assert_array_equal(target(AMOUNTS), source(AMOUNTS))


class Autoencoder(keras.Model):
    def __init__(self, width=400, beta=1.0, kl=0.5, dropout=0.1, seed=0, **options):
        super().__init__(**options)
        self.width, self.beta, self.kl, self.score = width, beta, kl, keras.layers.Dense(2)
        self(AMOUNTS)

    def call(self, x):
        self.add_loss(self.kl * tf.reduce_sum(x))
        return self.score(x / self.width)

    def compute_loss(self, x, y, y_pred, **_):
        return self.beta * tf.reduce_sum(y_pred)


def test_but_for_those_that_a_live_models_code_only_trains_with(tmp_path):
    (source := Autoencoder()).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", target := Autoencoder(beta=4.0, kl=0.25, dropout=0.3, seed=1))
    np.testing.assert_array_equal(target(AMOUNTS), source(AMOUNTS))
    with pytest.raises(bridge.MismatchError, match=r"1500 where .* 400"):
        bridge.tf.restore(tmp_path / "m.keras", Autoencoder(width=1500))


def test_a_large_dict_is_kept_as_one_digest(tmp_path):
    def model(first):
        return network(keras, custom(keras, lambda x, table: x, table={f"w{at}": at + first for at in range(5000)}))

    model(1).save(tmp_path / "m.keras")
    bridge.convert(tmp_path / "m.keras", stored := tmp_path / "m.safetensors")
    assert stored.stat().st_size < 10_000
    bridge.tf.restore(stored, model(1))
    with pytest.raises(bridge.MismatchError, match="other values in table"):
        bridge.tf.restore(stored, model(2))


def test_a_text_is_not_passed_on(tmp_path):
    network(keras, custom(keras, lambda x, access: x, access="a secret")).save(tmp_path / "m.keras")
    bridge.convert(tmp_path / "m.keras", tmp_path / "m.safetensors")
    written = (tmp_path / "m.safetensors").read_bytes()
    assert b"access=" in written and b"secret" not in written
