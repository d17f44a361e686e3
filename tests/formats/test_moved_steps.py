"""Two models that have the same statistics, and apply them in other places."""

import re
import sys
from itertools import product

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats.test_lone_layers import LIBRARIES, fits, forms_of, own, then
from tests.formats.test_model_numbers import AMOUNTS, OUTSIDE, network
from tests.frameworks import tf
from tests.support import run_on_the_jax_backend

WORDS = [tf.constant([["cat", "eel"]]), tf.constant([["eel", "eel"]])]


def ordered(is_other, first, second):
    return (second, first) if is_other else (first, second)


def adapted(k):
    (layer := k.layers.Normalization()).adapt(AMOUNTS)
    return layer


def of_two(k, steps, dtype="float32"):
    inputs = [k.Input((2,), dtype=dtype, name=name) for name in ("home", "away")]
    joined = k.layers.Concatenate()([step(x) for step, x in zip(steps, inputs, strict=True)])
    return k.Model(inputs, k.layers.Dense(2, name="score")(joined))


def wide_and_deep(k, is_raw):
    z = adapted(k)(x := k.Input((2,)))
    joined = k.layers.Concatenate()([x if is_raw else z, k.layers.Dense(3, "relu", name="deep")(z)])
    return k.Model(x, k.layers.Dense(1, name="score")(joined))


def heads(k, is_other):
    x = k.Input((2,))
    scales = ordered(is_other, k.layers.Rescaling(100.0, name="large"), k.layers.Rescaling(7.0, name="small"))
    named = zip(("price", "age"), scales, strict=True)
    return k.Model(x, [scale(k.layers.Dense(1, name=name)(x)) for name, scale in named])


def lookups(k, is_other, names):
    tokens = zip((["cat", "eel"], ["eel", "cat"]), names, strict=True)
    layers = [k.layers.StringLookup(vocabulary=words, output_mode="count", name=name) for words, name in tokens]
    return of_two(k, ordered(is_other, *layers), "string")


def logged(k):
    return (keras.ops if k is keras else tf.math).log1p


def either_end(step):
    return lambda k, is_other: network(k, **{"after" if is_other else "before": step(k)})


MODELS = {
    "rescaling": either_end(lambda k: k.layers.Rescaling(1 / 255)),
    "adapted": either_end(adapted),
    "custom": either_end(lambda k: own(k, "Pixels", lambda x: x / 255.0)),
    "order": lambda k, v: network(k, then(*ordered(v, k.layers.Rescaling(0.25), adapted(k)))),
    "around a log": lambda k, v: network(k, then(*ordered(v, k.layers.Rescaling(0.25), logged(k)))),
    "other input": lambda k, v: of_two(k, ordered(v, adapted(k), then())),
    "wide and deep": wide_and_deep,
    "twice": lambda k, v: network(k, then(*[adapted(k)] * (1 + v))),
    "custom twice": lambda k, v: network(k, then(*[own(k, "Centred", lambda x: x - 2.5)] * (1 + v))),
    "heads": heads,
    "lookups": lambda k, v: lookups(k, v, ("first", "second")),
}


@pytest.mark.parametrize(("library", "case"), [*product([keras], MODELS), *product([tf_keras], list(MODELS)[3:])])
def test_no_form_takes_the_weights_of_another(library, case, tmp_path):
    source, same, other = (MODELS[case](library, is_other) for is_other in (False, False, True))
    sources = forms_of(source, tmp_path / "source")
    for at, (path, target) in enumerate(product(sources, forms_of(same, tmp_path / "same"))):
        assert fits(path, target, same, tmp_path / f"new{at}{target.suffix}")
    x = {"lookups": WORDS, "other input": [AMOUNTS, -AMOUNTS]}.get(case, np.abs(AMOUNTS))
    np.testing.assert_array_equal(same(x), source(x))
    for path, target in product(sources, forms_of(other, tmp_path / "other")):
        assert not fits(path, target, other, tmp_path / f"refused{target.suffix}")


