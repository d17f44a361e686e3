"""Values that a live model computes with, and that neither its checkpoint nor a trace of its call holds."""

from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import tf
from tests.tf.test_own_code import HOLDERS, NOT_TRACED, OUTSIDE, X, exported, in_a_plain_call, in_a_subclass


def built(kind):
    model = kind()
    model.score = keras.layers.Dense(2)
    model(X)
    return model


def by_a_flag(value):
    class Net(keras.Model):
        def call(self, x, denorm=False):
            return self.score(x) * value if denorm else self.score(x / 2)

    return built(Net)


def by_a_literal(value):
    class Net(keras.Model):
        def call(self, x, **kwargs):
            return self.finish(self.score(x)) if kwargs.get("mode") == "serve" else self.score(x)

        finish = staticmethod((lambda y: y * 2.5) if value == 2.5 else (lambda y: y * 3.5))

    return built(Net)


def by_the_input(value):
    level = {2.5: 255, 3.5: 256}[value]
    return in_a_subclass(keras, lambda x: tf.cast(x, "float32") / level if x.dtype == "uint8" else x)


def by_a_key(value):
    units = {"plain": 1.5, "metres": value}

    class Net(keras.Model):
        def call(self, x, unit="plain"):
            return self.score(x) * units[unit]

    return built(Net)


def in_a_function(value):
    class Scorer(tf.Module):
        @tf.function(autograph=False)
        def __call__(self, x, denorm=False):
            return x * self.w * value if denorm else x * self.w

    (model := Scorer()).w = tf.Variable([1.0, 2, 3])
    return model


def at_evaluation(value):
    class Scorer(tf.Module):
        @tf.function(autograph=False)
        def __call__(self, x, training=True):
            return x * self.w if training else x * self.w * value

    (model := Scorer()).w = tf.Variable([1.0, 2, 3])
    model(X, training=False)
    return model


@pytest.mark.parametrize("model", [at_evaluation, by_a_flag, by_a_literal, by_the_input, by_a_key, in_a_function])
def test_a_number_in_another_branch_must_be_the_checkpoints(model, tmp_path):
    bridge.tf.save(tmp_path / "saved", source := model(2.5))
    bridge.tf.restore(tmp_path / "saved", same := model(2.5))
    np.testing.assert_array_equal(same(X), source(X))
    with pytest.raises(bridge.MismatchError, match="in a branch") as refusal:
        bridge.tf.restore(tmp_path / "saved", model(3.5))
    bridge.tf.restore(tmp_path / "saved", model(3.5), exclude=str(refusal.value).split("exclude='")[1].split("'")[0])


@pytest.mark.parametrize("other", [2.0, None])
def test_whether_the_trace_has_the_other_value_by_chance_or_there_is_none(other, tmp_path):
    bridge.tf.save(tmp_path / "saved", by_a_flag(2.5))
    with pytest.raises(bridge.MismatchError, match=r"value=2\.5 in a branch"):
        bridge.tf.restore(tmp_path / "saved", by_a_flag(other))


def test_what_only_training_or_a_loss_uses_may_differ(tmp_path):
    def model(jitter, kl):
        class Net(keras.Model):
            def call(self, x, training=False, raw=False):
                if training:
                    x = x + tf.random.normal(tf.shape(x)) * jitter
                self.add_loss(kl * tf.reduce_mean(x))
                return self.score(x) if raw else tf.tanh(self.score(x))

        return built(Net)

    bridge.tf.save(tmp_path / "saved", source := model(0.15, 0.25))
    bridge.tf.restore(tmp_path / "saved", target := model(0.35, 0.45))
    np.testing.assert_array_equal(target(X), source(X))


def test_likewise_in_a_plain_call_with_sonnets_flag(tmp_path):
    def model(p):
        class Plain(tf.Module):
            def __call__(self, x, is_training=False):
                return (tf.nn.dropout(x, p) if is_training else x) * self.w

        (found := Plain()).w = tf.Variable(tf.random.normal((3,)))
        return found

    bridge.tf.save(tmp_path / "saved", source := model(0.15))
    bridge.tf.restore(tmp_path / "saved", target := model(0.35))
    np.testing.assert_array_equal(target(X), source(X))


