"""Each optimizer by 20 further steps in both frameworks, both ways, or by the question that it raises."""

import keras
import numpy as np
import optax
import pytest
import tf_keras

import bridge
from bridge.cli.main import main
from tests.frameworks import jax, tf, tf_raw_write, tf_write
from tests.migration.test_training import WRITERS, Net, X, Y, keras_net, new_state, train_jax, train_tf
from tests.support import assert_same

v1 = tf.compat.v1
LABELS = {"stem": "a", "head": "b"}


def falling(step):
    return 0.1 * 0.5 ** (step / 10)


def rate_first(schedule):
    return optax.chain(optax.scale_by_learning_rate(schedule), optax.trace(0.9))


def scheduled_sgd(optimizers):
    library = keras if optimizers is keras.optimizers else tf_keras
    return optimizers.SGD(library.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5), momentum=0.9)


OPTIMIZERS = {
    "lion": (lambda o: o.Lion(0.01), optax.lion(0.01, weight_decay=0)),
    "adamax": (lambda o: o.Adamax(0.01), optax.adamax(0.01, eps=1e-7)),
    "adadelta": (lambda o: o.Adadelta(5.0), optax.adadelta(5.0, 0.95, 1e-7)),
    "scheduled_sgd": (scheduled_sgd, rate_first(falling)),
    "decayed_sgd": (lambda o: o.SGD(0.1, 0.9, decay=0.1), rate_first(lambda step: 0.1 / (1 + 0.1 * step))),
    "multi_transform": (
        lambda o: o.Adam(0.01),
        optax.multi_transform(
            {"a": optax.adam(0.01, eps=1e-7), "b": optax.adamw(0.01, eps=1e-7, weight_decay=0)}, LABELS
        ),
    ),
}
ABSENT = {("legacy", "lion"), ("keras3", "decayed_sgd"), ("tf-keras", "decayed_sgd")}


def trained(optimizer, tmp_path, library=keras):
    root = {"model": keras_net(library), "optimizer": optimizer}
    train_tf(*root.values(), 5)
    return root, tf_write(tmp_path / "c", **root)


def assert_continues_both_ways(root, path, tx, is_live=False, accept=False):
    state = new_state(tx)
    rules = bridge.Rules.from_toml(bridge.suggest(root if is_live else path, state).to_toml())
    rules = rules.accept() if accept else rules
    state = bridge.jax.load(path, like=state, rules=rules)
    assert state.step == 5
    np.testing.assert_allclose(train_jax(state, 20)[1], train_tf(*root.values(), 20), atol=1e-4)
    state, _ = train_jax(new_state(tx), 5)
    for back in (bridge.suggest(state, root), rules.inverse()):
        bridge.jax.save(f"{path}-jax", state, overwrite=True)
        bridge.tf.restore(f"{path}-jax", root, rules=back.accept() if accept else back)
        np.testing.assert_allclose(train_tf(*root.values(), 20), train_jax(state, 20)[1], atol=1e-4)
    return rules


@pytest.mark.parametrize("writer, name", [(w, n) for w in WRITERS for n in OPTIMIZERS if (w, n) not in ABSENT])
def test_five_steps_here_then_twenty_in_each(writer, name, tmp_path):
    (library, optimizers), (make, tx) = WRITERS[writer], OPTIMIZERS[name]
    assert_continues_both_ways(*trained(make(optimizers), tmp_path, library), tx, accept=name == "adamax")


@pytest.mark.parametrize("writer", WRITERS)
def test_optax_sgd_takes_the_rate_that_a_schedule_has_reached(writer, tmp_path):
    library, optimizers = WRITERS[writer]
    schedule = library.optimizers.schedules.PiecewiseConstantDecay([2], [0.1, 0.02])
    root, path = trained(optimizers.SGD(schedule, momentum=0.9), tmp_path, library)
    tx = optax.sgd(optax.piecewise_constant_schedule(0.1, {3: 0.2}), 0.9)
    questions = bridge.suggest(path, new_state(tx)).undecided
    assert [("no file holds the rate" in entry.why) for entry in questions] == [True] * (writer != "tf-keras")
    rules = assert_continues_both_ways(root, path, tx, is_live=bool(questions), accept=True)
    assert any("training drifts" in entry for entry in rules.assumed)


