"""Times work on MinIO through a slow link, beside s5cmd with 16 parts at once. Needs Linux, and `make .minio`.

It starts both servers in a network of its own, which has loopback only. Run it on an idle machine.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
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
CONVERT = [sys.executable, "-m", "bridge", "convert"]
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


def seconds_to_stop(command: Command, after: float) -> float:
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    time.sleep(after)
    start = time.perf_counter()
    process.send_signal(signal.SIGINT)
    if process.wait() == 0:
        sys.exit("the command ended before it was interrupted. Give a larger --mib")
    return time.perf_counter() - start


class BucketBenchmark(Comparisons):
    """Each row's first line is s5cmd on one file of the same bytes, so the ratios are to that."""

    first = "s5cmd"

    def __init__(self, folder: Path, runs: int, mib: int, only: str) -> None:
        super().__init__(folder, runs)
        self.mib = mib
        self.only = only

    def clear(self) -> None:
        subprocess.run(list(map(str, s5cmd("rm", f"{OUT}/*", port=MINIO_PORT))), capture_output=True)
        super().clear()

    def stored(self, kind: str, mib: int = 0) -> str:
        """Made on the disk, and copied in past the link."""
        mib = mib or self.mib
        name = {"keras": "c.keras", "small-keras": "c.keras", "shards": "c.safetensors"}.get(kind, "c")
        local = self.folder / f"{kind}-{mib}"
        done = self.folder / f"{local.name}.done"
        if not done.exists():
            shutil.rmtree(local, ignore_errors=True)
            local.mkdir()
            measure([*WORK, "make", kind, mib, local / name])
            measure(s5cmd("cp", f"{local}/", f"s3://bucket/{local.name}/", port=MINIO_PORT))
            shutil.rmtree(local)
            done.touch()
        return f"s3://bucket/{local.name}/{name}"

    @cached_property
    def local_file(self) -> Path:
        return self.made("file", [*WORK, "make", "safetensors", self.mib, ...])

    @property
    def download(self) -> Command:
        return copy(self.stored("safetensors"), self.out)

    def calls(self, title: str, function: str, *arguments: object) -> dict[str, Command]:
        return {f"{title}, {client}": [*WORK, function, client, self.mib, *arguments] for client in ("warm", "cold")}

    def compare(self, title: str, commands: dict[str, Command], needed_bytes: int = 0) -> None:
        first = next(iter(commands))
        chosen = {name: command for name, command in commands.items() if name == first or re.search(self.only, name)}
        super().compare(title, chosen, needed_bytes)

    def run_load(self) -> None:
        commands = {"s5cmd": self.download}
        for title, kind in SOURCES.items():
            commands |= self.calls(title, "load", self.stored(kind))
        self.compare(f"bridge.jax.load of {self.mib} MiB from the bucket", commands)

    def run_convert(self) -> None:
        durable = ["sh", "-c", f"{shlex.join(map(str, self.download))} && sync {self.out}"]
        commands: dict[str, Command] = {"s5cmd": self.download, "s5cmd and sync": durable}
        for title, kind in SOURCES.items():
            commands[f"{title}, warm"] = [*WORK, "convert", "warm", self.mib, self.stored(kind), self.out]
            commands[f"{title}, the command"] = [*CONVERT, self.stored(kind), self.out]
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
        for title, kind in (SOURCES | {"npz": "npz", "msgpack": "flax"}).items():
            commands[f"{title}, warm"] = [*WORK, "convert", "warm", 0, self.stored(f"small-{kind}"), self.out]
        self.compare("Converting 1,000 tensors of 4 KB from the bucket", commands)

    def run_scale(self) -> None:
        """Ratios are to the first line, and the peaks count."""
        huge = self.stored("one-tensor", 8 * self.mib)
        commands: dict[str, Command] = {
            "the model": [*CONVERT, self.stored("safetensors"), self.out],
            "ten times the model": [*CONVERT, self.stored("safetensors", 10 * self.mib), self.out],
            "one tensor, to the disk": [*CONVERT, huge, self.out],
            "one tensor, to one object": [*CONVERT, huge, f"{OUT}/c.safetensors"],
        }
        self.first = "the first"
        self.compare(f"The command on {self.mib} MiB, on ten times that, and on a tensor of eight times that", commands)
        self.first = "s5cmd"

    def run_interrupt(self) -> None:
        print("\nFrom Ctrl-C to the command's end")
        for title, destination in {"to the disk": self.out, "to the bucket": f"{OUT}/c.safetensors"}.items():
            command = [*CONVERT, self.stored("safetensors"), destination]
            waits = []
            for run in range(self.runs):
                self.clear()
                waits.append(seconds_to_stop(command, after=1.2 + 0.2 * run))
            print(f"  {title:<30}{max(waits):7.2f} s at most", flush=True)

    def run_open(self) -> None:
        run = self.stored("run")
        commands = {
            "s5cmd ls": s5cmd("ls", f"{run}/"),
            "opening a run of 30 steps": [*WORK, "look", "open", run],
            "opening 25 shards": [*WORK, "look", "open", self.stored("shards")],
            "opening .keras": [*WORK, "look", "open", self.stored("keras")],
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
    if not (folder / "minio/bucket").exists():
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
    parser.add_argument("--only", default="", metavar="REGEX", help="the lines of each row to run, after its first")
    parser.add_argument("--folder", type=Path, help="keeps the inputs there, for later runs")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    if arguments.inside is None:
        with tempfile.TemporaryDirectory() as folder:
            isolated = ["unshare", "-rnp", "--mount-proc", "--kill-child", sys.executable, *sys.argv]
            sys.exit(subprocess.run([*isolated, "--inside", arguments.folder or folder]).returncode)
    arguments.inside.mkdir(exist_ok=True)
    start_servers(arguments.inside)
    benchmark = BucketBenchmark(arguments.inside, arguments.runs, arguments.mib, arguments.only)
    for row in arguments.rows or rows:
        getattr(benchmark, f"run_{row}")()


if __name__ == "__main__":
    main()
