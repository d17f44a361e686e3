"""A Keras file pairs with a trace by its configuration. Stock Keras judges by outputs."""

import base64
import marshal

import flax.linen as nn
import h5py
import keras
import numpy as np
import optax
import pytest
import tf_keras

import bridge
from bridge.migration.trace.keras_config import file_trace
from bridge.migration.trace.traces import trace_record_of
from bridge.transfer.public_checkpoint import record_of
from tests.frameworks import jax, tf
from tests.keras_models import IDS, KERAS_CORPUS, randomise, write_keras_1, zoo
from tests.migration.crossing import assert_close, drafted, normal, randomised, scrambled

jnp = jax.numpy
needs_corpus = pytest.mark.skipif(not KERAS_CORPUS.is_dir(), reason=f"the published files are not at {KERAS_CORPUS}")


def outputs_by_config(path, *inputs):
    other = bridge.jax.trace({"w": np.ones(1)}, *inputs, call=lambda tree, *inputs: tree["w"] + 1)
    state = record_of(bridge.open(path))
    traced, remark = file_trace.of_file(state, trace_record_of(other).now())
    assert not remark
    values = traced.program.run({name: state[name].read() for name in traced.program.weights}, traced.inputs)
    return [values[port.value] for port in traced.program.outputs]


def images(library):
    layers, x = library.layers, library.Input((7, 6, 4))
    branches = [
        layers.Conv2D(4, (3, 2), 2, "same", groups=2, activation="gelu"),
        layers.Conv2D(3, 2, dilation_rate=2, activation="hard_sigmoid"),
        layers.Conv2DTranspose(3, (3, 2), (2, 3), activation="selu"),
        layers.Conv2DTranspose(3, (3, 4), 2, "same", activation="swish"),
        layers.Conv2DTranspose(3, (1, 2), 3, "same"),
        layers.DepthwiseConv2D(3, 2, "same", 2),
        layers.SeparableConv2D(3, 2, depth_multiplier=2, activation="softmax"),
        layers.AveragePooling2D(3, 2, "same"),
        layers.MaxPooling2D((2, 3)),
        layers.GlobalMaxPooling2D(),
        layers.GlobalAveragePooling2D("channels_first"),
        layers.ZeroPadding2D(((1, 2), (0, 1))),
        layers.Cropping2D(((1, 0), (2, 1))),
        layers.UpSampling2D((2, 3), interpolation="bilinear"),
        layers.UpSampling2D(2, "channels_first"),
        layers.Flatten("channels_first"),
        layers.Permute((2, 3, 1)),
        layers.BatchNormalization(axis=1, epsilon=0.1),
        layers.LayerNormalization(axis=[1, 3]),
        layers.GroupNormalization(2),
        layers.Normalization(mean=[1.0, 2.0, 3.0, 4.0], variance=[2.0, 1.0, 4.0, 3.0]),
        layers.Rescaling(0.5, 1.0),
        layers.EinsumDense("...c,cd->...d", (5,), bias_axes="d"),
        layers.ReLU(0.8, 0.1),
        layers.LeakyReLU(0.2),
    ]
    outputs = [branch(x) for branch in branches]
    return library.Model(x, [*outputs, layers.Average()([x, outputs[-1] * 2.0, 1.0 - outputs[-2]])])


def sequences(library):
    layers, x = library.layers, library.Input((3, 4))
    shared, (_, h, c) = layers.Dense(4), layers.LSTM(2, return_state=True)(x)
    return library.Model(
        x,
        [
            layers.LSTM(2, go_backwards=True)(x, initial_state=[h, c]),
            layers.GRU(3, reset_after=False)(x),
            layers.Bidirectional(layers.GRU(2), "sum")(x),
            layers.Conv1D(2, 2, padding="causal", dilation_rate=2)(x),
            layers.MultiHeadAttention(2, 3)(x, shared(x), shared(shared(x)), use_causal_mask=True),
            layers.Concatenate(1)([layers.RepeatVector(2)(layers.Reshape((12,))(x)), layers.Dense(12)(x)]),
        ],
    )


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
@pytest.mark.parametrize(("make", "x"), [(zoo, IDS), (images, normal(2, 7, 6, 4)), (sequences, normal(2, 3, 4))])
def test_a_configuration_computes_what_keras_does(library, make, x, tmp_path):
    model = make(library)
    randomise(model.weights)
    want = model(x)
    for file in ("m.keras", "m.h5"):
        model.save(tmp_path / file)
        assert_close(outputs_by_config(tmp_path / file, x), want)


