"""Statistics that only a live model's Python code has, as a trial call finds them."""

from functools import partial
from types import FunctionType, SimpleNamespace

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import tf

X = np.float32([[1, 2, 4], [3, 5, 0]])
SPEC = tf.TensorSpec((None, 3))
OUTSIDE = "outside its variables"
AVG = 0.0
SETTINGS = {"temperature": 0.7, "eps": 1e-6, "max_depth": 2, "mean": [0.485, 0.456, 0.406], "rows": X}


def less_the_global(x):
    return x - AVG


def less_the_entry(means, dataset, x):
    return x - means[dataset]


class Centre(tf.Module):
    def __init__(self, value):
        super().__init__()
        self._values = (value, 1.5, 2.0)

    @tf.Module.with_name_scope
    def __call__(self, x):
        return (x - self._values) / 255


def by_settings(value):
    settings = SimpleNamespace(middle=value, unused=7.25)
    return lambda x: x - settings.middle


def from_data(value):
    rows = X * value
    return lambda x: x - rows.mean()


# The ways in which code may have a statistic, which is 2.5 or 3.5.
WAYS = {
    "literal": lambda v: {2.5: lambda x: x - 2.5, 3.5: lambda x: x - 3.5}[v],
    "list": lambda v: {2.5: lambda x: x - [2.5, 1.0, 7.0], 3.5: lambda x: x - [1.0, 2.5, 7.0]}[v],
    "integer": lambda v: {2.5: lambda x: x / 255, 3.5: lambda x: x / 256}[v],
    "global": lambda v: FunctionType(less_the_global.__code__, {"AVG": v}),
    "settings": by_settings,
    "module": Centre,
    "default": lambda v: lambda x, middle=v: x - middle,
    "partial": lambda v: partial(lambda x, middle: x - middle, middle=v),
    "function": lambda v: tf.function(lambda x: x - v, autograph=False),
    "branch": lambda v: lambda x: tf.cond(x[0, 0] > 0, lambda: x - v, lambda: x),
    "data": from_data,
    "by key": lambda v: partial(less_the_entry, {"a": 2.5, "b": 3.5}, {2.5: "a", 3.5: "b"}[v]),
}


def in_a_layer(library, prepare):
    class Prepare(library.layers.Layer):
        def call(self, x):
            return tf.tanh(prepare(x))

        def compute_output_shape(self, shape):
            return shape

    return library.Sequential([library.Input((3,)), Prepare(), library.layers.Dense(2, name="score")])


def in_a_subclass(library, prepare):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.score = library.layers.Dense(2)

        def call(self, x):
            return self.score(prepare(x))

    (model := Net())(X)
    return model


def in_a_function(signature, prepare):
    class Scorer(tf.Module):
        def __init__(self):
            self.w = tf.Variable(tf.random.normal((3,)))

        @tf.function(input_signature=signature, autograph=False)
        def __call__(self, x):
            return prepare(x) * self.w

    return Scorer()


def in_a_plain_call(prepare):
    class Plain(tf.Module):
        def __init__(self):
            self.w = tf.Variable(tf.random.normal((3,)))

        def __call__(self, x):
            return prepare(x) * self.w

    return Plain()


def overriding(base, decorate, prepare):
    class Derived(type(base)):
        @decorate
        def __call__(self, x):
            return prepare(x) * self.w

    return Derived()


def in_a_wrapped_model(prepare):
    found = in_a_function([SPEC], lambda x: tf.tile(found.model(x)[:, :1], [1, 3]))
    found.model = in_a_layer(keras, prepare)
    return found


def beside_a_function(prepare):
    model = in_a_layer(keras, prepare)
    model.of_bytes = tf.function(lambda x: model(x / 255), [SPEC], autograph=False)
    return model


def needing_a_shape(prepare):
    return in_a_function(None, lambda x: tf.reshape(prepare(x), [-1, int(x.shape[1])]))


