"""Two models whose weights fit, with other activations, windows or sizes. Stock frameworks give the outputs."""

from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from google.protobuf.json_format import MessageToDict
from jax.experimental import jax2tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import bridge
from bridge.keras_model import layer_traits, listed_traits
from tests.formats.test_exported_steps import tfjs
from tests.keras_models import randomise
from tests.rules.test_exported_settings import X, exported, model, served
from tests.support import run_on_the_jax_backend

L = keras.layers
RANDOM = np.random.default_rng(0)
STEPS = RANDOM.normal(size=(3, 12, 2)).astype("f4")
IMAGES = RANDOM.normal(size=(3, 12, 12, 2)).astype("f4")
IDS = np.int32([[3, 1, 0, 0], [2, 0, 0, 0]])
MEANT = "static-architecture"


def in_a_row(x, *steps, library=keras):
    h = given = library.Input(x.shape[1:], dtype=x.dtype.name)
    for step in steps:
        h = step(h)
    return library.Model(given, h)


def of_images(*steps):
    return IMAGES, [*steps, L.GlobalAveragePooling2D(), L.Dense(3)]


def of_steps(*steps):
    return STEPS, [*steps, L.GlobalAveragePooling1D(), L.Dense(3)]


def attending(is_causal):
    layer = L.MultiHeadAttention(2, 2)
    return lambda x: layer(x, x, use_causal_mask=is_causal)


def residual(is_added):
    layer = L.Dense(4, "tanh")
    return lambda x: x + layer(x) if is_added else layer(x)


def halving(is_by_hand):
    return [L.ZeroPadding2D(1), L.Conv2D(3, 3, 2)] if is_by_hand else [L.Conv2D(3, 3, 2, "same")]


def merged(merge, order=1):
    return X, [L.Dense(4), lambda h: merge()([h, L.Dense(4, "tanh")(h)][::order]), L.Dense(3)]


def side_by_side(merge, order):
    return X, [lambda x: merge()([L.Dense(4, "tanh", name=name)(x) for name in ("left", "right")][::order]), L.Dense(3)]


def block(is_norm_first):
    norm, layer = L.LayerNormalization(), L.Dense(4, "tanh", name="branch")
    return lambda x: x + layer(norm(x)) if is_norm_first else norm(x + layer(x))


def both_poolings(order):
    return lambda h: L.Concatenate()([L.GlobalMaxPooling1D()(h), L.GlobalAveragePooling1D()(h)][::order])


def averaging(is_by_hand):
    return [L.ZeroPadding2D(1), L.AveragePooling2D(3, 1)] if is_by_hand else [L.AveragePooling2D(3, 1, "same")]


def of_ids(*steps):
    return IDS, [L.Embedding(4, 3, mask_zero=True), *steps, L.GlobalAveragePooling1D(), L.Dense(3)]


