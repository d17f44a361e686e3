"""With `train=`, state that no table explains crosses by what a step does to it. Further real steps are the judge."""

import warnings
from typing import Any, NamedTuple

import jmp
import keras
import numpy as np
import optax
import pytest
import tf_keras
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

import bridge
from tests.frameworks import jax, tf, tf_write

RANDOM = np.random.default_rng(0)
BATCHES = [(RANDOM.normal(size=(8, 4)).astype("f4"), RANDOM.normal(size=(8, 3)).astype("f4")) for _ in range(7)]
X = BATCHES[0][0]


def predict(state, x):
    """Its kernels are the other way round, and the first is square."""
    p, q = state.params["p"], state.params["q"]
    return jax.numpy.tanh(x @ p["w"].T + p["b"]) @ q["w"].T + q["b"]


def loss_of(params, state, batch):
    return ((predict(state.replace(params=params), batch[0]) - batch[1]) ** 2).mean()


def plain_step(state, batch):
    return state.apply_gradients(grads=jax.grad(loss_of)(state.params, state, batch))


class Twins:
    """A run in TF, and its port. `make_step` gives TF's root and step, where those are not Keras's own."""

    def __init__(self, optimizer, tx, library=keras, make_step=None, step=plain_step, kind=TrainState, **fields):
        library.utils.set_random_seed(0)
        self.model = library.Sequential([library.Input((4,)), library.layers.Dense(4, "tanh"), library.layers.Dense(3)])
        if make_step is None:
            self.model.compile(optimizer, "mse")
            self.root, self.tf_step = {"model": self.model, "optimizer": optimizer}, self.model.train_step
        else:
            self.root, self.tf_step = make_step(self.model)
        params = {name: {"w": np.zeros((n, 4), "f4"), "b": np.zeros(n, "f4")} for name, n in (("p", 4), ("q", 3))}
        self.like = kind.create(apply_fn=None, params=params, tx=tx, **fields)
        self.traced_step, self.step, self.compiled = step, jax.jit(step), tf.function(self.tf_step, autograph=False)
        self.train_tf(BATCHES[:3])

    def traces(self):
        old = bridge.tf.trace(self.root, X, call=self.model, train=lambda: self.tf_step(as_tensors(BATCHES[0])))
        return old, bridge.jax.trace(self.like, X, call=predict, train=lambda s: self.traced_step(s, BATCHES[0]))

    def train_tf(self, batches):
        for batch in batches:
            self.compiled(as_tensors(batch))

    def assert_go_on_alike(self, state):
        self.train_tf(BATCHES)
        for batch in BATCHES:
            state = self.step(state, batch)
        np.testing.assert_allclose(predict(state, X), self.model(X), atol=2e-5)
        return state

    def assert_crosses(self, folder, times=1, drafts_back=True):
        """Each crossing is at another point of any cycle. Returns the rules."""
        old, new = self.traces()
        there = proved(old, new)
        backs = [there.inverse(), proved(new, old)] if drafts_back else [there.inverse()]
        for number in range(times):
            state = bridge.jax.load(tf_write(folder / f"tf{number}", **self.root), like=self.like, rules=there)
            state = self.assert_go_on_alike(state)
            for back in backs:
                state = self.step(self.step(state, BATCHES[1]), BATCHES[2])
                bridge.jax.save(folder / "jax", state, overwrite=True)
                bridge.tf.restore(folder / "jax", self.root, rules=back)
                state = self.assert_go_on_alike(state)
        return there


def as_tensors(batch):
    return tuple(map(tf.constant, batch))


def proved(old, new):
    rules = bridge.suggest(old, like=new, probes=False)
    assert rules.check.training.ok and not rules.undecided and not rules.assumed, f"{rules}\n{rules.check}"
    return bridge.Rules.from_toml(rules.to_toml())


class Smoothed(NamedTuple):
    recent: Any
    energy: Any


def own_rmsprop(rate):
    def update(gradients, state, params=None):
        energy = jax.tree.map(lambda old, g: 0.9 * old + 0.1 * g**2, state.energy, gradients)
        recent = jax.tree.map(
            lambda old, g, e: 0.5 * old - rate * g / (e + 1e-7) ** 0.5, state.recent, gradients, energy
        )
        return recent, Smoothed(recent, energy)

    return optax.GradientTransformation(lambda p: Smoothed(*[optax.tree_utils.tree_zeros_like(p)] * 2), update)


