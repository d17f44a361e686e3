"""Run as a script: breaks a conversion at each of its system calls in turn, and checks what is left."""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

import bridge
from bridge.storage import system
from tests.support import in_memory, write

OLD, NEW = ({"w": np.full(100_000, n), f"only{n}": np.ones(1)} for n in (1, 2))


def convert_with_fault(path, to, fault, at):
    """In a child process. Returns whether the fault was reached."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 3, -signal.SIGKILL), status
        return status != 0
    calls = itertools.count()

    def breakable(call):
        def wrapper(*arguments, **options):
            if next(calls) == at:
                if fault == "full":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGINT)
            return call(*arguments, **options)

        return wrapper

    for name in ("pwritev", "fsync", "rename", "replace", "link", "unlink", "rmdir", "mkdir"):
        setattr(os, name, breakable(getattr(os, name)))
    try:
        write(path, NEW, to, overwrite=True)
    except (bridge.StorageError, KeyboardInterrupt):
        os._exit(3)
    os._exit(3 if next(calls) > at else 0)


def state_of(path):
    try:
        checkpoint = bridge.open(path)
    except bridge.BridgeError:
        return "nothing"
    return next(
        name for name, values in (("old", OLD), ("new", NEW)) if bridge.diff(checkpoint, in_memory(values)).equal
    )


def main(folder, to, fault, before):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if to == "orbax-without-exchange":
        to, system.exchange = "orbax", lambda a, b: False
    path, seen = Path(folder) / "run/c", set()
    for at in itertools.count():
        shutil.rmtree(path.parent, ignore_errors=True)
        if before == "old":
            write(path, OLD, to)
        elif before == "empty":
            path.mkdir(parents=True)
        if not convert_with_fault(path, to, fault, at):
            break
        seen.add(state := state_of(path))
        write(path, NEW, to, overwrite=state != "nothing")
        left = os.listdir(path.parent) + (os.listdir(path) if path.is_dir() else [])
        counts = {name.rpartition("-")[2] for name in left if ".data-" in name}
        assert state_of(path) == "new" and len(counts) < 2 and not any("tmp" in name for name in left), (at, left)
    assert seen == {"old" if before == "old" else "nothing", "new"}, seen
    print(at)


if __name__ == "__main__":
    main(*sys.argv[1:])