CASES = {
    "relu and norm": (lambda order: (X, [L.Dense(5), *[L.BatchNormalization(), L.ReLU()][::order], L.Dense(3)]), 1, -1),
    "norm and residual": (lambda is_first: (X, [L.Dense(4), block(is_first), L.Dense(3)]), False, True),
    "unit norm": (lambda kind: (X, [L.Dense(4), kind(), L.Dense(3)]), L.Identity, L.UnitNormalization),
    "groups": (lambda count: of_images(L.Conv2D(8, 3), L.GroupNormalization(count), L.ReLU()), 2, 4),
    "product": (merged, L.Add, L.Multiply),
    "average": (merged, L.Add, L.Average),
    "skip": (lambda order: merged(L.Concatenate, order), 1, -1),
    "poolings": (lambda order: (STEPS, [L.Dense(4), both_poolings(order), L.Dense(3)]), 1, -1),
    "two recurrences": (
        lambda merge: (STEPS, [lambda x: merge()([L.GRU(3)(x), L.LSTM(3)(x)]), L.Dense(3)]),
        L.Add,
        L.Multiply,
    ),
    "hard sigmoid": (lambda name: (X, [L.Dense(5, name), L.Dense(3)]), "relu6", "hard_sigmoid"),
    "first position": (
        lambda is_first: (
            STEPS,
            [L.Dense(4), (lambda h: h[:, 0]) if is_first else L.GlobalAveragePooling1D(), L.Dense(3)],
        ),
        False,
        True,
    ),
    "axis of a softmax": (lambda axis: of_steps(L.Dense(4), L.Softmax(axis)), -1, 1),
    "padding of a mean": (lambda is_by_hand: of_images(L.Conv2D(3, 1), *averaging(is_by_hand)), False, True),
    "upsampling": (lambda factor: of_images(L.UpSampling2D(factor), L.Conv2D(3, 3, activation="relu")), 2, 3),
    "crop": (lambda crops: of_images(L.Resizing(4, 8, crop_to_aspect_ratio=crops), L.Conv2D(3, 3)), False, True),
    "causal with padding": (lambda is_causal: of_ids(attending(is_causal)), False, True),
    "activation": (lambda name: (X, [L.Dense(5, name), L.Dense(3)]), "relu", "gelu"),
    "one activation fewer": (lambda name: (X, [L.Dense(5, "relu"), L.Dense(5, name), L.Dense(3)]), "relu", None),
    "exchanged activations": (
        lambda names: (X, [L.Dense(5, names[0]), L.Dense(5, names[1]), L.Dense(3)]),
        ("relu", "tanh"),
        ("tanh", "relu"),
    ),
    "activation before a norm": (lambda name: of_steps(L.Dense(4, name), L.LayerNormalization()), None, "relu"),
    "last activation": (lambda name: (X, [L.Dense(3, name)]), "sigmoid", "softmax"),
    "alpha of an elu": (lambda alpha: (X, [L.Dense(5), L.ELU(alpha), L.Dense(3)]), 1.0, 0.5),
    "swish": (lambda name: (X, [L.Dense(5, name), L.Dense(3)]), "sigmoid", "swish"),
    "residual": (lambda is_added: (X, [L.Dense(4), residual(is_added), L.Dense(3)]), False, True),
    "global pooling": (
        lambda kind: (IMAGES, [L.Conv2D(3, 3), kind(), L.Dense(3)]),
        L.GlobalAveragePooling2D,
        L.GlobalMaxPooling2D,
    ),
    "edges of a stride": (lambda is_by_hand: of_images(*halving(is_by_hand)), False, True),
    "stride": (lambda stride: of_images(L.Conv2D(3, 3, stride, "same", activation="relu")), 1, 2),
    "padding": (lambda padding: of_steps(L.Conv1D(3, 3, padding=padding)), "same", "causal"),
    "dilation": (lambda rate: of_images(L.SeparableConv2D(3, 3, dilation_rate=rate, activation="relu")), 2, 3),
    "pooling": (lambda kind: of_images(L.Conv2D(3, 3), kind(2)), L.MaxPooling2D, L.AveragePooling2D),
    "window on the inputs": (lambda size: of_steps(L.MaxPooling1D(size, 1, "same")), 3, 7),
    "resizing": (lambda size: of_images(L.Resizing(size, size), L.Conv2D(3, 3, activation="relu")), 6, 9),
    "period": (
        lambda shape: (X, [L.Dense(12), L.Reshape(shape), L.Softmax(), L.Flatten(), L.Dense(3)]),
        (3, 4),
        (4, 3),
    ),
    "repeats": (lambda count: (X, [L.Dense(3), L.RepeatVector(count), L.GRU(3)]), 2, 7),
    "mask": (lambda masks: (IDS, [L.Embedding(4, 3, mask_zero=masks), L.LSTM(3), L.Dense(3)]), False, True),
    "direction": (lambda back: (STEPS, [L.GRU(3, go_backwards=back), L.Dense(3)]), False, True),
    "reversed inputs": (lambda name: (STEPS, [lambda x: x[:, ::-1], L.SimpleRNN(3, name), L.Dense(3)]), "relu", "tanh"),
    "attention": (lambda is_causal: of_steps(attending(is_causal)), False, True),
    "top k": (lambda k: (X, [L.Dense(5), lambda h: keras.ops.mean(keras.ops.top_k(h, k)[0], 1)]), 2, 3),
    "norm": (lambda order: (X, [lambda h: keras.ops.normalize(h, order=order), L.Dense(3)]), 1, 2),
}


