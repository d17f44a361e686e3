"""A training check moves the counts to other times of a run, and rules keep to the span that agreed."""

import keras
import numpy as np
import optax
import pytest
import tf_keras

import bridge
from tests.frameworks import jax, tf, tf_write
from tests.migration.test_training_state import BATCHES, Twins, adafactor, proved

SCHEDULES = keras.optimizers.schedules


def falling_twice():
    return SCHEDULES.PiecewiseConstantDecay([32_000, 48_000], [1e-2, 1e-3, 1e-4])


def falling(*boundaries):
    return optax.piecewise_constant_schedule(1e-2, dict.fromkeys(boundaries, 0.1))


def test_a_schedule_that_parts_later_fails():
    schedule = SCHEDULES.CosineDecay(0.0, 100, warmup_target=0.01, warmup_steps=20)

    def port(decay_steps):
        tx = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, 20, decay_steps), eps=1e-7)
        return Twins(keras.optimizers.Adam(schedule), tx).traces()

    assert "that far" not in str(proved(*port(120)).notes)
    old, new = port(100)  # Optax counts the warm-up in, and Keras does not
    with pytest.warns(bridge.BridgeWarning, match="differs at update 30,"):
        assert not bridge.suggest(old, like=new, probes=False).check.ok


@pytest.mark.parametrize(
    "make, rate, last",
    [
        (falling_twice, falling(32_000, 64_000), 48_001),
        (lambda: SCHEDULES.PiecewiseConstantDecay([1_500_000], [1e-2, 1e-3]), 1e-2, 1_500_001),
        (lambda: SCHEDULES.CosineDecayRestarts(1e-2, 5000, t_mul=1.0), optax.cosine_decay_schedule(1e-2, 5000), 5000),
    ],
    ids=["another boundary", "no boundary", "no restart"],
)
def test_a_difference_at_a_number_in_either_step_fails_however_far_off_that_is(make, rate, last):
    old, new = Twins(keras.optimizers.Adam(make()), optax.adam(rate, eps=1e-7)).traces()
    with pytest.warns(bridge.BridgeWarning, match=f"They agree up to update {last:,}"):
        assert not bridge.suggest(old, like=new, probes=False).check.ok


@pytest.mark.parametrize(
    "make, rate",
    [
        (falling_twice, falling(32_000, 48_000)),
        (
            lambda: SCHEDULES.CosineDecay(0.0, 275_000, warmup_target=1e-3, warmup_steps=25_000),
            optax.warmup_cosine_decay_schedule(0, 1e-3, 25_000, 300_000),
        ),
    ],
    ids=["boundaries", "a long warm-up"],
)
def test_the_libraries_own_schedules_agree(make, rate):
    rules = proved(*Twins(keras.optimizers.Adam(make()), optax.adam(rate, eps=1e-7)).traces())
    assert not rules.trains_alike


def test_a_port_without_a_warm_up_that_is_over_refuses_a_checkpoint_from_it(tmp_path):
    schedule = SCHEDULES.PolynomialDecay(0.0, 1000, 0.01)
    twins = Twins(keras.optimizers.Adam(schedule), optax.adam(0.01, eps=1e-7))
    early = tf_write(tmp_path / "early", **twins.root)
    twins.root["optimizer"].iterations.assign(2000)
    rules = proved(*twins.traces())
    assert bridge.jax.load(tf_write(tmp_path / "late", **twins.root), like=twins.like, rules=rules).step == 2000
    with pytest.raises(bridge.RuleError, match="train alike where optimizer/_iterations is 1,000 or more"):
        bridge.jax.load(early, like=twins.like, rules=rules)


def test_schedules_may_part_once_one_has_ended():
    class EndlessCosine(SCHEDULES.LearningRateSchedule):
        def __call__(self, step):
            return 0.005 * (1 + tf.cos(np.pi * tf.cast(step, "float32") / 5000))

    tx = optax.adam(optax.cosine_decay_schedule(0.01, 5000), eps=1e-7)
    rules = proved(*Twins(keras.optimizers.Adam(EndlessCosine()), tx).traces())
    assert 5000 <= rules.trains_alike["optimizer/_iterations"][1] + 1 < 5100


def test_rules_refuse_a_checkpoint_past_the_step_at_which_adafactors_rates_part(tmp_path):
    twins = Twins(keras.optimizers.Adafactor(0.01), adafactor(0.01))
    rules = bridge.Rules.from_toml(proved(*twins.traces()).to_toml())
    assert "caps its rate at 1 / sqrt(step)" in rules.notes[0]
    twins.root["optimizer"].iterations.assign(9000)
    assert bridge.jax.load(tf_write(tmp_path / "early", **twins.root), like=twins.like, rules=rules).step == 9000
    twins.root["optimizer"].iterations.assign(40_000)
    late = tf_write(tmp_path / "late", **twins.root)
    with pytest.raises(bridge.RuleError, match="train alike where optimizer/_iterations is 0 to 10,0"):
        bridge.jax.load(late, like=twins.like, rules=rules)
    assert bridge.jax.load(late, like=twins.like, rules=rules, optimizer=False).step == 0
    bridge.jax.save(tmp_path / "jax", bridge.jax.load(late, like=twins.like, rules=rules.accept()))
    with pytest.raises(bridge.RuleError, match="train alike where"):
        bridge.tf.restore(tmp_path / "jax", twins.root, rules=rules.inverse())


