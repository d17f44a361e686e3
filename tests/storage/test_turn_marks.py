"""Writers take turns on a file system that has no locks. test_racing_writers has whole saves on such systems."""

import errno
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import bridge
from bridge.storage import locks, system, turn_marks
from bridge.storage.paths import locate

COUNT = """
import sys, time
from bridge.storage import locks, system
from bridge.storage.paths import locate
system.lock = lambda descriptor: False
folder = locate(sys.argv[1])
for _ in range(10):
    with locks.locked(folder), open(f"{folder}/count", "r+") as file:
        count = int(file.read())
        time.sleep(0.01)
        file.seek(0)
        file.write(str(count + 1))
"""


@pytest.fixture
def without_locks(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    monkeypatch.setattr(turn_marks, "_PATIENCE_SECONDS", 0.5)


def test_processes_lose_no_update(tmp_path):
    (tmp_path / "count").write_text("0")
    processes = [subprocess.Popen([sys.executable, "-c", COUNT, tmp_path]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert (tmp_path / "count").read_text() == "30" and os.listdir(tmp_path) == ["count"]


def test_the_mark_of_a_dead_host_delays_a_save_and_damages_no_checkpoint(tmp_path, without_locks):
    bridge.convert({"w": np.zeros(2)}, tmp_path / "c")
    (tmp_path / "c" / f"{turn_marks.TURN_MARK}dead").touch()
    assert bridge.verify(tmp_path / "c").ok
    bridge.convert({"w": np.ones(2)}, tmp_path / "c", overwrite=True)
    assert bridge.open(tmp_path / "c")["w"].read().tolist() == [1, 1]
    assert not list(tmp_path.rglob(f"{turn_marks.TURN_MARK}*"))


def test_a_killed_process_of_this_host_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "is_on_own_disk", lambda descriptor: False)
    with locks.locked(locate(tmp_path)):
        (mark,) = tmp_path.iterdir()
    mark.touch()
    monkeypatch.setattr(turn_marks, "_pause", lambda: pytest.fail("it waited"))
    bridge.convert({"w": np.ones(2)}, tmp_path / "c")
    assert os.listdir(tmp_path) == ["c"]


def test_a_writer_that_stood_still_and_lost_its_turn_raises(tmp_path, without_locks):
    rival = threading.Thread(target=bridge.convert, args=({"w": np.ones(2)}, tmp_path / "c"))
    with pytest.raises(bridge.StorageError, match="another took over"), locks.locked(locate(tmp_path)):
        rival.start()
        rival.join()


def test_a_slow_writer_keeps_its_turn(tmp_path, without_locks, monkeypatch):
    monkeypatch.setattr(turn_marks, "_BEAT_SECONDS", 0.02)
    monkeypatch.setattr(turn_marks, "_PATIENCE_SECONDS", 1)
    rival = threading.Thread(target=bridge.convert, args=({"w": np.ones(2)}, tmp_path / "c"))
    with locks.locked(locate(tmp_path)):
        rival.start()
        time.sleep(1.5)
        assert not (tmp_path / "c").exists()
    rival.join()
    assert bridge.verify(tmp_path / "c").ok