def test_the_error_lists_all_that_must_be_excluded(tmp_path):
    heads(keras, False).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match=OUTSIDE) as refusal:
        bridge.tf.restore(tmp_path / "m.keras", target := heads(keras, True))
    bridge.tf.restore(tmp_path / "m.keras", target, exclude=re.findall("exclude='(.*?)'", str(refusal.value)))


@LIBRARIES
def test_a_shared_step_on_one_input_or_on_both(library, tmp_path):
    def model(is_on_both):
        shared = adapted(library)
        return of_two(library, (shared, shared if is_on_both else then()))

    model(True).save(path := str(tmp_path / "m.keras"))
    bridge.tf.restore(path, model(True))
    with pytest.raises(bridge.MismatchError, match="another place"):
        bridge.tf.restore(path, model(False))


@LIBRARIES
def test_a_shared_custom_step_fits_its_own_export(library, tmp_path):
    model = of_two(library, [own(library, "Centred", lambda x: (x - 2.5) / 3.0)] * 2)
    forms = forms_of(model, tmp_path / "source")
    for at, (path, target) in enumerate(product(forms, forms)):
        assert fits(path, target, model, tmp_path / f"new{at}{target.suffix}")


def test_lookups_that_keras_named_go_by_their_inputs(tmp_path):
    for name, is_other in {"source": False, "other": True}.items():
        lookups(keras, is_other, ("string_lookup", "string_lookup_1")).save(tmp_path / f"{name}.keras")
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.convert(tmp_path / "source.keras", tmp_path / "new.keras", like=tmp_path / "other.keras")


def centred_by(mean, std):
    return lambda x: (x - mean) / std


STEPS = {
    "mean for std": lambda v: centred_by(*np.float32(ordered(v, [1, 2], [3, 5]))),
    "column": lambda v: lambda x: x[:, int(v) : int(v) + 1],
    "columns": lambda v: lambda x: x[:, int(v) : int(v) + 1] / 100.0 + x[:, 1 - v : 2 - v] / 7.0,
}


@pytest.mark.parametrize("case", STEPS)
def test_from_one_version_of_keras_to_the_other(case, tmp_path):
    (source := network(tf_keras, STEPS[case](False))).save(path := tmp_path / "m.h5")
    bridge.tf.restore(path, same := network(keras, STEPS[case](False)))
    np.testing.assert_allclose(same(AMOUNTS), source(AMOUNTS), rtol=1e-5, atol=1e-6)
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(path, network(keras, STEPS[case](True)))


@LIBRARIES
def test_the_token_for_a_mask_is_part_of_a_vocabulary(library, tmp_path):
    def model(mask):
        return network(library, library.layers.IntegerLookup(vocabulary=[7, 8], mask_token=mask), dtype="int64")

    sources, others = forms_of(model(0), tmp_path / "source"), forms_of(model(5), tmp_path / "other")
    for at, (path, same, other) in enumerate(
        (path, *pair) for path in sources for pair in zip(sources, others, strict=True)
    ):
        assert fits(path, same, model(0), tmp_path / f"new{at}{same.suffix}")
        assert not fits(path, other, model(5), tmp_path / f"refused{other.suffix}")