HOLDERS = {
    "layer": partial(in_a_layer, keras),
    "tf-keras layer": partial(in_a_layer, tf_keras),
    "subclass": partial(in_a_subclass, keras),
    "tf-keras subclass": partial(in_a_subclass, tf_keras),
    "function": partial(in_a_function, [SPEC]),
    "no signature": partial(in_a_function, None),
    "wrapped model": in_a_wrapped_model,
    "beside a function": beside_a_function,
    "needs a shape": needing_a_shape,
    "plain call": in_a_plain_call,
    "over a plain call": partial(overriding, in_a_plain_call(abs), partial(tf.function, autograph=False)),
    "over a function": partial(overriding, in_a_function([SPEC], abs), lambda method: method),
}
NOT_TRACED = ("needs a shape", "plain call", "over a function")


def exported(model, path):
    if isinstance(model, keras.Model):
        model.export(str(path), verbose=False)
    elif hasattr(model.__call__, "input_signature") and model.__call__.input_signature:
        tf.saved_model.save(model, str(path))
    else:
        tf.saved_model.save(model, str(path), tf.function(lambda x: model(x), [SPEC], autograph=False))
    return path


def served(path):
    return next(iter(tf.saved_model.load(str(path)).signatures["serving_default"](tf.constant(X)).values()))


@pytest.mark.parametrize(
    ("holder", "way"),
    [(holder, way) for holder in HOLDERS for way in WAYS if holder in ("function", "needs a shape") or way == "global"],
)
def test_a_statistic_in_code_must_be_the_checkpoints(holder, way, tmp_path):
    def model(value):
        return HOLDERS[holder](WAYS[way](value))

    source = model(2.5)
    bridge.tf.save(saved := tmp_path / "saved", source)
    export, other = exported(source, tmp_path / "export"), exported(model(3.5), tmp_path / "other")
    cannot_be_shown = holder in NOT_TRACED and way == "data"  # which is an error too
    for path in (saved,) if cannot_be_shown else (saved, export):
        bridge.tf.restore(path, same := model(2.5))
        np.testing.assert_array_equal(same(X), source(X))
        bridge.tf.restore(path, same)
    for path in (saved, export):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, unlike := model(3.5))
        unlike(X)
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, unlike)
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.convert(saved, tmp_path / "refused", like=other)
    if not cannot_be_shown:
        bridge.convert(saved, tmp_path / "new", like=exported(model(2.5), tmp_path / "same"))
        np.testing.assert_allclose(served(tmp_path / "new"), source(X), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("holder", [holder for holder in HOLDERS if holder not in NOT_TRACED])
def test_neither_side_may_lack_it(holder, tmp_path):
    makers = [partial(HOLDERS[holder], prepare) for prepare in (lambda x: x - 2.5, lambda x: x)]
    for name, (make, make_other) in {"has": makers, "lacks": makers[::-1]}.items():
        bridge.tf.save(tmp_path / name, make())
        for path in (tmp_path / name, exported(make(), tmp_path / f"{name}.export")):
            with pytest.raises(bridge.MismatchError, match=r"has an offset of -2\.5 that"):
                bridge.tf.restore(path, make_other())


MEAN, VARIANCE = np.float32([1, 2, 3]), np.float32([4, 9, 16])
MISUSES = {
    "no root": lambda x: (x - MEAN) / VARIANCE,
    "times": lambda x: (x - MEAN) * VARIANCE,
    "in another order": lambda x: x / VARIANCE - MEAN,
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_nor_apply_it_in_another_way(misuse, tmp_path):
    def standardized(x):
        return (x - MEAN) / (tf.sqrt(VARIANCE) if misuse == "no root" else VARIANCE)

    bridge.tf.save(tmp_path / "saved", source := in_a_subclass(keras, standardized))
    for path in (tmp_path / "saved", exported(source, tmp_path / "export")):
        bridge.tf.restore(path, in_a_subclass(keras, standardized))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, in_a_subclass(keras, MISUSES[misuse]))


DERIVED = {
    "a library's mean": lambda x: keras.applications.resnet50.preprocess_input(x) / SETTINGS["temperature"],
    "in Python": lambda x: tf.sin(x * 2 * np.pi) * (1 - SETTINGS["eps"]) * np.exp(SETTINGS["temperature"]),
    "a depth": lambda x: sum(tf.nn.gelu(x) for _ in range(SETTINGS["max_depth"])),
}


@pytest.mark.parametrize("holder", ["layer", "function"])
@pytest.mark.parametrize("case", DERIVED)
def test_constants_that_code_works_out_are_its_exports(holder, case, tmp_path):
    source, same = (HOLDERS[holder](DERIVED[case]) for _ in range(2))
    bridge.tf.restore(exported(source, tmp_path / "export"), same)
    np.testing.assert_array_equal(same(X), source(X))


def test_a_model_takes_its_own_save_whatever_it_was_called_with(tmp_path):
    class Sampler(tf.Module):
        w = None

        @tf.function(autograph=False)
        def __call__(self, x, temperature=1.5, training=False):
            return (x * 1.25 if training else x) * self.w / temperature

    model = Sampler()
    model.w = tf.Variable([1.0, 2, 3])
    bridge.tf.save(tmp_path / "saved", model)
    model.w.assign([0.0, 0, 0])
    model(X, 0.7, training=True)
    bridge.tf.restore(tmp_path / "saved", model)
    assert model.w.numpy().tolist() == [1, 2, 3]


def test_a_served_function_may_update_its_variables(tmp_path):
    def model(mean):
        def prepare(x):
            found.budget.assign_sub(1.0)
            return x - mean

        found = in_a_function([SPEC], prepare)
        found.budget = tf.Variable(9.0)
        return found

    export = exported(model(2.5), tmp_path / "export")
    bridge.tf.restore(export, same := model(2.5))
    assert same.budget.numpy() == 9
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(export, model(3.5))


def autoencoder(mean):
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])

        def encode(self, x):
            return self.encoder(x - mean)

    return Autoencoder()


