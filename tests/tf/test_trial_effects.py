"""The trial call that a save or a restore makes leaves no mark."""

import functools
import itertools
import random
import threading

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import tf
from tests.tf.test_own_code import OUTSIDE, SPEC, X, in_a_function, in_a_layer, in_a_subclass

LAST = None


@pytest.mark.filterwarnings("ignore:.*looks like it has unbuilt state")
@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_a_trial_leaves_the_model_as_it_was(library, tmp_path):
    class Busy(library.Model):
        def __init__(self):
            super().__init__()
            self.score, self.later = library.layers.Dense(2), library.layers.Dense(2)
            self.calls, self.seen, self.last, self.factor, self.uses_later = 0, [], {}, 2.0, False

        @tf.function(autograph=False)
        def scaled(self, x):
            return x * self.factor

        def call(self, x):
            self.calls += 1 + (random.random() + np.random.random() > 2)
            self.seen.append(x)
            self.last["x"] = self.output_of_last_call = x
            self.add_loss(tf.reduce_sum(x))
            return self.later(x) if self.uses_later else self.score(self.scaled(x))

    def state():
        return model.calls, len(model.seen), id(model.last["x"]), len(model.weights), [float(n) for n in model.losses]

    (model := Busy())(X)
    for model.uses_later in (False, True):
        before, traces = state(), model.scaled._function_cache.values()
        seeded = random.getstate(), np.random.get_state()[2]
        bridge.tf.save(tmp_path / "saved", model, overwrite=True)
        bridge.tf.restore(tmp_path / "saved", model)
        assert (random.getstate(), np.random.get_state()[2]) == seeded
        assert (state(), model.scaled._function_cache.values()) == (before, traces)
    assert not model.later.built
    np.testing.assert_allclose(model(X), X @ model.later.kernel.numpy(), rtol=1e-5)
    assert len(model.weights) == 4
    tf.train.Checkpoint(model=model).write(str(tmp_path / "stock"))


def test_a_function_is_left_to_make_its_variables_and_to_take_its_values_at_its_first_call(tmp_path):
    class Lazy(tf.Module):
        def __init__(self):
            self.b, self.w, self.factor = tf.Variable(1.0), None, 2.0

        @tf.function(input_signature=[SPEC], autograph=False)
        def __call__(self, x):
            x = self.scaled(x)
            if self.w is None:
                self.w = tf.Variable(3.0)
            return x * self.w

        @tf.function(autograph=False)
        def scaled(self, x):
            return x * self.factor

    bridge.tf.save(tmp_path / "saved", model := Lazy())
    assert model.w is None
    model.factor = 5.0
    np.testing.assert_array_equal(model(X), 15 * X)


def test_a_training_loop_traces_once_unless_the_statistic_changes(tmp_path):
    calls = itertools.count()
    settings = {"middle": 2.5}

    def prepare(x):
        next(calls)
        return x - settings["middle"]

    model = in_a_layer(keras, prepare)
    before = next(calls)
    for step in range(3):
        bridge.tf.save(tmp_path / "run", model, step=step)
    assert next(calls) == before + 2
    settings["middle"] = 3.5
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "run", model)
    bridge.tf.save(tmp_path / "run", model, step=3)
    bridge.tf.restore(tmp_path / "run", model)


