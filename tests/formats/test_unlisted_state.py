"""State that a graph has in unusual places. A copy of a template must serve as the source does, or be refused."""

import re

import keras
import numpy as np
import pytest

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import normal

v1, lookup = tf.compat.v1, tf.lookup
WORDS = ["cat", "dog", "eel"]
ASKED, X, ROWS = tf.constant([*WORDS, "yak"]), tf.constant(normal(3, 4)), tf.range(3, dtype="int64")
ANY_CONSTANT = {"exclude": "*/static-constant"}  # which does not excuse one that is shown to be stale


def module(path, x, function, **held):
    root = tf.Module()
    root.w = tf.Variable(normal(4, 4))
    for name, value in held.items():
        setattr(root, name, value)
    serve = tf.function(lambda x: function(root, x), input_signature=[tf.TensorSpec(x.shape, x.dtype)], autograph=False)
    tf.saved_model.save(root, path, serve)
    return x


def looked_up(path, table):
    return module(path, ASKED, lambda root, x: tf.gather(root.w, root.table.lookup(x)), table=table)


def anonymous(path, n):
    rows = lookup.KeyValueTensorInitializer(WORDS[:: -1 if n else 1], ROWS)
    return looked_up(path, lookup.StaticHashTable(rows, 3, experimental_is_anonymous=True))


def mutable(path, n):
    (table := lookup.experimental.MutableHashTable("string", "int64", 3 - n)).insert(WORDS, ROWS)
    return looked_up(path, table)


def ragged(path, n):
    def mean_of_rows(root, x):
        tags = tf.RaggedTensor.from_row_lengths(np.array([1, 0, 2, 3, 3]), [2 - n, 1 + n, 2])
        return tf.reduce_mean(tf.gather(root.w, tf.gather(tags, x)), 1)

    return module(path, ROWS, mean_of_rows)


def of_tf1(path, x, function):
    with tf.Graph().as_default(), v1.Session() as session:
        given = v1.placeholder(x.dtype, x.shape)
        output = function(given, v1.get_variable("w", (4, 4)))
        session.run(v1.global_variables_initializer())
        start = tf.group(v1.local_variables_initializer(), v1.tables_initializer())
        v1.saved_model.simple_save(session, path, {"x": given}, {"y": output}, start)
    return x


def local_mean(n):
    return v1.Variable(np.float32([1, 2, 3, n]), collections=["local_variables"])


EXPORTS = {
    "anonymous table": anonymous,
    "default of a mutable table": mutable,
    "ragged rows": ragged,
    "ids as an output": lambda path, n: module(path, X, lambda root, x: (tf.constant([7, 8, 9 + n]), x @ root.w)),
    "range of ids": lambda path, n: module(
        path, X, lambda root, x: tf.gather(tf.range(100 + n, 104 + n), tf.argmax(x @ root.w, -1))
    ),
    "large offset": lambda path, n: module(path, ROWS + 2**25 + 1, lambda root, x: tf.gather(root.w, x - (2**25 + n))),
    "local variable": lambda path, n: of_tf1(path, X, lambda x, w: (x - local_mean(n)) @ w),
    "default of an input": lambda path, n: of_tf1(
        path, X, lambda x, w: x @ w / v1.placeholder_with_default(1.5 + n, ())
    ),
}


def served(path, x):
    loaded = tf.saved_model.load(str(path))
    return np.concatenate([np.ravel(y) for y in tf.nest.flatten(loaded.signatures["serving_default"](x))])


@pytest.mark.parametrize("case", EXPORTS)
def test_a_template_must_have_the_same(case, tmp_path):
    x, *_ = (EXPORTS[case](str(tmp_path / name), n) for name, n in {"source": 0, "same": 0, "other": 1}.items())
    bridge.convert(tmp_path / "source", tmp_path / "new", like=tmp_path / "same")
    np.testing.assert_array_equal(served(tmp_path / "new", x), served(tmp_path / "source", x))
    with pytest.raises(bridge.MismatchError, match="outside its variables"):
        bridge.convert(tmp_path / "source", tmp_path / "refused", like=tmp_path / "other")


def test_a_table_that_was_filled_from_a_variable_when_it_was_loaded(tmp_path):
    def export(name, words):
        def rows(x, w):
            filling = lookup.KeyValueTensorInitializer(v1.get_variable("words", initializer=words), [0, 1, 2])
            return tf.gather(w, lookup.StaticHashTable(filling, 3).lookup(x))

        of_tf1(str(tmp_path / name), ASKED, rows)
        return tf.saved_model.load(str(tmp_path / name))

    export("source", WORDS)
    bridge.tf.restore(tmp_path / "source", same := export("same", WORDS))
    np.testing.assert_array_equal(
        np.ravel(same.signatures["serving_default"](ASKED)["y"]), served(tmp_path / "source", ASKED)
    )
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        bridge.tf.restore(tmp_path / "source", export("other", WORDS[::-1]))


