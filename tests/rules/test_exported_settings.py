"""Two models whose weights fit, and whose code was given other settings. Stock TF serves what is written."""

import os
import re

import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import bridge
from tests.support import ROOT, run_python

X = np.random.default_rng(0).normal(size=(16, 4)).astype("f4")
WORDS = np.array([["north", "tea"], ["south", "rye"], ["east", "oats"], ["west", "figs"]], object)
LINES = np.array(["1,2,3,4,5", "9,7,5,3,1"], object)
IDS = np.int32([[0, 3, 1], [4, 2, 5]])


def example(row):
    features = {key: {"float_list": {"value": [value]}} for key, value in zip("abcde", (*row, 2), strict=True)}
    return tf.train.Example(features={"feature": features}).SerializeToString()


EXAMPLES = np.array(list(map(example, X)), object)


def parsed(keys, w, examples):
    features = tf.io.parse_example(examples, {key: tf.io.FixedLenFeature([1], tf.float32) for key in keys})
    return tf.concat([features[key] for key in keys], 1) @ w


def boxes_kept(overlap, w, x):
    boxes = tf.sigmoid((x @ w)[:, :4]) / 2 + [0, 0, 0.5, 0.5]
    return tf.size(tf.image.non_max_suppression(boxes, (x @ w)[:, 4], 16, overlap))


def hashed(w, text):
    return tf.gather(w, tf.strings.to_hash_bucket_fast(text, 4))


def compiled(function):
    return lambda setting, w, x: jax2tf.convert(lambda w, x: function(setting, w, x), with_gradient=False)(w, x)


def quantized(x, highest=6.0, bits=8):
    return tf.quantization.fake_quant_with_min_max_args(x, 0, highest, bits)


def in_a_loop(shift, w, x):
    return tf.while_loop(lambda n, _: n < 2, lambda n, h: (n + 1, tf.roll(h, shift, 1)), (0, x @ w))[1]


def in_branches(shifts, w, x):
    return tf.cond(x[0, 0] > 0, lambda: tf.roll(x @ w, shifts[0], 1), lambda: tf.roll(x @ w, shifts[1], 1))


def calibrated(rate, w, x):
    chance = 1 / (1 + 2 ** -(x @ w))
    return chance / (chance + (1 - chance) / rate)


# A model of a setting, a weight and an input; that input; and two settings.
CASES = {
    "order of parsed features": (parsed, EXAMPLES, "abcd", "bacd"),
    "key of a parsed feature": (parsed, EXAMPLES, "abcd", "abce"),
    "columns of a table": (
        lambda columns, w, x: tf.stack(tf.io.decode_csv(x, [0.0] * 4, select_cols=columns), 1) @ w,
        LINES,
        [0, 1, 2, 3],
        [0, 1, 2, 4],
    ),
    "quantized range": (lambda highest, w, x: quantized(x @ w, highest), X, 6.0, 1.5),
    "quantized bits": (lambda bits, w, x: quantized(x @ w, bits=bits), X, 8, 3),
    "blocked items": (lambda ids, w, x: x @ w - 50 * tf.reduce_sum(tf.one_hot(ids, 6), 0), X, [0, 1], [3, 4]),
    "items in stock": (lambda count, w, x: tf.where(tf.sequence_mask(count, 6), x @ w, -50.0), X, 3, 5),
    "overlap of boxes": (boxes_kept, X, 0.7, 0.2),
    "separator": (lambda mark, w, x: hashed(w, tf.strings.join([x[:, 0], x[:, 1]], mark)), WORDS, "_", "_x_"),
    "salt": (lambda salt, w, x: hashed(w, salt + x[:, 0]), WORDS, "a:", "b:"),
    "axis": (lambda axis, w, x: tf.nn.softmax(tf.cumsum(x @ w, axis)), X, 0, 1),
    "in a loop": (in_a_loop, X, 1, 2),
    "after a draw": (lambda bits, w, x: quantized(x @ w + tf.floor(tf.random.uniform([6])), bits=bits), X, 8, 3),
    "in which branch": (in_branches, X, (1, 2), (2, 1)),
    "compiled columns": (compiled(lambda at, w, x: x[:, at : at + 2] @ w[:2]), X, 0, 2),
    "compiled class": (compiled(lambda at, w, x: (x @ w)[:, at]), X, 0, 1),
    "compiled labels": (compiled(lambda at, w, x: [(x @ w)[:, each] for each in at]), X, (0, 1), (1, 0)),
    "compiled buckets": (compiled(lambda count, w, x: jnp.take(w, x % count, 0)), IDS, 3, 4),
}


