"""One program on each Keras, whose releases pass a mask on by other rules. Their outputs say which moves are right."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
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


def from_a_state(layers, x):
    state = recurrent(layers, rows(layers, x, "more"), "first")
    return layers.GRU(3, name="last")(rows(layers, x), initial_state=state)


def nested(layers, x):
    library = keras if layers is keras.layers else tf_keras
    return library.Sequential([layers.Dense(3, name="inner"), layers.GRU(3, name="last")], name="nest")(rows(layers, x))


PROGRAMS = {
    "decoder with a state": from_a_state,
    "nested": nested,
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
    old.save_weights(tmp_path / "weights.h5")
    for source in (tmp_path / "old.h5", tmp_path / "old", tmp_path / "weights.h5"):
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


@pytest.mark.parametrize("merge", ["Add", "Concatenate"])
def test_each_keras_merges_the_masks_of_two_inputs_in_another_way(merge, tmp_path):
    def of_two(library):
        inputs = [library.Input(IDS.shape[1:], dtype="int32", name=name) for name in ("words", "tags")]
        both = [rows(library.layers, x, f"rows_{n}") for n, x in zip("ab", inputs, strict=True)]
        return library.Model(inputs, recurrent(library.layers, getattr(library.layers, merge)()(both)))

    (old := of_two(tf_keras)).save(tmp_path / "old.h5")
    old.save(tmp_path / "old")
    for source in (tmp_path / "old.h5", tmp_path / "old"):
        bridge.tf.restore(source, of_two(tf_keras))
        with pytest.raises(bridge.MismatchError, match="'of what any keeps' where .* 'of what all keep'"):
            bridge.tf.restore(source, of_two(keras))
    bridge.tf.restore(tmp_path / "old.h5", new := of_two(keras), exclude="static-architecture")
    assert not np.allclose(new([IDS, IDS[::-1]]), old([IDS, IDS[::-1]]), atol=1e-4)


def with_attention_pooling(library):
    numpy = keras.ops if library is keras else tf.experimental.numpy

    class Pooling(library.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.scores = library.layers.Dense(1, name="scores")

        def call(self, h, mask=None):
            weights = numpy.exp(self.scores(h))
            return numpy.sum(h * (weights if mask is None else numpy.where(mask[..., None], weights, 0.0)), 1)

    return built(library, lambda L, x: Pooling(name="pooling")(recurrent(L, rows(L, x), return_sequences=True)))


@pytest.mark.parametrize("name", ["old.h5", "old"])
def test_a_custom_layer_may_not_lose_its_mask(name, tmp_path):
    (old := with_attention_pooling(tf_keras)).save(tmp_path / name)
    bridge.tf.restore(tmp_path / name, alike := with_attention_pooling(tf_keras))
    np.testing.assert_array_equal(alike(IDS), old(IDS))
    with pytest.raises(bridge.MismatchError, match="pass a mask of padding on by other rules"):
        bridge.tf.restore(tmp_path / name, with_attention_pooling(keras))
    with_attention_pooling(keras).export(tmp_path / "template", verbose=False)
    with pytest.raises(bridge.MismatchError, match="pass a mask of padding on by other rules"):
        bridge.convert(tmp_path / name, tmp_path / "out", like=tmp_path / "template")


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_a_custom_layer_that_takes_no_mask_fits_its_own_file(library, tmp_path):
    class Last(library.layers.Layer):
        def call(self, h):
            return h[:, -1]

    def program(layers, x):
        return Last(name="end")(recurrent(layers, rows(layers, x), return_sequences=True))

    (trained := built(library, program)).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", target := built(library, program))
    np.testing.assert_array_equal(target(IDS), trained(IDS))


def test_a_checkpoint_of_tf_keras_shows_whose_masks_it_went_by(tmp_path):
    built(tf_keras, PROGRAMS["two recurrences"]).save_weights(str(tmp_path / "old"))
    with pytest.raises(bridge.MismatchError, match=r"last .*by other rules than in Keras 2"):
        bridge.tf.restore(tmp_path / "old", built(keras, PROGRAMS["two recurrences"]))
    bridge.tf.restore(tmp_path / "old", built(keras, PROGRAMS["two recurrences"]), exclude="static-architecture")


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
