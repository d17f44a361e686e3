"""A shift or a scale that only one of two models has, where their other layers have code of their own."""

import re
from itertools import product

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats.test_model_numbers import AMOUNTS, OUTSIDE, files_of, network, served
from tests.frameworks import tf

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])


def own(library, kind, compute, name=None):
    return type(kind, (library.layers.Layer,), {"call": lambda self, x: compute(x)})(name=name)


def as_a_lambda(library, function):
    return library.layers.Lambda(function, output_shape=lambda shape: shape)


def then(*steps):
    def run(x):
        for step in filter(None, steps):
            x = step(x)
        return x

    return run


STEPS = {
    "rescaling": lambda k: k.layers.Rescaling(1 / 255),
    "normalization": lambda k: k.layers.Normalization(mean=2.5, variance=4.0, axis=None),
    "operator": lambda k: lambda x: x / 255.0,
    "lambda": lambda k: as_a_lambda(k, lambda x: x / 255.0),
    "custom": lambda k: own(k, "Pixels", lambda x: tf.abs(x) / 255.0),
}
# A model by its library and its first step.
MODELS = {
    "stock": lambda k, step: network(k, step),
    "custom between": lambda k, step: network(k, step, own(k, "Block", tf.nn.gelu)),
    "custom first": lambda k, step: network(k, then(step, own(k, "Folded", tf.abs))),
    "lambda first": lambda k, step: network(k, then(step, as_a_lambda(k, lambda x: tf.abs(x)))),
}


def forms_of(model, folder):
    archive, _, export = files_of(model, folder)
    bridge.tf.save(folder / "saved", model)
    return [archive, export, folder / "saved"]


def fits(source, target, model, out):
    try:
        bridge.tf.restore(source, model) if target.name == "saved" else bridge.convert(source, out, like=target)
    except bridge.MismatchError as refusal:
        assert OUTSIDE in str(refusal)
        return False
    return True


@pytest.mark.parametrize(("library", "model"), [*product([keras], MODELS), (tf_keras, "custom first")])
def test_no_form_takes_the_weights_of_one_that_has_a_step_more_or_less(library, model, tmp_path):
    plain, same = (MODELS[model](library, None) for _ in range(2))
    without = forms_of(plain, tmp_path / "plain")
    for at, (source, target) in enumerate(product(without, forms_of(same, tmp_path / "same"))):
        assert fits(source, target, same, tmp_path / f"new{at}{target.suffix}")
    np.testing.assert_allclose(served(tmp_path / "new1", AMOUNTS), plain(AMOUNTS), rtol=1e-5, atol=1e-6)
    for name, step in STEPS.items():
        longer = MODELS[model](library, step(library))
        for ours, theirs in product(without, forms_of(longer, tmp_path / name)):
            assert not fits(ours, theirs, longer, tmp_path / f"refused{theirs.suffix}")
            assert not fits(theirs, ours, plain, tmp_path / f"refused{ours.suffix}")


@LIBRARIES
def test_a_custom_layer_may_hold_the_step_and_have_another_name(library, tmp_path):
    class Prepared(library.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.inner = library.Sequential([library.layers.Rescaling(1 / 255)])

        def call(self, x):
            return self.inner(x) - 0.5

    source, target = (network(library, Prepared(name=name)) for name in ("first", "other"))
    archive, export, saved = forms_of(source, tmp_path / "files")
    bridge.convert(archive, tmp_path / "new", like=export)
    for path in (archive, export, saved):
        bridge.tf.restore(path, target)
        np.testing.assert_array_equal(target(AMOUNTS), source(AMOUNTS))


def test_the_error_for_a_layer_whose_code_is_not_in_the_file(tmp_path):
    network(keras, own(keras, "Pixels", lambda x: x / 255, "pixels")).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match=r"pixels .* may shift or scale.*exclude='pixels/static-\*'"):
        bridge.tf.restore(tmp_path / "m.keras", network(keras))
    assert bridge.tf.restore(tmp_path / "m.keras", network(keras), partial=True).unused == ("pixels/static-number",)
    bridge.tf.restore(tmp_path / "m.keras", network(keras), exclude="pixels/static-*")


def test_augmentation_may_be_left_out(tmp_path):
    (source := network(keras, own(keras, "RandomErasing", lambda x: x))).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", target := network(keras))
    np.testing.assert_array_equal(target(AMOUNTS), source(AMOUNTS))


@pytest.mark.parametrize("kind", ["AugmentAndRescale", "RegularizeInput", "ScaleForLoss"])
def test_but_not_a_users_layer_that_is_only_named_so(kind, tmp_path):
    network(keras, own(keras, kind, lambda x: x / 255)).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match="may shift or scale"):
        bridge.tf.restore(tmp_path / "m.keras", network(keras))


def test_a_lambda_with_no_literal_does_not_answer_for_one_that_has(tmp_path):
    network(keras, as_a_lambda(keras, lambda x: x)).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "m.keras", network(keras, STEPS["lambda"](keras)))


