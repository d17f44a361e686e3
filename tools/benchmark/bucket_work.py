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

    is_small = kind.startswith("small-")
    kind = kind.removeprefix("small-")

    def values() -> dict[str, Any]:
        if not is_small:
            return _model(mib)
        return {f"w{n}": np.random.default_rng(n).random(1024, "f4") for n in range(1000)}

    if kind == "stock":
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, values())
    elif kind == "keras":
        _keras_model(is_small, mib).save(path)
    elif kind == "one-tensor":
        bridge.convert({"w": np.ones((int(mib), 1 << 18), "f4")}, path, to="safetensors")
    elif kind == "run":
        for step in range(STEPS):
            bridge.jax.save(path, {"w": np.ones(1024)}, step=step)
    elif kind == "shards":
        bridge.convert({f"w{n}": np.ones(1024) for n in range(SHARDS)}, path, max_shard_size=8192)
    else:
        bridge.convert(values(), path, to=kind)


def _keras_model(is_small: bool, mib: str) -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    if is_small:
        layers = [keras.layers.Dense(32, use_bias=False) for _ in range(1000)]
        inputs = keras.Input((32,))
        return keras.Model(inputs, [layer(inputs) for layer in layers])
    values = _model(mib)
    layers = [keras.layers.Embedding(*values["embedding"].shape)]
    for number in range(LAYERS):
        layers.append(keras.layers.Dense(WIDTH if number % 2 else len(values["layer0_kernel"])))
    return keras.Sequential([keras.Input((1,), dtype="int32"), *layers])


def _timed(client: str, mib: str, work: Callable[[], Any]) -> None:
    """A process's first call also imports and makes the bucket's client. With "warm", that has been done."""
    import bridge

    if client == "warm":
        bridge.steps("s3://bucket/nothing")
    timed(work, needs_bytes=2 * int(mib) << 20)


def load(client: str, mib: str, path: str) -> None:
    import jax

    import bridge.jax

    jax.devices()
    _timed(client, mib, lambda: bridge.jax.load(path))


def convert(client: str, mib: str, source: str, destination: str) -> None:
    import numpy  # noqa: F401  # as a program that calls us has

    import bridge

    _timed(client, mib, lambda: bridge.convert(source, _unused(destination)))


def save(client: str, mib: str, to: str, folder: str) -> None:
    import jax

    import bridge.jax

    tree = jax.block_until_ready(jax.device_put(_model(mib)))
    _timed(client, mib, lambda: bridge.jax.save(_unused(folder), tree, to=to))


def look(what: str, path: str) -> None:
    import numpy as np

    import bridge

    if what == "keep":
        import bridge.jax

        bridge.jax.save(_unused("s3://bucket/out"), {"w": np.ones(1024)}, step=1)  # as a trainer has before
        step = int(bridge.steps(path)[-1]) + 1
        _timed("warm", "0", lambda: bridge.jax.save(path, {"w": np.ones(1024)}, step=step, keep=STEPS))
    else:
        _timed("warm", "0", lambda: len(getattr(bridge, what)(path)))


def _unused(folder: str) -> str:
    return f"{folder}/{os.urandom(4).hex()}"


if __name__ == "__main__":
    run_named(globals())
