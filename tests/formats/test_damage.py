"""Damaged and hostile files: always an error that says where, never a wrong value."""

import json
import os
import shutil
import struct
import zipfile

import msgpack
import numpy as np
import pytest
import tensorstore as ts
from jax.experimental.array_serialization import pytree_serialization

import bridge
from bridge.core import limits
from bridge.formats.npy import npy_record
from bridge.formats.tensorflow import protobufs, sstable
from bridge.formats.zarr import ocdbt
from tests.formats import exported_models
from tests.frameworks import jax, jax_mesh, orbax_save, tf
from tests.support import ROOT, assert_holds, assert_same, flip_bit, largest_file, random_bits, run_python, write

BIG = {"first": random_bits((1500, 1024)), "second": random_bits((1500, 1024), seed=1)}


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_no_flipped_bit_or_truncation_gives_a_wrong_value(to, tmp_path):
    values = {"a": np.arange(5.0), "b/c": np.int32(3), "s": np.array([b"text"], object)}
    path = write(tmp_path / "c", values, to)
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        original = file.read_bytes()
        flips = [original[:i] + bytes([original[i] ^ 1 << i % 8]) + original[i + 1 :] for i in range(len(original))]
        noticed = 0
        for data in [*flips, original[:-1], original[: len(original) // 2], b"", None]:
            file.unlink() if data is None else file.write_bytes(data)
            try:
                assert_holds(bridge.open(path), values)
            except bridge.BridgeError as error:
                noticed += 1
                assert str(tmp_path) in str(error)
        file.write_bytes(original)
        # Only markers, and the padding and the empty block of a TF index, go unread.
        assert noticed > len(original) - 60 or file.name in ("_CHECKPOINT_METADATA", "commit_success.txt")


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_partial_and_sharded_reads_notice_a_flipped_bit(to, tmp_path):
    path = write(tmp_path / "src/c", BIG, to)
    file = largest_file(tmp_path)
    flip_bit(file, 100)
    for read in (
        lambda: bridge.open(path)["first"][0, 20:30],
        lambda: bridge.jax.load(path, mesh=jax_mesh(x=4, y=2), shard=True),
        lambda: bridge.convert(path, tmp_path / "out", memory="1MiB"),
        lambda: bridge.convert(path, tmp_path / "out", to="tf", memory="1MiB"),
        lambda: bridge.diff(path, path),
    ):
        with pytest.raises(bridge.DamagedError, match=f"tensor 'first'.*{file.name}.*CRC-32C"):
            read()
    assert os.listdir(tmp_path) == ["src"]
    assert_same(bridge.open(path)["second"][5], BIG["second"][5])
    flip_bit(file, file.stat().st_size - 50_000)
    assert [name for name, _ in bridge.verify(path).problems] == ["first", "second"]


def test_a_missing_chunk_is_not_zeros(tmp_path):
    path = write(tmp_path / "c", BIG)
    del ts.KvStore.open({"driver": "ocdbt", "base": f"file://{path}/"}).result()["second/c/1/0"]
    with pytest.raises(bridge.DamagedError, match="tensor 'second'.*chunk c/1/0.*missing"):
        bridge.open(path)["second"][400:410]


@pytest.mark.parametrize("use_zarr3", [False, True])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_damaged_chunks_of_stock_orbax(use_zarr3, damage, tmp_path):
    path = orbax_save(tmp_path / "o", {"w": BIG["first"]}, use_ocdbt=False, use_zarr3=use_zarr3)
    assert "no checksum" in bridge.verify(path).notes[0]
    chunk = largest_file(path)
    chunk.unlink() if damage == "missing" else os.truncate(chunk, chunk.stat().st_size - 30)
    assert [name for name, _ in bridge.verify(path).problems] == ["w"]


def test_chunks_of_zeros_that_a_writer_left_out_warn(tmp_path):
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/a"}
    ts.open(spec, create=True, shape=[4], dtype=ts.int32).result().write(np.zeros(4, "i4")).result()
    with pytest.warns(bridge.BridgeWarning, match="lacks chunks"):
        assert bridge.open(tmp_path / "a").tree().tolist() == [0] * 4


@pytest.mark.parametrize("specs", [["4 0,1", "4 2,2"], ["4 0,3", "4 2,2"], ["4 0,2", "4 1,2"]])
def test_slices_with_gaps_or_overlaps(specs, tmp_path):
    pieces = [np.ones(int(spec[-1]), "f4") for spec in specs]
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "c"), tensor_names=["w", "w"], shape_and_slices=specs, tensors=pieces)
    with pytest.raises(bridge.DamagedError, match="c.index.*tensor 'w' leave gaps or overlap"):
        bridge.open(tmp_path / "c")["w"].read()


