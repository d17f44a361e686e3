"""Flax's msgpack, Equinox's leaves and JAX's own pytree checkpoint, judged by those libraries."""

import collections
import json
import os

import equinox as eqx
import flax
import flax.linen as nn
import numpy as np
import optax
import pytest
import tensorstore as ts
from flax import serialization
from flax.training import checkpoints
from flax.training.train_state import TrainState
from jax.experimental.array_serialization import pytree_serialization
from jax.experimental.array_serialization.serialization import GlobalAsyncCheckpointManager

import bridge
from bridge.formats.msgpack import msgpack_writer
from tests.frameworks import jax
from tests.support import assert_holds, assert_same, random_bits

A, B = random_bits((3, 2)), random_bits((4,), "bfloat16")


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if callable(theirs):
            assert ours is theirs
        else:
            assert_same(ours, theirs)


def test_we_write_the_state_dict_that_flax_would(tmp_path):
    tree = {"p": {"a": A, "b": B, "none": None}, "l": (A, None, [B]), "e": {}, "ints": {3: np.zeros((0, 2))}}
    tree |= {"step": 7, "rate": 0.1, "z": 1 + 2j, "on": True, "name": "é", "raw": b"\0", "tiny": random_bits(3, "int4")}
    bridge.convert(tree, tmp_path / "m.msgpack")
    got = serialization.msgpack_restore((tmp_path / "m.msgpack").read_bytes())
    want = serialization.msgpack_restore(serialization.to_bytes(tree))
    assert_same_tree(got, want)
    assert jax.tree.map(type, got) == jax.tree.map(type, want)


def test_flax_restores_a_train_state(tmp_path):
    params = {"kernel": nn.Partitioned(A, ("x", None)), "bias": np.ones(2, "f4")}
    tx = optax.chain(optax.clip(1.0), optax.adamw(0.1, mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p)))
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    bridge.jax.save(tmp_path / "m", state, to="flax")
    assert_same_tree(serialization.from_bytes(jax.tree.map(np.zeros_like, state), (tmp_path / "m").read_bytes()), state)


def test_large_arrays_are_cut_as_flax_cuts_them(tmp_path, monkeypatch):
    monkeypatch.setattr(msgpack_writer, "CHUNK_BYTES", 1000)
    big = random_bits((70, 30))
    bridge.convert({"l": [big]}, tmp_path / "m.msgpack")
    data = (tmp_path / "m.msgpack").read_bytes()
    assert b"__msgpack_chunked_array__" in data
    assert_same(serialization.msgpack_restore(data)["l"]["0"], big)


def test_what_flax_cannot_hold_is_refused(tmp_path):
    for tree in ({"s": np.array([b"a"])}, {1: A, "1": A}):
        with pytest.raises(bridge.MismatchError, match="Flax"):
            bridge.convert(tree, tmp_path / "m.msgpack")


@pytest.mark.parametrize("tree", [{0: A, 1: B}, {300: A, "a": B}, [A, {"b": B}], [A] * 20, A, {"k" * 300: A}, []])
def test_msgpack_with_any_root(tree, tmp_path):
    (tmp_path / "m").write_bytes(serialization.msgpack_serialize(tree, in_place=True))
    bridge.convert(tmp_path / "m", tmp_path / "again", to="flax")
    for found in (bridge.open(tmp_path / "m").tree(), serialization.msgpack_restore((tmp_path / "again").read_bytes())):
        assert repr(found) == repr(tree)