def crossed(path, tree, call, *inputs):
    """Under names that say nothing. Returns the outputs in JAX."""
    flat, rebuilt = scrambled(tree)
    rules = drafted(path, bridge.jax.trace(flat, *inputs, call=lambda flat, *inputs: call(rebuilt(flat), *inputs)))
    return call(rebuilt(bridge.jax.load(path, like=flat, rules=rules)), *inputs)


class Xception(nn.Module):
    @nn.compact
    def __call__(self, x):
        def norm(x):
            return nn.BatchNorm(True, epsilon=1e-3)(x)

        def separable(x, width):
            x = nn.Conv(x.shape[-1], (3, 3), feature_group_count=x.shape[-1], use_bias=False)(x)
            return norm(nn.Conv(width, (1, 1), use_bias=False)(x))

        for _ in range(2):
            x = nn.relu(norm(nn.Conv(5, (3, 3), padding="VALID", use_bias=False)(x)))
        for width in (8, 16, 32, 64):
            main = nn.max_pool(separable(nn.relu(separable(x, width)), width), (3, 3), (2, 2), "SAME")
            x = main + norm(nn.Conv(width, (1, 1), 2, use_bias=False)(x))
        return nn.softmax(nn.Conv(7, (3, 3))(x).mean((1, 2)))


@needs_corpus
def test_a_model_of_2017_with_its_optimizer():
    path, x = KERAS_CORPUS / "h5-keras2-xception/tiny_XCEPTION_KDEF.hdf5", normal(1, 64, 64, 1)
    variables = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), jax.eval_shape(Xception().init, jax.random.key(0), x))
    state = {"model": variables, "opt_state": jax.tree.map(np.asarray, optax.adam(1e-3).init(variables["params"]))}
    rules = drafted(path, bridge.jax.trace(state, x, call=lambda state, x: Xception().apply(state["model"], x)))
    state, source = bridge.jax.load(path, like=state, rules=rules), bridge.open(path)
    assert_close(jax.jit(Xception().apply)(state["model"], x), tf_keras.models.load_model(path, compile=False)(x))
    assert state["opt_state"][0].count == source["optimizer/iterations"].read() > 0
    assert np.array_equal(state["opt_state"][0].nu["Conv_1"]["kernel"], source["optimizer/v/conv2d_2/kernel"].read())


class Attending(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(9, 4)(ids)
        x = nn.Bidirectional(*(nn.RNN(nn.OptimizedLSTMCell(2)) for _ in range(2)))(x)
        return nn.LayerNorm(epsilon=1e-3)(x + nn.MultiHeadDotProductAttention(2)(x))


def test_layers_of_one_shape_are_told_apart_in_both_directions(tmp_path):
    layers, ids = keras.layers, keras.Input((4,), dtype="int32")
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Embedding(9, 4)(ids))
    model = keras.Model(ids, layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x)))
    randomise(model.weights)
    model.save(path := tmp_path / "m.keras")
    tree = randomised(jax.tree.map(jnp.zeros_like, jax.eval_shape(Attending().init, jax.random.key(0), IDS)))
    apply = jax.jit(Attending().apply)
    assert_close(crossed(path, tree, apply, IDS), model(IDS))
    rules = drafted(bridge.jax.trace(tree, IDS, call=apply), path)
    bridge.jax.save(tmp_path / "back.keras", tree, like=path, rules=rules)
    assert_close(apply(tree, IDS), keras.models.load_model(tmp_path / "back.keras")(IDS))


def dense(tree, x):
    return x @ tree["kernel"] + tree["bias"]


def two_layers(tree, x):
    return dense(tree["last"], jnp.tanh(dense(tree["first"], x)))