def test_a_sidecar_that_is_stale_newer_or_missing(tmp_path):
    path, other = write(tmp_path / "a", {"w": np.ones(2)}), write(tmp_path / "b", {"w": np.zeros(2)})
    sidecar = json.loads((path / "bridge.json").read_text())
    shutil.copy(other / "bridge.json", path)
    with pytest.raises(bridge.DamagedError, match="bridge.json is stale"):
        bridge.open(path)
    (path / "bridge.json").write_text(json.dumps(sidecar | {"version": 2}))
    with pytest.raises(bridge.FormatError, match="version 2.*Upgrade"):
        bridge.open(path)
    (path / "bridge.json").unlink()
    assert "bridge.json is missing" in bridge.verify(path).problems[0][1]


def test_a_saved_model_that_lost_its_variables(tmp_path):
    tf.saved_model.save(tf.train.Checkpoint(v=tf.Variable(1.0)), str(tmp_path))
    shutil.rmtree(tmp_path / "variables")
    with pytest.raises(bridge.DamagedError, match="variables.index is missing"):
        bridge.open(tmp_path)


def test_a_file_replaced_after_opening_is_noticed(tmp_path):
    checkpoint = bridge.open(write(tmp_path / "f", {"w": np.ones(2)}, "safetensors"))
    write(tmp_path / "f", {"w": np.zeros(3)}, "safetensors", overwrite=True)
    with pytest.raises(bridge.DamagedError, match="changed"):
        checkpoint["w"].read()


@pytest.mark.parametrize("to", ["orbax", "tf", "tf1", "safetensors", "npz"])
def test_names_never_write_outside(to, tmp_path):
    values = {"../../escape": np.ones(1), f"{tmp_path}/absolute": np.ones(1), "..": np.ones(1)}
    assert_holds(bridge.open(write(tmp_path / "a/b/c", values, to)), values)
    assert os.listdir(tmp_path) == ["a"] and os.listdir(tmp_path / "a") == ["b"]


def test_nothing_reads_from_outside(tmp_path):
    secret = orbax_save(tmp_path / "secret", {"w": np.ones(2)}, use_ocdbt=False) / "w"
    folder = tmp_path / "c"
    folder.mkdir()

    def refused(name, data):
        (folder / name).write_bytes(data)
        with pytest.raises(bridge.DamagedError, match="outside"):
            bridge.open(folder).tree()
        (folder / name).unlink()

    for path in ("../secret/w", str(secret)):
        refused("checkpoint", msgpack.packb({"w": f"PLACEHOLDER://{path}"}))
        refused("checkpoint", msgpack.packb({"w": {"driver": "zarr", "kvstore": {"driver": "gfile", "path": path}}}))
        entry = {"key_metadata": [{"key": path, "key_type": 2}], "value_metadata": {"value_type": "np.ndarray"}}
        refused("_METADATA", json.dumps({"tree_metadata": {"": entry}}).encode())
        refused("model.safetensors.index.json", json.dumps({"weight_map": {"w": path}}).encode())
        manifest, nodes = ocdbt.build({b"w/0": (f"{path}/0", 0, 8)}, bytes(16), "nodes")
        (folder / "nodes").write_bytes(nodes)
        refused("manifest.ocdbt", manifest)
        (folder / "nodes").unlink()
    for kvstore in ({"driver": "http", "base_url": "http://127.0.0.1:9/"}, "http://127.0.0.1:9/w"):
        refused("checkpoint", msgpack.packb({"w": {"driver": "zarr", "kvstore": kvstore}}))


def bundle_of(folder, entries):
    header = (b"", protobufs.Header(shards=1).SerializeToString())
    (folder / "c.index").write_bytes(sstable.build([header, *entries]))
    (folder / "c.data-00000-of-00001").write_bytes(bytes(8))


def entry(dtype, size, *dims):
    return protobufs.Entry(dtype=dtype, size=size, shape={"dims": [{"size": d} for d in dims]}).SerializeToString()


def zarr_of(folder, **metadata):
    (folder / ".zarray").write_text(json.dumps({"dtype": "<f4", "compressor": None} | metadata))
    (folder / "0").write_bytes(bytes(8))


