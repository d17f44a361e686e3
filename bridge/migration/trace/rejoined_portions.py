"""The portions of a kernel's outputs that are cut apart only to be put together again, as by a rotary embedding.

Whether and where such a function slices is a matter of spelling, so its portions are no layers of their own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from bridge.migration.trace.operations import (
    BroadcastOp,
    ConcatenateOp,
    Op,
    Pointwise,
    ReshapeOp,
    TransposeOp,
    Value,
    applies,
)
from bridge.migration.trace.program import Program
from bridge.migration.trace.weight_use import OutputSubset, Use

_ARITHMETIC = (Pointwise.NEGATE, Pointwise.MULTIPLY, Pointwise.ADD, Pointwise.SUBTRACT)


def record(program: Program, narrowed: Mapping[Value, Sequence[OutputSubset]]) -> None:
    """Fills in each use's `rejoined`. `narrowed` has the results of slices."""
    made_of: dict[Value, list[OutputSubset]] = {}
    for op in program.ops:
        operands = [made_of[value] for value in op.inputs if value in made_of]
        if narrowed.get(op.output):
            made_of[op.output] = list(narrowed[op.output])
        elif operands and isinstance(op, ConcatenateOp):
            made_of[op.output] = _rejoin(operands)
        elif operands and _keeps_portions(op):
            distinct = {id(portion): portion for operand in operands for portion in operand}
            made_of[op.output] = list(distinct.values())


def _keeps_portions(op: Op) -> bool:
    return isinstance(op, ReshapeOp | TransposeOp | BroadcastOp) or applies(op, *_ARITHMETIC)


def _rejoin(operands: Sequence[Sequence[OutputSubset]]) -> list[OutputSubset]:
    """Returns the portions that a concatenation has put together again."""
    parts_of: dict[Use, dict[bytes, np.ndarray]] = defaultdict(dict)
    operands_with: Counter[Use] = Counter()
    for operand in operands:
        operands_with.update({portion.use for portion in operand})
        for use, outputs in operand:
            parts_of[use][outputs.tobytes()] = outputs
    wholes = []
    for use, parts in parts_of.items():
        if len(parts) > 1 and operands_with[use] > 1:
            whole = np.unique(np.concatenate(list(parts.values())))
            use.rejoined[whole.tobytes()] = sorted(parts.values(), key=lambda outputs: outputs[0])
            use.portions[whole.tobytes()] = whole
            wholes.append(OutputSubset(use, whole))
    return wholes
