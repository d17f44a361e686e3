"""Runs a test module's `scenario_*` functions in a network namespace that has loopback and nothing else.

Cloud clients look for a metadata server, and TF's servers listen on every interface. In here neither matters.
"""

import importlib
import os
import socket
import struct
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
UNSHARE = ["unshare", "-rnp", "--mount-proc", "--kill-child"]


@cache
def _why_no_namespaces():
    try:
        tried = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        return "this system has no such command"
    return f"it failed: {tried.stderr.strip()}" if tried.returncode else None


def require_unshare():
    """Skips the test that calls this, where namespaces cannot be made. `isolated` calls it by itself."""
    if reason := _why_no_namespaces():
        pytest.skip(f"this test needs `unshare` and user namespaces, and {reason}")


def isolated(scenario, folder, *arguments, timeout=300):
    """The scenario is process 1 of a new PID namespace too, so all that it starts ends with it."""
    require_unshare()
    command = [*UNSHARE, *python_call(scenario, folder, *arguments)]
    environment = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in os.environ.items():
        if not name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_")) and "proxy" not in name.lower():
            environment[name] = value
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def python_call(function, *arguments):
    return [sys.executable, "-m", "tests.network", function.__module__, function.__name__, *map(str, arguments)]


def serve(port, *command, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process
        time.sleep(0.1)
    raise TimeoutError(command)


def _bring_up_loopback():
    import fcntl

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not an isolated network"
    set_flags, up_loopback_running = 0x8914, 0x49
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up_loopback_running))


if __name__ == "__main__":
    _bring_up_loopback()
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
