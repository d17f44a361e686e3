"""A Keras model into the export of one that was given other settings, on each backend. Stock TF serves the result."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, ops

import bridge
from tests.rules.test_exported_settings import IDS, WORDS, X, served, waivers
from tests.support import run_on_the_jax_backend

SEQUENCES = X.reshape(4, 4, 4)
SOUND = np.random.default_rng(1).normal(size=(2, 256)).astype("f4")


class Sharpened(layers.Layer):
    def __init__(self, sharpness, **options):
        super().__init__(**options)
        self.sharpness = sharpness

    def call(self, x):
        return self.sharpness * ops.normalize(x)

    def get_config(self):
        return {**super().get_config(), "sharpness": self.sharpness}


class Standardized(layers.Layer):
    def __init__(self, variance, **options):
        super().__init__(**options)
        self.variance = variance

    def call(self, x):
        return x / ops.sqrt(self.variance)

    def get_config(self):
        return {**super().get_config(), "variance": self.variance}


class Smoothed(layers.Layer):
    def __init__(self, momentum, **options):
        super().__init__(**options)
        self.momentum = momentum

    def call(self, x):
        return self.momentum * x + (1 - self.momentum) * ops.flip(x, 0)

    def get_config(self):
        return {**super().get_config(), "momentum": self.momentum}


class Chosen(layers.Layer):
    def __init__(self, wanted, hidden=(64, 32), **options):
        super().__init__(**options)
        self.wanted, self.hidden = wanted, hidden

    def call(self, x):
        return ops.stack([x[:, column] for column in self.wanted], 1)

    def get_config(self):
        return {**super().get_config(), "wanted": self.wanted, "hidden": self.hidden}


class Fields(layers.Layer):
    def __init__(self, sizes, **options):
        super().__init__(**options)
        self.sizes = sizes

    def call(self, ids):
        return ids + np.cumsum([0, *self.sizes[:-1]], dtype="int32")

    def get_config(self):
        return {**super().get_config(), "sizes": self.sizes}


class Parts(Fields):
    def call(self, x):
        first = self.sizes[0]
        return ops.concatenate([x[:, :first], ops.tanh(x[:, first:])], 1)


def wired(x, *steps, library=keras):
    y = inputs = library.Input(x.shape[1:], dtype="string" if x.dtype == object else x.dtype.name)
    for step in steps:
        y = step(y)
    return library.Model(inputs, y), tf.constant(x) if x.dtype == object else x


def joined(order):
    inputs = {name: keras.Input((2,), name=name) for name in ("age", "spend")}
    output = layers.Dense(3)(layers.Concatenate()([inputs[name] for name in order]))
    return keras.Model(inputs, output), {"age": X[:, :2], "spend": X[:, 2:]}


def side_by_side(x, parts):
    return wired(x, lambda x: layers.Concatenate()(parts(x)), layers.Dense(2))


def with_columns(columns):
    return side_by_side(X, lambda x: [x[:, at : at + 1] for at in columns])


def with_flags(ids):
    return side_by_side(IDS[:, :1], lambda x: [ops.cast(ops.equal(x, each), "float32") for each in ids])


def before_a_layer(step):
    return wired(X, step, layers.Dense(2, name="head"))


def filling_in(value):
    return lambda x: ops.where(x < 0, ops.full_like(x, value), x)


def spectrum(rate):
    return layers.MelSpectrogram(fft_length=64, sequence_stride=64, num_mel_bins=4, sampling_rate=rate)


def twice_normalized(epsilon):
    return wired(X, layers.Dense(3), layers.BatchNormalization(), layers.LayerNormalization(epsilon=epsilon))


# A model and an input for a setting, the template's setting, and the source's.
CASES = {
    "padding": (lambda value: wired(np.float32(IDS)[:, ::-1, None], layers.Masking(value), layers.GRU(2)), -1.0, 0.0),
    "epsilon": (
        lambda epsilon: wired(X / 99, layers.Dense(3), layers.LayerNormalization(epsilon=epsilon)),
        1e-3,
        1e-12,
    ),
    "batch epsilon": (lambda epsilon: wired(X, layers.Dense(3), layers.BatchNormalization(epsilon=epsilon)), 1e-3, 0.1),
    "another layer's epsilon": (twice_normalized, 0.1, 1e-3),
    "slope": (lambda slope: wired(X, layers.Dense(3), layers.LeakyReLU(slope), layers.Dense(2)), 0.2, 0.1),
    "option": (lambda sharpness: wired(X, layers.Dense(3), Sharpened(sharpness)), 30.0, 16.0),
    "root of an option": (
        lambda variance: wired(X, layers.Dense(3), Standardized(variance), layers.Dense(2)),
        3.1,
        9.4,
    ),
    "named like training": (lambda momentum: before_a_layer(Smoothed(momentum)), 0.31, 0.74),
    "one head": (lambda at: wired(X, layers.Dense(3), lambda y: ops.take(y, at, axis=1)), 1, 2),
    "order of features": (joined, ("age", "spend"), ("spend", "age")),
    "columns": (with_columns, (0, 2), (0, 3)),
    "order of columns": (with_columns, (0, 2), (2, 0)),
    "a layer's columns": (lambda wanted: wired(X, Chosen(wanted), layers.Dense(2)), [0, 1], [3, 1]),
    "a layer's fields": (lambda sizes: wired(IDS, Fields(sizes), layers.Embedding(19, 2)), [5, 6, 8], [6, 5, 8]),
    "cap": (lambda cap: wired(X * 9, layers.Dense(3), layers.ReLU(cap), layers.ELU(), layers.Dense(2)), 6.0, 2.0),
    "value for NaN": (lambda value: before_a_layer(lambda x: ops.nan_to_num(ops.sqrt(x), nan=value)), 2.5, 3.5),
    "fill value": (lambda value: before_a_layer(filling_in(value)), 2.5, 3.5),
    "fallback": (lambda value: wired(X, layers.Dense(2), filling_in(value)), 3.5, 3.6),
    "threshold": (lambda least: before_a_layer(layers.ReLU(threshold=least)), 0.5, 1.5),
    "split": (lambda at: before_a_layer(lambda x: ops.concatenate(ops.split(x, [at], 1)[::-1], 1)), 1, 2),
    "roll": (lambda by: before_a_layer(lambda x: x - ops.roll(x, by, 1)), 1, 2),
    "lag": (lambda by: before_a_layer(lambda x: x - ops.pad(x, [[0, 0], [by, 0]])[:, :4]), 1, 2),
    "side of a padding": (lambda ends: wired(SEQUENCES, layers.ZeroPadding1D(ends), layers.Dense(2)), (0, 2), (2, 0)),
    "logarithm": (lambda step: before_a_layer(lambda x: step(ops.abs(x))), ops.log1p, ops.abs),
    "crop": (lambda ends: wired(SEQUENCES, layers.Cropping1D(ends), layers.Dense(2)), (1, 2), (2, 1)),
    "every other column": (lambda start: wired(X, lambda x: x[:, start::2], layers.Dense(2)), 0, 1),
    "reversed channels": (lambda by: wired(SEQUENCES, lambda x: x[:, :, ::by], layers.Dense(2)), -1, 1),
    "pooled position": (lambda at: wired(SEQUENCES, layers.Dense(3), lambda x: x[:, at], layers.Dense(2)), 0, -1),
    "class": (lambda at: wired(X, layers.Dense(3, "softmax"), lambda y: y[:, at]), 0, 1),
    "order of ids": (with_flags, (0, 4), (4, 0)),
    "buckets": (lambda count: wired(IDS, lambda ids: ids % count, layers.Embedding(5, 2)), 3, 5),
    "width of buckets": (lambda width: wired(IDS, lambda ids: ids // width, layers.Embedding(5, 2)), 2, 3),
    "first id": (lambda first: wired(IDS, lambda ids: ids + first, layers.Embedding(8, 2)), 2, 1),
    "counts": (lambda mode: wired(IDS // 2, layers.CategoryEncoding(3, mode), layers.Dense(2)), "multi_hot", "count"),
    "sampling rate": (lambda rate: wired(SOUND, spectrum(rate), layers.Dense(2)), 8000, 16000),
}
ONLY_ON_TF = {
    "skewed columns": (
        lambda mask: before_a_layer(lambda x: ops.where(np.array(mask, bool), x * x, x)),
        [1, 0] * 2,
        [0, 1] * 2,
    ),
    "shrinkage": (lambda by: before_a_layer(lambda x: ops.soft_shrink(x, by)), 0.3, 0.7),
    "masked word": (lambda word: wired(WORDS, layers.Hashing(5, mask_value=word), layers.Embedding(5, 2)), "", "tea"),
    "fused epsilon": (
        lambda epsilon: wired(X, tf_keras.layers.LayerNormalization(epsilon=epsilon), library=tf_keras),
        1e-4,
        0.1,
    ),
}


def fits_only_with_its_own_settings(case, folder):
    make, old, new = (CASES | ONLY_ON_TF)[case]
    for name, setting in (("template", old), ("alike", new), ("source.keras", new)):
        keras.backend.clear_session()
        model, x = make(setting)
        expected = model(x)
        (model.save if name == "source.keras" else model.export)(str(folder / name))
    source = folder / "source.keras"
    save = (bridge.jax if keras.backend.backend() == "jax" else bridge.tf).save
    bridge.convert(source, folder / "right", like=folder / "alike")
    save(folder / "live", model, like=folder / "alike")
    for written in ("right", "live"):
        np.testing.assert_allclose(served(folder / written, x), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        save(folder / "out", model, like=folder / "template")
    with pytest.raises(bridge.MismatchError, match="outside its variables") as refusal:
        bridge.convert(source, folder / "out", like=folder / "template")
    bridge.convert(source, folder / "out", like=folder / "template", exclude=waivers(refusal))
    assert not np.allclose(served(folder / "out", x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES | ONLY_ON_TF)
def test_a_keras_model_fits_an_export_only_with_its_own_settings(case, tmp_path):
    fits_only_with_its_own_settings(case, tmp_path)


def all_fit_only_with_their_own(folder):
    for case in CASES:
        print("case:", case)
        Path(folder, case).mkdir()
        fits_only_with_its_own_settings(case, Path(folder, case))


def test_and_so_on_the_jax_backend(tmp_path):
    code = f"import {__name__} as tests; tests.all_fit_only_with_their_own({str(tmp_path)!r})"
    run_on_the_jax_backend("-c", code)


def test_a_concatenation_along_another_axis_is_refused_though_the_weights_fit(tmp_path):
    def flattened(axis):
        both = layers.Concatenate(axis)
        return wired(SEQUENCES, lambda x: both([layers.Dense(4)(x), x]), layers.Flatten(), layers.Dense(1))[0]

    (source := flattened(1)).export(tmp_path / "source")
    flattened(1).export(tmp_path / "alike")
    flattened(-1).export(tmp_path / "template")
    bridge.convert(tmp_path / "source", tmp_path / "right", like=tmp_path / "alike")
    np.testing.assert_allclose(served(tmp_path / "right", SEQUENCES), source(SEQUENCES), atol=1e-5)
    with pytest.raises(bridge.MismatchError, match="with other settings"):
        bridge.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "template")


def test_each_keras_counts_that_axis_from_another_end(tmp_path):
    def both_ways(library):
        return wired(SEQUENCES, library.layers.Bidirectional(library.layers.LSTM(2), name="both"), library=library)[0]

    (source := both_ways(tf_keras)).export(str(tmp_path / "source"))
    both_ways(keras).export(tmp_path / "template")
    bridge.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", SEQUENCES), source(SEQUENCES), rtol=1e-4, atol=1e-6)


def recurrent(library):
    return wired(SEQUENCES, library.layers.Masking(name="mask"), library.layers.GRU(2, name="gru"), library=library)[0]


def test_each_keras_masks_with_its_own_steps(tmp_path):
    (source := recurrent(tf_keras)).export(str(tmp_path / "source"))
    recurrent(keras).export(tmp_path / "template")
    bridge.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", SEQUENCES), source(SEQUENCES), rtol=1e-4, atol=1e-6)


def test_sizes_of_parts_are_no_columns(tmp_path):
    source, template = (wired(X, Parts([1, 3], name="parts"), layers.Dense(2, name="head"))[0] for _ in range(2))
    source.save(tmp_path / "source.keras")
    template.export(tmp_path / "template")
    bridge.convert(tmp_path / "source.keras", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", X), source(X), rtol=1e-4, atol=1e-6)


def test_sizes_that_tf_works_out_for_a_fixed_batch_are_no_settings(tmp_path):
    source, template = (
        wired(IDS, layers.IntegerLookup(vocabulary=[3, 4], output_mode="multi_hot"), layers.Dense(2))[0] for _ in "st"
    )
    source.export(tmp_path / "source")
    template.export(tmp_path / "template", input_signature=[tf.TensorSpec(IDS.shape, "int32")])
    bridge.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", IDS), source(IDS), rtol=1e-5)


IN_WIRING = {
    "boundaries": lambda values: lambda x: ops.cast(ops.digitize(x, values), "float32"),
    "sorted boundaries": lambda values: lambda x: ops.cast(ops.searchsorted(values, x), "float32"),
    "table": lambda values: lambda x: ops.take(values, ops.cast(x > 0, "int32")),
}


@pytest.mark.parametrize("case", IN_WIRING)
def test_a_save_remembers_the_arrays_in_its_wiring(case, tmp_path):
    source, alike, other = (before_a_layer(IN_WIRING[case](np.float32([-1, at, 2])))[0] for at in (0, 0, 1))
    bridge.tf.save(tmp_path / "saved", source)
    bridge.tf.restore(tmp_path / "saved", alike)
    np.testing.assert_array_equal(alike(X), source(X))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(tmp_path / "saved", other)


def test_nor_is_the_length_that_a_recurrent_layer_stacks(tmp_path):
    source, template = (wired(x, layers.GRU(2, return_sequences=True))[0] for x in (SEQUENCES, SEQUENCES[:, :3]))
    source.export(tmp_path / "source")
    template.export(tmp_path / "template")
    bridge.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", SEQUENCES[:, :3]), source(SEQUENCES)[:, :3], atol=1e-5)


def test_an_option_that_is_named_like_training_counts_where_it_is_served(tmp_path):
    source, x = before_a_layer(Smoothed(0.74))
    source.save(tmp_path / "source.keras")
    bridge.tf.restore(tmp_path / "source.keras", alike := before_a_layer(Smoothed(0.74))[0])
    np.testing.assert_array_equal(alike(x), source(x))
    with pytest.raises(bridge.MismatchError, match="momentum"):
        bridge.tf.restore(tmp_path / "source.keras", before_a_layer(Smoothed(0.31))[0])
    before_a_layer(Smoothed(0.31))[0].save(tmp_path / "template.keras")
    with pytest.raises(bridge.MismatchError, match="momentum"):
        bridge.convert(tmp_path / "source.keras", tmp_path / "out.keras", like=tmp_path / "template.keras")
