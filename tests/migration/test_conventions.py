"""Each library's layers by their outputs, from files alone. Shapes are square, so that a wrong layout would fit."""

import json

import equinox as eqx
import flax.linen as nn
import haiku as hk
import keras
import numpy as np
import pytest
import sonnet as snt
import tf_keras
from flax import nnx
from safetensors.numpy import save_file

import bridge
from bridge.transfer.public_checkpoint import record_of
from tests.frameworks import jax, orbax_save, tf, tf_write
from tests.migration.test_recipes import IMAGE, SEQUENCE, N, keras_model
from tests.support import assert_same

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)


def inputs(shape):
    return RANDOM.normal(size=shape).astype("f4") if shape else RANDOM.integers(0, N, (2, N), np.int32)


def randomized(model):
    for weight in model.variables:
        if "float" in str(weight.dtype):
            weight.assign(RANDOM.uniform(-0.5, 0.5, weight.shape) + ("variance" in weight.name))
    return model


def crossed(source, like, **options):
    return bridge.jax.load(source, like=like, rules=bridge.suggest(source, like, **options).accept())


def assert_crosses_both_ways(library, make, x, like, output, tmp_path):
    model = randomized(keras_model(library, make, x))
    root = {"model": model}
    bridge.tf.restore(path := tf_write(tmp_path / "keras", **root), root)
    bridge.jax.save(tmp_path / "like", like)
    state = bridge.jax.load(path, like=like, rules=bridge.suggest(path, tmp_path / "like").accept())
    np.testing.assert_allclose(output(state), model(x), atol=1e-5)
    bridge.jax.save(tmp_path / "jax", state)
    root = {"model": keras_model(library, make, x)}
    back = bridge.suggest(tmp_path / "jax", tf_write(tmp_path / "t", **root))
    bridge.tf.restore(tmp_path / "jax", root, rules=back.accept())
    np.testing.assert_allclose(root["model"](x), model(x), atol=1e-5)


def unrolled(core, x):
    return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]


def conv_transpose(channels):
    return lambda k: k.Conv2DTranspose(channels, 3, 2, padding="same")


HAIKU = {
    "dense": (SEQUENCE, lambda k: k.Dense(N), lambda x: hk.Linear(N)(x)),
    "conv": (IMAGE, lambda k: k.Conv2D(N, 3, padding="same"), lambda x: hk.Conv2D(N, 3)(x)),
    "conv_transpose": (IMAGE, conv_transpose(N), lambda x: hk.Conv2DTranspose(N, 3, 2)(x)),
    "conv_transpose_wide": (IMAGE, conv_transpose(5), lambda x: hk.Conv2DTranspose(5, 3, 2)(x)),
    "depthwise": (
        IMAGE,
        lambda k: k.DepthwiseConv2D(3, padding="same", depth_multiplier=2),
        lambda x: hk.DepthwiseConv2D(2, 3)(x),
    ),
    "embedding": ((), lambda k: k.Embedding(N, N), lambda x: hk.Embed(N, N)(x)),
    "layer_norm": (SEQUENCE, lambda k: k.LayerNormalization(), lambda x: hk.LayerNorm(-1, True, True, 1e-3)(x)),
    "batch_norm": (IMAGE, lambda k: k.BatchNormalization(), None),
    "attention": (
        SEQUENCE,
        lambda k: k.MultiHeadAttention(2, 2),
        lambda x: hk.MultiHeadAttention(2, 2, w_init=hk.initializers.Constant(0))(x, x, x),
    ),
    "rnn": (SEQUENCE, lambda k: k.SimpleRNN(N, "relu", return_sequences=True), lambda x: unrolled(hk.VanillaRNN(N), x)),
}


@pytest.mark.parametrize("name", HAIKU)
def test_keras_and_haiku(name, tmp_path):
    shape, make, function = HAIKU[name]
    x = inputs(shape)
    net = hk.transform_with_state(
        lambda x, training: function(x) if function else hk.BatchNorm(True, True, 0.9, 1e-3)(x, training)
    )
    like = dict(zip(("params", "state"), net.init(KEY, x, True)))
    assert_crosses_both_ways(
        keras, make, x, like, lambda s: net.apply(s["params"], s["state"], None, x, False)[0], tmp_path
    )