TWO_LAYERS = {name: {"kernel": np.ones((4, 4), "f4"), "bias": np.ones(4, "f4")} for name in ("first", "last")}


def test_a_wrong_port_fails_its_check(tmp_path):
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(4)]).save(tmp_path / "m.h5")
    with pytest.warns(bridge.BridgeWarning, match="the activation is relu in Keras and tanh in JAX"):
        assert not bridge.suggest(
            tmp_path / "m.h5", like=bridge.jax.trace(TWO_LAYERS, normal(2, 4), call=two_layers)
        ).check


def test_a_lambda_is_passed_by_and_never_decoded(tmp_path, monkeypatch):
    layers, x = tf_keras.layers, normal(2, 4)
    model = tf_keras.Sequential(
        [layers.Dense(4, input_shape=(4,)), layers.Lambda(lambda x: x), layers.Dense(4, "tanh")]
    )
    randomise(model.weights)
    model.save(tmp_path / "m.h5")

    def call(tree, x):
        return jnp.tanh(dense(tree["last"], dense(tree["first"], x)))

    new = bridge.jax.trace(TWO_LAYERS, x, call=call)
    assert not bridge.suggest(tmp_path / "m.h5", like=new).assumed  # this also does the imports, which need marshal
    with monkeypatch.context() as patched:
        patched.setattr(base64, "b64decode", None)
        patched.setattr(marshal, "loads", None)
        rules = bridge.suggest(tmp_path / "m.h5", like=new)
    assert rules.check is None and not rules.undecided and "its code is never run" in rules.notes[0]
    assert_close(call(bridge.jax.load(tmp_path / "m.h5", like=TWO_LAYERS, rules=rules), x), model(x))


class Convolving(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(True, epsilon=1e-3)(nn.relu(nn.Conv(3, (3, 2), padding="VALID")(x)))
        return nn.Dense(2)(x.reshape(len(x), -1))


@pytest.mark.parametrize("on_theano", [True, False])
def test_keras_1_with_its_channels_first(tmp_path, on_theano):
    """Theano's convolution is the one of mathematics, which SciPy has."""
    from scipy import signal

    kernel, bias, last, x = normal(3, 2, 3, 2), normal(3), normal(27, 2), normal(2, 5, 4, 2)
    gamma, beta, mean, variance = np.abs(normal(4, 3)) + 0.1
    slide = signal.convolve2d if on_theano else signal.correlate2d
    maps = np.array([[sum(slide(one[..., i], own[i], "valid") for i in range(2)) for own in kernel] for one in x])
    maps = np.maximum(np.moveaxis(maps, 1, -1) + bias, 0)
    maps = (maps - mean) / np.sqrt(variance + 1e-3) * gamma + beta
    first = {"name": "c", "dim_ordering": "th", "activation": "relu", "batch_input_shape": [None, 2, 5, 4]}
    norm = {"gamma": gamma, "beta": beta, "running_mean": mean, "running_std": variance}
    layers = [
        ("Convolution2D", first | {"border_mode": "valid", "subsample": [1, 1]}, {"W": kernel, "b": bias}),
        ("BatchNormalization", {"name": "n", "axis": 1, "mode": 0, "epsilon": 1e-3}, norm),
        ("Flatten", {"name": "f"}, {}),
        ("Dense", {"name": "d", "activation": "linear"}, {"W": last, "b": np.zeros(2, "f4")}),
    ]
    tree, path = Convolving().init(jax.random.key(0), x), write_keras_1(tmp_path / "m.h5", layers, on_theano)
    assert_close(crossed(path, tree, Convolving().apply, x), np.moveaxis(maps, -1, 1).reshape(2, -1) @ last)

    # With no configuration, by names and shapes, and by way of the store.
    bridge.convert(write_keras_1(tmp_path / "w.h5", layers, on_theano, with_config=False), tmp_path / "store")
    rules = bridge.suggest(tmp_path / "store", like=tree)
    loaded = bridge.jax.load(tmp_path / "store", like=tree, rules=rules.accept())
    assert_close(Convolving().apply(loaded, x), maps.reshape(2, -1) @ last)
    assert any("flattened image" in guess for guess in rules.assumed)


class BothWays(nn.Module):
    @nn.compact
    def __call__(self, x):
        cells = [nn.OptimizedLSTMCell(10, gate_fn=lambda x: jnp.clip(0.2 * x + 0.5, 0, 1)) for _ in range(2)]
        return nn.Bidirectional(*map(nn.RNN, cells))(x)


@needs_corpus
def test_keras_1_with_a_tensor_for_each_gate():
    path, x = KERAS_CORPUS / "h5-keras1-bilstm/bidirectional_lstm_theano_1.h5", normal(2, 4, 10)
    cell = tf_keras.layers.LSTM(10, return_sequences=True, recurrent_activation="hard_sigmoid", name="lstm_1")
    model = tf_keras.Sequential([tf_keras.Input((4, 10)), tf_keras.layers.Bidirectional(cell, name="bidirectional_1")])
    model.load_weights(path)
    tree = jax.tree.map(jnp.zeros_like, jax.eval_shape(BothWays().init, jax.random.key(0), x))
    assert_close(crossed(path, tree, jax.jit(BothWays().apply), x), model(x))
    want = model(x)
    randomise(model.weights)
    bridge.tf.restore(path, model, rules=bridge.suggest(path, like=model))
    assert_close(np.asarray(model(x)), want)


def through(tmp_path, between, function):
    """Rules for two Dense layers with something between them, and whether they give Keras's outputs."""
    x = normal(2, 4)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), between, keras.layers.Dense(4)])
    randomise(model.weights)
    model.save(tmp_path / "m.keras")

    def call(tree, x):
        return dense(tree["last"], function(dense(tree["first"], x)))

    rules = bridge.suggest(tmp_path / "m.keras", like=bridge.jax.trace(TWO_LAYERS, x, call=call))
    loaded = bridge.jax.load(tmp_path / "m.keras", like=TWO_LAYERS, rules=rules.accept())
    return rules, np.allclose(call(loaded, x), model(x), atol=1e-5)


