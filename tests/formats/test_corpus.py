"""Published checkpoints, against the hashes that the stock readers gave."""

import json

import pytest

import bridge
from bridge.transfer.public_checkpoint import record_of
from tests.frameworks import GRAPH, jax, orbax_restore, tf_values
from tests.support import CORPUS, assert_same, sha256

CASES = json.loads((CORPUS / "expected.json").read_text()) if CORPUS.is_dir() else {}


def cases(outcome):
    names = [name for name, case in CASES.items() if case["outcome"].startswith(outcome)]
    return pytest.mark.parametrize("name", names if CASES else ["absent"])


@cases("read")
def test_reads_bit_for_bit_by_path_and_by_folder(corpus, name):
    for path in (corpus / name / CASES[name]["open"], corpus / name):
        checkpoint = bridge.open(path)
        for key, want in CASES[name]["tensors"].items():
            tensor = checkpoint[key]
            assert (tensor.dtype.name, list(tensor.shape)) == (want["dtype"], want["shape"])
            assert sha256(tensor.read()) == want["sha256"]
        assert bridge.verify(path).ok


@cases("read")
def test_goes_to_the_store_and_on_to_tf(corpus, name, tmp_path):
    case = CASES[name]
    bridge.convert(corpus / name, tmp_path / "store")
    bridge.convert(tmp_path / "store", tmp_path / "tf", to="tf")
    source, written, in_tf = (
        bridge.open(corpus / name),
        bridge.open(tmp_path / "tf"),
        tf_values(tmp_path / "tf") if len(bridge.open(corpus / name)) else {},
    )
    in_orbax = orbax_restore(tmp_path / "store") if case["tensors"] else {}
    by_path = {
        tuple(str(getattr(k, "key", getattr(k, "idx", None))) for k in p): v
        for p, v in jax.tree.leaves_with_path(in_orbax)
    }
    for key, want in case["tensors"].items():
        tensor = source[key]
        assert sha256(by_path[tuple(map(str, record_of(source)[key].path))]) == want["sha256"]
        assert sha256(in_tf[written[tensor.name].key]) == want["sha256"]
    if source.format in ("tf", "saved_model") and len(source):
        original = tf_values(source.path + ("/variables/variables" if source.format == "saved_model" else ""))
        from_the_graph = {tensor.key for tensor in record_of(source).tensors if tensor.is_fixed}
        assert in_tf.keys() - from_the_graph == original.keys()
        assert in_tf.get(GRAPH) == original.get(GRAPH)
        for key, value in original.items():
            assert_same(in_tf[key], value)


@cases("list only")
def test_lists_without_data(corpus, name, tmp_path):
    checkpoint = bridge.open(corpus / name)
    assert len(checkpoint) == len(CASES[name]["tensors"])
    for key, want in CASES[name]["tensors"].items():
        assert (checkpoint[key].dtype.name, list(checkpoint[key].shape)) == (want["dtype"], want["shape"])
    with pytest.raises(bridge.DamagedError, match=r"tensor '.*data-0000\d-of-0000\d is missing"):
        bridge.convert(corpus / name, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@cases("refuse")
def test_refuses_with_the_cause(corpus, name, tmp_path):
    for path in (corpus / name / CASES[name]["open"], corpus / name):
        with pytest.raises(bridge.BridgeError) as caught:
            bridge.convert(path, tmp_path / "out")
        for word in CASES[name]["outcome"].removeprefix("refuse: ").split():
            assert word.removesuffix("s") in str(caught.value)


def test_the_present_shard_reads_when_another_is_missing(corpus):
    assert bridge.open(corpus / "tf1-mtf-t5-shard-missing")["global_step"].read() == 0


def test_default_names(corpus):
    params = bridge.jax.load(corpus / "sm2-basic-pitch")
    assert isinstance(params["conv2d_5"]["kernel"], jax.Array)
    assert params["optimizer"]["m"]["conv2d_5"]["kernel"].shape == params["conv2d_5"]["kernel"].shape
    lstm = bridge.open(corpus / "sm2-keras-lstm")
    assert lstm["lstm/lstm_cell/kernel"].key.startswith("variables/0/")
    assert lstm["optimizer/v/dense/bias"].key.startswith("optimizer/_variables/10/")
    assert lstm["layer-0/cell/kernel"] is lstm["lstm/lstm_cell/kernel"]
    assert "keras_api/metrics/0/total" in list(lstm)
    assert isinstance(bridge.open(corpus / "tf2-sonnet-convnet").tree()["module"]["_bn_modules"], list)
    minigo = bridge.open(corpus / "tf1-minigo-index-only")
    assert minigo["batch_normalization/beta/Momentum"].name == "optimizer/momentum/batch_normalization/beta"
    taxi = bridge.open(corpus / "tf1-estimator-taxi", step=999)
    assert taxi.path.endswith("-999") and "training/Adagrad/accumulator/dnn/hiddenlayer_0/bias" in list(taxi)