def built(case, setting):
    keras.backend.clear_session()
    x, steps = CASES[case][0](setting)
    found = in_a_row(x, *steps)
    randomise(found.weights)
    return found, x


def fits_only_its_own_architecture(case, folder):
    _, old, new = CASES[case]
    built(case, old)[0].export(folder / "template", verbose=False)
    built(case, new)[0].export(folder / "alike", verbose=False)
    trained, x = built(case, new)
    trained.save(folder / "source.keras")
    trained.export(folder / "source", verbose=False)
    for source in ("source.keras", "source"):
        bridge.convert(folder / source, folder / "out", like=folder / "alike", overwrite=True)
        np.testing.assert_allclose(served(folder / "out", x), trained(x), rtol=1e-4, atol=1e-4)
        with pytest.raises(bridge.MismatchError, match="outside its variables"):
            bridge.convert(folder / source, folder / "refused", like=folder / "template")
        with pytest.raises(bridge.MismatchError, match="outside its variables"):
            load(folder / source, built(case, old)[0])
        np.testing.assert_allclose(load(folder / source, built(case, new)[0])(x), trained(x), rtol=1e-4, atol=1e-4)
    bridge.convert(folder / "source.keras", folder / "meant", like=folder / "template", exclude=MEANT)
    assert not np.allclose(served(folder / "meant", x), trained(x), rtol=1e-4, atol=1e-5)


def load(path, target):
    if keras.backend.backend() == "jax":
        return bridge.jax.load(path, like=target)
    bridge.tf.restore(path, target)
    return target


@pytest.mark.parametrize("case", CASES)
def test_a_keras_model_fits_only_its_own_architecture(case, tmp_path):
    fits_only_its_own_architecture(case, tmp_path)


class Subclass(keras.Model):
    def __init__(self, rate):
        super().__init__()
        self.window = L.Conv1D(3, 3, dilation_rate=rate, padding="same")
        self.head = L.Dense(2)

    def call(self, x):
        return self.head(keras.ops.tanh(self.window(x)))


def a_subclass_is_known_by_its_trace(folder):
    trained, alike, other = Subclass(2), Subclass(2), Subclass(3)
    for each in (trained, alike, other):
        each(STEPS)
    (bridge.jax if keras.backend.backend() == "jax" else bridge.tf).save(folder / "saved", trained)
    np.testing.assert_array_equal(load(folder / "saved", alike)(STEPS), trained(STEPS))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        load(folder / "saved", other)


def test_a_subclass_is_known_by_its_trace(tmp_path):
    a_subclass_is_known_by_its_trace(tmp_path)


def half_fit_only_their_own(half, folder):
    a_subclass_is_known_by_its_trace(Path(folder))
    for case in list(CASES)[half::2]:
        print("case:", case)
        Path(folder, case).mkdir()
        fits_only_its_own_architecture(case, Path(folder, case))


@pytest.mark.parametrize("half", [0, 1])
def test_and_so_on_the_jax_backend(half, tmp_path):
    code = f"import {__name__} as tests; tests.half_fit_only_their_own({half}, {str(tmp_path)!r})"
    run_on_the_jax_backend("-c", code)


def dense(*activations, **options):
    keras.backend.clear_session()
    return in_a_row(X, *(L.Dense(4, name, name=f"layer_{n}", **options) for n, name in enumerate(activations)))


