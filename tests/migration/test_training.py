"""Training goes on in the other framework, with the losses that it would have had."""

import flax.linen as nn
import keras
import numpy as np
import optax
import pytest
import tf_keras
from flax import nnx
from flax.training.train_state import TrainState

import bridge
from tests.frameworks import jax, tf, tf_write

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(16, 4)).astype("f4"), RANDOM.normal(size=(16, 4)).astype("f4")
OPTIMIZERS = {
    "adam": (lambda o: o.Adam(0.01), optax.adam(0.01, eps=1e-7)),
    "adamw": (lambda o: o.AdamW(0.01, weight_decay=0.1), optax.adamw(0.01, eps=1e-7, weight_decay=0.1)),
    "sgd": (lambda o: o.SGD(0.05, momentum=0.9), optax.sgd(0.05, momentum=0.9)),
    "rmsprop": (lambda o: o.RMSprop(0.01), optax.rmsprop(0.01, eps=1e-7)),
    "rmsprop_momentum": (
        lambda o: o.RMSprop(0.01, momentum=0.5, centered=True),
        optax.rmsprop(0.01, eps=1e-7, momentum=0.5, centered=True),
    ),
    "adagrad": (lambda o: o.Adagrad(0.1), optax.chain(optax.clip(1e9), optax.adagrad(0.1))),
}
WRITERS = {
    "keras3": (keras, keras.optimizers),
    "tf-keras": (tf_keras, tf_keras.optimizers),
    "legacy": (tf_keras, tf_keras.optimizers.legacy),
}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="head")(nn.tanh(nn.Dense(4, name="stem")(x)))


def keras_net(library):
    library.utils.set_random_seed(0)
    layers = library.layers
    return library.Sequential([library.Input((4,)), layers.Dense(4, "tanh", name="stem"), layers.Dense(4, name="head")])


def train_tf(model, optimizer, steps, x=X, y=Y):
    losses = []
    for _ in range(steps):
        with tf.GradientTape() as tape:
            losses.append(loss := tf.reduce_mean(tf.square(model(x, training=True) - y)))
        # Dense, because Keras 3's Adam squares the rows of a sparse gradient before it adds the repeated ones.
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
    return np.array(losses)


def new_state(tx):
    return TrainState.create(apply_fn=Net().apply, params=Net().init(jax.random.key(0), X)["params"], tx=tx)


@jax.jit
def step(state):
    loss, gradients = jax.value_and_grad(lambda p: ((Net().apply({"params": p}, X) - Y) ** 2).mean())(state.params)
    return state.apply_gradients(grads=gradients), loss


def train_jax(state, steps):
    losses = []
    for _ in range(steps):
        state, loss = step(state)
        losses.append(loss)
    return state, np.array(losses)


@pytest.mark.parametrize("writer, name", [(w, n) for w in WRITERS for n in OPTIMIZERS if (w, n) != ("legacy", "adamw")])
def test_five_steps_here_then_twenty_in_each(writer, name, tmp_path):
    (library, optimizers), (make, tx) = WRITERS[writer], OPTIMIZERS[name]
    model, optimizer = keras_net(library), make(optimizers)
    train_tf(model, optimizer, 5)
    path, state = tf_write(tmp_path / "c", model=model, optimizer=optimizer), new_state(tx)
    state = bridge.jax.load(path, like=state, rules=bridge.suggest(path, like=state))
    assert state.step == 5
    np.testing.assert_allclose(train_jax(state, 20)[1], train_tf(model, optimizer, 20), atol=1e-4)

    state, _ = train_jax(new_state(tx), 5)
    bridge.jax.save(tmp_path / "jax", state)
    root = {"model": model, "optimizer": optimizer}
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", like=root))
    assert int(optimizer.iterations.numpy()) == 5
    np.testing.assert_allclose(train_tf(model, optimizer, 20), train_jax(state, 20)[1], atol=1e-4)


@pytest.mark.parametrize(
    "make, tx",
    [
        (lambda train: train.AdamOptimizer(0.01), optax.adam(0.01)),
        (lambda train: train.MomentumOptimizer(0.05, 0.9), optax.sgd(0.05, 0.9)),
        (lambda train: train.RMSPropOptimizer(0.01, momentum=0.5), optax.rmsprop(0.01, eps=1e-10, momentum=0.5)),
        (lambda train: train.AdagradOptimizer(0.1), optax.adagrad(0.1)),
    ],
)
def test_a_tf1_saver_both_ways(make, tx, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)

        def dense(x, name):
            return x @ v1.get_variable(f"{name}/w", (4, 4)) + v1.get_variable(f"{name}/b", (4,))

        loss = tf.reduce_mean(tf.square(dense(tf.tanh(dense(tf.constant(X), "stem")), "head") - Y))
        update, saver = make(v1.train).minimize(loss), v1.train.Saver()
        session.run(v1.global_variables_initializer())

        def train(steps):
            return [(session.run(loss), session.run(update))[0] for _ in range(steps)]

        train(5)
        path, state = saver.save(session, str(tmp_path / "c")), new_state(tx)
        rules = bridge.suggest(path, state)
        state, losses = train_jax(bridge.jax.load(path, like=state, rules=rules), 20)
        np.testing.assert_allclose(losses, train(20), atol=1e-4)
        state, _ = train_jax(state, 5)
        bridge.jax.save(tmp_path / "back", state, like=path, rules=rules.inverse())
        saver.restore(session, str(tmp_path / "back"))
        np.testing.assert_allclose(train(20), train_jax(state, 20)[1], atol=1e-4)


