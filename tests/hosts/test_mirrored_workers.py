"""Two real workers of a MultiWorkerMirroredStrategy, in an isolated network."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import bridge
from tests.hosts.test_hosts import run_pair
from tests.network import isolated
from tests.support import VALUE


def worker_saves(folder, rank):
    rank, cluster = int(rank), {"chief": ["127.0.0.1:7001"], "worker": ["127.0.0.1:7002"]}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": list(cluster)[rank], "index": 0}})
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        seen = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
        )
        weights = {"w": tf.Variable([0.0, 0.0])}
    root = weights | {"seen": seen}

    def train():
        strategy.run(lambda: seen.assign_add(1.0 + rank))
        weights["w"].assign_add([strategy.reduce("MEAN", strategy.run(lambda: tf.constant(1.0)), None)] * 2)

    for step in (1, 2, 3):
        train()
        assert bridge.tf.save(f"{folder}/run", root, step=step, to="tf", keep=2).tensors == 2
        assert bridge.open(f"{folder}/run", step=step)["w"].read().tolist() == [step, step]
        pending = bridge.tf.save(f"{folder}/latest", root, overwrite=True, wait=False)
    assert pending.result().tensors == 2
    with pytest.raises(bridge.DestinationError, match="exists"):
        bridge.tf.save(f"{folder}/latest", root)
    bridge.tf.save(f"{folder}/each {rank}", root)
    for alone in (0, 1):
        if rank == alone:
            bridge.tf.save(f"{folder}/alone", weights, step=4 + alone, timeout=5)
        train()
    Path(folder, f"disk {rank}").mkdir()
    subprocess.run(["mount", "--bind", f"disk {rank}", "own"], cwd=folder, check=True)  # as if on two machines
    train()
    bridge.tf.save(f"{folder}/own/model", root)
    bridge.tf.restore(f"{folder}/run", root)
    assert weights["w"].numpy().tolist() == [3, 3] and seen.numpy() == 9
    train()  # so that neither leaves early


def scenario_two_workers(folder):
    Path(folder, "own").mkdir()
    assert run_pair(worker_saves, folder, before=["unshare", "-m"]) == [0, 0]


def test_any_or_all_of_the_workers_may_save(tmp_path):
    from tests.frameworks import orbax_restore, tf_values

    isolated(scenario_two_workers, tmp_path)
    assert bridge.steps(tmp_path / "run") == [2, 3] and bridge.steps(tmp_path / "alone") == [4, 5]
    assert tf_values(tmp_path / "run/ckpt-3")["seen" + VALUE] == 9
    for name, step in {"latest": 3, "each 0": 3, "each 1": 3, "disk 0/model": 6, "disk 1/model": 6}.items():
        assert orbax_restore(tmp_path / name)["w"].tolist() == [step, step]
