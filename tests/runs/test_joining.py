"""New steps in a run that a stock manager began, and what Orbax saves beside a tree."""

import os

import numpy as np
import pytest
from flax.training import checkpoints as flax_checkpoints
from orbax.checkpoint import v1

import bridge
from tests.frameworks import jax, ocp, tf
from tests.support import assert_same, run_python, snapshot

args = ocp.args


def state(step):
    return {"w": np.full(2, step, np.float32)}


@pytest.mark.parametrize("naming", [{}, {"step_prefix": "run", "step_format_fixed_length": 6}])
def test_orbaxs_manager_resumes_from_a_step_with_its_prefix_padding_and_item(tmp_path, naming):
    options = ocp.CheckpointManagerOptions(**naming)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(1, args=args.Composite(model=args.StandardSave(state(1)), data=args.JsonSave({"at": 7})))
    for step in (2, 3, 4):
        bridge.jax.save(tmp_path, state(step), step=step, keep=2, metadata={"epoch": step})
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.all_steps() == bridge.steps(tmp_path) == [1, 3, 4]
        assert manager.restore(4, args=args.Composite(model=args.StandardRestore(state(0)))).model["w"][0] == 4
        assert manager.metadata(4).custom_metadata == bridge.open(tmp_path).metadata == {"epoch": 4}


def test_orbax_v1_resumes(tmp_path):
    with v1.training.Checkpointer(tmp_path / "theirs") as checkpointer:
        checkpointer.save(1, state(1), custom_metadata={"by": "v1"})
    assert bridge.open(tmp_path / "theirs").metadata == {"by": "v1"}
    bridge.jax.save(tmp_path / "theirs", state(2), step=2)
    bridge.tf.save(tmp_path / "ours", {"w": tf.Variable(state(2)["w"])}, step=2, item="state")
    for run in ("theirs", "ours"):
        assert v1.training.Checkpointer(tmp_path / run).load()["w"][0] == 2
    bridge.jax.save(tmp_path / "alone", state(3), item="state")
    assert v1.load(tmp_path / "alone")["w"][0] == 3


def test_flax_resumes(tmp_path):
    flax_checkpoints.save_checkpoint(tmp_path, state(1), 1)
    for step in (2, 3):
        bridge.jax.save(tmp_path, state(step), step=step, keep=1)
    assert flax_checkpoints.restore_checkpoint(tmp_path, state(0))["w"][0] == 3
    assert sorted(os.listdir(tmp_path)) == ["checkpoint_1", "checkpoint_3"]


def test_tf_resumes_under_its_own_prefix(tmp_path):
    root = tf.train.Checkpoint(w=tf.Variable([0.0, 0.0]))
    tf.train.CheckpointManager(root, str(tmp_path), 3, checkpoint_name="model.ckpt").save(1)
    bridge.jax.save(tmp_path, state(2), step=2, to="tf", metadata={"epoch": 1})
    latest = tf.train.CheckpointManager(root, str(tmp_path), 3, checkpoint_name="model.ckpt").restore_or_initialize()
    assert latest.endswith("model.ckpt-2") and root.w[0] == 2 and bridge.open(tmp_path).metadata == {"epoch": 1}


def test_json_keys_and_metadata_load_and_a_conversion_reports_them(tmp_path):
    data, key, legacy = {"at": 7, "files": ["a", None], "done": False}, jax.random.key(1), np.random.get_state()
    items = args.Composite(
        model=args.StandardSave(state(1)),
        data=args.JsonSave(data),
        rng=args.JaxRandomKeySave(key),
        raw=args.JaxRandomKeySave(jax.random.PRNGKey(2)),
        host=args.NumpyRandomKeySave(legacy),
    )
    run = tmp_path / "run"
    with ocp.CheckpointManager(run, metadata={"of": "the run"}) as manager:
        manager.save(1, args=items, custom_metadata={"git": "abc"})
    assert bridge.jax.load(run, item="data") == bridge.jax.load(run / "1/data") == data
    assert bridge.jax.load(run, item="rng") == key
    assert_same(bridge.jax.load(run, item="raw"), jax.random.PRNGKey(2))
    generator = np.random.RandomState()
    generator.set_state(bridge.open(run, item="host").tree())
    assert generator.rand() == np.random.rand()
    (note,) = bridge.convert(run, tmp_path / "out").notes
    assert all(f"the item {name!r}" in note for name in ("data", "rng", "raw", "host"))
    assert bridge.open(tmp_path / "out").metadata == {"git": "abc"} and bridge.open(tmp_path / "out")["w"][0] == 1


def test_items_join_a_step_and_replace_only_themselves(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=args.Composite(state=args.StandardSave(state(1)), data=args.JsonSave({"at": 7})))
    bridge.jax.save(tmp_path, state(2), step=1, item="ema", metadata={"decay": 0.9})
    with pytest.raises(bridge.DestinationError, match="exists"):
        bridge.jax.save(tmp_path, state(3), step=1)
    bridge.jax.save(tmp_path, state(3), step=1, overwrite=True)
    restoring = args.Composite(state=args.StandardRestore(), ema=args.StandardRestore(), data=args.JsonRestore())
    restored = ocp.CheckpointManager(tmp_path).restore(1, args=restoring)
    assert (restored.state["w"][0], restored.ema["w"][0], restored.data) == (3, 2, {"at": 7})
    assert bridge.open(tmp_path).metadata == {"decay": 0.9}


