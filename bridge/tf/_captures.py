"""What a traced function captures of live variables and tensors, however they are distributed."""

from __future__ import annotations

from typing import Any

from tensorflow.experimental import dtensor

from bridge.tf import _private
from bridge.tf._call_inputs import gathered
from bridge.tf._graph_values import tensor_of


def parts_of(variable: Any) -> list[Any]:
    return list(variable.variables) if _private.is_sharded_variable(variable) else [variable]


def handles_of(variable: Any) -> list[int]:
    """The `id` of each. A mirrored variable has one for each device, and may have one that packs those."""
    handles = [copy.handle for copy in getattr(variable, "values", None) or [variable]]
    return list(map(id, [*handles, *_private.packed_handles(variable)]))


def local(tensor: Any) -> Any:
    return tensor_of(gathered(tensor)) if dtensor.is_dtensor(tensor) else tensor
