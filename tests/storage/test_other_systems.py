"""Reading and writing need no call that only Linux has."""

import errno
import ntpath
import os
import stat
import sys
from pathlib import PureWindowsPath

import pytest

import bridge
from bridge.storage import system
from bridge.storage.paths import locate
from tests.storage.other_systems import FORMATS, VALUES
from tests.support import ROOT, assert_holds, run_python, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these imitate other systems on a POSIX one")


def run_as(system_name, folder, *scenarios, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run_python("-m", "tests.storage.other_systems", system_name, folder, *scenarios, cwd=cwd, env=environment)


def assert_whole_here_too(folder):
    for to in FORMATS:
        assert_holds(bridge.open(folder / "new" / to / "c"), VALUES)


def test_without_locks_positioned_io_direct_io_or_folder_sync(tmp_path):
    run_as("bare", tmp_path, "files", "templates", cwd=tmp_path)
    assert_whole_here_too(tmp_path)


def test_under_the_rules_of_windows(tmp_path):
    run_as("windows", "C:\\My models", "files", "templates", "locks", "windows_paths", cwd=tmp_path)
    assert_whole_here_too(tmp_path / "C/My models")


@pytest.mark.parametrize(("system_name", "folder"), [("bare", "."), ("windows", "C:\\")])
def test_a_training_run_keeps_its_last_step(system_name, folder, tmp_path):
    run_as(system_name, folder, "steps", cwd=tmp_path)


def fail_to_sync_folders(monkeypatch, code):
    fsync = os.fsync

    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP], ids=errno.errorcode.get)
def test_a_file_system_that_cannot_sync_a_folder_is_written_to(code, tmp_path, monkeypatch):
    fail_to_sync_folders(monkeypatch, code)
    assert_holds(bridge.open(write(tmp_path / "new/c", VALUES)), VALUES)


def test_a_folder_sync_that_really_fails_is_an_error(tmp_path, monkeypatch):
    fail_to_sync_folders(monkeypatch, errno.EIO)
    with pytest.raises(bridge.StorageError, match="cannot sync"):
        write(tmp_path / "c", VALUES)


def test_no_call_moves_more_than_macos_takes(tmp_path, monkeypatch):
    sizes = []
    for name in ("preadv", "pwritev"):

        def measured(descriptor, views, offset, call=getattr(os, name)):  # noqa: B008
            sizes.append(len(views[0]))
            return call(descriptor, views, offset)

        monkeypatch.setattr(os, name, measured)
    monkeypatch.setattr(system, "_MOST_BYTES_A_CALL", 1 << 16)
    assert_holds(bridge.open(write(tmp_path / "c", VALUES, "tf")), VALUES)
    assert max(sizes) == 1 << 16


def on_windows(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        return function()


@pytest.mark.parametrize(
    ("typed", "url", "parent"),
    [
        ("C:\\runs\\7\\", "C:/runs/7", "C:/runs"),
        ("C://runs", "C:/runs", "C:/"),
        ("file:///D:/runs/../7", "D:/7", "D:/"),
        ("C:\\", "C:/", "C:/"),
        ("\\\\server\\share\\run", "//server/share/run", "//server/share/"),
        (PureWindowsPath("gs://bucket/run/7"), "gs://bucket/run/7", "gs://bucket/run"),
    ],
)
def test_paths_as_windows_spells_them(typed, url, parent):
    assert on_windows(lambda: (locate(typed).url, locate(typed).parent.url)) == (url, parent)


@pytest.mark.parametrize(
    "name",
    ["..\\secret", "d\\..\\..\\x", "\\top", "D:", "D:/x", "d/D:x", "w:stream", ".. /x", "d./x", "NUL", "d/com1.txt"],
)
def test_names_that_would_lead_elsewhere_on_windows_are_not_followed(name, tmp_path):
    with pytest.raises(bridge.DamagedError, match="Windows would take"):
        on_windows(lambda: locate("C:\\run") / name)
    assert (locate(tmp_path) / name).url == f"{tmp_path}/{name}"


@pytest.mark.parametrize("name", ["d/0.1", ".zarray", "console/nul_", "a b/conv.kernel", "com10", "aux_head.bias/c/0"])
def test_ordinary_names_are_followed_on_windows(name):
    assert on_windows(lambda: locate("C:\\run") / name).url == f"C:/run/{name}"


def test_on_macos_a_commit_ends_by_emptying_the_drives_cache(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    seen = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: seen.append((command, os.listdir(descriptor))))
    bridge.convert({"step": 1}, tmp_path / "m.safetensors")
    command, entries = seen[-1]
    assert command == 51 and "m.safetensors" in entries
