import os
import tracemalloc

import numpy as np
import pytest

import bridge
from tests.frameworks import dvariable, jax, jax_mesh, ocp, orbax_restore, sharded, tf, tf_mesh, tf_write
from tests.support import run_python


def test_later_updates_and_donation_do_not_reach_the_save(tmp_path):
    ones = np.ones((2048, 1024), "f4")
    tree = {"donated": sharded(ones, jax_mesh(x=8), "x"), "host": ones.copy()}
    pending = bridge.jax.save(tmp_path / "jax", tree, wait=False)
    tree["host"] += 1
    jax.jit(lambda x: x + 1, donate_argnums=0)(tree["donated"]).block_until_ready()
    root = {"plain": tf.Variable(ones), "sharded": dvariable(ones, tf_mesh(x=4), "x")}
    later = bridge.tf.save(tmp_path / "tf", root, wait=False)
    for variable in root.values():
        variable.assign_add(variable)
    assert pending.result().tensors == later.result().tensors == 2
    assert all((value == 1).all() for name in ("jax", "tf") for value in orbax_restore(tmp_path / name).values())


def test_the_handle_raises(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(bridge.DestinationError):
        bridge.jax.save(tmp_path / "file", {"w": 1}, wait=False).result()
    assert bridge.jax.save(tmp_path / "next", {"w": 1}, wait=False).result().ok


def test_a_save_under_way_finishes_at_exit(tmp_path):
    code = "import bridge, numpy, sys; bridge.jax.save(sys.argv[1], [numpy.ones(6_000_000)] * 4, wait=False)"
    run_python("-c", code, tmp_path / "c")
    assert bridge.verify(tmp_path / "c").tensors == 4


def test_orbaxs_manager_finds_our_steps_and_its_own_are_kept(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": np.ones(1)}))
    for step in (2, 3, 10, 11):
        bridge.jax.save(tmp_path, {"w": np.full(1, step)}, step=step, keep=2)
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [1, 10, 11] and manager.restore(manager.latest_step())["w"] == 11
    assert sorted(os.listdir(tmp_path)) == ["1", "10", "11"] and bridge.jax.load(tmp_path, step=10)["w"] == 10


def test_tf_finds_our_steps_and_its_own_are_kept(tmp_path):
    variable = tf.Variable(0)
    tf_write(tmp_path / "ckpt-1", v=variable)
    for step in (2, 3, 10):
        bridge.tf.save(tmp_path, {"v": variable.assign(step)}, to="tf", step=step, keep=2)
    root = tf.train.Checkpoint(v=tf.Variable(0))
    root.restore(tf.train.latest_checkpoint(str(tmp_path))).assert_consumed()
    listed = tf.train.CheckpointManager(root, str(tmp_path), 5).checkpoints
    assert root.v.numpy() == 10 and [path.rpartition("-")[2] for path in listed] == ["3", "10"]
    assert sorted(path.stem for path in tmp_path.glob("*.index")) == ["ckpt-1", "ckpt-10", "ckpt-3"]
    assert not list(tmp_path.glob("ckpt-2*"))


def test_nothing_is_pruned_by_a_save_that_fails(tmp_path):
    bridge.jax.save(tmp_path, {"w": 1}, step=1)
    (tmp_path / "2").write_text("in the way")
    with pytest.raises(bridge.DestinationError):
        bridge.jax.save(tmp_path, {"w": 2}, step=2, keep=1)
    assert bridge.jax.load(tmp_path / "1") == {"w": 1}


def test_memory_is_flat_over_50_saves(tmp_path):
    tree = {"w": sharded(np.ones((1024, 1024), "f4"), jax_mesh(x=8), "x")}
    tracemalloc.start()
    handles = [bridge.jax.save(tmp_path, tree, step=step, keep=2, wait=False) for step in range(50)]
    handles[-1].result()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < tree["w"].nbytes and peak < 3 * tree["w"].nbytes and sorted(os.listdir(tmp_path)) == ["48", "49"]
