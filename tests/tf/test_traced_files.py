"""`bridge.tf.trace` on a path. Stock TF, which made or loads the files, judges by outputs."""

from contextlib import contextmanager

import flax.linen as nn
import numpy as np
import pytest
import tf_keras

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, drafted, normal
from tests.support import ROOT

v1, jnp = tf.compat.v1, jax.numpy
RELEASED = ROOT.parent / "shared" / "corpus-released"
needs_corpus = pytest.mark.skipif(not RELEASED.is_dir(), reason=f"the published files are not at {RELEASED}")
X = normal(3, 4)


@contextmanager
def session_of_tf1():
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session, v1.variable_scope("", use_resource=False):
            yield session
    finally:
        v1.enable_control_flow_v2()


def dense(name, x, **options):
    with v1.variable_scope(name):
        kernel = v1.get_variable("weights", (x.shape[-1], 4), **options)
        return tf.matmul(x, kernel) + v1.get_variable("biases", (4,))


def crossed(path, module, x, **options):
    """The port's outputs, with the weights that the path's own files give it."""
    fresh = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), jax.eval_shape(module.init, jax.random.key(0), x))
    rules = drafted(bridge.tf.trace(path, x, **options), bridge.jax.trace(fresh, x, call=module.apply))
    return jax.jit(module.apply)(bridge.jax.load(path, like=fresh, rules=rules), x)


