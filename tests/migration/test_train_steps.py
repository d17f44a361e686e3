"""`train=`: right ports pass, and each mistake in training is caught and named."""

import re

import equinox as eqx
import haiku as hk
import numpy as np
import optax
import pytest
import tf_keras
from flax import nnx
from tensorflow.experimental import dtensor

import bridge
from tests.frameworks import jax, tf
from tests.migration import training_mistakes
from tests.migration.training_mistakes import (
    KEY,
    MISTAKES,
    RANDOM,
    X,
    Y,
    adamw,
    adamw_run,
    keras_trace,
    linen_trace,
    mse,
)

# The benchmark's study has them all.
QUICK = ["first beta", "rate, slightly", "weight decay", "lamb", "clip", "frozen", "dropout's rate", "momentum",
         "a clip that only larger gradients reach", "batches in an update", "a decay under rounding",
         "a mask for each row"]  # fmt: skip


def test_a_right_port_passes_and_nothing_of_the_users_changes():
    root, old, rules = adamw_run()
    assert rules.check.ok and rules.check.training.ok and not rules.assumed, rules.check
    variables = [*root["model"].variables, *root["optimizer"].variables]
    before = [variable.numpy() for variable in variables]
    assert bridge.check(linen_trace(adamw()), old, rules=rules.inverse(), probes=False).training.ok
    np.testing.assert_equal([variable.numpy() for variable in variables], before)
    assert (
        bridge.check(bridge.tf.trace(root, X, call=root["model"]), linen_trace(adamw()), rules=rules).training is None
    )


@pytest.mark.parametrize("mistake", QUICK)
def test_a_mistake_in_training_is_named(mistake):
    found = training_mistakes.checked(mistake)
    assert not found.ok and not found.training.ok and found.training.first is not None
    assert re.search(MISTAKES[mistake], str(found)), found


@pytest.mark.parametrize("spelling", ["uniform < keep", "uniform < rate"])
def test_dropout_that_is_written_by_hand_is_no_false_alarm(spelling):
    found = training_mistakes.checked(spelling)
    assert found.training.ok, found


def test_rules_that_fail_in_training_are_an_error_to_use():
    _, old, _ = adamw_run()
    with pytest.warns(bridge.BridgeWarning, match="first moment decays"):
        rules = bridge.suggest(old, like=linen_trace(adamw(b1=0.8)), probes=False)
    with pytest.raises(bridge.RuleError, match="first moment decays"):
        bridge.open(old, rules=rules)


def test_a_training_check_proves_a_guess_about_the_optimizer():
    """The Keras optimizer has not been built, and has taken no step."""
    _, old = keras_trace(tf_keras.optimizers.Adamax(0.01), tf_keras, steps=0)
    rules = bridge.suggest(old, like=linen_trace(optax.adamax(0.01, eps=1e-7)), probes=False)
    assert rules.check.training.ok and not rules.assumed and "taken for adamax" in str(rules.notes), rules.check


def taped(make_variable=tf.Variable, x=X, y=Y):
    """Two layers, each with an optimizer of its own, in a GradientTape loop."""
    model = tf.Module()
    model.a, model.b = (make_variable(RANDOM.normal(size=shape).astype("f4")) for shape in ((4, 6), (6, 3)))

    def call(x):
        return tf.tanh(x @ model.a) @ model.b

    def gradients(scale=1.0):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(call(x) - y)) * scale
        return tape.gradient(loss, [model.a, model.b])

    return model, call, gradients


def tree_trace(tree, apply, tx):
    def train(state):
        gradients = jax.grad(lambda params: mse(apply(params, X)))(state["params"])
        updates, opt_state = tx.update(gradients, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}

    state = {"params": tree, "opt_state": tx.init(tree)}
    return bridge.jax.trace(state, X, call=lambda state, x: apply(state["params"], x), train=jax.jit(train))


def plain_trace(tx):
    tree = {"a": np.zeros((4, 6), "f4"), "b": np.zeros((6, 3), "f4")}
    return tree_trace(tree, lambda params, x: jax.numpy.tanh(x @ params["a"]) @ params["b"], tx)


def assert_trains_the_same(old, new):
    rules = bridge.suggest(old, like=new, probes=False)
    assert rules.check.training.ok and not rules.assumed and not rules.undecided, f"{rules}\n{rules.check}"


def test_two_optimizers_in_a_tape_loop():
    model, call, gradients = taped()
    adam, sgd = tf_keras.optimizers.Adam(0.01), tf_keras.optimizers.legacy.SGD(0.1, 0.9)

    def train():
        of_a, of_b = gradients()
        adam.apply_gradients([(of_a, model.a)]), sgd.apply_gradients([(of_b, model.b)])

    train()
    old = bridge.tf.trace({"model": model, "adam": adam, "sgd": sgd}, X, call=call, train=train)
    tx = optax.multi_transform({"a": optax.adam(0.01, eps=1e-7), "b": optax.sgd(0.1, 0.9)}, {"a": "a", "b": "b"})
    assert_trains_the_same(old, plain_trace(tx))