def test_the_error_names_the_layer_and_a_store_remembers(tmp_path):
    dense("relu", None).save(tmp_path / "m.keras")
    bridge.convert(tmp_path / "m.keras", tmp_path / "store")
    with pytest.raises(bridge.MismatchError, match=f"layer_0.*'tanh' where the checkpoint.*'relu'.*{MEANT}"):
        bridge.tf.restore(tmp_path / "store", dense("tanh", None))
    dense("tanh", None).save(tmp_path / "other.keras")
    bridge.convert(tmp_path / "store", tmp_path / "out.keras", like=tmp_path / "other.keras", exclude=MEANT)
    assert not bridge.diff(tmp_path / "m.keras", tmp_path / "out.keras").equal


def test_a_target_may_end_with_a_step_more_and_start_from_an_array(tmp_path):
    (trained := dense("relu", None)).save(tmp_path / "m.keras")
    target = dense("relu", "softmax", kernel_initializer=keras.initializers.Constant(np.ones((4, 4))))
    bridge.tf.restore(tmp_path / "m.keras", target)
    np.testing.assert_allclose(target(X), tf.nn.softmax(trained(X)), rtol=1e-6)


def test_twin_towers_fit_the_encoder_that_they_share(tmp_path):
    encoder, inputs = dense("relu", "relu", None), [keras.Input((4,)) for _ in range(2)]
    twins = tf.Module()
    twins.encoder = encoder
    twins.serve = tf.function(lambda a, b: encoder(a) - encoder(b), [tf.TensorSpec(x.shape) for x in inputs])
    bridge.tf.save(tmp_path / "twins", twins)
    alone = tf.Module()
    alone.encoder = dense("relu", "relu", None)
    bridge.tf.restore(tmp_path / "twins", alone)
    np.testing.assert_array_equal(alone.encoder(X), encoder(X))


def test_a_layer_that_is_named_random_is_no_augmentation(tmp_path):
    def with_features(activation):
        return in_a_row(X, L.Dense(4, activation, name="random_features"), L.Dense(2, name="head"))

    with_features("relu").save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match=MEANT):
        bridge.tf.restore(tmp_path / "m.keras", with_features("tanh"))


@pytest.mark.parametrize("merge", [L.Concatenate, L.Subtract])
def test_an_export_shows_the_order_of_towers(merge, tmp_path):
    def towers(order):
        keras.backend.clear_session()
        x, steps = side_by_side(merge, order)
        return in_a_row(x, *steps)

    (trained := towers(1)).export(tmp_path / "source", verbose=False)
    np.testing.assert_array_equal(load(tmp_path / "source", towers(1))(X), trained(X))
    with pytest.raises(bridge.MismatchError, match="'right, left' where the checkpoint has .*'left, right'"):
        load(tmp_path / "source", towers(-1))


@pytest.mark.parametrize(
    ("layer_of", "ours", "other", "words"),
    [
        (lambda threshold: L.ReLU(threshold=threshold), 0.5, 0.0, "the threshold 'of a relu'"),
        (lambda mode: L.Bidirectional(L.GRU(3), mode), "sum", "mul", "merge of recurrences 'product' where"),
    ],
)
def test_an_export_shows_an_option(layer_of, ours, other, words, tmp_path):
    def with_option(value):
        keras.backend.clear_session()
        return in_a_row(STEPS, L.Dense(4), layer_of(value), L.Dense(3))

    (trained := with_option(ours)).export(tmp_path / "source", verbose=False)
    np.testing.assert_array_equal(load(tmp_path / "source", with_option(ours))(STEPS), trained(STEPS))
    with pytest.raises(bridge.MismatchError, match=words):
        load(tmp_path / "source", with_option(other))


def test_a_second_output_hides_no_moved_norm(tmp_path):
    def with_two_outputs(order):
        keras.backend.clear_session()
        trunk = in_a_row(X, L.Dense(4), *[L.BatchNormalization(), L.ReLU()][::order], L.Dense(3))
        return keras.Model(trunk.input, [trunk.output, L.Dense(2, "sigmoid")(trunk.output)])

    with_two_outputs(-1).export(tmp_path / "source", verbose=False)
    load(tmp_path / "source", with_two_outputs(-1))
    with pytest.raises(bridge.MismatchError, match="a norm after an activation"):
        load(tmp_path / "source", with_two_outputs(1))