def test_no_cache_keeps_a_symbolic_tensor(tmp_path):
    class Helper:
        shared = None

        def __init__(self):
            self.own, self.by_size = None, {}

        @functools.cached_property
        def once(self):
            return tf.range(3.0)

        def total(self):
            if self.own is None:
                self.own = tf.range(3.0)
            if Helper.shared is None:
                Helper.shared = tf.range(3.0)
            return self.own + self.shared + self.once + self.by_size.setdefault(3, tf.range(3.0))

    def prepare(x):
        global LAST
        nonlocal in_a_cell
        LAST = x
        in_a_cell = tf.range(3.0) if in_a_cell is None else in_a_cell
        return x + helper.total() + remembered(3.0) + in_a_cell

    helper, in_a_cell, remembered = Helper(), None, functools.cache(lambda size: tf.range(size))
    bridge.tf.save(tmp_path / "saved", model := in_a_function([SPEC], prepare))
    bridge.tf.restore(tmp_path / "saved", model)
    assert LAST is None
    np.testing.assert_array_equal(prepare(X), X + 6 * np.arange(3))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_noise_and_a_warm_up_are_no_statistics_and_do_not_move(make, tmp_path):
    class Schedule:
        def __init__(self):
            self.generator, self.calls = make(0), 0

        def __call__(self, x):
            self.calls += 1
            return (x + self.generator.random()) * (self.calls / 10)

    model = in_a_subclass(keras, schedule := Schedule())
    undisturbed = make(0)
    for step in range(2):
        bridge.tf.save(tmp_path / "run", model, step=step)
        model(X)
        bridge.tf.restore(tmp_path / "run", model)
    calls = schedule.calls
    bridge.tf.restore(tmp_path / "run", model)
    assert schedule.calls == calls
    assert schedule.generator.random() == [undisturbed.random() for _ in range(calls + 1)][-1]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_what_another_thread_does_meanwhile_is_kept(library, tmp_path):
    in_the_trial, done, drawn = threading.Event(), threading.Event(), []

    def prepare(x):
        if not tf.executing_eagerly() and model:
            in_the_trial.set()
            done.wait()
        return x

    def act():
        in_the_trial.wait()
        model.stop_training, model._frames = True, 1
        model.replay.append(7)
        drawn.extend([np.random.random(), random.random()])
        done.set()

    model = None
    model = in_a_subclass(library, prepare)
    model.stop_training, model._frames, model.replay = False, 0, []
    (actor := threading.Thread(target=act, daemon=True)).start()
    bridge.tf.save(tmp_path / "saved", model)
    assert done.is_set()
    actor.join()
    assert (model.stop_training, model._frames, list(model.replay)) == (True, 1, [7])
    assert not {np.random.random(), random.random()} & set(drawn)


def test_keras_draws_no_seed_from_a_seeded_run(tmp_path):
    def sampled(x):
        return x + tf_keras.backend.random_normal(tf.shape(x)) + keras.initializers.RandomNormal()((3,))

    model = in_a_subclass(tf_keras, sampled)
    seeded = random.getstate(), np.random.get_state()[2], np.random.randint
    bridge.tf.save(tmp_path / "saved", model)
    assert (random.getstate(), np.random.get_state()[2], np.random.randint) == seeded


def test_a_method_is_traced_once_and_gets_no_more_wrappers(tmp_path):
    calls = itertools.count()

    class Scorer(tf.Module):
        @tf.function
        def __call__(self, x):
            next(calls)
            return x * self.w

    (model := Scorer()).w = tf.Variable(2.0)
    wrapped = model.__call__.python_function.__wrapped__
    for step in range(3):
        bridge.tf.save(tmp_path / "run", model, step=step)
    assert next(calls) == 1
    assert model.__call__.python_function.__wrapped__ is wrapped
    np.testing.assert_array_equal(model(X), 2 * X)


def test_a_save_is_traced_again_once_a_cache_is_filled(tmp_path):
    class Lazy(tf_keras.Model):
        @functools.cached_property
        def centre(self):
            return tf.constant([1.0, 2, 3]) * 2

        def call(self, x):
            return self.score(x - self.centre)

    (model := Lazy()).score = tf_keras.layers.Dense(2)
    model(X)
    del vars(model)["centre"]
    for step in range(2):
        bridge.tf.save(tmp_path / "run", model, step=step)
        bridge.tf.restore(tmp_path / "run", model)
        np.testing.assert_array_equal(model(X), model.score(X - [2, 4, 6]))