def channels_first(layer, x):
    return np.moveaxis(jax.vmap(layer)(np.moveaxis(x, -1, 1)), 1, -1)


def each_step(layer, x):
    return jax.vmap(jax.vmap(layer))(x)


def scanned(cell, x):
    zeros, outputs = np.zeros((len(x), N), "f4"), []
    state = (zeros, zeros) if isinstance(cell, eqx.nn.LSTMCell) else zeros
    for step in np.moveaxis(x, 1, 0):
        state = jax.vmap(cell)(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return np.stack(outputs, 1)


BIASES = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
EQUINOX = {
    "dense": (SEQUENCE, lambda k: k.Dense(N), eqx.nn.Linear(N, N, key=KEY), each_step),
    "conv": (IMAGE, lambda k: k.Conv2D(N, 3), eqx.nn.Conv2d(N, N, 3, key=KEY), channels_first),
    "conv_transpose": (
        IMAGE,
        lambda k: k.Conv2DTranspose(N, 3),
        eqx.nn.ConvTranspose2d(N, N, 3, key=KEY),
        channels_first,
    ),
    "depthwise": (
        IMAGE,
        lambda k: k.DepthwiseConv2D(3, depth_multiplier=2),
        eqx.nn.Conv2d(N, 2 * N, 3, groups=N, key=KEY),
        channels_first,
    ),
    "embedding": ((), lambda k: k.Embedding(N, N), eqx.nn.Embedding(N, N, key=KEY), each_step),
    "layer_norm": (SEQUENCE, lambda k: k.LayerNormalization(), eqx.nn.LayerNorm(N, 1e-3), each_step),
    "prelu": (SEQUENCE, lambda k: k.PReLU(shared_axes=[1]), eqx.nn.PReLU(np.zeros(N, "f4")), each_step),
    "attention": (
        SEQUENCE,
        lambda k: k.MultiHeadAttention(2, 2),
        eqx.nn.MultiheadAttention(2, N, **BIASES, key=KEY),
        lambda layer, x: jax.vmap(layer)(x, x, x),
    ),
    "lstm": (SEQUENCE, lambda k: k.LSTM(N, return_sequences=True), eqx.nn.LSTMCell(N, N, key=KEY), scanned),
    "gru": (SEQUENCE, lambda k: k.GRU(N, return_sequences=True), eqx.nn.GRUCell(N, N, key=KEY), scanned),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_keras_and_equinox(name, tmp_path):
    shape, make, layer, run = EQUINOX[name]
    x = inputs(shape)
    like = {"layer": layer, "activation": jax.nn.relu, "dropout": eqx.nn.Dropout()}
    assert_crosses_both_ways(keras, make, x, like, lambda state: run(state["layer"], x), tmp_path)


def normalizer():
    return nn.BatchNorm(True, epsilon=0, use_bias=False, use_scale=False)


LINEN = {
    "separable": (
        IMAGE,
        lambda k: k.SeparableConv2D(N, 3, padding="same", depth_multiplier=2),
        nn.Sequential([nn.Conv(2 * N, (3, 3), feature_group_count=N, use_bias=False), nn.Conv(N, (1, 1))]),
    ),
    "simple_rnn": (SEQUENCE, lambda k: k.SimpleRNN(N, return_sequences=True), nn.RNN(nn.SimpleCell(N))),
    "prelu": (SEQUENCE, lambda k: k.PReLU(shared_axes=[1, 2]), nn.Sequential([nn.PReLU()])),
    "normalization": (SEQUENCE, lambda k: k.Normalization(), nn.Sequential([normalizer()])),
}


@pytest.mark.parametrize("name", LINEN)
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_keras_and_linen(library, name, tmp_path):
    shape, make, net = LINEN[name]
    x = inputs(shape)
    assert_crosses_both_ways(library, make, x, net.init(KEY, x), lambda state: net.apply(state, x), tmp_path)


def test_a_simple_rnn_in_nnx(tmp_path):
    x, (definition, like) = inputs(SEQUENCE), nnx.split(nnx.RNN(nnx.SimpleCell(N, N, rngs=nnx.Rngs(0))))
    make = LINEN["simple_rnn"][1]
    assert_crosses_both_ways(keras, make, x, like, lambda state: nnx.merge(definition, state)(x), tmp_path)


@pytest.mark.parametrize("channels", [N, 5])
def test_sonnet_and_haiku(channels, tmp_path):
    class Net(snt.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm, self.gru = (
                snt.Conv2DTranspose(channels, 3, stride=2),
                snt.BatchNorm(True, True),
                snt.GRU(N),
            )

        def __call__(self, x, training):
            return self.gru(self.norm(self.up(x)[:, 1], training)[:, 2], tf.ones((len(x), N)))[0]

    @hk.transform_with_state
    def net(x, training):
        x = hk.BatchNorm(True, True, 0.999)(hk.Conv2DTranspose(channels, 3, 2)(x)[:, 1], training)
        return hk.GRU(N)(x[:, 2], np.ones((len(x), N), "f4"))[0]

    x, model = tf.constant(inputs(IMAGE)), Net()
    model(x, True)
    path = tf_write(tmp_path / "c", model=model)
    params, state = crossed(path, net.init(KEY, x.numpy(), True))
    for _ in range(2):  # the second time, after each has updated its averages
        np.testing.assert_allclose(net.apply(params, state, None, x.numpy(), False)[0], model(x, False), atol=1e-4)
        _, state = net.apply(params, state, None, 2 * x.numpy(), True)
        model(2 * x, True)


def test_a_sonnet_lstm_in_linen(tmp_path):
    x, cell, net = inputs((2, N)), snt.LSTM(N), nn.LSTMCell(N)
    carry = (np.ones((2, N), "f4"),) * 2
    want, _ = cell(tf.constant(x), snt.LSTMState(*map(tf.constant, carry)))
    state = crossed(tf_write(tmp_path / "c", cell=cell), net.init(KEY, carry, x))
    np.testing.assert_allclose(net.apply(state, carry, x)[1], want, atol=1e-5)


def test_cells_cross_between_jax_libraries(tmp_path):
    x, net = inputs(SEQUENCE), nn.RNN(nn.GRUCell(N))
    bridge.jax.save(path := tmp_path / "c", {"cell": (cell := EQUINOX["gru"][2])})
    np.testing.assert_allclose(net.apply(crossed(path, net.init(KEY, x)), x), scanned(cell, x), atol=1e-5)
    haiku = hk.transform(lambda x: unrolled(hk.GRU(N), x)).init(KEY, x)
    assert "resets before its product" in bridge.suggest(haiku, net.init(KEY, x)).undecided[0].why


def test_attention_with_other_heads_does_not_fit(tmp_path):
    x = inputs(SEQUENCE)
    path = tf_write(tmp_path / "c", model=keras_model(keras, lambda k: k.MultiHeadAttention(1, N), x))
    with pytest.raises(bridge.MismatchError, match="query"):
        crossed(path, nn.MultiHeadDotProductAttention(2).init(KEY, x))


class Up(nn.Module):
    features: int = N
    transpose_kernel: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.ConvTranspose(self.features, (3, 3), (2, 2), transpose_kernel=self.transpose_kernel, name="up")(x)


def upsampler(library=keras, features=N, name="up"):
    layer = library.layers.Conv2DTranspose(features, 3, 2, "same", name=name)
    return randomized(library.Sequential([library.Input(IMAGE[1:]), layer]))


def convention(path, **options):
    return record_of(bridge.open(path, **options)).convention


def test_the_convention_survives_renames_and_formats(tmp_path):
    x, model = inputs(IMAGE), upsampler()
    path, rename = tf_write(tmp_path / "c", model=model), bridge.Rules([bridge.Rule("{m}/up/{w}", "params/up/{w}")])
    for to in ("safetensors", "tf", "orbax"):
        bridge.convert(path, tmp_path / to, to=to, rules=rename)
        path, rename = tmp_path / to, None
        assert convention(path) == "keras"
    assert json.loads((path / "bridge.json").read_text())["version"] == 1
    like = Up().init(KEY, x)
    (question,) = bridge.suggest(path, like).undecided
    state = crossed(path, like, pairs={"params/up": question.candidates[1]})
    np.testing.assert_allclose(Up().apply(state, x), model(x), atol=1e-5)
    assert convention(path, rules=bridge.Rules([bridge.Rule("params/up/kernel", flip=[0])])) == ""


def test_live_models_record_their_convention(tmp_path):
    x, sonnet = inputs((2, N)), snt.Linear(N)
    sonnet(x)
    for name, save, model in (
        ("flax", bridge.jax.save, nnx.Linear(N, N, rngs=nnx.Rngs(0))),
        ("flax", bridge.jax.save, nn.Sequential([nn.BatchNorm(True)]).init(KEY, x)),
        ("haiku", bridge.jax.save, hk.transform(lambda x: hk.Linear(N)(x)).init(KEY, x)),
        ("equinox", bridge.jax.save, eqx.nn.MLP(N, N, N, 1, key=KEY)),
        ("", bridge.jax.save, {"layer": {"kernel": x}}),
        ("sonnet", bridge.tf.save, {"net": sonnet}),
        ("keras", bridge.tf.save, {"net": upsampler()}),
    ):
        save(tmp_path / "c", model, overwrite=True, rules=bridge.Rules([bridge.Rule("{all*}", "renamed/{all*}")]))
        assert convention(tmp_path / "c") == name


def test_a_keras_state_tree_is_a_question(tmp_path):
    x, model = inputs(IMAGE), upsampler()
    model.compile()
    bridge.jax.save(tmp_path / "c", model.get_state_tree(value_format="numpy_array")["trainable_variables"])
    (question,) = bridge.suggest(tmp_path / "c", like := Up().init(KEY, x)).undecided
    state = crossed(tmp_path / "c", like, pairs={question.source: "params/up as conv_transpose"})
    np.testing.assert_allclose(Up().apply(state, x), model(x), atol=1e-5)


def test_an_option_that_no_file_shows_is_assumed_unless_shapes_show_it(tmp_path):
    x = inputs(IMAGE)
    for features, pairs in ((N, {"{model}/up": "params/up as conv"}), (5, {})):
        model, net = upsampler(features=features), Up(features, transpose_kernel=True)
        path, like = tf_write(tmp_path / "c", model=model), net.init(KEY, x)
        assert bool(pairs) == any("pair it 'as conv'" in entry for entry in bridge.suggest(path, like).assumed)
        np.testing.assert_allclose(net.apply(crossed(path, like, pairs=pairs), x), model(x), atol=1e-5)
    model, layer = upsampler(), nnx.ConvTranspose(N, N, (3, 3), (2, 2), transpose_kernel=True, rngs=nnx.Rngs(0))
    path = tf_write(tmp_path / "c", model=model)
    assert not bridge.suggest(path, {"up": layer}).assumed
    np.testing.assert_allclose(crossed(path, {"up": layer})["up"](x), model(x), atol=1e-5)


@pytest.mark.parametrize("name, is_right", [("StrideConv", True), ("t_conv", False)])
def test_a_kind_that_goes_by_name_is_assumed(name, is_right, tmp_path):
    x, net = inputs(SEQUENCE), nn.Conv(N, (3,))
    model = keras_model(tf_keras, lambda k: k.Conv1D(N, 3, padding="same", name=name), x)
    path, like = tf_write(tmp_path / "c", model=model), net.init(KEY, x)
    assert any("by its name" in entry for entry in bridge.suggest(path, like).assumed)
    state = crossed(path, like, pairs={} if is_right else {name: "params as conv"})
    np.testing.assert_allclose(net.apply(state, x), model(x), atol=1e-5)


@pytest.mark.parametrize(
    "equation, shape, output, net",
    [
        ("btnh,ndh->btd", (2, 7, 2, 3), (None, 5), nn.DenseGeneral(5, (-2, -1), use_bias=False)),
        ("ab,cb->ac", (2, N), N, nn.Dense(N, use_bias=False)),
    ],
)
def test_an_einsum_kernel_goes_by_its_equation(equation, shape, output, net, tmp_path):
    x = inputs(shape)
    model = keras_model(keras, lambda k: k.EinsumDense(equation, output), x)
    path, like = tf_write(tmp_path / "c", model=model), net.init(KEY, x)
    state = bridge.jax.load(path, like=like, rules=bridge.suggest({"model": model}, like).accept())
    np.testing.assert_allclose(net.apply(state, x), model(x), atol=1e-5)
    from_file = bridge.suggest(path, like)
    assert from_file.paired == (0, 1) or any("equation" in entry for entry in from_file.assumed)


def test_a_dense_layer_after_channels_first_is_assumed():
    k = keras.layers
    model = keras.Sequential(
        [k.Input((2, 5, 5)), k.Conv2D(N, 5, data_format="channels_first"), k.Flatten(), k.Dense(3)]
    )
    like = nn.Sequential([nn.Conv(N, (5, 5), padding="VALID"), nn.Dense(3)]).init(KEY, np.ones((1, 5, 5, 2)))
    assert any("channels first" in entry for entry in bridge.suggest(model, like).assumed)


def test_names_that_end_in_zero(tmp_path):
    weights = {f"block_{i}": {"kernel": inputs((N, N)), "bias": inputs((N,))} for i in range(3)}
    flat = {f"{layer}/{name}:0": value for layer, values in weights.items() for name, value in values.items()}
    save_file(flat, path := tmp_path / "model.safetensors", {"format": "tf"})
    rules = bridge.suggest(path, like := jax.tree.map(np.zeros_like, weights))
    assert convention(path) == "keras" and rules.rules == (bridge.Rule("block_{i}/{weight}:0", "block_{i}/{weight}"),)
    jax.tree.map(assert_same, bridge.jax.load(path, like=like, rules=rules), weights)


def test_a_weight_of_no_known_library_goes_by_its_shape_or_is_a_question(tmp_path):
    x, source = inputs((2, N)), {"wide": eqx.nn.Linear(N, 6, key=KEY), "square": eqx.nn.Linear(N, N, key=KEY)}
    path = orbax_save(tmp_path / "c", {name: {"weight": at.weight, "bias": at.bias} for name, at in source.items()})
    like = {name: nn.Dense(layer.out_features).init(KEY, x)["params"] for name, layer in source.items()}
    rules = bridge.suggest(path, like)
    assert [entry.candidates for entry in rules.undecided] == [("square as dense", "square as transposed")]
    assert any(entry.startswith("wide = wide") for entry in rules.assumed)
    for name, params in crossed(path, like, pairs={"square": "square as transposed"}).items():
        np.testing.assert_allclose(x @ params["kernel"] + params["bias"], jax.vmap(source[name])(x), atol=1e-5)


def test_a_model_goes_to_its_like_whatever_its_files_show(tmp_path):
    square = {"w": inputs((3, 3, N, N)), "gamma": inputs((N,))}
    plain = {"decoder": {"up": square, "deconv": square}}
    haiku = hk.transform(lambda x: hk.Linear(N)(hk.Conv2DTranspose(N, 3, name="up")(x))).init(KEY, inputs(IMAGE))
    equinox = {"a": eqx.nn.Linear(N, N, key=KEY), "b": eqx.nn.ConvTranspose2d(N, N, 3, key=KEY)}
    for name, tree in {"plain": plain, "haiku": haiku, "equinox": equinox}.items():
        like = jax.tree.map(np.zeros_like, tree)
        jax.tree.map(assert_same, crossed(orbax_save(tmp_path / name, tree), like), tree)
