"""Frozen graphs, TFLite and TensorFlow.js: published files against stock readers' hashes, and files made here."""

import json

import numpy as np
import pytest
import tf_keras
from tensorflow.lite.tools import flatbuffer_utils

import bridge
from tests.formats import exported_models
from tests.frameworks import tf
from tests.support import CORPUS, assert_same, sha256

RELEASED = CORPUS.with_name("corpus-released")
CASES = json.loads((RELEASED / "expected.json").read_text()) if RELEASED.is_dir() else {}
KERNEL = np.random.default_rng(0).normal(size=(40, 30)).astype(np.float32)


@pytest.mark.skipif(not CASES, reason="the corpus of released models is absent")
@pytest.mark.parametrize("name", CASES or ["absent"])
def test_a_published_model_converts_bit_for_bit(name, tmp_path):
    bridge.convert(RELEASED / name, tmp_path / "store")
    source, store = bridge.open(RELEASED / name / CASES[name]["open"]), bridge.open(tmp_path / "store")
    for key, want in CASES[name]["tensors"].items():
        for tensor in (source[key], store[source[key].name]):
            assert (tensor.dtype.name, list(tensor.shape)) == (want["dtype"], want["shape"])
            assert sha256(tensor.read()) == want["sha256"]


def freeze(path, **constants):
    with tf.Graph().as_default() as graph:
        for name, value in constants.items():
            tf.constant(value, name=name)
        tf.reshape(tf.compat.v1.placeholder(tf.float32, (4,)), (2, 2)) * 0.5
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return path


@pytest.mark.parametrize("name", ["frozen.pb", "frozen.pbtxt"])
def test_a_frozen_graph_gives_its_weights_and_not_its_shapes(name, tmp_path):
    weights = {"kernel": KERNEL, "half": np.float16([1.5]), "codes": np.int8([-3]), "ids": np.arange(40)}
    checkpoint = bridge.open(freeze(tmp_path / name, **weights, words=[f"w{n}" for n in range(40)]))
    assert list(checkpoint) == [*weights, "words"]
    for key, value in weights.items():
        assert_same(checkpoint[key].read(), value)
    assert checkpoint["words"].read()[39] == b"w39"
    assert_same(checkpoint["kernel"][3:5, 7], KERNEL[3:5, 7])


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED", "SCALED"])
def test_a_quantized_constant_dequantizes_as_tf_does(mode, tmp_path):
    codes, low, high = tf.quantization.quantize(KERNEL, -3.3, 4.1, tf.quint8, mode)
    with tf.Graph().as_default() as graph:
        constant = tf.constant(codes.numpy().astype(np.uint8), tf.quint8, name="w")
        tf.quantization.dequantize(constant, low.numpy(), high.numpy(), mode)
        tf.constant(2.0, shape=(3, 2), name="filled")
    tf.io.write_graph(graph, str(tmp_path), "q.pb", as_text=False)
    loaded = bridge.jax.load(tmp_path / "q.pb", like={"w": KERNEL, "filled": np.zeros((3, 2), "f4")}, cast=True)
    np.testing.assert_allclose(loaded["w"], tf.quantization.dequantize(codes, low, high, mode), atol=1e-5)
    assert loaded["filled"].tolist() == [[2, 2]] * 3


