"""Brings tensors' values to TF's devices and variables, within a budget of host memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from bridge.core import regions
from bridge.core.errors import BridgeError
from bridge.core.tensor import TensorRecord
from bridge.tf import _layouts, _private, _variables
from bridge.transfer.device_loads import BufferUse, LoadOptions, Request, fetch

Assignment = tuple[Any, TensorRecord]  # a variable, and its new value


def requests_for(wanted: Iterable[tuple[TensorRecord, Any, Any]]) -> list[Request]:
    """For tensors with a TF dtype and a layout. The parts are on its local devices or, with None, the default one."""
    has_accelerator = any(_is_accelerator(device.name) for device in tf.config.list_logical_devices())
    return [_request_for(tensor, dtype, layout, has_accelerator) for tensor, dtype, layout in wanted]


def _request_for(tensor: TensorRecord, dtype: Any, layout: Any, has_accelerator: bool) -> Request:
    if layout is None:
        wanted, devices, is_copied = [regions.whole(tensor.shape)], [""], has_accelerator
    else:
        wanted, devices = _layouts.local_regions(layout, tensor.shape), layout.mesh.local_devices()
        is_copied = any(map(_is_accelerator, devices))

    def put(positions: list[int], buffers: list[np.ndarray]) -> list[Any]:
        parts = [_variables.to_tensor(buffer, dtype) for buffer in buffers]
        return list(map(_copied_to, [devices[at] for at in positions], parts)) if is_copied else parts

    return Request(tensor, wanted, BufferUse.COPIED if is_copied else BufferUse.KEPT, put)


def _is_accelerator(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type not in ("CPU", None)


def _copied_to(device: str, tensor: Any) -> Any:
    if not device:
        return tf.identity(tensor)
    with tf.device(device):
        return tf.identity(tensor)


def checked(assignments: Sequence[Assignment], fetching: LoadOptions) -> Callable[[], None]:
    """Reads every value, and gives a function that assigns them. If they cannot all be held, that reads them again."""
    requests = [Request(tensor, _variables.regions_of(variable, tensor.shape)) for variable, tensor in assignments]
    is_bounded = fetching.memory is not None or any(_is_on_accelerator(variable) for variable, _ in assignments)
    if not is_bounded or sum(request.nbytes for request in requests) <= fetching.budget_bytes:
        return partial(_assign_held, assignments, fetch(requests, fetching))
    dropped = [request._replace(use=BufferUse.COPIED, put=lambda positions, _: positions) for request in requests]
    fetch(dropped, _as_pass(fetching, 0))

    def assign() -> None:
        assigning = [_assigning(variable, tensor) for variable, tensor in assignments]
        try:
            fetch(assigning, _as_pass(fetching, 1))
        except BridgeError as error:
            raise BridgeError(f"the second read failed, so only some variables were restored: {error}") from error

    return assign


def _as_pass(fetching: LoadOptions, number: int) -> LoadOptions:
    """Progress runs once over both passes."""
    if (progress := fetching.progress) is None:
        return fetching
    return replace(fetching, progress=lambda done, total: progress(number * total + done, 2 * total))


def _assign_held(assignments: Sequence[Assignment], buffers: list[list[np.ndarray]]) -> None:
    for variable, _ in reversed(assignments):
        _variables.assign(variable, buffers.pop())


def _is_on_accelerator(variable: Any) -> bool:
    if isinstance(variable, dtensor.DVariable):
        return any(map(_is_accelerator, variable.layout.mesh.local_devices()))
    parts = variable.variables if _private.is_sharded_variable(variable) else [variable]
    return any(_is_accelerator(part.device) for part in parts)


def _assigning(variable: Any, tensor: TensorRecord) -> Request:
    wanted = _variables.regions_of(variable, tensor.shape)
    if _private.is_sharded_variable(variable):

        def put(positions: list[int], buffers: list[np.ndarray]) -> list[int]:
            for position, buffer in zip(positions, buffers, strict=True):
                _variables.assign(variable.variables[position], [buffer])
            return positions

        return Request(tensor, wanted, BufferUse.COPIED, put)
    if _variables.layout_of(variable) is not None and _is_on_accelerator(variable):
        request = _request_for(tensor, variable.dtype, variable.layout, True)
        return request._replace(finish=lambda parts: variable.assign(dtensor.pack(parts, variable.layout)))
    return Request(tensor, wanted, BufferUse.SWAPPED, finish=partial(_variables.assign, variable))
