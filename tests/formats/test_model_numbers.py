"""Means of one element, short vocabularies and other small constants, in every form that a model has."""

from contextlib import nullcontext
from itertools import product

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats import exported_models
from tests.frameworks import tf

AMOUNTS = np.float32([[1, 2], [3, 5], [0, 9]])
SAMPLES = {"float32": AMOUNTS, "int32": np.int32([[0, 1], [2, 1]]), "string": np.array([["cat", "eel"]], object)}
OUTSIDE = "outside its variables"


def custom(library, compute, **options):
    class Custom(library.layers.Layer):
        def __init__(self):
            super().__init__()
            if "animals" in options:
                self.lookup = library.layers.StringLookup(vocabulary=options["animals"])

        def call(self, x):
            return self.lookup(x) if "animals" in options else compute(x, **options)

        def get_config(self):
            return super().get_config() | options

    return Custom()


def network(library, before=None, between=None, after=None, dtype="float32"):
    layers = library.layers
    steps = [before, layers.Embedding(8, 2, name="rows") if dtype != "float32" else None]
    steps += [layers.Dense(3, activation="gelu", name="hidden"), between, layers.Dense(2, name="score"), after]
    x = given = library.Input((2,), dtype=dtype)
    for step in filter(None, steps):
        x = step(x)
    return library.Model(given, x)


def centred(x, mean, std):
    return (x - mean) / (std + 1e-7)


def in_range(x, min_value, max_value):
    return (x - np.float32(min_value)) / np.subtract(max_value, min_value, dtype="f4")


def capped(x, cap):
    return tf.minimum(x, cap)


def by_name(x, means):
    return x - np.float32([means["a"], means["b"]])


def by_column(k, scales):
    return lambda x: k.layers.Concatenate()([x[:, at : at + 1] / scale for at, scale in enumerate(scales)])


def whitened(x, variance):
    return x / np.sqrt(np.float32(variance))


def picked(x, order):
    return tf.gather(tf.constant(list(order)), x)


def restored(x, mean, std):
    return x * std + mean


def two_clipped(k, bound):
    return lambda x: k.layers.Concatenate()([k.ops.clip(x, 0.0, 5.0), k.ops.clip(x, 0.0, bound) if bound else x])


def two_scales(k, first, second):
    return lambda x: k.layers.Concatenate()([k.layers.Rescaling(first)(x), k.layers.Rescaling(second)(x)])


