"""A weight's layout comes from its use. Shapes are square wherever they can be, so that a wrong one would still fit."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import keras
import numpy as np
import optax
import pytest
import sonnet as snt
import tf_keras
from flax import nnx
from flax.training.train_state import TrainState
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, cross, cross_linen, drafted, normal, randomise, randomised, scrambled
from tests.migration.test_training import train_tf

jnp = jax.numpy
N = 4
SEQUENCE, IMAGE, VOLUME = normal(2, N, N), normal(2, N, N, N), normal(1, N, N, N, N)


class Linen(nn.Module):
    body: object

    @nn.compact
    def __call__(self, *inputs):
        return self.body(*inputs)


def functional(library, body, *inputs):
    symbols = [library.Input(x.shape[1:], dtype=x.dtype.name) for x in inputs]
    return library.Model(symbols if symbols[1:] else symbols[0], body(library.layers, *symbols))


def flat(x):
    return x.reshape(len(x), -1)


def both_ways(x):
    return nn.Bidirectional(nn.RNN(nn.LSTMCell(N)), nn.RNN(nn.LSTMCell(N)))(x)


LAYERS = {
    "four alike": (
        SEQUENCE,
        lambda k, x: k.Dense(N, name="output")(k.Dense(N, "tanh", name="fc2")(k.Dense(N, "tanh", name="fc1")(x))),
        lambda x: nn.Dense(N, name="fc2")(nn.tanh(nn.Dense(N, name="fc1")(nn.tanh(nn.Dense(N, name="fc0")(x))))),
    ),
    "gated": (
        SEQUENCE,
        lambda k, x: k.Dense(N)(k.Dense(N, "sigmoid")(x) * k.Dense(N)(x)),
        lambda x: nn.Dense(N)(nn.Dense(N)(x) * nn.sigmoid(nn.Dense(N)(x))),
    ),
    "towers": (
        SEQUENCE,
        lambda k, x: k.Concatenate()([k.Dense(N)(k.Dense(N, "relu")(x)) for _ in range(3)]),
        lambda x: jnp.concatenate([nn.Dense(N)(nn.relu(nn.Dense(N)(x))) for _ in range(3)][::-1], -1),
    ),
    "interchangeable towers": (
        SEQUENCE,
        lambda k, x: k.Add()([k.Dense(N)(k.Dense(N, "relu")(x)) for _ in range(3)]),
        lambda x: sum(nn.Dense(N)(h) for h in [nn.relu(nn.Dense(N)(x)) for _ in range(3)][::-1]),
    ),
    "transposed kernel": (SEQUENCE[0], lambda k, x: k.EinsumDense("ab,cb->ac", N)(x), lambda x: nn.Dense(N, False)(x)),
    "heads reversed": (
        IMAGE,
        lambda k, x: k.EinsumDense("btnh,hnd->btd", (None, N))(x),
        lambda x: nn.DenseGeneral(N, (-2, -1), use_bias=False)(x),
    ),
    "conv1d": (SEQUENCE, lambda k, x: k.Conv1D(N, N, padding="same")(x), lambda x: nn.Conv(N, (N,))(x)),
    "conv3d": (VOLUME, lambda k, x: k.Conv3D(N, 3, padding="same")(x), lambda x: nn.Conv(N, (3, 3, 3))(x)),
    "dilated": (
        IMAGE,
        lambda k, x: k.BatchNormalization()(k.Conv2D(N, 3, padding="same", dilation_rate=2)(x)),
        lambda x: nn.BatchNorm(True, epsilon=1e-3)(nn.Conv(N, (3, 3), kernel_dilation=2)(x)),
    ),
    "grouped": (
        IMAGE,
        lambda k, x: k.Conv2D(N, 3, padding="same", groups=2)(x),
        lambda x: nn.Conv(N, (3, 3), feature_group_count=2)(x),
    ),
    "separable": (
        IMAGE,
        lambda k, x: k.SeparableConv2D(N, 3, padding="same", depth_multiplier=N)(x),
        lambda x: nn.Conv(N, (1, 1))(nn.Conv(N * N, (3, 3), feature_group_count=N, use_bias=False)(x)),
    ),
    "transposed conv": (
        IMAGE,
        lambda k, x: k.Conv2DTranspose(N, 3, 2, "same", name="conv5")(x),
        lambda x: nn.ConvTranspose(N, (3, 3), (2, 2), transpose_kernel=True)(x),
    ),
    "transposed conv, flipped": (
        SEQUENCE,
        lambda k, x: k.Conv1DTranspose(N, N, 2, "same")(x),
        lambda x: nn.ConvTranspose(N, (N,), (2,))(x),
    ),
    "1x1 as dense": (IMAGE, lambda k, x: k.Conv2D(N, 1)(x), lambda x: nn.Dense(N)(x)),
    "channels-first flatten": (
        IMAGE,
        lambda k, x: k.Dense(N)(k.Flatten()(k.Permute((3, 1, 2))(k.MaxPool2D()(k.Conv2D(N, 3, padding="same")(x))))),
        lambda x: nn.Dense(N)(flat(nn.max_pool(nn.Conv(N, (3, 3))(x), (2, 2), (2, 2)))),
    ),
    "norms in a row": (
        SEQUENCE,
        lambda k, x: k.GroupNormalization(2)(k.BatchNormalization()(k.LayerNormalization()(k.LayerNormalization()(x)))),
        lambda x: nn.GroupNorm(2, epsilon=1e-3)(
            nn.BatchNorm(True, epsilon=1e-3)(nn.LayerNorm(1e-3)(nn.LayerNorm(1e-3)(x)))
        ),
    ),
    "attention": (
        SEQUENCE,
        lambda k, x: k.MultiHeadAttention(N, N)(x, x),
        lambda x: nn.MultiHeadDotProductAttention(N, qkv_features=N * N)(x),
    ),
    "lstm": (SEQUENCE, lambda k, x: k.Bidirectional(k.LSTM(N, return_sequences=True))(x), both_ways),
    "lstm, optimized": (SEQUENCE, lambda k, x: k.LSTM(N)(x), lambda x: nn.RNN(nn.OptimizedLSTMCell(N))(x)[:, -1]),
    "gru": (SEQUENCE, lambda k, x: k.Dense(N)(k.GRU(N)(x)), lambda x: nn.Dense(N)(nn.RNN(nn.GRUCell(N))(x)[:, -1])),
    "simple rnn": (SEQUENCE, lambda k, x: k.SimpleRNN(N)(x), lambda x: nn.RNN(nn.SimpleCell(N))(x)[:, -1]),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_keras_and_linen(library, name):
    x, in_keras, in_linen = LAYERS[name]
    module = Linen(in_linen)
    tree, named = scrambled(module.init(jax.random.key(0), x))
    cross(functional(library, in_keras, x), tree, lambda tree, x: module.apply(named(tree), x), x)


def attend(q, k, v):
    return flat_heads(nn.dot_product_attention(q, k, v))


def flat_heads(x):
    return x.reshape(*x.shape[:2], -1)


FUSED = {
    "query, key, value": lambda x: [y.reshape(2, N, 2, N) for y in jnp.split(nn.Dense(6 * N)(x), 3, -1)],
    "value, query, key": lambda x: reordered(nn.Dense(6 * N)(x).reshape(2, N, 3, 2, N)),
    "heads first": lambda x: jnp.split(nn.Dense(6 * N)(x).reshape(2, N, 2, 3 * N), 3, -1),
}


def reordered(y):
    return y[:, :, 1], y[:, :, 2], y[:, :, 0]


@pytest.mark.parametrize("order", FUSED)
def test_fused_against_separate_projections(order):
    model = functional(keras, lambda k, x: k.MultiHeadAttention(2, N)(x, x), SEQUENCE)
    cross_linen(model, Linen(lambda x: nn.Dense(N)(attend(*FUSED[order](x)))), SEQUENCE)


def test_fused_projections_of_unequal_widths():
    def grouped(x):
        q, k, v = (y.reshape(2, N, -1, 2) for y in jnp.split(nn.Dense(16)(x), [8, 12], -1))
        return nn.Dense(N)(attend(q, k.repeat(2, 2), v.repeat(2, 2)))

    model = functional(keras, lambda k, x: k.GroupQueryAttention(2, 4, 2)(x, x), SEQUENCE)
    cross_linen(model, Linen(grouped), SEQUENCE)


def keras_blocks(k, x):
    for i in range(3):
        h = k.LayerNormalization(epsilon=1e-6, name=f"norm_{i}")(x)
        x = x + k.MultiHeadAttention(2, 2, name=f"attention_{i}")(h, h)
        x = x + k.Dense(N, "relu")(x)
    return x


class Block(nn.Module):
    is_fused: bool

    @nn.compact
    def __call__(self, x, _):
        h = nn.LayerNorm()(x)
        if self.is_fused:
            x = x + nn.Dense(N)(attend(*(y.reshape(2, N, 2, 2) for y in jnp.split(nn.Dense(3 * N)(h), 3, -1))))
        else:
            x = x + nn.MultiHeadDotProductAttention(2)(h)
        return x + nn.relu(nn.Dense(N)(x)), None


@pytest.mark.parametrize("is_fused", [False, True])
def test_unrolled_against_scanned_linen(is_fused):
    stack = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    rules = cross_linen(
        functional(keras, keras_blocks, SEQUENCE), Linen(lambda x: stack(is_fused)(x, None)[0]), SEQUENCE
    )
    assert 'from = "norm_{i}/gamma"' in rules.to_toml() and len(rules.rules) <= 12


class Scanned(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda key: nnx.Linear(N, N, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
        self.norm = nnx.BatchNorm(N, epsilon=1e-3, use_running_average=True, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))

    def __call__(self, x):
        run = nnx.scan(lambda x, layer: nnx.tanh(layer(x)), out_axes=nnx.Carry)
        return self.norm(self.dropout(run(x, self.layers)))


def test_unrolled_against_scanned_nnx():
    k = keras.layers
    model = keras.Sequential([keras.Input((N, N)), *(k.Dense(N, "tanh") for _ in range(3)), k.BatchNormalization()])
    cross(model, Scanned(), lambda model, x: model(x), SEQUENCE)


def keras_for_others(k, x):
    x = k.Conv2DTranspose(N, 3, 2, "same")(k.DepthwiseConv2D(3, padding="same")(k.Conv2D(N, 3, padding="same")(x)))
    return k.Dense(N)(k.LayerNormalization(epsilon=1e-5)(k.Dense(N, "relu")(k.Flatten()(x))))


def haiku_crossing(model, body, x, **options):
    transformed = hk.without_apply_rng(hk.transform(body))
    return cross(model, transformed.init(jax.random.key(0), x), transformed.apply, x, **options)


def haiku_net(x):
    x = hk.Conv2DTranspose(N, 3, 2)(hk.DepthwiseConv2D(1, 3)(hk.Conv2D(N, 3)(x)))
    return hk.Linear(N)(hk.LayerNorm(-1, True, True)(jax.nn.relu(hk.Linear(N)(flat(x)))))


def test_keras_and_haiku():
    haiku_crossing(functional(keras, keras_for_others, IMAGE), haiku_net, IMAGE)


def test_haikus_lstm_has_one_kernel_other_gates_and_a_forget_bias():
    def lstm(x):
        core = hk.LSTM(N)
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    haiku_crossing(functional(keras, lambda k, x: k.LSTM(N, return_sequences=True)(x), SEQUENCE), lstm, SEQUENCE)


def test_sonnet_and_haiku():
    layers = [snt.Conv2D(N, 3), snt.DepthwiseConv2D(3), snt.Conv2DTranspose(N, 3, stride=2), snt.Flatten()]
    model = snt.Sequential([*layers, snt.Linear(N), tf.nn.relu, snt.LayerNorm(-1, True, True), snt.Linear(N)])
    haiku_crossing(model, haiku_net, IMAGE)


def test_keras_and_equinox():
    key, e = jax.random.key(0), eqx.nn
    convolutions = [e.Conv2d(N, N, 3, padding=1, key=key), e.Conv2d(N, N, 3, padding=1, groups=N, key=key)]
    upsampling = e.ConvTranspose2d(N, N, 3, 2, padding="SAME", key=key)
    head = [e.Linear(256, N, key=key), e.Lambda(jax.nn.relu), e.Dropout(inference=True), e.LayerNorm(N)]
    net = e.Sequential([*convolutions, upsampling, e.Lambda(jnp.ravel), *head, e.MLP(N, N, N, 0, key=key)])
    model = functional(keras, keras_for_others, IMAGE)
    cross(model, net, lambda net, x: jax.vmap(net)(x.transpose(0, 3, 1, 2)), IMAGE)


def test_equinox_attention_and_gru():
    key, tokens = jax.random.key(0), np.int32([[1, 5, 2, 7, 0], [3, 3, 6, 4, 1]])

    def in_keras(k, x):
        x = k.Embedding(8, N)(x)
        return k.GRU(N)(k.MultiHeadAttention(2, 2, use_bias=False)(x, x))

    def in_equinox(net, tokens):
        embed, attention, cell = net
        x = jax.vmap(embed)(tokens)
        return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(N), attention(x, x, x))[0]

    net = [eqx.nn.Embedding(8, N, key=key), eqx.nn.MultiheadAttention(2, N, key=key), eqx.nn.GRUCell(N, N, key=key)]
    cross(functional(keras, in_keras, tokens), net, lambda net, x: jax.vmap(lambda x: in_equinox(net, x))(x), tokens)


class Plain(tf.Module):
    """Two tables of one shape, a tied head, a nested function and a loop."""

    def __init__(self):
        self.words, self.places, self.w, self.gain = (tf.Variable(normal(*s)) for s in [(6, N), (6, N), (N, N), (N,)])

    @tf.function
    def mix(self, x):
        return tf.tanh(tf.matmul(x, self.w, transpose_b=True))

    def __call__(self, tokens):
        x = tf.gather(self.words, tokens) + tf.gather(self.places, tf.range(tokens.shape[1]))
        x = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, self.mix(x)), (0, x))[1]
        return tf.einsum("btd,vd->btv", x * self.gain, self.words)


@jax.custom_vjp
def custom_tanh(x):
    return jnp.tanh(x)


custom_tanh.defvjp(lambda x: (jnp.tanh(x), None), lambda _, gradient: (gradient,))


def plain_function(p, tokens):
    x = p["b"][: tokens.shape[1]] + p["a"][tokens]
    x = jax.lax.fori_loop(0, 2, lambda _, x: jax.jit(jax.checkpoint(custom_tanh))(x @ p["c"]), x)
    return (x * (1 + p["d"])) @ p["a"].T


def test_a_tf_module_and_a_function_over_a_dict():
    tree = {"a": normal(6, N), "b": normal(6, N), "c": normal(N, N), "d": normal(N)}
    cross(Plain(), jax.tree.map(jnp.asarray, tree), plain_function, np.int32([[1, 5, 2], [3, 3, 0]]))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_a_loaded_saved_model(library, tmp_path):
    x, in_keras, in_linen = LAYERS["gru"]
    model, module = functional(library, in_keras, x), Linen(in_linen)
    randomise(model.variables)
    model.export(str(tmp_path))
    loaded, tree = tf.saved_model.load(str(tmp_path)), module.init(jax.random.key(0), x)
    rules = drafted(bridge.tf.trace(loaded, x, call=loaded.serve), bridge.jax.trace(tree, x, call=module.apply))
    assert_close(module.apply(bridge.jax.load(tmp_path, like=tree, rules=rules), x), model(x))


def test_within_one_framework():
    ours, theirs = (Linen(lambda x, order=order: nn.Dense(N)(attend(*FUSED[order](x)))) for order in list(FUSED)[1:])
    old, new = (randomised(module.init(jax.random.key(0), SEQUENCE)) for module in (ours, theirs))
    traces = [bridge.jax.trace(tree, SEQUENCE, call=module.apply) for tree, module in ((old, ours), (new, theirs))]
    moved = bridge.jax.load(traces[0], like=new, rules=drafted(*traces))
    assert_close(theirs.apply(moved, SEQUENCE), np.asarray(ours.apply(old, SEQUENCE)))


def test_sonnet_and_haiku_batch_norms_with_their_hidden_averages():
    class InSonnet(snt.Module):
        def __init__(self):
            super().__init__()
            self.layers = [(snt.Conv2D(N, 3), snt.BatchNorm(True, True)) for _ in range(2)]

        def __call__(self, x):
            for conv, norm in self.layers:
                x = tf.tanh(norm(conv(x), is_training=False))
            return x

    def in_haiku(x, is_training=False):
        for _ in range(2):
            x = jnp.tanh(hk.BatchNorm(True, True, 0.999)(hk.Conv2D(N, 3)(x), is_training))
        return x

    net = hk.without_apply_rng(hk.transform_with_state(in_haiku))
    params, state = net.init(jax.random.key(0), IMAGE, True)
    cross(InSonnet(), {"params": params, "state": state}, lambda t, x: net.apply(t["params"], t["state"], x)[0], IMAGE)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_an_equinox_batch_norm_with_its_state(mode):
    def make():
        return eqx.nn.Sequential(
            [eqx.nn.Linear(N, N, key=jax.random.key(0)), eqx.nn.BatchNorm(N, "batch", 1e-3, mode=mode)]
        )

    net, state = eqx.nn.make_with_state(make)()
    model = functional(keras, lambda k, x: k.BatchNormalization()(k.Dense(N)(x)), SEQUENCE[0])

    def call(tree, x):
        return jax.vmap(lambda x: tree["net"](x, tree["state"])[0], axis_name="batch")(x)

    cross(model, {"net": eqx.nn.inference_mode(net), "state": state}, call, SEQUENCE[0])


def test_adam_state_follows_into_fused_and_scanned_layers():
    model, optimizer = functional(keras, keras_blocks, SEQUENCE), keras.optimizers.Adam(0.01, epsilon=1e-3)
    stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    module = Linen(lambda x: stack(True)(x, None)[0])
    params, tx = module.init(jax.random.key(0), SEQUENCE)["params"], keras_adam(0.01, 1e-3)
    state = TrainState.create(apply_fn=module.apply, params=params, tx=tx)
    train_tf(model, optimizer, 3, SEQUENCE, 0 * SEQUENCE)
    old = bridge.tf.trace({"model": model, "optimizer": optimizer}, SEQUENCE, call=model)
    new = bridge.jax.trace(state, SEQUENCE, call=lambda state, x: state.apply_fn({"params": state.params}, x))
    state = bridge.jax.load(old, like=state, rules=drafted(old, new))
    loss_and_gradients = jax.jit(jax.value_and_grad(lambda p: (module.apply({"params": p}, SEQUENCE) ** 2).mean()))
    for want in train_tf(model, optimizer, 5, SEQUENCE, 0 * SEQUENCE):
        loss, gradients = loss_and_gradients(state.params)
        state = state.apply_gradients(grads=gradients)
        np.testing.assert_allclose(loss, want, rtol=1e-4)


def keras_adam(rate, epsilon):
    def update(gradients, state, params=None):
        return optax.scale_by_adam(eps=epsilon / (1 - 0.999 ** (state.count + 1)) ** 0.5).update(gradients, state)

    return optax.chain(optax.GradientTransformation(optax.scale_by_adam().init, update), optax.scale(-rate))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model_under_its_mesh(axis_type):
    def call(tree, x):
        if axis_type is jax.sharding.AxisType.Auto:
            return jax.lax.with_sharding_constraint(jnp.tanh(x @ tree["a"]), jax.P("data")) @ tree["b"]
        hidden = jnp.tanh(jnp.einsum("btd,de->bte", x, tree["a"], out_sharding=jax.P("data", None, "model")))
        return jnp.einsum("btd,de->bte", hidden, tree["b"], out_sharding=jax.P("data"))

    model = functional(keras, lambda k, x: k.Dense(N, use_bias=False)(k.Dense(N, "tanh", False)(x)), SEQUENCE)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        tree = jax.device_put({"a": normal(N, N), "b": normal(N, N)}, {"a": jax.P(None, "model"), "b": jax.P("model")})
        x = jax.device_put(SEQUENCE, jax.P("data"))
        old = bridge.tf.trace(model, SEQUENCE)
        rules = drafted(old, bridge.jax.trace(tree, x, call=call))
        assert_close(call(bridge.jax.load(old, like=tree, rules=rules), x), model(SEQUENCE))


def test_mirrored_and_sharded_variables_and_branches():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = tf.Variable(normal(N, N))
    parts = [tf.Variable(normal(N // 2, N)) for _ in range(2)]
    root = {"mirrored": mirrored, "sharded": ShardedVariable(parts)}

    def in_tf(x):
        x = x @ mirrored
        return x @ root["sharded"] if tf.reduce_sum(x * x) > 0 else x

    def in_jax(tree, x):
        x = x @ tree["b"]
        return jax.lax.cond((x * x).sum() > 0, lambda: x @ tree["a"].T, lambda: x)

    old, tree = bridge.tf.trace(root, SEQUENCE, call=in_tf), {"a": normal(N, N), "b": normal(N, N)}
    tree = bridge.jax.load(old, like=tree, rules=drafted(old, bridge.jax.trace(tree, SEQUENCE, call=in_jax)))
    assert_close(in_jax(tree, SEQUENCE), in_tf(tf.constant(SEQUENCE)))


@pytest.mark.parametrize("by_halves", [False, True])
def test_rotary_embeddings_on_fused_and_separate_projections(by_halves):
    cos, sin = normal(N, 1, 2), normal(N, 1, 2)

    def rotated(join, x, by_halves):
        a, b = x[..., :2], x[..., 2:]
        if by_halves:
            return join([a * cos - b * sin, b * cos + a * sin], -1)
        return x * np.tile(cos, 2) + join([-b, a], -1) * np.tile(sin, 2)

    def in_keras(k, x):
        q, key, v = (k.Reshape((N, 2, N))(k.Dense(2 * N)(x)) for _ in range(3))
        q, key = (rotated(keras.ops.concatenate, y, False) for y in (q, key))
        return k.Dense(N)(k.Reshape((N, 2 * N))(keras.ops.dot_product_attention(q, key, v)))

    def in_linen(x):
        q, k, v = FUSED["query, key, value"](x)
        return nn.Dense(N)(attend(*(rotated(jnp.concatenate, y, by_halves) for y in (q, k)), v))

    cross_linen(functional(keras, in_keras, SEQUENCE), Linen(in_linen), SEQUENCE)


def test_ties_deep_in_a_model_that_shrinks_its_input():
    x, blocks = normal(2, N), range(60)
    layer = {"kernel": np.ones((N, N), "f4"), "bias": np.ones(N, "f4")}
    old, new = (randomised({name: [layer] * len(blocks) for name in "ab"}) for _ in range(2))

    def chain(gates, values, x):
        for gate, value in zip(gates, values):
            x = 0.1 * jax.nn.sigmoid(x @ gate["kernel"] + gate["bias"]) * (x @ value["kernel"] + value["bias"])
        return x

    rules = drafted(
        bridge.jax.trace(old, x, call=lambda tree, x: chain(tree["a"], tree["b"], x)),
        bridge.jax.trace(new, x, call=lambda tree, x: chain(tree["b"], tree["a"], x)),
    )
    loaded = bridge.jax.load(jax.device_get(old), like=new, rules=rules)
    assert all(np.array_equal(loaded["b"][n]["kernel"], old["a"][n]["kernel"]) for n in blocks)
