"""In every format, a tensor that is damaged or of an unknown kind is listed, says why, and spares the others."""

import json
import pickle
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
from flax import serialization

import bridge
from bridge.cli.main import main
from bridge.formats.tensorflow import protobufs, sstable
from bridge.storage.paths import locate
from tests.frameworks import orbax_save, tf, tf_raw_write
from tests.support import assert_holds, random_bits

OK = np.float32([1, 2])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def sliced(path, specs=("4 6 0,2:-", "4 6 2,2:0,4"), save=None):
    pieces = [np.ones((2, 6), "f4"), np.ones((2, 4), "f4")]
    names, specs = ["bad", "bad", "ok"], [*specs, ""]
    if save == "v1":
        tf.raw_ops.SaveSlices(filename=str(path), tensor_names=names, shapes_and_slices=specs, data=[*pieces, OK])
    else:
        tf.raw_ops.SaveV2(prefix=str(path), tensor_names=names, shape_and_slices=specs, tensors=[*pieces, OK])


def bundle(path, **changes):
    tf_raw_write(path, {"bad": OK, "ok": OK})
    index = path.with_suffix(".index")
    records = sstable.read_all(locate(index))
    records[b"bad"] += protobufs.Entry(**changes).SerializeToString()
    index.write_bytes(sstable.build(sorted(records.items())))


def safetensors(path, dtype):
    entries = {"bad": (dtype, [4], [0, 2]), "ok": ("F32", [2], [2, 10])}
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(fields, entry, strict=True)) for name, entry in entries.items()}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + b"ab" + OK.tobytes())


def npz(path, bad):
    with path.open("wb") as file:
        np.savez(file, bad=bad, ok=OK)


def flax(path, bad):
    path.write_bytes(serialization.msgpack_serialize({"bad": bad, "ok": OK}))


def orbax(path, change, bad=OK, has_tree=True):
    orbax_save(path, {"bad": bad, "ok": OK}, use_ocdbt=False)
    if not has_tree:
        (path / "_METADATA").unlink()
    change(path / ("_strings.json" if isinstance(bad, str) else "bad/.zarray"))


def of_dates(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "<M8[s]"}))


def hdf5(path, **options):
    with h5py.File(path, "w") as file:
        file.create_group("vars")
        file.create_dataset("bad", **options)
        file["ok"] = OK


Damaged, Format = bridge.DamagedError, bridge.FormatError
CASES = {
    "a missing slice": (sliced, Damaged, r"nothing holds \[2:4, 4:6\]"),
    "a missing V1 slice": (lambda at: sliced(at, save="v1"), Damaged, r"nothing holds \[2:4, 4:6\]"),
    "a TF entry of the wrong size": (lambda at: bundle(at, size=3), Damaged, "has 3 bytes"),
    "a TF dtype of the future": (lambda at: bundle(at, dtype=99), Format, "dtype 99"),
    "packed float4": (lambda at: safetensors(at, "F4"), Format, "dtype 'F4'"),
    "safetensors offsets": (lambda at: safetensors(at, "F32"), Damaged, "do not fit its shape"),
    "a pickle": (lambda at: npz(at, np.array(Trap())), Format, "pickle.*never loaded.*bridge.jax.save"),
    "a structured array": (lambda at: npz(at, np.zeros(2, "f4,i4")), Format, "dtype.*f0"),
    "an unrecorded dtype": (lambda at: npz(at, random_bits((2,), "int4")), Format, "did not record which"),
    "dates": (lambda at: flax(at, np.zeros(2, "M8[s]")), Format, "datetime64"),
    "an Orbax array with no metadata": (lambda at: orbax(at, Path.unlink), Damaged, "missing its .zarray"),
    "the same, with no tree": (lambda at: orbax(at, Path.unlink, has_tree=False), Damaged, "missing its .zarray"),
    "an Orbax array's metadata": (lambda at: orbax(at, lambda file: file.write_text("{")), Damaged, ".zarray"),
    "an Orbax array of dates": (lambda at: orbax(at, of_dates), Format, "dtype '<M8"),
    "a lost Orbax string": (lambda at: orbax(at, lambda file: file.write_text("{}"), "text"), Damaged, "_strings.json"),
    "an HDF5 compound": (lambda at: hdf5(at, data=np.zeros(2, "i4,f4")), Format, "type that is not supported"),
    "an unwritten HDF5 dataset": (lambda at: hdf5(at, shape=(2,), dtype="f4"), Damaged, "never written"),
    "a Flax array with no _gda folder": (lambda at: flax(at, "//GDAPlaceholder:bad"), Damaged, "c_gda/bad is missing"),
    "a Flax spec with no array": (
        lambda at: flax(at, {"driver": "zarr", "kvstore": "x"}),
        Damaged,
        "missing its .zarray",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_others_still_read(case, tmp_path, capsys):
    make, kind, cause = CASES[case]
    make(path := tmp_path / "c")
    checkpoint = pickle.loads(pickle.dumps(bridge.open(path)))
    assert sorted(checkpoint) == ["bad", "ok"] and checkpoint["ok"].read().tolist() == [1, 2]
    assert main(["ls", str(path)]) == 0 and "bad" in capsys.readouterr().out
    uses = [checkpoint["bad"].read, lambda: bridge.jax.load(path)]
    uses += [lambda to=to: bridge.convert(path, tmp_path / "out", to=to, dry_run=True) for to in ("orbax", "tf", "npz")]
    for use in uses:
        with pytest.raises(kind, match=f"(?=.*tensor 'bad').*{cause}.*--exclude") as caught:
            use()
        assert ("damaged" in str(caught.value)) <= (kind is Damaged)
    assert main(["verify", str(path)]) != 0 and "bad" in "".join(capsys.readouterr())
    assert bridge.verify(path, exclude="bad").ok
    bridge.convert(path, tmp_path / "out", exclude="bad")
    assert_holds(bridge.open(tmp_path / "out"), {"ok": OK})


def test_a_target_hears_the_cause_and_not_of_a_cast(tmp_path):
    safetensors(tmp_path / "c", "F4")
    with pytest.raises(bridge.FormatError, match="dtype 'F4'"):
        bridge.jax.load(tmp_path / "c", like={"bad": np.zeros(4), "ok": OK})
