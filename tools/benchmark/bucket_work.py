"""What tools/benchmark/buckets.py times. Each function runs in a process of its own."""

import os
from collections.abc import Callable
from typing import Any

from benchmark_timing import run_named, timed

WIDTH, LAYERS = 2048, 24
STEPS, SHARDS = 30, 25


def _model(mib: str) -> dict[str, Any]:
    """An embedding that is a quarter of it, and layers of a kernel and a bias."""
    import numpy as np

    rows = (int(mib) << 20) // (4 * WIDTH)
    shapes: dict[str, tuple[int, ...]] = {"embedding": (rows // 4, WIDTH)}
    for number in range(LAYERS):
        shapes[f"layer{number}_kernel"] = (3 * rows // (4 * LAYERS), WIDTH)
        shapes[f"layer{number}_bias"] = (WIDTH,)
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def make(kind: str, mib: str, path: str) -> None:
    """Inputs. Those of stock Orbax and Keras are written by those libraries, on a local disk."""
    import numpy as np

    import bridge

    if kind == "stock":
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, _model(mib))
    elif kind == "keras":
        os.environ["KERAS_BACKEND"] = "jax"
        import keras

        values = _model(mib)
        layers = [keras.layers.Embedding(*values["embedding"].shape)]
        for number in range(LAYERS):
            layers.append(keras.layers.Dense(WIDTH if number % 2 else len(values["layer0_kernel"])))
        keras.Sequential([keras.Input((1,), dtype="int32"), *layers]).save(path)
    elif kind == "run":
        for step in range(STEPS):
            bridge.jax.save(path, {"w": np.ones(1024)}, step=step)
    elif kind == "shards":
        bridge.convert({f"w{n}": np.ones(1024) for n in range(SHARDS)}, path, max_shard_size=8192)
    elif kind.startswith("small-"):
        bridge.convert({f"w{n}": np.ones(1024, "f4") for n in range(1000)}, path, to=kind.removeprefix("small-"))
    else:
        bridge.convert(_model(mib), path, to=kind)


def _timed(client: str, mib: str, work: Callable[[], Any]) -> None:
    """A process's first call also imports and makes the bucket's client. With "warm", that has been done."""
    import jax

    import bridge.jax

    jax.devices()
    if client == "warm":
        bridge.steps("s3://bucket/nothing")
    timed(work, needs_bytes=2 * int(mib) << 20)


def load(client: str, mib: str, path: str) -> None:
    import bridge

    _timed(client, mib, lambda: bridge.jax.load(path))


def convert(client: str, mib: str, source: str, destination: str) -> None:
    import bridge

    _timed(client, mib, lambda: bridge.convert(source, _unused(destination)))


def save(client: str, mib: str, to: str, folder: str) -> None:
    import jax

    import bridge

    tree = jax.block_until_ready(jax.device_put(_model(mib)))
    _timed(client, mib, lambda: bridge.jax.save(_unused(folder), tree, to=to))


def look(what: str, path: str) -> None:
    import numpy as np

    import bridge

    if what == "keep":
        step = int(bridge.steps(path)[-1]) + 1
        _timed("warm", "0", lambda: bridge.jax.save(path, {"w": np.ones(1024)}, step=step, keep=STEPS))
    else:
        _timed("warm", "0", lambda: len(getattr(bridge, what)(path)))


def _unused(folder: str) -> str:
    return f"{folder}/{os.urandom(4).hex()}"


if __name__ == "__main__":
    run_named(globals())