def test_a_picture_is_not_taken_for_msgpack(tmp_path):
    (tmp_path / "loss.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    bridge.convert({"a": A}, tmp_path / "m.msgpack")
    assert_holds(bridge.open(tmp_path), {"a": A})


def test_flax_arrays_that_spanned_hosts_are_in_a_folder_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_is_multiprocess_array", lambda leaf: isinstance(leaf, jax.Array))
    big, manager = random_bits((8, 6)), GlobalAsyncCheckpointManager()
    tree = {"params": {"w": jax.device_put(big)}, "step": np.int32(3)}
    with flax.config.temp_flip_flag("use_orbax_checkpointing", False):
        checkpoints.save_checkpoint_multiprocess(str(tmp_path), tree, 3, gda_manager=manager)
        manager.wait_until_finished()
    assert b"//GDAPlaceholder:" in (tmp_path / "checkpoint_3").read_bytes()
    assert_holds(bridge.open(tmp_path), {"params/w": big, "step": np.int32(3)})


def test_sharded_msgpack(tmp_path):
    shards = [{"enc": {"0": {"a": A}}}, {"enc": {"1": {"b": B}}, "head": A}]
    names = [f"flax_model-0000{n}-of-00002.msgpack" for n in (1, 2)]
    for name, shard in zip(names, shards, strict=True):
        (tmp_path / name).write_bytes(serialization.to_bytes(shard))
    index = tmp_path / "flax_model.msgpack.index.json"
    index.write_text(json.dumps({"weight_map": {"enc/0/a": names[0], "enc/1/b": names[1], "head": names[1]}}))
    assert_same_tree(bridge.open(index).tree(), {"enc": {"0": {"a": A}, "1": {"b": B}}, "head": A})
    (tmp_path / names[1]).write_bytes(serialization.to_bytes({"head": A}))
    assert [name for name, _ in bridge.verify(index).problems] == ["enc/1/b"]
    (tmp_path / names[1]).unlink()
    with pytest.raises(bridge.DamagedError, match="00002.msgpack is missing"):
        bridge.open(index)


class Model(eqx.Module):
    mlp: eqx.nn.MLP
    label: str
    dropout: eqx.nn.Dropout
    extras: dict

    def __init__(self, seed, width=4, depth=2):
        self.mlp = eqx.nn.MLP(4, 4, width, depth, key=jax.random.key(seed))
        self.label, self.dropout = "toy", eqx.nn.Dropout(0.1 * seed, inference=seed == 1)
        self.extras = {name: jax.numpy.asarray(random_bits((2,), "bfloat16", seed + ord(name))) for name in "za"}


@pytest.fixture
def leaves(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "m.eqx", Model(1))
    return tmp_path / "m.eqx"


def test_equinox_leaves_load_by_position(leaves, tmp_path):
    want = eqx.tree_deserialise_leaves(leaves, Model(2))
    assert list(bridge.open(leaves)) == [str(n) for n in range(10)]
    (tmp_path / "with_settings.eqx").write_bytes(json.dumps({"note": "x" * 600}).encode() + b"\n" + leaves.read_bytes())
    bridge.convert(leaves, tmp_path / "store")
    for path in (leaves, tmp_path / "with_settings.eqx", tmp_path / "store"):
        assert_same_tree(bridge.jax.load(path, like=Model(2)), want)
    assert_same_tree(bridge.jax.load(leaves, like=eqx.filter_eval_shape(Model, 2)), want)


def test_equinox_leaves_are_checked_against_the_target(leaves, tmp_path):
    with pytest.raises(bridge.MismatchError, match=r"mlp/layers/0/weight +target float32\[5,4\], checkpoint float32"):
        bridge.jax.load(leaves, like=Model(2, width=5))
    with pytest.raises(bridge.MismatchError, match="the file has 10 where the target has 12"):
        bridge.jax.load(leaves, like=Model(2, depth=3))
    bridge.jax.save(tmp_path / "template", Model(2))
    with pytest.raises(bridge.MismatchError, match="has no names"):
        bridge.convert(leaves, tmp_path / "out", like=tmp_path / "template")
    with pytest.raises(bridge.MismatchError, match="nothing matched"):  # any other list is matched by name
        bridge.jax.load([A], like={"a": A})
    os.truncate(leaves, leaves.stat().st_size - 1)
    with pytest.raises(bridge.DamagedError, match="truncated"):
        bridge.open(leaves)


Moments = collections.namedtuple("Moments", "nu mu")
jax.export.register_namedtuple_serialization(Moments, serialized_name="tests.Moments")


def test_the_pytree_checkpoint_of_jax(tmp_path):
    a, b = jax.numpy.asarray(A), jax.numpy.asarray(B)
    tree = {"z": a, "b": [None, (b, {}), a[0]], "opt": Moments(a[1], a[2]), "é": collections.OrderedDict(y=a, x=b)}
    pytree_serialization.save(tree, tmp_path / "p")
    want = tree | {"opt": tree["opt"]._asdict(), "é": dict(tree["é"])}
    for path in (tmp_path / "p", tmp_path / "p/pytreedef.json", tmp_path):
        assert_same_tree(bridge.jax.load(path), want)
    assert_same_tree(bridge.jax.load(tmp_path / "p", like=jax.tree.map(np.zeros_like, tree)), tree)
    del ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/p/array_store/"}).result()["1/zarr.json"]
    assert [name for name, _ in bridge.verify(tmp_path / "p").problems] == ["b/1/0"]


@pytest.mark.parametrize(
    "dtype, fill, bits",
    [
        ("float32", "0x7f800001", "0100807f"),
        ("bfloat16", "0x7fc1", "c17f"),
        ("complex64", ["0x7fc00001", 1], "0100c07f0000803f"),
    ],
)
def test_a_zarr_fill_value_in_hex(dtype, fill, bits, tmp_path):
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/a", "metadata": {"data_type": dtype, "fill_value": fill}}
    array = ts.open(spec, create=True, shape=[2]).result()
    with pytest.warns(bridge.BridgeWarning, match="lacks chunks"):
        found = bridge.open(tmp_path / "a").tree()
    assert found.tobytes() == array.read().result().tobytes() == bytes.fromhex(bits) * 2


def test_a_null_fill_value_allows_gaps_only_outside_a_checkpoint(tmp_path):
    spec = {
        "driver": "zarr",
        "kvstore": f"file://{tmp_path}/w",
        "metadata": {"dtype": "<f4", "fill_value": None, "chunks": [2]},
    }
    array = ts.open(spec, create=True, shape=[4], dtype=ts.float32).result()
    array[:2] = 1
    with pytest.warns(bridge.BridgeWarning, match="lacks chunks"):
        assert_same(bridge.open(tmp_path / "w")["w"].read(), array.read().result())
    with pytest.raises(bridge.DamagedError, match="chunk 1 .* is missing"):
        bridge.open(tmp_path)["w"].read()