@pytest.mark.parametrize("holder", NOT_TRACED)
@pytest.mark.parametrize("step", [lambda x: x - 2.5, lambda x: 2.5 * x, lambda x: tf.divide(x, 255)], ids="-*/")
def test_neither_side_may_lack_a_step_of_code_that_is_not_traced(holder, step, tmp_path):
    makers = [partial(HOLDERS[holder], prepare) for prepare in (step, lambda x: x)]
    for name, (make, make_other) in {"has": makers, "lacks": makers[::-1]}.items():
        bridge.tf.save(tmp_path / name, make())
        for path in (tmp_path / name, exported(make(), tmp_path / f"{name}.export")):
            bridge.tf.restore(path, make())
            with pytest.raises(bridge.MismatchError, match=r"has an? \w+ of \S+ that"):
                bridge.tf.restore(path, make_other())


@pytest.mark.parametrize(
    ("fewer", "more"),
    [
        (lambda x: x / 255.0, lambda x: x / 255.0 * 2 - 1),
        (lambda x: x / 255.0, lambda x: (x / 255.0 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (lambda x: x, lambda x: tf.clip_by_value(x, -2.5, 2.5)),
        (lambda x: x, lambda x: tf.image.convert_image_dtype(tf.cast(x, "uint8"), "float32")),
        (lambda x: x, lambda x: keras.applications.mobilenet_v2.preprocess_input(x)),
    ],
    ids=["signed", "standardized", "clipped", "converted", "by a library"],
)
def test_nor_one_after_a_step_that_both_have_or_in_a_library(fewer, more, tmp_path):
    bridge.tf.save(tmp_path / "fewer", in_a_plain_call(fewer))
    bridge.tf.save(tmp_path / "more", in_a_plain_call(more))
    bridge.tf.restore(tmp_path / "more", in_a_plain_call(more))
    exported(in_a_plain_call(fewer), tmp_path / "export")
    exported(in_a_plain_call(more), tmp_path / "of more")
    for name, other in (("fewer", more), ("export", more), ("more", fewer), ("of more", fewer)):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(tmp_path / name, in_a_plain_call(other))


def test_code_may_reach_any_number_of_objects(tmp_path):
    def model(mean):
        columns = [SimpleNamespace(inner=SimpleNamespace(middle=mean if at == 12_000 else 1.5)) for at in range(12_001)]
        return in_a_plain_call(lambda x: x - columns[-1].inner.middle)

    bridge.tf.save(tmp_path / "saved", model(2.5))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "saved", model(3.5))


def test_a_registry_that_loads_its_entries_is_left_alone(tmp_path):
    class Registry(dict):
        def __getitem__(self, *key):
            raise AssertionError("an entry was loaded")

        items = values = get = __getitem__

    registry = Registry(a=1, b=2)
    bridge.tf.save(tmp_path / "saved", source := in_a_plain_call(lambda x: x * len(registry)))
    bridge.tf.restore(tmp_path / "saved", target := in_a_plain_call(lambda x: x * len(registry)))
    np.testing.assert_array_equal(target(X), source(X))


def less(variable):
    return lambda x: x - variable


@pytest.mark.parametrize("holder", ["layer", "tf-keras subclass", "function", "plain call"])
def test_a_variable_that_the_root_does_not_track_must_have_the_values_that_it_had(holder, tmp_path):
    source = HOLDERS[holder](less(level := tf.Variable(1.5, name="level")))
    bridge.tf.save(tmp_path / "early", source)
    level.assign(2.5)
    bridge.tf.save(tmp_path / "saved", source)
    target = HOLDERS[holder](less(other := tf.Variable(1.5, name="level")))
    with pytest.raises(bridge.MismatchError, match=r"level .* its root does not track it"):
        bridge.tf.restore(tmp_path / "saved", target)
    bridge.tf.restore(tmp_path / "saved", target, exclude="level/static-*")
    other.assign(2.5)
    bridge.tf.restore(tmp_path / "saved", target)
    np.testing.assert_array_equal(target(X), source(X))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_backbone_outside_the_model_is_restored_with_it_or_before_it(library, tmp_path):
    def models():
        backbone = library.Sequential([library.Input((3,)), library.layers.Dense(3, name="features")])
        return {"backbone": backbone, "head": in_a_subclass(library, backbone)}

    source, apart, together = models(), models(), models()
    for name, root in {**source, "both": source}.items():
        bridge.tf.save(tmp_path / name, root)
    with pytest.raises(bridge.MismatchError, match="does not track it"):
        bridge.tf.restore(tmp_path / "head", apart["head"])
    for name, model in apart.items():
        bridge.tf.restore(tmp_path / name, model)
    bridge.tf.restore(tmp_path / "both", together)
    for restored in (apart, together):
        np.testing.assert_array_equal(restored["head"](X), source["head"](X))


def test_so_must_a_mutable_table_and_the_order_of_two_variables(tmp_path):
    def with_a_table(ids):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        table.insert(tf.constant(ids, tf.int64), [1.0, 2.0])
        return HOLDERS["function"](lambda x: table.lookup(tf.cast(x, tf.int64)))

    def with_two(ids):
        first, second = (tf.Variable(float(value), name=f"of_{'ab'[value - 1]}") for value in ids)
        return HOLDERS["function"](lambda x: (x - first) / second)

    for model in (with_a_table, with_two):
        bridge.tf.save(tmp_path / model.__name__, model([1, 2]))
        bridge.tf.restore(tmp_path / model.__name__, model([1, 2]))
        with pytest.raises(bridge.MismatchError, match="does not track it"):
            bridge.tf.restore(tmp_path / model.__name__, model([2, 1]))


def test_a_teacher_that_only_a_loss_uses_and_a_generator_are_no_part_of_it(tmp_path):
    def model():
        teacher = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
        generator = tf.random.Generator.from_non_deterministic_state()

        class Net(keras.Model):
            def call(self, x):
                self.add_loss(tf.reduce_mean(teacher(x)))
                return self.score(x) + generator.normal((2,)) + keras.random.normal((2,))

        return built(Net)

    bridge.tf.save(tmp_path / "saved", source := model())
    bridge.tf.restore(tmp_path / "saved", target := model())
    np.testing.assert_array_equal(target.score.kernel, source.score.kernel)


def test_mirrored_and_autocast_variables_are_the_roots_own(tmp_path):
    def model():
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            inner = tf_keras.layers.Dense(3, dtype="mixed_bfloat16")
            found = in_a_subclass(tf_keras, lambda x: tf.cast(inner(x), "float32"))
            found.inner = inner
        return found

    bridge.tf.save(tmp_path / "saved", source := model())
    bridge.tf.restore(tmp_path / "saved", target := model())
    np.testing.assert_array_equal(target(X), source(X))


def named(name, text, value):
    """A function in which `value` has that name, as in `x - alpha`."""
    return eval(f"lambda x: {text.format(name)}", {name: value, "tf": tf})


@pytest.mark.parametrize("text", ["x - {}", "{} * tf.tanh(x)"])
@pytest.mark.parametrize(
    "name", ["alpha", "class_weight", "decay", "rate", "batch_mean", "reward_scale", "noise_floor", "step_size"]
)
def test_what_is_applied_at_inference_counts_though_its_name_may_tell_of_training(name, text, tmp_path):
    def model(value):
        return in_a_plain_call(named(name, text, value))

    bridge.tf.save(tmp_path / "saved", source := model(2.5))
    for path in (tmp_path / "saved", exported(source, tmp_path / "export")):
        bridge.tf.restore(path, same := model(2.5))
        np.testing.assert_array_equal(same(X), source(X))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, model(3.5))
