"""Runs checkpoint-bridge beside its peers, in turns, and prints medians, ratios and peak memory. Needs Linux.

Run it on an idle machine. `scale` needs 45 GB of disk, and runs only when it is named.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from math import prod
from pathlib import Path

from benchmark_peers import kernels, model_shapes
from benchmark_timing import Command, Comparisons

import bridge

PEERS = [sys.executable, str(Path(__file__).with_name("benchmark_peers.py"))]
LAYERS = [sys.executable, str(Path(__file__).with_name("benchmark_layers.py"))]
HOSTS = [sys.executable, str(Path(__file__).with_name("benchmark_hosts.py"))]
KERAS = ["env", "KERAS_BACKEND=jax", sys.executable, str(Path(__file__).with_name("benchmark_keras.py"))]
BRIDGE = [sys.executable, "-m", "bridge"]
MODEL_BYTES = 4 * sum(map(prod, model_shapes().values()))


class Benchmark(Comparisons):
    def convert(self, source: Path, to: str, *options: object) -> Command:
        return [*BRIDGE, "convert", source, self.out, "--to", to, *options]

    def rules(self, name: str, rules: list[bridge.Rule]) -> list[object]:
        bridge.Rules(rules).save(self.folder / f"{name}.toml")
        return ["--rules", self.folder / f"{name}.toml"]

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

    def run_keras(self) -> None:
        file = self.made("keras", [*KERAS, "make", ...]).with_suffix(".keras")
        peers = {
            "bridge": self.convert(file, "orbax"),
            "load_model and Orbax": [*KERAS, "script_to_orbax", file, self.out],
            "copy": self.copy(file),
        }
        self.compare("1.4 GB, .keras to store", peers)
        store, out = self.stored(file), self.out.with_suffix(".keras")
        peers = {
            "bridge": [*BRIDGE, "convert", store, out, "--like", file],
            "Orbax and model.save": [*KERAS, "script_to_keras", store, file, out],
            "copy": self.copy(file),
        }
        self.compare("1.4 GB, store to .keras", peers)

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

    def with_and_without(self, title: str, source: Path, to: str, rules: list[object]) -> None:
        commands = {"bridge, plain": self.convert(source, to), "bridge, with rules": self.convert(source, to, *rules)}
        self.compare(title, commands, MODEL_BYTES)

    def run_transpose(self) -> None:
        rules = self.rules("transpose", [bridge.Rule(name, transpose=[1, 0]) for name in kernels()])
        self.with_and_without("1.4 GB, every kernel transposed, TF to store", self.tf, "orbax", rules)
        self.with_and_without("1.4 GB, every kernel transposed, store to TF", self.stored(self.tf), "tf", rules)
        orbax = self.made("tf-orbax", [*PEERS, "script_to_orbax", self.tf, ...])
        self.with_and_without("1.4 GB, every kernel transposed, Orbax (zstd) to TF", orbax, "tf", rules)

    def run_unstack(self) -> None:
        source = self.made("scanned", [*PEERS, "make", "scanned", ...])
        rules = self.rules("unstack", [bridge.Rule("layers_{name}", "layer{i}_{name}", unstack="i")])
        self.with_and_without("1.4 GB, 24 scanned layers unstacked, Orbax (zstd) to TF", source, "tf", rules)

    def run_budget(self) -> None:
        square, columns = (self.made(kind, [*PEERS, "make", kind, ...]) for kind in ("square", "columns"))
        rules, memory = self.rules("square", [bridge.Rule("w", transpose=[1, 0])]), ["--memory", "32MiB"]
        commands = {
            "bridge, plain": self.convert(square, "tf", *memory),
            "bridge, transposed": self.convert(square, "tf", *memory, *rules),
            "bridge, from 128 column shards": self.convert(columns, "tf", *memory),
        }
        self.compare("One tensor of 256 MiB to TF, with a budget of 32 MiB", commands, 256 << 20)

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

    def run_load_transposed(self) -> None:
        orbax = self.made("sharded-orbax", [*PEERS, "make", "orbax", ...])
        for title, source in (("the store", self.sharded_store), ("a TF checkpoint", self.tf), ("Orbax (zstd)", orbax)):
            commands = {
                "bridge, plain": [*PEERS, "load", "bridge", source, 4],
                "bridge, transposed": [*PEERS, "load_transposed", "bridge", source],
            }
            if source == orbax:
                commands["Orbax and jnp.transpose"] = [*PEERS, "load_transposed", "orbax", orbax]
            self.compare(f"bridge.jax.load of {title}, every kernel transposed", commands, MODEL_BYTES)

    def run_save(self) -> None:
        peers = {"bridge": "bridge", "Orbax": "orbax", "Orbax, uncompressed": "uncompressed"}
        self.compare("bridge.jax.save", {name: [*PEERS, "save", who, self.out] for name, who in peers.items()})

    def run_restore(self) -> None:
        peers = {"bridge": "bridge", "Checkpoint.restore": "tf"}
        self.compare("bridge.tf.restore", {name: [*PEERS, "restore", who, self.tf] for name, who in peers.items()})

    def run_migrate(self) -> None:
        peers = {"bridge": "bridge", "first calls": "eager", "first calls, JAX jitted": "jitted"}
        self.compare(
            "Tracing, pairing and checking ResNet50", {name: [*LAYERS, "resnet50", who] for name, who in peers.items()}
        )

    def run_whisper(self) -> None:
        commands = {"bridge": [*LAYERS, "whisper", "bridge"], "running both models": [*LAYERS, "whisper", "models"]}
        self.compare("Tracing, pairing and checking whisper-tiny", commands)

    def run_mutations(self) -> None:
        subprocess.run([sys.executable, Path(__file__).with_name("benchmark_mutations.py")], check=True)

    def run_layers(self) -> None:
        for title, how in (
            ("by dataflow, with the check and no probes", "real"),
            ("by dataflow, abstract", "abstract"),
            ("by names", "names"),
        ):
            self.compare(
                f"Pairing layers {title}", {f"bridge, {n:,}": [*LAYERS, "pair", how, n] for n in (1_000, 10_000)}
            )
        self.compare("Pairing layers by dataflow, with probes", {"bridge, 1,000": [*LAYERS, "pair", "probed", 1_000]})

    def run_patterns(self) -> None:
        for option in ("rules", "exclude", "source_only"):
            commands = {f"bridge, {n:,}": [*LAYERS, "patterns", option, n] for n in (1_000, 10_000)}
            self.compare(f"A pattern for each layer in {option}", commands)

    def run_hosts(self) -> None:
        commands = {}
        for name, rows in (("bridge, saved mesh", 4), ("bridge, transposed mesh", 2)):
            host = shlex.join(map(str, [*PEERS, "host", self.sharded_store, rows]))
            script = f"ip link set lo up; {host} 1 & {host} 0 && wait $!"
            commands[name] = ["unshare", "-rn", "sh", "-c", script]
        self.compare("Two hosts load the store: the one that reads more, against its half", commands, MODEL_BYTES // 2)

    def run_shares(self) -> None:
        subprocess.run([*HOSTS, "compare_shares", "4"], check=True)

    def run_buckets(self) -> None:
        subprocess.run([sys.executable, Path(__file__).with_name("buckets.py"), "--runs", str(self.runs)], check=True)


def main() -> None:
    rows = [name.removeprefix("run_") for name in vars(Benchmark) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="make the inputs here, and reuse them next time")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(folder, arguments.runs)
        for row in arguments.rows or [row for row in rows if row != "scale"]:
            getattr(benchmark, f"run_{row}")()


if __name__ == "__main__":
    main()
