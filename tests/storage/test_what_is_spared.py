"""Overwriting and pruning take only what is theirs, and we write nothing that would not open."""

import errno
import functools
import logging
import os
import signal
import stat
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest

import bridge
from bridge.storage import bucket, system
from bridge.storage.bucket_client import Refusal
from bridge.storage.paths import locate
from tests.frameworks import ocp, orbax_restore, orbax_save, tf, tf_values
from tests.storage.memory_bucket import MemoryBucket
from tests.support import VALUE, assert_holds, snapshot

KINDS = {
    "store": ("c", {}),
    "tf": ("c", {"to": "tf"}),
    "safetensors": ("m.safetensors", {}),
    "shards": ("m.safetensors", {"max_shard_size": 16}),
    "npz": ("m.npz", {}),
    "flax": ("m.msgpack", {}),
}
APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X" + bytes(200)


def values(number):
    return {"a": np.full(4, number, "f4"), "b": np.full(4, number, "f4")}


def write(folder, kind, number, **options):
    name, own = KINDS[kind]
    bridge.convert(values(number), f"{folder}/{name}", **own, **options)
    return f"{folder}/{name}"


def modes_in(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


@pytest.fixture
def memory(monkeypatch):
    client = MemoryBucket()
    monkeypatch.setattr(bucket, "client_of", lambda scheme, name: client)
    return client


@pytest.fixture
def keras_folder(tmp_path):
    import keras

    keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save(tmp_path / "template", zipped=False)
    return tmp_path / "template"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("file_mode, folder_mode", [(0o600, 0o700), (0o640, 0o750)])
@pytest.mark.parametrize("can_swap", [True, False])
def test_a_private_checkpoint_stays_private(tmp_path, monkeypatch, kind, file_mode, folder_mode, can_swap):
    if not can_swap:
        monkeypatch.setattr(system, "exchange", lambda a, b: False)
    write(tmp_path, kind, 1)
    for path in tmp_path.rglob("*"):
        path.chmod(folder_mode if path.is_dir() else file_mode)
    while_staged = set()

    def look(done, total):
        while_staged.update(path.stat().st_mode & ~folder_mode & 0o077 for path in tmp_path.glob("*-tmp-*"))

    assert_holds(bridge.open(write(tmp_path, kind, 2, overwrite=True, progress=look)), values(2))
    assert while_staged == {0} and modes_in(tmp_path) <= {file_mode, folder_mode}


def test_a_group_that_cannot_be_kept_is_not_swapped_for_another(tmp_path, monkeypatch):
    os.chmod(write(tmp_path, "npz", 1), 0o640)
    monkeypatch.setattr(system, "give_to", lambda *arguments: False)
    write(tmp_path, "npz", 2, overwrite=True)
    assert modes_in(tmp_path) == {0o600}


def test_tfs_state_file_keeps_its_mode(tmp_path):
    bridge.jax.save(tmp_path, values(1), step=1, to="tf")
    (tmp_path / "checkpoint").chmod(0o600)
    bridge.jax.save(tmp_path, values(2), step=2, to="tf")
    assert stat.S_IMODE((tmp_path / "checkpoint").stat().st_mode) == 0o600


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("linked", ["its name", "each file"])
def test_a_link_is_followed(tmp_path, kind, linked):
    real, links = tmp_path / "real", tmp_path / "links"
    path = write(real, kind, 1)
    links.mkdir()
    for name in [KINDS[kind][0]] if linked == "its name" else os.listdir(real):
        (links / name).symlink_to(f"../real/{name}")
    with pytest.raises(bridge.DestinationError, match="never modified"):
        bridge.convert(path, links / KINDS[kind][0], overwrite=True, **KINDS[kind][1])
    for number in (2, 3):
        assert_holds(bridge.open(write(links, kind, number, overwrite=True)), values(number))
        assert_holds(bridge.open(path), values(number))
        assert all(link.is_symlink() and (link.exists() or linked == "its name") for link in links.iterdir())
    if (kind, linked) == ("tf", "each file"):
        assert tf_values(links / "c")["a" + VALUE][0] == 3


@pytest.mark.parametrize("kind", ["store", "tf", "npz"])
@pytest.mark.parametrize("change", ["replaced", "removed", "made private"])
def test_only_another_save_stops_a_commit(tmp_path, kind, change):
    path = write(tmp_path, kind, 1)
    entries = list(tmp_path.iterdir())

    def meanwhile(done, total):
        if entries and change == "replaced":
            write(tmp_path, kind, 3, overwrite=True)
        while entries and (entry := entries.pop()):
            if change == "removed":
                locate(entry).remove()
            elif change == "made private":
                entry.chmod(0o700)

    with pytest.raises(bridge.DestinationError, match="another writer") if change == "replaced" else nullcontext():
        write(tmp_path, kind, 2, overwrite=True, progress=meanwhile)
    assert_holds(bridge.open(path), values(3 if change == "replaced" else 2))
    assert change != "made private" or not any(entry.stat().st_mode & 0o077 for entry in tmp_path.iterdir())


def test_one_file_replaces_its_shards(tmp_path):
    from safetensors.numpy import load_file

    write(tmp_path, "shards", 1)
    (tmp_path / "other-00001-of-00002.safetensors").write_text("somebody else's")
    with pytest.raises(bridge.DestinationError, match="--overwrite"):
        write(tmp_path, "safetensors", 2)
    with pytest.raises(bridge.DestinationError, match="never modified"):
        bridge.convert(tmp_path / "m.safetensors.index.json", tmp_path / "m.safetensors", overwrite=True)
    assert load_file(write(tmp_path, "safetensors", 2, overwrite=True))["a"][0] == 2
    assert sorted(os.listdir(tmp_path)) == ["m.safetensors", "other-00001-of-00002.safetensors"]


def test_shards_that_lost_their_index_are_not_taken_for_our_leftovers(tmp_path):
    write(tmp_path, "shards", 1)
    (tmp_path / "m.safetensors.index.json").unlink()
    with pytest.raises(bridge.DestinationError, match="--overwrite"):
        write(tmp_path, "shards", 2)


@pytest.mark.parametrize("mine", ["assets/mine/labels.txt", "assets/notes.txt", "notes.txt"])
def test_a_users_file_in_a_keras_folder_stops_an_overwrite(tmp_path, keras_folder, mine):
    out = tmp_path / "out"
    bridge.convert(keras_folder, out, like=keras_folder)
    (out / mine).parent.mkdir(parents=True, exist_ok=True)
    (out / mine).write_text("cat")
    with pytest.raises(bridge.DestinationError, match=mine):
        bridge.convert(keras_folder, out, like=keras_folder, overwrite=True)
    (out / mine).unlink()
    bridge.convert(keras_folder, out, like=keras_folder, overwrite=True)


@pytest.mark.parametrize(
    "to, link, target",
    [("orbax", "best", "1"), ("orbax", "serving/eu/model", "../../1/default"), ("tf", "best.index", "ckpt-1.index")],
)
@pytest.mark.filterwarnings("ignore::bridge.BridgeWarning")
def test_keep_spares_a_step_that_a_link_points_to(tmp_path, to, link, target):
    bridge.jax.save(tmp_path, values(1), step=1, to=to)
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(target)
    for step in (2, 3):
        bridge.jax.save(tmp_path, values(step), step=step, to=to, keep=1)
    assert bridge.steps(tmp_path) == [1, 3]
    (tmp_path / link).unlink()
    bridge.jax.save(tmp_path, values(4), step=4, to=to, keep=1)
    assert bridge.steps(tmp_path) == [4]


@pytest.mark.parametrize("to, name", [("orbax", "0"), ("orbax", "checkpoint_0"), ("tf", "ckpt-0")])
def test_keep_spares_a_conversion(tmp_path, to, name):
    bridge.convert(values(0), tmp_path / name, to=to)
    for step in (1, 2):
        bridge.jax.save(tmp_path, values(step), step=step, to=to, keep=1)
    assert bridge.steps(tmp_path) == [0, 2]


@pytest.mark.parametrize("to", ["orbax", "tf"])
def test_the_template_may_be_a_step_or_the_run_and_is_spared(tmp_path, to):
    bridge.jax.save(tmp_path, values(1), step=1, to=to)
    first = bridge.open(tmp_path).path
    for step in (2, 3):
        bridge.jax.save(tmp_path, values(step), step=step, like=first, keep=1)
    assert bridge.steps(tmp_path) == [1, 3]
    bridge.jax.save(tmp_path, values(4), step=4, like=tmp_path, keep=1)
    assert bridge.steps(tmp_path) == [3, 4]
    with pytest.raises(bridge.DestinationError, match="never modified"):
        bridge.jax.save(tmp_path, values(4), step=4, like=tmp_path, overwrite=True)


def test_a_step_that_a_later_one_overtook_does_not_become_tfs_latest(tmp_path):
    def meanwhile(done, total):
        if not (tmp_path / "checkpoint").exists():
            bridge.convert(values(2), tmp_path / "ckpt-2", to="tf")
            tf.compat.v1.train.update_checkpoint_state(str(tmp_path), "ckpt-2")

    with pytest.warns(bridge.BridgeWarning, match="gives step 2"):
        bridge.jax.save(tmp_path, values(1), step=1, to="tf", progress=meanwhile)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("ckpt-2")
    for file in tmp_path.glob("ckpt-*"):
        file.unlink()
    bridge.jax.save(tmp_path, values(1), step=1, to="tf")
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("ckpt-1")


def test_a_run_on_a_mount_that_cannot_rename_a_folder(tmp_path, monkeypatch, caplog):
    def replace(source, destination, real=os.replace):
        if os.path.isdir(source) and os.listdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        real(source, destination)

    with monkeypatch.context() as gcsfuse, caplog.at_level(logging.DEBUG, "bridge"):
        gcsfuse.setattr(os, "replace", replace)
        gcsfuse.setattr(system, "exchange", lambda a, b: False)
        bridge.jax.save(tmp_path, values(1), step=1)
        bridge.jax.save(tmp_path, values(0), step=2, keep=1)
        bridge.jax.save(tmp_path, values(2), step=2, overwrite=True)
        bridge.jax.save(tmp_path, {"at": 7}, step=2, item="data")
        assert_holds(bridge.open(tmp_path), values(2))
    assert os.listdir(tmp_path) == ["2"] and not list(tmp_path.rglob("*-tmp*"))
    assert ocp.CheckpointManager(tmp_path).restore(2, args=ocp.args.StandardRestore())["a"][0] == 2
    assert orbax_restore(tmp_path / "2/data") == {"at": 7}
    for line in (f"goes to {tmp_path}/2", f"committed {tmp_path}/2", f"pruning {tmp_path}/1", "read as orbax"):
        assert line in caplog.text


@pytest.mark.parametrize("kind", ["store", "tf", "shards"])
def test_a_handler_that_interrupts_a_commit_at_any_rename_is_not_undone(tmp_path, monkeypatch, kind):
    renames_left = -1

    def replace(source, destination, real=os.replace):
        nonlocal renames_left
        renames_left -= 1
        if renames_left == 0:
            signal.raise_signal(signal.SIGUSR1)
        real(source, destination)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(system, "exchange", lambda a, b: False)
    before = signal.signal(signal.SIGUSR1, lambda *_: write(tmp_path, kind, 3, overwrite=True))
    try:
        for at in range(1, 100):
            path = write(tmp_path, kind, 1, overwrite=True)
            renames_left = at
            try:
                write(tmp_path, kind, 2, overwrite=True)
            except bridge.DestinationError as error:
                assert "another writer" in str(error)
            if renames_left > 0:
                break
            assert_holds(bridge.open(path), values(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert at > 3


def test_stock_tf_reads_a_prefix_that_was_overwritten_in_a_bucket(tmp_path, memory):
    for number in (1, 2, 3):
        write("s3://bucket", "tf", number, overwrite=True)
    for key, (_, data) in memory.objects.items():
        (tmp_path / key).write_bytes(data)
    assert len(memory.objects) == 3 and tf_values(tmp_path / "c")["a" + VALUE][0] == 3


@pytest.mark.parametrize("kind", ["tf", "safetensors", "shards"])
def test_a_commit_frees_the_uploads_of_dead_writers_to_its_destination_alone(memory, kind):
    own = {"tf": "c.data-00000-of-00009", "shards": "m-0123abcd-00001-of-00002.safetensors"}.get(kind, "m.safetensors")
    for key in (own, "c2.data-00000-of-00009", "m.safetensors.old"):
        memory.begin_upload(key, "dead", "")
    write("s3://bucket", kind, 1)
    assert sorted(key for key, _ in memory.parts) == ["c2.data-00000-of-00009", "m.safetensors.old"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_bucket_that_lets_nothing_be_deleted_takes_a_new_checkpoint(memory, kind):
    def deny(key, expected):
        raise Refusal("denied", 403)

    memory.delete = deny
    assert_holds(bridge.open(write("s3://bucket", kind, 1)), values(1))


def litter(folder):
    for path in [folder, *folder.rglob("*")]:
        if path != folder:
            (path.parent / f"._{path.name}").write_bytes(APPLE_DOUBLE)
        if path.is_dir():
            (path / ".DS_Store").write_bytes(APPLE_DOUBLE)


@pytest.mark.parametrize("kind", KINDS)
def test_macos_files_change_nothing(tmp_path, kind):
    path = write(tmp_path, kind, 1)
    litter(tmp_path)
    assert_holds(bridge.open(tmp_path), values(1))
    assert bridge.verify(path).ok
    assert_holds(bridge.open(write(tmp_path, kind, 2, overwrite=True)), values(2))


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_macos_files_in_orbaxs_own_checkpoint_and_in_a_run(tmp_path, use_ocdbt):
    import jax.numpy as jnp

    orbax_save(tmp_path / "stock", {name: jnp.asarray(value) for name, value in values(1).items()}, use_ocdbt=use_ocdbt)
    bridge.jax.save(tmp_path / "run", values(1), step=1)
    litter(tmp_path)
    assert_holds(bridge.open(tmp_path / "stock"), orbax_restore(tmp_path / "run/1/default"))
    bridge.jax.save(tmp_path / "run", values(2), step=2, keep=1)
    assert bridge.steps(tmp_path / "run") == [2]


def test_macos_files_in_a_zip(tmp_path):
    with zipfile.ZipFile(path := write(tmp_path, "npz", 1), "a") as archive:
        for name in ("__MACOSX/._a.npy", "._b.npy", ".DS_Store"):
            archive.writestr(name, APPLE_DOUBLE)
    assert_holds(bridge.open(path), values(1))


@pytest.mark.parametrize("name", ["m.tflite", "m.onnx", "m.PT", "m.pb", "m.pkl", "m.npy", "m.tar.gz", "m.gguf"])
def test_a_suffix_of_another_tool_is_an_error(tmp_path, name):
    template = write(tmp_path / "template", "store", 1)
    for like in (None, template):
        with pytest.raises(bridge.BridgeError, match="which no conversion writes"):
            bridge.convert(values(1), tmp_path / name, like=like)
    with pytest.raises(bridge.BridgeError, match="which no conversion writes"):
        bridge.jax.save(tmp_path / name, values(1))
    bridge.convert(values(1), tmp_path / name, to="safetensors")
    assert_holds(bridge.open(tmp_path / name), values(1))


ONE = np.ones(2, "f4")
AWKWARD_NAMES = ["_METADATA", "saved_model.pb", "m.index", "m.meta", "m.keras", "m.msgpack.index.json", "._c"]
AWKWARD_TREES = [
    {},
    functools.reduce(lambda tree, _: {"a": tree}, range(127), ONE),
    {"/".join("a" * 200): ONE},
    {"\ud800": ONE},
    {"model.weights.h5": ONE},
    {"a": {"__msgpack_chunked_array__": True, "shape": {"0": 2}, "chunks": {"0": ONE}}},
    {"a": np.empty((0, 2**40, 2**20), "u1")},
]


@pytest.mark.parametrize("to", ["orbax", "tf", "tf1", "safetensors", "shards", "npz", "flax"])
def test_what_is_written_opens_by_its_own_path(tmp_path, to):
    options = {"to": "safetensors", "max_shard_size": 8} if to == "shards" else {"to": to}
    cases = [(values(1), name) for name in [*AWKWARD_NAMES, "c.orbax-checkpoint-tmp", "x" * 250, "beside_tf"]]
    for number, (tree, name) in enumerate([*cases, *((tree, "c") for tree in AWKWARD_TREES)]):
        path = tmp_path / str(number) / name
        if name == "beside_tf":
            bridge.convert(values(0), path, to="tf")
        before = snapshot(tmp_path)
        try:
            bridge.convert(tree, path, **options)
        except bridge.BridgeError:
            assert snapshot(tmp_path) == before
        else:
            assert bridge.diff(tree, path).equal, (tree, name)