# A model by its library and a value, then the source's value and another.
MODELS = {
    "scale": (lambda k, v: network(k, k.layers.Rescaling(v)), 0.5, 2.0),
    "no offset": (lambda k, v: network(k, k.layers.Rescaling(1 / 255, v)), 1.0, 0.0),
    "none in the target": (lambda k, v: network(k, v and k.layers.Rescaling(v)), 0.25, None),
    "as in a formula": (lambda k, v: network(k, v and k.layers.Rescaling(v)), 0.5, None),
    "wired as in a formula": (lambda k, v: network(k, v and (lambda x: x * v)), None, 0.5),
    "ReLU's cap": (lambda k, v: network(k, k.layers.ReLU(v)), 6.0, 2.5),
    "another cap": (lambda k, v: network(k, k.layers.ReLU(v)), 2.5, 3.5),
    "twice": (lambda k, v: network(k, k.Sequential([k.layers.Rescaling(1 / 255) for _ in range(v)])), 1, 2),
    "between": (lambda k, v: network(k, between=v and k.layers.Rescaling(v)), 0.25, None),
    "none in the source": (lambda k, v: network(k, v and k.layers.Rescaling(v)), None, 0.25),
    "no normalization": (lambda k, v: network(k, v and k.layers.Normalization(mean=v, variance=[4, 9])), [1, 2], None),
    "exchanged": (lambda k, v: network(k, two_scales(k, *v)), (3.0, 5.0), (5.0, 3.0)),
    "wired": (lambda k, v: network(k, lambda x: (x - v) / 4), 3.0, -3.0),
    "zeros": (lambda k, v: network(k, lambda x: x - np.float32(v)), [1, 2], [0, 0]),
    "of the outputs": (lambda k, v: network(k, after=lambda x: x * 10.0 + v), 100.0, 200.0),
    "option": (lambda k, v: network(k, between=custom(k, centred, mean=1.5, std=v)), 0.2, 0.3),
    "range": (lambda k, v: network(k, custom(k, in_range, min_value=1.0, max_value=v)), 7.0, 9.0),
    "root": (lambda k, v: network(k, custom(k, whitened, variance=v)), [4.0, 9.0], [4.0, 16.0]),
    "words": (lambda k, v: network(k, custom(k, None, animals=v), dtype="string"), ["cat", "eel"], ["eel", "cat"]),
    "ids": (lambda k, v: network(k, custom(k, picked, order=v), dtype="int32"), [2, 0, 1], [1, 0, 2]),
    "columns exchanged": (lambda k, v: network(k, by_column(k, v)), (10.0, 5.0), (5.0, 10.0)),
    "only one clips": (lambda k, v: network(k, v and (lambda x: k.ops.clip(x, -v, v))), 3.0, None),
    "only one shifts ids": (lambda k, v: network(k, v and (lambda x: x + v), dtype="int32"), None, 1),
    "shifted first": (lambda k, v: network(k, lambda x: (x - 0.5) / 4 if v else x / 4 - 0.5), True, False),
    "slice": (lambda k, v: network(k, lambda x: x[:, v : v + 1]), 0, 1),
    "stride": (lambda k, v: network(k, lambda x: k.layers.Concatenate()([x, x])[:, slice(*v)]), (2,), (0, 4, 2)),
    "reversed": (lambda k, v: network(k, lambda x: x[..., ::v]), -1, 1),
    "one of two clips": (lambda k, v: network(k, two_clipped(k, v)), 5.0, None),
    "beside a list": (lambda k, v: network(k, lambda x: x - np.float32([2, 3]), after=lambda x: x * v), 2.0, 1.0),
    "default": (lambda k, v: network(k, after=custom(k, restored, mean=v, std=8.5)), 8.5, 0.0),
    "left at 1": (lambda k, v: network(k, between=custom(k, lambda x, warmth: x / warmth, warmth=v)), 0.1, 1.0),
    "range of 1": (lambda k, v: network(k, custom(k, lambda x, span: x / span, span=v)), 255.0, 1.0),
    "mean for std": (lambda k, v: network(k, after=custom(k, restored, mean=v, std=14 - v)), 8.5, 5.5),
    "cap": (lambda k, v: network(k, lambda x: (keras.ops if k is keras else tf).minimum(x, v)), 5.5, 7.5),
    "option of any name": (lambda k, v: network(k, custom(k, capped, cap=v)), 5.5, 7.5),
    "as in a loss": (lambda k, v: network(k, custom(k, lambda x, alpha: x - alpha, alpha=v)), 2.5, 3.5),
    "as in a run": (lambda k, v: network(k, custom(k, lambda x, batch_mean: x - batch_mean, batch_mean=v)), 2.5, 3.5),
    "integer": (lambda k, v: network(k, custom(k, lambda x, divisor: x / divisor, divisor=v)), 255, 4095),
    "dict": (lambda k, v: network(k, custom(k, by_name, means={"a": 1.5, "b": v})), 2.5, 3.5),
    "lists": (lambda k, v: network(k, custom(k, in_range, min_value=[1.0, 2.0], max_value=v)), [7.0, 9.0], [9.0, 9.0]),
    "years": (lambda k, v: network(k, custom(k, in_range, min_value=1921, max_value=v)), 2011, 2012),
    "closure": (lambda k, v: network(k, k.layers.Lambda(lambda x: x - v, output_shape=(2,))), 2.5, 3.5),
    "salt": (lambda k, v: network(k, k.layers.Hashing(8, salt=v, mask_value=""), dtype="string"), 1, 2),
}


def files_of(model, folder):
    folder.mkdir()
    for name in ("m.keras", "m.h5"):
        model.save(str(folder / name))
    (model.export if isinstance(model, keras.Model) else model.save)(str(folder / "export"))
    return [folder / name for name in ("m.keras", "m.h5", "export")]


def served(path, x):
    return next(iter(tf.saved_model.load(str(path)).signatures["serving_default"](tf.constant(x)).values()))


