"""Layers that make other features of the same tokens, in every form that a model has."""

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import tf

WORDS = ["a", "b", "a b"]
TEXT = tf.constant([["A a b"], ["b"]])
TOKENS = tf.constant([["a", "a", "b"]])
IDS = tf.constant([[1, 1, 2]])
COUNTING = {"vocabulary": WORDS, "output_mode": "count"}
HOT = {"output_mode": "multi_hot"}
WEIGHTED = {"output_mode": "tf_idf", "idf_weights": [2.0, 3.0, 4.0]}
# A layer, its input, its options, and other options that give it the same shapes.
CASES = {
    "text, hot": ("TextVectorization", TEXT, COUNTING, HOT),
    "text, weighted": ("TextVectorization", TEXT, COUNTING, WEIGHTED),
    "ngrams": ("TextVectorization", TEXT, COUNTING, {"ngrams": 2}),
    "characters": ("TextVectorization", TEXT, COUNTING, {"split": "character"}),
    "unsplit": ("TextVectorization", TEXT, COUNTING, {"split": None}),
    "case": ("TextVectorization", TEXT, COUNTING, {"standardize": "strip_punctuation"}),
    "inverse": ("Normalization", tf.constant([[1.0, 5]]), {"mean": [1, 2], "variance": [3, 4]}, {"invert": True}),
    "lookup": ("StringLookup", TOKENS, COUNTING, HOT),
    "categories": ("CategoryEncoding", IDS, {"num_tokens": 4, "output_mode": "count"}, HOT),
    "hashes": ("Hashing", TOKENS, {"num_bins": 4, "output_mode": "count"}, HOT),
}


def forms(model, folder):
    folder.mkdir()
    bridge.tf.save(folder / "saved", model)
    if isinstance(model, keras.Model):
        model.export(str(folder / "export"), verbose=False)
    else:
        model.save(str(folder / "export"))
    if not hasattr(model, "inputs"):  # a subclass
        return [folder / "saved", folder / "export"]
    model.save(str(folder / "m.keras"))
    return [folder / "saved", folder / "export", folder / "m.keras"]


def require_alike(make, make_other, x, tmp_path):
    source, other = make(), make_other()
    for ours, theirs in zip(other.trainable_weights, source.trainable_weights, strict=True):
        ours.assign(theirs)
    assert not np.allclose(other(x), source(x))
    for name, (model, same, unlike) in {"a": (source, make, make_other), "b": (other, make_other, make)}.items():
        for path in forms(model, tmp_path / name):
            bridge.tf.restore(path, restored := same())
            np.testing.assert_array_equal(restored(x), model(x))
            with pytest.raises(bridge.MismatchError, match=r"has the (step|setting)"):
                bridge.tf.restore(path, unlike())
    with pytest.raises(bridge.MismatchError, match=r"has the (step|setting)"):
        bridge.convert(tmp_path / "a/saved", tmp_path / "refused", like=tmp_path / "b/export")


@pytest.mark.parametrize(
    ("library", "case"),
    [*((keras, case) for case in CASES), (tf_keras, "text, hot"), (tf_keras, "unsplit")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_tokens_must_become_features_in_the_same_way(library, case, tmp_path):
    kind, x, options, change = CASES[case]

    def model(given):
        layers = [getattr(library.layers, kind)(**given), library.layers.Dense(2, name="score")]
        return library.Sequential([library.Input(x.shape[1:], dtype=x.dtype.name), *layers])

    require_alike(lambda: model(options), lambda: model(options | change), x, tmp_path)


@pytest.mark.parametrize("other", [("count", "count"), ("multi_hot", "count")])
def test_each_of_several_layers_has_its_own_setting(other, tmp_path):
    def model(modes):
        given = keras.Input((3,), dtype="int32")
        features = [keras.layers.CategoryEncoding(4, mode)(given) for mode in modes]
        return keras.Model(given, keras.layers.Dense(2, name="score")(keras.layers.Concatenate()(features)))

    require_alike(lambda: model(("count", "multi_hot")), lambda: model(other), IDS, tmp_path)


def test_so_has_a_layer_in_a_subclass(tmp_path):
    class Net(keras.Model):
        def call(self, x):
            return self.score(self.text(x))

    def model(options):
        net = Net()
        net.text, net.score = keras.layers.TextVectorization(**options), keras.layers.Dense(2)
        net(TEXT)
        return net

    require_alike(lambda: model(COUNTING), lambda: model(COUNTING | HOT), TEXT, tmp_path)


@pytest.mark.parametrize("other", [4, None])
def test_text_must_be_cut_to_the_same_length(other, tmp_path):
    def model(length, words=WORDS):
        text = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=length, name="text")
        pooled = [keras.layers.Embedding(5, 2), keras.layers.GlobalAveragePooling1D()]
        return keras.Sequential([keras.Input((1,), dtype="string"), text, *pooled])

    require_alike(lambda: model(8), lambda: model(other), TEXT, tmp_path)
    with pytest.raises(bridge.MismatchError, match="exclude='text/static-number'"):
        bridge.tf.restore(tmp_path / "a/saved", model(other))
    bridge.tf.restore(tmp_path / "a/saved", model(other), exclude="text/static-number")
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(tmp_path / "a/saved", model(other, WORDS[::-1]), exclude="text/static-number")


def test_features_must_be_crossed_in_the_same_order(tmp_path):
    def model(order):
        given = {name: keras.Input((1,), dtype="int64", name=name) for name in ("age", "city")}
        cross = keras.layers.HashedCrossing(16, output_mode="one_hot")(tuple(given[name] for name in order))
        return keras.Model(given, keras.layers.Dense(2)(cross))

    x = {"age": tf.constant([[1], [7]], "int64"), "city": tf.constant([[3], [5]], "int64")}
    for path in forms(source := model(["age", "city"]), tmp_path / "source"):
        bridge.tf.restore(path, same := model(["age", "city"]))
        np.testing.assert_array_equal(same(x), source(x))
        with pytest.raises(bridge.MismatchError, match="another order"):
            bridge.tf.restore(path, model(["city", "age"]))


def test_tokens_must_be_padded_with_the_same_id(tmp_path):
    def model(padding):
        def embed(text):
            ids = tf.strings.to_hash_bucket_fast(tf.strings.split(text), 9)
            return tf.gather(found.rows, ids.to_tensor(padding, shape=[None, 4]))

        (found := tf.Module()).rows = tf.Variable(tf.random.normal((9, 2)))
        found.embed = tf.function(embed, [tf.TensorSpec((None,), tf.string)], autograph=False)
        return found

    tf.saved_model.save(source := model(0), str(tmp_path / "export"))
    bridge.tf.restore(tmp_path / "export", same := model(0))
    np.testing.assert_array_equal(same.embed(["a b"]), source.embed(["a b"]))
    with pytest.raises(bridge.MismatchError, match="padding=1"):
        bridge.tf.restore(tmp_path / "export", model(1))
