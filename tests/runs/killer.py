"""Run as a script: for each line of JSON, makes that save in a child that is killed at one of its system calls."""

import itertools
import json
import os
import signal
import sys
import warnings

import numpy as np

import bridge.jax


def state(step):
    return {"a": np.full(300, step, np.float32), "b": np.full(3, step, np.float32)}


def save_until_killed(path, at, **options):
    calls = itertools.count()

    def fatal(call):
        def wrapper(*arguments, **keywords):
            if next(calls) == at:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **keywords)

        return wrapper

    for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir"):
        setattr(os, name, fatal(getattr(os, name)))
    bridge.jax.save(path, state(options["step"]), **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for to in ("orbax", "tf"):  # so that no child has to import anything
        bridge.jax.save(sys.argv[1], state(0), step=0, to=to, keep=1)
    for line in sys.stdin:
        if not (child := os.fork()):
            save_until_killed(**json.loads(line))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
