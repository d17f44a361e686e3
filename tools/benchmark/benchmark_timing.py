"""How tools/benchmark/run.py measures: a whole process from outside, or one call from inside it."""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Command = Sequence[object]


def run_named(functions: dict[str, Any]) -> None:
    """Runs the function that the command line names, with the arguments after it."""
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    functions[sys.argv[1]](*sys.argv[2:])


def _status(field: str, file: str = "self/status") -> int:
    with open(f"/proc/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


def timed(work: Callable[[], Any], needs_bytes: int = 3 << 30) -> None:
    """Prints the time, the bytes read, and the peak memory above what the process held before."""
    # A virtual machine hands idle memory back to its host, and whoever touches it next waits for it.
    touched = b"\1" * needs_bytes
    del touched
    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    held, read, start = _status("VmRSS"), _status("rchar", "self/io"), time.perf_counter()
    used = time.process_time()
    result = work()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    seconds, used = time.perf_counter() - start, time.process_time() - used
    peak = (_status("VmHWM") - held) * 1024
    print(json.dumps({"seconds": seconds, "processor": used, "peak": peak, "read": _status("rchar", "self/io") - read}))


def measure(command: Command) -> dict[str, float]:
    """The whole process, unless it reports on a part of itself."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        whole = {"seconds": time.perf_counter() - start, "read": _status("rchar", f"{process.pid}/io")}
        _, status, usage = os.wait4(process.pid, 0)
        whole |= {"peak": usage.ru_maxrss * 1024, "processor": usage.ru_utime + usage.ru_stime}
        out.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
        reports = [json.loads(line) for line in out if line.startswith('{"seconds"')]
    return max(reports, key=lambda report: report["read"]) if reports else whole


class Comparisons:
    """Commands that are timed in turns. The others' times are given as ratios to the first's."""

    first = "ours"

    def __init__(self, folder: Path, runs: int) -> None:
        self.folder, self.runs, self.out = folder, runs, folder / "out/result"
        compileall.compile_dir(Path(__file__).resolve().parents[2] / "bridge", quiet=1)  # as an installed package is

    def compare(self, title: str, commands: dict[str, Command], needed_bytes: int = 0) -> None:
        """A first, untimed run of the first command warms the page cache."""
        samples: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
        for name in [next(iter(commands)), *list(commands) * self.runs]:
            self.clear()
            samples[name].append(measure(commands[name]))
        shutil.rmtree(self.out.parent)
        print(f"\n{title}")
        ours = 0.0
        for name, runs in samples.items():
            times = [run["seconds"] for run in runs[-self.runs :]]
            median = statistics.median(times)
            ours = ours or median
            line = f"  {name:<30}{median:7.2f} s ({min(times):.2f} to {max(times):.2f})"
            line += f"{median / ours:7.2f}x {self.first}"
            line += f"{statistics.median(run['processor'] for run in runs[-self.runs :]):7.2f} s of processor"
            line += f"{max(run['peak'] for run in runs) / 2**20:8.0f} MiB"
            read = f"   {runs[-1]['read'] / needed_bytes:.2f} bytes read per byte needed" if needed_bytes else ""
            print(line + (read if name.startswith("bridge") else ""), flush=True)

    def clear(self) -> None:
        shutil.rmtree(self.out.parent, ignore_errors=True)
        self.out.parent.mkdir()
        os.sync()

    def made(self, name: str, command: Command) -> Path:
        path = self.folder / name / "input"
        if not path.parent.exists():
            path.parent.mkdir()
            measure([path if part is ... else part for part in command])
        return path
