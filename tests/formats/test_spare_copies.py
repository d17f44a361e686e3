"""Exports in which Keras lists each variable twice."""

from contextlib import nullcontext
from itertools import count

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats.test_model_numbers import AMOUNTS, served
from tests.frameworks import tf

SEEDS = count()


def model(library, is_mirrored=False, dtype=None):
    layers = library.layers
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope() if is_mirrored else nullcontext():
        steps = [layers.Dense(2, name="a", dtype=dtype), layers.BatchNormalization(name="norm", dtype=dtype)]
        found = library.Sequential([library.Input((2,)), *steps, layers.Dense(2, name="b", dtype="float32")])
    random = np.random.default_rng(next(SEEDS))
    found.set_weights([random.uniform(0.5, 1.5, weight.shape) for weight in found.get_weights()])
    return found


@pytest.mark.parametrize(
    ("library", "is_mirrored", "dtype"),
    [(keras, True, None), (tf_keras, True, None), (tf_keras, False, "mixed_float16")],
    ids=["keras", "tf-keras", "mixed precision"],
)
def test_one_is_a_source_and_a_template_with_no_rules(library, is_mirrored, dtype, tmp_path):
    exported, plain = model(library, is_mirrored, dtype), model(library, dtype=dtype)
    exported.export(str(export := tmp_path / "export"))
    bridge.convert(export, tmp_path / "store")
    for path in (export, tmp_path / "store"):
        bridge.tf.restore(path, target := model(library, dtype=dtype))
        np.testing.assert_array_equal(target(AMOUNTS), exported(AMOUNTS))
    model(library, is_mirrored, dtype).export(str(tmp_path / "template"))
    bridge.convert(export, tmp_path / "again", like=tmp_path / "template")
    assert bridge.diff(export, tmp_path / "again").equal
    np.testing.assert_array_equal(served(tmp_path / "again", AMOUNTS), served(export, AMOUNTS))
    plain.save(str(tmp_path / "m.keras"))
    bridge.convert(tmp_path / "m.keras", tmp_path / "new", like=export)
    np.testing.assert_allclose(served(tmp_path / "new", AMOUNTS), plain(AMOUNTS), rtol=1e-2 if dtype else 1e-5)
    copies = tf.saved_model.load(str(tmp_path / "new"))._all_variables
    assert {copy.numpy().tobytes() for copy in copies} == {weight.tobytes() for weight in plain.get_weights()}


def test_a_like_variable_that_is_read_is_no_copy(tmp_path):
    tracked, other = (model(tf_keras) for _ in range(2))
    archive = tf_keras.export.ExportArchive()
    archive.track(tracked)
    archive.add_endpoint("serve", lambda x: other(tracked(x)), [tf.TensorSpec((None, 2))])
    archive.write_out(str(tmp_path / "export"))
    with pytest.raises(bridge.MismatchError, match="_all_variables"):
        bridge.tf.restore(tmp_path / "export", model(tf_keras))


def test_nor_is_a_seed_that_only_an_export_has_a_difference(tmp_path):
    source = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5), keras.layers.Dense(2)])
    source.save(tmp_path / "m.keras")
    source.export(str(tmp_path / "export"), verbose=False)
    assert bridge.diff(tmp_path / "m.keras", tmp_path / "export").equal