def test_no_constant_is_moved_into_a_bias_before_a_lambda(tmp_path):
    assert through(tmp_path, keras.layers.Lambda(lambda x: x + 1), lambda x: x + 1)[1]


def test_a_reordering_across_a_lambda_is_a_stated_guess(tmp_path):
    rules, _ = through(tmp_path, keras.layers.Lambda(lambda x: x[:, ::-1], name="turn"), lambda x: x[:, ::-1])
    assert "only if turn leaves each value in its place" in rules.assumed[0]


def test_a_kernel_that_takes_a_lambdas_image_flattened_is_a_stated_guess(tmp_path):
    def drafted(*last):
        first = keras.layers.Lambda(lambda x: keras.ops.transpose(x, (0, 3, 1, 2)), name="turn")
        layers = [keras.Input((4, 4, 4)), keras.layers.Dense(4), first, *last, keras.layers.Dense(2)]
        (model := keras.Sequential(layers)).save(tmp_path / "m.keras")
        rows = model.layers[-1].kernel.shape[0]
        tree = {"first": TWO_LAYERS["first"], "last": {"kernel": normal(rows, 2), "bias": normal(2)}}

        def call(tree, x):
            image = dense(tree["first"], x)
            return dense(tree["last"], image.reshape(2, -1) if rows == 64 else image.mean((1, 2)))

        return bridge.suggest(tmp_path / "m.keras", like=bridge.jax.trace(tree, normal(2, 4, 4, 4), call=call))

    (guess,) = drafted(keras.layers.ReLU(), keras.layers.Flatten()).assumed
    assert "only if turn transposes nothing" in guess
    assert not drafted(keras.layers.GlobalAveragePooling2D()).assumed


@pytest.mark.parametrize("function", [nn.hard_sigmoid, lambda x: jnp.clip(x / 6 + 0.5, 0, 1)])
def test_an_activation_may_add_before_or_after_it_scales(tmp_path, function):
    rules, agree = through(tmp_path, keras.layers.Activation("hard_sigmoid"), function)
    assert rules.check.ok and agree