@LIBRARIES
@pytest.mark.parametrize("is_called", [False, True])
def test_nor_may_a_part_of_a_subclass_that_its_call_does_not_get_to(library, is_called, tmp_path):
    def pair(step):
        members = {"call": lambda self, x: self.critic(x)} if is_called else {}
        model = type("Pair", (library.Model,), members)()
        model.critic, model.actor = network(library), network(library, step and step(library))
        model(AMOUNTS) if is_called else setattr(model, "built", True)
        return model

    bridge.tf.save(tmp_path / "plain", pair(None))
    for name, step in STEPS.items():
        bridge.tf.save(tmp_path / name, source := pair(step))
        bridge.tf.restore(tmp_path / name, same := pair(step))
        np.testing.assert_array_equal(same.actor(AMOUNTS), source.actor(AMOUNTS))
        for path, target in {"plain": same, name: pair(None)}.items():
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.tf.restore(tmp_path / path, target)


def test_a_subclass_with_the_step_in_a_model_of_its_own_fits_its_export(tmp_path):
    def model():
        found = type("Outer", (keras.Model,), {"call": lambda self, x: self.inner(x)})()
        found.inner = network(keras, STEPS["rescaling"](keras))
        found(AMOUNTS)
        return found

    (source := model()).export(str(tmp_path / "export"), verbose=False)
    bridge.tf.restore(tmp_path / "export", target := model())
    np.testing.assert_array_equal(target(AMOUNTS), source(AMOUNTS))


def test_a_model_in_a_module_against_its_export(tmp_path):
    def module(step):
        (found := tf.Module()).net = network(keras, step)
        return found

    source = module(None)
    tf.saved_model.save(source, str(tmp_path), tf.function(lambda x: source.net(x), [tf.TensorSpec((None, 2))]))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path, module(STEPS["rescaling"](keras)))


def test_another_head_does_not_hide_it(tmp_path):
    def model(step, *head):
        return keras.Sequential([keras.Input((2,)), *step, keras.layers.Dense(3, name="hidden"), *head], name="net")

    model([keras.layers.Rescaling(0.25, name="pixels")], keras.layers.Dense(2, name="top")).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "m.keras", model([], keras.layers.Dense(5, name="top")), resize=True)
    assert "pixels/static-number" in bridge.tf.restore(tmp_path / "m.keras", model([]), partial=True).unused


def test_a_file_that_lost_its_adapted_vocabulary_says_so(tmp_path):
    (lookup := keras.layers.StringLookup()).adapt(["cat", "cat", "eel"])
    (model := network(keras, lookup, dtype="string")).save(tmp_path / "m.h5")
    with pytest.raises(bridge.MismatchError, match="has no tokens for this layer"):
        bridge.tf.restore(tmp_path / "m.h5", model)


@pytest.mark.parametrize(("library", "name"), [(keras, "m.weights.h5"), (tf_keras, "m.h5"), (tf_keras, "m")])
def test_the_json_beside_a_file_of_weights_has_its_statistics(library, name, tmp_path):
    def model(scale=0.25, words=("cat", "eel")):
        lookup = library.layers.StringLookup(vocabulary=list(words), name="words")
        return network(library, lookup, after=scale and library.layers.Rescaling(scale), dtype="string")

    (source := model()).save_weights(path := str(tmp_path / name))
    (tmp_path / "m.json").write_text(source.to_json())
    bridge.tf.restore(path, same := model())
    np.testing.assert_array_equal(same(tf.constant([["cat", "eel"]])), source(tf.constant([["cat", "eel"]])))
    assert not any("static" in name for name in bridge.open(path))
    for other in (model(0.5), model(None), model(words=("eel", "cat"))):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, other)


@pytest.mark.parametrize("case", ["cut short", "rivals", "copies", "among many"])
def test_a_json_beside_weights_is_never_passed_over(case, tmp_path):
    def model(scale):
        return network(keras, keras.layers.Rescaling(scale, name="pixels"))

    (source := model(0.25)).save_weights(path := str(tmp_path / "best.weights.h5"))
    text = source.to_json()
    beside = {
        "cut short": {"model": text[:-40]},
        "rivals": {"old": model(0.5).to_json(), "new": text},
        "copies": {"model": text, "model copy": text, "labels": '{"class_name": "cat"}\n{"class_name": "eel"}'},
        "among many": {"model": text} | {f"image{n}": "{}" for n in range(60)},
    }
    for name, content in beside[case].items():
        (tmp_path / f"{name}.json").write_text(content)
    bridge.convert(path, tmp_path / "m.safetensors")
    for weights in (path, tmp_path / "m.safetensors"):
        with pytest.raises(bridge.MismatchError) as refusal:
            bridge.tf.restore(weights, model(0.5))
        in_doubt = re.findall(r"exclude='(\w+\.json/.*?)'", str(refusal.value))
        assert bool(in_doubt) == (case in ("cut short", "rivals"))
        bridge.tf.restore(weights, same := model(0.25), exclude=in_doubt)
        np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
