"""LoRA pairs wherever a model adds it and scales it, and is merged for a model that has none."""

import flax.linen as nn
import keras
import numpy as np
import pytest
from flax import nnx

import bridge
from tests.frameworks import jax
from tests.migration.crossing import assert_close, drafted, normal, randomise
from tests.migration.test_modern_models import assert_crosses, weights

jnp = jax.numpy
IDS = np.int32([[1, 12, 2, 7, 5], [3, 0, 6, 4, 9]])


@pytest.fixture(scope="module")
def adapted():
    """A Keras model whose adapters count twice, and its trace."""
    layers = [
        keras.layers.Embedding(13, 6),
        keras.layers.Conv1D(8, 3, padding="same", activation="tanh"),
        keras.layers.EinsumDense("btd,dhk->bthk", (None, 3, 4), activation="tanh"),
        keras.layers.Reshape((-1, 12)),
        keras.layers.Dense(7),
    ]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    for layer in layers:
        if layer.weights:
            layer.enable_lora(2, lora_alpha=4)
    randomise(model.variables)
    return model, bridge.tf.trace(model, IDS)


PLAIN = {"table": (13, 6), "conv": (8, 6, 3), "conv_bias": 8, "heads": (8, 3, 4), "dense": (12, 7), "dense_bias": 7}
FACTORS = {
    **{"table_a": (13, 2), "table_b": (2, 6), "conv_a": (2, 6, 3), "conv_b": (8, 2, 1)},
    **{"heads_a": (8, 3, 2), "heads_b": (2, 4), "dense_a": (12, 2), "dense_b": (2, 7)},
}


def convolved(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, [1], "SAME", dimension_numbers=("NWC", "OIW", "NWC"))


def plain(p, ids):
    x = jnp.tanh(convolved(p["table"][ids], p["conv"]) + p["conv_bias"])
    x = jnp.tanh(jnp.einsum("btd,dhk->bthk", x, p["heads"]))
    return x.reshape(*ids.shape, 12) @ p["dense"] + p["dense_bias"]


def beside(p, ids):
    x = p["table"][ids] + 2 * (p["table_a"][ids] @ p["table_b"])
    x = jnp.tanh(convolved(x, p["conv"]) + p["conv_bias"] + convolved(convolved(x, p["conv_a"]), p["conv_b"]) * 2)
    x = jnp.einsum("btd,dhk->bthk", x, p["heads"]) + 2 * (jnp.einsum("btd,dhr->bthr", x, p["heads_a"]) @ p["heads_b"])
    x = jnp.tanh(x).reshape(*ids.shape, 12)
    return x @ p["dense"] + p["dense_bias"] + 2 * (x @ (p["dense_a"] @ p["dense_b"]))


def added_in(p, ids):
    merged = {name: p[name] + 2 * (p[f"{name}_a"] @ p[f"{name}_b"]) for name in ("table", "heads", "dense")}
    merged["conv"] = p["conv"] + (p["conv_b"][..., 0] @ p["conv_a"].reshape(2, -1)).reshape(8, 6, 3) / 0.5
    return plain(p | merged, ids)


@pytest.mark.parametrize("call", [plain, beside, added_in])
def test_keras_adapters_in_a_table_a_convolution_and_products(adapted, call):
    model, old = adapted
    tree = weights(**PLAIN, **({} if call is plain else FACTORS))
    rules = bridge.suggest(old, like=bridge.jax.trace(tree, IDS, call=call), probes=call is plain)
    assert rules.check.ok and not rules.assumed, rules.check
    assert len(rules.check.layers) == (4 if call is plain else 11)
    assert_close(jax.jit(call)(bridge.jax.load(old, like=tree, rules=rules), IDS), model(IDS))


X = normal(3, 8)


def nnx_layers(layer_type, **options):
    return nnx.Sequential(*(layer_type(8, 8, rngs=nnx.Rngs(0), **options) if n != 1 else nn.relu for n in range(3)))


def keras_layers(**options):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(8)])
    for layer in model.layers if options else ():
        layer.enable_lora(**options)
    randomise(model.variables)
    return model


def wrapped(rows, columns, lora_rank, rngs):
    return nnx.LoRA(rows, lora_rank, columns, base_module=nnx.Linear(rows, columns, rngs=rngs), rngs=rngs)


@pytest.mark.parametrize("layer_type", [nnx.LoRALinear, wrapped])
def test_keras_and_nnx(layer_type):
    model, net = keras_layers(rank=2), nnx_layers(layer_type, lora_rank=2)
    old = bridge.tf.trace(model, X)
    net = bridge.jax.load(old, like=net, rules=drafted(old, bridge.jax.trace(net, X), probes=False))
    assert_close(net(X), model(X))
    adapted, merged = bridge.jax.trace(net, X), keras_layers()
    bridge.tf.restore(adapted, merged, rules=drafted(adapted, bridge.tf.trace(merged, X), probes=False))
    assert_close(net(X), merged(X))


def test_a_multiple_that_the_port_forgot_fails():
    old = bridge.tf.trace(keras_layers(rank=2, lora_alpha=8), X)
    with pytest.warns(bridge.BridgeWarning, match="fail their check"):
        bridge.suggest(old, like=bridge.jax.trace(nnx_layers(nnx.LoRALinear, lora_rank=2), X), probes=False)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, a, b: x @ w + 3 * x @ a @ b,
        lambda x, w, a, b: x @ (w + (3 * a) @ b),
        lambda x, w, a, b: x @ (w.T + b.T * 3 @ a.T).T,
    ],
)
def test_the_multiple_may_stand_anywhere(layer):
    def gated(layer):
        return lambda p, x: nn.tanh(layer(x, p["w"], p["a"], p["b"])) * layer(x, p["x"], p["y"], p["z"]) @ p["out"]

    old, new = (weights(w=(8, 8), a=(8, 2), b=(2, 8), x=(8, 8), y=(8, 2), z=(2, 8), out=(8, 3)) for _ in range(2))
    assert_crosses(old, gated(lambda x, w, a, b: x @ w + 3 * (x @ a @ b)), new, gated(layer), X)
