import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bridge
from tests.hosts.test_hosts import io_bytes
from tests.network import isolated, serve
from tests.support import random_bits, write


def large_source(folder):
    return write(Path(folder, "source"), {f"w{n}": random_bits((1 << 23,), seed=n) for n in range(12)}, "tf")


def test_workers_move_the_bytes(tmp_path):
    from tests.frameworks import tf_values

    source, rules = large_source(tmp_path), bridge.Rules([bridge.Rule("w0", flip=[0])])
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        for to in ("orbax", "tf", "safetensors"):
            before = io_bytes("rchar") + io_bytes("wchar")
            bridge.convert(source, tmp_path / to, to=to, rules=rules, executor=executor)
            assert io_bytes("rchar") + io_bytes("wchar") - before < 4 << 20
            assert bridge.diff(source, tmp_path / to, rules=rules).equal
        bridge.convert(tmp_path / "orbax", tmp_path / "back", to="tf", rules=rules, executor=executor)
        assert bridge.diff(source, tmp_path / "back").equal and len(tf_values(tmp_path / "back")) == 13
        executor.submit(os._exit, 1).exception()
        with pytest.raises(bridge.BridgeError, match="nothing was committed"):
            bridge.convert(source, tmp_path / "failed", executor=executor)
    assert not list(tmp_path.glob("failed*"))


def scenario_dask(folder):
    import distributed

    address, dask = "tcp://127.0.0.1:8786", [sys.executable, "-m", "dask"]
    serve(8786, *dask, "scheduler", "--host", "127.0.0.1", "--no-dashboard")
    worker = [*dask, "worker", address, "--no-nanny", "--nthreads", "2", "--host", "127.0.0.1", "--no-dashboard"]
    workers = [subprocess.Popen(worker) for _ in range(3)]
    source = large_source(folder)
    with distributed.Client(address) as client:
        client.wait_for_workers(3)
        for to in ("orbax", "tf"):
            victims = [workers.pop()]
            bridge.convert(
                source,
                f"{folder}/{to}",
                to=to,
                executor=client.get_executor(),
                progress=lambda *_, v=victims: v and v.pop().kill(),
            )
            assert not victims and bridge.diff(source, f"{folder}/{to}").equal
    subprocess.run(
        [sys.executable, "-m", "bridge", "convert", source, f"{folder}/cli", "--scheduler", address], check=True
    )
    assert bridge.diff(source, f"{folder}/cli").equal


def test_dask_with_workers_killed_mid_run(tmp_path):
    from tests.frameworks import orbax_restore

    isolated(scenario_dask, tmp_path)
    assert np.array_equal(orbax_restore(tmp_path / "orbax")["w11"].view("u4"), random_bits((1 << 23,), "u4", seed=11))