def test_optimizers_that_differ_are_a_question(tmp_path):
    model, optimizer = keras_net(keras), keras.optimizers.Adam()
    train_tf(model, optimizer, 1)
    path, state = tf_write(tmp_path / "c", model=model, optimizer=optimizer), new_state(optax.rmsprop(0.1))
    with pytest.raises(bridge.RuleError, match="the optimizers differ"):
        bridge.jax.load(path, like=state, rules=bridge.suggest(path, state))
    assert bridge.jax.load(path, like=state, rules=bridge.suggest(path, state, optimizer=False)).step == 0
    unbuilt = {"model": model, "optimizer": keras.optimizers.Adam()}
    assert "Build TF's optimizer" in bridge.suggest(new_state(optax.adam(1)), unbuilt).undecided[0].why
    assert bridge.tf.restore(path, unbuilt, optimizer=False).tensors == 4
    weights = bridge.open(path, optimizer=False)
    with pytest.warns(bridge.BridgeWarning, match="keeps its own"):
        assert bridge.jax.load(weights, like=state, rules=bridge.suggest(weights, state)).step == 0


TOKENS, TARGET = RANDOM.integers(0, 8, (8, 16)).astype("i4"), RANDOM.normal(size=(8, 4)).astype("f4")


def keras_with_every_layer(library, gru):
    library.utils.set_random_seed(0)
    k, tokens = library.layers, library.Input((16,), dtype="int32")
    x = k.Reshape((4, 4, 4))(k.Embedding(8, 4)(tokens))
    x = k.BatchNormalization()(k.Conv2D(4, 3, padding="same", use_bias=False)(x))
    x = k.Conv2DTranspose(4, 3, padding="same")(k.DepthwiseConv2D(3, padding="same")(x))
    x = k.LayerNormalization()(k.Reshape((16, 4))(x))
    x = k.LSTM(4, return_sequences=True)(x + k.MultiHeadAttention(2, 2)(x, x))
    return library.Model(tokens, k.Dense(4)(k.GRU(4)(x) if gru else x[:, -1]))


class EveryLayer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(4, (3, 3), use_bias=False)(nn.Embed(8, 4)(tokens).reshape(-1, 4, 4, 4))
        x = nn.Conv(4, (3, 3), feature_group_count=4)(nn.BatchNorm(False, epsilon=1e-3)(x))
        x = nn.LayerNorm(1e-3)(nn.ConvTranspose(4, (3, 3))(x).reshape(-1, 16, 4))
        x = nn.RNN(nn.LSTMCell(4))(x + nn.MultiHeadDotProductAttention(2)(x))
        return nn.Dense(4)(nn.RNN(nn.GRUCell(4))(x)[:, -1])


class EveryNnxLayer(nnx.Module):
    def __init__(self, r):
        self.embed, self.conv = nnx.Embed(8, 4, rngs=r), nnx.Conv(4, 4, (3, 3), use_bias=False, rngs=r)
        self.bn, self.dw = nnx.BatchNorm(4, epsilon=1e-3, rngs=r), nnx.Conv(4, 4, (3, 3), feature_group_count=4, rngs=r)
        self.up, self.ln = nnx.ConvTranspose(4, 4, (3, 3), rngs=r), nnx.LayerNorm(4, epsilon=1e-3, rngs=r)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=r)
        self.lstm, self.head = nnx.RNN(nnx.OptimizedLSTMCell(4, 4, rngs=r)), nnx.Linear(4, 4, rngs=r)

    def __call__(self, tokens):
        x = self.dw(self.bn(self.conv(self.embed(tokens).reshape(-1, 4, 4, 4))))
        x = self.ln(self.up(x).reshape(-1, 16, 4))
        return self.head(self.lstm(x + self.attention(x))[:, -1])


class StateWithStatistics(TrainState):
    batch_stats: dict


def trained_run(library, gru, path):
    model, optimizer = keras_with_every_layer(library, gru), library.optimizers.Adam(1e-3)
    train_tf(model, optimizer, 5, TOKENS, TARGET)
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model, optimizer=optimizer), str(path), 1).save()
    return train_tf(model, optimizer, 5, TOKENS, TARGET)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_every_layer_continues_in_linen(library, tmp_path):
    want, net, losses = trained_run(library, True, tmp_path), EveryLayer(), []
    state = jax.eval_shape(
        lambda: StateWithStatistics.create(
            apply_fn=None, tx=OPTIMIZERS["adam"][1], **net.init(jax.random.key(0), TOKENS)
        )
    )
    rules = bridge.suggest(tmp_path, like=state).accept()
    state = bridge.jax.load(tmp_path, like=state, rules=rules).replace(tx=optax.adam(1e-3, eps=1e-7))

    @jax.jit
    @jax.value_and_grad
    def loss_of(params):
        output, _ = net.apply({"params": params, "batch_stats": state.batch_stats}, TOKENS, mutable="batch_stats")
        return ((output - TARGET) ** 2).mean()

    for _ in range(5):
        loss, gradients = loss_of(state.params)
        losses.append(loss)
        state = state.apply_gradients(grads=gradients)
    np.testing.assert_allclose(losses[0], want[0], atol=1e-5)
    np.testing.assert_allclose(losses, want, atol=2e-3)  # the GRU's merged biases train at half the pace
    assert any("further training drifts" in note for note in rules.notes)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_every_layer_that_nnx_can_hold_continues_there(library, tmp_path):
    want, model = trained_run(library, False, tmp_path), EveryNnxLayer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3, eps=1e-7), wrt=nnx.Param)
    state = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    state = bridge.jax.load(tmp_path, like=state, rules=bridge.suggest(tmp_path, like=state).accept())
    nnx.update(model, state["model"]), nnx.update(optimizer, state["optimizer"])

    @nnx.jit
    def nnx_step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: ((model(TOKENS) - TARGET) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    np.testing.assert_allclose([nnx_step(model, optimizer) for _ in want], want, atol=1e-4)