def test_the_first_values_of_a_partitioned_variable_are_no_state(tmp_path):
    def partitioned(x, w):
        bias = v1.get_variable("b", (4,), initializer=v1.zeros_initializer, partitioner=v1.fixed_size_partitioner(2))
        return x @ w + tf.convert_to_tensor(bias)

    of_tf1(str(tmp_path / "1"), X, partitioned)
    assert sorted(bridge.open(tmp_path / "1")) == ["b", "w"]
    bridge.convert(new := {"w": normal(4, 4), "b": normal(4)}, tmp_path / "2", like=tmp_path / "1")
    np.testing.assert_allclose(served(tmp_path / "2", X), np.ravel(X @ new["w"] + new["b"]), atol=1e-5)


def test_a_constant_that_has_some_rows_of_a_table(tmp_path):
    items = tf.Variable(normal(30, 4))
    rows = tf.nn.l2_normalize(items[1:], 1)
    module(str(tmp_path / "1"), ROWS, lambda root, x: tf.gather(rows, x) @ root.w, items=items)
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        bridge.convert({"w": normal(4, 4), "items": normal(30, 4)}, tmp_path / "2", like=tmp_path / "1", **ANY_CONSTANT)


def test_rows_that_an_unread_tower_may_have_worked_out(tmp_path):
    angles = np.arange(9, dtype="f4")[:, None] / np.float32([1, 100])
    tower = tf.Variable(normal(6, 4))
    tables = {"tower": tf.tanh(normal(9, 6) @ tower), "positions": np.hstack([np.sin(angles), np.cos(angles)])}
    for name, rows in tables.items():
        module(str(tmp_path / name), ROWS, lambda root, x, rows=rows: tf.gather(rows, x) @ root.w, tower=tower)
    new = {"w": normal(4, 4), "tower": normal(6, 4)}
    bridge.convert(new, tmp_path / "new", like=tmp_path / "positions")
    np.testing.assert_allclose(served(tmp_path / "new", ROWS), np.ravel(tables["positions"][:3] @ new["w"]), atol=1e-5)
    with pytest.raises(bridge.MismatchError, match="made from its old value"):
        bridge.convert(new, tmp_path / "refused", like=tmp_path / "tower", **ANY_CONSTANT)


def test_an_index_of_two_items_is_one_but_a_table_of_distances_is_not(tmp_path):
    prompts, distances = normal(6, 2), -0.25 * np.abs(np.float32(np.arange(6) - np.arange(3)[:, None]))
    for name, end in {"prompts": lambda y: y @ prompts, "distances": lambda y: y + distances}.items():
        module(str(tmp_path / name), X, lambda root, x, end=end: end(x @ root.w @ root.v), v=tf.Variable(normal(4, 6)))
    new = {"w": normal(4, 4), "v": normal(4, 6)}
    bridge.convert(new, tmp_path / "new", like=tmp_path / "distances")
    np.testing.assert_allclose(served(tmp_path / "new", X), np.ravel(X @ new["w"] @ new["v"] + distances), atol=1e-4)
    with pytest.raises(bridge.MismatchError, match="retrieval index"):
        bridge.convert(new, tmp_path / "refused", like=tmp_path / "prompts")


def test_so_is_a_square_one_of_four_items_whatever_its_values(tmp_path):
    codes = np.float32([[1, -1, 1, 1], [1, 1, -1, 1], [-1, 1, 1, 1], [1, 1, 1, -1]])
    module(str(tmp_path / "1"), X, lambda root, x: x @ root.w @ codes)
    with pytest.raises(bridge.MismatchError, match="If the old weights made it"):
        bridge.convert({"w": normal(4, 4)}, tmp_path / "2", like=tmp_path / "1")


def test_an_index_that_the_served_weights_may_have_made(tmp_path):
    index = normal(30, 4)
    module(str(tmp_path / "1"), X, lambda root, x: x @ root.w @ tf.transpose(tf.nn.l2_normalize(index, 1)))
    unit, new = index / np.linalg.norm(index, axis=1, keepdims=True), {"kernel": normal(4, 4)}
    port = bridge.jax.trace(new, X.numpy(), call=lambda p, x: x @ p["kernel"] @ unit.T)
    rules = bridge.suggest(port, like=bridge.tf.trace(tmp_path / "1", X.numpy()))
    with pytest.raises(bridge.MismatchError, match="retrieval index") as refusal:
        bridge.jax.save(tmp_path / "2", new, like=tmp_path / "1", rules=rules)
    waived = re.findall("exclude='(.*?)'", str(refusal.value))
    bridge.jax.save(tmp_path / "2", new, like=tmp_path / "1", rules=rules, exclude=waived)
    np.testing.assert_allclose(served(tmp_path / "2", X), np.ravel(X @ new["kernel"] @ unit.T), atol=1e-5)


