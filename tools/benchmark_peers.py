"""What tools/benchmark.py times. Each function runs in a process of its own: `python benchmark_peers.py NAME ARGS`.

Imports are inside the functions because they are part of what is measured.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

DEVICES = 8


def _jax() -> Any:
    import jax

    jax.config.update("jax_num_cpu_devices", DEVICES)
    return jax


def _shardings(shapes: dict[str, tuple[int, ...]], rows: int) -> dict[str, Any]:
    import jax
    import numpy as np

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(rows, -1), ("x", "y"))
    specs = {1: jax.P(), 2: jax.P("x", "y")}
    return {name: jax.NamedSharding(mesh, specs[len(shape)]) for name, shape in shapes.items()}


def model_shapes() -> dict[str, tuple[int, ...]]:
    """A 24-layer transformer: 241 tensors, 1.4 GB."""
    d = 1024
    layer = {"q": (d, d), "k": (d, d), "v": (d, d), "o": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    layer |= {"up_bias": (4 * d,), "down_bias": (d,), "norm1": (d,), "norm2": (d,)}
    return {"embedding": (50304, d)} | {f"layer{i}_{name}": shape for i in range(24) for name, shape in layer.items()}


def _model() -> dict[str, Any]:
    import numpy as np

    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in model_shapes().items()}


def _status(field: str, file: str = "status") -> int:
    with open(f"/proc/self/{file}") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(field))


def _timed(work: Callable[[], Any]) -> None:
    """Prints the time, the bytes read, and the peak memory above what the process held before."""
    # A virtual machine hands idle memory back to its host, and whoever touches it next waits for it.
    touched = b"\1" * (3 << 30)
    del touched
    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    held, read, start = _status("VmRSS"), _status("rchar", "io"), time.perf_counter()
    result = work()
    if "jax" in sys.modules:
        sys.modules["jax"].block_until_ready(result)
    seconds = time.perf_counter() - start
    peak = (_status("VmHWM") - held) * 1024
    print(json.dumps({"seconds": seconds, "peak": peak, "read": _status("rchar", "io") - read}))


def make(kind: str, path: str) -> None:
    """Inputs. The ones that a script reads are written by the stock frameworks."""
    import numpy as np

    import bridge

    if kind == "huge":
        row = np.random.default_rng(0).standard_normal(32768, np.float32)
        bridge.jax.save(path, {"w": np.broadcast_to(row, (36864, 32768))}, to="tf")
    elif kind == "tenfold":
        bridge.jax.save(path, [_model()] * 10, to="tf")
    elif kind.isdigit():
        rows = np.random.default_rng(0).standard_normal((int(kind), 1024), np.float32)
        bridge.jax.save(path, {f"t{i}": row for i, row in enumerate(rows)}, to="tf")
    elif kind == "tf":
        import tensorflow as tf

        tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in _model().items()}).write(path)
    else:
        save(kind, path)


def script_to_orbax(prefix: str, folder: str) -> None:
    import orbax.checkpoint as ocp
    import tensorflow as tf

    reader = tf.train.load_checkpoint(prefix)
    keys = [key for key in reader.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, {key.split("/")[0]: reader.get_tensor(key) for key in keys})


def script_to_tf(folder: str, prefix: str) -> None:
    import orbax.checkpoint as ocp
    import tensorflow as tf

    tree = ocp.StandardCheckpointer().restore(folder)
    tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in tree.items()}).write(prefix)


def list_variables(prefix: str) -> None:
    import tensorflow as tf

    print(tf.train.list_variables(prefix))


def save(who: str, path: str) -> None:
    jax = _jax()
    tree = jax.block_until_ready(jax.device_put(_model(), _shardings(model_shapes(), 4)))
    if who == "bridge":
        import bridge.jax

        _timed(lambda: bridge.jax.save(path, tree))
    else:
        import orbax.checkpoint as ocp

        checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=who == "orbax"))
        _timed(lambda: checkpointer.save(path, tree))


def load(who: str, path: str, rows: str) -> None:
    jax = _jax()
    shapes = model_shapes()
    shardings = _shardings(shapes, int(rows))
    like = {name: jax.ShapeDtypeStruct(shapes[name], "float32", sharding=shardings[name]) for name in shapes}
    if who == "bridge":
        import bridge.jax

        _timed(lambda: bridge.jax.load(path, like=like))
    elif who == "orbax":
        import orbax.checkpoint as ocp

        checkpointer = ocp.StandardCheckpointer()
        _timed(lambda: checkpointer.restore(path, like))
    elif who == "safetensors":
        from safetensors.numpy import load_file

        _timed(lambda: jax.device_put(load_file(path), shardings))
    else:
        import tensorflow as tf

        def read() -> Any:
            reader = tf.train.load_checkpoint(path)
            return [jax.device_put(reader.get_tensor(f"{n}/.ATTRIBUTES/VARIABLE_VALUE"), shardings[n]) for n in shapes]

        _timed(read)


def restore(who: str, path: str) -> None:
    import tensorflow as tf
    from tensorflow.experimental import dtensor

    import bridge.tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * DEVICES)
    mesh = dtensor.create_mesh([("x", 4), ("y", 2)], device_type="CPU")
    layouts = {1: dtensor.Layout.replicated(mesh, 1), 2: dtensor.Layout(["x", "y"], mesh)}
    variables = {
        name: dtensor.DVariable(dtensor.call_with_layout(tf.zeros, layouts[len(shape)], shape))
        for name, shape in model_shapes().items()
    }
    root = tf.train.Checkpoint(**variables)

    def work() -> None:
        bridge.tf.restore(path, root) if who == "bridge" else root.restore(path)
        for variable in variables.values():  # DTensor works in the background
            dtensor.unpack(variable.read_value())

    _timed(work)


def host(path: str, rows: str, rank: str) -> None:
    """One of two hosts loading a store. The caller provides a network with nothing but loopback."""
    import jax

    import bridge.jax

    jax.config.update("jax_num_cpu_devices", DEVICES // 2)
    address = "127.0.0.1:7357"
    jax.distributed.initialize(
        address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    shapes = model_shapes()
    like = {n: jax.ShapeDtypeStruct(shapes[n], "float32", sharding=s) for n, s in _shardings(shapes, int(rows)).items()}
    _timed(lambda: bridge.jax.load(path, like=like))


def resnet50(who: str) -> None:
    """Both models are built first, and neither has run."""
    import jax
    import keras
    import numpy as np

    import bridge.jax
    import bridge.tf

    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    from tests.migration.applications import ResNet50

    x = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
    model, module = keras.applications.ResNet50(weights=None, classifier_activation=None), ResNet50()
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    tree = jax.tree.map(lambda leaf: jax.device_put(np.ones(leaf.shape, leaf.dtype)), shapes)

    def migrate() -> None:
        rules = bridge.suggest(bridge.tf.trace(model, x), like=bridge.jax.trace(tree, x, call=module.apply))
        assert rules.check.ok and not rules.undecided

    apply = jax.jit(module.apply) if who == "jitted" else module.apply
    _timed(migrate if who == "bridge" else lambda: (model(x).numpy(), apply(tree, x)))


def pair(how: str, count: str) -> None:
    """A residual chain of gated pairs of dense layers, all of one shape, so that every pair is a tie."""
    import jax
    import numpy as np
    import tensorflow as tf

    import bridge.jax
    import bridge.tf

    x, blocks = np.random.default_rng(0).standard_normal((2, 8), np.float32), range(int(count) // 2)
    shapes = {"kernel": (8, 8), "bias": (8,)}

    def layers(name: str, make: Callable[[Any], Any]) -> dict[str, Any]:
        layer = {weight: np.zeros(shape, np.float32) for weight, shape in shapes.items()}
        return {f"{name}{n}": {part: jax.tree.map(make, layer) for part in ("gate", "value")} for n in blocks}

    def chain(ops: Any, sigmoid: Any, weights: dict[str, Any], name: str, x: Any) -> Any:
        for n in blocks:
            gate, value = (
                x @ layer["kernel"] + layer["bias"] for layer in map(weights[f"{name}{n}"].get, ("gate", "value"))
            )
            x = ops.tanh(x / 2 + sigmoid(gate) * value)  # halved, or 5,000 roundings of tanh would add up
        return x

    old, new = layers("block_", tf.Variable), layers("Block", np.asarray)
    if how != "names":
        root = old
        old = bridge.tf.trace(root, x, call=lambda x: chain(tf, tf.sigmoid, root, "block_", x))
        like = jax.eval_shape(lambda: new) if how == "abstract" else new
        new = bridge.jax.trace(like, x, call=lambda tree, x: chain(jax.numpy, jax.nn.sigmoid, tree, "Block", x))

    def draft() -> None:
        rules = bridge.suggest(old, like=new)
        assert not rules.undecided and (how != "real" or rules.check.ok)

    _timed(draft)


if __name__ == "__main__":
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    globals()[sys.argv[1]](*sys.argv[2:])