def adafactor(rate):
    return optax.adafactor(rate, min_dim_size_to_factor=2)


@pytest.mark.parametrize(
    "make, tx",
    [
        (lambda: keras.optimizers.RMSprop(0.01, momentum=0.5), own_rmsprop(0.01)),
        (lambda: keras.optimizers.Adafactor(0.01), adafactor(0.01)),
    ],
    ids=["own", "adafactor"],
)
def test_slots_in_no_table_pair_both_ways_across_transposed_kernels(make, tx, tmp_path):
    Twins(make(), tx).assert_crosses(tmp_path)


def test_adafactor_with_a_head_of_one_column(tmp_path):
    """Optax does not factor such a kernel, and Keras does."""
    layers, y = [keras.layers.Dense(units, use_bias=False) for units in (3, 1)], X[:, :1]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adafactor(0.01), "mse")
    root, batch = {"model": model, "optimizer": model.optimizer}, as_tensors((X, y))

    def apply(params, x):
        return x @ params["a"] @ params["b"]

    def train(state):
        return state.apply_gradients(grads=jax.grad(lambda p: ((apply(p, X) - y) ** 2).mean())(state.params))

    state = TrainState.create(apply_fn=None, params={"a": X[:4, :3], "b": X[:3, :1]}, tx=adafactor(0.01))
    old = bridge.tf.trace(root, X, call=model, train=lambda: model.train_step(batch))
    new = bridge.jax.trace(state, X, call=lambda state, x: apply(state.params, x), train=train)
    state = train(train(state))
    bridge.jax.save(tmp_path / "jax", state)
    bridge.tf.restore(tmp_path / "jax", root, rules=proved(old, new).inverse())
    model.train_step(batch)
    np.testing.assert_allclose(model.weights[1].numpy(), train(state).params["b"], rtol=1e-6)


def own_momentum(rate):
    """It keeps an average of the gradients, which is Keras's momentum times -0.1 / rate."""

    def update(gradients, state, params=None):
        speed = jax.tree.map(lambda old, g: 0.9 * old + 0.1 * g, state["speed"], gradients)
        return jax.tree.map(lambda s: -10 * rate * s, speed), {"speed": speed}

    return optax.GradientTransformation(lambda p: {"speed": optax.tree_utils.tree_zeros_like(p)}, update)


def test_a_factor_that_holds_the_rate_follows_the_checkpoints_rate(tmp_path):
    twins = Twins(keras.optimizers.SGD(0.05, 0.9), own_momentum(0.05))
    rules = twins.assert_crosses(tmp_path)
    twins.root["optimizer"].learning_rate.assign(0.01)
    state = bridge.jax.load(tf_write(tmp_path / "later", **twins.root), like=twins.like, rules=rules.accept())
    twins.assert_go_on_alike(state.replace(tx=own_momentum(0.01)))


def own_amsgrad(rate, keeps_the_maximum=True):
    def update(gradients, state, params=None):
        count = state["count"] + 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state["first"], gradients)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, state["second"], gradients)
        peak = jax.tree.map(jax.numpy.maximum, state.get("peak", second), second)
        size = rate * (1 - 0.999**count) ** 0.5 / (1 - 0.9**count)
        new = {"count": count, "first": first, "second": second, "peak": peak}
        return jax.tree.map(lambda m, v: -size * m / (v**0.5 + 1e-7), first, peak), {name: new[name] for name in state}

    names = ["first", "second", "peak"][: 2 + keeps_the_maximum]
    return optax.GradientTransformation(lambda p: {"count": np.int32(0)} | dict.fromkeys(names, p), update)


def test_slots_that_stay_equal_for_many_steps_are_told_apart():
    twins = Twins(keras.optimizers.Adam(0.01, amsgrad=True), own_amsgrad(0.01))
    old, new = twins.traces()
    moves = {move.source: move.target for move in proved(old, new).slots}
    assert (moves["optimizer/v"], moves["optimizer/vhat"]) == ("opt_state/second", "opt_state/peak")
    twins.like = TrainState.create(apply_fn=None, params=twins.like.params, tx=own_amsgrad(0.01, False))
    with pytest.warns(bridge.BridgeWarning, match="undecided"):
        assert "optimizer/vhat" in str(bridge.suggest(old, like=twins.traces()[1], probes=False).notes)