@pytest.mark.parametrize(
    ("library", "case"),
    [*product(["keras3"], MODELS), *product(["tf_keras"], ["columns exchanged", "cap", "closure", "words", "slice"])],
)
def test_any_form_takes_the_weights_of_any_other_if_it_has_the_same_numbers(library, case, tmp_path):
    library = {"keras3": keras, "tf_keras": tf_keras}[library]
    make, value, other = MODELS[case]
    model = make(library, value)
    sources = [*files_of(model, tmp_path / "source"), tmp_path / "saved", tmp_path / "again.npz"]
    bridge.tf.save(tmp_path / "saved", model)
    bridge.convert(tmp_path / "source/export", tmp_path / "again.npz")
    x = SAMPLES[tf.as_dtype(model.input.dtype).name]

    same = make(library, value)
    templates = files_of(same, tmp_path / "same")
    for source, template in product(sources, templates):
        bridge.convert(source, tmp_path / f"{source.name}.{template.name}", like=template)
    for source in sources:
        bridge.tf.restore(source, same)
        np.testing.assert_allclose(served(tmp_path / f"{source.name}.export", x), model(x), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(same(x), model(x))

    unlike = make(library, other)
    templates = files_of(unlike, tmp_path / "unlike")
    loaded = tf.saved_model.load(str(templates[-1]))
    for source in sources:
        for template in templates:
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.convert(source, tmp_path / template.name, like=template)
        for live in (unlike, loaded):
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.tf.restore(source, live)


def test_the_error_names_the_layer_the_values_and_the_way_out(tmp_path):
    def model(scale):
        return network(keras, scale and keras.layers.Rescaling(scale, name="pixels"))

    source, other, plain = model(0.5), model(0.25), model(None)
    source.save(path := tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match=r"pixels +the target has a factor of 0\.25 where .* of 0\.5,"):
        bridge.tf.restore(path, other, partial=True)
    bridge.tf.restore(path, other, exclude="pixels/static-*")
    other.save(tmp_path / "other.keras")
    assert [name for name, _ in bridge.diff(path, tmp_path / "other.keras").differences] == ["pixels"]
    with pytest.raises(bridge.MismatchError, match=r"exclude='pixels/static-\*'"):
        bridge.tf.restore(path, plain)
    assert bridge.tf.restore(path, plain, partial=True).unused == ("pixels/static-number",)
    np.testing.assert_array_equal(plain(AMOUNTS / 2), source(AMOUNTS))
    head = keras.Model(x := keras.Input((3,)), keras.layers.Dense(2, name="score")(x))
    bridge.tf.restore(path, head, include="score")
    np.testing.assert_array_equal(head.weights[0], source.get_layer("score").kernel)


def test_to_let_one_layer_differ_does_not_let_another(tmp_path):
    def model(*scales):
        layers = [keras.layers.Rescaling(scale, name=name) for name, scale in scales]
        return keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1, name="score")])

    source = model(("pixels", 0.25), ("gain", 3.0))
    source.save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match="gain"):
        bridge.tf.restore(tmp_path / "m.keras", model(), exclude="pixels/static-*")
    target = model(("gain", 3.0))
    bridge.tf.restore(tmp_path / "m.keras", target, exclude="pixels/static-*")
    np.testing.assert_allclose(target(AMOUNTS * 0.25), source(AMOUNTS), rtol=1e-6)
    bridge.convert(tmp_path / "m.keras", tmp_path / "store", exclude="pixels/static-*")
    for path, exclude in {tmp_path / "m.keras": ["pixels/static-*"], tmp_path / "store": []}.items():
        for name in ("pixels", "renamed"):
            bridge.tf.restore(path, model((name, 0.5), ("gain", 3.0)), exclude=exclude)
            more = model((name, 0.5), ("gain", 3.0), ("extra", 7.0))
            with pytest.raises(bridge.MismatchError, match="extra +the target has a factor of 7 that"):
                bridge.tf.restore(path, more, exclude=exclude)
            bridge.tf.restore(path, more, exclude=[*exclude, "extra/static-*"])


def module(compute, value):
    found = tf.Module()
    found.w = tf.Variable(tf.random.normal((3,)))
    found.serve = tf.function(lambda x: compute(x, found.w, value), [tf.TensorSpec((3,))], autograph=False)
    return found


