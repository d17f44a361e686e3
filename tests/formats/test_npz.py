""".npz archives, judged by NumPy."""

import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import bridge
from bridge.storage.local import LocalPath
from tests.support import assert_holds, assert_same, flip_bit, random_bits

SAVERS = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
VALUES = {f"enc/{dtype}": random_bits((4, 3), dtype) for dtype in DTYPES} | {
    "half": random_bits((5,), "bfloat16"),
    "scalar": np.float32(3),
    "empty": np.zeros((0, 2)),
    "é": np.ones(1),
}


@SAVERS
def test_reads_every_dtype(save, tmp_path):
    values = VALUES | {"tiny": random_bits((3,), "float8_e5m2")}
    save(tmp_path / "m.npz", **values)
    (tmp_path / "m.npz").rename(tmp_path / "anything")
    checkpoint = bridge.open(tmp_path)
    assert_holds(checkpoint, values)
    assert checkpoint.format == "npz" and sorted(checkpoint.tree()["enc"]) == sorted(DTYPES)


@SAVERS
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">c8", ">i2"])
def test_any_order_of_axes_and_bytes(save, order, dtype, tmp_path):
    want = random_bits((30, 30, 40), np.dtype(dtype).newbyteorder("<"))
    stored = want.byteswap().view(dtype) if dtype[0] == ">" else want
    save(tmp_path / "m.npz", w=np.asarray(stored, order=order))
    tensor = bridge.open(tmp_path / "m.npz")["w"]
    for index in (np.s_[20:, 3:9, 5], np.s_[2], np.s_[25], np.s_[...]):
        assert_same(tensor[index], want[index])
    sent = pickle.loads(pickle.dumps(bridge.open(tmp_path / "m.npz")))
    bridge.convert(sent, tmp_path / "out.npz", memory="64KiB")
    assert_same(np.load(tmp_path / "out.npz")["w"], want)


def test_strings(tmp_path):
    words = np.array([["é", "abc"], ["", "d"]])
    np.savez(tmp_path / "m.npz", name="ViT", words=np.asfortranarray(words.astype(">U3")), raw=np.array([b"a", b"bc"]))
    found = bridge.open(tmp_path / "m.npz").tree()
    assert found["name"] == "ViT" and found["raw"].tolist() == [b"a", b"bc"]
    assert found["words"].tolist() == [["é".encode(), b"abc"], [b"", b"d"]]
    bridge.convert(tmp_path / "m.npz", tmp_path / "out.npz")
    written = np.load(tmp_path / "out.npz")
    assert written["name"] == "ViT" and written["words"].tolist() == found["words"].tolist()
    with pytest.raises(bridge.MismatchError, match="zero bytes"):
        bridge.convert({"s": b"a\0"}, tmp_path / "lossy.npz")


def test_numpy_loads_what_we_write(tmp_path):
    values = VALUES | {"tiny": random_bits((3,), "float8_e4m3fn"), "nibbles": random_bits((3,), "int4")}
    bridge.convert(values, tmp_path / "m", to="npz")
    assert zipfile.ZipFile(tmp_path / "m").testzip() is None
    written = dict(np.load(tmp_path / "m"))
    assert written.keys() == values.keys() and written["half"].dtype == "V2"  # as numpy.savez has bfloat16
    written["half"] = written["half"].view(values["half"].dtype)
    for name, want in values.items():
        assert_same(written[name], want)
    assert_holds(bridge.open(tmp_path / "m"), values)


@pytest.mark.parametrize("suffix", ["npz", "msgpack"])
def test_reading_and_writing_stream(suffix, tmp_path):
    np.savez_compressed(tmp_path / "m.npz", w=np.zeros(32 << 20, np.uint8))
    bridge.convert({"w": np.ones(1)}, tmp_path / f"imports.{suffix}")
    tracemalloc.start()
    try:
        bridge.convert(tmp_path / "m.npz", tmp_path / f"out.{suffix}", memory="8MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20 and bridge.diff(tmp_path / "m.npz", tmp_path / f"out.{suffix}").equal


def test_reading_on_does_not_inflate_from_the_start(tmp_path, monkeypatch):
    want = random_bits((64, 8192))
    np.savez_compressed(tmp_path / "m.npz", w=want)
    tensor, sizes, read_into = bridge.open(tmp_path / "m.npz")["w"], [], LocalPath.read_into
    monkeypatch.setattr(LocalPath, "read_into", lambda *call: (sizes.append(len(call[2])), read_into(*call)))
    assert_same([tensor[row] for row in range(64)], want)
    assert sum(sizes) < 2.1 * want.nbytes


@SAVERS
def test_no_flipped_bit_gives_a_wrong_value(save, tmp_path):
    values, file = {"a": np.arange(2.0), "b": np.int32(3)}, tmp_path / "m.npz"
    save(file, **values)
    original = file.read_bytes()
    for at in range(len(original)):
        file.write_bytes(original[:at] + bytes([original[at] ^ 1 << at % 8]) + original[at + 1 :])
        try:
            found = bridge.open(file).tree()
        except bridge.BridgeError as error:
            assert str(file) in str(error)
        else:
            assert_holds(bridge.open(found), values)


@SAVERS
def test_a_partial_read_notices_damage_elsewhere(save, tmp_path):
    save(tmp_path / "m.npz", w=random_bits((300, 300)), ok=np.ones(2))
    flip_bit(tmp_path / "m.npz", 200_000)
    with pytest.raises(bridge.DamagedError, match="tensor 'w'.*CRC-32"):
        bridge.open(tmp_path / "m.npz")["w"][0]
    assert [name for name, _ in bridge.verify(tmp_path / "m.npz").problems] == ["w"]


def test_a_lone_array_or_pickle_gets_advice(tmp_path):
    for advice, value in (("one NumPy array", np.ones(2)), ("pickle.*bridge.jax.save", {"w": np.ones(2)})):
        np.save(tmp_path / "params.npy", value)
        with pytest.raises(bridge.FormatError, match=advice):
            bridge.open(tmp_path / "params.npy")