def test_a_schedules_rate_serves_the_checks_later_steps():
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([20], [0.1, 0.01])
    old, new = Twins(keras.optimizers.SGD(schedule, 0.9), optax.sgd(lambda step: 0.1, 0.9)).traces()
    rules = bridge.suggest(old, like=new, probes=False)
    assert rules.check.training.ok and "drifts" in rules.assumed[0]


def test_a_wrong_clip_does_not_pass_for_a_factor():
    tx = optax.chain(optax.clip_by_global_norm(0.02), own_rmsprop(0.01))
    old, new = Twins(keras.optimizers.RMSprop(0.01, momentum=0.5, epsilon=1e-20, global_clipnorm=0.01), tx).traces()
    with warnings.catch_warnings(action="ignore"), pytest.raises(bridge.RuleError):
        bridge.open(old, rules=bridge.suggest(old, like=new, probes=False))


def hand_written_adam(model, every=3):
    """With accumulation, and with nothing in its names that says what any of it is."""
    own = tf.Module()
    own.a, own.b, own.c = ([tf.Variable(tf.zeros(w.shape)) for w in model.weights] for _ in range(3))
    own.seen, own.done = tf.Variable(0), tf.Variable(0)

    def update():
        t = tf.cast(own.done.assign_add(1), tf.float32)
        for weight, total, m, v in zip(model.weights, own.a, own.b, own.c):
            m.assign(0.9 * m + 0.1 * total / every)
            v.assign(0.999 * v + 0.001 * (total / every) ** 2)
            weight.assign_sub(0.01 * m / (1 - 0.9**t) / (tf.sqrt(v / (1 - 0.999**t)) + 1e-8))
            total.assign(tf.zeros_like(total))
        own.seen.assign(0)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(batch[0]) - batch[1]))
        for total, gradient in zip(own.a, tape.gradient(loss, model.weights)):
            total.assign_add(gradient)
        tf.cond(own.seen.assign_add(1) == every, update, lambda: None)

    return {"model": model, "own": own}, step


def test_an_optimizer_that_is_plain_lists_of_variables(tmp_path):
    tx = optax.MultiSteps(optax.adam(0.01), 3)
    Twins(None, tx, tf_keras, hand_written_adam).assert_crosses(tmp_path)


@pytest.mark.parametrize(
    "make, tx, drafts_back",
    [
        (lambda **k: keras.optimizers.SGD(0.04, 0.9, **k), optax.MultiSteps(optax.sgd(0.04, 0.9), 4), True),
        (lambda **k: keras.optimizers.SGD(0.04, **k), optax.MultiSteps(optax.sgd(0.01), 4, use_grad_mean=False), False),
    ],
    ids=["means", "sums"],
)
def test_accumulation_crosses_at_every_point_of_its_cycle(make, tx, drafts_back, tmp_path):
    Twins(make(gradient_accumulation_steps=4), tx).assert_crosses(tmp_path, 4, drafts_back)


class ScaledState(TrainState):
    scaler: Any


def scaled_step(state, batch):
    """As in Flax's examples, where `step` also counts a batch that is skipped."""
    scaler, is_finite, _, gradients = state.scaler.value_and_grad(loss_of)(state.params, state, batch)
    new = state.apply_gradients(grads=gradients)
    kept = jax.tree.map(lambda a, b: jax.numpy.where(is_finite, a, b), new, state)
    return kept.replace(step=new.step, scaler=scaler)


def jmp_step(state, batch):
    gradients = state.scaler.unscale(jax.grad(lambda p: state.scaler.scale(loss_of(p, state, batch)))(state.params))
    is_finite = jmp.all_finite(gradients)
    kept = jmp.select_tree(is_finite, state.apply_gradients(grads=gradients), state)
    return kept.replace(scaler=state.scaler.adjust(is_finite))