FUNCTIONS = {
    "mean": (lambda x, w, v: (x - v) * w, 3.5, 4.5),
    "mean of one element": (lambda x, w, v: (x - tf.constant([v])) * w, 3.5, 0.0),
    "variance": (lambda x, w, v: x / tf.sqrt(v) * w, 4.0, 9.0),
    "only in the source": (lambda x, w, v: (x if v is None else x - v) * w, [1.0, 2.0, 3.0], None),
    "temperature": (lambda x, w, v: tf.tanh(x * w / v) * w, 2.0, 3.0),
    "exchanged": (lambda x, w, v: ((x - v[0]) * w + (x - v[1])) * w, (1.0, 2.0), (2.0, 1.0)),
    "bounds": (lambda x, w, v: tf.clip_by_value(x, 0.0, v) * w, 6.0, 7.0),
    "ids": (lambda x, w, v: tf.gather(w, tf.gather(v, tf.cast(x, "int32"))), [2, 0, 1], [1, 0]),
    "one token at a time": (lambda x, w, v: tf.where(tf.cast(x, "int32") == v, w, x), 10, 20),
    "each column": (lambda x, w, v: tf.stack([x[at] / v[at] for at in range(3)]) * w, (5.0, 9.0, 9.0), (5.0, 5.0, 9.0)),
    "first token": (lambda x, w, v: x * tf.gather(w, tf.fill(tf.shape(x), v)), 1, 2),
    "which column": (lambda x, w, v: x[v] * w, 0, 2),
    "long table": (lambda x, w, v: x * w * tf.reduce_sum(w[0] * np.float32([*range(400), v])), 1, 2),
}


@pytest.mark.parametrize("case", FUNCTIONS)
def test_so_must_the_constants_in_a_modules_function(case, tmp_path):
    compute, value, other = FUNCTIONS[case]
    source, same, unlike = (module(compute, given) for given in (value, value, other))
    tf.saved_model.save(source, str(tmp_path / "source"))
    bridge.tf.restore(tmp_path / "source", same)
    np.testing.assert_array_equal(same.serve([0.0, 1, 2]), source.serve([0.0, 1, 2]))
    unlike.serve.get_concrete_function()
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "source", unlike)
    for name, template in {"same": same, "unlike": unlike}.items():
        tf.saved_model.save(template, str(tmp_path / name))
    bridge.convert(tmp_path / "source", tmp_path / "store")
    bridge.convert(tmp_path / "store", tmp_path / "new", like=tmp_path / "same")
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.convert(tmp_path / "store", tmp_path / "refused", like=tmp_path / "unlike")
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "store", tf.saved_model.load(str(tmp_path / "unlike")))
    assert dict(bridge.diff(tmp_path / "source", tmp_path / "unlike").differences).keys() - {"w"}


@pytest.mark.parametrize("held", [lambda f: f, lambda f: [f], lambda f: {"scores": f}], ids=["alone", "list", "dict"])
def test_a_function_counts_wherever_a_module_holds_it(held, tmp_path):
    def model(mean):
        def reconstruction_loss(x):
            return (x - mean) * found.w

        found = module(lambda x, w, _: x * w, None)
        found.heads = held(tf.function(reconstruction_loss, [tf.TensorSpec((3,))]))
        return found

    source = model(2.5)
    tf.saved_model.save(source, str(tmp_path / "export"))
    bridge.tf.save(tmp_path / "saved", source)
    for name, mean in {"same": 2.5, "unlike": 3.5}.items():
        tf.saved_model.save(model(mean), str(tmp_path / name))
    for path in (tmp_path / "export", tmp_path / "saved"):
        for same in (model(2.5), tf.saved_model.load(str(tmp_path / "same"))):
            bridge.tf.restore(path, same)
            np.testing.assert_array_equal(same.w, source.w)
        for unlike in (model(3.5), tf.saved_model.load(str(tmp_path / "unlike"))):
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.tf.restore(path, unlike)
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.convert(path, tmp_path / "refused", like=tmp_path / "unlike")


