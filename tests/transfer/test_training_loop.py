import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

import bridge
from bridge.core import regions
from bridge.jax._host_copies import Buffer
from bridge.tf._variables import DeviceTensor
from tests.frameworks import dvariable, jax, jax_mesh, ocp, orbax_restore, sharded, tf, tf_mesh, tf_write
from tests.support import ROOT, assert_same, random_bits, run_python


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


@pytest.mark.parametrize("devices, wait, to", [(1, True, "orbax"), (2, True, "tf"), (2, False, "orbax")])
def test_a_save_copies_within_its_budget_and_leaves_no_host_copy(devices, wait, to, tmp_path):
    """JAX must copy int4 even from a CPU, as it must any type from an accelerator."""
    values = random_bits((4096, 4096), "int4")
    array = sharded(values, jax_mesh(x=devices), "x").block_until_ready()
    bridge.jax.save(tmp_path / "first", {"w": array}, to=to, memory="8MiB")  # which imports and compiles
    fresh = sharded(values, jax_mesh(x=devices), "x").block_until_ready()
    tracemalloc.start()
    outcome = bridge.jax.save(tmp_path / "c", {"w": fresh}, to=to, memory="8MiB", wait=wait)
    assert (outcome if wait else outcome.result()).ok
    jax.device_put(0).block_until_ready()  # JAX lets go of finished copies at its next call
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < values.nbytes / 16 and peak < (8 << 20 if wait else 2 * values.nbytes)
    assert all(shard.data._npy_value is None for shard in fresh.addressable_shards)
    assert_same(bridge.open(tmp_path / "c")["w"].read(), values)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2", "complex64", "bool"])
def test_the_way_out_of_an_accelerator_keeps_every_bit(dtype):
    """The sources that an accelerator's arrays get, over arrays on the CPU."""
    values = random_bits((1100, 1024), dtype)
    blocks = [((0, 600), (0, 1024)), ((600, 1100), (0, 1024)), ((5, 605), (0, 1024)), ((7, 9), (1000, 1024))]
    for source in (Buffer(jax.device_put(values), dtype), DeviceTensor(tf.constant(values))):
        assert source.read().tobytes() == values.tobytes()
        for block, found in zip(blocks, source.scan(blocks), strict=True):
            assert found.tobytes() == values[regions.index(block)].tobytes()


@pytest.mark.parametrize("framework", ["jax", "tf"])
def test_a_save_takes_the_options_of_a_conversion(framework, tmp_path):
    values = {name: random_bits((256, 256), seed=seed) for seed, name in enumerate("abc")}
    save = getattr(bridge, framework).save
    state = jax.tree.map(jax.device_put if framework == "jax" else tf.Variable, values)
    calls = []
    report = save(tmp_path / "m.safetensors", state, progress=lambda *call: calls.append(call), wait=False).result()
    assert calls == sorted(calls) and len(calls) >= 3 and calls[-1] == (report.nbytes, report.nbytes)
    assert_same(load_file(tmp_path / "m.safetensors")["b"], values["b"])
    save(tmp_path / "shards/model.safetensors", state, max_shard_size="300kB")
    assert_same(load_file(tmp_path / "shards/model-00003-of-00003.safetensors")["c"], values["c"])
    save(tmp_path / "run.npz", state, step=1)
    save(tmp_path / "store.npz", state, to="orbax")
    assert (tmp_path / "run.npz/1/default").is_dir() and (tmp_path / "store.npz").is_dir()
    for options, error in [({"max_shard_size": "1MB"}, "is for safetensors"), ({"progress": 5}, "is a function")]:
        with pytest.raises(bridge.BridgeError, match=error):
            save(tmp_path / "refused", state, **options)


@pytest.fixture
def slow_disk(monkeypatch):
    write = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda *arguments: (time.sleep(0.05), write(*arguments))[1])


def test_a_read_waits_for_the_save_under_way(tmp_path, slow_disk):
    def restored(path):
        bridge.tf.restore(path, root := {"w": tf.Variable(np.int32(-1))})
        return root["w"].numpy()

    readers = [restored, lambda path: bridge.jax.load(path)["w"], lambda path: bridge.tf.load(path).w.numpy()]
    for step, read in enumerate(readers):
        bridge.jax.save(tmp_path / "run", {"w": np.int32(step)}, step=step, wait=False)
        assert read(tmp_path / "run") == step
    (tmp_path / "link").symlink_to("run")
    for saved, options, read in [("run", {"step": 7}, "link/7"), ("a/c", {"to": "tf"}, "a/c.index"), ("b/c", {}, "b")]:
        bridge.jax.save(tmp_path / saved, {"w": np.int32(7)}, wait=False, **options)
        assert bridge.open(tmp_path / read)["w"].read() == 7


