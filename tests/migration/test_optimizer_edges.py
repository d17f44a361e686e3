"""Optimizer state crosses rightly or stops, and a converted run is what stock Orbax expects."""

import keras
import numpy as np
import optax
import pytest
import tf_keras
from flax import nnx

import bridge
from tests.frameworks import jax, orbax_restore, tf, tf_raw_write, tf_write
from tests.migration.test_optimizers import trained
from tests.migration.test_training import X, Y, keras_net, new_state, train_tf
from tests.support import assert_same


def through_text(rules):
    assert bridge.Rules.from_toml(rules.to_toml()) == rules
    return bridge.Rules.from_toml(rules.to_toml())


def test_momentum_is_scaled_by_the_rate_of_the_checkpoint_that_is_loaded(tmp_path):
    root, path = trained(keras.optimizers.SGD(0.1, 0.9), tmp_path)
    state, optimizer = new_state(optax.sgd(0.01, 0.9)), root["optimizer"]
    rules = through_text(bridge.suggest(path, state))
    optimizer.learning_rate.assign(0.01)
    later = tf_write(tmp_path / "later", **root)
    state = bridge.jax.load(later, like=state, rules=rules)
    np.testing.assert_allclose(state.opt_state[0].trace["stem"]["kernel"], optimizer.momentums[0] / -0.01, rtol=1e-5)
    with pytest.raises(bridge.RuleError, match="divided by optimizer/_learning_rate, which is not in"):
        bridge.open(later, exclude="optimizer/_learning_rate", rules=rules)
    bridge.jax.save(tmp_path / "jax", state)
    with pytest.raises(bridge.RuleError, match="for the learning rate 0.1, and .* is 0.01"):
        bridge.tf.restore(tmp_path / "jax", root, rules=rules.inverse())


def test_momentum_goes_back_only_beside_the_rate_that_it_was_scaled_for(tmp_path):
    _, path = trained(keras.optimizers.SGD(0.1, 0.9), tmp_path)
    rules = bridge.suggest(path, new_state(optax.sgd(0.1, 0.9)))
    state = bridge.jax.load(path, like=new_state(optax.sgd(0.1, 0.9)), rules=rules)
    bridge.jax.save(tmp_path / "jax", state)
    tree = bridge.jax.load(path)
    back = bridge.jax.load(tmp_path / "jax", like=tree, rules=rules.inverse())
    jax.tree.map(lambda got, want: np.testing.assert_allclose(got, want, 1e-6), back, tree)
    with pytest.raises(bridge.RuleError, match="no value for optimizer/_learning_rate"):
        bridge.jax.load(tmp_path / "jax", like=jax.eval_shape(lambda: tree), rules=rules.inverse())
    scheduled, _ = trained(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.5, 9), 0.9), tmp_path)
    with pytest.raises(bridge.RuleError, match="no value for optimizer/_learning_rate"):
        bridge.tf.restore(tmp_path / "jax", scheduled, rules=rules.inverse())
    bridge.convert(tmp_path / "jax", tmp_path / "alone", rules=rules.inverse())
    assert bridge.open(tmp_path / "alone")["optimizer/_learning_rate"].read() == np.float32(0.1)


