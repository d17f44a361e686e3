"""Which step of a folder opens, judged by the libraries that wrote it."""

import json
import os
import shutil

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy
from flax.training import checkpoints as flax_checkpoints
from orbax.checkpoint import options as orbax_options
from orbax.checkpoint import v1

import bridge
from tests.frameworks import ocp, tf, tf_write
from tests.support import write


def state(step):
    return {"step": np.array(step, np.float32)}


def step_in(path, **options):
    return bridge.open(path, **options)["step"].read()


def tf_manager_saves(run, *steps, name="ckpt"):
    root = tf.train.Checkpoint(step=tf.Variable(0.0))
    manager = tf.train.CheckpointManager(root, str(run), None, checkpoint_name=name)
    for step in steps:
        root.step.assign(step)
        manager.save(step)


def age(folder):
    for file in folder.rglob("*"):
        os.utime(file, (1000, 1000))


def test_a_run_is_all_its_steps_whatever_their_format(tmp_path):
    assert bridge.steps(tmp_path) == bridge.steps(tmp_path / "not yet") == []
    tf_manager_saves(tmp_path, 50, 100, name="bert")
    bridge.jax.save(tmp_path, state(200), step=200)
    assert (step_in(tmp_path), step_in(tmp_path, step=200), step_in(tmp_path, step=50)) == (200, 200, 50)
    (tmp_path / "checkpoint_250").write_bytes(flax.serialization.to_bytes(state(250)))
    assert step_in(tmp_path) == 250
    tf_manager_saves(tmp_path, 300, name="bert")
    assert step_in(tmp_path) == 300 and bridge.steps(tmp_path) == [50, 100, 200, 250, 300]


def test_two_models_in_one_folder_are_no_run(tmp_path):
    write(tmp_path / "gen_5", state(5)), write(tmp_path / "disc_6", state(6))
    for attempt in (bridge.open, bridge.steps):
        with pytest.raises(bridge.FormatError, match="disc_6, gen_5"):
            attempt(tmp_path)


def test_one_step_in_two_formats_is_the_one_written_last(tmp_path):
    tf_manager_saves(tmp_path, 100)
    age(tmp_path)
    bridge.jax.save(tmp_path, state(-1), step=100)
    for options in ({}, {"step": 100}):
        with pytest.warns(bridge.BridgeWarning, match="100 and ckpt-100|ckpt-100 and 100"):
            assert step_in(tmp_path, **options) == -1


def test_steps_inside_a_flat_checkpoint(tmp_path):
    write(tmp_path, state(0))
    assert bridge.steps(tmp_path) == []
    with pytest.warns(bridge.BridgeWarning, match="itself a checkpoint"):
        bridge.jax.save(tmp_path, state(200), step=200)
    assert (step_in(tmp_path), step_in(tmp_path, step=200), step_in(tmp_path / "_METADATA")) == (200, 200, 0)
    age(tmp_path / "200")
    with pytest.warns(bridge.BridgeWarning, match="newer checkpoint of its own"):
        assert step_in(tmp_path) == 200


def test_numbered_arrays_are_no_steps(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "c", [np.ones(1), np.ones(2)])
    assert list(bridge.open(tmp_path / "c")) == ["0", "1"] and bridge.steps(tmp_path / "c") == []


@pytest.mark.parametrize("to", ["tf", "orbax"])
def test_a_checkpoint_with_no_step_beside_steps_is_named(tmp_path, to):
    bridge.jax.save(tmp_path, state(10), step=10, to=to)
    write(tmp_path / "final", state(11))
    with pytest.warns(bridge.BridgeWarning, match="also holds final"):
        assert step_in(tmp_path) == 10
    assert step_in(tmp_path, item="final") == 11


@pytest.mark.parametrize("to, latest", [("orbax", 300), ("tf", 10)])
def test_a_save_below_the_latest_step_says_what_will_load(tmp_path, to, latest):
    bridge.jax.save(tmp_path, state(300), step=300, to=to)
    with pytest.warns(bridge.BridgeWarning, match=f"10 is saved below step 300.*gives step {latest}\\."):
        bridge.jax.save(tmp_path, state(10), step=10, to=to, keep=1)
    stock = ocp.CheckpointManager(tmp_path).latest_step() or tf.train.latest_checkpoint(tmp_path).rpartition("-")[2]
    assert step_in(tmp_path) == int(stock) == latest


def test_a_prefix_that_is_newer_than_the_state_file(tmp_path):
    tf_manager_saves(tmp_path, 1)
    age(tmp_path)
    tf_write(tmp_path / "ckpt-2", step=tf.Variable(2.0))
    with pytest.warns(bridge.BridgeWarning, match="ckpt-2 is newer. ckpt-1 is used"):
        assert step_in(tmp_path) == 1
    write(tmp_path / "ckpt-3", state(3), "tf")
    with pytest.warns(bridge.BridgeWarning, match="ckpt-3 is newer. ckpt-3 is used"):
        assert step_in(tmp_path) == 3