def model(function, setting, x, seed):
    root = tf.Module()
    root.w = tf.Variable(np.random.default_rng(seed).normal(size=(4, 6)).astype("f4"))
    spec = tf.TensorSpec.from_tensor(tf.constant(x))
    root.serve = tf.function(lambda x: function(setting, root.w, x), input_signature=[spec], autograph=False)
    return root


def exported(root, path):
    tf.saved_model.save(root, str(path), root.serve, tf.saved_model.SaveOptions(experimental_custom_gradients=False))
    return path


def served(path, x):
    loaded = tf.saved_model.load(str(path))
    return np.asarray(loaded.serve(x))


def waivers(refusal):
    return re.findall("exclude='(.*?)'", str(refusal.value))


@pytest.mark.parametrize("case", CASES)
def test_an_export_fits_a_template_only_with_its_own_settings(case, tmp_path):
    function, x, old, new = CASES[case]
    source = exported(retrained := model(function, new, x, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "right", like=exported(model(function, new, x, 0), tmp_path / "alike"))
    np.testing.assert_array_equal(served(tmp_path / "right", x), retrained.serve(x))

    template = exported(model(function, old, x, 0), tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="outside its variables") as refusal:
        bridge.convert(source, tmp_path / "out", like=template)
    bridge.convert(source, tmp_path / "out", like=template, exclude=waivers(refusal))
    assert not np.array_equal(served(tmp_path / "out", x), retrained.serve(x))
    assert not bridge.diff(source, tmp_path / "out").equal

    bridge.tf.save(tmp_path / "live", retrained, like=tmp_path / "alike")
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.save(tmp_path / "stale", retrained, like=template)
    bridge.tf.restore(source, loaded := tf.saved_model.load(str(tmp_path / "alike")))
    np.testing.assert_array_equal(loaded.serve(x), retrained.serve(x))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(source, tf.saved_model.load(str(template)))


def test_a_conversion_remembers_them(tmp_path):
    function, x, old, new = CASES["quantized bits"]
    bridge.convert(exported(model(function, new, x, 1), tmp_path / "source"), tmp_path / "store")
    bridge.convert(tmp_path / "store", tmp_path / "right", like=tmp_path / "source")
    with pytest.raises(bridge.MismatchError, match="with other settings"):
        bridge.convert(tmp_path / "store", tmp_path / "out", like=exported(model(function, old, x, 0), tmp_path / "t"))


def test_a_rate_of_dropout_may_differ(tmp_path):
    def dropped(rate, w, x):
        return tf.nn.dropout(x @ w, rate)

    source = exported(retrained := model(dropped, 0.3, X, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "out", like=exported(model(dropped, 0.1, X, 0), tmp_path / "template"))
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path / "out")).w, retrained.w)


