import os
import shlex
import subprocess
import sys
import time

import numpy as np
import pytest

import bridge
from tests.frameworks import tf_values
from tests.support import ROOT, VALUE, run_python, snapshot, write

FORMATS = ["orbax", "tf", "safetensors"]
CONVERT = [sys.executable, "-m", "bridge", "convert"]


@pytest.mark.parametrize("to", [*FORMATS, "orbax-without-exchange"])
@pytest.mark.parametrize("fault", ["kill", "full", "interrupt"])
@pytest.mark.parametrize("before", ["old", "nothing"])
def test_a_fault_at_every_call_leaves_the_old_or_the_new(to, fault, before, tmp_path):
    assert int(run_python("-m", "tests.storage.faults", tmp_path, to, fault, before, cwd=ROOT)) > 8


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_fault_at_every_call_leaves_an_empty_folder_without_a_checkpoint_or_with_the_new(fault, tmp_path):
    assert int(run_python("-m", "tests.storage.faults", tmp_path, "orbax", fault, "empty", cwd=ROOT)) > 8


@pytest.fixture
def sources(tmp_path):
    return [write(tmp_path / f"src{n}", {f"w{i}": np.full(2_000_000, n) for i in range(6)}) for n in range(3)]


def which_of(sources, path):
    return [n for n, source in enumerate(sources) if bridge.diff(source, path).equal]


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("signal", [9, 2])
def test_a_signal_from_outside(to, signal, sources, tmp_path):
    out = tmp_path / "run/c"
    bridge.convert(sources[0], out, to=to)
    process = subprocess.Popen([*CONVERT, sources[1], out, "--to", to, "--overwrite"], stderr=subprocess.PIPE)
    while process.poll() is None and not any("tmp" in name for name in os.listdir(out.parent)):
        time.sleep(0.001)
    process.send_signal(signal)
    assert b"Traceback" not in process.communicate()[1] and which_of(sources, out) in ([0], [1])
    bridge.convert(sources[2], out, to=to, overwrite=True)
    assert not any("tmp" in name for name in os.listdir(out.parent))


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("overwrite", [False, True])
def test_several_writers_to_one_destination(to, overwrite, sources, tmp_path):
    flags = ["--to", to, *["--overwrite"] * overwrite]
    processes = [subprocess.Popen([*CONVERT, source, tmp_path / "run/c", *flags]) for source in sources]
    winners = [n for n, process in enumerate(processes) if process.wait() == 0]
    (stands,) = which_of(sources, tmp_path / "run/c")
    assert stands in winners and (overwrite or len(winners) == 1)


@pytest.mark.parametrize("to", FORMATS)
def test_a_disk_that_really_fills(to, sources, tmp_path):
    small, disk = write(tmp_path / "small", {"w": np.ones(3)}), tmp_path / "disk"
    disk.mkdir()
    bridge_command = shlex.join(CONVERT[:-1])
    script = f"""
        mount -t tmpfs -o size=4m none {disk} && {bridge_command} convert {small} {disk}/c --to {to} || exit
        {bridge_command} convert {sources[0]} {disk}/c --to {to} --overwrite
        {bridge_command} diff {small} {disk}/c && ! ls {disk} | grep tmp
    """
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "No space left" in done.stderr, done.stderr


def test_stock_tf_reads_an_overwritten_prefix(tmp_path):
    for value in range(3):
        write(tmp_path / "c", {"w": np.int32(value)}, "tf", overwrite=True)
        assert tf_values(tmp_path / "c")["w" + VALUE] == value


@pytest.mark.parametrize("to", FORMATS)
def test_the_source_is_never_written(to, tmp_path):
    store, prefix = write(tmp_path / "run/store", {"w": np.ones(1)}), write(tmp_path / "tf/c", {"w": np.ones(1)}, "tf")
    (tmp_path / "link").symlink_to(store)
    before = snapshot(tmp_path)
    pairs = [(store, store), (store, store / "in"), (store, tmp_path / "link/in"), (store, store.parent)]
    for source, destination in [*pairs, (prefix, prefix), (prefix.parent, prefix), (f"{prefix}.index", prefix)]:
        with pytest.raises(bridge.DestinationError):
            bridge.convert(source, destination, to=to, overwrite=True)
    assert snapshot(tmp_path) == before