def test_exports_may_differ_in_how_they_were_trained(tmp_path):
    def model(rate):
        layers = [keras.layers.Dense(3, activity_regularizer=keras.regularizers.L2(0.1 + rate), name="hidden")]
        layers += [keras.layers.Dropout(given) for given in (rate, 0.1, 0.2)]
        return keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1, name="score")])

    source = model(0.0)
    source.export(str(tmp_path / "source"))
    model(0.5).export(str(tmp_path / "template"))
    bridge.convert(tmp_path / "source", tmp_path / "new", like=tmp_path / "template")
    np.testing.assert_allclose(served(tmp_path / "new", AMOUNTS), source(AMOUNTS), atol=1e-6)


@pytest.mark.parametrize("inside", [False, True])
def test_a_loaded_model_takes_weights_that_were_trained_with_another_penalty(inside, tmp_path):
    def exported(name, factor):
        model = tf_keras.Sequential([tf_keras.layers.Dense(3, kernel_regularizer=tf_keras.regularizers.L2(factor))])
        model(AMOUNTS)
        root = tf.Module()
        root.model = model
        root.serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 2])])
        tf.saved_model.save(root if inside else model, str(tmp_path / name))
        return tmp_path / name

    source, template = exported("source", 1e-4), exported("template", 1e-2)
    bridge.convert(source, tmp_path / "new", like=template)
    loaded = tf.saved_model.load(str(template))
    bridge.tf.restore(source, loaded)
    for run in (tf.saved_model.load(str(tmp_path / "new")), loaded):
        stock = tf.saved_model.load(str(source))
        np.testing.assert_array_equal(*((m.serve if inside else m)(AMOUNTS) for m in (run, stock)))


@pytest.mark.parametrize("signature", ["loss", "test_step"])
def test_a_signature_is_served_whatever_it_is_called(signature, tmp_path):
    def exported(name, mean):
        def scores(x):
            return (x - mean) * root.weight

        scores.__name__ = signature
        root = tf.Module()
        root.weight = tf.Variable(tf.random.normal([2]))
        root.run = tf.function(scores, input_signature=[tf.TensorSpec([None, 2])])
        tf.saved_model.save(root, str(tmp_path / name), signatures={"serving_default": root.run})
        return tf.saved_model.load(str(tmp_path / name))

    source, same = exported("source", 2.5), exported("same", 2.5)
    bridge.tf.restore(tmp_path / "source", same)
    np.testing.assert_array_equal(same.run(AMOUNTS), source.run(AMOUNTS))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "source", exported("other", 3.5))


def test_zeros_that_start_a_sum_are_not_a_layers_unused_option(tmp_path):
    def model():
        summed = custom(tf_keras, lambda x, max_distance: tf.zeros(tf.shape(x)) + x, max_distance=128)
        summed.max_distance = 128
        return network(tf_keras, summed)

    source, target = model(), model()
    source.save(str(tmp_path / "source"))
    bridge.tf.restore(tmp_path / "source", target)
    np.testing.assert_array_equal(target(AMOUNTS), source(AMOUNTS))


def test_statistics_under_mixed_precision(tmp_path):
    def model(variance):
        norm = keras.layers.Normalization(mean=[0.485, 0.456], variance=[0.052, variance], dtype="mixed_float16")
        return network(keras, norm)

    source = model(0.051)
    bridge.tf.save(tmp_path / "saved", source)
    same, other = files_of(source, tmp_path / "same"), files_of(model(0.06), tmp_path / "other")
    for path in (same[0], tmp_path / "saved"):
        bridge.convert(path, tmp_path / "new", like=same[-1], overwrite=True)
        np.testing.assert_array_equal(served(tmp_path / "new", AMOUNTS), served(same[-1], AMOUNTS))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.convert(path, tmp_path / "refused", like=other[-1])


def test_a_model_whose_configuration_has_only_its_own_options(tmp_path):
    class Net(keras.Model):
        def __init__(self, size_mean):
            super().__init__()
            self.size_mean, self.score = size_mean, keras.layers.Dense(1)
            self(AMOUNTS)

        def call(self, x):
            return self.score(x - self.size_mean)

        def get_config(self):
            return {"size_mean": self.size_mean}

    Net(13.71).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", Net(13.71))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "m.keras", Net(2.19))