def test_optax_sgd_takes_a_decayed_rate(tmp_path):
    root, path = trained(tf_keras.optimizers.legacy.SGD(0.1, 0.9, decay=0.2), tmp_path, tf_keras)
    state = new_state(optax.sgd(lambda step: 0.1 / (1 + 0.2 * step), 0.9))
    rules = bridge.suggest(path, state)
    losses = train_jax(bridge.jax.load(path, like=state, rules=rules.accept()), 2)[1]
    np.testing.assert_allclose(losses, train_tf(*root.values(), 2), atol=1e-6)
    assert any("training drifts" in entry for entry in rules.assumed)


def test_momentum_is_scaled_by_the_rate_that_comes_with_it(tmp_path):
    root, _ = trained(keras.optimizers.SGD(0.5, 0.9), tmp_path)
    state, _ = train_jax(new_state(optax.inject_hyperparams(optax.sgd)(0.05, 0.9)), 5)
    bridge.jax.save(tmp_path / "jax", state)
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", root))
    np.testing.assert_allclose(train_tf(*root.values(), 20), train_jax(state, 20)[1], atol=1e-4)


@pytest.mark.parametrize(
    "make, tx, cause",
    [
        (lambda o: o.Adam(amsgrad=True), optax.amsgrad(1), "bias-corrected"),
        (lambda o: o.Nadam(), optax.nadam(1), "Nadam"),
        (lambda o: o.Lion(), optax.sgd(1, 0.9), "the optimizers differ"),
        (lambda o: o.SGD(momentum=0.9), optax.lion(1), "the optimizers differ"),
        (lambda o: o.Adam(), optax.rmsprop(1, centered=True), "the optimizers differ"),
    ],
)
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_states_that_only_look_alike_are_a_question(library, make, tx, cause, tmp_path):
    _, path = trained(make(library.optimizers), tmp_path, library)
    bridge.jax.save(tmp_path / "jax", new_state(tx))
    for source, like in ((path, tmp_path / "jax"), (tmp_path / "jax", path)):
        with pytest.raises(bridge.RuleError, match=cause):
            bridge.convert(source, tmp_path / "out", like=like, rules=bridge.suggest(source, like))


def test_a_slot_settles_its_question(tmp_path):
    root, path = trained(keras.optimizers.Nadam(), tmp_path)
    state = new_state(optax.nadam(1))
    draft = bridge.suggest(path, state)
    slots = [{"from": entry.source, "to": entry.candidates[0], "to_root": "params"} for entry in draft.undecided]
    text = draft.to_toml() + bridge.Rules(slots=slots).to_toml()
    for rules in (bridge.Rules.from_toml(text), bridge.suggest(path, state, rules=bridge.Rules(slots=slots))):
        assert not rules.undecided and rules.inverse().slots
        adam = bridge.jax.load(path, like=state, rules=rules).opt_state[0]
        assert adam.count == 5
        assert_same(adam.nu["head"]["bias"], root["optimizer"]._velocities[3].numpy())


@pytest.mark.parametrize(
    "make", [keras.optimizers.Nadam, lambda: keras.optimizers.Adam(amsgrad=True), keras.optimizers.Ftrl]
)
def test_any_optimizer_goes_to_its_like(make, tmp_path):
    root, path = trained(make(), tmp_path)
    other = {"model": keras_net(keras), "other": make()}
    train_tf(*other.values(), 1)
    bridge.tf.restore(path, other, rules=bridge.suggest(path, other))
    np.testing.assert_allclose(train_tf(*other.values(), 20), train_tf(*root.values(), 20), atol=1e-6)


def tf1_net():
    def dense(x, name):
        return x @ v1.get_variable(f"{name}/kernel", (4, 4)) + v1.get_variable(f"{name}/bias", (4,))

    v1.set_random_seed(0)
    return tf.reduce_mean(tf.square(dense(tf.tanh(dense(tf.constant(X), "stem")), "head") - Y))


