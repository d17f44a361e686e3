"""A number that only the code of a Lambda has, in a Keras file whose code is never decoded."""

import base64
import linecache
import marshal
from itertools import product

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats.test_model_numbers import AMOUNTS, OUTSIDE, files_of, network
from tests.frameworks import tf

LIBRARIES = {"keras": keras, "tf_keras": tf_keras}
SCRIPT = "/projects/unreleased/train.py"


def function(text, script=SCRIPT):
    linecache.cache[script] = (0, None, [f"lambda x: {text}\n"], script)  # Keras asks for an activation's source
    return eval(compile(f"lambda x: {text}", script, "eval"), {"tf": tf})


def model(library, text, where="before", script=SCRIPT):
    step = text and library.layers.Lambda(function(text, script), output_shape=lambda shape: shape, name="step")
    return network(library, **{where: step})


@pytest.mark.parametrize(
    ("library", "where"), [*product(["keras"], ["before", "between", "after"]), ("tf_keras", "before")]
)
def test_no_form_takes_the_weights_of_a_file_that_has_another(library, where, tmp_path):
    library = LIBRARIES[library]
    source, same, unlike = (model(library, text, where) for text in ("x / 255.0", "x / 255.0", "x / 127.5"))
    files = {"source": source, "same": same, "unlike": unlike}
    files = {name: files_of(each, tmp_path / name) for name, each in files.items()}
    bridge.convert(files["source"][0], tmp_path / "store")
    bridge.tf.save(tmp_path / "saved", source)
    for path in (*files["source"][:2], tmp_path / "store", tmp_path / "saved"):
        bridge.tf.restore(path, same)
        np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
        for template in files["same"][:2]:
            bridge.convert(path, tmp_path / f"new{template.suffix}", like=template, overwrite=True)
    for path in (*files["source"], tmp_path / "store", tmp_path / "saved"):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, unlike)
        for template in files["unlike"]:
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.convert(path, tmp_path / f"refused{template.suffix}", like=template)
    assert "step" in dict(bridge.diff(files["source"][0], files["unlike"][0]).differences)
    assert not bridge.diff(files["source"][0], tmp_path / "store").differences


FORMULAS = [
    "x / 255",
    "x * 255",
    "x / 255 + 1",
    "x / 127",
    "x / 255 - 1",
    "(x - (0.5, 0.5)) * 1e3",
    "(x - (0.5, 0.25)) * 1e3",
    "x",
    None,
]
FORMULAS += ["tf.cast(x, 'float32') + tf.reduce_mean(x, axis=-1, keepdims=True) * 2.5"]


@pytest.mark.parametrize("text", [text for text in FORMULAS if text and text != "x"])
def test_a_model_from_another_script_must_have_the_same_literals(text, tmp_path, monkeypatch):
    (source := model(tf_keras, text)).save(path := tmp_path / "m.h5")
    for other in FORMULAS:
        target = model(keras, other, script="serve.py")
        if other == text:
            bridge.tf.restore(path, target)
            np.testing.assert_allclose(target(AMOUNTS), source(AMOUNTS), rtol=1e-5, atol=1e-5)
        else:
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.tf.restore(path, target)
    model(keras, text, script="/srv/serve.py").save(tmp_path / "same.keras")
    bridge.convert(path, tmp_path / "published.keras", like=tmp_path / "same.keras")
    model(keras, f"{text} + 7", script="/srv/serve.py").save(tmp_path / "template.keras")
    with monkeypatch.context() as patched:
        patched.setattr(base64, "b64decode", None)
        patched.setattr(marshal, "loads", None)
        with pytest.raises(bridge.MismatchError, match=r"never decoded.*exclude='step/static-\*'"):
            bridge.convert(path, tmp_path / "new.keras", like=tmp_path / "template.keras")
    bridge.convert(path, tmp_path / "new.keras", like=tmp_path / "template.keras", exclude="step/static-*")


def test_in_the_same_places(tmp_path):
    def two(first, second):
        steps = [keras.layers.Lambda(function(text), output_shape=(2,)) for text in (first, second)]
        return network(keras, lambda x: keras.layers.Concatenate()([step(x) for step in steps]))

    two("x / 10", "x / 5").save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", two("x / 10", "x / 5"))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        bridge.tf.restore(tmp_path / "m.keras", two("x / 5", "x / 10"))


@pytest.mark.parametrize("library", LIBRARIES)
def test_and_in_an_activation(library, tmp_path):
    def rater(text):
        layers = LIBRARIES[library].layers
        return LIBRARIES[library].Sequential([layers.Input((2,)), layers.Dense(1, function(text), name="stars")])

    (source := rater("tf.sigmoid(x) * 5")).save(path := str(tmp_path / "m.keras"))
    bridge.tf.restore(path, same := rater("tf.sigmoid(x) * 5"))
    np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
    for other in ("tf.sigmoid(x) * 10", "tf.sigmoid(x)"):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            bridge.tf.restore(path, rater(other))


@pytest.mark.parametrize(("text", "where"), [("tf.abs(x)", "before"), ("tf.nn.softmax(x, axis=-1)", "between")])
def test_one_with_no_literal_or_among_the_weights_fits_its_export(text, where, tmp_path):
    path, _, export = files_of(model(keras, text, where), tmp_path / "files")
    assert not bridge.diff(path, export).differences
    assert bridge.convert(path, tmp_path / "new", like=export).tensors


@pytest.mark.parametrize("text", ["x / 97.25", "-x / 97.75", "+-x * (1000, 2.5)"])
def test_a_file_fits_one_that_was_saved_while_something_held_its_literals(text, tmp_path):
    (source := model(keras, text)).save(tmp_path / "before.keras")
    layer = source.get_layer("step")
    before, _held = layer.get_config()["function"], list(layer.function.__code__.co_consts)
    source.save(tmp_path / "after.keras")
    assert layer.get_config()["function"] != before
    assert bridge.diff(tmp_path / "before.keras", tmp_path / "after.keras").equal


def test_a_save_does_not_change_the_text_that_keras_writes(tmp_path):
    source = model(keras, "x / 255.5")
    source.save(tmp_path / "before.keras")
    bridge.tf.save(tmp_path / "saved", source)
    source.save(tmp_path / "after.keras")
    assert not bridge.diff(tmp_path / "before.keras", tmp_path / "after.keras").differences


@pytest.mark.parametrize("name", ["store", "m.safetensors", "m.npz"])
def test_its_scripts_path_is_not_passed_on(name, tmp_path):
    (source := model(keras, "x / 255")).save(tmp_path / "m.keras")
    (out := tmp_path / "out").mkdir()
    bridge.convert(tmp_path / "m.keras", out / name)
    bridge.tf.save(out / "saved", source)
    written = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert b" code " in written
    encoded = [base64.b64encode(SCRIPT[at : at + 12].encode()) for at in range(3)]
    assert not any(secret in written for secret in (*encoded, SCRIPT.encode(), SCRIPT.encode().hex().encode()))
