"""Two real processes of each framework, in an isolated network."""

import itertools
import os
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import bridge
from bridge.core import regions
from tests.network import isolated, python_call
from tests.support import VALUE, assert_holds, assert_same, random_bits

VALUES = {"w": random_bits((2048, 2048)), "half": random_bits((8, 8), "float16"), "same": random_bits((512, 512))}
SPECS = {"w": ("x", "y"), "half": ("x", "y"), "same": (None, None)}

# One tensor is most of it. Each comes with the axes that it is sharded on.
UNEVEN = {
    "embedding": (random_bits((1500, 1024), seed=1), (None, None)),
    "columns": (random_bits((256, 1024), "bfloat16", seed=2), (None, "x")),
    "grid": (random_bits((512, 512), seed=3), ("x", "y")),
    "half": (random_bits((64, 256), "float16", seed=4), (None, "x")),  # TF cannot put slices of these together
    "bias": (random_bits((64,), seed=5), (None,)),
}
HALF_OF_UNEVEN = sum(values.nbytes for values, _ in UNEVEN.values()) / 2
RULES = bridge.Rules(
    [
        bridge.Rule("embedding", transpose=[1, 0]),
        bridge.Rule("grid", steps=[{"reshape": {"from": [512, 512], "to": [512, 8, 64]}}, {"transpose": [1, 0, 2]}]),
    ]
)
RULED = {name: values for name, (values, _) in UNEVEN.items()}
RULED |= {"embedding": RULED["embedding"].T, "grid": RULED["grid"].reshape(512, 8, 64).transpose(1, 0, 2)}
KERNEL, ROWS = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in [(8, 4), (4, 8)])


def io_bytes(field):
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())[field])


def start_jax(rank, rows):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    address = "127.0.0.1:7000"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(rows, -1), ("x", "y"))
    shardings = {name: jax.NamedSharding(mesh, jax.P(*spec)) for name, spec in SPECS.items()}
    return mesh, {n: jax.make_array_from_callback(v.shape, shardings[n], v.__getitem__) for n, v in VALUES.items()}