def berts_update(loss):
    """The update of Google BERT's AdamWeightDecayOptimizer, with no decay."""
    updates = [v1.train.get_or_create_global_step().assign_add(1)]
    weights = v1.trainable_variables()
    gradients = tf.gradients(loss, weights)
    for weight, gradient in zip(weights, gradients):
        m, v = (v1.Variable(tf.zeros(weight.shape), False, name=f"{weight.op.name}/adam_{slot}") for slot in "mv")
        with tf.control_dependencies(gradients):
            m, v = m.assign(0.9 * m + 0.1 * gradient), v.assign(0.999 * v + 0.001 * gradient**2)
            updates.append(weight.assign_sub(0.003 * m / (tf.sqrt(v) + 1e-6)))
    return updates


def uncorrected_adam(rate):
    def update(gradients, state, params=None):
        _, state = optax.scale_by_adam().update(gradients, state)
        return jax.tree.map(lambda m, v: -rate * m / (v**0.5 + 1e-6), state.mu, state.nu), state

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


@pytest.mark.parametrize(
    "make, tx",
    [
        (lambda loss: v1.train.AdamOptimizer(0.01, 0.9, 0.98).minimize(loss), optax.adam(0.01, 0.9, 0.98)),
        (
            lambda loss: v1.train.AdamOptimizer(0.01, 0.5, 0.9).minimize(loss, v1.train.get_or_create_global_step()),
            optax.adam(0.01, 0.5, 0.9),
        ),
        (lambda loss: v1.train.AdadeltaOptimizer(5.0, 0.9, 1e-6).minimize(loss), optax.adadelta(5.0)),
        (berts_update, uncorrected_adam(0.003)),
    ],
    ids=["beta2", "both-betas", "adadelta", "bert"],
)
def test_a_tf1_saver_both_ways(make, tx, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        update, saver = make(loss := tf1_net()), v1.train.Saver()
        session.run(v1.global_variables_initializer())

        def train(steps):
            return [(session.run(loss), session.run(update))[0] for _ in range(steps)]

        train(4)
        path, state = saver.save(session, str(tmp_path / "c")), new_state(tx)
        state, losses = train_jax(bridge.jax.load(path, like=state, rules=bridge.suggest(path, state).accept()), 20)
        np.testing.assert_allclose(losses, train(20), atol=1e-4)
        state, _ = train_jax(state, 5)
        bridge.jax.save(tmp_path / "back", state, like=path, rules=bridge.suggest(state, path).accept())
        saver.restore(session, str(tmp_path / "back"))
        np.testing.assert_allclose(train(20), train_jax(state, 20)[1], atol=1e-4)


def test_betas_that_cannot_be_told_are_a_question(tmp_path):
    weight = np.ones((4, 4), "f4")
    values = {"d/kernel": weight, "d/kernel/Adam": weight, "d/kernel/Adam_1": weight}
    path = tf_raw_write(str(tmp_path / "c"), values | {"beta1_power": 0.87654**3, "beta2_power": 0.98765**3})
    params = {"d": {"kernel": weight}}
    like = {"params": params, "opt_state": optax.adam(1).init(params)}
    assert all("which betas" in bridge.suggest(*sides).undecided[0].why for sides in ((path, like), (like, path)))
    own = bridge.Rule(["beta1_power", "beta2_power"], "opt_state/0/count", count_from_powers=[0.87654, 0.98765])
    rules = bridge.suggest(path, like, rules=bridge.Rules([own]))
    assert bridge.jax.load(path, like=like, rules=rules)["opt_state"][0].count == 2


def test_slots_that_are_named_by_an_ending_keep_their_names(tmp_path, corpus):
    kernel = np.arange(6, dtype="f4").reshape(2, 3)
    values = {"d/w": kernel, "d/w/adam_m": -kernel, "e/w": kernel, "e/w_slot_v": 2 * kernel, "e/w_slot_vr": kernel[0]}
    path = tf_raw_write(str(tmp_path / "c"), values)
    assert set(bridge.open(path)) == set(values) and set(bridge.open(path, optimizer=False)) == {"d/w", "e/w"}
    ruled = bridge.open(path, rules=bridge.Rules([bridge.Rule("{layer}/w", "{layer}/kernel", transpose=[1, 0])]))
    assert_same(ruled["d/kernel/adam_m"].read(), -kernel.T)
    assert_same(ruled["e/kernel_slot_v"].read(), 2 * kernel.T)
    assert_same(ruled["e/w_slot_vr"].read(), kernel[0])
    whole = bridge.open(corpus / "tf1-mtf-t5-shard-missing")
    slots = {name for name in whole if "_slot_" in name}
    assert slots and set(bridge.open(whole, optimizer=False)) == set(whole) - slots


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_moving_averages_continue_both_ways(library, tmp_path):
    root, path = trained(library.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.8), tmp_path, library)
    state = new_state(optax.adam(0.01, eps=1e-7))
    like = {"state": state, "ema_params": state.params}

    def assert_twenty_steps_agree(run):
        state, average = run["state"], run["ema_params"]
        for _ in range(20):
            state, _ = train_jax(state, 1)
            average = optax.incremental_update(state.params, average, 0.2)
        train_tf(*root.values(), 20)
        root["optimizer"].finalize_variable_values(root["model"].trainable_variables)
        np.testing.assert_allclose(Net().apply({"params": average}, X), root["model"](X), atol=1e-4)

    run = bridge.jax.load(path, like=like, rules=bridge.suggest(path, like))
    assert_twenty_steps_agree(run)
    bridge.jax.save(tmp_path / "jax", run)
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", root))
    assert_twenty_steps_agree(run)


