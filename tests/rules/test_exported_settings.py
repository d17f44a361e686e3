"""Two models whose weights fit, and whose code was given other settings. Stock TF serves what is written."""

import re
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from jax.experimental import jax2tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import bridge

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


def after_a_loop(shift, w, x):
    total = tf.while_loop(lambda n, _: n < 2, lambda n, h: (n + 1, h + tf.reduce_mean(x @ w)), (0, 0.0))[1]
    return (total + shift) * (x @ w)


def beside_its_like(bits, w, x):
    with tf.name_scope("quantizing"):
        first, second = tf.tanh(quantized(x @ w)), quantized(x @ w, bits=bits)
    for _ in range(20):
        second = tf.abs(second)
    return first + second


def in_branches(shifts, w, x):
    return tf.cond(x[0, 0] > 0, lambda: tf.roll(x @ w, shifts[0], 1), lambda: tf.roll(x @ w, shifts[1], 1))


def calibrated(rate, w, x):
    chance = 1 / (1 + 2 ** -(x @ w))
    return chance / (chance + (1 - chance) / rate)


def lagged(lag, w, x):
    return (x - tf.pad(x, [[0, 0], [lag, 0]])[:, :4]) @ w


def mean_for_each_row(mean, w, x):
    return tf.map_fn(lambda row: tf.cond(tf.reduce_max(row) > 2, lambda: row[0], lambda: tf.constant(mean)), x @ w)


def less_an_item(at, w, x):
    columns = tf.TensorArray("float32", 4).unstack(tf.transpose(x))
    return (x - columns.read(at)[:, None]) @ w


def blended(shares, w, x):
    chances = tf.sigmoid(x @ w)
    return shares[0] * chances[:, 0] + shares[1] * chances[:, 1]


def cyclic(names, w, x):
    library = tf if tf.is_tensor(x) else jnp
    return (getattr(library, names[0])(x) + 2 * getattr(library, names[1])(x)) @ w


def logged(name, w, x):
    return getattr(tf.math if tf.is_tensor(x) else jnp, name)(abs(x)) @ w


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
    "after a loop": (after_a_loop, X, 0.5, 2.0),
    "beside its like": (beside_its_like, X, 7, 3),
    "blocked after a loop": (lambda item, w, x: after_a_loop(1.0, w, x) - 50 * tf.one_hot(item, 6), X, 1, 2),
    "cold start": (lambda mean, w, x: tf.where(x @ w > 0, x @ w, tf.ones_like(x @ w) * mean), X, 3.5, 3.6),
    "split": (lambda at, w, x: tf.concat(tf.split(x, [at, 4 - at], 1)[::-1], 1) @ w, X, 1, 2),
    "first of a scan": (lambda first, w, x: tf.scan(tf.maximum, x, tf.fill(tf.shape(x)[1:], first)) @ w, X, 0.5, 2.0),
    "lag": (lagged, X, 1, 2),
    "fallback in a loop": (mean_for_each_row, X, 3.5, 3.6),
    "column in a loop": (lambda at, w, x: tf.map_fn(lambda row: row * (1 - tf.one_hot(at, 4)), x) @ w, X, 1, 2),
    "item of a list": (less_an_item, X, 1, 2),
    "after a draw": (lambda bits, w, x: quantized(x @ w + tf.floor(tf.random.uniform([6])), bits=bits), X, 8, 3),
    "in which branch": (in_branches, X, (1, 2), (2, 1)),
    "compiled columns": (compiled(lambda at, w, x: x[:, at : at + 2] @ w[:2]), X, 0, 2),
    "compiled channels": (compiled(lambda by, w, x: x[:, ::by] @ w), X, 1, -1),
    "compiled mean": (compiled(lambda count, w, x: jax.lax.top_k(x @ w, count)[0].mean(1)), X, 2, 3),
    "compiled class": (compiled(lambda at, w, x: (x @ w)[:, at]), X, 0, 1),
    "compiled labels": (compiled(lambda at, w, x: [(x @ w)[:, each] for each in at]), X, (0, 1), (1, 0)),
    "compiled buckets": (compiled(lambda count, w, x: jnp.take(w, x % count, 0)), IDS, 3, 4),
}