def test_partial_reports_what_only_one_has(tmp_path):
    dense("relu", None).save(tmp_path / "m.keras")
    report = bridge.tf.restore(tmp_path / "m.keras", dense(None, None), partial=True)
    assert report.unused == (f"layer_0/{MEANT}",)


def test_a_store_is_not_asked_for_traits_that_came_after_it(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(listed_traits, "VOCABULARY", listed_traits.VOCABULARY._replace(value="1"))
        earlier.setattr(layer_traits, "of_activations", lambda *_: ())
        bridge.tf.save(tmp_path / "saved", trained := dense("relu", None))
    np.testing.assert_array_equal(load(tmp_path / "saved", dense("relu", None))(X), trained(X))


def test_each_keras_has_another_hard_sigmoid(tmp_path):
    old, new = (
        in_a_row(
            X, library.layers.Dense(4, "hard_sigmoid", name="a"), library.layers.Dense(2, name="b"), library=library
        )
        for library in (tf_keras, keras)
    )
    bridge.tf.save(path := tmp_path / "saved", old)
    with pytest.raises(bridge.MismatchError, match="'at 6' where the checkpoint has the cap 'at 1'"):
        bridge.tf.restore(path, new)
    bridge.tf.restore(path, new, exclude=MEANT)
    assert not np.allclose(new(X), old(X), atol=1e-3)


@pytest.mark.parametrize("write", ["save", "save_weights"])
def test_each_keras_has_another_name_for_a_depthwise_kernel(write, tmp_path):
    def mobile(library):
        layers = library.layers
        steps = [layers.DepthwiseConv2D(3), layers.SeparableConv2D(2, 3), layers.DepthwiseConv2D(3)]
        return in_a_row(IMAGES, *steps, library=library)

    getattr(old := mobile(tf_keras), write)(str(tmp_path / "old"))
    np.testing.assert_allclose(load(tmp_path / "old", mobile(keras))(IMAGES), old(IMAGES), atol=1e-6)


def test_only_tf_keras_crops_at_inference(tmp_path):
    def cropping(library):
        layers = library.layers
        steps = [layers.RandomCrop(6, 6), layers.Conv2D(2, 3, name="window"), layers.GlobalAveragePooling2D()]
        return in_a_row(IMAGES, *steps, library=library)

    (old := cropping(tf_keras)).save(tmp_path / "old.h5")
    with pytest.raises(bridge.MismatchError, match="RandomCrop at inference 'does nothing' where"):
        bridge.tf.restore(tmp_path / "old.h5", cropping(keras))
    bridge.tf.restore(tmp_path / "old.h5", new := cropping(keras), exclude=MEANT)
    assert not np.allclose(new(IMAGES, training=False), old(IMAGES, training=False), atol=1e-3)


def quantized(mode):
    (found := dense("relu", None)).quantize(mode)
    return found


def both_ways(**options):
    keras.backend.clear_session()
    return in_a_row(STEPS, L.Bidirectional(L.GRU(3, **options), name="both"), L.Dense(2, name="head"))


def pooled(layer):
    return in_a_row(IMAGES, L.Conv2D(3, 9, name="window"), layer, L.Flatten(), L.Dense(2, name="head"))


def attending_by_sums():
    keras.backend.clear_session()
    return in_a_row(STEPS, L.Dense(3), lambda h: L.AdditiveAttention()([L.Dense(3)(h), h]), L.Dense(2))


ALIKE = {
    "int8": (lambda: quantized("int8"), lambda: quantized("int8"), X),
    "additive attention": (attending_by_sums, attending_by_sums, STEPS),
    "unrolled": (both_ways, lambda: both_ways(unroll=True), STEPS),
    "pooling of all": (lambda: pooled(L.AveragePooling2D(4)), lambda: pooled(L.GlobalAveragePooling2D()), IMAGES),
}


@pytest.mark.parametrize("case", ALIKE)
def test_other_ways_to_write_one_architecture_fit(case, tmp_path):
    first, second, x = ALIKE[case]
    (trained := first()).export(tmp_path / "source", verbose=False)
    bridge.tf.restore(tmp_path / "source", target := second())
    np.testing.assert_allclose(target(x), trained(x), atol=1e-5)
    trained.save(tmp_path / "m.keras")
    second().export(tmp_path / "template", verbose=False)
    bridge.convert(tmp_path / "m.keras", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", x), trained(x), atol=1e-5)


def test_a_fed_rate_of_dropout_joins_nothing(tmp_path):
    def saved(name, drops):
        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, (None, 4))
            h = tf.tanh(x @ v1.get_variable("first", (4, 4)))
            y = (v1.nn.dropout(h, rate=v1.placeholder_with_default(0.0, ())) if drops else h) @ v1.get_variable(
                "last", (4, 2)
            )
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(tmp_path / name), {"x": x}, {"y": y})
            return session.run(y, {x: X})

    expected, _ = saved("source", True), saved("template", False)
    bridge.convert(tmp_path / "source", tmp_path / "out", like=tmp_path / "template")
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    np.testing.assert_allclose(loaded.signatures["serving_default"](x=tf.constant(X))["y"], expected, atol=1e-6)


