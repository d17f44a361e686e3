"""Each layer by its output under both frameworks. Shapes are square, so that a wrong layout would still fit."""

import flax.linen as nn
import keras
import numpy as np
import pytest
import tf_keras
from flax import nnx

import bridge
from tests.frameworks import jax, tf, tf_write

N = 4
SEQUENCE, IMAGE = (2, N, N), (2, 5, 5, N)


class Attention(nnx.MultiHeadAttention):
    def __init__(self, rngs):
        super().__init__(N, N, N * N, decode=False, rngs=rngs)


# input shape; the layer in Keras, in linen and in NNX
LAYERS = {
    "dense": (SEQUENCE, lambda k: k.Dense(N), lambda: nn.Dense(N), lambda r: nnx.Linear(N, N, rngs=r)),
    "conv": (
        IMAGE,
        lambda k: k.Conv2D(N, 3, padding="same"),
        lambda: nn.Conv(N, (3, 3)),
        lambda r: nnx.Conv(N, N, (3, 3), rngs=r),
    ),
    "conv1d": (
        SEQUENCE,
        lambda k: k.Conv1D(N, N, padding="same"),
        lambda: nn.Conv(N, (N,)),
        lambda r: nnx.Conv(N, N, N, rngs=r),
    ),
    "conv_transpose": (
        IMAGE,
        lambda k: k.Conv2DTranspose(N, 3, 2, padding="same"),
        lambda: nn.ConvTranspose(N, (3, 3), (2, 2)),
        lambda r: nnx.ConvTranspose(N, N, (3, 3), (2, 2), rngs=r),
    ),
    **{
        f"depthwise_x{m}": (
            IMAGE,
            lambda k, m=m: k.DepthwiseConv2D(3, padding="same", depth_multiplier=m),
            lambda m=m: nn.Conv(N * m, (3, 3), feature_group_count=N),
            lambda r, m=m: nnx.Conv(N, N * m, (3, 3), feature_group_count=N, rngs=r),
        )
        for m in (1, N)
    },
    "embedding": ((2, N), lambda k: k.Embedding(N, N), lambda: nn.Embed(N, N), lambda r: nnx.Embed(N, N, rngs=r)),
    "batch_norm": (
        SEQUENCE,
        lambda k: k.BatchNormalization(),
        lambda: nn.BatchNorm(True, epsilon=1e-3),
        lambda r: nnx.BatchNorm(N, use_running_average=True, epsilon=1e-3, rngs=r),
    ),
    "layer_norm": (
        SEQUENCE,
        lambda k: k.LayerNormalization(),
        lambda: nn.LayerNorm(1e-3),
        lambda r: nnx.LayerNorm(N, epsilon=1e-3, rngs=r),
    ),
    "attention": (
        SEQUENCE,
        lambda k: k.MultiHeadAttention(N, N),
        lambda: nn.MultiHeadDotProductAttention(N, qkv_features=N * N),
        Attention,
    ),
    "lstm": (
        SEQUENCE,
        lambda k: k.LSTM(N, return_sequences=True),
        lambda: nn.RNN(nn.LSTMCell(N)),
        lambda r: nnx.RNN(nnx.LSTMCell(N, N, rngs=r)),
    ),
    "lstm_optimized": (
        SEQUENCE,
        lambda k: k.LSTM(N, return_sequences=True),
        lambda: nn.RNN(nn.OptimizedLSTMCell(N)),
        lambda r: nnx.RNN(nnx.OptimizedLSTMCell(N, N, rngs=r)),
    ),
    "gru": (
        SEQUENCE,
        lambda k: k.GRU(N, return_sequences=True),
        lambda: nn.RNN(nn.GRUCell(N)),
        lambda r: nnx.RNN(nnx.GRUCell(N, N, rngs=r)),
    ),
}


def keras_model(library, make, x):
    inputs, layer = library.Input(x.shape[1:], dtype=x.dtype.name), make(library.layers)
    return library.Model(inputs, layer(inputs, inputs) if "Attention" in type(layer).__name__ else layer(inputs))


