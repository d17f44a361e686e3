"""Name-based bundles and safetensors files, judged by the tools that load them next."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors.numpy import load_file, save_file

import bridge
from bridge.storage.local import LocalPath
from tests.frameworks import tf, tf_raw_write, tf_values, tf_write
from tests.support import assert_holds, assert_same, random_bits, run_python, snapshot

KERNEL, BIAS = random_bits((4, 3)), random_bits((3,), seed=1)
TREE = {"enc": {"kernel": KERNEL, "bias": BIAS}, "global_step": np.int64(7)}
FLAT = {"enc/kernel": KERNEL, "enc/bias": BIAS, "global_step": np.int64(7)}


def test_tf1_reads_a_name_based_bundle(tmp_path):
    prefix, v1 = str(tmp_path / "run/ckpt-7"), tf.compat.v1
    bridge.jax.save(tmp_path / "run", TREE, to="tf1", step=7)
    assert dict(tf.train.list_variables(prefix)) == {name: list(value.shape) for name, value in FLAT.items()}
    assert_same(tf.train.load_variable(str(tmp_path / "run"), "enc/kernel"), KERNEL)
    with tf.Graph().as_default(), v1.Session() as session:
        kernel, bias = v1.get_variable("new/kernel", KERNEL.shape), v1.get_variable("enc/bias", BIAS.shape)
        v1.train.init_from_checkpoint(prefix, {"enc/kernel": "new/kernel"})
        session.run(v1.global_variables_initializer())
        v1.train.Saver([bias]).restore(session, prefix)
        assert_same(session.run(kernel), KERNEL), assert_same(session.run(bias), BIAS)
    assert_holds(bridge.open(prefix), FLAT)


def test_tf1_keys_from_either_kind_of_bundle(tmp_path):
    tf_write(tmp_path / "objects", enc={"kernel": tf.Variable(KERNEL)})
    bridge.convert(tmp_path / "objects", tmp_path / "a", to="tf1")
    assert list(tf_values(tmp_path / "a")) == ["enc/kernel"]
    saver = tf_raw_write(tmp_path / "saver", {"w": BIAS, "w/Adam": BIAS, "w/Adam_1": BIAS})
    bridge.convert(saver, tmp_path / "store")
    bridge.convert(tmp_path / "store", tmp_path / "b", to="tf1")
    bridge.convert(tmp_path / "store", tmp_path / "c", to="tf1", like=saver)
    assert tf_values(tmp_path / "b").keys() == tf_values(tmp_path / "c").keys() == tf_values(saver).keys()
    with pytest.raises(bridge.BridgeError, match="format of its template"):
        bridge.convert(tmp_path / "a", tmp_path / "d", to="tf1", like=tmp_path / "objects")
    with pytest.raises(bridge.MismatchError, match="TF reserves this name"):
        bridge.convert({"": BIAS}, tmp_path / "d", to="tf1")


def metadata_of(file):
    metadata = safetensors.safe_open(file, "np").metadata()
    return {key: value for key, value in metadata.items() if key != "checkpoint-bridge"}


def test_safetensors_keeps_its_sources_or_templates_metadata(tmp_path):
    ours, theirs = {"format": "pt", "license": "MIT"}, {"format": "mlx", "author": "é"}
    save_file({"a.w": KERNEL, "b": BIAS}, source := tmp_path / "source", ours)
    save_file({"a.w": KERNEL * 0, "b": BIAS * 0}, tmp_path / "template", theirs)
    out, renaming = tmp_path / "out.safetensors", bridge.Rules([bridge.Rule("a.w", "c.w")])
    for options, want in (
        ({}, ours),
        ({"exclude": "b", "rules": renaming}, ours),
        ({"like": tmp_path / "template"}, theirs),
    ):
        bridge.convert(source, out, overwrite=True, **options)
        assert metadata_of(out) == want
    bridge.convert(source, tmp_path / "sharded", to="safetensors", max_shard_size=1)
    bridge.convert(tmp_path / "sharded", out, overwrite=True)
    assert [metadata_of(file) for file in (out, *tmp_path.glob("sharded/*.safetensors"))] == [ours] * 3


def test_the_format_entry_follows_the_weights(tmp_path):
    bundle = tf_raw_write(tmp_path / "c", {"enc/w": KERNEL})
    for source, want in (
        ({"h.0.weight": KERNEL}, "pt"),
        (TREE, "flax"),
        ({"h.kernel": KERNEL}, "flax"),
        (bundle, "tf"),
    ):
        bridge.convert(source, tmp_path / "m.safetensors", overwrite=True)
        assert metadata_of(tmp_path / "m.safetensors") == {"format": want}


def test_a_format_entry_that_transformers_refuses_is_replaced(tmp_path):
    save_file({"w": BIAS}, tmp_path / "source", {"format": "np", "license": "MIT"})
    bridge.convert(tmp_path / "source", tmp_path / "m.safetensors")
    assert metadata_of(tmp_path / "m.safetensors") == {"format": "pt", "license": "MIT"}


def values_in_shards(folder):
    shard_of = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in shard_of.items()}


@pytest.mark.parametrize("destination", ["hub", "hub/model.safetensors", "hub/model.safetensors.index.json"])
def test_shards_are_those_that_huggingface_hub_would_cut(destination, tmp_path):
    tree = {"l": tuple(random_bits((n,), seed=n) for n in (10, 12, 20, 5, 9)), "none": None}
    flat = {f"l/{n}": value for n, value in enumerate(tree["l"])}
    with ThreadPoolExecutor(2) as executor:
        bridge.convert(tree, tmp_path / destination, to="safetensors", max_shard_size=100, executor=executor)
    want = split_state_dict_into_shards_factory(
        flat, get_storage_size=lambda v: v.nbytes, filename_pattern="model{suffix}.safetensors", max_shard_size=100
    )
    index = json.loads((tmp_path / "hub/model.safetensors.index.json").read_text())
    assert (index["weight_map"], index["metadata"]["total_size"]) == (
        want.tensor_to_filename,
        want.metadata["total_size"],
    )
    assert_holds(bridge.open(values_in_shards(tmp_path / "hub")), flat)
    found = bridge.open(tmp_path / destination).tree()
    assert found["none"] is None and isinstance(found["l"], tuple)


@pytest.mark.filterwarnings("ignore:.*is one of 2 shards")
def test_replacing_shards_is_atomic_and_leaves_nothing_stale(tmp_path, monkeypatch):
    def write(value, **options):
        bridge.convert({"a": np.full(4, value), "b": np.full(4, value)}, tmp_path / "model.safetensors", **options)

    def seen():
        return {int(values[0]) for values in values_in_shards(tmp_path).values()}

    (tmp_path / "config.json").write_text("{}")
    write(0)
    with pytest.raises(bridge.DestinationError, match="--overwrite"):
        write(1, max_shard_size=32)
    write(1, max_shard_size=32, overwrite=True)
    before = snapshot(tmp_path)
    for source in (tmp_path, tmp_path / "model.safetensors.index.json", tmp_path / "model-00001-of-00002.safetensors"):
        with pytest.raises(bridge.DestinationError, match="never modified"):
            bridge.convert(source, tmp_path / "model.safetensors", max_shard_size=64, overwrite=True)
    assert snapshot(tmp_path) == before
    states, rename = [], LocalPath.rename
    monkeypatch.setattr(LocalPath, "rename", lambda *call: (rename(*call), states.append(seen())))
    write(2, max_shard_size=32, overwrite=True)
    assert states[0] == {1} and states[-1] == {2} and all(len(state) == 1 for state in states)
    assert len(os.listdir(tmp_path)) == 4 and (tmp_path / "config.json").exists()


def test_a_failure_before_the_index_leaves_no_shards(tmp_path, monkeypatch):
    def refuse_the_index(file, to, rename=LocalPath.rename):
        if to.name.endswith(".index.json"):
            raise bridge.StorageError("the disk is full")
        rename(file, to)

    monkeypatch.setattr(LocalPath, "rename", refuse_the_index)
    with pytest.raises(bridge.StorageError):
        bridge.convert(TREE, tmp_path / "model.safetensors", max_shard_size=1)
    assert os.listdir(tmp_path) == []


WITH_TRANSFORMERS = """
import sys, jax, numpy as np, bridge
from transformers import BertConfig, FlaxBertModel

config = BertConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
model = FlaxBertModel(config, _do_init=False)
random = np.random.default_rng(0)
params = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype("f4"), model.params_shape_tree)
model.save_pretrained("sharded", params, max_shard_size=4000)
model.save_pretrained("template", jax.tree.map(np.zeros_like, params), safe_serialization=True)
source = "sharded/flax_model.msgpack.index.json"
dotted = {name.replace("/", "."): tensor.read() for name, tensor in bridge.open(source).items()}
bridge.convert(source, "a/flax_model.msgpack")
bridge.convert(source, "b/model.safetensors", like="template")
bridge.convert(dotted, "c/model.safetensors")
for folder in "abc":
    _, loaded = FlaxBertModel.from_pretrained(folder, config=config, _do_init=False)
    print(jax.tree.all(jax.tree.map(np.array_equal, loaded, params)))
"""


def test_transformers_loads_what_we_write_from_its_shards(tmp_path):
    environment = os.environ | {"USE_TF": "0", "USE_FLAX": "1", "HF_HUB_OFFLINE": "1"}
    assert run_python("-c", WITH_TRANSFORMERS, cwd=tmp_path, env=environment).split() == ["True"] * 3