def test_a_norm_in_16_bits_has_no_cap(tmp_path):
    half = in_a_row(X, L.Dense(4, dtype="mixed_float16"), L.GroupNormalization(2, dtype="mixed_float16"), L.Dense(2))
    half.save(tmp_path / "m.keras")
    half.export(tmp_path / "template", verbose=False)
    bridge.convert(tmp_path / "m.keras", tmp_path / "out", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "out", X), half(X), atol=1e-2)


def convolving(stride, activation):
    layers = tf_keras.layers
    steps = [layers.Conv2D(3, 3, stride, activation=activation, use_bias=False), layers.MaxPooling2D()]
    return in_a_row(IMAGES, *steps, layers.Conv2D(1, 1, use_bias=False), library=tf_keras)


def as_tflite(source, folder):
    (path := folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(source).convert())
    return path, [1, 2, 3, 0]


def as_a_tfjs_graph(source, folder):
    nodes = (
        convert_variables_to_constants_v2(tf.function(source).get_concrete_function(IMAGES)).graph.as_graph_def().node
    )
    arrays = {node.name: tf.make_ndarray(node.attr["value"].tensor) for node in nodes if node.op == "Const"}
    return tfjs(folder, {"node": list(map(MessageToDict, nodes))}, arrays), [0, 1, 2, 3]


@pytest.mark.parametrize("write", [as_tflite, as_a_tfjs_graph])
def test_a_converted_graph_shows_its_windows_and_activations(write, tmp_path):
    path, axes = write(trained := convolving(2, "relu"), tmp_path)
    kernels = sorted((-np.prod(t.shape), name) for name, t in bridge.open(path).items() if len(t.shape) == 4)
    to = [bridge.Rule(name, f"layer_with_weights-{n}/kernel", transpose=axes) for n, (_, name) in enumerate(kernels)]
    to += [bridge.Rule(name, drop=True) for name, t in bridge.open(path).items() if len(t.shape) == 1]  # zero biases
    bridge.tf.restore(path, alike := convolving(2, "relu"), rules=bridge.Rules(to))
    np.testing.assert_array_equal(alike(IMAGES), trained(IMAGES))
    for other in (convolving(1, "relu"), convolving(2, "tanh")):
        with pytest.raises(bridge.MismatchError, match=MEANT):
            bridge.tf.restore(path, other, rules=bridge.Rules(to))


def test_a_stride_that_is_no_number_is_damage(tmp_path):
    path, _ = as_a_tfjs_graph(convolving(2, "relu"), tmp_path)
    path.write_text(path.read_text().replace('"i": ["1", "2"', '"i": ["1", "two"'))
    with pytest.raises(bridge.DamagedError, match="the attributes of"):
        bridge.open(path)