def test_a_schedules_rate_holds_for_one_step(tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    root, _ = trained(keras.optimizers.SGD(schedule, 0.9), tmp_path)
    rules = through_text(bridge.suggest(root, new_state(optax.sgd(0.1, 0.9))))
    assert "decay_rate=0.5" in str(rules.notes)
    train_tf(*root.values(), 1)
    with pytest.raises(bridge.RuleError, match="at step 5, and .* is at step 6"):
        bridge.open(tf_write(tmp_path / "later", **root), rules=rules.accept())


def test_a_schedule_that_only_optax_has_drifts_too(tmp_path):
    _, path = trained(keras.optimizers.SGD(0.1, 0.9), tmp_path)
    assert "training drifts" in bridge.suggest(path, new_state(optax.sgd(lambda step: 0.1, 0.9))).assumed[0]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf-keras"])
def test_adam_leaves_a_mixed_precision_file(library, tmp_path):
    model, state = keras_net(library), new_state(optax.adam(1))
    model.compile(library.mixed_precision.LossScaleOptimizer(library.optimizers.Adam()), "mse")
    for _ in range(3):
        model.train_on_batch(X, Y)
    inner = model.optimizer.inner_optimizer
    paths = [str(tmp_path / "m.h5"), str(tmp_path / "m.keras")]
    for path in paths:
        model.save(path)
    for path in (*paths, tf_write(tmp_path / "c", model=model, optimizer=model.optimizer)):
        loaded = bridge.jax.load(path, like=state, rules=bridge.suggest(path, state))
        assert loaded.step == loaded.opt_state[0].count == inner.iterations.numpy() > 0
        assert_same(loaded.opt_state[0].nu["head"]["kernel"], inner._velocities[2].numpy())


def test_the_step_crosses_with_no_slots(tmp_path):
    root, path = trained(keras.optimizers.SGD(0.1), tmp_path)
    state = new_state(optax.sgd(0.1))
    assert bridge.jax.load(path, like=state, rules=bridge.suggest(path, state)).step == 5
    bare = {"params": state.params, "step": 0}
    assert bridge.jax.load(path, like=bare, rules=bridge.suggest(path, bare))["step"] == 5
    bridge.jax.save(tmp_path / "jax", state.replace(step=9))
    root["global_step"] = tf.Variable(0)
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", root))
    assert root["optimizer"].iterations.numpy() == root["global_step"].numpy() == 9


def test_a_schedules_count_crosses_whatever_its_state_is_called(tmp_path):
    root, path = trained(keras.optimizers.SGD(0.1), tmp_path)
    state = new_state(optax.sgd(lambda step: 0.1))
    like = (state.params, state.opt_state)
    assert bridge.jax.load(path, like=like, rules=bridge.suggest(path, like))[1][1].count == 5
    bridge.jax.save(tmp_path / "jax", like)
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", root))
    assert root["optimizer"].iterations.numpy() == 0


def test_a_loops_step_is_not_its_optimizers(tmp_path):
    root, _ = trained(keras.optimizers.Adam(), tmp_path)
    root["global_step"], state = tf.Variable(5), new_state(optax.adam(1))
    rules = bridge.suggest(root, state)
    root["global_step"].assign(105)
    state = bridge.jax.load(tf_write(tmp_path / "later", **root), like=state, rules=rules)
    assert (state.step, state.opt_state[0].count) == (105, 5)
    bridge.jax.save(tmp_path / "jax", state.replace(step=200))
    bridge.tf.restore(tmp_path / "jax", root, rules=bridge.suggest(tmp_path / "jax", root))
    assert (root["global_step"].numpy(), root["optimizer"].iterations.numpy()) == (200, 5)


def test_the_step_stays_out_of_an_adam_that_starts_afresh():
    state = new_state(optax.adam(1))
    source = {"params": jax.tree.map(np.asarray, state.params), "global_step": np.int64(7)}
    with pytest.warns(bridge.BridgeWarning, match="keeps its own"):
        loaded = bridge.jax.load(source, like=state, rules=bridge.suggest(source, state))
    assert (loaded.step, loaded.opt_state[0].count) == (7, 0)


def test_slots_with_no_place_are_a_question_and_settings_are_noted(tmp_path):
    optimizer = keras.optimizers.SGD(0.1, 0.9, nesterov=True, weight_decay=0.05, global_clipnorm=0.5)
    root, _ = trained(optimizer, tmp_path)
    rules = bridge.suggest(root, new_state(optax.sgd(0.1)))
    assert [question.source for question in rules.undecided] == ["optimizer/momentum"]
    for setting in ("momentum = 0.9", "nesterov = True", "weight_decay = 0.05", "global_clipnorm = 0.5"):
        assert setting in str(rules.notes)


@pytest.mark.parametrize("momentum", [0.9, None])
def test_a_layer_that_is_frozen_on_one_side_is_an_assumption(momentum):
    root = {"model": keras_net(keras), "optimizer": keras.optimizers.SGD(0.1, momentum or 0.0)}
    root["model"].get_layer("stem").trainable = False
    train_tf(*root.values(), 1)
    sgd = optax.sgd(0.1, momentum)
    (guess,) = bridge.suggest(root, new_state(sgd)).assumed
    assert "stem" in guess and "head" not in guess and "frozen" in guess
    both = optax.multi_transform({"on": sgd, "off": optax.set_to_zero()}, {"stem": "off", "head": "on"})
    assert not bridge.suggest(root, new_state(both)).assumed


def test_a_count_of_batches_is_not_taken_for_a_count_of_updates(tmp_path):
    _, path = trained(keras.optimizers.Adam(gradient_accumulation_steps=4), tmp_path)
    rules = bridge.suggest(path, new_state(optax.MultiSteps(optax.adam(1), 4)))
    assert any(entry.source == "optimizer/_iterations" and "batches" in entry.why for entry in rules.undecided)


def test_a_tf1_run_that_has_outlasted_its_beta_powers(tmp_path):
    weight = np.ones((4, 4), "f4")

    def run(step):
        powers = {"beta1_power": np.float32(0.9 ** (step + 1)), "beta2_power": np.float32(0.999 ** (step + 1))}
        values = {"d/kernel": weight, "d/kernel/Adam": weight, "d/kernel/Adam_1": weight, "global_step": np.int64(step)}
        return tf_raw_write(str(tmp_path / str(step)), values | powers)

    params = {"d": {"kernel": weight}}
    like = {"params": params, "opt_state": optax.adam(1).init(params), "step": 0}
    early, late = bridge.suggest(run(5000), like), bridge.suggest(path := run(200_000), like)
    assert not early.assumed and any("not the true one" in guess for guess in late.assumed)
    with pytest.raises(bridge.RuleError, match="too long for these powers"):
        bridge.open(path, rules=early)
    loaded = bridge.jax.load(path, like=like, rules=through_text(late.accept()))
    assert loaded["step"] == 200_000 and loaded["opt_state"][0].count > 87_000


class NnxNet(nnx.Module):
    def __init__(self):
        self.stem, self.head = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 4, rngs=nnx.Rngs(1))


def nnx_state(tx):
    model = NnxNet()
    return {"model": nnx.state(model), "optimizer": nnx.state(nnx.Optimizer(model, tx, wrt=nnx.Param))}


@pytest.mark.parametrize("make", [new_state, nnx_state, lambda tx: {"state": new_state(tx), "batch_stats": {}}])
def test_stock_orbax_restores_what_rules_alone_convert(make, tmp_path):
    root, _ = trained(keras.optimizers.Adam(), tmp_path)
    state = make(optax.chain(optax.clip(1), optax.adamw(1)))
    through_text(bridge.suggest(root, state)).save(rules := tmp_path / "rules.toml")
    tf.train.Checkpoint(**root).save(str(tmp_path / "run/ckpt"))
    bridge.convert(tmp_path / "run", tmp_path / "out", rules=rules)
    want = bridge.jax.load(tmp_path / "run", like=state, rules=rules)
    jax.tree.map(np.testing.assert_array_equal, orbax_restore(tmp_path / "out", state), want)
