"""The store, and what Orbax writes, judged by stock Orbax and TensorStore."""

import json

import numpy as np
import pytest
import tensorstore as ts
from hypothesis import given
from hypothesis import strategies as st

import bridge
from bridge.formats.zarr import ocdbt
from bridge.storage.paths import locate
from tests.frameworks import jax, jax_mesh, ocp, orbax_restore, orbax_save, sharded, tf_values
from tests.support import VALUE, assert_same, random_bits, write


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
@pytest.mark.parametrize("use_compression", [True, False])
def test_reads_what_orbax_writes(use_ocdbt, use_zarr3, use_compression, tmp_path):
    big, half = random_bits((2048, 1500)), random_bits((8, 6), "bfloat16")
    tree = {
        "big": big,
        "columns": sharded(big, jax_mesh(x=4), None, "x"),
        "half": sharded(half, jax_mesh(x=4, y=2), "x", "y"),
        "a/b": [np.zeros(3), None, {}],
        "n": 3,
        "s": "text",
        "key": jax.random.key(7),
    }
    path = orbax_save(tmp_path / "o", tree, use_ocdbt=use_ocdbt, use_zarr3=use_zarr3, use_compression=use_compression)
    loaded = bridge.jax.load(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert (loaded["n"], loaded["s"]) == (3, "text") and loaded["key"] == tree["key"]
    assert loaded["half"].sharding == tree["half"].sharding
    assert_same(loaded["half"], half)
    assert_same(bridge.open(path)["columns"][1000:1003, 370:380], big[1000:1003, 370:380])
    bridge.convert(path, tmp_path / "tf", to="tf", memory="2MiB")
    bridge.convert(path, tmp_path / "store", memory="2MiB")
    for name in ("big", "columns"):
        assert_same(loaded[name], big)
        assert_same(tf_values(tmp_path / "tf")[name + VALUE], big)
        assert_same(orbax_restore(tmp_path / "store")[name], big)


def test_steps_and_items_of_a_manager(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (2, 10):
            items = {name: ocp.args.StandardSave({name: np.full(2, step)}) for name in ("params", "ema")}
            manager.save(step, args=ocp.args.Composite(**items, config=ocp.args.JsonSave({"a": 1})))
    assert bridge.open(tmp_path, item="ema")["ema"][0] == 10
    assert bridge.open(tmp_path, step=2, item="params")["params"][0] == 2
    with pytest.raises(bridge.FormatError, match="ema, params.*--item"):
        bridge.open(tmp_path)
    with pytest.raises(bridge.FormatError, match="steps are 2, 10"):
        bridge.open(tmp_path, step=3)


def test_orbax_restores_the_store_with_and_without_a_target(tmp_path):
    w = random_bits((8, 4))
    tree = {
        "w": w,
        "layers": [np.int32([i]) for i in range(12)],
        "none": None,
        "n": 5,
        "a.b": np.ones(1),
        "m/~/l": {"w": w},
    }
    bridge.jax.save(tmp_path / "s", tree | {"key": jax.random.key(1)})
    plain = orbax_restore(tmp_path / "s")
    assert plain["n"] == 5 and plain["none"] is None and [int(x[0]) for x in plain["layers"]] == list(range(12))
    assert_same(plain["m/~/l"]["w"], w)
    target = tree | {"w": sharded(np.zeros_like(w), jax_mesh(x=8), "x"), "key": jax.random.key(0)}
    restored = orbax_restore(tmp_path / "s", target)
    assert_same(restored["w"], w)
    assert restored["w"].sharding == target["w"].sharding and restored["key"] == jax.random.key(1)
    assert "device" not in (tmp_path / "s/_sharding").read_text()
    bridge.jax.save(tmp_path / "keyless", tree)
    assert not (tmp_path / "keyless/_sharding").exists()


def test_orbax_gets_typed_keys_back_whatever_its_target(tmp_path):
    tree = {"one": jax.random.key(1), "many": jax.random.split(jax.random.key(2, impl="rbg"), 3), "w": np.ones(2, "f4")}
    bridge.jax.save(tmp_path / "s", tree)
    for target in (None, tree, jax.eval_shape(lambda: tree)):
        restored = orbax_restore(tmp_path / "s", target)
        for name in ("one", "many"):
            assert restored[name].dtype == tree[name].dtype
            assert_same(jax.random.key_data(restored[name]), jax.random.key_data(tree[name]))


def test_leaves_that_orbax_merged_are_refused(tmp_path):
    path = orbax_save(tmp_path / "o", {"a": {"b": np.ones(2)}, "c": np.ones(2)})
    metadata = json.loads((path / "_METADATA").read_text())
    metadata["tree_metadata"]["('c',)"]["key_metadata"][0]["key"] = "a.b"
    (path / "_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(bridge.FormatError, match="several leaves to the one array 'a.b'"):
        bridge.open(path)


def database(path, **config):
    return ts.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/", "config": config}).result()


@given(st.dictionaries(st.binary(min_size=1, max_size=12), st.binary(max_size=40), max_size=60), st.booleans())
def test_our_index_reader_agrees_with_tensorstore(tmp_path_factory, values, compressed):
    path = tmp_path_factory.mktemp("db")
    store = database(
        path, max_decoded_node_bytes=200, max_inline_value_bytes=8, compression={"id": "zstd"} if compressed else None
    )
    for part in (list(values.items())[::2], list(values.items())[1::2], [(b"last", b"")]):
        with ts.Transaction() as transaction:
            for key, value in part:
                store.with_transaction(transaction)[key] = value
    found = ocdbt.Index(locate(path)).values
    assert {k: v if isinstance(v, bytes) else v[0].read_range(*v[1:]) for k, v in found.items()} == values | {
        b"last": b""
    }


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_tensorstore_reads_and_extends_our_index(count, tmp_path):
    write(tmp_path / "s", {f"t{i}": np.int32([i]) for i in range(count)})
    store = database(tmp_path / "s")
    assert len(store.list().result()) == 2 * count
    for i in range(0, count, 499):
        array = ts.open({"driver": "zarr3"}, kvstore=store / f"t{i}/").result()
        assert array.read().result() == i
        assert array.spec().to_json()["metadata"]["codecs"][-1] == {"name": "crc32c"}
    store["zzz"] = b"more"
    assert len(store.list().result()) == 2 * count + 1


@pytest.mark.parametrize(
    "driver, metadata",
    [
        ("zarr", {}),
        ("zarr", {"order": "F", "compressor": None}),
        ("zarr", {"dtype": ">f4", "compressor": {"id": "zlib"}}),
        ("zarr", {"compressor": {"id": "gzip"}, "dimension_separator": "/"}),
        ("zarr3", {"codecs": [{"name": "gzip"}, {"name": "crc32c"}]}),
        ("zarr3", {"codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 2]}}]}),
        ("zarr3", {"chunk_key_encoding": {"name": "v2"}}),
    ],
)
def test_zarr_codecs(driver, metadata, tmp_path):
    values = random_bits((9, 7))
    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/a", "metadata": metadata}
    layout = ts.ChunkLayout(write_chunk_shape=[4, 4])
    ts.open(spec, create=True, shape=values.shape, dtype=ts.float32, chunk_layout=layout).result().write(
        values
    ).result()
    assert_same(bridge.open(tmp_path / "a").tree(), values)
    assert_same(bridge.open(tmp_path / "a")["a"][3:6, 5], values[3:6, 5])


@pytest.mark.parametrize("shape", [(6, 1024, 1024), (300, 40_000), (2, 3, 1_100_001)])
def test_the_store_and_a_flat_file_are_each_read_once(shape, tmp_path):
    from tests.hosts.test_hosts import io_bytes

    values = random_bits(shape)
    source = write(tmp_path / "a", {"w": values}, "tf")
    for destination, to in ((tmp_path / "store", "orbax"), (tmp_path / "b", "tf")):
        before = io_bytes("rchar")
        bridge.convert(source, destination, to=to)
        assert io_bytes("rchar") - before < 1.05 * values.nbytes
        source = destination
    assert_same(tf_values(source)["w" + VALUE], values)