def test_moving_averages_can_be_the_weights(tmp_path):
    root, path = trained(keras.optimizers.Adam(0.1, use_ema=True), tmp_path)
    state, model = new_state(optax.adam(1)), root["model"]
    plain, rules = np.array(model(X)), bridge.suggest(path, state, ema=True)
    root["optimizer"].finalize_variable_values(model.trainable_variables)
    averaged = bridge.jax.load(path, like=state, rules=bridge.Rules.from_toml(rules.to_toml()))
    np.testing.assert_allclose(Net().apply({"params": averaged.params}, X), model(X), atol=1e-5)
    assert averaged.step == 5 and not np.allclose(plain, model(X), atol=1e-2)

    bridge.jax.save(source := str(tmp_path / "jax"), {"params": state.params, "ema_params": averaged.params})
    fresh, file, out = keras_net(keras), str(tmp_path / "rules.toml"), str(tmp_path / "out")
    like = tf_write(tmp_path / "like", model=fresh)
    assert main(["map", source, "--like", like, "--ema", "-o", file]) == 0
    assert main(["convert", source, out, "--like", like, "--rules", file]) == 0
    tf.train.Checkpoint(model=fresh).read(out).assert_consumed()
    np.testing.assert_allclose(fresh(X), model(X), atol=1e-5)
    with pytest.raises(bridge.RuleError, match="has no moving average"):
        bridge.suggest(like, source, ema=True)


