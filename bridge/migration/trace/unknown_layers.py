"""The values whose order is in doubt, since a layer that no configuration explains may have transposed them."""

from __future__ import annotations

from math import prod

from bridge.migration.trace.operations import ContractionOp, ConvolutionOp, ReshapeOp, UnknownLayerOp, Value
from bridge.migration.trace.program import Program


def flattened_after_one(program: Program) -> dict[Value, str]:
    """Each with the layer's name. An image that was transposed and then flattened fits the same kernel."""
    if not any(isinstance(op, UnknownLayerOp) for op in program.ops):  # no real trace has one
        return {}
    images: dict[Value, str] = {}
    flattened: dict[Value, str] = {}
    for op in program.ops:
        if not op.inputs or isinstance(op, ContractionOp | ConvolutionOp):
            continue
        before, after = (program.shapes[value] or () for value in (op.inputs[0], op.output))
        for found in (images, flattened):
            if layers := [found[value] for value in op.inputs if value in found]:
                found[op.output] = layers[0]
        if isinstance(op, UnknownLayerOp) and sum(size > 1 for size in before[1:]) > 1:
            images[op.output] = op.name
        joins_axes = len(after) < len(before) and prod(after) == prod(before) and after[-1:] > before[-1:]
        if isinstance(op, ReshapeOp | UnknownLayerOp) and joins_axes and op.output in images:
            flattened[op.output] = images[op.output]
    return flattened
