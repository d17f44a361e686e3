"""One program on each Keras, whose releases pass a mask on by other rules. Their outputs say which moves are right."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.keras_models import randomise
from tests.rules.test_exported_settings import served

IDS = np.int32([[3, 1, 2, 0, 0, 0], [2, 0, 0, 0, 0, 0]])
pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def rows(layers, x, name="rows", masks=True):
    return layers.Embedding(4, 3, mask_zero=masks, name=name)(x)


def recurrent(layers, h, name="last", **options):
    return layers.GRU(3, name=name, **options)(h)


def mean(layers, h):
    return layers.GlobalAveragePooling1D()(h)


def attended(layers, h):
    return layers.MultiHeadAttention(2, 2, name="attention")(h, h)


def with_a_residual(layers, x):
    h = rows(layers, x)
    return mean(layers, layers.Add()([h, attended(layers, h)]))


def merged(merge, masks):
    return lambda L, x: recurrent(L, getattr(L, merge)()([rows(L, x), rows(L, x, "more", masks)]))


PROGRAMS = {
    "one recurrence": lambda L, x: recurrent(L, L.Dense(3, name="inner")(rows(L, x))),
    "two recurrences": lambda L, x: recurrent(L, recurrent(L, rows(L, x), "first", return_sequences=True)),
    "mean of a recurrence": lambda L, x: mean(L, recurrent(L, rows(L, x), return_sequences=True)),
    "for each step": lambda L, x: recurrent(L, L.TimeDistributed(L.Dense(3, name="each"), name="steps")(rows(L, x))),
    "convolution": lambda L, x: recurrent(L, L.Conv1D(3, 1, name="window")(rows(L, x))),
    "attention": lambda L, x: mean(L, attended(L, rows(L, x))),
    "attention with a residual": with_a_residual,
    "sum of two masked": merged("Add", True),
    "sum with an unmasked": merged("Add", False),
    "concatenation with an unmasked": merged("Concatenate", False),
}


def built(library, program):
    library.backend.clear_session()
    x = library.Input(IDS.shape[1:], dtype="int32", name="ids")
    return library.Model(x, library.layers.Dense(2, name="head")(program(library.layers, x)))


@pytest.mark.parametrize("case", PROGRAMS)
def test_a_move_between_the_two_is_right_or_refused(case, tmp_path):
    old, new = built(tf_keras, PROGRAMS[case]), built(keras, PROGRAMS[case])
    randomise(old.weights)
    old.save(tmp_path / "old.h5")
    old.save(tmp_path / "old")
    new.export(tmp_path / "template", verbose=False)
    new.set_weights(old.get_weights())
    are_alike = np.allclose(new(IDS), old(IDS), atol=1e-5)
    for source in (tmp_path / "old.h5", tmp_path / "old"):
        target = built(keras, PROGRAMS[case])
        if are_alike:
            bridge.tf.restore(source, target)
            np.testing.assert_allclose(target(IDS), old(IDS), atol=1e-5)
        else:
            with pytest.raises(bridge.MismatchError, match="pass a mask of padding on by other rules"):
                bridge.tf.restore(source, target)
    if are_alike:
        bridge.convert(tmp_path / "old.h5", tmp_path / "out", like=tmp_path / "template")
        np.testing.assert_allclose(served(tmp_path / "out", IDS), old(IDS), atol=1e-5)
    else:
        with pytest.raises(bridge.MismatchError, match="mask"):
            bridge.convert(tmp_path / "old.h5", tmp_path / "out", like=tmp_path / "template")


@pytest.mark.parametrize("name", ["old.h5", "old"])
def test_layers_that_are_given_their_masks_fit(name, tmp_path):
    def with_masks(layers, x):
        mask = keras.ops.not_equal(x, 0)
        h = layers.GRU(3, name="first", return_sequences=True)(rows(layers, x), mask=mask)
        return layers.GRU(3, name="last")(h, mask=mask)

    (old := built(tf_keras, PROGRAMS["two recurrences"])).save(tmp_path / name)
    bridge.tf.restore(tmp_path / name, target := built(keras, with_masks))
    np.testing.assert_allclose(target(IDS), old(IDS), atol=1e-5)


@pytest.mark.parametrize(("version", "passes_it_on"), [("3.15.0", True), ("3.16.0", False)])
def test_a_file_goes_by_the_release_that_wrote_it(version, passes_it_on, tmp_path):
    def stack(passes):
        found = built(keras, PROGRAMS["two recurrences"])
        found.get_layer("first").supports_masking = passes
        return found

    (trained := stack(passes_it_on)).save(tmp_path / "now.keras")
    with zipfile.ZipFile(tmp_path / "now.keras") as now, zipfile.ZipFile(tmp_path / "m.keras", "w") as then:
        for name in now.namelist():
            then.writestr(name, json.dumps({"keras_version": version}) if name == "metadata.json" else now.read(name))
    bridge.tf.restore(tmp_path / "m.keras", target := stack(passes_it_on))
    np.testing.assert_array_equal(target(IDS), trained(IDS))
    with pytest.raises(bridge.MismatchError, match="last .*unmasked 'recurrence'"):
        bridge.tf.restore(tmp_path / "m.keras", stack(not passes_it_on))