def test_a_read_of_another_path_does_not_wait(tmp_path, monkeypatch):
    bridge.jax.save(tmp_path / "run1", {"w": 1})
    write, was_read = os.pwritev, threading.Event()
    monkeypatch.setattr(os, "pwritev", lambda *arguments: (was_read.wait(30), write(*arguments))[1])
    pending = bridge.jax.save(tmp_path / "run10", {"w": 2}, wait=False)
    assert bridge.jax.load(tmp_path / "run1") == {"w": 1} and not pending.done()
    was_read.set()
    assert pending.result().ok


def test_a_background_save_may_take_a_step_of_its_run_as_a_template(tmp_path):
    bridge.jax.save(tmp_path, {"w": np.int32(1)}, step=1, to="tf")
    assert bridge.jax.save(tmp_path, {"w": np.int32(2)}, step=2, like=tmp_path / "ckpt-1", wait=False).result(30).ok
    assert bridge.jax.load(tmp_path)["w"] == 2


@pytest.mark.parametrize("handler_waits", [True, False])
def test_a_signal_handler_saves_in_the_middle_of_a_save(handler_waits, tmp_path, monkeypatch):
    def handler(*_):
        bridge.jax.save(tmp_path, {"w": 2}, step=2, wait=handler_waits)
        seen.append(bridge.jax.load(tmp_path))

    write, signals, seen = os.pwritev, [signal.SIGUSR1], []
    monkeypatch.setattr(
        os, "pwritev", lambda *given: (signals and signal.raise_signal(signals.pop()), write(*given))[1]
    )
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.warns(bridge.BridgeWarning, match="step 1 is saved below step 2"):
            bridge.jax.save(tmp_path, {"w": 1}, step=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [{"w": 2}] and bridge.jax.load(tmp_path, step=1) == {"w": 1}


ENDINGS = """
import atexit, os, sys, threading, time
def save(name, **options):
    return bridge.jax.save(name, {"w": 1}, **{"wait": False} | options)
atexit.register(save, "registered before the import")
import bridge, bridge.jax
write, parent, is_writing = os.pwritev, os.getpid(), threading.Event()
os.pwritev = lambda *arguments: (is_writing.set(), time.sleep(0.1), write(*arguments))[2]

save("before the fork"), is_writing.wait()
if not (child := os.fork()):
    save("forked", wait=True)
    os._exit(0)
os.waitpid(child, 0)
atexit.register(save, "at exit")
thread = threading.Thread(target=save, args=["from a daemon"], daemon=True)
thread.start(), thread.join()
"""


def test_saves_at_the_edges_of_a_process_are_kept(tmp_path):
    run_python("-c", ENDINGS, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=120)
    names = ["at exit", "before the fork", "forked", "from a daemon", "registered before the import"]
    assert sorted(os.listdir(tmp_path)) == names
    assert all(bridge.jax.load(tmp_path / name) == {"w": 1} for name in names)


FAILING = """
import atexit
atexit.register(lambda: print("asked:", type(asked_at_exit.exception()).__name__))
import bridge
log = open("log", "w")
log.write("kept")
asked_at_exit = bridge.jax.save("log", {"w": 1}, wait=False)
"""


@pytest.mark.parametrize("unasked, status", [("", 0), ("bridge.jax.save('log/unasked', [1], wait=False)", 1)])
def test_a_failure_that_nobody_asked_about_fails_the_process(unasked, status, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", FAILING + unasked]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (status, "asked: DestinationError\n")
    assert done.stderr.count("bridge: the background save to") == status
    assert (tmp_path / "log").read_text() == "kept"


CHILDREN = """
import multiprocessing, bridge, bridge.jax
def child(path, asks, queue):
    pending = bridge.jax.save(path, {"w": 1}, wait=False)
    queue.put(asks and type(pending.exception()).__name__)
open("file", "w").close()
forking = multiprocessing.get_context("fork")
queue = forking.Queue()
for path, asks in [("file/c", False), ("file", True), ("c", False)]:
    process = forking.Process(target=child, args=(path, asks, queue))
    process.start(), process.join()
    print(process.exitcode, queue.get(timeout=10))
"""


def test_a_multiprocessing_child_fails_as_a_main_process_does(tmp_path):
    printed = run_python("-c", CHILDREN, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=120)
    assert printed.splitlines() == ["1 False", "0 DestinationError", "0 False"]
    assert bridge.jax.load(tmp_path / "c") == {"w": 1}


@pytest.mark.parametrize("to", ["orbax", "tf", "safetensors", "npz", "flax"])
def test_a_finished_save_holds_no_array(to, tmp_path):
    values = np.ones(1000)
    alive = weakref.ref(values)
    gc.disable()
    try:
        bridge.jax.save(tmp_path / "c", {"w": values}, to=to)
        del values
        assert alive() is None
    finally:
        gc.enable()
