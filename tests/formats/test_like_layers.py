"""Models with several preprocessing layers of one class, and models in both versions of Keras."""

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats.test_model_numbers import OUTSIDE, files_of
from tests.frameworks import tf

TEXTS = [tf.constant([["A a! c"]])] * 2


def of_two_texts(library, **options):
    layers = library.layers
    inputs = [library.Input((1,), dtype="string", name=name) for name in "ab"]
    first = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    second = layers.TextVectorization(vocabulary=["a", "c"], **{"output_mode": "count", **options})
    return library.Model(inputs, layers.Dense(1, name="fc")(layers.concatenate([first(inputs[0]), second(inputs[1])])))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_one_layers_steps_do_not_answer_for_anothers(library, tmp_path):
    source = of_two_texts(library)
    source.save(str(path := tmp_path / "m.keras"))
    (source.export if library is keras else source.save)(str(tmp_path / "export"))
    for given in (path, tmp_path / "export"):
        bridge.tf.restore(given, same := of_two_texts(library))
        np.testing.assert_array_equal(same(TEXTS), source(TEXTS))
        for options in ({"standardize": "lower"}, {"standardize": None}, {"output_mode": "multi_hot"}):
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                bridge.tf.restore(given, of_two_texts(library, **options))


def test_layers_that_keras_counted_from_another_start_pair_in_order(tmp_path):
    def model(start, words="abc"):
        inputs = [keras.Input((1,), dtype="string", name=name) for name in "xyz"]
        names = [f"string_lookup_{number}" for number in range(start, start + 3)]
        lookups = [
            keras.layers.StringLookup(vocabulary=[w], output_mode="one_hot", name=n)
            for w, n in zip(words, names, strict=True)
        ]
        joined = keras.layers.concatenate([lookup(x) for lookup, x in zip(lookups, inputs, strict=True)])
        return keras.Model(inputs, keras.layers.Dense(1, name="fc")(joined))

    (source := model(8)).save(tmp_path / "m.keras")
    bridge.tf.restore(tmp_path / "m.keras", target := model(9))
    features = [tf.constant([[word]]) for word in "abc"]
    np.testing.assert_array_equal(target(features), source(features))
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(tmp_path / "m.keras", model(9, "bca"))


def test_a_gru_has_the_same_numbers_in_both_versions(tmp_path):
    def model(library):
        return library.Sequential([library.Input((4, 3)), library.layers.GRU(3, name="gru")], name="net")

    (source := model(tf_keras)).save(str(tmp_path / "source"))
    bridge.convert(tmp_path / "source", tmp_path / "new", like=files_of(model(keras), tmp_path / "files")[-1])
    x = np.ones((1, 4, 3), "f4")
    published = tf.saved_model.load(str(tmp_path / "new"))
    np.testing.assert_allclose(published.serve(x), source(x), atol=1e-6)


def test_a_vectorizer_of_tf_keras_with_a_function_of_its_own_is_saved(tmp_path):
    def model():
        text = tf_keras.layers.TextVectorization(standardize=lambda s: tf.strings.lower(s), output_sequence_length=3)
        text.adapt(["a a b c"])
        return tf_keras.Sequential([tf_keras.Input((1,), dtype="string"), text, tf_keras.layers.Embedding(8, 2)])

    bridge.tf.save(tmp_path / "saved", source := model())
    bridge.tf.restore(tmp_path / "saved", target := model())
    np.testing.assert_array_equal(target(TEXTS[0]), source(TEXTS[0]))


def test_nor_do_they_pair_in_the_order_in_which_they_were_made(tmp_path):
    def model(**features):
        inputs = {name: keras.Input((1,), dtype="string", name=name) for name in features}
        encoded = []
        for name, (words, number) in features.items():
            lookup = keras.layers.StringLookup(vocabulary=words, output_mode="one_hot", name=f"string_lookup_{number}")
            encoded.append(lookup(inputs[name]))
        return keras.Model(inputs, keras.layers.Dense(1, name="fc")(keras.layers.concatenate(encoded)))

    model(x=(["a"], 1), y=(["b"], 2)).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(tmp_path / "m.keras", model(x=(["b"], 3), y=(["a"], 2)))


def test_channels_that_are_stacked_as_they_were_are_not_reversed(tmp_path):
    def model(step):
        x = keras.Input((3,))
        return keras.Model(x, keras.layers.Dense(1, name="fc")(step(x)))

    model(lambda x: x[..., ::-1]).save(tmp_path / "m.keras")
    with pytest.raises(bridge.MismatchError, match="reversal"):
        bridge.tf.restore(tmp_path / "m.keras", model(lambda x: keras.ops.stack([x[..., at] for at in range(3)], -1)))
