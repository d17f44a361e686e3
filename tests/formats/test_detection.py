"""Paths as people type them, other formats, and files that are something else."""

import io
import json
import pickle
import shutil
import tarfile
import zipfile

import flax.serialization
import numpy as np
import pytest
import safetensors.flax
import safetensors.numpy

import bridge
from tests.frameworks import jax, tf, tf_write
from tests.support import assert_holds, assert_same, random_bits, snapshot, write


def step_in(path, **options):
    return int(bridge.open(path, **options)["step"].read())


def save_model(path, step):
    module = tf.Module()
    module.step = tf.Variable(step)
    tf.saved_model.save(module, str(path))


def test_any_file_of_a_checkpoint_leads_to_it(tmp_path, monkeypatch):
    folder = tmp_path / "mon modèle [v2]"
    save_model(folder / "sm", 4)
    write(folder / "store", {"step": 4})
    (tmp_path / "link").symlink_to(folder / "sm")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    for file in [*folder.rglob("*"), folder]:
        file.chmod(0o555)
    before = snapshot(tmp_path)
    inside = ["", "/", "/saved_model.pb", "/variables", "/variables/variables", "/variables/variables.index"]
    typed = [f"sm{end}" for end in (*inside, "/variables/variables.data-00000-of-00001")]
    for path in [*typed, "~/sm", "../link", tmp_path / "link", "./store/", "store/_METADATA", f"file://{folder}/store"]:
        assert step_in(path) == 4
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("state, want", [(None, 10), ("/mnt/other/ckpt-9", 9), (r"C:\\runs\\ckpt-2", 2)])
def test_a_folder_of_prefixes(tmp_path, state, want):
    for step in (2, 9, 10):
        tf_write(tmp_path / f"ckpt-{step}", step=tf.Variable(step))
    if state:
        (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{state}"\r\n', "utf-8-sig")
    assert (step_in(tmp_path), step_in(tmp_path, step=9)) == (want, 9)


def test_a_state_file_that_names_a_lost_checkpoint_warns(tmp_path):
    tf_write(tmp_path / "ckpt-1", step=tf.Variable(1))
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "ckpt-2"')
    with pytest.warns(bridge.BridgeWarning, match="ckpt-2"):
        assert step_in(tmp_path) == 1


@pytest.mark.parametrize("pattern", ["{}", "{:08d}", "checkpoint_{}", "v2.step-{}"])
def test_the_latest_finished_step_by_number(tmp_path, pattern):
    for step in (9, 10):
        write(tmp_path / pattern.format(step) / "default", {"step": step})
    shutil.copytree(tmp_path / pattern.format(9), tmp_path / f"{pattern.format(11)}.orbax-checkpoint-tmp-0")
    assert (step_in(tmp_path), step_in(tmp_path, step=9)) == (10, 9)
    (tmp_path / pattern.format(12)).mkdir()
    with pytest.warns(bridge.BridgeWarning, match="not a finished"):
        assert step_in(tmp_path) == 10
    with pytest.raises(bridge.FormatError, match="unfinished"):
        bridge.open(tmp_path / f"{pattern.format(11)}.orbax-checkpoint-tmp-0")


def test_a_serving_folder(tmp_path):
    save_model(tmp_path / "2", 2), save_model(tmp_path / "11", 11)
    assert (step_in(tmp_path), step_in(tmp_path, step=2)) == (11, 2)


def test_several_are_listed_with_the_flag(tmp_path):
    for name, step in (("best", 1), ("gen-5", 2), ("disc-5", 3)):
        write(tmp_path / name, {"step": step}, "tf")
    with pytest.raises(bridge.FormatError, match="best, disc-5, gen-5.*--item"):
        bridge.open(tmp_path)
    assert step_in(tmp_path, item="gen-5") == 2
    for options in ({"step": 7}, {"item": "x"}):
        with pytest.raises(bridge.FormatError, match="Leave out"):
            bridge.open(tmp_path / "best", **options)


def archive(kind):
    buffer = io.BytesIO()
    if kind.startswith("w"):
        with tarfile.open(fileobj=buffer, mode=kind) as tar:
            tar.addfile(tarfile.TarInfo("a"))
    else:
        with zipfile.ZipFile(buffer, "w") as zipped:
            zipped.writestr(kind, "")
    return buffer.getvalue()


FOREIGN = {
    "Git LFS.*git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "PyTorch.*safetensors": lambda: archive("model/data.pkl"),
    "pickle.*never loaded.*bridge.jax.save": lambda: pickle.dumps({"w": 1}),
    "index of PyTorch's shards": lambda: json.dumps({"weight_map": {"w": "pytorch_model-1-of-2.bin"}}).encode(),
    "archive. Extract": lambda: archive("saved_model.pb"),
    "archive.": lambda: archive("w:gz"),
    "an archive": lambda: archive("w"),
    "a graph with no weights": lambda: (
        tf.function(lambda: tf.ones(2)).get_concrete_function().graph.as_graph_def().SerializeToString()
    ),
    "not a checkpoint|holds no checkpoint": lambda: b"hello",
}


@pytest.mark.parametrize("message", FOREIGN)
def test_other_files_are_named_for_what_they_are(tmp_path, message):
    file = tmp_path / ("model.json" if "index" in message else "model")
    file.write_bytes(FOREIGN[message]())
    for path in (file, tmp_path):
        with pytest.raises(bridge.FormatError, match=message):
            bridge.open(path)


def test_flax_msgpack_with_chunked_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 1000)
    big, half = random_bits((70, 300)), random_bits((3,), "bfloat16")
    tree = {
        "p": {"big": big, "half": half},
        "n": np.int32(3),
        "step": 7,
        "z": 1 + 2j,
        "name": "x",
        "none": None,
        "e": {},
    }
    (tmp_path / "anything.bin").write_bytes(flax.serialization.to_bytes(tree))
    checkpoint = bridge.open(tmp_path / "anything.bin")
    assert_same(checkpoint["p/big"][3:40, 250:], big[3:40, 250:])
    found = checkpoint.tree()
    assert_same(found["p"]["big"], big)
    assert_same(found.pop("p")["half"], half)
    assert found == {key: value for key, value in tree.items() if key != "p"}


