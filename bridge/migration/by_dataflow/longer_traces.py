"""Two models traced again on more data, where the caller's input leaves some layers with nothing to do.

One step never reaches a cell's recurrent kernels, and a few tokens do not reach every expert.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from bridge.core.log import debug
from bridge.migration.by_dataflow import ports
from bridge.migration.trace.input_kinds import InputKind, InputUse, input_uses
from bridge.migration.trace.traces import Traced

_STEPS = 4
_ROWS_FOR_EACH_EXPERT = 32


def retraced(source: Traced, target: Traced, experts: int) -> tuple[Traced, Traced] | None:
    """None if the two take other inputs, or refuse longer ones."""
    paired = ports.paired(source.program.inputs, target.program.inputs)
    ours, theirs = source.inputs or (), target.inputs or ()
    position_of = {other: source.program.inputs.index(port) for port, other in paired.pairs}
    order = [position_of[port] for port in target.program.inputs if port in position_of]
    if not len(ours) == len(theirs) == len(order) or [ours[n].shape for n in order] != [a.shape for a in theirs]:
        return None
    uses = input_uses(source.graph, ours)
    rows = _ROWS_FOR_EACH_EXPERT * experts
    shapes_tried = [[array.shape for array in ours]]
    for batch, steps in ((rows, _STEPS), (rows, 0), (0, max(rows, _STEPS))):
        arrays = _grown(ours, uses, batch, steps)
        if [array.shape for array in arrays] in shapes_tried:
            continue
        shapes_tried.append([array.shape for array in arrays])
        others = [arrays[n].astype(array.dtype) for n, array in zip(order, theirs, strict=True)]
        try:
            with warnings.catch_warnings(action="ignore"):
                return source.retraced(arrays), target.retraced(others)
        except Exception as error:  # a model refuses an input by raising whatever its author chose
            debug(f"no trace on inputs of the shapes {shapes_tried[-1]}: {error}")
    return None


def _grown(arrays: Sequence[np.ndarray], uses: Sequence[InputUse], batch: int, steps: int) -> list[np.ndarray]:
    """With at least so many rows, and steps in each."""
    random = np.random.default_rng(0)
    grown = []
    for array, use in zip(arrays, uses, strict=True):
        is_sequence = array.ndim > 2 or use.kind in (InputKind.INDICES, InputKind.MASK)
        for axis, size in enumerate([batch, steps if is_sequence else 0][: array.ndim]):
            array = np.take(array, range(max(size, array.shape[axis])), axis, mode="wrap")
        if use.kind is InputKind.INDICES:
            array = random.integers(use.rows, size=array.shape).astype(array.dtype)
        elif use.kind is InputKind.DATA and array.dtype.kind not in "iub":
            array = random.normal(size=array.shape).astype(array.dtype)
        elif use.kind is InputKind.LENGTHS:
            array = np.maximum(array, steps).astype(array.dtype)
        grown.append(array)
    return grown