def test_hashing_is_no_lookup(tmp_path):
    models = [network(keras, keras.layers.Hashing(3), dtype="string")]
    models.append(network(keras, keras.layers.StringLookup(vocabulary=["cat", "eel"]), dtype="string"))
    hashed, looked_up = (forms_of(model, tmp_path / str(at)) for at, model in enumerate(models))
    for ours, theirs in product(hashed, looked_up):
        assert not fits(ours, theirs, models[1], tmp_path / f"refused{theirs.suffix}")
        assert not fits(theirs, ours, models[0], tmp_path / f"refused{ours.suffix}")


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.msgpack"])
def test_a_flat_file_keeps_the_numbers_of_two_models_apart(name, tmp_path):
    def root(*scales):
        steps = {key: keras.layers.Rescaling(scale) for key, scale in zip(("actor", "critic"), scales, strict=True)}
        return {key: keras.Sequential([keras.Input((2,)), step, keras.layers.Dense(2)]) for key, step in steps.items()}

    bridge.tf.save(tmp_path / "saved", source := root(0.125, 0.5))
    bridge.convert(tmp_path / "saved", tmp_path / name)
    bridge.tf.restore(tmp_path / name, same := root(0.125, 0.5))
    np.testing.assert_array_equal(same["actor"](AMOUNTS), source["actor"](AMOUNTS))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / name, root(0.5, 0.125))


def test_diff_goes_by_the_digests_that_a_save_has(tmp_path):
    source, other = (
        network(keras, keras.layers.StringLookup(vocabulary=list(v), name="words"), dtype="string")
        for v in ("ab", "ba")
    )
    other.set_weights(source.get_weights())
    ours, theirs = forms_of(source, tmp_path / "source"), forms_of(other, tmp_path / "other")
    assert bridge.diff(ours[2], ours[0]).equal
    for path in (theirs[0], theirs[2]):
        assert "words/static-*" in dict(bridge.diff(ours[2], path).differences)


def with_attention():
    x = tf_keras.Input((3, 2))
    return tf_keras.Model(x, tf_keras.layers.MultiHeadAttention(2, 2, name="mix")(x, x))


def with_a_lookup():
    model = type("Words", (tf_keras.Model,), {"call": lambda self, x: self.rows(self.words(x))})()
    model.words, model.rows = tf_keras.layers.StringLookup(), tf_keras.layers.Embedding(4, 2, name="rows")
    model.words.adapt(["cat", "cat", "eel"])
    model(WORDS[0])
    return model