def test_a_step_that_lacks_the_runs_main_item_is_not_opened_in_its_place(tmp_path):
    for step, item in ((1, "data"), (1, "state"), (2, "data")):
        bridge.jax.save(tmp_path, state(step), step=step, item=item)
    with pytest.raises(bridge.FormatError, match="lacks the item 'state'"):
        bridge.open(tmp_path)
    bridge.jax.save(tmp_path, state(2), step=2, item="state", keep=1)
    assert bridge.open(tmp_path).path.endswith("2/state") and os.listdir(tmp_path) == ["2"]


@pytest.mark.parametrize(
    "options",
    [{"item": "a/b"}, {"item": "_METADATA"}, {"item": "x.tmp"}, {"item": "a", "to": "tf"}, {"metadata": {"f": len}}],
)
def test_options_that_could_not_be_read_back(tmp_path, options):
    with pytest.raises(bridge.BridgeError, match="item=|metadata="):
        bridge.jax.save(tmp_path, state(1), step=1, **options)
    assert not snapshot(tmp_path)


def test_keep_prunes_saved_models_that_have_their_templates_other_files(tmp_path):
    module = tf.Module()
    module.w = tf.Variable([0.0, 0.0])
    tf.saved_model.save(module, str(tmp_path / "template"))
    (tmp_path / "template/README.md").write_text("a model card")
    for step in (1, 2, 3, 3):
        bridge.jax.save(tmp_path / "run", state(step), like=tmp_path / "template", step=step, keep=1, overwrite=True)
        if step == 1:
            (tmp_path / "run/1/README.md").write_text("the user's own")
    assert sorted(os.listdir(tmp_path / "run")) == ["1", "3"]


def value_of(run, **options):
    return bridge.open(run, **options)["w"].read()[0]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_plain_save_goes_to_the_main_item_although_others_came_first(tmp_path, overwrite):
    bridge.jax.save(tmp_path, state(1), step=1)
    for step in (2, 3):
        bridge.jax.save(tmp_path, state(-step), step=step, item="ema")
    with pytest.raises(bridge.FormatError, match="lacks the item 'default', which step 1 has"):
        bridge.open(tmp_path)
    bridge.jax.save(tmp_path, state(3), step=3, overwrite=overwrite)
    assert (value_of(tmp_path), value_of(tmp_path, item="ema")) == (3, -3)


def test_a_plain_save_does_not_guess_that_it_replaces_the_only_item(tmp_path):
    bridge.jax.save(tmp_path, state(-1), step=1, item="ema")
    with pytest.raises(bridge.DestinationError, match="item='ema' to replace"):
        bridge.jax.save(tmp_path, state(1), step=1, overwrite=True)
    assert value_of(tmp_path) == -1


def test_keep_spares_the_last_copy_of_an_item(tmp_path):
    bridge.jax.save(tmp_path, state(1), step=1, keep=1)
    for step in (2, 3):
        bridge.jax.save(tmp_path, state(-step), step=step, item="ema", keep=1)
    assert bridge.steps(tmp_path) == [1, 3]
    bridge.jax.save(tmp_path, state(3), step=3, keep=1)
    assert bridge.steps(tmp_path) == [3]


def test_keep_spares_a_conversion_inside_a_step(tmp_path):
    bridge.jax.save(tmp_path, state(1), step=1)
    bridge.convert(state(7), tmp_path / "1/export")
    for step in (2, 3):
        bridge.jax.save(tmp_path, state(step), step=step, keep=1)
    assert bridge.steps(tmp_path) == [1, 3] and value_of(tmp_path / "1/export") == 7


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_processes_begin_one_step_with_an_item_each(tmp_path, overwrite):
    other = f"import bridge; bridge.jax.save({str(tmp_path)!r}, {{'w': [2]}}, step=1, item='b')"
    ran = []

    def meanwhile(done, total):
        if not ran:
            ran.append(run_python("-c", other))

    bridge.jax.save(tmp_path, state(1), step=1, item="a", overwrite=overwrite, progress=meanwhile)
    with ocp.CheckpointManager(tmp_path) as manager:
        both = manager.restore(1, args=args.Composite(a=args.StandardRestore(), b=args.StandardRestore()))
    assert both.a["w"][0] == 1 and both.b["w"] == [2] and os.listdir(tmp_path) == ["1"]


def test_a_step_inside_a_checkpoint_is_warned_of(tmp_path):
    bridge.jax.save(tmp_path, state(1))
    with pytest.warns(bridge.BridgeWarning, match="itself a checkpoint"):
        bridge.jax.save(tmp_path, state(2), step=tf.Variable(2))
    assert value_of(tmp_path) == 2


def test_two_of_tfs_managers_in_one_folder_are_warned_of(tmp_path):
    for name, value in (("gen", 1.0), ("disc", 2.0)):
        root = tf.train.Checkpoint(w=tf.Variable([value]))
        tf.train.CheckpointManager(root, tmp_path, 2, checkpoint_name=name).save(5)
    with pytest.warns(bridge.BridgeWarning, match="also holds gen-5"):
        assert value_of(tmp_path) == 2