def remark_on(path, *inputs):
    other = bridge.jax.trace({"w": np.ones(1)}, *inputs, call=lambda tree, *inputs: tree["w"] + 1)
    traced, remark = file_trace.of_file(record_of(bridge.open(path)), trace_record_of(other).now())
    assert traced.can_run == (not remark)
    return remark


def in_training(library, x):
    inner = library.Input(x.shape[1:])
    return library.Model(inner, library.layers.BatchNormalization()(inner))(x, training=True)


NOT_MODELLED = {
    "argument mask": lambda k, x, mask: k.layers.Bidirectional(k.layers.GRU(4))(x, mask=mask),
    "argument training": lambda k, x, mask: in_training(k, x),
    "setting mask_zero": lambda k, x, mask: k.layers.Embedding(2, 4, mask_zero=True)(x),
}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
@pytest.mark.parametrize("cause", NOT_MODELLED)
def test_what_is_not_modelled_is_not_run(library, cause, tmp_path):
    x, mask = library.Input((4, 2)), library.Input((4,), dtype="bool")
    library.Model([x, mask], NOT_MODELLED[cause](library, x, mask)).save(path := tmp_path / "m.h5")
    assert f"its {cause} is not modelled" in remark_on(path, normal(4, 4, 2), np.tri(4, dtype=bool))


def test_a_setting_of_a_later_or_an_earlier_keras_is_not_run(tmp_path):
    layers, x = tf_keras.layers, normal(1, 4, 4, 2)
    upsampling = layers.UpSampling2D(interpolation="bilinear")
    tf_keras.Sequential([layers.Dense(2, input_shape=x.shape[1:]), upsampling]).save(path := tmp_path / "m.h5")
    assert not remark_on(path, x)
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = "2.2.4"
    assert "where bilinear samples lie" in remark_on(path, x)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace('"units"', '"centred": false, "units"')
    assert "its setting centred is not modelled" in remark_on(path, x)


def test_the_arguments_of_operators_and_merges(tmp_path):
    layers, x, value = tf_keras.layers, tf_keras.Input((4, 4)), normal(4, 4, 4)
    product = layers.Multiply()([x, layers.Dense(4)(layers.GlobalMaxPooling1D()(x))])
    model = tf_keras.Model(x, [tf.concat([x, product], axis=1), tf.subtract(x=2.0, y=x), x - product])
    model.save(tmp_path / "m.h5")
    assert_close(outputs_by_config(tmp_path / "m.h5", value), model(value))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_dicts_of_inputs_and_outputs_go_by_their_keys(library, tmp_path):
    def inputs():
        return [library.Input((4,), name=name) for name in ("user", "item")]

    dense, x = library.layers.Dense, {"user": normal(3, 4), "item": normal(3, 4)}
    user, item = inputs()
    towers = library.Model([user, item], dense(3)(user) - dense(3)(item))
    user, item = inputs()
    model = library.Model(
        {"user": user, "item": item}, {"z": towers({"user": user, "item": item}), "a": dense(2)(user)}
    )
    model.save(path := tmp_path / "m.keras")
    assert_close(outputs_by_config(path, x), model(x))
    assert "inputs do not match" in remark_on(path, x["user"], x["item"])


def test_a_recurrent_model_pairs_on_a_shorter_input_than_it_declares(tmp_path):
    lstms = [tf_keras.layers.LSTM(2, return_sequences=True) for _ in range(2)]
    model, x = tf_keras.Sequential([tf_keras.Input((30, 2)), *lstms]), normal(2, 30, 2)
    model.save(path := tmp_path / "m.h5")
    net = nn.Sequential([nn.RNN(nn.OptimizedLSTMCell(2)) for _ in range(2)])
    tree = jax.tree.map(jnp.zeros_like, jax.eval_shape(net.init, jax.random.key(0), x))
    rules = drafted(path, bridge.jax.trace(tree, x[:, :3], call=net.apply), probes=False)
    assert_close(net.apply(bridge.jax.load(path, like=tree, rules=rules), x), model(x))