def looping(passes, w, x):
    return tf.while_loop(lambda n, _: n < passes, lambda n, h: (n + 1, tf.sin(h)), (0, x @ w))[1]


def in_two_forms(of_tf, of_jax):
    def compiled(setting, w, x):
        return jax2tf.convert(lambda w, x: of_jax(setting, w, x), with_gradient=False)(w, x)

    return of_tf, compiled


def sloped(where):
    return lambda slopes, w, x: where(x @ w > 0, x @ w * slopes[0], x @ w * slopes[1])


def between(step):
    return lambda setting, w, x: step(setting, x @ w) @ numpy_of(x).transpose(w)


def numpy_of(x):
    return tf.experimental.numpy if tf.is_tensor(x) else jnp


def normed(is_centred, h):
    numpy = numpy_of(h)
    h = h - numpy.mean(h, -1, keepdims=True) if is_centred else h
    return h / numpy.sqrt(numpy.mean(h * h, -1, keepdims=True) + 1e-5)


def pooled_by(name, h):
    numpy = numpy_of(h)
    return getattr(numpy, name)(numpy.stack([h, h * h], 1), 1)


def squared(is_squared, h):
    return numpy_of(h).square(h) if is_squared else h


FUNCTIONS = {
    "centring": (in_two_forms(between(normed), between(normed)), False, True),
    "sum": (in_two_forms(between(pooled_by), between(pooled_by)), "mean", "sum"),
    "square": (in_two_forms(between(squared), between(squared)), False, True),
    "exchanged slopes": (in_two_forms(sloped(tf.where), sloped(jnp.where)), (1.2, 0.8), (0.8, 1.2)),
    "passes": (in_two_forms(looping, lambda n, w, x: jax.lax.fori_loop(0, n, lambda _, h: jnp.sin(h), x @ w)), 2, 5),
    "activation by hand": (
        in_two_forms(
            lambda is_relu, w, x: (tf.maximum(x @ w, 0) if is_relu else tf.tanh(x @ w)) @ tf.transpose(w),
            lambda is_relu, w, x: (jax.nn.relu if is_relu else jnp.tanh)(x @ w) @ w.T,
        ),
        False,
        True,
    ),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_tf_and_jax_spell_one_architecture_alike(case, tmp_path):
    forms, old, new = FUNCTIONS[case]
    for number, (ours, theirs) in enumerate(product(forms, repeat=2)):
        source = exported(trained := model(ours, new, X, 1), tmp_path / f"source{number}")
        alike = exported(model(theirs, new, X, 0, is_open=theirs is forms[0]), tmp_path / f"alike{number}")
        bridge.convert(source, tmp_path / "out", like=alike, overwrite=True)
        np.testing.assert_allclose(served(tmp_path / "out", X), trained.serve(X), rtol=1e-4, atol=1e-5)
        other = exported(model(theirs, old, X, 0, is_open=theirs is forms[0]), tmp_path / f"other{number}")
        with pytest.raises(bridge.MismatchError, match="outside its variables"):
            bridge.convert(source, tmp_path / "refused", like=other)


def with_conditions(first, w, x):
    tests = [tf.reduce_max(x) > 0, tf.reduce_min(x) > 0]
    return (
        tf.cond(tests[first], lambda: tf.tanh(x), lambda: x) + tf.cond(tests[1 - first], lambda: x * x, lambda: -x)
    ) @ w


def test_two_conditionals_may_not_exchange_their_conditions(tmp_path):
    source = exported(trained := model(with_conditions, 0, X, 1), tmp_path / "source")
    bridge.convert(source, tmp_path / "out", like=exported(model(with_conditions, 0, X, 0, True), tmp_path / "alike"))
    np.testing.assert_array_equal(served(tmp_path / "out", X), trained.serve(X))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(
            source, tmp_path / "no", like=exported(model(with_conditions, 1, X, 0, True), tmp_path / "other")
        )