def start_dtensor(rank, rows):
    os.environ.update(
        DTENSOR_JOBS="127.0.0.1:7001,127.0.0.1:7002", DTENSOR_CLIENT_ID=str(rank), DTENSOR_JOB_NAME="worker"
    )
    from tensorflow.experimental import dtensor

    dtensor.initialize_accelerator_system("CPU", num_logical_cpu_devices=2)
    return dtensor, dtensor.create_distributed_mesh([("x", rows), ("y", 4 // rows)], device_type="CPU")


def assert_own_share(field, work):
    before = io_bytes(field)
    result = work()
    assert io_bytes(field) - before < VALUES["w"].nbytes / 2 + 1.5 * VALUES["same"].nbytes
    return result


def assert_even_saves(save, folder, framework, tree):
    """The count takes in all that the process writes, temporary files too."""
    for name, options in {
        "tf": {"to": "tf"},
        "ruled": {"rules": RULES},
        "served": {"rules": RULES, "like": f"{folder}/template"},
    }.items():
        before, calls = io_bytes("wchar"), []
        save(f"{folder}/uneven_{framework}_{name}", tree, progress=lambda *call: calls.append(call), **options)  # noqa: B023
        assert 0.75 < (io_bytes("wchar") - before) / HALF_OF_UNEVEN < 1.25, name
        assert calls[-1][0] == calls[-1][1] > 0.75 * HALF_OF_UNEVEN


def jax_saves(folder, rank):
    import jax

    mesh, tree = start_jax(int(rank), 2)
    uneven = {
        name: jax.make_array_from_callback(values.shape, jax.NamedSharding(mesh, jax.P(*spec)), values.__getitem__)
        for name, (values, spec) in UNEVEN.items()
    }
    assert_even_saves(bridge.jax.save, folder, "jax", uneven)
    bridge.jax.save(f"{folder}/shards/model.safetensors", uneven, max_shard_size="1MB")
    assert assert_own_share("wchar", lambda: bridge.jax.save(f"{folder}/jax", tree)).tensors == 3
    bridge.jax.save(f"{folder}/jax_tf", tree, to="tf")
    bridge.jax.save(f"{folder}/jax.safetensors", tree)
    bridge.jax.save(f"{folder}/jax_ruled", tree, rules=bridge.Rules([bridge.Rule("w", transpose=[1, 0])]))
    for step in range(3):
        pending = bridge.jax.save(f"{folder}/run", tree | {"step": step}, step=step, keep=1, wait=False)
    pending.result()
    with pytest.raises(bridge.DestinationError, match="exists"):
        bridge.jax.save(f"{folder}/jax", tree)
    with pytest.raises(bridge.BridgeError, match="disagree.*rank"):
        bridge.jax.save(f"{folder}/failed", tree | {"rank": int(rank)})
    with pytest.raises(bridge.BridgeError, match="cannot be saved"):
        bridge.jax.save(f"{folder}/failed", tree | {"bad": object() if rank == "1" else 0})


def dtensor_restores_and_saves(folder, rank):
    import tensorflow as tf

    dtensor, mesh = start_dtensor(int(rank), 4)
    layouts = {name: dtensor.Layout([axis or dtensor.UNSHARDED for axis in spec], mesh) for name, spec in SPECS.items()}
    root = {
        n: dtensor.DVariable(dtensor.call_with_layout(tf.zeros, layouts[n], v.shape, v.dtype))
        for n, v in VALUES.items()
    }
    bridge.open(f"{folder}/jax"), bridge.tf.restore  # so that imports do not count as reading
    assert_own_share("rchar", lambda: bridge.tf.restore(f"{folder}/jax", root))
    for variables in (root, bridge.tf.load(f"{folder}/jax_tf", mesh=mesh)):
        for name, values in VALUES.items():
            places = bridge.tf.from_dtensor(layouts[name]).regions(values.shape)[2 * int(rank) :]
            for part, place in zip(dtensor.unpack(variables[name].read_value()), places):
                assert_same(part.numpy(), values[regions.index(place)])
    assert_own_share("wchar", lambda: bridge.tf.save(f"{folder}/dtensor", root))
    bridge.tf.save(f"{folder}/dtensor_tf", root, to="tf")
    uneven = bridge.tf.load(f"{folder}/uneven_jax_tf", mesh=mesh)
    assert_even_saves(bridge.tf.save, folder, "dtensor", {name: getattr(uneven, name) for name in UNEVEN})
    kernel = bridge.tf.load({"w": KERNEL}, mesh=mesh, layouts=[("w", ["x"])]).w
    rows = bridge.tf.load({"x": ROWS}, mesh=mesh, layouts=[("x", ["x"])]).x.read_value()
    assert_checked_whole(bridge.tf.trace({"w": kernel}, rows, call=lambda x: tf.matmul(x, kernel)))
    dtensor.barrier(mesh)


def assert_checked_whole(old):
    """`old` multiplies by `KERNEL`, of which this process holds half."""
    assert "1 layer" in repr(old)
    like = {"kernel": np.zeros((4, 8), "f4")}
    new = bridge.jax.trace(like, ROWS, call=lambda weights, x: x @ weights["kernel"].T)
    rules = bridge.suggest(old, like=new)
    assert rules.check.ok and not rules.undecided
    rectified = bridge.jax.trace(like, ROWS, call=lambda weights, x: (x @ weights["kernel"].T).clip(0))
    assert not bridge.check(old, rectified, rules=rules).ok


def jax_loads(folder, rank):
    import jax

    mesh, _ = start_jax(int(rank), 1)
    by_rows = jax.NamedSharding(mesh, jax.P("y"))
    kernel, rows = (jax.make_array_from_callback(v.shape, by_rows, v.__getitem__) for v in (KERNEL, ROWS))
    assert_checked_whole(bridge.jax.trace({"w": kernel}, rows, call=lambda weights, x: x @ weights["w"]))
    for path, spec in itertools.product(("by_one", "uneven_jax_tf", "uneven_dtensor_tf"), (["y"], [None, "y"])):
        wanted = {name: UNEVEN[name][0] for name in ("embedding", "columns", "grid")}
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        like = {name: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for name, v in wanted.items()}
        load = partial(bridge.jax.load, f"{folder}/{path}", like=like, include=list(wanted))
        load()  # so that imports do not count as reading
        before, loaded = io_bytes("rchar"), load()
        assert io_bytes("rchar") - before < 1.25 * sum(values.nbytes for values in wanted.values()) / 2, (path, spec)
        for name, values in wanted.items():
            for shard in loaded[name].addressable_shards:
                assert_same(shard.data, values[shard.index])
    bridge.open(f"{folder}/dtensor"), bridge.jax.load
    tree = assert_own_share("rchar", lambda: bridge.jax.load(f"{folder}/dtensor", mesh=mesh))
    for name, values in VALUES.items():
        assert len(tree[name].addressable_shards) == 2
        for shard in tree[name].addressable_shards:
            assert_same(shard.data, values[shard.index])


def run_pair(function, folder, before=()):
    processes = [subprocess.Popen([*before, *python_call(function, folder, rank)]) for rank in range(2)]
    return [process.wait(200) for process in processes]


def scenario_there_and_back(folder):
    for function in (jax_saves, dtensor_restores_and_saves, jax_loads):
        assert run_pair(function, folder) == [0, 0], function


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    from tests.frameworks import tf

    folder, template = tmp_path_factory.mktemp("pairs"), tf.Module()
    for name, values in RULED.items():
        setattr(template, name, tf.Variable(np.zeros_like(values)))
    tf.saved_model.save(template, str(folder / "template"))
    bridge.convert({name: values for name, (values, _) in UNEVEN.items()}, folder / "by_one", to="tf")
    isolated(scenario_there_and_back, folder, timeout=600)
    return folder


@pytest.mark.parametrize("framework", ["jax", "dtensor"])
def test_stock_readers_restore_what_hosts_wrote_in_equal_shares(framework, written):
    from tests.frameworks import orbax_restore, tf

    prefix = str(written / f"uneven_{framework}_tf")
    variables = {name: tf.Variable(np.zeros_like(values)) for name, (values, _) in UNEVEN.items()}
    tf.train.Checkpoint(**variables).read(prefix).assert_consumed()
    served = tf.saved_model.load(str(written / f"uneven_{framework}_served"))
    ruled = orbax_restore(written / f"uneven_{framework}_ruled")
    for name, (values, _) in UNEVEN.items():
        assert_same(variables[name].numpy(), values)
        assert_same(tf.train.load_variable(prefix, name + VALUE), values)
        assert_same(getattr(served, name).numpy(), RULED[name])
        assert_same(ruled[name], RULED[name])


def test_hosts_write_safetensors_in_shards(written):
    files = list((written / "shards").glob("*.safetensors"))
    assert len(files) > 2
    (embedding,) = [file for file in files if file.stat().st_size > UNEVEN["embedding"][0].nbytes]
    assert_same(load_file(embedding)["embedding"], UNEVEN["embedding"][0])
    assert_holds(bridge.open(written / "shards"), {name: values for name, (values, _) in UNEVEN.items()})


def test_jax_to_dtensor_and_back(written):
    from tests.frameworks import orbax_restore, tf_values

    for name, values in VALUES.items():
        for framework in ("jax", "dtensor"):
            assert_same(orbax_restore(written / framework)[name], values)
            assert_same(tf_values(written / f"{framework}_tf")[name + VALUE], values)
    assert_same(load_file(written / "jax.safetensors")["w"], VALUES["w"])
    assert_same(orbax_restore(written / "jax_ruled")["w"], VALUES["w"].T)
    for framework in ("jax", "dtensor"):
        on_one = bridge.jax.load(written / framework, mesh=bridge.Mesh({"x": 1, "y": 1}))
        assert_same(on_one["w"], VALUES["w"])
    stored = sum(file.stat().st_size for file in (written / "jax").rglob("*") if file.is_file())
    assert stored < 1.01 * sum(values.nbytes for values in VALUES.values())
    assert os.listdir(written / "run") == ["2"]
    assert not [name for name in os.listdir(written) if "tmp" in name or "failed" in name]


def breaks_mid_save(folder, rank):
    """Process 1 is first slow, then out of space, then dead, each time as it writes its shards."""
    if "dtensor" in folder:
        dtensor, mesh = start_dtensor(int(rank), 2)
        import tensorflow as tf

        save, tree = (
            bridge.tf.save,
            {"w": dtensor.DVariable(dtensor.call_with_layout(tf.ones, dtensor.Layout(["x"], mesh), [8]))},
        )
    else:
        save, tree = bridge.jax.save, start_jax(int(rank), 2)[1]
    write = os.pwritev

    def before_each_write(action):
        if rank == "1":
            os.pwritev = lambda *arguments: (action(), write(*arguments))[1]

    def fill_disk():
        raise OSError(28, "No space left on device")

    save(f"{folder}/first", tree)
    delays = [5]
    before_each_write(lambda: time.sleep(delays.pop() if delays else 0))
    save(f"{folder}/slow", tree, timeout=3)
    before_each_write(fill_disk)
    with pytest.raises(bridge.StorageError, match="No space left"):
        save(f"{folder}/failed", tree)
    before_each_write(lambda: os.kill(os.getpid(), 9))
    start = time.monotonic()
    with pytest.raises(bridge.BridgeError, match="process 1 was not heard from"):
        save(f"{folder}/failed", tree, timeout=3)
    assert time.monotonic() - start < 30
    os._exit(0)  # the runtime's own shutdown would wait for the dead


def scenario_breaking(folder):
    assert run_pair(breaks_mid_save, folder) == [0, -9]


@pytest.mark.parametrize("framework", ["jax", "dtensor"])
def test_a_process_that_is_slow_fails_or_dies(framework, tmp_path_factory):
    folder = tmp_path_factory.mktemp(framework)
    isolated(scenario_breaking, folder)
    assert sorted(os.listdir(folder)) == ["first", "slow"]
