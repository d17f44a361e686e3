import json
import os
import pty
import select
import subprocess
import sys

import numpy as np
import pytest

import bridge
from tests.support import flip_bit, largest_file, run_python, snapshot, write

VALUES = {"enc/kernel": np.ones((64, 32), "f4"), "enc/bias": np.zeros(32, "f4"), "step": np.int64(3)}


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "src/ckpt", VALUES, "tf")


def test_ls(cli, source):
    status, out, _ = cli("ls", source)
    assert status == 0
    assert [line.split() for line in out.splitlines()[:4]] == [
        ["enc/"],
        ["bias", "float32[32]", "128", "B"],
        ["kernel", "float32[64,32]", "8.0", "KiB"],
        ["step", "int64[]", "8", "B"],
    ]
    assert "total: 3 tensors, 8.1 KiB" in out
    assert "= step/.ATTRIBUTES/VARIABLE_VALUE" in cli("ls", source, "--aliases")[1]
    listed = json.loads(cli("ls", source, "--json")[1])
    assert listed["nbytes"] == 8328 and listed["tensors"][0]["shape"] == [64, 32]


def test_convert_diff_verify(cli, source, tmp_path):
    out = tmp_path / "out"
    assert "-> enc/kernel" in " ".join(cli("convert", source, out, "--dry-run")[1].split()) and not out.exists()
    assert cli("convert", source, out)[0] == cli("diff", source, out)[0] == cli("verify", out)[0] == 0
    status, _, error = cli("convert", source, out)
    assert status == 2 and "--overwrite" in error and "Traceback" not in error
    assert cli("convert", source, out, "--overwrite", "--exclude", "step")[0] == 0
    status, text, _ = cli("diff", source, out)
    assert status == 1 and "only in" in text
    flip_bit(largest_file(out), 500)
    assert cli("verify", out)[0] == 1


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors", "npz", "flax"])
def test_overwrite_never_removes_anything_else(cli, source, tmp_path, to):
    (tmp_path / "folder").mkdir()
    write(tmp_path / "store", VALUES)
    for name in ("folder/thesis.tex", "file", "store/notes.txt", "file2.index"):
        (tmp_path / name).write_text("precious")
    before = snapshot(tmp_path)
    for name in ("folder", "file", "store", *(["file2"] if to == "tf" else [])):
        assert cli("convert", source, tmp_path / name, "--to", to, "--overwrite")[0] == 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "name, format", [("m.safetensors", "safetensors"), ("m.NPZ", "npz"), ("m.msgpack", "flax"), ("m.ckpt", "orbax")]
)
def test_the_suffix_picks_the_format(cli, source, tmp_path, name, format):
    assert cli("convert", source, tmp_path / name)[0] == 0
    assert (bridge.open(tmp_path / name).format, (tmp_path / name).is_dir()) == (format, format == "orbax")
    assert cli("convert", source, tmp_path / "told" / name, "--to", "orbax")[0] == 0
    assert (tmp_path / "told" / name / "_METADATA").is_file()


def test_a_suffix_that_cannot_be_honoured_is_an_error(cli, source, tmp_path):
    assert "named as Equinox" in cli("convert", source, tmp_path / "m.eqx")[2]
    assert "format of its template, tf" in cli("convert", source, tmp_path / "m.npz", "--like", source)[2]
    assert os.listdir(tmp_path) == ["src"]


def test_shards(cli, source, tmp_path):
    assert cli("convert", source, tmp_path / "hub/model.safetensors", "--max-shard-size", "8KiB")[0] == 0
    assert len(list(tmp_path.glob("hub/model-*.safetensors"))) > 1 and cli("diff", source, tmp_path / "hub")[0] == 0
    assert "is for safetensors" in cli("convert", source, tmp_path / "x", "--max-shard-size", "1GB")[2]
    assert "max_shard_size='big'" in cli("convert", source, tmp_path / "x.safetensors", "--max-shard-size", "big")[2]


def test_names_print_as_plain_text(cli, tmp_path):
    path = write(tmp_path / "c", {"[bold]a[/]": np.ones(1), "\x1b]0;x\x07\n\u202eb": np.ones(1)})
    other = write(tmp_path / "d", {"z": np.ones(1)})
    for command in (
        ["ls", path],
        ["ls", path, "--json"],
        ["diff", path, other],
        ["convert", path, tmp_path / "e", "--like", other],
    ):
        text = "".join(cli(*command)[1:])
        assert "[bold]a[/" in text and not set("\x1b\x07\u202e") & set(text)


@pytest.mark.parametrize(
    "arguments", [["ls", "nowhere"], ["convert", "{}", "x", "--memory", "lots"], ["ls", "{}", "--reverse"]]
)
def test_errors_are_one_line(cli, source, arguments):
    status, out, error = cli(*(argument.format(source) for argument in arguments))
    assert (status, out, error.count("\n")) == (2, "", 1)


def test_version():
    assert run_python("-m", "bridge", "--version").split() == ["ckpt-bridge", bridge.__version__]


def test_a_terminal_gets_a_progress_bar(source, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "bridge", "convert", source]
    subprocess.run([*command, tmp_path / "a"], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = b""
    while b"100%" not in shown and select.select([ours], [], [], 10)[0]:  # a terminal hands it over in pieces
        shown += os.read(ours, 65536)
    assert b"100%" in shown
    assert subprocess.run([*command, tmp_path / "b"], capture_output=True, check=True).stderr == b""