def predictor(mean):
    class Predictor(tf.Module):
        def predict(self, x):
            return (x - mean) * self.w

    (model := Predictor()).w = tf.Variable([1.0, 2, 3])
    return model


def generator(half):
    class Painter(tf.Module):
        def generate(self, z):
            return tf.tanh(z * self.w) * self.half + self.half

    (model := Painter()).w, model.half = tf.Variable([1.0, 2, 3]), half
    return model


def with_numpy(mean):
    return in_a_subclass(keras, lambda x: tf.reshape(tf.numpy_function(lambda a: a - mean, [x], tf.float32), (-1, 3)))


def table_of(words):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, [1.0, 2.0]), 0.0)


def looking_up(make, value):
    holder = SimpleNamespace(tables={"ids": make(["1", "2"] if value == 2.5 else ["2", "1"])})
    return in_a_subclass(keras, lambda x: tf.cast(holder.tables["ids"].lookup(tf.as_string(x, precision=0)), "float32"))


def lookup_layer(words):
    return SimpleNamespace(lookup=keras.layers.StringLookup(vocabulary=words))


def normalizing(mean):
    (norm := keras.layers.Normalization()).adapt(X + mean)
    return in_a_subclass(keras, norm)


def in_a_lambda(value):
    table = table_of(["a", "b"] if value == 2.5 else ["b", "a"])
    lookup = keras.layers.Lambda(lambda words: table.lookup(words), output_shape=(3,))
    return keras.Sequential([keras.Input((3,), dtype="string"), lookup, keras.layers.Dense(2)])


def with_a_vocabulary(holder, value):
    ids = {token: at for at, token in enumerate("abc" if value == 2.5 else "bac")}
    return holder(lambda x: np.float32([[ids[token] for token in x]]) if isinstance(x, str) else x)


