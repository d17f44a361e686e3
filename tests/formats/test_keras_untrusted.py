"""Keras files that are damaged, odd or hostile. None of this needs Keras."""

import json
import os
import pickle
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import bridge
from tests.keras_models import KERAS_CORPUS
from tests.network import isolated
from tests.support import assert_holds, assert_same, flip_bit, random_bits, run_python, write

KERNEL, BIAS = random_bits((40, 30)), random_bits((30,), seed=1)
VALUES = {"dense/kernel": KERNEL, "dense/bias": BIAS}


def weights(path, change=lambda group: None, **options):
    with h5py.File(path, "w") as file:
        group = file.create_group("layers/dense/vars")
        group.create_dataset("0", data=KERNEL, **options)
        group["1"] = BIAS
        change(file.create_group("layers/odd/vars"))
    return path


def archive(folder, config=None, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(folder / "m.keras", "w", method) as zipped:
        zipped.writestr("config.json", config or "{}")
        zipped.write(weights(folder / "w"), "model.weights.h5")
    return folder / "m.keras"


def virtual(group, other):
    layout = h5py.VirtualLayout((30,), "f4")
    layout[:] = h5py.VirtualSource(other, "layers/dense/vars/1", (30,))
    group.create_virtual_dataset("0", layout)


HOSTILE = {
    "external or symbolic link": lambda group, other: group.__setitem__("0", h5py.ExternalLink(other, "/layers")),
    "symbolic link": lambda group, other: group.__setitem__("0", h5py.SoftLink("/layers/dense/vars/1")),
    "external or virtual storage": lambda group, other: group.create_dataset("0", (8,), "u1", external=[(other, 0, 8)]),
    "virtual storage": virtual,
    "plug-in filter 32001": lambda group, other: group.create_dataset(
        "0", (8,), "u1", compression=32001, allow_unknown_filter=True
    ),
    "linked in two places": lambda group, other: group.__setitem__("loop", group.parent),
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_nothing_outside_the_file_is_followed(tmp_path, cause):
    other = str(weights(tmp_path / "other"))
    path = weights(tmp_path / "m.weights.h5", lambda group: HOSTILE[cause](group, other))
    with pytest.raises(bridge.BridgeError, match=cause):
        bridge.open(path)


@pytest.mark.parametrize(
    "options", [{"compression": "gzip", "shuffle": True, "fletcher32": True}, {"compression": "lzf"}, {"dtype": ">f4"}]
)
def test_values_that_are_no_plain_bytes(tmp_path, options):
    checkpoint = bridge.open(path := weights(tmp_path / "m.weights.h5", **options))
    assert_holds(checkpoint, VALUES)
    assert_same(checkpoint["dense/kernel"][3:9, 7], KERNEL[3:9, 7])
    with pytest.raises(bridge.BridgeError, match="cannot be written over"):
        bridge.convert(VALUES, tmp_path / "out.weights.h5", like=path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": np.zeros(2, "i4,f4")}, "not supported"),
        ({"shape": (4,), "dtype": "f4"}, "never written"),
        ({"shape": (1 << 20, 1 << 20), "dtype": "f4", "chunks": (8, 8)}, "never written"),
    ],
)
def test_one_unreadable_tensor_blocks_no_other(tmp_path, options, cause):
    path = weights(tmp_path / "m.weights.h5", lambda group: group.create_dataset("0", **options))
    with pytest.raises(bridge.BridgeError, match=cause):
        bridge.convert(path, tmp_path / "out")
    bridge.convert(path, tmp_path / "out", exclude="odd")
    assert_holds(bridge.open(tmp_path / "out"), VALUES)


def test_strings_and_flags(tmp_path):
    words = np.array([b"a", b"bc"], object)
    path = weights(tmp_path / "w.h5", lambda group: group.update({"0": words, "1": np.array([True, False])}))
    assert_holds(bridge.open(path, include="odd"), {"odd/vars/0": words, "odd/vars/1": np.array([True, False])})


def test_shards_as_transformers_lays_them_out(tmp_path):
    shard_of = {f"tf_model/{name}:0": f"tf_model-0000{n}-of-00002.h5" for n, name in enumerate(VALUES, 1)}
    for (name, value), shard in zip(VALUES.items(), shard_of.values(), strict=True):
        with h5py.File(tmp_path / shard, "w") as file:
            file[f"{name}:0"], file.attrs["layer_names"] = value, [f"{name}:0".encode()]
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    assert_holds(bridge.open(tmp_path), VALUES)


def test_an_archive_of_pickled_weights_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as zipped:
        zipped.writestr("metadata.json", '{"keras_version": "3.0.0"}')
        zipped.writestr("model.weights.npz", "")
    with pytest.raises(bridge.FormatError, match="weights_format='npz'.*never loaded"):
        bridge.open(tmp_path / "m.keras")


def test_other_hdf5_files_are_not_taken_for_models(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.ones(3)
    with pytest.raises(bridge.FormatError, match="not a model or weights"):
        bridge.open(tmp_path / "data.h5")


class Pickling(ThreadPoolExecutor):
    def submit(self, *task):
        return super().submit(*pickle.loads(pickle.dumps(task)))


USES = {
    "whole": lambda path, out: bridge.convert(path, out),
    "another tensor": lambda path, out: bridge.convert(path, out, include="dense/bias"),
    "executor": lambda path, out: bridge.convert(path, out, executor=Pickling(1)),
    "template": lambda path, out: bridge.convert({"dense/bias": -BIAS}, out, like=path, partial=True),
    "template, all replaced": lambda path, out: bridge.convert(VALUES, out, like=path),
    "slice": lambda path, out: bridge.open(path)["dense/kernel"][0],
    "tree": lambda path, out: bridge.open(path, include="dense/kernel").tree(),
    "diff": lambda path, out: bridge.diff(path, VALUES, include="dense/kernel"),
    "load": lambda path, out: bridge.jax.load(path, include="dense/kernel"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_flipped_bit_in_an_archive_is_an_error_however_little_is_read(tmp_path, method, use):
    path = archive(tmp_path, method=method)
    assert bridge.verify(path).ok
    USES[use](path, tmp_path / "sound")
    flip_bit(path, path.read_bytes().index(KERNEL.tobytes()[:16]) + 99 if method == zipfile.ZIP_STORED else 3000)
    with pytest.raises(bridge.DamagedError):
        USES[use](path, tmp_path / "out")
    assert not (tmp_path / "out").exists() and not bridge.verify(path, include="dense/bias").ok


@pytest.mark.parametrize("make", [archive, lambda folder: weights(folder / "m.weights.h5")])
def test_a_truncated_file_is_called_so(tmp_path, make):
    path = make(tmp_path)
    path.write_bytes(path.read_bytes()[:-700])
    with pytest.raises(bridge.DamagedError, match="truncated"):
        bridge.open(path)


def test_the_limits_hold_inside_an_archive(tmp_path):
    with pytest.raises(bridge.DamagedError, match="not JSON"):
        bridge.open(archive(tmp_path, "[" * 100_000))
    path = archive(tmp_path, json.dumps({"a": random_bits((1 << 20,), "uint8").tobytes().hex()}), zipfile.ZIP_DEFLATED)
    data = bytearray(path.read_bytes())
    for size, cause in ((600 << 20, "over the limit"), (4000 << 20, "as large as")):
        struct.pack_into("<I", data, data.rindex(b"config.json") - 22, size)
        path.write_bytes(data)
        with pytest.raises(bridge.BridgeError, match=cause):
            bridge.open(path)


def test_a_heap_that_would_hang_hdf5_is_refused(tmp_path):
    path = weights(tmp_path / "m.weights.h5", lambda group: group.attrs.create("name", "odd"))
    data = bytearray(path.read_bytes())
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)
    path.write_bytes(data)
    code = f"import bridge\ntry: bridge.open({str(path)!r})\nexcept bridge.DamagedError as error: print(error)"
    assert "do not add up" in run_python("-c", code, timeout=60)


@pytest.mark.parametrize("holder", ["attribute", "late attribute", "dataset"])
def test_a_string_that_would_fill_the_memory_is_refused(holder, tmp_path):
    def with_text(group):
        if holder == "late attribute":  # in a further block of the group's header
            group.attrs.update({f"filler{number}": np.zeros(40) for number in range(9)})
        if holder == "dataset":
            group["0"] = ["a", "x" * 77]
        else:
            group.attrs["name"] = "x" * 77

    path = weights(tmp_path / "m.weights.h5", with_text)
    bridge.open(path).tree()
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(struct.pack("<IQ", 77, data.index(b"GCOL"))), 4000 << 20)
    path.write_bytes(data)
    with pytest.raises(bridge.DamagedError, match="strings are longer than the file"):
        bridge.open(path).tree()


def test_an_attribute_with_no_bytes_is_damage(tmp_path):
    path = weights(tmp_path / "m.weights.h5", lambda group: group.attrs.create("name", "odd"))
    data = bytearray(path.read_bytes())
    header = data.index(b"name\0") - 16
    (size,) = struct.unpack_from("<H", data, header + 2)
    struct.pack_into("<HH4xHH4x", data, header, 0x0C, 0, 0, size - 8)  # an empty message takes up the rest
    path.write_bytes(data)
    with pytest.raises(bridge.DamagedError):
        bridge.open(path)


def test_a_shard_outside_the_folder_is_not_read(tmp_path):
    weights(tmp_path / "other.h5")
    (tmp_path / "in").mkdir()
    (index := tmp_path / "in/m.weights.json").write_text('{"weight_map": {"/layers/dense/vars": "../other.h5"}}')
    with pytest.raises(bridge.DamagedError, match="outside"):
        bridge.open(index)


def test_listing_another_format_leaves_h5py_alone(tmp_path):
    paths = [str(write(tmp_path / to / "c", {"w": np.ones(3)}, to).parent) for to in ("orbax", "tf", "safetensors")]
    code = f"import bridge, sys; [bridge.open(path) for path in {paths}]; print(*sys.modules)"
    assert "h5py" not in run_python("-c", code).split()


def scenario_bucket(folder):
    from bridge.storage.bucket import BucketPath
    from tests.storage.test_buckets import Server

    server, folder = Server("gs"), Path(folder)
    big = random_bits((2000, 1500))
    with h5py.File(folder / "w", "w") as file:
        file["layers/dense/vars/0"] = big
    with zipfile.ZipFile(folder / "m.keras", "w") as zipped:
        zipped.write(folder / "w", "model.weights.h5")
    server.put("m.keras", (folder / "m.keras").read_bytes())
    fetched, read = [], BucketPath.read_into
    BucketPath.read_into = lambda *arguments: (fetched.append(len(arguments[2])), read(*arguments))[1]
    kernel = bridge.open(f"{server.url}/m.keras")["dense/kernel"]
    assert sum(fetched) < 1 << 18
    assert_same(kernel[7, :9], big[7, :9])  # the first read checks the archive's CRC
    fetched.clear()
    assert_same(kernel[8, :9], big[8, :9])
    assert sum(fetched) < 1 << 18
    bridge.convert({"dense/kernel": -big}, f"{server.url}/out/m.keras", like=f"{server.url}/m.keras")
    with zipfile.ZipFile(server.download("out", folder) / "m.keras") as zipped:
        assert_same(h5py.File(zipped.extract("model.weights.h5", folder))["layers/dense/vars/0"][()], -big)
    for case in ("h5-tfkeras-gesture", "keras-3.9-mlp") if os.path.isdir(KERAS_CORPUS) else ():
        assert bridge.diff(server.upload(KERAS_CORPUS / case, case), KERAS_CORPUS / case).equal


def test_in_a_bucket(tmp_path):
    isolated(scenario_bucket, tmp_path)