@pytest.mark.parametrize("ids", [np.arange(5), np.arange(1000), np.array(["cat", "eel"])], ids=len)
def test_a_save_remembers_the_ids_that_a_module_answers_with(ids, tmp_path):
    def recommender(item_ids):
        found = module(lambda x, w, _: tf.gather(found.item_ids, tf.argmax(x * w)), None)
        found.item_ids = tf.constant(item_ids)
        return found

    bridge.tf.save(tmp_path / "saved", recommender(ids))
    for name, given in {"same": ids, "other": ids[::-1]}.items():
        tf.saved_model.save(recommender(given), str(tmp_path / name))
        for target in (recommender(given), tf.saved_model.load(str(tmp_path / name))):
            with pytest.raises(bridge.MismatchError, match="another vocabulary") if name == "other" else nullcontext():
                bridge.tf.restore(tmp_path / "saved", target)


class Regressor(tf.Module):
    def __init__(self, mean=1.0, rate=0.1, dropout=0.1, length=4):
        self.w, self.mean, self.rate, self.dropout = tf.Variable([1.0, 2.0]), mean, rate, dropout
        self.best_loss = self.max_reward = float(np.random.default_rng().random())
        self.serve = tf.function(self.predict, [tf.TensorSpec((length, 2))], autograph=False)
        self.train = tf.function(self.step, [tf.TensorSpec((length, 2))], autograph=False)

    def predict(self, x):
        return tf.reshape((x - self.mean) * self.w, [tf.shape(x)[0] * 2])

    def step(self, x):
        return self.w.assign_sub(self.rate * tf.nn.dropout(x, self.dropout)[0])


def test_a_run_resumes_with_other_settings_and_not_with_another_mean(tmp_path):
    trained = Regressor()
    trained.train(tf.ones((4, 2)))
    bridge.tf.save(tmp_path / "run", trained)
    tf.saved_model.save(trained, str(tmp_path / "export"))
    for source in (tmp_path / "run", tmp_path / "export"):
        bridge.tf.restore(source, resumed := Regressor(rate=0.01, dropout=0.5, length=8))
        np.testing.assert_array_equal(resumed.w, trained.w)
        resumed.halved = tf.function(lambda x, model=resumed: 0.5 * model.predict(x), autograph=False)
        resumed.halved(tf.ones((8, 2)))
        bridge.tf.restore(source, resumed)
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(source, Regressor(mean=2.0))


@pytest.mark.parametrize("was_called", [False, True])
def test_a_restore_reaches_the_functions_around_an_adapted_layer(was_called, tmp_path):
    def wrapped(amounts):
        found = tf.Module()
        (norm := keras.layers.Normalization()).adapt(amounts)
        found.model = network(keras, norm)
        inner = tf.function(found.model)
        found.inner, found.serve = inner, tf.function(lambda x: inner(x / 2), [tf.TensorSpec((None, 2))])
        return found

    source, target = wrapped(3 * AMOUNTS), wrapped(AMOUNTS)
    expected = source.serve(AMOUNTS)
    bridge.tf.save(tmp_path / "saved", source)
    if was_called:
        target.serve(AMOUNTS)
    bridge.tf.restore(tmp_path / "saved", target)
    np.testing.assert_array_equal(target.serve(AMOUNTS), expected)
    fixed = wrapped(AMOUNTS)
    fixed.concrete = fixed.serve.get_concrete_function()
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        bridge.tf.restore(tmp_path / "saved", fixed)


def test_rules_hold_files_and_templates_to_the_numbers_that_a_port_has_in_its_code(tmp_path):
    def model(scale):
        return keras.Sequential([keras.Input((2,)), keras.layers.Rescaling(scale), keras.layers.Dense(2, None, False)])

    like, same = {"w": np.ones((2, 2), "f4")}, model(0.25)
    port = bridge.jax.trace(like, AMOUNTS, call=lambda params, x: x / 4 @ params["w"])
    rules = bridge.Rules.from_toml(bridge.suggest(bridge.tf.trace(model(0.25), AMOUNTS), like=port).to_toml())
    right, wrong = files_of(same, tmp_path / "same"), files_of(model(0.5), tmp_path / "other")
    for path, other in zip(right, wrong, strict=True):
        params = bridge.jax.load(path, like=like, rules=rules)
        np.testing.assert_allclose(AMOUNTS / 4 @ params["w"], same(AMOUNTS), atol=1e-6)
        bridge.jax.save(tmp_path / path.name, params, like=path, rules=rules.inverse())
        with pytest.raises(bridge.RuleError, match=r"drafted for has a factor of 0\.25"):
            bridge.jax.load(other, like=like, rules=rules)
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.jax.save(tmp_path / f"refused_{path.name}", params, like=other, rules=rules.inverse())