def npz_of(folder, record):
    with zipfile.ZipFile(folder / "m", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", record)


HOSTILE = {
    "a terabyte in an 8-byte file": lambda at: bundle_of(at, [(b"w", entry(1, 1 << 40, 1 << 38))]),
    "a trillion strings": lambda at: bundle_of(at, [(b"w", entry(7, 8, 1 << 40))]),
    "a long name": lambda at: bundle_of(at, [(b"w" * (limits.NAME_LENGTH + 1), entry(1, 4))]),
    "a deep name": lambda at: bundle_of(at, [(b"a/" * 2000, entry(1, 4))]),
    "a huge chunk": lambda at: zarr_of(at, shape=[1 << 38], chunks=[1 << 38]),
    "a huge compressed chunk": lambda at: zarr_of(at, shape=[1 << 38], chunks=[1 << 38], compressor={"id": "zstd"}),
    "a trillion chunks": lambda at: zarr_of(at, shape=[1 << 40], chunks=[1], fill_value=0),
    "a huge header": lambda at: (at / "m").write_bytes(struct.pack("<Q", 1 << 39) + b"{}"),
    "deep msgpack": lambda at: (at / "m").write_bytes(b"\x81\xa1a" * 100_000),
    "a long msgpack list": lambda at: (at / "m").write_bytes(b"\x81\xa1a\xdd\xff\xff\xff\xff"),
    "a terabyte in an Equinox leaf": lambda at: (at / "m").write_bytes(npy_record.header_for("<f4", (1 << 38,))),
    "a terabyte in an npz member": lambda at: npz_of(at, npy_record.header_for("<f4", (1 << 38,))),
    "deep JSON": lambda at: (at / "_METADATA").write_bytes(b"[" * 1_000_000),
    "huge metadata": lambda at: ((at / "_METADATA").touch(), os.truncate(at / "_METADATA", 1 << 33)),
    "a FIFO": lambda at: (
        bundle_of(at, [(b"w", entry(1, 4))]),
        (f := largest_file(at).with_suffix(".data-00000-of-00001")).unlink(),
        os.mkfifo(f),
    ),
}

UNDER_A_CAP = """
import resource, sys, bridge
resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))
for attempt in (lambda: bridge.open(sys.argv[1]).tree(), lambda: bridge.convert(sys.argv[1], sys.argv[1] + "-out")):
    try:
        attempt()
    except (bridge.DamagedError, bridge.FormatError):
        print("refused")
"""


@pytest.mark.parametrize("case", HOSTILE)
def test_hostile_sizes_are_refused_under_a_memory_cap(case, tmp_path):
    (tmp_path / "c").mkdir()
    HOSTILE[case](tmp_path / "c")
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    assert run_python("-c", UNDER_A_CAP, tmp_path / "c", timeout=30, env=environment).split() == ["refused"] * 2


def test_the_tensor_limit(tmp_path, monkeypatch):
    path = write(tmp_path / "c", {str(n): np.ones(1) for n in range(20)}, "tf")
    monkeypatch.setattr(limits, "TENSORS", 10)
    with pytest.raises(bridge.FormatError, match="number of tensors"):
        bridge.open(path)


def test_a_short_seeded_fuzz(tmp_path):
    pytest.importorskip("atheris", reason="atheris has no build for this platform")
    options = tf.train.CheckpointOptions(experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(16))
    tf.train.Checkpoint(w=tf.Variable(np.ones((3, 2)))).write(str(tmp_path / "sliced/c"), options)
    (tmp_path / "v1").mkdir()
    tf.raw_ops.Save(filename=str(tmp_path / "v1/c"), tensor_names=["w"], data=[np.ones(3)])
    orbax_save(tmp_path / "orbax", {"a": [np.ones(2)], "s": "text"}, use_ocdbt=False, use_zarr3=True)
    pytree_serialization.save({"a": [jax.numpy.ones(2)], "b": None}, tmp_path / "pytree")
    exported_models.write_tflite(tmp_path / "lite/m.tflite")
    exported_models.write_saved_model(tmp_path / "saved")
    samples = [tmp_path / name for name in ("sliced", "v1", "orbax", "pytree", "lite", "saved")]
    fuzz = [ROOT / "tools/dev/fuzz.py", *samples, "-runs=3500", "-seed=1"]
    # A child starts with its parent's peak of memory, which libFuzzer would take for its own.
    between = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    run_python("-c", between, *fuzz, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert len(list(tmp_path.glob("bridge-fuzz-*/inputs/*"))) > 100
