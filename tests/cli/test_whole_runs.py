"""`steps`, `convert --all-steps` and `diff --step`, on a run that TF's own manager wrote."""

import os

import pytest
from safetensors.numpy import load_file

import bridge
from bridge.formats.tensorflow import state_file
from tests.frameworks import ocp, tf
from tests.support import VALUE, flip_bit, snapshot

STEPS = [5, 20, 100]


@pytest.fixture
def run(tmp_path):
    root = tf.train.Checkpoint(w=tf.Variable([0.0] * 64))
    manager = tf.train.CheckpointManager(root, str(tmp_path / "run"), None)
    for step in STEPS:
        root.w.assign([step] * 64)
        manager.save(step)
    return tmp_path / "run"


def test_steps_are_listed_in_order(cli, run, tmp_path):
    assert cli("steps", run) == (0, "5\n20\n100\n", "")
    (tmp_path / "empty").mkdir()
    assert cli("steps", tmp_path / "empty") == (0, "", "")
    assert cli("steps", tmp_path / "typo")[0] == 2


def test_orbaxs_manager_restores_every_converted_step(cli, run, tmp_path):
    bridge.Rules([bridge.Rule("w", "kernel")]).save(tmp_path / "rules.toml")
    arguments = ["convert", run, tmp_path / "out", "--all-steps", "--rules", tmp_path / "rules.toml"]
    assert cli(*arguments, "--dry-run")[1].count("would write") == 3 and not (tmp_path / "out").exists()
    status, out, _ = cli(*arguments)
    assert status == 0 and out.splitlines()[1].startswith("[2/3] step 20: wrote")
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        assert [manager.restore(step)["kernel"][0] for step in manager.all_steps()] == STEPS
    before = snapshot(tmp_path / "out")
    assert cli(*arguments)[1].count("done already") == 3 and snapshot(tmp_path / "out") == before
    assert cli(*arguments, "--overwrite")[1].count("wrote") == 3


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors", "npz", "flax"])
def test_an_interrupted_conversion_goes_on_where_it_stopped(to, cli, run, tmp_path, monkeypatch):
    out, fsync = tmp_path / "out", os.fsync

    def stop_in_second_step(descriptor):
        if any(name.removeprefix("ckpt-").startswith("20") for name in (os.listdir(out) if out.is_dir() else ())):
            raise KeyboardInterrupt
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", stop_in_second_step)
        assert cli("convert", run, out, "--all-steps", "--to", to)[0] == 130
    assert bridge.steps(out) == [5]
    status, printed, _ = cli("convert", run, out, "--all-steps", "--to", to)
    assert (status, printed.count("done already"), bridge.steps(out)) == (0, 1, STEPS)
    assert [bridge.open(out, step=step)["w"][0] for step in STEPS] == STEPS
    if to == "safetensors":
        assert load_file(out / "20/model.safetensors")["w"][0] == 20


def test_tfs_latest_is_the_highest_step_after_a_kill_or_a_gap(cli, run, tmp_path, monkeypatch):
    data, arguments = run / "ckpt-20.data-00000-of-00001", ["convert", run, tmp_path / "out", "--all-steps", "--to=tf"]
    sound, record = data.read_bytes(), state_file.record
    flip_bit(data, 8)
    with monkeypatch.context() as patch:
        patch.setattr(state_file, "record", lambda file, name, *rest: name == "ckpt-100" or record(file, name, *rest))
        status, out, error = cli(*arguments)
    assert status == 2 and "step 20 failed" in out and "could not be read" in error
    assert bridge.steps(tmp_path / "out") == [5, 100]
    for content in (data.read_bytes(), sound):
        data.write_bytes(content)
        cli(*arguments)
        assert tf.train.load_variable(tf.train.latest_checkpoint(str(tmp_path / "out")), "w" + VALUE)[0] == 100
    assert bridge.steps(tmp_path / "out") == STEPS


def test_what_is_no_run_is_refused(cli, run, tmp_path):
    for source, more, cause in [(run / "ckpt-5", [], "no finished step"), (run, ["--step", 5], "Leave out either")]:
        status, _, error = cli("convert", source, tmp_path / "out", "--all-steps", *more)
        assert status == 2 and cause in error
    assert "a source is never modified" in cli("convert", run, run / "inside", "--all-steps")[2]


def test_diff_takes_the_step_from_each_side_that_is_a_run(cli, run, tmp_path):
    cli("convert", run, tmp_path / "out", "--all-steps")
    cli("convert", run, tmp_path / "one", "--step", 20)
    for a, b in [(run, tmp_path / "out"), (run, tmp_path / "one"), (tmp_path / "one", run), (run, tmp_path / "out/20")]:
        assert cli("diff", a, b, "--step", 20)[0] == 0
    assert cli("diff", run, tmp_path / "out/100", "--step", 20)[0] == 1
    assert cli("diff", tmp_path / "one", tmp_path / "one", "--step", 20)[0] == 2
