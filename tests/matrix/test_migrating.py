"""Tracing, with whichever Keras this TensorFlow brings, judged by the stock frameworks' outputs."""

import re

import flax.linen as nn
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, cross_linen, drafted, normal
from tests.support import ROOT, assert_same

keras = tf.keras
layers = keras.layers


class Linen(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def functional(body, x):
    symbol = keras.Input(x.shape[1:], dtype=x.dtype.name)
    return keras.Model(symbol, body(symbol))


def test_the_first_example_of_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[1], names)
    assert names["rules"].check.ok


def attend(x):
    return layers.LayerNormalization(epsilon=1e-6)(x + layers.MultiHeadAttention(2, 2)(x, x))


MODELS = {
    "transformer": (
        np.int32([[1, 3, 0], [2, 2, 1]]),
        lambda x: layers.Dense(4, "gelu")(attend(layers.Embedding(4, 4)(x))),
        lambda x: nn.gelu(nn.Dense(4)(nn.LayerNorm()((x := nn.Embed(4, 4)(x)) + nn.SelfAttention(2)(x))), False),
    ),
    "convolutions": (
        normal(2, 4, 4, 4),
        lambda x: layers.Conv2DTranspose(4, 2, 2)(layers.BatchNormalization()(layers.DepthwiseConv2D(2)(x))),
        lambda x: nn.ConvTranspose(4, (2, 2), (2, 2))(
            nn.BatchNorm(True, epsilon=1e-3)(nn.Conv(4, (2, 2), padding="VALID", feature_group_count=4)(x))
        ),
    ),
    "lstm": (normal(2, 3, 4), lambda x: layers.LSTM(4, return_sequences=True)(x), lambda x: nn.RNN(nn.LSTMCell(4))(x)),
}


@pytest.mark.parametrize("name", MODELS)
def test_keras_and_linen(name):
    x, in_keras, in_linen = MODELS[name]
    cross_linen(functional(in_keras, x), Linen(in_linen), x)


def test_an_nnx_model_is_saved_loaded_and_traced_whole(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind the newest JAX

    def net(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 4, rngs=rngs))

    x, target = normal(2, 4), net(1)
    bridge.jax.save(tmp_path / "c", {"model": net(0), "step": 1})
    assert "model/layers/2/kernel" in bridge.open(tmp_path / "c")
    assert_same(bridge.jax.load(tmp_path / "c", like={"model": target, "step": 0})["model"](x), net(0)(x))
    assert_same(target(x), net(1)(x))
    model = functional(lambda x: layers.Dense(4)(layers.Dense(4, "tanh")(x)), x)
    old = bridge.tf.trace(model, x)
    assert_close(bridge.jax.load(old, like=target, rules=drafted(old, bridge.jax.trace(target, x)))(x), model(x))


def test_training_goes_on_in_jax(tmp_path):
    x = normal(8, 4)
    model, optimizer = functional(lambda x: layers.Dense(4)(layers.Dense(4, "tanh")(x)), x), keras.optimizers.Adam(0.01)
    net = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(4)])
    state = TrainState.create(apply_fn=net.apply, params=net.init(jax.random.key(0), x), tx=optax.adam(0.01, eps=1e-7))

    def step_in_tf():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))

    for _ in range(3):
        step_in_tf()
    root = {"model": model, "optimizer": optimizer}
    tf.train.Checkpoint(**root).save(str(tmp_path / "run/ckpt"))
    new = bridge.jax.trace(state, x, call=lambda state, x: net.apply(state.params, x))
    state = bridge.jax.load(tmp_path / "run", like=state, rules=drafted(bridge.tf.trace(root, x, call=model), new))
    for _ in range(3):
        step_in_tf()
        state = state.apply_gradients(grads=jax.grad(lambda params: (net.apply(params, x) ** 2).mean())(state.params))
    assert state.step == 6
    assert_close(net.apply(state.params, x), model(x))


def test_a_saved_model_serves_new_weights(tmp_path):
    module = tf.Module()
    module.w = tf.Variable([1.0, 2.0])
    module.serve = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, str(tmp_path / "old"))
    bridge.jax.save(tmp_path / "new", {"w": jax.numpy.float32([3, 4])}, like=tmp_path / "old")
    assert tf.saved_model.load(str(tmp_path / "new")).serve([1.0, 1.0]).numpy().tolist() == [3, 4]