RIGHT = {
    "attention": (with_attention, np.ones((1, 3, 2), "f4")),
    "adapted lookup in a subclass": (with_a_lookup, WORDS[0]),
    "one mean for all": (lambda: network(tf_keras, tf_keras.layers.Normalization(mean=3.0, variance=4.0)), AMOUNTS),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_model_fits_its_own_export_and_its_save(case, tmp_path):
    make, x = RIGHT[case]
    (source := make()).save(str(tmp_path / "export"))
    bridge.tf.save(tmp_path / "saved", source)
    for name in ("export", "saved"):
        bridge.tf.restore(tmp_path / name, target := make())
        np.testing.assert_array_equal(target(x), source(x))


def pair_of(step, join):
    """A subclass with a step for each of its two columns."""

    def call(self, x):
        return self.score(keras.ops.concatenate(join(self, x[:, :1], x[:, 1:]), -1))

    model = type("Pair", (keras.Model,), {"call": call})()
    model.a, model.b, model.score = step(0), step(1), keras.layers.Dense(2, name="score")
    model(AMOUNTS)
    return model


def adapted_to(column):
    (layer := keras.layers.Normalization()).adapt(AMOUNTS[:, column : column + 1])
    return layer


HELD = {"adapted": adapted_to, "rescaling": lambda column: keras.layers.Rescaling(1 / (50 + column))}
EDITS = {
    "left out": lambda self, a, b: [self.a(a), b],
    "twice": lambda self, a, b: [self.a(self.a(a)), self.b(b)],
    "one for both": lambda self, a, b: [self.a(a), self.a(b)],
}


def as_trained(self, a, b):
    return [self.a(a), self.b(b)]


@pytest.mark.parametrize("step", HELD)
def test_a_subclass_must_call_the_steps_that_it_holds(step, tmp_path):
    bridge.tf.save(tmp_path / "saved", source := pair_of(HELD[step], as_trained))
    source.export(str(tmp_path / "export"), verbose=False)
    for name in ("saved", "export"):
        bridge.tf.restore(tmp_path / name, same := pair_of(HELD[step], as_trained))
        np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
        for edit in EDITS.values():
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.tf.restore(tmp_path / name, pair_of(HELD[step], edit))


def with_two(k, make, names):
    """A subclass that holds two like layers, and gives its inputs to those that `names` lists."""

    def call(self, inputs):
        features = [tf.cast(getattr(self, name)(x), "float32") for name, x in zip(names, inputs, strict=False)]
        return self.score(tf.concat(features, -1))

    model = type("Holder", (k.Model,), {"call": call})()
    model.a, model.b, model.score = make(k, 0), make(k, 1), k.layers.Dense(2, name="score")
    model(IDS)
    return model


def adapted_if(is_adapted):
    def make(k, n):
        (layer := k.layers.Normalization()).build((None, 2))
        if is_adapted:
            layer.adapt(AMOUNTS + n)
        return layer

    return make


IDS = [tf.constant([[1, 2], [3, 4]], "int64"), tf.constant([[4, 1], [2, 2]], "int64")]
LIKE_LAYERS = {
    "adapted": adapted_if(True),
    "bins": lambda k, n: k.layers.Discretization([1.5 + n, 3.5 + n]),
    "lookup": lambda k, n: k.layers.IntegerLookup(vocabulary=ordered(n, 2, 4)),
    "hashing": lambda k, n: k.layers.Hashing(7, salt=1 + n),
}


def exported(model, path):
    specs = [[tf.TensorSpec((None, 2), "int64")] * 2]
    if isinstance(model, keras.Model):
        model.export(str(path), input_signature=specs, verbose=False)
    else:
        model.save(path)
    return path


@LIBRARIES
@pytest.mark.parametrize("kind", LIKE_LAYERS)
@pytest.mark.parametrize("names", ["a", "ab"])
def test_and_the_same_one_of_two_like_layers(library, kind, names, tmp_path):
    make, other_names = LIKE_LAYERS[kind], {"a": "b", "ab": "ba"}[names]
    make_anew = adapted_if(False) if kind == "adapted" else make
    bridge.tf.save(tmp_path / "saved", source := with_two(library, make, names))
    template = exported(with_two(library, make, other_names), tmp_path / "other")
    for path in (tmp_path / "saved", exported(source, tmp_path / "export")):
        bridge.tf.restore(path, same := with_two(library, make_anew, names))
        np.testing.assert_array_equal(same(IDS), source(IDS))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.convert(path, tmp_path / "refused", like=template)
        with pytest.raises(bridge.MismatchError, match=OUTSIDE) as refusal:
            bridge.tf.restore(path, other := with_two(library, make_anew, other_names))
        if "calls this layer" in str(refusal.value):
            bridge.tf.restore(path, other, exclude=re.findall("exclude='(.*?)'", str(refusal.value)))


def test_pixels_that_only_one_subclass_converts(tmp_path):
    def model(convert):
        made = type("Pixels", (keras.Model,), {"call": lambda self, x: self.score(convert(x))})()
        made.score = keras.layers.Dense(2)
        made(pixels)
        return made

    pixels = np.uint8([[3, 200]])
    bridge.tf.save(tmp_path / "saved", source := model(lambda x: tf.image.convert_image_dtype(x, "float32")))
    source.export(str(tmp_path / "export"), input_signature=[tf.TensorSpec((None, 2), "uint8")], verbose=False)
    for name in ("saved", "export"):
        bridge.tf.restore(tmp_path / name, same := model(lambda x: tf.image.convert_image_dtype(x, "float32")))
        np.testing.assert_array_equal(same(pixels), source(pixels))
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(tmp_path / name, model(lambda x: tf.cast(x, "float32")))


def test_and_so_on_jax(tmp_path):
    run_on_the_jax_backend("-m", __name__, tmp_path)


def test_a_logarithm_before_a_statistic_is_part_of_it(tmp_path):
    sources = forms_of(network(keras, then(keras.ops.log1p, adapted(keras))), tmp_path / "source")
    for path in sources:
        with pytest.raises(bridge.MismatchError, match="another place"):
            bridge.tf.restore(path, network(keras, adapted(keras)))


def siamese(k):
    tower = k.Sequential([k.layers.Normalization(mean=[1, 2], variance=[3, 4]), k.layers.Dense(2, name="tower")])
    return of_two(k, (tower, tower))


def for_each_frame(k):
    frames = k.layers.TimeDistributed(k.Sequential([k.layers.Rescaling(1 / 255), k.layers.Dense(2, name="frame")]))
    return k.Model(x := k.Input((3, 2)), frames(x))


@LIBRARIES
@pytest.mark.parametrize("make", [siamese, for_each_frame])
def test_a_step_that_is_called_again_fits_its_export(library, make, tmp_path):
    forms = forms_of(make(library), tmp_path / "files")
    for at, (path, target) in enumerate(product(forms, forms)):
        assert fits(path, target, make(library), tmp_path / f"new{at}{target.suffix}")


def test_an_input_and_a_layer_for_the_loss_may_be_left_out(tmp_path):
    served = network(keras, keras.layers.Rescaling(0.25))
    x, labels = keras.Input((2,), name="x"), keras.Input((2,), name="labels")
    scores = then(keras.layers.Rescaling(0.25), keras.layers.Dense(3, "gelu", name="hidden"))(x)
    scores = keras.layers.Dense(2, name="score")(scores)
    trained = keras.Model([x, labels], own(keras, "CTCLayer", lambda pair: pair[0] + 0 * pair[1])([scores, labels]))
    trained.save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", served)
    np.testing.assert_array_equal(served(AMOUNTS), trained([AMOUNTS, AMOUNTS]))


@pytest.mark.parametrize("key", [None, "model"])
def test_loaded_variables_keep_what_they_go_by(key, tmp_path):
    def root(scale=0.25, words="ab"):
        lookup = keras.layers.StringLookup(vocabulary=list(words))
        return network(keras, lookup, after=keras.layers.Rescaling(scale), dtype="string")

    def held(model):
        return {key: model} if key else model

    bridge.tf.save(tmp_path / "saved", source := root())
    bridge.tf.save(tmp_path / "again", held(bridge.tf.load(tmp_path / "saved")))
    bridge.tf.restore(tmp_path / "again", held(same := root()))
    np.testing.assert_array_equal(same(WORDS[0]), source(WORDS[0]))
    for other in (root(0.5), root(words="ba")):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(tmp_path / "again", held(other))


def left_out_of_a_conversion(folder, restore):
    def model(rows):
        (norm := keras.layers.Normalization(name="norm")).adapt(rows)
        return network(keras, norm)

    (source := model(AMOUNTS)).save(f"{folder}/m.keras")
    bridge.convert(f"{folder}/m.keras", f"{folder}/weights", exclude="norm")
    restore(f"{folder}/weights", same := model(AMOUNTS), partial=True)
    np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
    with pytest.raises(bridge.MismatchError, match="another mean and variance"):
        restore(f"{folder}/weights", model(AMOUNTS * 2), partial=True)


def test_a_live_model_that_keeps_its_adapted_statistics_must_have_the_sources(tmp_path):
    left_out_of_a_conversion(tmp_path, bridge.tf.restore)


if __name__ == "__main__":
    left_out_of_a_conversion(sys.argv[1], lambda path, model, **options: bridge.jax.load(path, like=model, **options))
    for name, step in HELD.items():
        bridge.jax.save(path := f"{sys.argv[1]}/{name}", pair_of(step, as_trained))
        bridge.jax.load(path, like=pair_of(step, as_trained))
        for edit in EDITS.values():
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.jax.load(path, like=pair_of(step, edit))