def test_a_graph_with_variables_is_not_taken_for_a_frozen_one(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.get_variable("w", initializer=KERNEL)
    tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    with pytest.raises(bridge.FormatError, match=r"not frozen.*'w'"):
        bridge.open(tmp_path / "graph.pb")


def test_a_frozen_graph_may_keep_its_state_in_variables(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.get_variable("state", (1, 40)) @ tf.identity(tf.constant(KERNEL, name="w"), "w/read")
    tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=False)
    assert "not frozen" in bridge.convert(tmp_path / "graph.pb", tmp_path / "store", include="w").notes[0]
    assert_same(bridge.open(tmp_path / "store")["w"].read(), KERNEL)


def test_a_graph_whose_values_were_taken_out_is_not_read_as_zeros(tmp_path):
    graph = tf.compat.v1.GraphDef.FromString(freeze(tmp_path / "graph.pb", w=KERNEL).read_bytes())
    graph.node[0].attr["value"].tensor.ClearField("tensor_content")
    (tmp_path / "graph.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(bridge.FormatError, match="no weights among its constants"):
        bridge.open(tmp_path / "graph.pb")


def test_an_export_is_no_rival_to_a_checkpoint(tmp_path):
    freeze(tmp_path / "a.pb", a=KERNEL)
    assert list(bridge.open(tmp_path)) == ["a"]
    freeze(tmp_path / "b.pb", b=KERNEL)
    with pytest.raises(bridge.FormatError, match=r"several checkpoints: a\.pb, b\.pb"):
        bridge.open(tmp_path)
    assert list(bridge.open(tmp_path, item="b.pb")) == ["b"]
    bridge.convert({"w": KERNEL}, tmp_path / "model.npz")
    assert list(bridge.open(tmp_path)) == ["w"]


@pytest.fixture(scope="module")
def tflite(tmp_path_factory):
    model = tf_keras.Sequential([tf_keras.layers.Conv2D(30, 2, input_shape=(3, 3, 10), bias_initializer="normal")])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[KERNEL.reshape(-1)[:90].reshape(1, 3, 3, 10)]]
    path = tmp_path_factory.mktemp("tflite") / "m.tflite"
    path.write_bytes(converter.convert())
    return path, model.get_weights()


@pytest.mark.parametrize("to", ["orbax", "npz", "flax"])
def test_tflite_has_a_scale_for_each_channel(tflite, to, tmp_path):
    path, (kernel, bias) = tflite
    bridge.convert(path, tmp_path / to, to=to)
    names = {tensor.dtype.name: name for name, tensor in bridge.open(path).items()}
    rules = [bridge.Rule(names["int8"], to="kernel", transpose=[1, 2, 3, 0]), bridge.Rule(names["int32"], to="bias")]
    loaded = bridge.jax.load(tmp_path / to, like={"kernel": kernel, "bias": bias}, rules=bridge.Rules(rules), cast=True)
    assert (np.abs(loaded["kernel"] - kernel) <= np.abs(kernel).max((0, 1, 2)) / 253).all()
    np.testing.assert_allclose(loaded["bias"], bias, atol=1e-4)


def test_tflite_packed_integers_strings_and_long_names(tmp_path):
    checkpoint = bridge.open(exported_models.write_tflite(tmp_path / "m.tflite"))
    assert checkpoint["codes"][0, 1:].astype(int).tolist() == [-1, -8]
    assert checkpoint["quarters"][1:].astype(int).tolist() == [1, -2, -1, 1]
    loaded = bridge.jax.load(checkpoint, like={"codes": np.zeros((1, 3), "f4")}, cast=True, include="codes*")
    assert loaded["codes"].tolist() == [[3, -1, -4.5]]
    assert checkpoint["words"].read().tolist() == [b"a", b"bc"]
    assert checkpoint["sparse"].read().tolist() == [[0, 0, 7], [0, 0, 0]]
    assert checkpoint[exported_models.FUSED_NAME].name == "model/block_0/norm/FusedBatchNormV3"


def test_a_pruned_tflite_model_gets_its_zeros_back(tmp_path):
    scattered = np.where(KERNEL > 1.2, KERNEL, 0).reshape(2, 2, 10, 30)
    in_blocks = KERNEL[:32].T * np.repeat(KERNEL[:30, :2] > 0.8, 16, 1)
    model = tf.function(lambda x, y: (tf.nn.conv2d(x, scattered, 1, "VALID"), y @ in_blocks.T), autograph=False)
    function = model.get_concrete_function(tf.TensorSpec((1, 2, 2, 10)), tf.TensorSpec((1, 32)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())
    stored = flatbuffer_utils.read_model(str(path)).subgraphs[0].tensors
    sparse = {len(t.sparsity.dimMetadata): t.name.decode() for t in stored if t.sparsity}
    assert_same(bridge.open(path)[sparse[4]].read(), scattered.transpose(3, 0, 1, 2))
    assert np.array_equal(bridge.open(path)[sparse[3]].read(), in_blocks)


def write_tfjs(folder):
    codes = np.uint8([[0, 100], [200, 255]])
    data = KERNEL.tobytes() + b"\x02\0\0\0hi" + codes.tobytes() + np.int32([1, -1]).tobytes()
    weights = [
        {"name": "fc/kernel", "shape": [40, 30], "dtype": "float32"},
        {"name": "text", "shape": [], "dtype": "string"},
        {"name": "q", "shape": [2, 2], "dtype": "float32", "quantization": {"dtype": "uint8", "scale": 0.1, "min": -3}},
        {"name": "Reshape/shape", "shape": [2], "dtype": "int32"},
    ]
    shards = {"group1-shard1of2.bin": data[:1001], "group1-shard2of2.bin": data[1001:]}
    for name, content in shards.items():
        (folder / name).write_bytes(content)
    model = {"format": "graph-model", "weightsManifest": [{"paths": list(shards), "weights": weights}]}
    (folder / "model.json").write_text(json.dumps(model))
    return folder / "model.json"


def test_tfjs_reads_across_shards_and_dequantizes(tmp_path):
    checkpoint = bridge.open(write_tfjs(tmp_path).parent)
    assert checkpoint["text"].read().item() == b"hi"
    assert_same(checkpoint["q"].read(), np.uint8([[0, 100], [200, 255]]))
    like = {"fc": {"kernel": KERNEL}, "q": np.zeros((2, 2), "f4")}
    bridge.jax.save(tmp_path / "store", bridge.jax.load(checkpoint))
    for source in (checkpoint, tmp_path / "store"):
        loaded = bridge.jax.load(source, like=like, cast=True, exclude=["text", "Reshape"])
        assert_same(np.asarray(loaded["fc"]["kernel"]), KERNEL)
        assert loaded["q"].tolist() == [[-3, 7], [17, 22.5]]


def test_tfjs_names_a_shard_that_is_missing_short_or_elsewhere(tmp_path):
    model, shard = write_tfjs(tmp_path), tmp_path / "group1-shard2of2.bin"
    with pytest.raises(bridge.FormatError, match=r"Open the model\.json"):
        bridge.open(shard)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(bridge.DamagedError, match="its shards hold 4,817 bytes"):
        bridge.open(model)
    shard.unlink()
    with pytest.raises(bridge.DamagedError, match=r"shard2of2\.bin is missing"):
        bridge.open(model)
    model.write_text(model.read_text().replace("group1-shard2of2", "../other"))
    with pytest.raises(bridge.DamagedError, match="outside"):
        bridge.open(model)


def test_a_shard_is_not_taken_for_a_checkpoint_of_its_own(tmp_path):
    write_tfjs(tmp_path)
    shard = tmp_path / "group1-shard1of2.bin"
    shard.write_bytes(b"\x81\xa1w\x01" + shard.read_bytes()[4:])  # as Flax's files begin
    assert bridge.open(tmp_path).format == "tfjs"
