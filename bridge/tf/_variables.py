"""Reading and assigning each kind of TF variable, bit for bit and with no gather."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from bridge.core import regions
from bridge.core.errors import BridgeError
from bridge.core.layout import Layout
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Mosaic, Shards, Source, objects
from bridge.hosts import rendezvous
from bridge.reads.device_source import Copying, OnDevice
from bridge.reads.spanning_shards import SpanningShards
from bridge.tf import _call_inputs, _layouts, _private

_WORTH_ADOPTING = 64 << 10
_SLICED_ON_DEVICES = {"bool", "int8", "int64", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_MOST_SLICED_AXES = 7


def as_variable(obj: Any) -> Any | None:
    """The TF variable that an object is or, in Keras 3, wraps."""
    if not isinstance(obj, tf.Variable) and is_keras3(obj, "Variable"):
        obj = obj.value
    if _private.is_sharded_variable(obj) or (isinstance(obj, tf.Variable) and obj.dtype != tf.variant):
        return obj
    return None


def is_keras3(obj: Any, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith("keras.src") for base in type(obj).__mro__)


def shape_of(variable: Any) -> Shape:
    return tuple(variable.shape if variable.shape.is_fully_defined() else tf.shape(variable).numpy().tolist())


def name_of(variable: Any) -> str:
    return str(variable.name).rpartition(":")[0] or str(variable.name)


def layout_of(variable: Any) -> Layout | None:
    return _layouts.from_dtensor(variable.layout) if _is_distributed(variable) else None


def _is_distributed(variable: Any) -> bool:
    return isinstance(variable, dtensor.DVariable) and not variable.layout.is_single_device()


def regions_of(variable: Any, shape: Shape) -> list[Region]:
    """What each of this process's pieces of the variable holds."""
    if _is_distributed(variable):
        return _layouts.local_regions(variable.layout, shape)
    if _private.is_sharded_variable(variable):
        bounds = pairwise(accumulate((int(part.shape[0]) for part in variable.variables), initial=0))
        return [(rows, *regions.whole(shape[1:])) for rows in bounds]
    return [regions.whole(shape)]


def source_of(variable: Any) -> Source:
    shape = shape_of(variable)
    dtype = variable.dtype.name
    places = regions_of(variable, shape)
    if _is_distributed(variable):
        return _shards_of(variable, shape, places)
    if _private.is_sharded_variable(variable):
        return Mosaic(
            shape, dtype, [(p, in_memory(v.value())) for p, v in zip(places, variable.variables, strict=True)]
        )
    return in_memory(tf.convert_to_tensor(variable))


def _shards_of(variable: Any, shape: Shape, places: Sequence[Region]) -> Shards:
    """They are unpacked, since `relayout` would change -0.0, denormals and NaN payloads."""
    value = variable.read_value()
    parts = dict(zip(places, map(in_memory, dtensor.unpack(value)), strict=True))
    if len(places) == variable.layout.mesh.size:
        return Shards(shape, variable.dtype.name, list(parts.items()), None)
    return SpanningShards(shape, variable.dtype.name, list(parts.items()), value, _gathered_from_all)


def _gathered_from_all(tensors: Sequence[Any]) -> list[np.ndarray]:
    rendezvous.meet_to_gather(_private.runtime(), tensors)
    return [_call_inputs.gathered(tensor) for tensor in tensors]


def in_memory(tensor: Any) -> Source:
    if tensor.dtype == tf.string:
        return InMemory(objects(tf.reshape(tensor, [-1]).numpy(), tuple(tensor.shape)))
    is_viewed = tf.DeviceSpec.from_string(tensor.backing_device).device_type == "CPU"
    return InMemory(tensor, tensor.dtype.name) if is_viewed else DeviceTensor(tensor)


class DeviceTensor(OnDevice):
    """A tensor on an accelerator. TF keeps a host copy with the handle that was asked, so each copy has a new one."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype.name
        # With no kernel for a slice, TF would copy the whole tensor to the host for each block.
        self.can_be_cut = self.dtype in _SLICED_ON_DEVICES and len(self.shape) <= _MOST_SLICED_AXES

    def start_copying(self, region: Region) -> Copying:
        with tf.device(self.tensor.device):
            if region == regions.whole(self.shape):
                block = tf.identity(self.tensor)
            else:
                block = tf.slice(self.tensor, [start for start, _ in region], regions.extent(region))
        return lambda: np.asarray(block)


def to_tensor(buffer: np.ndarray, dtype: Any) -> Any:
    """TF adopts a large buffer, which is aligned and never used again. DLPack knows few types, hence the bitcast."""
    with tf.device("CPU:0"):
        if buffer.nbytes < _WORTH_ADOPTING or dtype in (tf.string, tf.bool) or dtype.is_complex or buffer.itemsize == 1:
            if dtype.is_quantized:
                return tf.bitcast(tf.convert_to_tensor(buffer), dtype)
            return tf.convert_to_tensor(buffer, dtype)
        return tf.bitcast(tf.experimental.dlpack.from_dlpack(buffer.view(f"u{buffer.itemsize}").__dlpack__()), dtype)


def packed(buffers: Sequence[np.ndarray], dtype: Any, layout: Any) -> Any:
    return dtensor.pack([to_tensor(buffer, dtype) for buffer in buffers], layout)


def assign(variable: Any, buffers: Sequence[np.ndarray]) -> None:
    if _is_distributed(variable):
        variable.assign(packed(buffers, variable.dtype, variable.layout))
    elif _private.is_sharded_variable(variable):
        for part, buffer in zip(variable.variables, buffers, strict=True):
            part.assign(to_tensor(buffer, variable.dtype))
    else:
        variable.assign(to_tensor(buffers[0], variable.dtype))


def require_eager() -> None:
    if not tf.executing_eagerly():
        raise BridgeError(
            "bridge.tf works eagerly. In a graph, convert with to='tf' and restore that with TF's own saver"
        )
