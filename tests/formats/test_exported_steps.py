"""What a frozen graph, a TFLite or a TensorFlow.js model does to its inputs and outputs."""

import json

import numpy as np
import pytest
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import bridge
from tests.formats.test_model_numbers import AMOUNTS, OUTSIDE
from tests.frameworks import tf


def model(before=None, after=None, seed=0):
    layers = tf_keras.layers
    steps = [before and layers.Rescaling(before, name="pixels"), layers.Activation("tanh"), layers.Dense(3, name="fc")]
    steps += [layers.Activation("gelu"), layers.Softmax(), after and layers.Rescaling(after, name="stars")]
    found = tf_keras.Sequential([tf_keras.Input((2,)), *filter(None, steps)], name="net")
    found.set_weights([np.random.default_rng(seed).normal(size=weight.shape) for weight in found.weights])
    return found


def frozen_graph(source):
    function = tf.function(lambda x: source(x), autograph=False).get_concrete_function(tf.TensorSpec((None, 2)))
    return convert_variables_to_constants_v2(function).graph.as_graph_def()


def frozen(source, folder):
    (folder / "m.pb").write_bytes(frozen_graph(source).SerializeToString())
    return folder / "m.pb"


def in_a_saved_model(source, folder):
    nodes = frozen_graph(source)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.import_graph_def(nodes, name="")
        ends = [{"x": graph.get_tensor_by_name(name)} for name in ("x:0", "Identity:0")]
        tf.compat.v1.saved_model.simple_save(session, str(folder / "m"), *ends)
    return folder / "m"


def tflite(source, folder):
    (folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(source).convert())
    return folder / "m.tflite"


def tfjs(folder, topology, arrays):
    (folder / "weights.bin").write_bytes(b"".join(array.tobytes() for array in arrays.values()))
    weights = [{"name": name, "shape": array.shape, "dtype": array.dtype.name} for name, array in arrays.items()]
    document = {"modelTopology": topology, "weightsManifest": [{"paths": ["weights.bin"], "weights": weights}]}
    (folder / "model.json").write_text(json.dumps(document))
    return folder / "model.json"


def tfjs_layers(source, folder):
    arrays = {weight.name.removesuffix(":0"): weight.numpy() for weight in source.weights}
    return tfjs(folder, {"model_config": json.loads(source.to_json())}, arrays)


def tfjs_graph(source, folder):
    nodes = frozen_graph(source).node
    arrays = {node.name: tf.make_ndarray(node.attr["value"].tensor) for node in nodes if node.op == "Const"}
    return tfjs(folder, {"node": [{"name": n.name, "op": n.op, "input": list(n.input)} for n in nodes]}, arrays)


def restore(path, target, **options):
    rules = []
    for name, tensor in bridge.open(path).items():
        if tensor.shape in ((3,), (2, 3), (3, 2)):
            steps = {"transpose": [1, 0]} if tensor.shape == (3, 2) else {}
            rules.append(bridge.Rule(name, to="fc/bias" if tensor.shape == (3,) else "fc/kernel", **steps))
        elif tensor.shape and "static" not in name and tensor.dtype.kind == "f":
            rules.append(bridge.Rule(name, drop=True))
    bridge.tf.restore(path, target, rules=bridge.Rules(rules), **options)


@pytest.mark.parametrize("write", [frozen, in_a_saved_model, tflite, tfjs_layers, tfjs_graph])
def test_a_target_must_scale_as_the_export_does(write, tmp_path):
    paths = {}
    for scales in ((0.25, 5.0), (0.5, 5.0), (0.25, 10.0), (None, 5.0), (0.25, None)):
        (folder := tmp_path / str(len(paths))).mkdir()
        paths[scales] = write(model(*scales), folder)
    first, *others = paths
    for scales, path in paths.items():
        restore(path, same := model(*scales, seed=1))
        np.testing.assert_array_equal(same(AMOUNTS), model(*scales)(AMOUNTS))
    for scales in others:
        assert not bridge.diff(paths[first], paths[scales]).equal
        for path, target in ((paths[first], model(*scales)), (paths[scales], model(*first))):
            with pytest.raises(bridge.MismatchError, match=OUTSIDE):
                restore(path, target)


def test_a_scale_that_tflite_folded_into_a_kernel_is_not_applied_twice(tmp_path):
    def rescaled(*scales):
        steps = [*map(tf_keras.layers.Rescaling, scales), tf_keras.layers.Dense(3, bias_initializer="ones", name="fc")]
        return tf_keras.Sequential([tf_keras.Input((2,)), *steps])

    path = tflite(source := rescaled(0.25), tmp_path)
    with pytest.raises(bridge.MismatchError, match=r"a factor of 0\.25 that the checkpoint lacks.* folded"):
        restore(path, rescaled(0.25), partial=True)
    restore(path, plain := rescaled())
    np.testing.assert_allclose(plain(AMOUNTS), source(AMOUNTS), rtol=1e-6)


@pytest.mark.parametrize("write", [frozen, tflite, tfjs_graph])
def test_a_mean_that_a_rule_drops_is_compared_all_the_same(write, tmp_path):
    def centred(mean):
        x = tf_keras.Input((2,))
        hidden = tf.tanh(x if mean is None else x - np.float32(mean))
        return tf_keras.Model(x, tf_keras.layers.Dense(3, bias_initializer="ones", name="fc")(hidden))

    path = write(source := centred([1.5, 2.5]), tmp_path)
    restore(path, same := centred([1.5, 2.5]))
    np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
    for other in ([2.5, 1.5], None):
        with pytest.raises(bridge.MismatchError, match=OUTSIDE):
            restore(path, centred(other))


def test_tflite_has_a_factor_for_a_variance(tmp_path):
    def normalized(variance):
        layers = tf_keras.layers
        steps = [layers.Normalization(mean=[1, 2], variance=variance), layers.Activation("tanh")]
        return tf_keras.Sequential([tf_keras.Input((2,)), *steps, layers.Dense(3, bias_initializer="ones", name="fc")])

    path = tflite(source := normalized([4, 9]), tmp_path)
    restore(path, same := normalized([4, 9]))
    np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
    with pytest.raises(bridge.MismatchError, match=OUTSIDE):
        restore(path, normalized([9, 4]))


def test_the_statistics_of_a_tfjs_layers_model_are_tensors(tmp_path):
    def normalized(mean):
        steps = [tf_keras.layers.Normalization(mean=mean, variance=[4, 9], name="norm")]
        return tf_keras.Sequential([tf_keras.Input((2,)), *steps, tf_keras.layers.Dense(3, name="fc")])

    path = tfjs_layers(source := normalized([1, 2]), tmp_path)
    assert bridge.open(path)["norm/static-mean"].read().tolist() == [1, 2]
    bridge.tf.restore(path, same := normalized([1, 2]))
    np.testing.assert_array_equal(same(AMOUNTS), source(AMOUNTS))
    with pytest.raises(bridge.MismatchError, match="another mean"):
        bridge.tf.restore(path, normalized([2, 1]))