def model(function, setting, x, seed, is_open=False):
    root = tf.Module()
    root.w = tf.Variable(np.random.default_rng(seed).normal(size=(4, 6)).astype("f4"))
    spec = tf.TensorSpec((None, *x.shape[1:]) if is_open else x.shape, tf.constant(x).dtype)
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


def frozen(root, path):
    graph = convert_variables_to_constants_v2(root.serve.get_concrete_function()).graph
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path, bridge.Rules([bridge.Rule(name, "w") for name in bridge.open(path)])


def converted(root, path):
    path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(exported(root, path.with_suffix("")))).convert())
    layouts = {(6, 4): {"transpose": [1, 0]}, (4, 6): {}}
    weights = [(name, tensor.shape) for name, tensor in bridge.open(path).items() if tensor.shape in layouts]
    return path, bridge.Rules([bridge.Rule(name, "w", **layouts[shape]) for name, shape in weights])


def by_column(statistics, w, x):
    scaled = [(x[:, at : at + 1] - mean) / std for at, (mean, std) in enumerate(statistics)]
    return tf.concat([*scaled, x[:, 2:]], 1) @ w


def flagged(thresholds, w, x):
    scores = tf.sigmoid(x @ w)
    return tf.stack([scores[:, 0] > thresholds[0], scores[:, 1] > thresholds[1]])


OF_EVERY_FORM = {
    "statistics of columns": (by_column, X, [(1, 2), (3, 4)], [(3, 4), (1, 2)]),
    "thresholds of heads": (flagged, X, (0.3, 0.7), (0.7, 0.3)),
    "order of columns": (
        lambda order, w, x: tf.stack([x[:, at] for at in order], 1) @ w,
        X,
        (0, 1, 2, 3),
        (1, 0, 2, 3),
    ),
    "order of ids": (
        lambda ids, w, x: tf.stack([tf.cast(x == each, "float32") for each in ids], 1) @ w,
        IDS[1],
        (2, 4, 5, 7),
        (4, 2, 5, 7),
    ),
    "buckets of a column": (lambda count, w, x: tf.gather(w, x[:, 1] % count), IDS, 3, 4),
    "clip": (lambda most, w, x: (tf.minimum(x, most) if most else x) @ w, X, None, 0.5),
    "factor": (calibrated, X, 1 / 6, 0.3),
    "blend of heads": (blended, X, (0.3, 0.7), (0.7, 0.3)),
    "start of a slice": (lambda at, w, x: tf.slice(tf.tile(x, [1, 2]), [0, at], [-1, 4]) @ w, X, 1, 2),
    "lowest code": (lambda at, w, x: tf.quantization.fake_quant_with_min_max_args(x @ w, at, at + 3), X, -1.0, -2.0),
    "sine and cosine": (cyclic, X, ("sin", "cos"), ("cos", "sin")),
    "logarithm": (logged, X, "abs", "log"),
    **{case: CASES[case] for case in ("lag", "split", "quantized range")},
}
OF_FROZEN = [
    "in which branch",
    "fallback in a loop",
    "column in a loop",
    "quantized bits",
    "blocked items",
    "items in stock",
    "axis",
    "after a loop",
    "blocked after a loop",
]


@pytest.mark.parametrize(
    ("case", "write"), [*product(OF_EVERY_FORM, [frozen, converted]), *product(OF_FROZEN, [frozen])]
)
def test_so_does_a_frozen_graph_or_a_tflite_model(case, write, tmp_path):
    function, x, old, new = (CASES | OF_EVERY_FORM)[case]
    retrained = model(function, new, x, 1)
    source, rules = write(retrained, tmp_path / ("m.pb" if write is frozen else "m.tflite"))
    bridge.convert(source, tmp_path / "right", like=exported(model(function, new, x, 0), tmp_path / "a"), rules=rules)
    np.testing.assert_array_equal(served(tmp_path / "right", x), retrained.serve(x))
    template = exported(model(function, old, x, 0), tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=template, rules=rules)