@pytest.mark.parametrize("name", ["flax", "jmp"])
def test_a_loss_scale_crosses_with_its_count(name, tmp_path):
    library = keras if name == "flax" else tf_keras
    optimizer = library.optimizers.Adam(0.01)
    optimizer = library.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64.0, dynamic_growth_steps=5)
    scaler, step = DynamicScale(growth_interval=4), scaled_step
    if name == "jmp":
        scaler, step = jmp.DynamicLossScale(np.float32(2**15), period=5), jmp_step

    def scale_in_tf():
        return (optimizer.dynamic_scale if library is keras else optimizer.loss_scale).numpy()

    twins = Twins(optimizer, optax.adam(0.01, eps=1e-7), library, step=step, kind=ScaledState, scaler=scaler)
    rules = twins.assert_crosses(tmp_path, drafts_back=name == "flax")
    twins.train_tf([(X * np.nan, BATCHES[0][1]), *BATCHES[:2]])
    state = bridge.jax.load(tf_write(tmp_path / "c", **twins.root), like=twins.like, rules=rules)
    assert sorted(jax.tree.leaves(state.scaler)) == [2, scale_in_tf()]
    state = twins.step(twins.step(state, (X * np.nan, BATCHES[0][1])), BATCHES[0])
    bridge.jax.save(tmp_path / "skipped", state)
    bridge.tf.restore(tmp_path / "skipped", twins.root, rules=rules.inverse())
    assert scale_in_tf() == max(jax.tree.leaves(state.scaler))
    twins.assert_go_on_alike(state)


@pytest.mark.parametrize(
    "make, tx",
    [
        (lambda: keras.optimizers.SGD(0.05, 0.9), optax.chain(optax.scale(0.05), optax.trace(0.9), optax.scale(-1))),
        (
            lambda: keras.optimizers.RMSprop(0.003, momentum=0.8),
            optax.chain(optax.scale_by_rms(eps=1e-7), optax.trace(0.8), optax.scale(-0.003)),
        ),
    ],
    ids=["sgd", "rmsprop"],
)
def test_the_scale_of_a_trace_is_measured_where_its_chain_is_not_the_stock_one(make, tx, tmp_path):
    Twins(make(), tx).assert_crosses(tmp_path, drafts_back=False)


@pytest.mark.parametrize("is_in_the_root", [True, False])
def test_a_factor_that_holds_a_variable_rate_is_not_fixed_whatever_the_rate_is_called(is_in_the_root):
    def make_step(model):
        own, pace = tf.Module(), tf.Variable(0.05)
        own.speeds = [tf.Variable(tf.zeros(w.shape)) for w in model.weights]

        def step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(batch[0]) - batch[1]))
            for weight, speed, gradient in zip(model.weights, own.speeds, tape.gradient(loss, model.weights)):
                weight.assign_add(speed.assign(0.9 * speed - pace * gradient))

        return {"model": model, "own": own} | ({"pace": pace} if is_in_the_root else {}), step

    old, new = Twins(None, optax.sgd(0.05, 0.9), tf_keras, make_step).traces()
    assert "only while the learning rate" in str(bridge.suggest(old, like=new, probes=False).assumed)


def test_adafactors_reversed_rules_fit_a_model_that_was_built_again(tmp_path):
    first, second = (Twins(keras.optimizers.Adafactor(0.01), adafactor(0.01)) for _ in range(2))
    rules = proved(*first.traces())
    state = first.step(bridge.jax.load(first.traces()[0], like=first.like, rules=rules), BATCHES[4])
    bridge.jax.save(tmp_path / "jax", state)
    bridge.tf.restore(tmp_path / "jax", second.root, rules=rules.inverse())
    second.assert_go_on_alike(state)


def test_adams_epsilon_is_no_false_alarm_where_its_state_has_no_usual_name():
    tx = optax.scale_by_adam(eps=1e-7)
    twins = Twins(keras.optimizers.Adam(0.01), tx)
    for variable in twins.root["optimizer"].variables:
        if "learning_rate" not in variable.name:
            variable.assign(variable * 0)
    twins.model.compile(twins.root["optimizer"], "mse", loss_weights=[0.001])
    holder = twins.like

    def step(state):
        gradients = jax.grad(lambda params: 0.001 * loss_of(params, holder, BATCHES[0]))(state["p"])
        updates, kept = tx.update(gradients, state["o"])
        return {"p": jax.tree.map(lambda weight, update: weight - 0.01 * update, state["p"], updates), "o": kept}

    state = {"p": holder.params, "o": holder.opt_state}
    new = bridge.jax.trace(state, X, call=lambda state, x: predict(holder.replace(params=state["p"]), x), train=step)
    proved(twins.traces()[0], new)