def test_a_check_proves_two_formulas_equal(tmp_path):
    old, new = network(keras, lambda x: (x - 2) / 4), network(keras, keras.layers.Rescaling(0.25, -0.5))
    old.save(tmp_path / "old.keras")
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "old.keras", new)
    rules = bridge.suggest(bridge.tf.trace(old, AMOUNTS), like=bridge.tf.trace(new, AMOUNTS))
    bridge.tf.restore(tmp_path / "old.keras", new, rules=rules)
    np.testing.assert_allclose(new(AMOUNTS), old(AMOUNTS), atol=1e-6)


def test_a_compiled_call_must_have_a_layers_numbers(tmp_path):
    template = exported_models.write_saved_model(tmp_path / "compiled")
    rename = bridge.Rules([bridge.Rule("rows/beta", "rows")])
    for offset in ([1.0, 2.0], 7.0):
        rows = keras.layers.LayerNormalization(scale=False, name="rows")
        layers = [keras.layers.Rescaling([3.0, 4.0], offset), keras.layers.Permute((2, 1)), rows]
        keras.Sequential([keras.Input((3, 2)), *layers]).save(tmp_path / "m.keras")
        with pytest.raises(bridge.MismatchError, match="an offset of 7") if offset == 7 else nullcontext():
            bridge.convert(tmp_path / "m.keras", tmp_path / f"new{offset}", like=template, rules=rename, partial=True)


def test_a_text_layer_with_its_own_function_takes_its_own_files(tmp_path):
    def model():
        text = keras.layers.TextVectorization(standardize=lambda x: tf.strings.lower(x), vocabulary=["a", "b"])
        return keras.Sequential([keras.Input((1,), dtype="string"), text, keras.layers.Embedding(4, 2)])

    (source := model()).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", same := model())
    same.export(str(tmp_path / "export"), verbose=False)
    bridge.convert(tmp_path / "m.keras", tmp_path / "new", like=tmp_path / "export")
    words = tf.constant([["A b"]])
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    np.testing.assert_array_equal(loaded.serve(words), source(words))


def test_not_every_rate_is_for_training(tmp_path):
    class Convert(keras.layers.Layer):
        def __init__(self, exchange_rate):
            super().__init__()
            self.exchange_rate = exchange_rate

        def call(self, x):
            return x * self.exchange_rate

    network(keras, Convert(1.1)).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", network(keras, Convert(1.1)))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(tmp_path / "m.keras", network(keras, Convert(1.3)))


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("other", [{"rate": 22050}, {"edge": 4000.0}], ids=str)
def test_a_bank_of_mel_filters_must_be_the_sources(other, is_stock, tmp_path):
    def model(rate=16000, edge=7600.0):
        class Mel(keras.layers.Layer):
            def call(self, x):
                return tf.abs(tf.signal.stft(x, 64, 32)) @ tf.signal.linear_to_mel_weight_matrix(4, 33, rate, 80, edge)

        stock = keras.layers.MelSpectrogram(64, 32, sampling_rate=rate, num_mel_bins=4, max_freq=edge)
        return keras.Sequential([keras.Input((128,)), stock if is_stock else Mel(), keras.layers.Dense(2)])

    model().export(str(tmp_path / "export"), verbose=False)
    bridge.tf.restore(tmp_path / "export", model())
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(tmp_path / "export", model(**other))


def test_a_file_shows_what_a_custom_layer_is_called_with(tmp_path):
    class Centre(keras.layers.Layer):
        def call(self, x, mean):
            return x - mean

    def model(mean):
        return network(keras, lambda x: Centre()(x, mean=mean))

    model(2.5).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", model(2.5))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.tf.restore(tmp_path / "m.keras", model(3.5))