@pytest.mark.parametrize("filled", [lambda y, mean: tf.ones_like(y) * mean, lambda y, mean: tf.fill(tf.shape(y), mean)])
def test_tflite_fills_a_fallback_in_for_an_open_batch(filled, tmp_path):
    def with_a_fallback(mean, seed):
        return model(lambda _, w, x: tf.where(x @ w > 0, x @ w, filled(x @ w, mean)), None, X, seed, is_open=True)

    source, rules = converted(retrained := with_a_fallback(3.6, 1), tmp_path / "m.tflite")
    bridge.convert(source, tmp_path / "right", like=exported(with_a_fallback(3.6, 0), tmp_path / "alike"), rules=rules)
    np.testing.assert_array_equal(served(tmp_path / "right", X), retrained.serve(X))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(with_a_fallback(3.5, 0), tmp_path / "old"), rules=rules)


def convolved(kind):
    layers = [kind.Conv2D(4, 3, 2, "same"), kind.BatchNormalization(), kind.LeakyReLU(0.2), kind.DepthwiseConv2D(2)]
    return [*layers, kind.MaxPooling2D(), kind.UpSampling2D(), kind.Flatten(), kind.Dense(5, "softmax")]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_a_frozen_graph_spells_out_defaults_that_an_export_leaves_out(library, tmp_path):
    network = library.Sequential([library.Input((9, 9, 2)), *convolved(library.layers)])
    random = np.random.default_rng(0)
    network.set_weights([random.uniform(0.1, 1, weight.shape) for weight in network.weights])
    root = tf.Module()
    root.weights = [getattr(weight, "_value", weight) for weight in network.weights]
    root.serve = tf.function(lambda x: network(x), input_signature=[tf.TensorSpec((None, 9, 9, 2))])
    source = bridge.open(frozen(root, tmp_path / "m.pb")[0])
    export = bridge.open(exported(root, tmp_path / "export"))
    name_of = {tensor.read().tobytes(): name for name, tensor in export.items()}
    rules = bridge.Rules([bridge.Rule(name, name_of[tensor.read().tobytes()]) for name, tensor in source.items()])
    bridge.convert(source, tmp_path / "out", like=tmp_path / "export", rules=rules)
    x = np.ones((1, 9, 9, 2), "f4")
    np.testing.assert_array_equal(served(tmp_path / "out", x), root.serve(x))


@pytest.mark.parametrize(
    "case",
    [
        "quantized bits",
        "blocked items",
        "items in stock",
        "axis",
        "cold start",
        "split",
        "first of a scan",
        "lag",
        "in which branch",
        "fallback in a loop",
        "column in a loop",
        "compiled columns",
        "compiled mean",
    ],
)
def test_and_a_template_for_another_batch(case, tmp_path):
    function, x, old, new = CASES[case]
    source = exported(retrained := model(function, new, x, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "right", like=exported(model(function, new, x[:2], 0), tmp_path / "alike"))
    np.testing.assert_allclose(served(tmp_path / "right", x[:2]), retrained.serve(x)[:2], rtol=1e-5)
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(model(function, old, x[:2], 0), tmp_path / "template"))


FILLED_IN = {
    "floats": (lambda like, w, x: tf.where(x < 0, like(x), x) @ w, X, tf.ones_like, tf.zeros_like),
    "ids": (lambda like, w, x: tf.gather(w, tf.where(x < 4, x, like(x))), IDS, tf.zeros_like, tf.ones_like),
    "a shape": (lambda mean, w, x: tf.where(x < 0, tf.fill(tf.shape(x), mean), x) @ w, X, 2.5, 3.5),
}


