"""How evenly several processes share a save, and how much each reads of a TF bundle. It counts bytes, not seconds.

Each figure is the most that any process wrote or read, temporary files and metadata included, over its share: the
model's size divided by the number of hosts. It needs `unshare`, since the processes run in a network of their own.
"""

import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmark_timing import _status, measure, run_named

import bridge
from bridge.core import regions

WIDTH, VOCABULARY, LAYERS = 768, 24_576, 2
ROWS, COLUMNS, REPLICATED = ("x", None), (None, "x"), (None, None)
RULES = bridge.Rules([bridge.Rule("embedding", transpose=[1, 0]), bridge.Rule("up{n}", transpose=[1, 0])])


def model(dtype: str = "float32") -> dict[str, np.ndarray]:
    """The embedding is two thirds of it."""
    shapes = {"embedding": (VOCABULARY, WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"up{layer}": (WIDTH, 4 * WIDTH), f"down{layer}": (4 * WIDTH, WIDTH)}
    return {name: np.ones(shape, dtype) for name, shape in shapes.items()}


def mixed(name: str) -> tuple[str | None, ...]:
    return {"e": REPLICATED, "u": COLUMNS, "d": ROWS}[name[0]]


class Jax:
    def __init__(self, rank: int, hosts: int) -> None:
        import jax

        address = "127.0.0.1:7357"
        jax.distributed.initialize(
            address, hosts, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        self.jax, self.mesh, self.save = jax, jax.sharding.Mesh(np.array(jax.devices()), ("x",)), bridge.jax.save

    def placed(self, values: np.ndarray, spec: tuple[str | None, ...]) -> Any:
        sharding = self.jax.NamedSharding(self.mesh, self.jax.sharding.PartitionSpec(*spec))
        return self.jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    def load(self, path: str, state: Any) -> None:
        bridge.jax.load(path, like=state)

    def finish(self) -> None:
        self.jax.distributed.shutdown()


class DTensor:
    def __init__(self, rank: int, hosts: int) -> None:
        jobs = ",".join(f"127.0.0.1:{7357 + n}" for n in range(hosts))
        os.environ.update(DTENSOR_JOBS=jobs, DTENSOR_CLIENT_ID=str(rank), DTENSOR_JOB_NAME="worker")
        from tensorflow.experimental import dtensor

        dtensor.initialize_accelerator_system("CPU")
        self.dtensor, self.rank, self.save, self.load = dtensor, rank, bridge.tf.save, bridge.tf.restore
        self.mesh = dtensor.create_distributed_mesh([("x", hosts)], device_type="CPU")

    def placed(self, values: np.ndarray, spec: tuple[str | None, ...]) -> Any:
        layout = self.dtensor.Layout([axis or self.dtensor.UNSHARDED for axis in spec], self.mesh)
        region = bridge.tf.from_dtensor(layout).regions(values.shape)[self.rank]
        return self.dtensor.DVariable(self.dtensor.pack([values[regions.index(region)]], layout))

    def finish(self) -> None:
        self.dtensor.barrier(self.mesh)


def host(framework: str, folder: str, hosts: str, rank: str) -> None:
    """Leaves this process's figures in a file."""
    own = Jax(int(rank), int(hosts)) if framework == "jax" else DTensor(int(rank), int(hosts))
    figures = {}

    def state(spec_of: Callable[[str], Any], dtype: str = "float32") -> dict[str, Any]:
        return {name: own.placed(values, spec_of(name)) for name, values in model(dtype).items()}

    def count(title: str, field: str, work: Callable[[], Any], dtype: str = "float32") -> None:
        before = _status(field, "self/io")
        work()
        share = sum(values.nbytes for values in model(dtype).values()) / int(hosts)
        figures[title] = (_status(field, "self/io") - before) / share

    def saves(title: str, name: str, tree: Any, dtype: str = "float32", **options: Any) -> None:
        count(f"Writes {title}", "wchar", partial(own.save, f"{folder}/{framework}/{name}", tree, **options), dtype)

    by_rows, by_columns, uneven = state(lambda _: ROWS), state(lambda _: COLUMNS), state(mixed)
    saves('to="tf", sharded by rows', "rows", by_rows, to="tf")
    saves('to="tf", sharded by columns', "columns", by_columns, to="tf")
    saves('to="tf", the embedding replicated', "mixed", uneven, to="tf")
    saves("the same, to the store", "store", uneven)
    saves("the same, to the store through rules", "ruled", uneven, rules=RULES)
    saves("the same, through rules and a TF template", "filled", uneven, rules=RULES, like=f"{folder}/template")
    saves('to="tf" in float16, which TF cannot slice', "half", state(mixed, "float16"), "float16", to="tf")
    own.load(f"{folder}/one", by_rows)  # so that imports do not count as reading
    for writer, path in (("one process", "one"), ("hosts by rows", f"{framework}/rows")):
        for way, target in (("rows", by_rows), ("columns", by_columns)):
            count(f"Reads its {way} of a bundle from {writer}", "rchar", partial(own.load, f"{folder}/{path}", target))
    Path(folder, f"{framework}-{rank}.json").write_text(json.dumps(figures))
    own.finish()


def compare_shares(count: str) -> None:
    hosts = int(count)
    with tempfile.TemporaryDirectory() as folder:
        bridge.convert(model(), f"{folder}/one", to="tf")
        bridge.convert(model(), f"{folder}/template", to="tf", rules=RULES)
        for framework in ("jax", "dtensor"):
            command = shlex.join([sys.executable, __file__, "host", framework, folder, str(hosts)])
            others = "".join(f"{command} {rank} & " for rank in range(1, hosts))
            script = f"ip link set lo up; {others}{command} 0 && wait"
            measure(["unshare", "-rnp", "--mount-proc", "--kill-child", "sh", "-c", script])
            everyones = [json.loads(Path(folder, f"{framework}-{rank}.json").read_text()) for rank in range(hosts)]
            print(f"\n{hosts} hosts of {framework}: the busiest, against its share")
            for title in everyones[0]:
                print(f"  {title:<58}{max(figures[title] for figures in everyones):5.2f}x", flush=True)


if __name__ == "__main__":
    run_named(globals())
