"""Run as a script: takes calls away from this Python, or makes it act as Windows's does, and then runs scenarios.

To try a real system: python -m tests.storage.other_systems native NEW_FOLDER files templates locks steps windows_paths
"""

import builtins
import errno
import importlib
import io
import mmap
import ntpath
import os
import shutil
import stat
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor, wait

import h5py
import numpy as np
import pytest

import bridge
from tests.support import assert_holds, assert_same, write

O_BINARY = 1 << 30
VALUES = {
    "text": np.frombuffer(b"\n\r\n\x1a" * 9, np.uint8),  # what a file opened as text would change
    "large": np.random.default_rng(0).integers(0, 256, (4500, 1000), np.uint8),
    "kernel:0": np.ones(2),
}
OTHER_VALUES = {"w": np.arange(3)}
FORMATS = ["orbax", "tf", "tf1", "safetensors", "npz", "flax"]


def refusal(code):
    return OSError(code, os.strerror(code))


def act_as_bare():
    """No `fcntl`, no positioned or direct I/O, and no sync of a folder."""
    sys.modules["fcntl"] = None
    for name in ("preadv", "pwritev", "pread", "pwrite", "O_DIRECT", "O_NONBLOCK", "sched_getaffinity"):
        if hasattr(os, name):
            delattr(os, name)
    fsync = os.fsync

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise refusal(errno.EINVAL)
        fsync(descriptor)

    os.fsync = sync_files_only


def act_as_windows():
    """The folder `C` in the working folder is the one drive, and files follow the rules that Microsoft documents."""
    import ctypes
    import fcntl

    act_as_bare()
    real = types.SimpleNamespace(**vars(os))
    home, opened = os.getcwd(), {}

    def on_disk(path):
        path = path if isinstance(path, int) else os.fspath(path)
        if isinstance(path, int) or path[1:2] != ":":
            return path
        assert path[2:3] in ("/", "\\"), f"{path} is relative to the drive's working folder"
        if path[0] not in "Cc":
            raise refusal(errno.ENOENT)
        return f"{home}/C" + ntpath.normpath(path)[2:].replace("\\", "/")

    def require_closed(path):
        if any(f"{file}/".startswith(f"{path}/") for file in list(opened.values())):
            raise refusal(errno.EACCES)

    def open_(path, flags, mode=0o777):
        if real.path.isdir(on_disk(path)):
            raise refusal(errno.EACCES)
        assert flags & O_BINARY, f"{path} would be opened as text"
        descriptor = real.open(on_disk(path), flags & ~O_BINARY, mode)
        opened[descriptor] = on_disk(path)
        return descriptor

    def close(descriptor):
        opened.pop(descriptor, None)
        real.close(descriptor)

    def replace(source, destination):
        require_closed(on_disk(source)), require_closed(on_disk(destination))
        if real.path.isdir(on_disk(destination)):
            raise refusal(errno.EACCES)
        real.replace(on_disk(source), on_disk(destination))

    def rename(source, destination):
        if real.path.exists(on_disk(destination)):
            raise refusal(errno.EEXIST)
        replace(source, destination)

    def unlink(path):
        require_closed(on_disk(path))
        real.unlink(on_disk(path))

    def locking(descriptor, mode, size):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refusal(errno.EACCES) from None

    def anonymous_map(descriptor, length, tagname=None, new=mmap.mmap):
        assert tagname is None, "the third argument is a name"
        return new(descriptor, length)

    def translating(call):
        return lambda path, *rest, **named: call(on_disk(path), *rest, **named)

    for name in ("stat", "lstat", "listdir", "scandir", "mkdir", "rmdir", "access", "chmod"):
        setattr(os, name, translating(getattr(os, name)))
    os.link = lambda source, destination: real.link(on_disk(source), on_disk(destination))
    builtins.open = translating(open)
    vars(os).update(open=open_, close=close, replace=replace, rename=rename, unlink=unlink, O_BINARY=O_BINARY)
    vars(os).update(path=ntpath, getcwd=lambda: "C:\\work")
    sys.modules["msvcrt"] = types.SimpleNamespace(locking=locking, LK_NBLCK=2)
    mmap.mmap, ctypes.CDLL, shutil._use_fd_functions = anonymous_map, None, False
    shutil._rmtree_impl = shutil._rmtree_unsafe
    del mmap.MAP_PRIVATE
    tempfile.tempdir = "C:\\temp"
    tempfile.TemporaryFile = lambda dir: open(f"{home}/{os.urandom(8).hex()}", "w+b")  # noqa: SIM115
    real.mkdir("C"), real.mkdir("C/temp")