MLP = nn.Sequential([nn.Dense(4), nn.tanh, nn.Dense(4)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run with dropout under a flag, a partitioned kernel, a loss and an optimizer; and what it predicts."""
    folder = tmp_path_factory.mktemp("tf1")
    with session_of_tf1() as session:
        x, labels = (v1.placeholder(tf.float32, (None, 4), name) for name in ("x", "labels"))
        is_training = v1.placeholder(tf.bool, (), "is_training")
        hidden = tf.tanh(dense("first", x, partitioner=v1.fixed_size_partitioner(2, axis=1)))
        hidden = tf.cond(is_training, lambda: tf.nn.dropout(hidden, 0.5), lambda: hidden)
        y = tf.identity(dense("last", hidden), "y")
        v1.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(y - labels), name="loss"))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "model.ckpt"))
        v1.saved_model.simple_save(session, str(folder / "saved"), {"x": x, "training": is_training}, {"out": y})
        return folder, session.run(y, {x: X, is_training: False})


def test_a_tf1_checkpoint_and_saved_model(trained):
    folder, want = trained
    assert_close(crossed(folder / "model.ckpt", MLP, X, fetches="y", fixed={"is_training:0": False}), want)
    assert_close(crossed(folder / "saved", MLP, X, fixed={"training": False}), want)


def test_unclear_inputs_and_outputs_are_listed(trained):
    folder, _ = trained
    with pytest.raises(bridge.BridgeError, match="fetches=: y:0, loss:0"):
        bridge.tf.trace(folder / "model.ckpt", X)
    with pytest.raises(bridge.BridgeError, match=r"is_training:0 \(bool\), x:0 \(float32\)"):
        bridge.tf.trace(folder / "model.ckpt", X, fetches="y:0")
    with pytest.raises(bridge.BridgeError, match="no tensor 'z' for feeds=. It has x:0, labels:0"):
        bridge.tf.trace(folder / "model.ckpt", X, feeds="z", fetches="y")
    with pytest.raises(bridge.BridgeError, match=r"has the shape \(None, 4\), and is given \(3, 3\)"):
        bridge.tf.trace(folder / "saved", X[:, :3], fixed={"training": False})
    loaded = tf.saved_model.load(str(folder / "saved"))
    serve = loaded.signatures["serving_default"]
    with pytest.raises(bridge.BridgeError, match="the path of the model's files"):
        bridge.tf.trace(loaded, X, call=lambda x: serve(x=x, training=tf.constant(False)))


def test_a_draft_from_files_that_leaves_questions_says_to_trace(trained):
    prefix = trained[0] / "model.ckpt"
    rules = bridge.suggest(prefix, like=MLP.init(jax.random.key(0), X))
    assert rules.undecided and f"bridge.tf.trace({str(prefix)!r}, x)" in rules.notes[0]


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(nn.RNN(nn.OptimizedLSTMCell(4))(x))


def test_dynamic_rnn(tmp_path):
    from tf_keras.src.layers.rnn.legacy_cells import LSTMCell

    sequences = normal(2, 3, 4)
    with session_of_tf1() as session:
        x = v1.placeholder(tf.float32, (None, None, 4))
        outputs, _ = v1.nn.dynamic_rnn(LSTMCell(4), x, dtype=tf.float32)
        y = tf.identity(dense("head", outputs), "y")
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver().save(session, str(tmp_path / "model.ckpt"))
        want = session.run(y, {x: sequences})
    assert_close(crossed(prefix, Recurrent(), sequences), want)


def test_a_loaded_tf1_model_has_the_names_of_its_files(tmp_path):
    with session_of_tf1() as session, v1.variable_scope("", use_resource=True):
        x = v1.placeholder(tf.float32, (None, 4))
        hidden = dense("first", x)
        _, hidden = v1.while_loop(lambda i, h: i < 1, lambda i, h: (i + 1, tf.tanh(h)), (0, hidden))
        y = dense("last", hidden)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
        want = session.run(y, {x: X})
    loaded, fresh = tf.saved_model.load(str(tmp_path / "saved")), MLP.init(jax.random.key(0), X)
    old = bridge.tf.trace(loaded, X, call=loaded.signatures["serving_default"])
    rules = drafted(old, bridge.jax.trace(fresh, X, call=MLP.apply))
    assert_close(MLP.apply(bridge.jax.load(tmp_path / "saved", like=fresh, rules=rules), X), want)


def written(x, file):
    with tf.control_dependencies([tf.io.write_file(file, "text")]):
        return tf.identity(x)


IMPURE = {
    "WriteFile": written,
    "ReadFile": lambda x, file: x * tf.strings.to_number(tf.io.read_file(file)),
    "PyFuncStateless": lambda x, file: v1.py_func(np.negative, [x], tf.float32, stateful=False),
    "DebugIdentity": lambda x, file: tf.raw_ops.DebugIdentity(input=x, debug_urls=[f"file://{file}"]),
}


@pytest.mark.parametrize("op", IMPURE)
def test_only_what_computes_is_run(op, tmp_path):
    with session_of_tf1() as session:
        x = v1.placeholder(tf.float32, (None, 4))
        pure = tf.matmul(x, tf.constant(normal(4, 4), name="kernel"), name="pure")
        in_a_function = tf.function(lambda x: IMPURE[op](x, str(tmp_path / "touched")), autograph=False)
        tf.identity(in_a_function(pure), "y")
        (tmp_path / "frozen.pb").write_bytes(session.graph_def.SerializeToString())
    with pytest.raises(bridge.BridgeError, match=f"was not run: its outputs need {op} "):
        bridge.tf.trace(tmp_path / "frozen.pb", X, fetches="y")
    assert "1 layer" in repr(bridge.tf.trace(tmp_path / "frozen.pb", X, fetches="pure"))
    assert not (tmp_path / "touched").exists()


def test_a_signature_and_its_inputs_are_chosen_by_name(tmp_path):
    module = tf.Module()
    module.a, module.b = tf.Variable(normal(4, 4)), tf.Variable(normal(4, 4))
    spec = tf.TensorSpec((None, 4))
    signatures = {
        "score": tf.function(lambda user, item: user @ module.a - item @ module.b).get_concrete_function(spec, spec),
        "embed": tf.function(lambda user: user @ module.a).get_concrete_function(spec),
    }
    tf.saved_model.save(module, str(tmp_path), signatures)
    with pytest.raises(bridge.BridgeError, match="one of embed, score"):
        bridge.tf.trace(tmp_path, X)
    with pytest.raises(bridge.BridgeError, match=r"item \(float32\), user \(float32\)"):
        bridge.tf.trace(tmp_path, X, X, signature="score")
    inputs, tree = {"user": X, "item": normal(3, 4)}, {"p": normal(4, 4), "q": normal(4, 4)}
    new = bridge.jax.trace(tree, inputs, call=lambda tree, x: x["user"] @ tree["q"] - x["item"] @ tree["p"])
    rules = drafted(bridge.tf.trace(tmp_path, inputs, signature="score"), new)
    assert np.array_equal(bridge.jax.load(tmp_path, like=tree, rules=rules)["q"], module.a)


def test_a_saved_model_that_has_only_a_call(tmp_path):
    class Reusable(tf.Module):
        def __init__(self):
            self.a, self.b = tf.Variable(normal(4, 4)), tf.Variable(normal(4, 4))

        @tf.function
        def __call__(self, x, training=False):
            return tf.tanh(tf.nn.dropout(x, 0.5 * training) @ self.b) @ self.a

    module = Reusable()
    module(X, True)
    want = module(X)
    tf.saved_model.save(module, str(tmp_path), signatures={})
    assert_close(crossed(tmp_path, nn.Sequential([nn.Dense(4, False), nn.tanh, nn.Dense(4, False)]), X), want)


def test_tables_are_filled_from_the_files_and_a_baked_embedding_is_a_weight(tmp_path):
    words, rows = np.array(["b", "new", "a"], object), normal(3, 4)
    with session_of_tf1() as session:
        x = v1.placeholder(tf.string, (None,))
        initializer = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.range(2, dtype=tf.int64))
        y = dense("head", tf.gather(rows, tf.lookup.StaticVocabularyTable(initializer, 1).lookup(x)))
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y}, v1.tables_initializer())
        want = session.run(y, {x: words})
    port, ids = nn.Sequential([nn.Embed(3, 4), nn.Dense(4)]), np.int32([1, 2, 0])
    fresh = port.init(jax.random.key(0), ids)
    rules = drafted(bridge.tf.trace(tmp_path / "saved", words), bridge.jax.trace(fresh, ids, call=port.apply))
    assert_close(port.apply(bridge.jax.load(tmp_path / "saved", like=fresh, rules=rules), ids), want)


def test_the_state_of_a_recurrent_layer_is_no_weight(tmp_path):
    sequences, layers = normal(2, 3, 4), tf_keras.layers
    lstm = layers.LSTM(4, stateful=True, return_sequences=True, unroll=True)
    model = tf_keras.Sequential([tf_keras.Input(batch_shape=sequences.shape), lstm, layers.Dense(4)])
    model.export(str(tmp_path))
    assert_close(crossed(tmp_path, Recurrent(), sequences), model(sequences))


class Fsrcnn(nn.Module):
    @nn.compact
    def __call__(self, x):
        for number, (width, size) in enumerate([(32, 5), (5, 1), (5, 3), (32, 1)]):
            x = nn.Conv(width, (size, size))(x)
            x = jnp.where(x > 0, x, self.param(f"slope_{number}", nn.initializers.ones, (width,)) * x)
        batch, height, width, _ = x.shape
        x = nn.Conv(4, (1, 1), use_bias=False)(x).reshape(batch, height, width, 2, 2).swapaxes(2, 3)
        return x.reshape(batch, 2 * height, 2 * width, 1) + self.param("shift", nn.initializers.ones, (1,))


@needs_corpus
@pytest.mark.parametrize("is_frozen", [False, True])
def test_fsrcnn_from_its_published_files(is_frozen):
    path = RELEASED / ("frozen-fsrcnn/FSRCNN-small_x2.pb" if is_frozen else "tf1-fsrcnn/x2_small/fsrcnn_ckpt")
    image = np.random.default_rng(0).random((1, 8, 6, 1), np.float32)
    with session_of_tf1() as session:
        if is_frozen:
            tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")
        else:
            v1.train.import_meta_graph(f"{path}.meta").restore(session, str(path))
        want = session.run("NHWC_output:0", {"IteratorGetNext:0": image})
    assert_close(crossed(path, Fsrcnn(), image, fetches=None if is_frozen else "NHWC_output"), want)


class KeywordSpotter(nn.Module):
    @nn.compact
    def __call__(self, x):
        def normalised(x):
            return nn.relu(nn.BatchNorm(True, epsilon=1e-3)(x))

        x = normalised(nn.Conv(64, (10, 4), 2)(x))
        for _ in range(4):
            x = normalised(nn.Conv(64, (3, 3), feature_group_count=64)(x))
            x = normalised(nn.Conv(64, (1, 1))(x))
        return nn.softmax(nn.Dense(12)(nn.avg_pool(x, (25, 5), (25, 5)).reshape(len(x), -1)))


@needs_corpus
def test_the_keyword_spotter_from_its_published_folder():
    path, x = RELEASED / "sm2-mlperf-kws/kws_ref_model", normal(1, 49, 10, 1)
    loaded = tf.saved_model.load(str(path))
    assert_close(crossed(path, KeywordSpotter(), x), loaded.signatures["serving_default"](tf.constant(x)))


def with_an_average(session):
    y = tf.matmul(v1.placeholder(tf.float32, (None, 4), "x"), weight := v1.get_variable("weights", (4, 4)), name="y")
    average = v1.get_variable("average", (4, 4))
    session.run(v1.global_variables_initializer())
    return y, weight, average


@pytest.mark.parametrize("is_swapping", [False, True])
def test_variables_hold_what_the_saver_of_the_file_restores(is_swapping, tmp_path):
    with session_of_tf1() as session:
        y, weight, average = with_an_average(session)
        names = [{"weights": weight, "average": average}, {"weights": average, "average": weight}]
        own, _ = (v1.train.Saver(listed) for listed in names[:: -1 if is_swapping else 1])
        own.save(session, path := str(tmp_path / "m"))
        want = session.run(y, {"x:0": X})
    unused = "weights" if is_swapping else "average"
    port = bridge.jax.trace(fresh := {"w": np.ones((4, 4), "f4")}, X, call=lambda p, x: x @ p["w"])
    rules = drafted(bridge.tf.trace(path, X, fetches="y:0"), port)
    assert_close(X @ bridge.jax.load(path, like=fresh, rules=rules, exclude=unused)["w"], want)


def test_a_variable_that_loading_sets_is_refused(tmp_path):
    with session_of_tf1() as session:
        _, weight, average = with_an_average(session)
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(session, ["serve"], main_op=tf.group(weight.assign(average)))
        builder.save()
    with pytest.raises(bridge.BridgeError, match="does not serve the stored value of 'weights'"):
        bridge.tf.trace(tmp_path / "m", X, fetches="y:0")
