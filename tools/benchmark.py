"""Runs checkpoint-bridge beside its peers, in turns, and prints medians, ratios and peak memory. Needs Linux.

Run it on an idle machine. `scale` needs 45 GB of disk, and runs only when it is named.
"""

import argparse
import compileall
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import cached_property
from math import prod
from pathlib import Path

from benchmark_peers import model_shapes

import bridge

PEERS = [sys.executable, str(Path(__file__).with_name("benchmark_peers.py"))]
BRIDGE = [sys.executable, "-m", "bridge"]
MODEL_BYTES = 4 * sum(map(prod, model_shapes().values()))
Command = Sequence[object]


def measure(command: Command) -> dict[str, float]:
    """The whole process, unless it reports on a part of itself."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        whole = {"seconds": time.perf_counter() - start, "peak": usage.ru_maxrss * 1024}
        out.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
        reports = [json.loads(line) for line in out if line.startswith('{"seconds"')]
    return max(reports, key=lambda report: report["read"]) if reports else whole


class Benchmark:
    def __init__(self, folder: Path, runs: int) -> None:
        self.folder, self.runs, self.out = folder, runs, folder / "out/result"

    def compare(self, title: str, commands: dict[str, Command], needed_bytes: int = 0) -> None:
        """The first command is ours. A first, untimed run of it warms the page cache."""
        samples: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
        for name in [next(iter(commands)), *list(commands) * self.runs]:
            shutil.rmtree(self.out.parent, ignore_errors=True)
            self.out.parent.mkdir()
            os.sync()
            samples[name].append(measure(commands[name]))
        shutil.rmtree(self.out.parent)
        print(f"\n{title}")
        ours = 0.0
        for name, runs in samples.items():
            times = [run["seconds"] for run in runs[-self.runs :]]
            median = statistics.median(times)
            ours = ours or median
            line = f"  {name:<26}{median:7.2f} s ({min(times):.2f} to {max(times):.2f}){median / ours:7.2f}x ours"
            line += f"{max(run['peak'] for run in runs) / 2**20:8.0f} MiB"
            read = f"   {runs[-1]['read'] / needed_bytes:.2f} bytes read per byte needed" if needed_bytes else ""
            print(line + (read if name.startswith("bridge") else ""), flush=True)

    def made(self, name: str, command: Command) -> Path:
        path = self.folder / name / "input"
        if not path.parent.exists():
            path.parent.mkdir()
            measure([path if part is ... else part for part in command])
        return path

    def convert(self, source: Path, to: str) -> Command:
        return [*BRIDGE, "convert", source, self.out, "--to", to]

    def copy(self, source: Path) -> Command:
        return ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', source.parent, self.out]

    def stored(self, source: Path) -> Path:
        return self.made(f"{source.parent.name}-store", [*BRIDGE, "convert", source, ...])

    @cached_property
    def tf(self) -> Path:
        return self.made("tf", [*PEERS, "make", "tf", ...])

    @cached_property
    def sharded_store(self) -> Path:
        return self.made("sharded", [*PEERS, "make", "bridge", ...])

    def both_ways(self, title: str, source: Path) -> None:
        orbax = self.made(f"{source.parent.name}-orbax", [*PEERS, "script_to_orbax", source, ...])
        script, copy = [*PEERS, "script_to_orbax", source, self.out], self.copy(source)
        self.compare(f"{title}, TF to store", {"bridge": self.convert(source, "orbax"), "script": script, "copy": copy})
        peers = {
            "bridge": self.convert(orbax, "tf"),
            "script": [*PEERS, "script_to_tf", orbax, self.out],
            "copy": copy,
            "bridge, from the store": self.convert(self.stored(source), "tf"),
        }
        self.compare(f"{title}, Orbax (zstd) to TF", peers)

    def run_convert(self) -> None:
        self.both_ways("1.4 GB", self.tf)

    def run_small(self) -> None:
        self.both_ways("10,000 tensors of 4 KB", self.made("small", [*PEERS, "make", 10_000, ...]))

    def run_many(self) -> None:
        sources = {f"bridge, {n:,}": self.made(f"many{n}", [*PEERS, "make", n, ...]) for n in (10_000, 100_000)}
        self.compare("Tensor count, TF to store", {name: self.convert(s, "orbax") for name, s in sources.items()})
        self.compare("Tensor count, store to TF", {n: self.convert(self.stored(s), "tf") for n, s in sources.items()})

    def run_scale(self) -> None:
        for title, kind in (("1.4 GB", "tf"), ("One tensor of 4.5 GiB", "huge"), ("14 GB", "tenfold")):
            source = self.made(kind, [*PEERS, "make", kind, ...])
            self.compare(f"{title}, TF to store", {"bridge": self.convert(source, "orbax"), "copy": self.copy(source)})
            store = self.stored(source)
            if kind != "tf":
                shutil.rmtree(source.parent)
            self.compare(f"{title}, store to TF", {"bridge": self.convert(store, "tf"), "copy": self.copy(store)})
            shutil.rmtree(store.parent)

    def run_ls(self) -> None:
        peers = {"bridge": [*BRIDGE, "ls", self.tf], "tf.train.list_variables": [*PEERS, "list_variables", self.tf]}
        self.compare("Listing 241 tensors", peers)

    def run_load(self) -> None:
        orbax = self.made("sharded-orbax", [*PEERS, "make", "orbax", ...])
        for title, rows in (("the saved mesh", 4), ("a transposed mesh", 2)):
            peers = {"bridge": ["bridge", self.sharded_store], "Orbax": ["orbax", orbax]}
            commands = {name: [*PEERS, "load", *arguments, rows] for name, arguments in peers.items()}
            self.compare(f"bridge.jax.load of the store onto {title}", commands, MODEL_BYTES)
        file = self.made("safetensors", [*BRIDGE, "convert", self.tf, ..., "--to", "safetensors"])
        peers = {"bridge": ["bridge", self.tf], "TF's reader": ["tf", self.tf], "safetensors": ["safetensors", file]}
        commands = {name: [*PEERS, "load", *arguments, 4] for name, arguments in peers.items()}
        self.compare(f"bridge.jax.load of a TF checkpoint of {MODEL_BYTES / 2**20:.0f} MiB", commands, MODEL_BYTES)

    def run_save(self) -> None:
        peers = {"bridge": "bridge", "Orbax": "orbax", "Orbax, uncompressed": "uncompressed"}
        self.compare("bridge.jax.save", {name: [*PEERS, "save", who, self.out] for name, who in peers.items()})

    def run_restore(self) -> None:
        peers = {"bridge": "bridge", "Checkpoint.restore": "tf"}
        self.compare("bridge.tf.restore", {name: [*PEERS, "restore", who, self.tf] for name, who in peers.items()})

    def run_migrate(self) -> None:
        peers = {"bridge": "bridge", "first calls": "eager", "first calls, JAX jitted": "jitted"}
        self.compare(
            "Tracing, pairing and checking ResNet50", {name: [*PEERS, "resnet50", who] for name, who in peers.items()}
        )

    def run_layers(self) -> None:
        for title, how in (
            ("by dataflow, with the check", "real"),
            ("by dataflow, abstract", "abstract"),
            ("by names", "names"),
        ):
            self.compare(
                f"Pairing layers {title}", {f"bridge, {n:,}": [*PEERS, "pair", how, n] for n in (1_000, 10_000)}
            )

    def run_hosts(self) -> None:
        commands = {}
        for name, rows in (("bridge, saved mesh", 4), ("bridge, transposed mesh", 2)):
            host = shlex.join(map(str, [*PEERS, "host", self.sharded_store, rows]))
            script = f"ip link set lo up; {host} 1 & {host} 0 && wait $!"
            commands[name] = ["unshare", "-rn", "sh", "-c", script]
        self.compare("Two hosts load the store: the one that reads more, against its half", commands, MODEL_BYTES // 2)


def main() -> None:
    rows = [name.removeprefix("run_") for name in vars(Benchmark) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the inputs here, and reuse them next time")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    compileall.compile_dir(bridge.__path__[0], quiet=1)  # as an installed package is
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(folder, arguments.runs)
        for row in arguments.rows or [row for row in rows if row != "scale"]:
            getattr(benchmark, f"run_{row}")()


if __name__ == "__main__":
    main()