def test_tf1_averages_can_be_the_weights(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        update = v1.train.GradientDescentOptimizer(0.5).minimize(loss := tf1_net())
        ema = v1.train.ExponentialMovingAverage(0.9)
        average = ema.apply(v1.trainable_variables())
        session.run(v1.global_variables_initializer())
        session.run(update), session.run(average)
        path = v1.train.Saver().save(session, str(tmp_path / "c"))
        v1.train.Saver(ema.variables_to_restore()).restore(session, path)
        want = session.run(loss)
    like = {"params": new_state(optax.sgd(1)).params}
    params = bridge.jax.load(path, like=like, rules=bridge.suggest(path, like, ema=True))
    np.testing.assert_allclose(((Net().apply(params, X) - Y) ** 2).mean(), want, atol=1e-6)


def test_an_average_that_may_be_debiased_is_a_question(tmp_path):
    _, path = trained(keras.optimizers.SGD(use_ema=True), tmp_path)
    params = new_state(optax.sgd(1)).params
    (question,) = bridge.suggest(
        path, {"params": params, "ema": optax.ema(0.99).init(params)}, optimizer=True
    ).undecided
    assert "debias" in question.why and question.candidates == ("ema/ema",)


def test_a_slot_settles_a_question_about_the_whole_optimizer(tmp_path):
    _, path = trained(keras.optimizers.Lion(), tmp_path)
    state, question = new_state(optax.lion(1)), bridge.Rules(undecided=[{"from": "optimizer", "why": "they differ"}])
    rules = bridge.Rules.from_toml(bridge.suggest(path, state).to_toml() + question.to_toml())
    assert bridge.jax.load(path, like=state, rules=rules).step == 5
    with pytest.raises(bridge.RuleError, match="they differ"):
        bridge.open(path, rules=question)


def test_slots_that_two_optimizers_share_are_assumed_once_their_label_is_lost(tmp_path):
    _, path = trained(keras.optimizers.Lion(), tmp_path)
    bridge.convert(path, tmp_path / "flat", to="safetensors")
    assert not bridge.suggest(path, new_state(optax.lion(1))).assumed
    assert "taken for sgd" in bridge.suggest(tmp_path / "flat", new_state(optax.sgd(1, 0.9))).assumed[0]


def test_an_optimizer_with_no_slots_keeps_its_own_step(tmp_path):
    root = {"model": keras_net(keras), "adam": keras.optimizers.Adam(), "sgd": keras.optimizers.SGD()}
    for optimizer, layer, steps in zip((root["adam"], root["sgd"]), root["model"].layers, (3, 30)):
        optimizer.build(layer.trainable_variables)
        optimizer.iterations.assign(steps)
    state = new_state(optax.multi_transform({"a": optax.adam(1), "b": optax.sgd(falling)}, LABELS))
    path = tf_write(tmp_path / "c", **root)
    state = bridge.jax.load(path, like=state, rules=bridge.suggest(path, state))
    branches = state.opt_state.inner_states
    assert (branches["a"].inner_state[0].count, branches["b"].inner_state[1].count) == (3, 30)
    bridge.jax.save(tmp_path / "jax", train_jax(state, 2)[0])
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", root))
    assert (root["adam"].iterations.numpy(), root["sgd"].iterations.numpy()) == (5, 32)


def test_several_tf1_adams_are_a_question_that_rules_answer(tmp_path):
    shapes = {"w": (4, 4), "b": (4,)}
    names = [
        (f"{layer}/{w}{slot}", s) for layer in LABELS for w, s in shapes.items() for slot in ("", "/Adam", "/Adam_1")
    ]
    values = {name: np.ones(shape, "f4") for name, shape in names}
    for ending, steps in (("", 20), ("_1", 4)):
        values |= {f"beta{n}_power{ending}": np.float32(beta ** (steps + 1)) for n, beta in ((1, 0.9), (2, 0.999))}
    path, state = (
        tf_raw_write(tmp_path / "c", values),
        new_state(optax.multi_transform(dict.fromkeys("ab", optax.adam(1)), LABELS)),
    )
    assert "several of TF1's Adams" in bridge.suggest(path, state).undecided[0].why
    given = [
        bridge.Rule(
            [f"beta1_power{end}", f"beta2_power{end}"],
            f"opt_state/inner_states/{label}/inner_state/0/count",
            count_from_powers=[0.9, 0.999],
        )
        for end, label in (("", "a"), ("_1", "b"))
    ]
    state = bridge.jax.load(path, like=state, rules=bridge.suggest(path, state, rules=bridge.Rules(given)))
    assert [state.opt_state.inner_states[label].inner_state[0].count for label in "ab"] == [20, 4]


@pytest.mark.parametrize(
    "make, tx, guess",
    [
        (
            lambda o: o.SGD(0.05, 0.9),
            optax.chain(optax.scale(-0.05), optax.trace(0.9), optax.clip(9)),
            "after the trace",
        ),
        (
            lambda o: o.SGD(0.05, 0.9),
            optax.named_chain(("a", optax.scale(-0.05)), ("b", optax.trace(0.9))),
            "the trace",
        ),
        (
            lambda o: o.RMSprop(momentum=0.9),
            optax.chain(optax.scale_by_rms(), optax.trace(0.9), optax.scale(-1)),
            "order",
        ),
        (lambda o: o.Lamb(), optax.adam(1), "Lamb"),
    ],
)
def test_what_a_chain_does_not_show_is_assumed(make, tx, guess, tmp_path):
    _, path = trained(make(keras.optimizers), tmp_path)
    assert any(guess in entry for entry in bridge.suggest(path, new_state(tx)).assumed)