def test_safetensors_both_ways(tmp_path):
    values = {
        "h.0.w": random_bits((5, 3)),
        "b": random_bits((3,), "int8"),
        "a/b": np.zeros((0, 2)),
        "s": np.array(True),
    }
    safetensors.numpy.save_file(values, tmp_path / "theirs")
    assert_holds(bridge.open(tmp_path / "theirs"), values)
    bridge.convert(tmp_path / "theirs", tmp_path / "ours", to="safetensors")
    for name, value in safetensors.numpy.load_file(tmp_path / "ours").items():
        assert_same(value, values.pop(name))
    assert not values
    tree = {"l": (random_bits((2,), "bfloat16"), None), "n": 3}
    bridge.jax.save(tmp_path / "tree", tree, to="safetensors")
    assert jax.tree.structure(bridge.jax.load(tmp_path / "tree")) == jax.tree.structure(tree)
    assert_same(safetensors.flax.load_file(tmp_path / "tree")["l/0"], tree["l"][0])
    with pytest.raises(bridge.MismatchError, match="safetensors has no string"):
        bridge.jax.save(tmp_path / "text", {"s": "text"}, to="safetensors")


def test_sharded_safetensors(tmp_path):
    values = {"a": random_bits((2,)), "b": random_bits((3,))}
    shards = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(values, 1)}
    for name, file in shards.items():
        safetensors.numpy.save_file({name: values[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "config.json").write_text("{}")
    assert_holds(bridge.open(tmp_path), values)
    (tmp_path / shards["b"]).unlink()
    with pytest.raises(bridge.DamagedError, match="00002.safetensors is missing"):
        bridge.open(tmp_path)


def test_v1_files_of_every_dtype_and_sliced(tmp_path):
    names = ["float32", "float64", "int32", "uint8", "int16", "int8", "int64", "bool", "complex64", "float16"]
    values = {name: random_bits((4, 3), name) for name in names} | {"text": np.array([b"a", b"\0"], object)}
    tf.raw_ops.Save(
        filename=str(tmp_path / "all"), tensor_names=list(values), data=list(map(tf.constant, values.values()))
    )
    assert_holds(bridge.open(tmp_path / "all"), values)
    for n in range(2):
        file, half = str(tmp_path / f"cut-0000{n}-of-00002"), values["float32"][2 * n : 2 * n + 2]
        tf.raw_ops.SaveSlices(filename=file, tensor_names=["w"], shapes_and_slices=[f"4 3 {2 * n},2:-"], data=[half])
    assert_holds(bridge.open(tmp_path / "cut"), {"w": values["float32"]})


def test_a_data_file_that_is_a_git_lfs_pointer(tmp_path):
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "c"), tensor_names=["w"], shape_and_slices=[""], tensors=[1.0])
    (tmp_path / "c.data-00000-of-00001").write_bytes(next(iter(FOREIGN.values()))())
    with pytest.raises(bridge.FormatError, match="Git LFS"):
        bridge.open(tmp_path).tree()
