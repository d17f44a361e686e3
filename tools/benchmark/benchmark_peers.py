"""What tools/benchmark/run.py times. Each function runs in a process of its own: `python benchmark_peers.py NAME ARGS`.

Imports are inside the functions because they are part of what is measured.
"""

from typing import Any

from benchmark_timing import run_named, timed

DEVICES = 8


def _jax(devices: int = DEVICES) -> Any:
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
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


def kernels() -> list[str]:
    return [name for name, shape in model_shapes().items() if len(shape) == 2]


def _model() -> dict[str, Any]:
    import numpy as np

    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in model_shapes().items()}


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
    elif kind == "scanned":
        import orbax.checkpoint as ocp

        tree = _model()
        for name in [name.removeprefix("layer0_") for name in tree if name.startswith("layer0_")]:
            tree[f"layers_{name}"] = np.stack([tree.pop(f"layer{i}_{name}") for i in range(24)])
        ocp.PyTreeCheckpointer().save(path, tree)
    elif kind in ("square", "columns"):
        square = np.random.default_rng(0).standard_normal((8192, 8192), np.float32)
        bridge.convert({"w": square}, path, to="tf") if kind == "square" else _save_in_columns(square, path)
    elif kind == "tf":
        import tensorflow as tf

        tf.train.Checkpoint(**{name: tf.Variable(value) for name, value in _model().items()}).write(path)
    else:
        save(kind, path)


def _save_in_columns(values: Any, path: str) -> None:
    import orbax.checkpoint as ocp

    jax = _jax(128)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
    ocp.PyTreeCheckpointer().save(path, {"w": jax.device_put(values, sharding)})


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

        timed(lambda: bridge.jax.save(path, tree))
    else:
        import orbax.checkpoint as ocp

        checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=who == "orbax"))
        timed(lambda: checkpointer.save(path, tree))


def load(who: str, path: str, rows: str) -> None:
    jax = _jax()
    shapes = model_shapes()
    shardings = _shardings(shapes, int(rows))
    like = {name: jax.ShapeDtypeStruct(shapes[name], "float32", sharding=shardings[name]) for name in shapes}
    if who == "bridge":
        import bridge.jax

        timed(lambda: bridge.jax.load(path, like=like))
    elif who == "orbax":
        import orbax.checkpoint as ocp

        checkpointer = ocp.StandardCheckpointer()
        timed(lambda: checkpointer.restore(path, like))
    elif who == "safetensors":
        from safetensors.numpy import load_file

        timed(lambda: jax.device_put(load_file(path), shardings))
    else:
        import tensorflow as tf

        def read() -> Any:
            reader = tf.train.load_checkpoint(path)
            return [jax.device_put(reader.get_tensor(f"{n}/.ATTRIBUTES/VARIABLE_VALUE"), shardings[n]) for n in shapes]

        timed(read)


def load_transposed(who: str, path: str) -> None:
    """Orbax restores each kernel in the sharding that transposing turns into the one wanted, so no shard moves."""
    jax = _jax()
    shapes = model_shapes()
    wanted = _shardings(shapes, 4)
    if who == "bridge":
        import bridge.jax

        like = {name: jax.ShapeDtypeStruct(shapes[name][::-1], "float32", sharding=wanted[name]) for name in shapes}
        rules = bridge.Rules([bridge.Rule(name, transpose=[1, 0]) for name in kernels()])
        timed(lambda: bridge.jax.load(path, like=like, rules=rules))
    else:
        import orbax.checkpoint as ocp

        stored = {name: jax.NamedSharding(to.mesh, jax.P(*reversed(to.spec))) for name, to in wanted.items()}
        like = {name: jax.ShapeDtypeStruct(shapes[name], "float32", sharding=stored[name]) for name in shapes}
        checkpointer = ocp.StandardCheckpointer()
        timed(lambda: jax.tree.map(jax.numpy.transpose, checkpointer.restore(path, like)))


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

    timed(work)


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
    timed(lambda: bridge.jax.load(path, like=like))


if __name__ == "__main__":
    run_named(globals())