def test_covered_names_only_the_later_steps_that_were_taken():
    def tried(optimizer, tx):
        old, new = Twins(optimizer, tx).traces()
        return bridge.suggest(old, like=new, probes=False).check.training.covered[0]

    assert "up to update 10,0" in tried(keras.optimizers.Adafactor(0.01), adafactor(0.01))
    schedule = SCHEDULES.PiecewiseConstantDecay([20], [0.1, 0.01])
    assert "later" not in tried(keras.optimizers.SGD(schedule, 0.9), optax.sgd(lambda step: 0.1, 0.9))


def test_rules_refuse_a_checkpoint_whose_rate_a_callback_has_lowered(tmp_path):
    twins = Twins(keras.optimizers.Adam(0.01), optax.adam(0.01, eps=1e-7))
    rules = proved(*twins.traces())
    twins.root["optimizer"].learning_rate.assign(0.001)
    later = tf_write(tmp_path / "later", **twins.root)
    with pytest.raises(bridge.RuleError, match=r"optimizer/_learning_rate is 0\.01, and in .* it is 0\.001"):
        bridge.jax.load(later, like=twins.like, rules=rules)
    report = bridge.convert(later, tmp_path / "out", rules=rules.accept())
    assert "in this checkpoint, optimizer/_learning_rate is 0.001" in report.notes[-1]


def test_so_do_rules_that_rescale_momentum_by_it_and_rules_that_were_accepted_before(tmp_path):
    twins = Twins(keras.optimizers.SGD(0.1, 0.9), optax.sgd(0.1, 0.9))
    old, new = twins.traces()
    rules = bridge.suggest(old, like=new, rules=bridge.Rules().accept(), probes=False)
    twins.root["optimizer"].learning_rate.assign(0.01)
    with pytest.raises(bridge.RuleError, match=r"optimizer/_learning_rate is 0\.1, and in .* it is 0\.01"):
        bridge.jax.load(tf_write(tmp_path / "later", **twins.root), like=twins.like, rules=rules)


def test_a_file_that_does_not_hold_the_checked_rate_is_not_taken_to_have_it(tmp_path):
    twins = Twins(tf_keras.optimizers.Adam(0.01), optax.adam(0.01, eps=1e-7), tf_keras)
    rules = proved(*twins.traces())
    twins.model.save(tmp_path / "m.keras")
    with pytest.raises(bridge.RuleError, match="does not hold it"):
        bridge.jax.load(tmp_path / "m.keras", like=twins.like, rules=rules)
    twins.assert_go_on_alike(bridge.jax.load(tmp_path / "m.keras", like=twins.like, rules=rules.accept()))


def test_a_stored_rate_that_a_schedule_sets_may_change(tmp_path):
    schedule = tf_keras.optimizers.schedules.PiecewiseConstantDecay([500], [1e-2, 1e-3])
    twins = Twins(tf_keras.optimizers.Adam(schedule), optax.adam(falling(500), eps=1e-7), tf_keras)
    rules = proved(*twins.traces())
    twins.root["optimizer"].iterations.assign(600)
    twins.train_tf(BATCHES)
    twins.assert_go_on_alike(bridge.jax.load(tf_write(tmp_path / "later", **twins.root), like=twins.like, rules=rules))


def test_rules_refuse_a_new_optimizer_where_only_one_schedule_follows_the_loops_step(tmp_path):
    def make_step(model):
        optimizer, step = keras.optimizers.Adam(), tf.Variable(0)
        model.compile(optimizer, "mse")

        def train(batch):
            optimizer.learning_rate.assign(1e-5 * tf.cast(tf.minimum(step.assign_add(1), 1000), "float32"))
            model.train_step(batch)

        return {"model": model, "optimizer": optimizer, "step": step}, train

    tx = optax.adam(lambda count: 1e-5 * jax.numpy.minimum(count + 1, 1000), eps=1e-7)
    twins = Twins(None, tx, make_step=make_step)
    rules = proved(*twins.traces())
    twins.train_tf(BATCHES)
    twins.assert_go_on_alike(bridge.jax.load(tf_write(tmp_path / "on", **twins.root), like=twins.like, rules=rules))
    twins.root["optimizer"].iterations.assign(0)
    with pytest.raises(bridge.RuleError, match=r"train alike where \S+ - \S+ is 0, and in"):
        bridge.jax.load(tf_write(tmp_path / "anew", **twins.root), like=twins.like, rules=rules)
