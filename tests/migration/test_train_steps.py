"""`train=`: right ports pass, and each mistake in training is caught and named."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import keras
import numpy as np
import optax
import pytest
import tf_keras
from flax import nnx
from flax.training.train_state import TrainState
from tensorflow.experimental import dtensor

import bridge
from tests.frameworks import jax, tf

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(8, 4)).astype("f4"), RANDOM.normal(size=(8, 3)).astype("f4")
KEY = jax.random.key(0)


def mse(outputs):
    return ((outputs - Y) ** 2).mean()


class Net(nn.Module):
    """The bias before the norm has a gradient that is zero but for rounding."""

    rate: float = 0.25
    momentum: float = 0.9

    @nn.compact
    def __call__(self, x, training=False):
        x = nn.BatchNorm(not training, momentum=self.momentum, epsilon=1e-3)(nn.Dense(6, name="stem")(x))
        return nn.Dense(3, name="head")(nn.Dropout(self.rate, deterministic=not training)(nn.tanh(x)))


class State(TrainState):
    batch_stats: dict


def keras_trace(optimizer, library=keras, steps=2):
    library.utils.set_random_seed(0)
    k = library.layers
    layers = [k.Dense(6, name="stem"), k.BatchNormalization(momentum=0.9), k.Activation("tanh"), k.Dropout(0.25)]
    model = library.Sequential([library.Input((4,)), *layers, k.Dense(3, name="head")])
    model.compile(optimizer, "mse")
    for _ in range(steps):
        model.train_on_batch(X, Y)
    root = {"model": model, "optimizer": optimizer}
    batch = (tf.constant(X), tf.constant(Y))
    return root, bridge.tf.trace(root, X, call=model, train=lambda: model.train_step(batch))


def linen_trace(tx, loss=lambda outputs, params: mse(outputs), keeps_statistics=True, **options):
    net = Net(**options)

    def predict(state, x):
        return net.apply({"params": state.params, "batch_stats": state.batch_stats}, x)

    def train(state):
        def loss_of(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(KEY, state.step)}
            outputs, updated = net.apply(variables, X, True, mutable="batch_stats", rngs=rngs)
            return loss(outputs, params), updated if keeps_statistics else {}

        gradients, updated = jax.grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients, **updated)

    return bridge.jax.trace(State.create(apply_fn=None, tx=tx, **net.init(KEY, X)), X, call=predict, train=train)


def adamw(rate=0.01, clip=0.5, make=optax.adamw, **options):
    return optax.chain(optax.clip_by_global_norm(clip), make(rate, **{"eps": 1e-7, "weight_decay": 0.1} | options))


@pytest.fixture(scope="module")
def run():
    root, old = keras_trace(keras.optimizers.AdamW(0.01, weight_decay=0.1, global_clipnorm=0.5))
    return root, old, bridge.suggest(old, like=linen_trace(adamw()), probes=False)


def test_a_right_port_passes_and_nothing_of_the_users_changes(run):
    root, old, rules = run
    assert rules.check.ok and rules.check.training.ok and not rules.assumed, rules.check
    variables = [*root["model"].variables, *root["optimizer"].variables]
    before = [variable.numpy() for variable in variables]
    assert bridge.check(linen_trace(adamw()), old, rules=rules.inverse(), probes=False).training.ok
    np.testing.assert_equal([variable.numpy() for variable in variables], before)
    assert (
        bridge.check(bridge.tf.trace(root, X, call=root["model"]), linen_trace(adamw()), rules=rules).training is None
    )


def with_l2(outputs, params):
    return mse(outputs) + 0.01 * (params["head"]["kernel"] ** 2).sum()


def with_frozen_stem(tx):
    def update(gradients, state, params):
        updates, state = tx.update(gradients, state, params)
        return updates | {"stem": jax.tree.map(jax.numpy.zeros_like, updates["stem"])}, state

    return optax.GradientTransformation(tx.init, update)


MISTAKES = {
    "first beta": (lambda: linen_trace(adamw(b1=0.8)), "the first moment decays by 0.9 in TF and 0.8 in JAX"),
    "second beta": (lambda: linen_trace(adamw(b2=0.99)), "the second moment decays by 0.999 in TF and 0.99 in JAX"),
    "rate": (lambda: linen_trace(adamw(0.02)), "2 times as large in JAX: the learning rate"),
    "rate, slightly": (lambda: linen_trace(adamw(0.0101)), "1.01 times as large in JAX"),
    "schedule": (lambda: linen_trace(adamw(0.01, make=decaying)), "fault is in the optimizer"),
    "weight decay": (lambda: linen_trace(adamw(weight_decay=1e-4)), "weight decay takes 0.001 more of it .* in TF"),
    "masked decay": (lambda: linen_trace(adamw(mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p))), "weight decay"),
    "epsilon": (lambda: linen_trace(adamw(eps=1e-3)), "fault is in the optimizer"),
    "nesterov": (lambda: linen_trace(adamw(nesterov=True)), "fault is in the optimizer"),
    "lamb": (lambda: linen_trace(adamw(make=optax.lamb)), "Lamb"),
    "adabelief": (lambda: linen_trace(adamw(make=believing)), "AdaBelief"),
    "clip": (lambda: linen_trace(adamw(clip=0.25)), "0.5 times as large in JAX: a clip"),
    "no clip": (lambda: linen_trace(adamw(clip=1e9)), "a clip"),
    "regularizer": (lambda: linen_trace(adamw(), with_l2), "fault is in the gradients"),
    "another loss": (lambda: linen_trace(adamw(), lambda y, _: abs(y - Y).mean()), "compare the losses"),
    "frozen": (lambda: linen_trace(with_frozen_stem(adamw())), "frozen in JAX only"),
    "dropout's rate": (lambda: linen_trace(adamw(), rate=0.75), "dropout's rate is 0.25 in TF and 0.75 in JAX"),
    "no dropout": (lambda: linen_trace(adamw(), rate=0.0), "dropout's rate is 0.25 in TF and 0 in JAX"),
    "momentum": (lambda: linen_trace(adamw(), momentum=0.99), "(?s)statistics.*decays by 0.9 in TF and 0.99 in JAX"),
    "statistics dropped": (lambda: linen_trace(adamw(), keeps_statistics=False), "not updated in JAX"),
}


def decaying(rate, **options):
    """It has AdamW's state, and starts to decay only after the step that the run has reached."""
    plain = optax.adamw(rate, **options)

    def update(gradients, state, params):
        updates, new = plain.update(gradients, state, params)
        return jax.tree.map(lambda update: update * jax.numpy.where(state[0].count > 3, 0.9, 1.0), updates), new

    return optax.GradientTransformation(plain.init, update)