def test_another_batch_size_is_no_setting(tmp_path):
    def flattened(_, w, x):
        return tf.reshape(x @ w, [x.shape[0] * 6])

    source = exported(model(flattened, None, X, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "out", like=exported(model(flattened, None, X[:2], 0), tmp_path / "template"))
    np.testing.assert_allclose(served(tmp_path / "out", X[:2]), served(source, X)[:12], rtol=1e-5)


@pytest.mark.parametrize("form", ["frozen", "jax2tf"])
def test_a_factor_is_compared_between_exporters(form, tmp_path):
    retrained = model(calibrated if form == "frozen" else compiled(calibrated), 0.3, X, 1)
    source, rules = exported(retrained, tmp_path / "source"), None
    if form == "frozen":
        graph = convert_variables_to_constants_v2(retrained.serve.get_concrete_function()).graph
        (source := tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
        rules = bridge.Rules([bridge.Rule(name, "w") for name in bridge.open(source)])
    bridge.convert(source, tmp_path / "right", like=exported(model(calibrated, 0.3, X, 0), tmp_path / "a"), rules=rules)
    np.testing.assert_allclose(served(tmp_path / "right", X), retrained.serve(X), rtol=1e-4)
    template = exported(model(calibrated, 1 / 6, X, 0), tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="a factor of 6"):
        bridge.convert(source, tmp_path / "out", like=template, rules=rules)


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("made", [np.float32(0.6184317), X[0], np.int32([5, 0, 3])], ids=["score", "floats", "ids"])
def test_a_constant_that_is_only_returned_may_be_stale(made, exporter, tmp_path):
    def with_a_fallback(fallback, w, x):
        return {"scores": x @ w, "fallback": (tf.constant if exporter == "tf" else jnp.asarray)(fallback)}

    function = with_a_fallback if exporter == "tf" else compiled(with_a_fallback)
    template = exported(model(function, made, X, 0), tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.convert({"w": np.ones((4, 6), "f4")}, tmp_path / "out", like=template)


class Sharpened(keras.layers.Layer):
    def __init__(self, sharpness, **options):
        super().__init__(**options)
        self.sharpness = sharpness

    def call(self, x):
        return self.sharpness * keras.ops.normalize(x)

    def get_config(self):
        return {**super().get_config(), "sharpness": self.sharpness}


def in_a_row(x, *layers):
    return keras.Sequential([keras.Input(x.shape[1:], dtype="string" if x.dtype == object else x.dtype), *layers]), x


def joined(order):
    inputs = {name: keras.Input((2,), name=name) for name in ("age", "spend")}
    output = keras.layers.Dense(3)(keras.layers.Concatenate()([inputs[name] for name in order]))
    return keras.Model(inputs, output), {"age": X[:, :2], "spend": X[:, 2:]}


L = keras.layers
OF_KERAS = {
    "padding": (lambda value: in_a_row(np.float32(IDS)[:, ::-1, None], L.Masking(value), L.GRU(2)), -1.0, 0.0),
    "masked word": (lambda word: in_a_row(WORDS, L.Hashing(5, mask_value=word), L.Embedding(5, 2)), "", "tea"),
    "epsilon": (lambda epsilon: in_a_row(X / 99, L.Dense(3), L.LayerNormalization(epsilon=epsilon)), 1e-3, 1e-12),
    "batch epsilon": (lambda epsilon: in_a_row(X, L.Dense(3), L.BatchNormalization(epsilon=epsilon)), 1e-3, 0.1),
    "slope": (lambda slope: in_a_row(X, L.Dense(3), L.LeakyReLU(slope), L.Dense(2)), 0.2, 0.1),
    "option": (lambda sharpness: in_a_row(X, L.Dense(3), Sharpened(sharpness)), 30.0, 16.0),
    "order of features": (joined, ("age", "spend"), ("spend", "age")),
}


def a_keras_file_fits_an_export_only_with_its_own_settings(case, folder):
    make, old, new = OF_KERAS[case]
    for name, setting in (("template", old), ("alike", new), ("source", new)):
        keras.backend.clear_session()
        built, x = make(setting)
        x = tf.constant(x) if case == "masked word" else x
        expected = built(x)
        built.save(f"{folder}/m.keras") if name == "source" else built.export(f"{folder}/{name}", verbose=False)
    bridge.convert(f"{folder}/m.keras", f"{folder}/right", like=f"{folder}/alike")
    np.testing.assert_allclose(served(f"{folder}/right", x), expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(bridge.MismatchError, match="outside its variables") as refusal:
        bridge.convert(f"{folder}/m.keras", f"{folder}/out", like=f"{folder}/template")
    bridge.convert(f"{folder}/m.keras", f"{folder}/out", like=f"{folder}/template", exclude=waivers(refusal))
    assert not np.allclose(served(f"{folder}/out", x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", OF_KERAS)
def test_a_keras_file_fits_an_export_only_with_its_own_settings(case, tmp_path):
    a_keras_file_fits_an_export_only_with_its_own_settings(case, tmp_path)


def test_and_so_on_the_jax_backend(tmp_path):
    code = f"""
import os
from {__name__} import a_keras_file_fits_an_export_only_with_its_own_settings as check
for case in ("option", "order of features"):
    os.mkdir(folder := os.path.join({str(tmp_path)!r}, case))
    check(case, folder)
"""
    run_python("-c", code, cwd=ROOT, env=os.environ | {"KERAS_BACKEND": "jax"})


@pytest.mark.parametrize("name", [b"num_bits", b"Identity:output:0", b"matmul_readvariableop_resource"])
def test_a_template_with_a_name_that_is_no_text_is_damaged(name, tmp_path):
    function, x, _, bits = CASES["quantized bits"]
    graph = exported(model(function, bits, x, 0), tmp_path / "template") / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(bridge.DamagedError, match="not UTF-8"):
        bridge.convert({"w": np.ones((4, 6), "f4")}, tmp_path / "out", like=graph.parent)
