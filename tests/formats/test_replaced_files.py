"""A Keras or JAX file that is replaced while it is open gives its old values or an error."""

import io
import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest
from flax import serialization
from jax.experimental.array_serialization import pytree_serialization

import bridge
from tests.frameworks import jax


def hdf5(number, names="ab", **options):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_group("vars")
        for name in names:
            file.create_dataset(name, data=np.full((64, 64), number, "f4"), **options)
    return buffer.getvalue()


def members(number):
    return {"config.json": b"{}", "metadata.json": b'{"run": %d}' % number, "model.weights.h5": hdf5(number)}


def zipped(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def npy(number):
    np.save(buffer := io.BytesIO(), np.full((64, 64), number, "f4"))
    return buffer.getvalue()


def sharded(index, suffix, shard):
    shards = {f"{name}{suffix}": shard(name) for name in "ab"}
    return {index: json.dumps({"weight_map": {"a": f"a{suffix}", "b": f"b{suffix}"}}).encode(), **shards}


def keras_shard(name, number):
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file[f"{name}/0"] = np.full((64, 64), number, "f4")
        file.create_group("vars")
    return buffer.getvalue()


def gda(number):
    metadata = {"zarr_format": 2, "shape": [64, 64], "chunks": [64, 64], "dtype": "<f4", "compressor": None}
    files = {"c": serialization.msgpack_serialize({name: f"//GDAPlaceholder:{name}" for name in "ab"})}
    for name in "ab":
        files[f"c_gda/{name}/.zarray"] = json.dumps(metadata).encode()
        files[f"c_gda/{name}/0.0"] = np.full((64, 64), number, "f4").tobytes()
    return files


# The first file is the one that is opened.
FILES = {
    ".keras": lambda n: {"m.keras": zipped(members(n))},
    "deflated .keras": lambda n: {"m.keras": zipped(members(n), zipfile.ZIP_DEFLATED)},
    ".keras folder": lambda n: {f"m/{name}": data for name, data in members(n).items()},
    ".h5": lambda n: {"m.h5": hdf5(n)},
    "compressed .h5": lambda n: {"m.h5": hdf5(n, compression="gzip")},
    "Keras shards": lambda n: sharded("m.weights.json", ".h5", lambda name: keras_shard(name, n)),
    "npz": lambda n: {"m.npz": zipped({"a.npy": npy(n), "b.npy": npy(n)})},
    "deflated npz": lambda n: {"m.npz": zipped({"a.npy": npy(n), "b.npy": npy(n)}, zipfile.ZIP_DEFLATED)},
    "Equinox": lambda n: {"m.eqx": npy(n) * 2},
    "Flax shards": lambda n: sharded(
        "m.msgpack.index.json", ".msgpack", lambda name: serialization.to_bytes({name: np.full((64, 64), n, "f4")})
    ),
    "Flax with _gda": gda,
}


def put(folder, kind, number):
    """In place, and with the same sizes."""
    if kind == "JAX pytree":
        pytree_serialization.save({name: jax.numpy.full((64, 64), number, "f4") for name in "ab"}, folder / "m")
        return folder / "m"
    files = FILES[kind](number)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder / next(iter(files)).partition("/")[0]


@pytest.mark.parametrize("kind", [*FILES, "JAX pytree"])
def test_an_open_checkpoint_never_gives_new_values(kind, tmp_path):
    checkpoint = bridge.open(path := put(tmp_path, kind, 1))
    first, second = checkpoint
    assert checkpoint[first][:32].max() == 1
    sent = pickle.loads(pickle.dumps(checkpoint))
    put(tmp_path, kind, 2)
    for tensor in (opened[name] for opened in (checkpoint, sent) for name in (first, second)):
        try:
            assert (tensor[32:] == 1).all()
        except bridge.DamagedError as error:
            assert "after the checkpoint was opened" in str(error)
    assert bridge.open(path)[second][0, 0] == 2


@pytest.mark.parametrize("kind", [".keras", ".keras folder", ".h5"])
def test_a_template_that_is_replaced_during_a_write_commits_nothing(kind, tmp_path):
    template, values = put(tmp_path, kind, 1), {name: np.zeros((64, 64), "f4") for name in "ab"}
    opened = bridge.open(template)
    put(tmp_path, kind, 2)
    with pytest.raises(bridge.DamagedError, match="after the checkpoint was opened"):
        bridge.convert(values, tmp_path / "out", like=opened)
    assert not (tmp_path / "out").exists()