def believing(rate, eps, weight_decay):
    return optax.chain(optax.scale_by_belief(eps=eps), optax.add_decayed_weights(weight_decay), optax.scale(-rate))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_training_is_named(run, mistake):
    _, old, rules = run
    make, cause = MISTAKES[mistake]
    found = bridge.check(old, make(), rules=rules, probes=False)
    assert not found.ok and not found.training.ok and found.training.first is not None
    with pytest.raises(AssertionError, match=cause):
        raise AssertionError(str(found))


def test_rules_that_fail_in_training_are_an_error_to_use(run):
    with pytest.warns(bridge.BridgeWarning, match="first moment decays"):
        rules = bridge.suggest(run[1], like=linen_trace(adamw(b1=0.8)), probes=False)
    with pytest.raises(bridge.RuleError, match="first moment decays"):
        bridge.open(run[1], rules=rules)


def test_a_training_check_proves_a_guess_about_the_optimizer():
    """The Keras optimizer has not been built, and has taken no step."""
    _, old = keras_trace(tf_keras.optimizers.Adamax(0.01), tf_keras, steps=0)
    rules = bridge.suggest(old, like=linen_trace(optax.adamax(0.01, eps=1e-7)), probes=False)
    assert rules.check.training.ok and not rules.assumed and "taken for adamax" in str(rules.notes), rules.check


def test_a_clip_that_only_larger_gradients_reach_is_caught():
    _, old = keras_trace(keras.optimizers.SGD(0.05, 0.9, global_clipnorm=5.0))
    with pytest.warns(bridge.BridgeWarning, match="(?s)with kernels 4 times as large.*a clip"):
        bridge.suggest(old, like=linen_trace(optax.sgd(0.05, 0.9)), probes=False)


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
