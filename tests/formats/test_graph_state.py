"""Vocabularies, tables and statistics outside the variables, judged by what stock TF then serves."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tf_keras

import bridge
from tests.formats import exported_models
from tests.frameworks import tf

v1 = tf.compat.v1
WORDS = np.array([["cat"], ["eel"], ["fox"]], object)
AMOUNTS = np.float32([[1, 2], [3, 5], [0, 9]])
INPUTS = [tf.constant(WORDS), tf.constant(AMOUNTS)]
KINDS = {"export": keras, "tf-keras": tf_keras, "m.keras": keras}


def recommender(library, text="cat dog dog eel eel eel", amounts=AMOUNTS, level=1.0):
    layers = library.layers
    words, numbers = library.Input((1,), dtype="string"), library.Input((2,))
    lookup, norm = layers.StringLookup(name="words"), layers.Normalization(name="norm")
    lookup.adapt(text.split())
    norm.adapt(amounts)
    embedded = layers.Flatten()(layers.Embedding(4, 2, name="embed")(lookup(words)))
    given = layers.Normalization(mean=[level, 2.0], variance=[4.0, 9.0], name="given")
    joined = layers.Concatenate()([embedded, norm(numbers), given(numbers)])
    return library.Model([words, numbers], layers.Dense(1, name="score")(joined), name="net")


def write(model, path):
    if path.name == "export":
        model.export(str(path))
    else:
        model.save(str(path))
    return path


def served(path):
    if path.suffix == ".keras":
        return keras.models.load_model(path)(INPUTS)
    loaded = tf.saved_model.load(str(path))
    return (loaded.serve if path.name == "export" else loaded)(INPUTS)


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    return {kind: write(recommender(library), folder / kind) for kind, library in KINDS.items()}


def saved(model, folder):
    return write(model, folder / "source.keras")


@pytest.mark.parametrize("kind", KINDS)
def test_a_vocabulary_is_carried_through_every_format(templates, kind, tmp_path):
    checkpoint = bridge.open(templates[kind])
    assert checkpoint["words/static-keys"].read().tolist() == [b"eel", b"dog", b"cat"]
    assert checkpoint["words/static-values"].read().tolist() == [1, 2, 3]
    assert checkpoint["given/static-variance"].read().tolist() == [4, 9]
    for to in ("orbax", "tf", "npz", "safetensors", "flax"):
        report = bridge.convert(checkpoint, tmp_path / to, to=to)
        assert bridge.open(tmp_path / to)["words/static-keys"].read().tolist() == [b"eel", b"dog", b"cat"]
        assert not report.notes


@pytest.mark.parametrize("kind", KINDS)
def test_new_weights_are_served_with_the_same_vocabulary_and_statistics(templates, kind, tmp_path):
    model = recommender(keras)
    out = tmp_path / kind
    bridge.convert(saved(model, tmp_path), out, like=templates[kind], partial=True)
    np.testing.assert_allclose(served(out), model(INPUTS), atol=1e-6)


@pytest.mark.parametrize(
    ("change", "layer", "kinds"),
    [
        ({"text": "eel dog dog cat cat cat"}, "words", KINDS),
        ({"level": 7.0}, "given", KINDS),
        ({"amounts": 3 * AMOUNTS}, "norm/mean", ["export"]),
    ],
)
def test_a_template_that_would_serve_its_own_is_refused(templates, change, layer, kinds, tmp_path):
    source = saved(recommender(keras, **change), tmp_path)
    assert not bridge.diff(source, templates["m.keras"], include=layer.partition("/")[0]).equal
    for kind in kinds:
        with pytest.raises(bridge.MismatchError) as caught:
            bridge.convert(source, tmp_path / kind, like=templates[kind], partial=True, resize=True)
        assert layer in dict(caught.value.problems)
        assert not (tmp_path / kind).exists()
    for live in (tf.saved_model.load(str(templates["export"])), recommender(keras)):
        if layer != "norm/mean" or not isinstance(live, keras.Model):
            with pytest.raises(bridge.MismatchError):
                bridge.tf.restore(source, live, partial=True)


def test_statistics_of_tf_keras_are_not_published_either(templates, tmp_path):
    with pytest.raises(bridge.MismatchError, match=r"variance +the graph computes with a constant"):
        bridge.convert({"variance": np.float32([5, 6])}, tmp_path / "out", like=templates["tf-keras"], partial=True)


def test_a_target_with_no_vocabulary_yet_or_other_idf_weights_is_refused(tmp_path):
    def text_model(*documents, mode="tf_idf"):
        layer = keras.layers.TextVectorization(4, output_mode=mode, pad_to_max_tokens=True, name="text")
        if documents:
            layer.adapt(list(documents))
        words = keras.Input((1,), dtype="string")
        return keras.Model(words, keras.layers.Dense(1, name="score")(layer(words)))

    (tmp_path / "other").mkdir()
    source = write(text_model("a a b", "a"), tmp_path / "export")
    with pytest.raises(bridge.MismatchError, match=r"text +the target has another set of IDF weights"):
        bridge.convert(source, tmp_path / "out", like=write(text_model("a a b", "a b"), tmp_path / "other/export"))
    bridge.tf.restore(source, same := text_model("a a b", "a"))
    bridge.convert(write(same, tmp_path / "same.keras"), tmp_path / "again", like=source)
    blank = text_model(mode="count")  # Keras cannot save one that lacks its IDF weights
    with pytest.raises(bridge.MismatchError, match=r"text +the target has another vocabulary"):
        bridge.tf.restore(source, blank, partial=True)
    with pytest.raises(bridge.MismatchError, match=r"text +the target has another vocabulary"):
        bridge.convert(source, tmp_path / "out.keras", like=write(blank, tmp_path / "blank.keras"), partial=True)


class Tower(keras.layers.Layer):
    def __init__(self, vocabularies, user_ids, mean, widths=(3, 2), **options):
        super().__init__(**options)
        self.given = {"vocabularies": vocabularies, "user_ids": user_ids, "mean": mean, "widths": widths}
        self.words = keras.layers.StringLookup(vocabulary=vocabularies["words"], mask_token="")
        self.users = keras.layers.IntegerLookup(vocabulary=user_ids)
        self.norm = keras.layers.Normalization(mean=mean, variance=[4.0, 9.0])
        self.embed = keras.layers.Embedding(64, 2)

    def build(self, shapes):
        self.norm.build(shapes[1])
        self.embed.build(())

    def call(self, inputs):
        words, amounts = inputs
        ids = self.words(words[:, 0]) + self.users(tf.cast(amounts[:, 0], "int64"))
        return self.embed(ids) + self.norm(amounts)

    def get_config(self):
        return super().get_config() | self.given


def towered(words="cat dog eel", first_user=1, level=1.0):
    inputs = [keras.Input((1,), dtype="string"), keras.Input((2,))]
    tower = Tower({"words": words.split()}, np.arange(first_user, first_user + 40), [level, 2.0])
    return keras.Model(inputs, tower(inputs))


@pytest.mark.parametrize("change", [{}, {"words": "eel dog cat"}, {"first_user": 2}, {"level": 5.0}])
def test_what_a_custom_layer_was_given_must_be_the_sources(change, tmp_path):
    model, other = towered(), towered(**change)
    source = saved(model, tmp_path)
    (tmp_path / "new").mkdir()
    for given, kind in ((source, "m.keras"), (source, "export"), (write(model, tmp_path / "source.h5"), "m.h5")):
        template = write(other, tmp_path / kind)
        with pytest.raises(bridge.MismatchError, match="outside its variables") if change else nullcontext():
            bridge.convert(given, tmp_path / "new" / kind, like=template)
    with pytest.raises(bridge.MismatchError, match="outside its variables") if change else nullcontext():
        bridge.tf.restore(source, other)
    if not change:
        assert np.allclose(served(tmp_path / "new" / "export"), model(INPUTS))
        assert np.array_equal(other(INPUTS), model(INPUTS))


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "tf_keras"])
def test_so_must_an_array_in_a_functional_models_wiring(library, tmp_path):
    def model(level):
        amounts = library.Input((2,))
        return library.Model(amounts, library.layers.Dense(1)(amounts - np.float32([level, 2])))

    first, same, other = model(1), model(1), model(5)
    source = saved(first, tmp_path)
    with pytest.raises(bridge.MismatchError, match="another constant"):
        bridge.tf.restore(source, other)
    for kind in ("m.keras", "export"):
        with pytest.raises(bridge.MismatchError, match="another constant"):
            bridge.convert(source, tmp_path / f"new_{kind}", like=write(other, tmp_path / kind))
    bridge.convert(source, tmp_path / "new", like=write(same, tmp_path / "export"))
    assert np.allclose(tf.saved_model.load(str(tmp_path / "new")).serve(AMOUNTS), first(AMOUNTS))
    bridge.tf.restore(source, same)
    assert np.array_equal(same(AMOUNTS), first(AMOUNTS))


def test_a_save_remembers_a_layers_mean_and_not_what_it_keeps_of_its_last_call(tmp_path):
    class Centred(keras.layers.Layer):
        def __init__(self, level):
            super().__init__()
            self.mean = np.float32([level, 2])

        def call(self, x):
            return x - self.mean

    first, same, other = (keras.Sequential([keras.Input((2,)), Centred(n), keras.layers.Dense(1)]) for n in (1, 1, 5))
    first.layers[0].last, same.layers[0].last = np.float32([1, 0]), np.float32([0, 1])
    first.layers[0].z_mean, same.layers[0].z_mean = tf.constant([[1.0, 0]]), tf.constant([[0.0, 1]])
    bridge.tf.save(tmp_path / "saved", first)
    with pytest.raises(bridge.MismatchError, match="another constant"):
        bridge.tf.restore(tmp_path / "saved", other)
    bridge.tf.restore(tmp_path / "saved", same)
    assert np.array_equal(same(AMOUNTS), first(AMOUNTS))


def test_given_idf_weights_are_alike_in_a_configuration_and_in_a_graph(tmp_path):
    text = keras.layers.TextVectorization(vocabulary=["cat", "eel"], idf_weights=[1.0, 3.0], output_mode="tf_idf")
    model = keras.Sequential([keras.Input((1,), dtype="string"), text, keras.layers.Dense(1)])
    bridge.convert(write(model, tmp_path / "m.h5"), tmp_path / "new", like=write(model, tmp_path / "export"))
    assert np.allclose(tf.saved_model.load(str(tmp_path / "new")).serve(INPUTS[0]), model(INPUTS[0]))


def test_a_mask_of_features_must_be_the_sources(tmp_path):
    def export(name, mask):
        module = tf.Module()
        module.w = tf.Variable([1.0, 2.0])
        signature = [tf.TensorSpec((2,))]
        module.serve = tf.function(lambda x: tf.where(mask, x, 0.0) * module.w, signature, autograph=False)
        tf.saved_model.save(module, str(tmp_path / name))
        return tmp_path / name

    with pytest.raises(bridge.MismatchError, match="another constant"):
        bridge.convert(export("first", [True, False]), tmp_path / "new", like=export("other", [False, True]))


def test_a_restore_reaches_a_model_that_has_predicted(tmp_path):
    source, live = recommender(keras, amounts=3 * AMOUNTS), recommender(keras)
    live.predict(INPUTS, verbose=0)
    bridge.tf.restore(saved(source, tmp_path), live, partial=True)
    np.testing.assert_allclose(live.predict(INPUTS, verbose=0), source(INPUTS), atol=1e-6)


def test_a_trip_through_jax_needs_no_place_for_the_vocabulary(templates, tmp_path):
    template = templates["export"]
    weights = ["embed", "score"]
    like = bridge.jax.load(template, include=weights)
    params = bridge.jax.load(template, like=like, exclude="norm")
    params["score"]["bias"] += 1
    bridge.jax.save(tmp_path / "export", params, like=template, partial=True)
    np.testing.assert_allclose(served(tmp_path / "export"), served(template) + 1, atol=1e-6)


def test_tables_of_a_module_from_tensors_and_from_a_file(tmp_path):
    def export(name, lines, ids):
        (tmp_path / "words.txt").write_text(lines)
        module = tf.Module()
        module.w = tf.Variable([1.0, 2.0])
        from_file = tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), tf.string, 1, tf.int64, -1, delimiter=","
        )
        module.words = tf.lookup.StaticHashTable(from_file, -1)
        module.ids = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(list(ids), list(ids.values())), 0.0)
        tf.saved_model.save(module, str(tmp_path / name))
        return tmp_path / name

    first = export("first", "x,cat\r\ny,dog\r\n", {5: 0.5, 6: 1.5})
    tree = bridge.jax.load(first)
    assert tree["words"]["static-keys"].tolist() == [b"cat", b"dog"]
    assert tree["ids"]["static-values"].tolist() == [0.5, 1.5]
    bridge.jax.save(tmp_path / "same", tree, like=export("reordered", "a,cat\nb,dog", {6: 1.5, 5: 0.5}))
    bridge.tf.restore(first, tf.saved_model.load(str(tmp_path / "same")))
    with pytest.raises(bridge.MismatchError) as caught:
        bridge.jax.save(tmp_path / "out", tree, like=export("other", "x,dog\ny,cat\n", {5: 1.5, 6: 0.5}))
    assert set(dict(caught.value.problems)) == {"words", "ids"}


def test_a_selection_or_a_rule_does_not_hide_another_vocabulary(templates, tmp_path):
    model = recommender(keras, text="eel dog dog cat cat cat")
    source, template = saved(model, tmp_path), templates["export"]
    dropping = bridge.Rules([bridge.Rule("words/{part}", drop=True)])
    for options in ({"include": "embed"}, {"exclude": "words"}, {"rules": dropping}):
        with pytest.raises(bridge.MismatchError, match=r"words +the target has another vocabulary"):
            bridge.convert(bridge.open(source, **options), tmp_path / "out", like=template, partial=True)
    with pytest.raises(bridge.MismatchError, match=r"words +the target has another vocabulary"):
        bridge.tf.save(tmp_path / "out", model, like=template, partial=True)
    bridge.convert(source, tmp_path / "on_purpose", like=template, partial=True, exclude="words/static-*")
    live = recommender(keras)
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):  # one-hot tokens could feed it too
        bridge.tf.restore(source, live, include="score", partial=True)
    bridge.tf.restore(source, live, include="score", exclude="words/static-*", partial=True)
    assert np.array_equal(live.get_layer("score").kernel, model.get_layer("score").kernel)


def test_rules_from_a_live_trace_remember_its_vocabulary(templates, tmp_path):
    model = recommender(keras)
    trace = bridge.tf.trace(model, INPUTS)
    like = {"embed": {"embedding": np.zeros((4, 2), "f4")}}
    rules = bridge.suggest(trace, like=like, include="embed")
    tree = bridge.jax.load(trace, like=like, rules=rules, include="embed", partial=True)
    back = bridge.Rules.from_toml(rules.to_toml()).inverse()
    bridge.jax.save(tmp_path / "same.keras", tree, like=templates["m.keras"], rules=back, partial=True)
    other = saved(recommender(keras, text="eel dog dog cat cat cat"), tmp_path)
    with pytest.raises(bridge.MismatchError, match=r"words +the target has another vocabulary"):
        bridge.jax.save(tmp_path / "other.keras", tree, like=other, rules=back, partial=True)


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors", "npz", "flax"])
def test_a_save_of_a_live_model_remembers_its_vocabulary(to, templates, tmp_path):
    model, other = recommender(keras), recommender(keras, text="eel dog dog cat cat cat")
    bridge.tf.save(tmp_path / "saved", model, to=to)
    assert not [name for name in bridge.open(tmp_path / "saved") if "static-" in name]
    bridge.convert(tmp_path / "saved", tmp_path / "again", names="paths" if to == "tf" else "auto")
    for source in (tmp_path / "saved", tmp_path / "again"):
        with pytest.raises(bridge.MismatchError, match=r"words +the target has another vocabulary"):
            bridge.tf.restore(source, other)
    same = recommender(keras)
    bridge.tf.restore(tmp_path / "saved", same)
    np.testing.assert_array_equal(same(INPUTS), model(INPUTS))
    bridge.convert(tmp_path / "saved", tmp_path / "export", like=templates["export"], partial=True)
    np.testing.assert_allclose(served(tmp_path / "export"), model(INPUTS), atol=1e-6)
    bridge.tf.restore(tmp_path / "saved", other, exclude="words/static-*")
    np.testing.assert_array_equal(other.get_layer("embed").embeddings, model.get_layer("embed").embeddings)


def test_a_save_of_a_live_model_remembers_its_statistics_and_its_id_for_unknown_tokens(templates, tmp_path):
    bridge.tf.save(tmp_path / "saved", recommender(keras, level=5.0))
    with pytest.raises(bridge.MismatchError, match=r"given +the target has another mean"):
        bridge.convert(tmp_path / "saved", tmp_path / "export", like=templates["export"], partial=True)

    def lookup(**options):
        words = keras.layers.StringLookup(vocabulary=["cat", "dog"], **options)
        return keras.Sequential([keras.Input((1,), dtype="string"), words, keras.layers.Embedding(4, 2)])

    bridge.tf.save(tmp_path / "hashed", lookup(num_oov_indices=2))
    with pytest.raises(bridge.MismatchError, match="another id for unknown tokens"):
        bridge.tf.restore(tmp_path / "hashed", lookup(mask_token=""))


def test_rules_hold_files_to_the_statistics_that_a_port_has_in_its_code(tmp_path):
    def model(shift):
        norm = keras.layers.Normalization(mean=AMOUNTS.mean(0) + shift, variance=AMOUNTS.var(0))
        return keras.Sequential([keras.Input((2,)), norm, keras.layers.Dense(2, use_bias=False)])

    def port(params, x):
        return (x - AMOUNTS.mean(0)) / AMOUNTS.std(0) @ params["w"]

    like, same = {"w": np.ones((2, 2), "f4")}, model(0)
    rules = bridge.suggest(bridge.tf.trace(model(0), AMOUNTS), like=bridge.jax.trace(like, AMOUNTS, call=port))
    rules = bridge.Rules.from_toml(rules.to_toml())
    params = bridge.jax.load(write(same, tmp_path / "same.keras"), like=like, rules=rules)
    bridge.jax.save(tmp_path / "2", params, like=write(model(0), tmp_path / "export"), rules=rules.inverse())
    assert np.allclose(tf.saved_model.load(str(tmp_path / "2")).serve(AMOUNTS), same(AMOUNTS), atol=1e-6)
    other = write(model(1), tmp_path / "other.keras")
    with pytest.raises(bridge.RuleError, match="is not what it was when the rules were drafted"):
        bridge.jax.load(other, like=like, rules=rules)
    with pytest.raises(bridge.MismatchError, match="another mean"):
        bridge.jax.save(tmp_path / "out.keras", params, like=other, rules=rules.inverse())


def test_rules_carry_the_statistics_of_a_layer_that_each_file_numbers_otherwise(tmp_path):
    def model(shift):
        norm = keras.layers.Normalization(mean=AMOUNTS.mean(0) + shift, variance=AMOUNTS.var(0))
        return keras.Sequential([keras.Input((2,)), norm, keras.layers.Dense(2, use_bias=False)])

    def port(params, x):
        return (x - params["mean"]) / params["var"] ** 0.5 @ params["w"]

    like, later = {"mean": np.zeros(2, "f4"), "var": np.ones(2, "f4"), "w": np.ones((2, 2), "f4")}, model(1)
    old = bridge.tf.trace(write(model(0), tmp_path / "export"), AMOUNTS)
    rules = bridge.suggest(old, like=bridge.jax.trace(like, AMOUNTS, call=port))
    (tmp_path / "later").mkdir()
    params = bridge.jax.load(write(later, tmp_path / "later/export"), like=like, rules=rules)
    np.testing.assert_allclose(port(params, AMOUNTS), later(AMOUNTS), atol=1e-6)


def test_tf_keras_takes_its_own_files_of_adapted_layers(tmp_path):
    class Holder(tf_keras.layers.Layer):
        def call(self, x):
            return self.norm(x)

    def model():
        inner, text = Holder(), tf_keras.layers.TextVectorization(output_mode="tf_idf")
        inner.norm = tf_keras.layers.Normalization()
        text.adapt(["cat cat eel", "cat fox"])
        inner.norm.adapt(np.random.default_rng().normal(size=(9, 4)))
        words = tf_keras.Input((1,), dtype="string")
        return tf_keras.Model(words, inner(text(words))), tf_keras.Model(words, tf_keras.layers.Dense(1)(text(words)))

    (first, plain), (other, other_plain) = model(), model()
    bridge.tf.restore(saved(first, tmp_path), other)
    np.testing.assert_array_equal(other(INPUTS[0]), first(INPUTS[0]))
    bridge.convert(saved(plain, tmp_path), tmp_path / "new", like=write(other_plain, tmp_path / "template"))
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path / "new"))(INPUTS[0]), plain(INPUTS[0]))


def test_boundaries_that_tf_keras_adapted_are_restored_and_never_left_stale(tmp_path):
    def model(shift):
        bins = tf_keras.layers.Discretization(num_bins=4)
        bins.adapt(AMOUNTS + shift)
        return tf_keras.Sequential([tf_keras.Input((2,)), bins, tf_keras.layers.Embedding(4, 2)])

    first, other = model(0), model(3)
    source = write(first, tmp_path / "m.h5")
    with pytest.raises(bridge.MismatchError, match="constant that seems to be made from its old value"):
        bridge.convert(source, tmp_path / "out", like=write(other, tmp_path / "template"))
    bridge.tf.restore(source, other)
    assert np.array_equal(other(AMOUNTS), first(AMOUNTS))


def test_weights_that_were_converted_without_their_vocabulary_remember_it(templates, tmp_path):
    other = recommender(keras, text="eel dog dog cat cat cat")
    bridge.convert(templates["m.keras"], tmp_path / "selected", include="embed")
    prefix = tf.train.Checkpoint(recommender(keras)).write(str(tmp_path / "template"))
    bridge.convert(templates["m.keras"], tmp_path / "filled", like=prefix, partial=True)
    for source in (tmp_path / "selected", tmp_path / "filled"):
        with pytest.raises(bridge.MismatchError, match="another vocabulary"):
            bridge.tf.restore(source, other, partial=True)
        bridge.tf.restore(source, recommender(keras), partial=True)


def test_so_do_weights_in_a_template_that_has_other_static_state(templates, tmp_path):
    bridge.convert(templates["m.keras"], tmp_path / "template", exclude="words/static-*")
    bridge.convert(templates["m.keras"], tmp_path / "filled", like=tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(tmp_path / "filled", recommender(keras, text="eel dog dog cat cat cat"))


def test_a_module_remembers_its_table_and_stock_tf_still_restores_it(tmp_path):
    def module(keys):
        found = tf.Module()
        found.ids = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(keys, np.arange(2)), 1)
        found.rows = tf.Variable(tf.random.normal((3, 2)))
        return found

    first, same = module(["a", "b"]), module(["a", "b"])
    bridge.tf.save(tmp_path / "ckpt", first, to="tf")
    with pytest.raises(bridge.MismatchError, match="another vocabulary"):
        bridge.tf.restore(tmp_path / "ckpt", module(["b", "a"]))
    tf.train.Checkpoint(same).read(str(tmp_path / "ckpt")).assert_consumed()
    np.testing.assert_array_equal(same.rows, first.rows)


class Scorer(tf.Module):
    """All that it knows but `w` is outside its variables."""

    def __init__(self, folder, table=(1, 2), labels="no yes", words="a b", buckets=1, stop="x", w=1.0):
        (folder / "stop.txt").write_text(stop)
        self.w = tf.Variable([w, 2.0])
        self.table = tf.constant(np.outer(np.arange(5), table), tf.float32)
        self.labels = tf.constant(labels.split())
        initializer = tf.lookup.KeyValueTensorInitializer(words.split(), np.int64([0, 1]))
        self.ids = tf.lookup.StaticVocabularyTable(initializer, buckets)
        self.stop = tf.saved_model.Asset(str(folder / "stop.txt"))
        self.serve = tf.function(self.scores, input_signature=[tf.TensorSpec((None,), tf.string)], autograph=False)

    def scores(self, words):
        with tf.name_scope("frozen"):
            scores = tf.gather(self.table, self.ids.lookup(words)) * self.w
        with tf.name_scope("labels"):
            return scores, tf.gather(self.labels, tf.argmax(scores, 1)), words == tf.io.read_file(self.stop)


def scorer_saved_in(folder, **changes):
    folder.mkdir()
    tf.saved_model.save(module := Scorer(folder, **changes), str(folder / "saved"), signatures={})
    return module, folder / "saved"


def test_constants_assets_and_unknown_tokens_must_be_the_sources(tmp_path):
    source, path = scorer_saved_in(tmp_path / "source", w=5.0)
    bridge.convert(path, stored := tmp_path / "model.safetensors")
    assert np.array_equal(bridge.open(stored)["frozen/static-constant"].read(), source.table)
    same, template = scorer_saved_in(tmp_path / "same")
    bridge.convert(stored, tmp_path / "out", like=template)
    bridge.tf.restore(stored, same)
    bridge.tf.restore(stored, loaded := tf.saved_model.load(str(template)))
    words = tf.constant(["a", "b", "x"])
    for model in (same, loaded, tf.saved_model.load(str(tmp_path / "out"))):
        assert all(map(np.array_equal, model.serve(words), source.serve(words)))
    changes = {"table": (2, 1), "labels": "yes no", "buckets": 3, "stop": "y"}
    other, template = scorer_saved_in(tmp_path / "other", **changes)
    assert len(bridge.diff(stored, template, exclude="w").differences) == 1 + len(changes)
    with pytest.raises(bridge.MismatchError) as caught:
        bridge.convert(stored, tmp_path / "refused", like=template)
    assert set(dict(caught.value.problems)) == {"frozen", "labels", "ids", "stop.txt"}
    for target in (other, tf.saved_model.load(str(template))):
        with pytest.raises(bridge.MismatchError, match="4 problems"):
            bridge.tf.restore(stored, target)


def test_the_constants_of_a_compiled_call_are_listed_and_statistics_must_be_among_them(tmp_path):
    path = exported_models.write_saved_model(tmp_path / "saved")
    constants = [tensor.read().tolist() for name, tensor in bridge.open(path).items() if name.endswith("constant")]
    assert constants == [[1, 2], [3, 4]]
    source = {"rows": np.float32([4, 5, 6]), "norm": {"static-mean": np.float32([3, 4])}}
    bridge.convert(source, tmp_path / "same", like=path)
    with pytest.raises(bridge.MismatchError, match="compiled call does not have these values"):
        bridge.convert(source | {"norm": {"static-mean": np.float32(5)}}, tmp_path / "other", like=path)


def test_a_loaded_tf1_model_keeps_its_vocabulary_too(tmp_path):
    for words in ("a b", "b a"):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.string, (None,))
            table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words.split(), [0, 1]), 0, name="ids")
            y = tf.gather(v1.get_variable("rows", initializer=[1.0, 2.0]), table.lookup(x))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(tmp_path / words), {"x": x}, {"y": y}, v1.tables_initializer())
    loaded = tf.saved_model.load(str(tmp_path / "b a"))
    bridge.tf.restore(tmp_path / "b a", loaded)
    with pytest.raises(bridge.MismatchError, match=r"ids +the target has another vocabulary"):
        bridge.tf.restore(tmp_path / "a b", loaded)
    assert loaded.signatures["serving_default"](tf.constant(["a"]))["y"].numpy().tolist() == [2]


def test_a_weight_that_the_graph_has_folded_into_a_constant_is_not_published(tmp_path):
    module = tf.Module()
    module.w, module.b = tf.Variable([[1.0, 2.0], [3.0, 4.0]]), tf.Variable([0.0, 0.0])
    folded = 2 * module.w.numpy().T
    module.f = tf.function(lambda x: x @ folded + module.b + tf.zeros(2), input_signature=[tf.TensorSpec((1, 2))])
    module.train = tf.function(lambda: module.w.assign_add(module.w), input_signature=[])
    tf.saved_model.save(module, str(tmp_path / "1"), signatures=module.f)
    new = {"w": module.w.numpy(), "b": np.float32([1, 1])}
    bridge.convert(new, tmp_path / "2", like=tmp_path / "1")
    published = tf.saved_model.load(str(tmp_path / "2"))
    assert published.f([[1.0, 0.0]]).numpy().tolist() == [[3, 7]]
    with pytest.raises(bridge.MismatchError, match=r"w +the graph computes with a constant"):
        bridge.convert(new | {"w": new["w"] + 1}, tmp_path / "3", like=tmp_path / "1")


@pytest.mark.parametrize("as_text", [False, True])
def test_a_tf1_saved_model_with_frozen_weights_and_a_table(tmp_path, as_text):
    kernel = np.random.default_rng(0).normal(size=(40, 30)).astype(np.float32)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.string, (None,))
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 0]), 0, name="ids")
        y = tf.gather(tf.constant(kernel, name="embed/table"), table.lookup(x))
        builder = v1.saved_model.Builder(str(tmp_path / "sm"))
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": y})
        builder.add_meta_graph_and_variables(session, ["serve"], {"f": signature}, main_op=v1.tables_initializer())
        builder.save(as_text)
    bridge.convert(tmp_path / "sm", tmp_path / "store")
    stored = bridge.open(tmp_path / "store")
    assert stored["embed/table"].read().tobytes() == kernel.tobytes()
    assert stored["ids/static-keys"].read().tolist() == [b"a", b"b"]
    with pytest.raises(bridge.MismatchError, match="a constant of the target's graph"):
        bridge.convert({"embed": {"table": kernel + 1}}, tmp_path / "out", like=tmp_path / "sm")
    (tmp_path / "sm/tfhub_module.pb").write_bytes(b"\x08\x03")
    assert "embed/table" in bridge.open(tmp_path / "sm/tfhub_module.pb")


def test_lora_merges_by_the_multiple_in_the_graph(tmp_path):
    def network():
        layers = [keras.layers.Embedding(5, 4, name="embed"), keras.layers.Dense(3, name="fc")]
        return keras.Sequential([keras.Input((2,), dtype="int32"), *layers], name="net")

    tuned, tokens = network(), np.int32([[1, 4]])
    for alpha, layer in enumerate(tuned.layers, 3):
        layer.enable_lora(2, lora_alpha=alpha)
    for weight in tuned.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    bridge.convert(write(tuned, tmp_path / "export"), tmp_path / "store")
    bridge.tf.save(tmp_path / "live", tuned)
    for source in ("export", "store", "live"):
        plain = network()
        bridge.tf.restore(tmp_path / source, plain)
        np.testing.assert_allclose(plain(tokens), tuned(tokens), atol=1e-5)
    other = network()
    for layer in other.layers:
        layer.enable_lora(2)
    with pytest.raises(bridge.MismatchError, match=r"alpha / rank is 1 in the target, and 1\.5 here"):
        bridge.tf.restore(tmp_path / "live", other)
    prefix = tf.train.Checkpoint(model=tuned).write(str(tmp_path / "ckpt"))
    with pytest.raises(bridge.MismatchError, match="merged"):
        bridge.tf.restore(prefix, tf.train.Checkpoint(model=network()), partial=True)


def test_a_file_with_only_a_vocabularys_path_says_so(tmp_path):
    def model():
        lookup = tf_keras.layers.StringLookup(vocabulary=str(tmp_path / "words.txt"), name="words")
        return tf_keras.Sequential([tf_keras.Input((1,), dtype="string"), lookup, tf_keras.layers.Embedding(3, 2)])

    (tmp_path / "words.txt").write_text("cat\neel")
    path = saved(source := model(), tmp_path)
    with pytest.raises(bridge.MismatchError, match="only the path of this vocabulary"):
        bridge.tf.restore(path, target := model())
    bridge.tf.restore(path, target, exclude="words/static-*")
    np.testing.assert_array_equal(target(WORDS), source(WORDS))


def test_an_export_of_tf_keras_restores_the_count_of_an_unnamed_normalization(tmp_path):
    ages, texts = tf.constant([[1.0], [4.0]]), tf.constant([["a b"], ["a c c"]])

    def adapted():
        tf_keras.backend.clear_session()
        inputs = tf_keras.Input((1,)), tf_keras.Input((1,), dtype="string")
        steps = tf_keras.layers.Normalization(), tf_keras.layers.TextVectorization(output_mode="tf_idf")
        for step, rows in zip(steps, (ages, texts), strict=True):
            step.adapt(rows)
        features = tf_keras.layers.Concatenate()([step(given) for step, given in zip(steps, inputs, strict=True)])
        return tf_keras.Model(list(inputs), tf_keras.layers.Dense(2)(features))

    (source := adapted()).export(str(tmp_path / "export"))
    bridge.tf.restore(tmp_path / "export", target := adapted())
    np.testing.assert_array_equal(target([ages, texts]), source([ages, texts]))


@pytest.mark.parametrize(
    ("name", "is_refused"),
    [("period", True), ("bin_count", True), ("discount_days", True), ("global_step", False), ("epoch", False)],
)
def test_an_integer_that_the_graph_has_baked_in_takes_no_new_value(name, is_refused, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(np.ones(3, "f4"))
    setattr(module, name, tf.Variable(3, trainable=False))
    by_season = tf.function(lambda x: tf.reshape(x, (-1, 3)) * module.w, input_signature=[tf.TensorSpec((12,))])
    tf.saved_model.save(module, str(tmp_path / "template"), by_season)
    new = {"w": np.zeros(3, "f4"), name: np.int32(4)}
    if is_refused:
        with pytest.raises(bridge.MismatchError, match=f"{name} +the graph computes with a constant"):
            bridge.convert(new, tmp_path / "out", like=tmp_path / "template")
        new[name] = np.int32(3)
    bridge.convert(new, tmp_path / "out", like=tmp_path / "template")
    assert getattr(tf.saved_model.load(str(tmp_path / "out")), name).numpy() == new[name]
