"""Which feature meets which rows of a kernel, and which vocabulary."""

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import tf

FEATURES = {"age": tf.constant([[30.0], [50]]), "income": tf.constant([[1.0], [7]])}
ANOTHER_ORDER = "has its features or outputs in another order"


def wired(library, names):
    inputs = {name: library.Input((1,), name=name) for name in names}
    joined = library.layers.Concatenate()([library.layers.Activation("tanh")(inputs[name]) for name in names])
    return library.Model(inputs, library.layers.Dense(2, name="score")(joined))


def subclassed(library, names, first_input=FEATURES):
    class Net(library.Model):
        def call(self, features):
            return self.score(tf.concat([features[name] for name in names], -1))

    (model := Net()).score = library.layers.Dense(2)
    model(first_input)
    return model


def written(model, path):
    if path.suffix == ".saved":
        bridge.tf.save(path, model)
    elif path.suffix == ".export" and isinstance(model, keras.Model):
        model.export(str(path), verbose=False)
    else:
        model.save(str(path))
    return path


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
@pytest.mark.parametrize(
    ("make", "kind"),
    [(wired, "saved"), (wired, "keras"), (wired, "export"), (subclassed, "saved"), (subclassed, "export")],
)
def test_features_must_be_joined_in_the_checkpoints_order(library, make, kind, tmp_path):
    names = list(FEATURES)
    path = written(source := make(library, names), tmp_path / f"source.{kind}")
    bridge.tf.restore(path, same := make(library, names))
    np.testing.assert_array_equal(same(FEATURES), source(FEATURES))
    with pytest.raises(bridge.MismatchError, match=ANOTHER_ORDER):
        bridge.tf.restore(path, other := make(library, names[::-1]))
    with pytest.raises(bridge.MismatchError, match=ANOTHER_ORDER):
        bridge.convert(path, tmp_path / "new", like=written(other, tmp_path / "template.export"))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
@pytest.mark.parametrize("kind", ["saved", "export"])
def test_the_order_of_a_dict_of_inputs_does_not_matter(library, kind, tmp_path):
    backwards = dict(reversed(FEATURES.items()))
    path = written(source := subclassed(library, list(FEATURES), backwards), tmp_path / f"source.{kind}")
    for first_input in (FEATURES, backwards):
        bridge.tf.restore(path, same := subclassed(library, list(FEATURES), first_input))
        np.testing.assert_array_equal(same(FEATURES), source(FEATURES))


def adjacency(rows):
    matrix = tf.sparse.from_dense(np.float32(rows))
    return lambda x: tf.sparse.sparse_dense_matmul(matrix, x)


ARRANGEMENTS = {
    "edges": (adjacency([[0, 1], [1, 0]]), adjacency([[1, 0], [1, 0]])),
    "channels": (lambda x: x[..., ::-1], tf.identity),
    "columns": [lambda x, to=to: tf.stack([tf.unstack(x, axis=1)[at] for at in to], 1) for to in ([0, 1], [1, 0])],
    "other columns": [lambda x, at=at: tf.stack([tf.unstack(x, axis=1)[at]] * 2, 1) for at in (0, 1)],
    "projection": [lambda x, seed=seed: x @ tf.random.stateless_normal((2, 2), [7, seed]) for seed in (1, 2)],
}


@pytest.mark.parametrize("case", ARRANGEMENTS)
def test_so_must_a_graph_arrange_its_inputs(case, tmp_path):
    def export(name, arrange):
        module = tf.Module()
        module.w = tf.Variable(tf.random.normal((2, 2)))
        module.serve = tf.function(lambda x: arrange(x) @ module.w, [tf.TensorSpec((2, 2))], autograph=False)
        tf.saved_model.save(module, str(tmp_path / name))
        return tmp_path / name

    ours, other = ARRANGEMENTS[case]
    bridge.convert(source := export("source", ours), tmp_path / "new", like=export("same", ours))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(source, tmp_path / "refused", like=export("other", other))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_each_feature_keeps_its_vocabulary(library, tmp_path):
    teams = {"home": tf.constant([["a"], ["b"]]), "away": tf.constant([["a"], ["b"]])}

    class Match(library.Model):
        def call(self, x):
            return self.score(tf.cast(tf.concat([self.encoders[side](x[side]) for side in teams], -1), "float32"))

    def model(**vocabularies):
        (found := Match()).score = library.layers.Dense(2)
        found.encoders = {side: library.layers.StringLookup(vocabulary=list(v)) for side, v in vocabularies.items()}
        found(teams)
        return found

    bridge.tf.save(path := tmp_path / "saved", source := model(home="ab", away="ba"))
    bridge.tf.restore(path, same := model(away="ba", home="ab"))
    np.testing.assert_array_equal(same(teams), source(teams))
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(path, model(away="ab", home="ba"))
    exchanged = written(model(away="ab", home="ba"), tmp_path / "exchanged.export")
    export = written(source, tmp_path / "source.export")
    for checkpoint in (path, export):
        bridge.convert(checkpoint, tmp_path / "new", like=export, overwrite=True)
        with pytest.raises(bridge.MismatchError, match="another vocabulary"):
            bridge.convert(checkpoint, tmp_path / "refused", like=exchanged)
    bridge.tf.restore(export, model(home="ab", away="ba"))
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(export, model(away="ab", home="ba"))