@pytest.mark.parametrize("case", FILLED_IN)
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
def test_what_is_filled_in_is_the_same_for_an_open_batch(case, is_open, tmp_path):
    function, x, old, new = FILLED_IN[case]
    source = exported(retrained := model(function, new, x, 1, is_open=True), tmp_path / "source")
    bridge.convert(source, tmp_path / "right", like=exported(model(function, new, x, 0, is_open), tmp_path / "alike"))
    np.testing.assert_array_equal(served(tmp_path / "right", x), retrained.serve(x))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(model(function, old, x, 0, is_open), tmp_path / "old"))


@pytest.mark.parametrize("more", [lambda y: {"y": y, "best": tf.argmax(y, 1)}, tf.nn.softmax], ids=["output", "step"])
def test_and_one_that_goes_further(more, tmp_path):
    function, x, old, new = CASES["quantized bits"]
    source = exported(retrained := model(function, new, x, 1), tmp_path / "source")
    alike, other = (model(lambda *given: more(function(*given)), bits, x, 0) for bits in (new, old))
    bridge.convert(source, tmp_path / "right", like=exported(alike, tmp_path / "alike"))
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path / "right")).w, retrained.w)
    with pytest.raises(bridge.MismatchError, match="with other settings"):
        bridge.convert(source, tmp_path / "out", like=exported(other, tmp_path / "template"))


def test_a_conversion_remembers_them(tmp_path):
    function, x, old, new = CASES["quantized bits"]
    bridge.convert(exported(model(function, new, x, 1), tmp_path / "source"), tmp_path / "store")
    bridge.convert(tmp_path / "store", tmp_path / "right", like=tmp_path / "source")
    with pytest.raises(bridge.MismatchError, match="with other settings"):
        bridge.convert(tmp_path / "store", tmp_path / "out", like=exported(model(function, old, x, 0), tmp_path / "t"))


def filtered(gains, w, x):
    return tf.signal.irfft(tf.signal.rfft(tf.tile(x, [1, 20])) * gains)[:, :4] @ w


GAINS = np.random.default_rng(0).normal(size=(2, 41, 2)).astype("f4").view("c8")[..., 0]
OF_LIVE_MODELS = {
    "logarithm": OF_EVERY_FORM["logarithm"],
    "complex filter": (filtered, X, *GAINS),
    **{case: CASES[case] for case in ("overlap of boxes", "items in stock", "quantized bits")},
}


@pytest.mark.parametrize("case", OF_LIVE_MODELS)
def test_and_so_does_a_save_of_a_live_model(case, tmp_path):
    function, x, old, new = OF_LIVE_MODELS[case]
    bridge.tf.save(tmp_path / "saved", retrained := model(function, new, x, 1))
    bridge.tf.restore(tmp_path / "saved", alike := model(function, new, x, 0))
    np.testing.assert_array_equal(alike.serve(x), retrained.serve(x))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(tmp_path / "saved", model(function, old, x, 0))


def test_a_template_needs_no_place_for_a_frozen_constant_that_it_has(tmp_path):
    def centered(mean, w, x):
        return (x - mean) @ w

    source, _ = frozen(retrained := model(centered, X[0], X, 1), tmp_path / "m.pb")
    rules = bridge.Rules(
        [bridge.Rule(name, "w") for name, tensor in bridge.open(source).items() if len(tensor.shape) == 2]
    )
    bridge.convert(source, tmp_path / "right", like=exported(model(centered, X[0], X, 0), tmp_path / "a"), rules=rules)
    np.testing.assert_array_equal(served(tmp_path / "right", X), retrained.serve(X))
    with pytest.raises(bridge.MismatchError):
        bridge.convert(
            source, tmp_path / "out", like=exported(model(centered, X[1], X, 0), tmp_path / "b"), rules=rules
        )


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


def above(thresholds, w, x):
    where = tf.where if tf.is_tensor(x) else jnp.where
    return where(x[:, :1] > thresholds[0], w[0], w[1]) + where(x[:, 1:2] > thresholds[1], w[2], w[3])


def moved(how, by, w, x):
    library = tf if tf.is_tensor(x) else jnp
    return (x - (library.roll(x, by, 1) if how == "roll" else library.pad(x, [[0, 0], [by, 0]])[:, :4])) @ w


