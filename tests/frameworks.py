"""Both frameworks with 8 CPU devices each, and their stock readers and writers as judges."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorflow as tf
from tensorflow.experimental import dtensor

from tests.jax_releases import P, use_cpu_devices

use_cpu_devices(8)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
)

__all__ = ["dtensor", "jax", "ocp", "tf"]
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def tf_values(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def tf_write(prefix, **objects):
    return tf.train.Checkpoint(**objects).write(str(prefix))


def tf_raw_write(prefix, values):
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=list(values.values()),
    )
    return prefix


def variables_like(tree):
    return jax.tree.map(lambda leaf: tf.Variable(np.zeros_like(leaf)), tree)


def orbax_restore(path, target=None):
    return ocp.StandardCheckpointer().restore(path, target)


def orbax_save(path, tree, **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(path, tree)
    return path


def jax_mesh(devices=None, **axes):
    devices = jax.devices() if devices is None else devices
    shape = tuple(axes.values())
    return jax.sharding.Mesh(np.array(devices[: int(np.prod(shape))]).reshape(shape), tuple(axes))


def sharded(values, mesh, *spec):
    return jax.device_put(values, jax.NamedSharding(mesh, P(*spec)))


def tf_mesh(first=0, **axes):
    return dtensor.create_mesh(
        list(axes.items()), devices=[f"CPU:{first + i}" for i in range(int(np.prod(list(axes.values()))))]
    )


def dtensor_indices(layout, shape):
    """What each device holds, by DTensor's own answer."""
    numbers = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    return [part.numpy() for part in dtensor.unpack(dtensor.relayout(tf.constant(numbers), layout))]


def dvariable(values, mesh, *spec):
    layout = dtensor.Layout([axis or dtensor.UNSHARDED for axis in (*spec, *[None] * (values.ndim - len(spec)))], mesh)
    parts = [tf.constant(values.reshape(-1)[index]) for index in dtensor_indices(layout, values.shape)]
    return dtensor.DVariable(dtensor.pack(parts, layout))


def assert_dvariable_holds(variable, values):
    parts = dtensor.unpack(variable.read_value())
    for part, index in zip(parts, dtensor_indices(variable.layout, values.shape), strict=True):
        assert part.numpy().tobytes() == values.reshape(-1)[index].tobytes()


def assert_shards_hold(array, values):
    assert array.shape == values.shape and array.dtype == values.dtype
    for shard in array.addressable_shards:
        assert np.asarray(shard.data).tobytes() == values[shard.index].tobytes()


def keras_like_slots(prefix, weight, moment):
    """A checkpoint with the weight `net/w` and its slot `optimizer/m/net/w`, and nothing else."""
    variable, optimizer = tf.Variable(weight), tf.compat.v1.train.GradientDescentOptimizer(0.1)
    optimizer._get_or_make_slot(variable, tf.constant(moment), "m", "slot")
    return tf_write(prefix, net=tf.train.Checkpoint(w=variable), optimizer=optimizer)