def test_and_its_lookup_in_a_subclass_that_tf_keras_exported(tmp_path):
    features = {"user": tf.constant([["a"]]), "item": tf.constant([["x"]])}

    def model(first, second):
        class Recommender(tf_keras.Model):
            def call(self, given):
                return self.rows(self.users(given[first])) - self.rows(self.items(given[second]))

        found = Recommender()
        found.users, found.items = (tf_keras.layers.StringLookup(vocabulary=list(words)) for words in ("ab", "xy"))
        found.rows = tf_keras.layers.Embedding(3, 2)
        found(features)
        return found

    tf.saved_model.save(source := model("user", "item"), str(tmp_path / "export"))
    bridge.tf.restore(tmp_path / "export", same := model("user", "item"))
    np.testing.assert_array_equal(same(features), source(features))
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(tmp_path / "export", model("item", "user"))


def test_a_custom_layer_may_be_called_as_a_join_is(tmp_path):
    class Stack(keras.layers.Layer):
        def call(self, features):
            return tf.concat([features[name] for name in self.names], -1)

    def model(*names):
        inputs = {name: keras.Input((1,), name=name) for name in FEATURES}
        (stack := Stack()).names = names
        return keras.Model(inputs, keras.layers.Dense(2, name="score")(stack(inputs)))

    (source := model("age", "income"))(FEATURES)
    bridge.tf.restore(path := written(source, tmp_path / "m.export"), same := model("age", "income"))
    np.testing.assert_array_equal(same(FEATURES), source(FEATURES))
    with pytest.raises(bridge.MismatchError, match=ANOTHER_ORDER):
        bridge.tf.restore(path, model("income", "age"))


@pytest.mark.parametrize("columns", [lambda p: [p[:, at] for at in range(3)], lambda p: tf.unstack(p, axis=1)])
def test_each_label_must_be_the_key_of_the_same_column(columns, tmp_path):
    def classifier(*labels):
        def serve(x):
            return dict(zip(labels, columns(tf.nn.softmax(x @ found.w)), strict=True))

        found = tf.Module()
        found.w = tf.Variable(tf.random.normal((1, 3)))
        found.serve = tf.function(serve, [tf.TensorSpec((None, 1))], autograph=False)
        return found

    source, same, other = (classifier(*labels.split()) for labels in ("dog cat eel", "dog cat eel", "cat eel dog"))
    for name, model in {"source": source, "same": same, "other": other}.items():
        tf.saved_model.save(model, str(tmp_path / name))
    bridge.tf.save(tmp_path / "saved", source)
    for path in (tmp_path / "source", tmp_path / "saved"):
        bridge.convert(path, tmp_path / "new", like=tmp_path / "same", overwrite=True)
        published = tf.saved_model.load(str(tmp_path / "new"))
        np.testing.assert_array_equal(*(model.serve(FEATURES["age"])["cat"] for model in (published, source)))
        bridge.tf.restore(path, same)
        with pytest.raises(bridge.MismatchError, match=ANOTHER_ORDER):
            bridge.convert(path, tmp_path / "refused", like=tmp_path / "other")
        with pytest.raises(bridge.MismatchError, match=ANOTHER_ORDER):
            bridge.tf.restore(path, other)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_each_keras_has_its_own_way_from_rgb_to_bgr(library, tmp_path):
    def model(library):
        x = library.Input((2, 2, 3))
        return library.Model(
            x, library.layers.Dense(2, name="score")(library.applications.resnet50.preprocess_input(x))
        )

    images = np.arange(12, dtype="f4").reshape(1, 2, 2, 3)
    path = written(source := model(tf_keras), tmp_path / "m.h5")
    bridge.tf.restore(path, target := model(library))
    np.testing.assert_allclose(target(images), source(images), atol=1e-4)