def test_dropout_that_tf_spells_with_less_than():
    model, call, _ = taped()

    def train():
        with tf.GradientTape() as tape:
            kept = tf.cast(tf.random.uniform(X.shape) < 0.8, tf.float32)
            loss = tf.reduce_mean(tf.square(call(X * kept / 0.8) - Y))
        for weight, gradient in zip((model.a, model.b), tape.gradient(loss, [model.a, model.b])):
            weight.assign_sub(0.1 * gradient)

    def apply(params, x):
        return jax.numpy.tanh(x @ params["a"]) @ params["b"]

    def step(params):
        gradients = jax.grad(lambda p: mse(apply(p, X * jax.random.bernoulli(KEY, 0.8, X.shape) / 0.8)))(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)

    new = bridge.jax.trace({"a": np.zeros((4, 6), "f4"), "b": np.zeros((6, 3), "f4")}, X, call=apply, train=step)
    assert_trains_the_same(bridge.tf.trace(model, X, call=call, train=train), new)


def test_mirrored_variables():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        (model, call, gradients), adam = taped(), tf_keras.optimizers.Adam(0.01)

    def train():
        strategy.run(lambda: adam.apply_gradients(zip(gradients(scale=0.5), [model.a, model.b])))

    old = bridge.tf.trace({"model": model, "optimizer": adam}, X, call=call, train=train)
    assert_trains_the_same(old, plain_trace(optax.adam(0.01, eps=1e-7)))


def test_dtensor_variables():
    mesh = dtensor.create_mesh([("model", 2)], devices=["CPU:0", "CPU:1"])

    def spread(array, *spec):
        whole = dtensor.copy_to_mesh(tf.constant(array), dtensor.Layout.replicated(mesh, 2))
        return dtensor.relayout(whole, dtensor.Layout(spec or ["unsharded"] * 2, mesh))

    model, call, gradients = taped(lambda w: dtensor.DVariable(spread(w, "model", "unsharded")), spread(X), spread(Y))
    adam = tf_keras.optimizers.Adam(0.01, mesh=mesh)
    adam.build([model.a, model.b])
    root = {"model": model, "optimizer": adam}
    old = bridge.tf.trace(root, X, call=call, train=lambda: adam.apply_gradients(zip(gradients(), [model.a, model.b])))
    assert_trains_the_same(old, plain_trace(optax.adam(0.01, eps=1e-7)))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.a, self.b = nnx.Linear(4, 6, use_bias=False, rngs=rngs), nnx.Linear(6, 3, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.b(nnx.tanh(self.a(x)))


def test_nnx_haiku_and_equinox():
    model, call, gradients = taped()
    root = {"model": model, "optimizer": tf_keras.optimizers.Adam(0.01)}
    adam = root["optimizer"]
    old = bridge.tf.trace(root, X, call=call, train=lambda: adam.apply_gradients(zip(gradients(), [model.a, model.b])))
    tx, net = optax.adam(0.01, eps=1e-7), NnxNet(nnx.Rngs(0))

    def in_place(state):
        state["optimizer"].update(state["model"], nnx.grad(lambda net: mse(net(X)))(state["model"]))

    state = {"model": net, "optimizer": nnx.Optimizer(net, tx, wrt=nnx.Param)}
    assert_trains_the_same(old, bridge.jax.trace(state, X, call=lambda state, x: state["model"](x), train=in_place))
    assert state["optimizer"].step[...] == 0
    haiku = hk.without_apply_rng(hk.transform(hk_net))
    assert_trains_the_same(old, tree_trace(haiku.init(KEY, X), haiku.apply, tx))
    layers = [eqx.nn.Linear(4, 6, use_bias=False, key=KEY), eqx.nn.Linear(6, 3, use_bias=False, key=KEY)]
    assert_trains_the_same(old, tree_trace(layers, lambda m, x: jax.vmap(m[1])(nnx.tanh(jax.vmap(m[0])(x))), tx))


def hk_net(x):
    return hk.nets.MLP([6, 3], with_bias=False, activation=jax.numpy.tanh)(x)


def test_a_step_that_cannot_be_compared_says_why():
    model, call, _ = taped()
    new = plain_trace(optax.sgd(0.0))
    with pytest.warns(bridge.BridgeWarning, match="no weight changes"):
        bridge.suggest(bridge.tf.trace(model, X, call=call, train=lambda: None), like=new, probes=False)
    batches = iter(tf.data.Dataset.range(3))
    old = bridge.tf.trace(
        model, X, call=call, train=lambda: model.a.assign(model.a + tf.cast(next(batches), tf.float32))
    )
    with pytest.raises(bridge.BridgeError, match="one fixed batch"):
        bridge.suggest(old, like=new, probes=False)
    assert next(batches) == 0
    with pytest.raises(bridge.BridgeError, match="the new state alone"):
        bridge.jax.trace({"w": X}, X, call=lambda tree, x: x * tree["w"], train=lambda tree: (tree, 0.0))
