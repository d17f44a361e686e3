"""Destinations as people have them, and what overwriting must leave alone."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import bridge
from bridge.storage import locks, staging
from bridge.storage.paths import locate
from tests.frameworks import ocp, orbax_restore, tf
from tests.support import assert_holds, flip_bit, run_python, snapshot, write

OLD, NEW = {"w": np.ones(3), "b": np.ones(1)}, {"w": np.zeros(3), "b": np.zeros(1)}
BRIDGE = shlex.join([sys.executable, "-m", "bridge"])


def in_own_mounts(script, folder):
    write(folder / "old", OLD), write(folder / "new", NEW)
    done = subprocess.run(["unshare", "-rm", "sh", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("is_current", [False, True])
def test_an_empty_folder_keeps_its_identity_and_mode(tmp_path, monkeypatch, is_current):
    folder = tmp_path / "private"
    folder.mkdir(mode=0o700)
    before = folder.stat()
    monkeypatch.chdir(folder if is_current else tmp_path)
    write("." if is_current else "private", OLD)
    assert (folder.stat().st_ino, folder.stat().st_mode) == (before.st_ino, before.st_mode)
    assert orbax_restore(folder)["w"][0] == 1 and not [name for name in os.listdir(folder) if "tmp" in name]
    write("." if is_current else "private", NEW, overwrite=True)
    assert orbax_restore(folder)["w"][0] == 0 and folder.stat().st_mode == before.st_mode
    assert os.listdir(".")


MOUNTS = {
    "its own file system": "mount -t tmpfs none up/out; mkdir up/out/lost+found",
    "a volume": "mkdir volume; mount --bind volume up/out",
    "in a read-only parent": "mount --bind up up; mount --bind up/out up/out; mount -o remount,bind,ro up",
}


@pytest.mark.parametrize("mount", MOUNTS)
def test_a_mount_point_is_written_and_overwritten(tmp_path, mount):
    script = f"""
        mkdir -p up/out; {MOUNTS[mount]}
        {BRIDGE} convert old up/out; {BRIDGE} convert new up/out --overwrite; {BRIDGE} diff new up/out
    """
    in_own_mounts(script, tmp_path)


def test_overwriting_in_a_lower_layer_of_overlayfs(tmp_path):
    script = f"""
        mkdir all; mount -t tmpfs none all; cd all; mkdir lower upper work merged; cp -r ../old lower/c
        mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr merged
        {BRIDGE} convert ../new merged/c --overwrite; {BRIDGE} diff ../new merged/c; test "$(ls merged)" = c
    """
    in_own_mounts(script, tmp_path)


def test_a_shard_of_the_source_is_never_replaced(tmp_path):
    shards = {name: f"m-{number}-of-2.safetensors" for number, name in enumerate(OLD, 1)}
    for name, file in shards.items():
        write(tmp_path / file, {name: OLD[name]}, "safetensors")
    (index := tmp_path / "m.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(bridge.DestinationError, match="source"):
        bridge.convert(index, tmp_path / shards["w"], to="safetensors", overwrite=True)
    assert_holds(bridge.open(index), OLD)


@pytest.mark.parametrize("to, linked", [("tf", "*"), ("tf", "*.data*"), ("orbax", "c/d/*"), ("safetensors", "*")])
def test_a_file_that_the_source_links_to_is_never_replaced(tmp_path, to, linked):
    real, links = tmp_path / "real", tmp_path / "links"
    write(real / "c", OLD, to)
    for relative, data in snapshot(real).items():
        (links / relative).parent.mkdir(parents=True, exist_ok=True)
        if relative.match(linked):
            (links / relative).symlink_to(real / relative)
        else:
            (links / relative).write_bytes(data)
    with pytest.raises(bridge.DestinationError, match="source"):
        bridge.convert(links / "c", real / "c", to=to, include="b", overwrite=True)
    assert_holds(bridge.open(links / "c"), OLD)


@pytest.mark.parametrize(
    "extra", ["notes.txt", "d/notes.txt", "checkpoint/ckpt-1.index", "array_metadatas/a", "w/a.txt"]
)
@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_a_users_file_in_an_orbax_checkpoint_stops_an_overwrite(tmp_path, extra, use_ocdbt):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)).save(tmp_path / "c", OLD)
    (tmp_path / "c" / extra).parent.mkdir(exist_ok=True)
    (tmp_path / "c" / extra).write_text("mine")
    with pytest.raises(bridge.DestinationError, match=extra):
        write(tmp_path / "c", NEW, overwrite=True)
    (tmp_path / "c" / extra).unlink()
    assert_holds(bridge.open(write(tmp_path / "c", NEW, overwrite=True)), NEW)


@pytest.mark.parametrize("extra", ["assets.extra/warmup", "variables/notes.txt", "assets/notes.txt"])
def test_a_users_file_in_a_saved_model_stops_an_overwrite(tmp_path, extra):
    for name in ("template", "out"):
        (vocabulary := tmp_path / f"{name}.txt").write_text(name)
        module = tf.Module()
        module.w, module.words = tf.Variable(OLD["w"]), tf.saved_model.Asset(str(vocabulary))
        tf.saved_model.save(module, str(tmp_path / name))
    (tmp_path / "out" / extra).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / extra).write_text("mine")
    with pytest.raises(bridge.DestinationError, match=extra):
        bridge.convert({"w": NEW["w"]}, tmp_path / "out", like=tmp_path / "template", overwrite=True)
    (tmp_path / "out" / extra).unlink()
    bridge.convert({"w": NEW["w"]}, tmp_path / "out", like=tmp_path / "template", overwrite=True)
    assert tf.saved_model.load(str(tmp_path / "out")).w[0] == 0


def test_another_hosts_staging_folder_stays_until_it_has_lain_idle(tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("platform.node", lambda: "another-host")
        theirs = tmp_path / staging.scratch_beside(locate(tmp_path / "c")).name
    theirs.mkdir()
    (theirs / "owner").touch()
    write(tmp_path / "c", OLD)
    assert theirs.exists()
    os.utime(theirs / "owner", (time.time() - 7200,) * 2)
    write(tmp_path / "c", NEW, overwrite=True)
    assert os.listdir(tmp_path) == ["c"]


def test_a_write_whose_staging_folder_was_removed_commits_nothing(tmp_path):
    def clean_up(done, total):
        for folder in tmp_path.glob("*-tmp-*"):
            locate(folder).remove()
            (folder / "new/d").mkdir(parents=True)  # as another task would, for its own file

    with pytest.raises(bridge.StorageError, match="was removed while"):
        write(tmp_path / "c", OLD, progress=clean_up)
    assert not os.listdir(tmp_path)


def test_a_signals_handler_can_write_where_its_thread_holds_the_lock(tmp_path):
    before = signal.signal(signal.SIGUSR1, lambda *_: write(tmp_path / "c", OLD))
    try:
        with locks.locked(locate(tmp_path)):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_holds(bridge.open(tmp_path / "c"), OLD)


def test_a_forked_child_does_not_hold_its_parents_lock(tmp_path):
    code = """if True:
        import os, sys, bridge
        from bridge.storage import locks, paths
        with locks.locked(paths.locate(sys.argv[1])):
            if not os.fork():
                bridge.convert({"w": 1}, sys.argv[1] + "/c")
                os._exit(0)
        os.wait()
    """
    run_python("-c", code, tmp_path, timeout=60)
    assert bridge.open(tmp_path / "c").tree() == {"w": 1}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else np.ones(1)


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors"])
@pytest.mark.parametrize(
    "tree, rule",
    [
        ({"x" * 8170: np.ones(1)}, None),
        ({"." * 8000: np.ones(1)}, None),
        ({"x" * 8193: np.ones(1)}, None),
        ({"": np.ones(1), "\0": np.ones(1), "\ud800": np.ones(1)}, None),
        (nested(100), None),
        ({"w": np.ones((1,) * 33)}, None),
        ({"w": np.ones(1)}, ""),
        ({"w": np.ones(1)}, "a/" * 200 + "w"),
        ({"m": np.ma.array([1.0, 2.0], mask=[0, 1])}, None),
    ],
)
def test_what_is_written_can_be_read(tmp_path, to, tree, rule):
    try:
        rules = None if rule is None else bridge.Rules([bridge.Rule("w", rule)])
        source = bridge.open(tree, rules=rules)
        bridge.convert(source, tmp_path / "c", to=to)
    except bridge.BridgeError as error:
        assert "damaged" not in str(error) and not os.listdir(tmp_path)
    else:
        assert "m" not in tree and bridge.diff(source, tmp_path / "c").equal


@pytest.mark.parametrize("command", ["verify b", "diff a b"])
def test_a_closed_pipe_does_not_hide_what_was_found(tmp_path, command):
    write(tmp_path / "a", OLD, "tf"), write(tmp_path / "b", NEW, "tf")
    if command == "verify b":
        flip_bit(tmp_path / "b.data-00000-of-00001", 0)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(f"{BRIDGE} {command}", shell=True, cwd=tmp_path, stdout=writer)
    os.close(writer)
    assert done.returncode == 1