def test_flax_steps_may_be_floats(tmp_path):
    for step in (0.5, 0.25, 1e-05):
        (tmp_path / f"checkpoint_{step}").write_bytes(flax.serialization.to_bytes(state(step)))
    (tmp_path / "checkpoint_tmp").write_bytes(flax.serialization.to_bytes(state(9)))
    assert bridge.open(tmp_path).path == flax_checkpoints.latest_checkpoint(tmp_path)
    assert step_in(tmp_path) == 0.5 and bridge.steps(tmp_path) == [1e-05, 0.25, 0.5]


def test_a_step_that_orbax_wrote_in_place_and_never_committed(tmp_path, monkeypatch):
    mode = orbax_options.AtomicityOptions(mode=orbax_options.AtomicityMode.COMMIT_FILE)
    options = ocp.CheckpointManagerOptions(atomicity_options=mode, enable_async_checkpointing=False)
    manager = ocp.CheckpointManager(tmp_path, options=options)
    for step in (1, 2):
        manager.save(step, args=ocp.args.StandardSave(state(step)))
    (tmp_path / "2/commit_success.txt").unlink()
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        manager.save(3, args=ocp.args.StandardSave(state(3)))
    assert bridge.steps(tmp_path) == ocp.CheckpointManager(tmp_path, options=options).all_steps() == [1]
    with pytest.warns(bridge.BridgeWarning, match="not a finished"):
        assert step_in(tmp_path) == 1
    for path in ("2", "3", "3/default"):
        with pytest.raises(bridge.FormatError, match="unfinished"):
            bridge.open(tmp_path / path)


def test_a_partial_save_is_no_step_until_it_is_finalized(tmp_path):
    v1.save(tmp_path / "1", state(1))
    v1.partial.save(tmp_path / "2", state(2))
    assert step_in(tmp_path) == v1.training.Checkpointer(tmp_path).latest.step == 1
    for path in (tmp_path / "2.partial_save", *tmp_path.glob("2.partial_save/*/state")):
        with pytest.raises(bridge.FormatError, match="unfinished"):
            bridge.open(path)
    v1.partial.finalize(tmp_path / "2")
    assert step_in(tmp_path) == 2


@pytest.mark.parametrize(
    "pattern", ["consolidated.0{}.safetensors", "checkpoint_{}.safetensors", "m-{}-of-3.safetensors"]
)
def test_shards_are_not_steps(tmp_path, pattern):
    for number, name in enumerate("ab", 1):
        safetensors.numpy.save_file({name: np.ones(2)}, tmp_path / pattern.format(number))
    with pytest.raises(bridge.FormatError, match="shards.*index"):
        bridge.open(tmp_path)


def test_one_shard_is_not_the_whole(tmp_path):
    shard = tmp_path / "model-00001-of-00002.safetensors"
    safetensors.numpy.save_file({"a": np.ones(2)}, shard)
    with pytest.raises(bridge.FormatError, match="1 of 2 shards"):
        bridge.open(tmp_path)
    with pytest.warns(bridge.BridgeWarning, match="one of 2 shards"):
        assert list(bridge.open(shard)) == ["a"]


@pytest.mark.parametrize("pattern", ["rank_{}.safetensors", "rank_{}", "{}/7/default"])
def test_what_may_be_ranks_is_not_taken_for_steps_in_silence(tmp_path, pattern):
    for rank in (0, 1):
        write(tmp_path / pattern.format(rank), state(rank), "safetensors" if "." in pattern else "orbax")
    with pytest.warns(bridge.BridgeWarning, match="taken for steps"):
        bridge.open(tmp_path)


def test_files_that_are_steps(tmp_path):
    for step in (1, 2):
        safetensors.numpy.save_file(state(step), tmp_path / f"epoch_{step}.safetensors")
    assert step_in(tmp_path) == 2


def test_a_flax_file_beside_a_tf_prefix_is_the_model(tmp_path):
    tf.train.CheckpointManager(tf.train.Checkpoint(), str(tmp_path / "run"), 5).save()
    for step in (1, 2):  # the second save died before TF's part
        (tmp_path / f"run/ckpt-{step}.flax").write_bytes(flax.serialization.to_bytes(state(step)))
    report = bridge.convert(tmp_path / "run", tmp_path / "out")
    assert step_in(tmp_path / "out") == 1 and "ckpt-1.index" in report.notes[0]
    assert bridge.steps(tmp_path / "run") == [1]
    with pytest.warns(bridge.BridgeWarning, match="ckpt-1.flax"):
        assert list(bridge.open(tmp_path / "run/ckpt-1")) == ["save_counter"]


def test_an_old_record_with_no_commit_time_is_finished_on_a_disk(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "5", state(5))
    (tmp_path / "5/commit_success.txt").unlink()
    (tmp_path / "5/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": None}))
    assert step_in(tmp_path) == 5


def test_a_step_that_the_first_release_was_killed_while_overwriting(tmp_path):
    for step in (1, 2):
        bridge.jax.save(tmp_path, state(step), step=step)
    shutil.move(tmp_path / "2", tmp_path / "2.orbax-checkpoint-tmp-previous")
    assert step_in(tmp_path) == step_in(tmp_path / "2") == 2
