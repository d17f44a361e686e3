"""In every format, a tensor that is damaged or of an unknown kind is listed, says why, and spares the others."""

import json
import pickle
import struct

import numpy as np
import pytest
from flax import serialization

import bridge
from bridge.cli.main import main
from bridge.formats.tensorflow import messages, sstable
from bridge.storage.paths import locate
from tests.frameworks import tf, tf_raw_write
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
    records[b"bad"] += messages.Entry(**changes).SerializeToString()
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
