"""Layers of TF1, TF-Slim and CuDNN pair from their files alone. TF's own outputs are the judge."""

import flax.linen as nn
import numpy as np
import pytest
import tf_keras
from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU
from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM
from tf_keras.src.layers.rnn.legacy_cells import BasicLSTMCell, LSTMCell

import bridge
from tests.frameworks import jax, tf
from tests.migration.crossing import assert_close, normal, randomise

v1 = tf.compat.v1
SEQUENCE = normal(2, 5, 3)


def saved_by_tf1(build, path):
    """Returns the outputs, on random weights."""
    with tf.Graph().as_default(), v1.Session() as session:
        output = build()
        session.run([variable.assign(normal(*variable.shape) / 2) for variable in v1.global_variables()])
        v1.train.Saver().save(session, str(path))
        return session.run(output)


def assert_crosses(path, net, x, want, **options):
    fresh = net.init(jax.random.key(0), x)
    rules = bridge.suggest(path, like=fresh, **options)
    params = bridge.jax.load(path, like=fresh, rules=rules.accept())
    assert_close(net.apply(params, x), want)
    return rules, params


def test_slims_weights_and_biases(tmp_path):
    x = normal(2, 6, 6, 3)

    def build():
        maps = tf.nn.conv2d(x, v1.get_variable("conv1/weights", (3, 3, 3, 4)), 1, "SAME")
        maps += v1.get_variable("conv1/biases", (4,))
        depthwise = v1.get_variable("separable/depthwise_weights", (3, 3, 4, 2))
        pointwise = v1.get_variable("separable/pointwise_weights", (1, 1, 8, 5))
        maps = tf.nn.separable_conv2d(maps, depthwise, pointwise, [1] * 4, "SAME")
        maps += v1.get_variable("separable/biases", (5,))
        return maps @ v1.get_variable("fc/weights", (5, 2)) + v1.get_variable("fc/biases", (2,))

    depthwise = nn.Conv(8, (3, 3), feature_group_count=4, use_bias=False)
    net = nn.Sequential([nn.Conv(4, (3, 3)), depthwise, nn.Conv(5, (1, 1)), nn.Dense(2)])
    assert_crosses(tmp_path / "c", net, x, saved_by_tf1(build, tmp_path / "c"))


@pytest.mark.parametrize(
    "make, pairs",
    [(lambda: LSTMCell(4), {}), (lambda: BasicLSTMCell(4, name="encoder"), {"rnn/encoder": "params/cell"})],
)
def test_a_tf1_lstm_cell(make, pairs, tmp_path):
    path = tmp_path / "c"
    want = saved_by_tf1(lambda: v1.nn.dynamic_rnn(make(), tf.constant(SEQUENCE), dtype=tf.float32)[0], path)
    rules, params = assert_crosses(path, nn.RNN(nn.LSTMCell(4)), SEQUENCE, want, pairs=pairs)
    assert any("forget_bias" in guess for guess in rules.assumed)
    assert bridge.diff(jax.tree.map(np.asarray, params), path, rules=rules.inverse().accept(), atol=1e-6).equal


@pytest.mark.parametrize(
    "on_gpu, on_cpu, cell",
    [(CuDNNLSTM, tf_keras.layers.LSTM, nn.LSTMCell), (CuDNNGRU, tf_keras.layers.GRU, nn.GRUCell)],
)
def test_cudnn_layers_give_what_keras_makes_of_them_on_a_cpu(on_gpu, on_cpu, cell, tmp_path):
    old, judge = (
        tf_keras.Sequential([tf_keras.Input((5, 3)), kind(4, return_sequences=True)]) for kind in (on_gpu, on_cpu)
    )
    randomise(old.weights)
    old.save(path := str(tmp_path / "m.h5"))
    judge.load_weights(path)
    plain = tf_keras.models.clone_model(judge)
    bridge.tf.restore(path, plain, rules=bridge.suggest(path, like=plain).accept())
    assert_close(plain(SEQUENCE).numpy(), judge(SEQUENCE))
    net = nn.RNN(cell(4))
    _, params = assert_crosses(path, net, SEQUENCE, judge(SEQUENCE))
    rules = bridge.suggest(path, like=bridge.jax.trace(params, SEQUENCE, call=net.apply))
    assert_close(net.apply(bridge.jax.load(path, like=params, rules=rules.accept()), SEQUENCE), judge(SEQUENCE))