@pytest.mark.parametrize("use", ["looked up", "subtracted"])
def test_rows_that_a_served_tower_may_have_worked_out(use, tmp_path):
    def serve(root, x):
        own = tf.tanh(x @ root.tower)
        return tf.concat([own, tf.gather(rows, ROWS)], 0) @ root.w if use == "looked up" else own[:, None] - rows

    tower = tf.Variable(normal(4, 4))
    rows = tf.concat([tf.zeros((1, 4)), tf.tanh(normal(5, 4) @ tower)], 0)
    module(str(tmp_path / "1"), X, serve, tower=tower)
    new = {"w": normal(4, 4), "tower": normal(4, 4)}
    with pytest.raises(bridge.MismatchError, match="If the old weights made it") as refusal:
        bridge.convert(new, tmp_path / "2", like=tmp_path / "1", partial=True)
    assert re.findall("exclude='(.*?static-.+)'", str(refusal.value))
    bridge.convert(tmp_path / "1", tmp_path / "same", like=tmp_path / "1")
    np.testing.assert_array_equal(served(tmp_path / "same", X), served(tmp_path / "1", X))


def test_a_frozen_table_needs_no_waiver_if_no_weight_could_have_made_it(tmp_path):
    rows, new = normal(9, 6), {"w": normal(4, 4), "first": normal(6, 4)}
    first = tf.Variable(normal(6, 4))
    module(str(tmp_path / "1"), ROWS, lambda root, x: tf.gather(rows, x) @ root.first @ root.w, first=first)
    bridge.convert(new, tmp_path / "2", like=tmp_path / "1")
    np.testing.assert_allclose(served(tmp_path / "2", ROWS), np.ravel(rows[:3] @ new["first"] @ new["w"]), atol=1e-4)


@pytest.mark.parametrize("endpoint", ["whole", "without the last layer"])
def test_a_subclass_that_calls_its_like_layers_in_another_order_than_it_lists_them(endpoint, tmp_path):
    def model(order):
        made = type("Net", (keras.Model,), {"call": lambda self, x: self.c(self.b(self.a(x)))})()
        for name in order:
            setattr(made, name, keras.layers.Dense(4, "tanh"))
        made(X)
        return made

    def exported(name, made):
        (archive := keras.export.ExportArchive()).track(made)
        call = made.__call__ if endpoint == "whole" else lambda x: made.b(made.a(x))
        archive.add_endpoint("serve", call, input_signature=[tf.TensorSpec(X.shape)])
        archive.write_out(tmp_path / name, verbose=False)
        return tmp_path / name

    path = exported("source", source := model("abc"))
    bridge.tf.restore(path, same := model("abc"))
    np.testing.assert_array_equal(same(X), source(X))
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.tf.restore(path, model("bac"))
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(path, tmp_path / "refused", like=exported("template", model("bac")))
    bridge.tf.save(tmp_path / "saved", tf.train.Checkpoint(net=model("bac")))
    with pytest.raises(bridge.MismatchError, match="neither names nor positions"):
        bridge.convert(tmp_path / "saved", tmp_path / "refused", like=path)


def test_a_port_that_takes_ids_must_mask_those_that_the_words_model_does(tmp_path):
    layers = keras.layers
    tokens = layers.TextVectorization(vocabulary=WORDS, output_sequence_length=2)
    steps = [tokens, layers.Embedding(5, 4, mask_zero=True), layers.GlobalAveragePooling1D()]
    keras.Sequential([keras.Input((1,), dtype="string"), *steps]).export(tmp_path / "1", verbose=False)
    sentences = np.array([["cat dog"], ["eel cat"]], object)
    source, ids = bridge.tf.trace(tmp_path / "1", sentences), np.int32(tokens(sentences))

    def check_of(call):
        return bridge.suggest(source, like=bridge.jax.trace({"rows": normal(5, 4)}, ids, call=call)).check

    assert check_of(lambda p, ids: jax.numpy.mean(p["rows"][ids], 1, where=(ids != 0)[..., None])).ok
    with pytest.warns(bridge.BridgeWarning, match="masks an id that it looks up"):
        check_of(lambda p, ids: p["rows"][ids].mean(1))