def exchanging(value):
    means = {"age": value, "fare": 6 - value}
    return in_a_plain_call(lambda x: (x - means["age"]) / means["fare"])


def in_another_class(value):
    class Old(tf.Module):
        def __call__(self, x):
            return (x - [103, 116, 123]) * self.w

    class New(Old):
        def __call__(self, x):
            return (x - [128, 128, 128]) * self.w

    (model := Old() if value == 2.5 else New()).w = tf.Variable(1.0)
    return model


def partly_served(mean):
    module = tf.Module()
    module.model = in_a_subclass(keras, lambda x: x - mean)
    module.head = tf.function(lambda x: module.model.score(x), [SPEC], autograph=False)
    return module


UNTRACED_OR_UNTRACKED = {
    "partly served": partly_served,
    "dict of ids": partial(with_a_vocabulary, in_a_plain_call),
    "dict beside a trace": partial(with_a_vocabulary, partial(in_a_subclass, keras)),
    "exchanged": exchanging,
    "another class": in_another_class,
    "encode": autoencoder,
    "predict": predictor,
    "generate": generator,
    "numpy_function": with_numpy,
    "table": partial(looking_up, table_of),
    "lookup layer": partial(looking_up, lookup_layer),
    "adapted layer": normalizing,
    "table in a Lambda": in_a_lambda,
}


@pytest.mark.parametrize("case", UNTRACED_OR_UNTRACKED)
def test_so_must_what_no_trace_shows_and_what_tf_does_not_track(case, tmp_path):
    model = UNTRACED_OR_UNTRACKED[case]
    bridge.tf.save(tmp_path / "saved", model(2.5))
    bridge.tf.restore(tmp_path / "saved", model(2.5))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "saved", model(3.5))


@pytest.mark.parametrize("options", [{"partial": True}, {"include": "student", "names": "paths"}], ids=str)
def test_another_model_in_the_checkpoint_does_not_answer_for_it(options, tmp_path):
    def model(mean):
        return in_a_subclass(keras, lambda x: x - mean)

    bridge.tf.save(tmp_path / "both", tf.train.Checkpoint(student=(student := model(2.5)), teacher=model(3.5)))
    bridge.tf.restore(tmp_path / "both", tf.train.Checkpoint(student=(same := model(2.5))), **options)
    np.testing.assert_array_equal(same(X), student(X))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "both", tf.train.Checkpoint(student=model(3.5)), **options)


def test_the_length_of_the_first_input_is_no_statistic(tmp_path):
    class Pooled(keras.Model):
        def call(self, x):
            return self.score(tf.reduce_sum(x, 1) / x.shape[1])

    source, target = Pooled(), Pooled()
    for model, length in ((source, 8), (target, 5)):
        model.score = keras.layers.Dense(2)
        model(np.ones((2, length, 3), np.float32))
    bridge.tf.save(tmp_path / "saved", source)
    bridge.tf.restore(tmp_path / "saved", target)
    np.testing.assert_array_equal(target(X[None]), source(X[None]))


def test_what_only_training_uses_may_differ(tmp_path):
    class Jitter(keras.layers.Layer):
        def __init__(self, strength):
            super().__init__()
            self.strength = strength

        def call(self, x, training=False):
            return x + tf.random.normal(tf.shape(x)) * self.strength if training else x

    def agent(strength):
        found = tf.Module()
        found.model = keras.Sequential([keras.Input((3,)), Jitter(strength), keras.layers.Dense(2)])

        @tf.function(autograph=False)
        def blend():
            found.model.weights[0].assign(found.model.weights[0] * strength)

        found.blend = blend
        return found

    bridge.tf.save(tmp_path / "saved", source := agent(0.25))
    bridge.tf.restore(tmp_path / "saved", target := agent(0.75))
    np.testing.assert_array_equal(target.model(X), source.model(X))