def files_of_tf1(build, x, folder):
    """A checkpoint with its .meta, the frozen graph, and the outputs. Its gradients use each kernel the other way."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        output = tf.identity(build(inputs := v1.placeholder("float32", x.shape)), "output")
        tf.gradients(output, [inputs])
        session.run([variable.assign(normal(*variable.shape) / 2) for variable in v1.global_variables()])
        v1.train.Saver().save(session, str(folder / "c"))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["output"])
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
        return [folder / "c", folder / "frozen.pb"], session.run(output, {inputs: x})


def upsampled(x):
    return tf.nn.conv2d_transpose(x, v1.get_variable("layers_0/kernel", (3, 3, 3, 3)), (2, 8, 8, 3), 2)


def outputs_first(x):
    return tf.matmul(tf.reshape(x, (-1, 3)), v1.get_variable("layers_0/weights", (3, 3)), transpose_b=True)


SQUARE_KERNELS = {
    "conv_transpose": (upsampled, [nn.ConvTranspose(3, (3, 3), (2, 2), use_bias=False)]),
    "transpose_b": (outputs_first, [nn.Dense(3, use_bias=False), lambda y: y.reshape(-1, 3)]),
}


@pytest.mark.parametrize("case", SQUARE_KERNELS)
def test_a_graph_shows_how_a_square_kernel_is_used(case, tmp_path):
    build, layers = SQUARE_KERNELS[case]
    x, net = normal(2, 4, 4, 3), nn.Sequential(layers)
    paths, want = files_of_tf1(build, x, tmp_path)
    fresh = net.init(jax.random.key(0), x)["params"]
    for path in paths:
        params = bridge.jax.load(path, like=fresh, rules=bridge.suggest(path, like=fresh).accept())
        assert_close(net.apply({"params": params}, x), want)


def test_a_frozen_graph_may_flatten_an_image_with_its_channels_first(tmp_path):
    def build(x):
        maps = tf.nn.conv2d(x, v1.get_variable("conv1/kernel", (3, 3, 3, 5)), 1, "SAME")
        return tf.reshape(tf.transpose(maps, (0, 3, 1, 2)), (2, 80)) @ v1.get_variable("head/kernel", (80, 2))

    fresh = {"conv1": {"kernel": normal(3, 3, 3, 5)}, "head": {"kernel": normal(80, 2)}}
    for path in files_of_tf1(build, normal(2, 4, 4, 3), tmp_path)[0]:
        assert "flattened image" in str(bridge.suggest(path, like=fresh).assumed)


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_a_partitioned_table_may_not_have_its_ids_in_order(strategy, tmp_path):
    def build():
        table = v1.get_variable("words/embeddings", (12, 4), partitioner=v1.fixed_size_partitioner(3))
        return v1.nn.embedding_lookup(table, np.arange(12), partition_strategy=strategy)

    want, fresh = saved_by_tf1(build, tmp_path / "c"), {"words": {"embedding": normal(12, 4)}}
    rules = bridge.suggest(tmp_path / "c", like=fresh)
    if strategy == "div":
        assert_close(bridge.jax.load(tmp_path / "c", like=fresh, rules=rules)["words"]["embedding"], want)
    assert ('partition_strategy="mod"' in str(rules.undecided)) == (strategy == "mod")
    (tmp_path / "c.meta").unlink()
    assert "taken to have its ids in order" in str(bridge.suggest(tmp_path / "c", like=fresh).assumed)
