import numpy as np
import pytest

import bridge
from tests.frameworks import GRAPH, tf, tf_values
from tests.support import VALUE, run_python, snapshot, write


@pytest.fixture
def export(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.w, module.bias = tf.Variable([1.0, 1.0]), tf.Variable(0.0)
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    serve = tf.function(
        lambda word: tf.gather(module.w, module.table.lookup(word)) + module.bias,
        input_signature=[tf.TensorSpec([], tf.string)],
    )
    tf.saved_model.save(module, str(tmp_path / "v1"), signatures=serve)
    (tmp_path / "words.txt").unlink()
    return tmp_path / "v1"


def test_a_saved_model_serves_new_weights_with_no_tf(export, tmp_path):
    before, new = snapshot(export), write(tmp_path / "new", {"w": np.float32([5, 7]), "bias": np.float32(0.5)})
    code = "import sys, bridge; bridge.convert(*sys.argv[1:3], like=sys.argv[3]); print('tensorflow' in sys.modules)"
    assert run_python("-c", code, new, tmp_path / "v2", export).strip() == "False"
    loaded = tf.saved_model.load(str(tmp_path / "v2"))
    assert loaded.signatures["serving_default"](word=tf.constant("b"))["output_0"] == 7.5
    assert tf_values(tmp_path / "v2/variables/variables")[GRAPH] == tf_values(export / "variables/variables")[GRAPH]
    assert snapshot(export) == before
    old, ours = (tf.saved_model.experimental.read_fingerprint(str(path)) for path in (export, tmp_path / "v2"))
    index = (tmp_path / "v2/variables/variables.index").read_bytes()
    assert (
        ours.checkpoint_hash
        == int.from_bytes(tf.fingerprint([index]).numpy().tobytes(), "little")
        != old.checkpoint_hash
    )
    assert ours.graph_def_program_hash == old.graph_def_program_hash


def test_shapes_and_dtypes_are_checked_first(export, tmp_path):
    with pytest.raises(bridge.MismatchError, match="2 problems, nothing was written"):
        bridge.jax.save(tmp_path / "v2", {"w": np.ones(3, "f4"), "bias": np.float16(0)}, like=export)
    assert not (tmp_path / "v2").exists()
    report = bridge.jax.save(tmp_path / "v2", {"bias": np.float16(2)}, like=export, partial=True, cast=True)
    values = tf_values(tmp_path / "v2/variables/variables")
    assert report.missing == ("w",) and (values["w" + VALUE].sum(), values["bias" + VALUE]) == (2, 2)
    with pytest.raises(bridge.DestinationError, match="never modified"):
        bridge.jax.save(export, {"bias": np.float32(2)}, like=export, partial=True, overwrite=True)


def test_a_tf1_saved_model_as_a_template_by_version_and_as_a_target(tmp_path):
    v1, weights = tf.compat.v1, {"a": {"w": np.float32(5)}}
    with tf.Graph().as_default(), v1.Session() as session:
        x, w = v1.placeholder(tf.float32, []), v1.get_variable("a/w", initializer=2.0)
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": x * w})
    for version in (1, 2):
        bridge.jax.save(tmp_path / "serving", weights, like=tmp_path / "old", step=version, keep=1)
    assert [path.name for path in (tmp_path / "serving").iterdir()] == ["2"]
    served, loaded = (tf.saved_model.load(str(tmp_path / name)) for name in ("serving/2", "old"))
    bridge.tf.restore(write(tmp_path / "new", {"a/w": np.float32(5)}), loaded)
    assert [model.signatures["serving_default"](x=tf.constant(1.0))["y"] for model in (served, loaded)] == [5, 5]