def fallback_class(label, w, x):
    library = tf if tf.is_tensor(x) else jnp
    return library.where((x @ w)[:, 0] > 0, library.argmax(x @ w, 1), label)


def valid_classes(count, w, x):
    where, numbered = (tf.where, tf.range) if tf.is_tensor(x) else (jnp.where, jnp.arange)
    return where(numbered(6) < count, x @ w, -9.0)


def padded_with(value, w, x):
    return (tf if tf.is_tensor(x) else jnp).pad(x[:, 2:], [[0, 0], [2, 0]], constant_values=value) @ w


def leaky(slope, w, x):
    return (tf.nn if tf.is_tensor(x) else jax.nn).leaky_relu(x @ w, slope) @ (w[:1] * w[1:2])[0, :, None]


OF_BOTH_EXPORTERS = {
    "fallback class": (fallback_class, 1, 2),
    "valid classes": (valid_classes, 3, 4),
    "value to pad with": (padded_with, 0.0, 0.731),
    "inner factor": (lambda factor, w, x: (abs(x @ w[:, :4]) * factor) @ w, 0.5, 0.25),
    "slope": (leaky, 0.1, 0.2),
    "exponent": (lambda exponent, w, x: x**exponent @ w, 2, 3),
    "roll": (partial(moved, "roll"), 1, -2),
    "padding": (partial(moved, "pad"), 1, 2),
    "sine and cosine": (cyclic, ("sin", "cos"), ("cos", "sin")),
    "logarithm": (logged, "log1p", "abs"),
    "which logarithm": (logged, "log1p", "log"),
    "factor": (calibrated, 1 / 6, 0.3),
    "columns": (lambda start, w, x: x[:, start:][:, :2] @ w[:2], 2, 1),
    "order of columns": (lambda order, w, x: x[:, order[0], None] * w[0] + x[:, order[1], None] * w[1], (0, 2), (2, 0)),
    "class": (lambda at, w, x: (x @ w)[:, at], 0, -1),
    "difference": (lambda at, w, x: (x[:, at[0], None] - x[:, at[1], None]) * w[0], (0, -1), (-1, 0)),
    "factors of outputs": (lambda by, w, x: [(x @ w)[:, at] * by[at] for at in (0, 1)], (0.1, 0.2), (0.2, 0.1)),
    "thresholds of columns": (above, (0.5, 0.2), (0.2, 0.5)),
}


