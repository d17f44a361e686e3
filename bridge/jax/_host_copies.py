"""Reads a JAX array on one device, and leaves no host copy cached on it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from bridge.core import regions
from bridge.core.regions import Region, Shape
from bridge.core.sources import InMemory, Source
from bridge.hosts import rendezvous
from bridge.jax import _private
from bridge.reads.device_source import Copying, OnDevice

_PACKED = frozenset({"int4", "uint4", "int2", "uint2", "float4_e2m1fn"})  # NumPy gives each a byte, and JAX does not
_KEPT_AS_THEY_ARE = _PACKED | {"bool", "complex64", "complex128"}  # they have no integer type of their size


def source_of(array: jax.Array, dtype: str) -> Source:
    (device,) = array.devices()
    is_viewed = device.platform == "cpu" and dtype not in _PACKED
    return InMemory(array, dtype) if is_viewed else Buffer(array, dtype)


def gathered(arrays: Sequence[Any]) -> list[np.ndarray]:
    """A copy of each, whole. If any spans hosts, every process must call this."""
    spanning = [array for array in arrays if _spans_hosts(array)]
    if spanning:
        rendezvous.meet_to_gather(_private.runtime(), spanning)
    with _private.without_mesh():
        return [np.array(process_allgather(array, tiled=True) if _spans_hosts(array) else array) for array in arrays]


def _spans_hosts(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


class Buffer(OnDevice):
    """A JAX array that NumPy cannot view in place."""

    def __init__(self, array: jax.Array, dtype: str) -> None:
        self.array = array
        self.shape = tuple(array.shape)
        self.dtype = dtype
        (self.device,) = array.devices()

    @property
    def can_be_cut(self) -> bool:  # type: ignore[override]
        """With x64 off in this thread, a computation would narrow a 64-bit array, or a 64-bit position in one."""
        is_offloaded = self.array.sharding.memory_kind not in (None, self.device.default_memory().kind)
        is_narrowed = jax.dtypes.canonicalize_dtype(self.array.dtype) != self.array.dtype or max(self.shape) >= 1 << 31
        return not (is_offloaded or is_narrowed)

    def start_copying(self, region: Region) -> Copying:
        with _private.without_mesh(), jax.transfer_guard("allow"):
            # Another array over the same buffer, with a cache of its own.
            alone = jax.sharding.SingleDeviceSharding(self.device, memory_kind=self.array.sharding.memory_kind)
            block = jax.make_array_from_single_device_arrays(self.shape, alone, [self.array])
            if region != regions.whole(self.shape):
                starts = np.array([start for start, _ in region])
                block = _cut(block, starts, regions.extent(region), self.dtype not in _KEPT_AS_THEY_ARE)
            block.copy_to_host_async()
        return partial(jax.device_get, block)


@partial(jax.jit, static_argnums=(2, 3))
def _cut(array: Any, starts: Any, extent: Shape, as_bits: bool) -> Any:
    """As integers, since a compiler may widen a narrow float on the way, which changes the bits of a NaN."""
    if as_bits:
        array = jax.lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
    return jax.lax.dynamic_slice(array, list(starts), extent)