def files(folder):
    for to in FORMATS:
        path = os.path.join(folder, "new", to, "c")
        assert_holds(bridge.open(write(path, OTHER_VALUES, to)), OTHER_VALUES)
        with pytest.raises(bridge.DestinationError, match="exists"):
            write(path, VALUES, to)
        assert_holds(bridge.open(write(path, VALUES, to, overwrite=True, memory="16MiB")), VALUES)
        assert not [name for name in os.listdir(os.path.dirname(path)) if "tmp" in name]
        with pytest.raises(bridge.DestinationError, match="never modified"):
            bridge.convert(path, path, to=to, overwrite=True)
    os.makedirs(empty := os.path.join(folder, "empty"))
    assert_holds(bridge.open(write(empty, OTHER_VALUES)), OTHER_VALUES)
    for values in (OTHER_VALUES, VALUES):
        shards = os.path.join(folder, "shards", "model.safetensors")
        bridge.convert(values, shards, max_shard_size=100, overwrite=True)
        assert_holds(bridge.open(os.path.dirname(shards)), values)


def keras_weights(kernel):
    with h5py.File(data := io.BytesIO(), "w") as file:
        file.attrs["layer_names"], file["dense/dense/kernel:0"] = [b"dense"], kernel
        file["dense"].attrs["weight_names"] = [b"dense/kernel:0"]
    return data.getvalue()


def templates(folder):
    """A Keras file is read and written, and a tensor is rearranged that is larger than the memory budget."""
    os.makedirs(folder, exist_ok=True)
    template, new, turned = (os.path.join(folder, name) for name in ("old.h5", "new.h5", "turned.npz"))
    with open(template, "wb") as file:
        file.write(keras_weights(np.zeros_like(VALUES["large"])))
    for kernel in (VALUES["large"] + 1, VALUES["large"]):
        bridge.convert({"dense": {"kernel": kernel}}, new, like=template, overwrite=True)
        with open(new, "rb") as file, h5py.File(file) as stock:
            assert_same(stock["dense/dense/kernel:0"], kernel)
    bridge.convert(new, turned, rules=bridge.Rules([bridge.Rule("dense/kernel", transpose=[1, 0])]), memory="2MiB")
    assert_holds(bridge.open(turned), {"dense/kernel": VALUES["large"].T})


def steps(folder):
    for to in ("orbax", "tf"):
        run = os.path.join(folder, f"{to}-run")
        for step in range(3):
            bridge.jax.save(run, {"w": VALUES["large"] + step}, to=to, step=step, keep=1, wait=step == 0)
        assert_same(bridge.jax.load(run)["w"], VALUES["large"] + 2)
        assert all(name == "checkpoint" or name.startswith(("2", "ckpt-2")) for name in os.listdir(run))


def locks(folder):
    """Writers take turns. A living writer's staging folder is left alone, and a dead one's is cleared away."""
    from bridge.storage import staging
    from bridge.storage.locks import locked
    from bridge.storage.paths import locate

    destination = locate(os.path.join(folder, "locks", "c"))
    with staging.staging(destination):
        dead = staging.scratch_beside(destination)
        dead.make_dir()
        (dead / "owner").write(b"")
        assert staging.abandoned(destination.parent) == {dead: "c"}
    with ThreadPoolExecutor(1) as pool:
        with locked(destination.parent):
            rival = pool.submit(write, destination.url, OTHER_VALUES)
            assert not wait([rival], 0.3).done
        rival.result()
    assert destination.parent.names() == ["c"]


def windows_paths(folder):
    from bridge.storage.paths import locate

    drive, rest = ntpath.splitdrive(folder)
    path = write(f"{folder}\\spelt\\c", OTHER_VALUES, "tf")
    slashed = path.replace("\\", "/")
    for spelling in (path, slashed, f"file:///{slashed}", f"{drive}/{slashed[2:]}", f"{folder}\\spelt\\..\\spelt\\"):
        assert_holds(bridge.open(spelling), OTHER_VALUES)
    with pytest.raises(bridge.DestinationError, match="never modified"):
        bridge.convert(path, f"{drive.lower()}{rest}\\SPELT\\C", to="tf", overwrite=True)
    assert locate(f"{drive}\\top").parent.url == f"{drive}/"
    with pytest.raises(bridge.StorageError, match="cannot create the folder Q:/"):
        write("Q:\\no\\drive", OTHER_VALUES)


if __name__ == "__main__":
    system, folder, *scenarios = sys.argv[1:]
    if "steps" in scenarios:
        importlib.import_module("jax").devices()  # only our own calls are on trial
    assert "bridge.storage.system" not in sys.modules
    {"native": lambda: None, "bare": act_as_bare, "windows": act_as_windows}[system]()
    for scenario in scenarios:
        globals()[scenario](folder)
