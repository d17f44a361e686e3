"""Times work on MinIO through a slow link, beside s5cmd with 16 parts at once. Needs Linux, and `make .minio`.

It starts both servers in a network of its own, which has loopback only. Run it on an idle machine.
"""

import argparse
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import cached_property
from pathlib import Path

from benchmark_timing import Command, Comparisons, measure
from slow_link import SlowLink

ROOT = Path(__file__).resolve().parents[2]
WORK = [sys.executable, str(Path(__file__).with_name("bucket_work.py"))]
MINIO_PORT, LINK_PORT = 9000, 9001
KEY, SECRET = "benchmark", "benchmark-secret"
OURS = {"the store": "orbax", "TF": "tf", "safetensors": "safetensors"}
SOURCES = OURS | {"stock Orbax": "stock", ".keras": "keras"}
OUT = "s3://bucket/out"


def program(name: str) -> str:
    folders = [Path(sys.executable).parent, ROOT / ".minio/bin", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or sys.exit(f"{name} is not installed")


def s5cmd(*arguments: object, port: int = LINK_PORT) -> Command:
    return [program("s5cmd"), "--endpoint-url", f"http://127.0.0.1:{port}", *arguments]


def copy(source: object, destination: object) -> Command:
    return s5cmd("cp", "--concurrency", 16, "--part-size", 8, source, destination)


class BucketBenchmark(Comparisons):
    """Each row's first line is s5cmd on one file of the same bytes, so the ratios are to that."""

    first = "s5cmd"

    def __init__(self, folder: Path, runs: int, mib: int) -> None:
        super().__init__(folder, runs)
        self.mib = mib
        self.inputs: dict[str, str] = {}

    def clear(self) -> None:
        subprocess.run(list(map(str, s5cmd("rm", f"{OUT}/*", port=MINIO_PORT))), capture_output=True)
        super().clear()

    def stored(self, kind: str) -> str:
        """Made on the disk, and copied in past the link."""
        if kind not in self.inputs:
            name = {"keras": "c.keras", "shards": "c.safetensors"}.get(kind, "c")
            local = self.folder / kind
            local.mkdir()
            measure([*WORK, "make", kind, self.mib, local / name])
            measure(s5cmd("cp", f"{local}/", f"s3://bucket/{kind}/", port=MINIO_PORT))
            shutil.rmtree(local)
            self.inputs[kind] = f"s3://bucket/{kind}/{name}"
        return self.inputs[kind]

    @cached_property
    def local_file(self) -> Path:
        return self.made("file", [*WORK, "make", "safetensors", self.mib, ...])

    @property
    def download(self) -> Command:
        return copy(self.stored("safetensors"), self.out)

    def calls(self, title: str, function: str, *arguments: object) -> dict[str, Command]:
        return {f"{title}, {client}": [*WORK, function, client, self.mib, *arguments] for client in ("warm", "cold")}

    def run_load(self) -> None:
        commands = {"s5cmd": self.download}
        for title, kind in SOURCES.items():
            commands |= self.calls(title, "load", self.stored(kind))
        self.compare(f"bridge.jax.load of {self.mib} MiB from the bucket", commands)

    def run_convert(self) -> None:
        commands = {"s5cmd": self.download}
        for title, kind in SOURCES.items():
            commands[f"{title}, warm"] = [*WORK, "convert", "warm", self.mib, self.stored(kind), self.out]
            commands[f"{title}, the command"] = [sys.executable, "-m", "bridge", "convert", self.stored(kind), self.out]
        self.compare(f"Converting {self.mib} MiB from the bucket to a store on the disk", commands)

    def run_save(self) -> None:
        commands = {"s5cmd": copy(self.local_file, f"{OUT}/file")}
        for title, kind in OURS.items():
            commands |= self.calls(title, "save", kind, OUT)
        self.compare(f"bridge.jax.save of {self.mib} MiB to the bucket", commands)

    def run_between(self) -> None:
        both = [shlex.join(map(str, command)) for command in (self.download, copy(self.out, f"{OUT}/file"))]
        commands: dict[str, Command] = {"s5cmd, down and up": ["sh", "-c", " && ".join(both)]}
        for title, kind in OURS.items():
            commands[f"{title}, warm"] = [*WORK, "convert", "warm", self.mib, self.stored(kind), OUT]
        self.compare(f"Converting {self.mib} MiB from the bucket to a store in it", commands)

    def run_small(self) -> None:
        commands = {"s5cmd": copy(self.stored("small-safetensors"), self.out)}
        for title, kind in (OURS | {"npz": "npz", "msgpack": "flax"}).items():
            commands[f"{title}, warm"] = [*WORK, "convert", "warm", 0, self.stored(f"small-{kind}"), self.out]
        self.compare("Converting 1,000 tensors of 4 KB from the bucket", commands)

    def run_open(self) -> None:
        run = self.stored("run")
        commands = {
            "s5cmd ls": s5cmd("ls", f"{run}/"),
            "opening a run of 30 steps": [*WORK, "look", "open", run],
            "opening 25 shards": [*WORK, "look", "open", self.stored("shards")],
            "bridge.steps": [*WORK, "look", "steps", run],
            "a save with keep=": [*WORK, "look", "keep", run],
        }
        self.compare("Looking at a bucket", commands)


def start_servers(folder: Path) -> None:
    """They end with this process, which is the first of its namespace."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in list(os.environ):
        if name.startswith("AWS_") or "proxy" in name.lower():
            del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_REGION="us-east-1")
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{LINK_PORT}", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program("minio"), "server", "--quiet", f"--address=127.0.0.1:{MINIO_PORT}", str(folder / "minio")]
    minio = subprocess.Popen(command, env=os.environ | settings | {"HOME": str(folder)}, stdout=subprocess.DEVNULL)
    while not is_listening(MINIO_PORT):
        if minio.poll() is not None:
            sys.exit("MinIO did not start")
        time.sleep(0.1)
    threading.Thread(target=SlowLink(LINK_PORT, MINIO_PORT).serve_forever, daemon=True).start()
    measure(s5cmd("mb", "s3://bucket", port=MINIO_PORT))


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    rows = [name.removeprefix("run_") for name in vars(BucketBenchmark) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--mib", type=int, default=512, help="the size of the model")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    if arguments.inside is None:
        with tempfile.TemporaryDirectory() as folder:
            isolated = ["unshare", "-rnp", "--mount-proc", "--kill-child", sys.executable, *sys.argv]
            sys.exit(subprocess.run([*isolated, "--inside", folder]).returncode)
    start_servers(arguments.inside)
    benchmark = BucketBenchmark(arguments.inside, arguments.runs, arguments.mib)
    for row in arguments.rows or rows:
        getattr(benchmark, f"run_{row}")()


if __name__ == "__main__":
    main()