def flax_model(flavour, name, x):
    """The state, and a function of a state that gives the output."""
    if flavour == "nnx":
        definition, state = nnx.split(LAYERS[name][3](nnx.Rngs(0)))
        return state, lambda state: nnx.merge(definition, state)(x)

    class Wrapper(nn.Module):
        @nn.compact
        def __call__(self, x):
            return LAYERS[name][2]()(x)

    return Wrapper().init(jax.random.key(0), x), lambda state: Wrapper().apply(state, x)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("flavour", ["linen", "nnx"])
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_outputs_agree_both_ways(library, flavour, name, tmp_path):
    random = np.random.default_rng(0)
    shape, make = LAYERS[name][:2]
    x = random.integers(0, N, shape, np.int32) if name == "embedding" else random.normal(size=shape).astype("f4")
    model = keras_model(library, make, x)
    weights = [random.uniform(-0.5, 0.5, w.shape) for w in model.get_weights()]
    if name == "batch_norm":
        weights[-1] += 1
    state, output = flax_model(flavour, name, x)
    if (name, flavour) == ("gru", "nnx"):
        model.set_weights(weights)
        with pytest.raises(bridge.RuleError, match="no recurrent bias"):
            bridge.jax.load(
                path := tf_write(tmp_path / "lossy", model=model), like=state, rules=bridge.suggest(path, state)
            )
        weights[-1][1, 2 * N :] = 0
    model.set_weights(weights)
    path = tf_write(tmp_path / "keras", model=model)
    state = bridge.jax.load(path, like=state, rules=bridge.suggest(path, like=state).accept())
    np.testing.assert_allclose(output(state), model(x), atol=1e-5)

    fresh = keras_model(library, make, x)
    template = tf_write(tmp_path / "template", model=fresh)
    bridge.jax.save(tmp_path / "back", state, like=template, rules=bridge.suggest(state, like=template).accept())
    tf.train.Checkpoint(model=fresh).read(str(tmp_path / "back")).assert_consumed()
    np.testing.assert_allclose(fresh(x), model(x), atol=1e-5)


def test_a_square_kernel_of_unknown_kind_is_a_question(tmp_path):
    x = np.random.default_rng(0).normal(size=IMAGE).astype("f4")
    model = keras_model(tf_keras, lambda k: k.Conv2DTranspose(N, 3, padding="same", name="mixer"), x)
    layer, path = nn.ConvTranspose(N, (3, 3)), tf_write(tmp_path / "c", model=model)
    like = {"mixer": layer.init(jax.random.key(0), x)["params"]}
    (question,) = bridge.suggest(path, like).undecided
    assert question.candidates == ("mixer as conv", "mixer as conv_transpose")
    for rules in (
        bridge.suggest(path, like, pairs={"mixer": question.candidates[1]}),
        bridge.suggest({"model": model}, like),
    ):
        params = bridge.jax.load(path, like=like, rules=rules.accept())["mixer"]
        np.testing.assert_allclose(layer.apply({"params": params}, x), model(x), atol=1e-5)


def test_a_gru_that_resets_first_is_refused():
    x = np.ones(SEQUENCE, "f4")
    model = keras_model(keras, lambda k: k.GRU(N, reset_after=False), x)
    assert "reset_after=False" in bridge.suggest(model, flax_model("linen", "gru", x)[0]).undecided[0].why


def test_the_report_has_the_epsilon_that_a_saved_model_reveals(tmp_path):
    x = np.ones(SEQUENCE, "f4")
    keras_model(tf_keras, lambda k: k.LayerNormalization(epsilon=0.02), x).save(str(tmp_path / "model"))
    rules = bridge.suggest(tmp_path / "model", flax_model("linen", "layer_norm", x)[0])
    assert "epsilon is 0.02" in str(bridge.convert(tmp_path / "model", tmp_path / "out", rules=rules.accept()))


def test_keras_weights_that_came_by_way_of_a_pytree(tmp_path):
    for name, is_clear in (("lstm", True), ("conv_transpose", False)):
        x = np.ones(LAYERS[name][0], "f4")
        model, (state, output) = keras_model(keras, LAYERS[name][1], x), flax_model("linen", name, x)
        bridge.jax.save(tmp_path / name, bridge.jax.load(tf_write(tmp_path / "c", model=model)))
        rules = bridge.suggest(tmp_path / name, state)
        assert bool(rules.undecided) != is_clear
        if is_clear:
            np.testing.assert_allclose(
                output(bridge.jax.load(tmp_path / name, like=state, rules=rules.accept())), model(x), atol=1e-5
            )
