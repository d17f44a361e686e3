"""Small tensors that lie together in a local file are read together, and checked one by one."""

import numpy as np
import pytest

import bridge
from bridge.storage import system
from tests.support import assert_holds, write

VALUES = {f"w{n:03}": np.full(1000 + n, n, np.float32) for n in range(200)}


@pytest.mark.parametrize("to", ["orbax", "tf"])
@pytest.mark.parametrize("format", ["orbax", "tf", "safetensors"])
def test_a_conversion_reads_neighbours_at_one_time(format, to, tmp_path, monkeypatch):
    checkpoint = bridge.open(write(tmp_path / "in/c", VALUES, format))
    sizes = []
    read_at = system.read_at
    monkeypatch.setattr(system, "read_at", lambda path, view, at: sizes.append(len(view)) or read_at(path, view, at))
    bridge.convert(checkpoint, tmp_path / "out", to=to)
    assert len(sizes) < 20 and sum(sizes) < 1.1 * sum(value.nbytes for value in VALUES.values())
    assert_holds(bridge.open(tmp_path / "out"), VALUES)


@pytest.mark.parametrize("format", ["orbax", "tf"])
def test_damage_names_its_own_tensor(format, tmp_path):
    source = write(tmp_path / "in/c", VALUES, format)
    file = max((tmp_path / "in").rglob("*"), key=lambda file: file.stat().st_size)
    data = bytearray(file.read_bytes())
    data[data.index(VALUES["w150"].tobytes()) + 9] ^= 1
    file.write_bytes(data)
    with pytest.raises(bridge.DamagedError, match="w150.*checksum"):
        bridge.convert(source, tmp_path / "out")