@pytest.mark.parametrize("case", OF_BOTH_EXPORTERS)
def test_they_are_compared_between_exporters(case, tmp_path):
    function, old, new = OF_BOTH_EXPORTERS[case]
    source = exported(retrained := model(compiled(function), new, X, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "right", like=exported(model(function, new, X, 0), tmp_path / "alike"))
    np.testing.assert_allclose(served(tmp_path / "right", X), retrained.serve(X), rtol=1e-4, atol=1e-6)
    with pytest.raises(bridge.MismatchError, match="a factor of 6" if case == "factor" else "outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(model(function, old, X, 0), tmp_path / "template"))


ON_IDS = {
    "buckets": (lambda count, x: x[:, 1] % count, 3, 4),
    "first id": (lambda first, x: x[:, 2] // 2 + first, 0, 1),
    "rare ids": (lambda count, x: jnp.where(x < count, x, 1), 4, 3),
    "last id": (lambda last, x: jnp.clip(x, 0, last), 3, 2),
}


@pytest.mark.parametrize("case", ON_IDS)
def test_ids_are_compared_between_a_fixed_batch_and_an_open_one(case, tmp_path):
    ids_of, old, new = ON_IDS[case]

    def looked_up(setting, w, x):
        return w[ids_of(setting, x)]

    root = model(compiled(looked_up), new, IDS, 1)
    function = jax2tf.convert(partial(looked_up, new), polymorphic_shapes=[None, "batch, 3"], with_gradient=False)
    root.serve = tf.function(lambda x: function(root.w, x), input_signature=[tf.TensorSpec((None, 3), "int32")])
    source = exported(root, tmp_path / "source")
    alike, other = (model(compiled(looked_up), setting, IDS, 0) for setting in (new, old))
    bridge.convert(source, tmp_path / "right", like=exported(alike, tmp_path / "alike"))
    np.testing.assert_array_equal(served(tmp_path / "right", IDS), root.serve(IDS))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(other, tmp_path / "template"))


def test_a_mean_is_the_same_for_any_length_and_is_no_sum(tmp_path):
    def pooled(how, w, x):
        return how(x @ w, 1) + jnp.var(x @ w, 1)

    x = X.reshape(2, 8, 4)
    source = exported(model(compiled(pooled), jnp.mean, x, 1), tmp_path / "source")
    alike, other = (model(compiled(pooled), how, x[:, 3:], 0) for how in (jnp.mean, jnp.sum))
    bridge.convert(source, tmp_path / "right", like=exported(alike, tmp_path / "alike"))
    expected = model(compiled(pooled), jnp.mean, x[:, 3:], 1).serve(x[:, 3:])
    np.testing.assert_array_equal(served(tmp_path / "right", x[:, 3:]), expected)
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(other, tmp_path / "template"))


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
def test_the_last_position_is_the_same_for_any_length(exporter, tmp_path):
    def of_the_last(_, w, x):
        return (x[:, -1] + x[:, -3:][:, 0]) @ w

    function, x = of_the_last if exporter == "tf" else compiled(of_the_last), X.reshape(2, 8, 4)
    source = exported(retrained := model(compiled(of_the_last), None, x, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "out", like=exported(model(function, None, x[:, 3:], 0), tmp_path / "template"))
    np.testing.assert_allclose(served(tmp_path / "out", x[:, 3:]), retrained.serve(x), rtol=1e-5)


@pytest.mark.parametrize("exporter", ["tf", "jax2tf"])
@pytest.mark.parametrize("made", [np.float32(0.6184317), X[0], np.int32([5, 0, 3])], ids=["score", "floats", "ids"])
def test_a_constant_that_is_only_returned_may_be_stale(made, exporter, tmp_path):
    def with_a_fallback(fallback, w, x):
        return {"scores": x @ w, "fallback": (tf.constant if exporter == "tf" else jnp.asarray)(fallback)}

    function = with_a_fallback if exporter == "tf" else compiled(with_a_fallback)
    template = exported(model(function, made, X, 0), tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.convert({"w": np.ones((4, 6), "f4")}, tmp_path / "out", like=template)


@pytest.mark.parametrize("name", [b"num_bits", b"Identity:output:0", b"matmul_readvariableop_resource"])
def test_a_template_with_a_name_that_is_no_text_is_damaged(name, tmp_path):
    function, x, _, bits = CASES["quantized bits"]
    graph = exported(model(function, bits, x, 0), tmp_path / "template") / "saved_model.pb"
    graph.write_bytes(graph.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(bridge.DamagedError, match="not UTF-8"):
        bridge.convert({"w": np.ones((4, 6), "f4")}, tmp_path / "out", like=graph.parent)


def in_tf1(function, setting, path):
    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder("float32", (None, 4), "x")
            w = v1.get_variable("w", initializer=np.random.default_rng(1).normal(size=(4, 6)).astype("f4"))
            y = function(setting, w, x)
            session.run(w.initializer)
            v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y})
            return path, session.run(y, {x: X})
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("case", ["lag", "item of a list", "in which branch", "fallback in a loop", "column in a loop"])
def test_tf1_spells_the_same_loops_and_conditionals_out(case, tmp_path):
    function, x, old, new = CASES[case]
    source, expected = in_tf1(function, new, tmp_path / "source")
    bridge.convert(source, tmp_path / "right", like=exported(model(function, new, x, 0), tmp_path / "alike"))
    np.testing.assert_allclose(served(tmp_path / "right", x), expected, rtol=1e-5)
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "out", like=exported(model(function, old, x, 0), tmp_path / "template"))
