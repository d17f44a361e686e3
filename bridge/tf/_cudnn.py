"""cuDNN's recurrent operations, as the plain products that they stand for. Those show weights, and need no GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import tensorflow as tf

from bridge.migration.trace.operations import ConcatenateOp, Op, ReshapeOp, SliceOp, Value
from bridge.migration.trace.program import Program
from bridge.tf._graph_nodes import GraphNode
from bridge.tf._graph_values import Inline

OPS = ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
_GATES = {b"lstm": 4, b"gru": 3}


class _Segment(NamedTuple):
    """A run of the elements of a vector."""

    vector: Value
    start: int
    size: int


class _Gate(NamedTuple):
    """The weights of one gate. The kernels are (units, inputs)."""

    kernel: Any
    recurrent_kernel: Any
    bias: Any
    recurrent_bias: Any

    def of_input(self, x: Any) -> Any:
        return tf.matmul(x, self.kernel, transpose_b=True) + self.bias

    def of_state(self, h: Any) -> Any:
        return tf.matmul(h, self.recurrent_kernel, transpose_b=True) + self.recurrent_bias


def unrolled(program: Program, inline: Inline, node: GraphNode, inputs: Sequence[Value]) -> list[Value]:
    """Its outputs. Nothing, unless it is one LSTM or GRU layer in one direction, as Keras's are."""
    x, h, c, parameters, *lengths = inputs
    x_shape, h_shape = program.shapes[x], program.shapes[h]
    count = _GATES.get(node.attributes["rnn_mode"])
    is_plain = node.attributes["direction"] == b"unidirectional" and not node.attributes.get("num_proj")
    if not (count and is_plain and x_shape and h_shape):
        return []
    units = h_shape[-1]
    shapes = [(units, x_shape[-1])] * count + [(units, units)] * count + [(units,)] * 2 * count
    if program.shapes[parameters] != (sum(map(prod, shapes)),):
        return []
    op_of = {op.output: op for op in program.ops}
    segments = []
    start = 0
    for shape in shapes:
        segments.append(_origin(program, op_of, _Segment(parameters, start, prod(shape))))
        start += prod(shape)

    def layer(x: Any, h: Any, c: Any, *others: Any) -> list[Any]:
        parts = []
        for vector, segment, shape in zip(others, segments, shapes, strict=False):
            parts.append(tf.reshape(vector[segment.start : segment.start + segment.size], shape))
        gates = [_Gate(*parts[number::count]) for number in range(count)]
        time_axis = 0 if node.attributes.get("time_major", True) else 1
        return _layer(gates, x, h, c, others[-1] if lengths else None, time_axis)

    operands = [x, h, c, *(segment.vector for segment in segments)]
    dtypes = [node.attributes["T"]] * len(operands) + [tf.int32] * len(lengths)
    return inline(layer, [*operands, *lengths], dtypes)


def _origin(program: Program, op_of: Mapping[Value, Op], segment: _Segment) -> _Segment:
    """The same elements, before they were packed together with others."""
    op = op_of.get(segment.vector)
    if op is None or any(len(program.shapes[value] or ()) != 1 for value in op.inputs):
        return segment
    start = segment.start
    if isinstance(op, ReshapeOp) and isinstance(op_of.get(op.inputs[0]), SliceOp | ConcatenateOp):
        return _origin(program, op_of, segment._replace(vector=op.inputs[0]))
    if isinstance(op, SliceOp) and op.slices[0].step in (None, 1):
        (length,) = program.shapes[op.inputs[0]] or ()
        return _origin(program, op_of, _Segment(op.inputs[0], start + op.slices[0].indices(length)[0], segment.size))
    if isinstance(op, ConcatenateOp):
        for part in op.inputs:
            (length,) = program.shapes[part] or ()
            if 0 <= start <= length - segment.size:
                return _origin(program, op_of, _Segment(part, start, segment.size))
            start -= length
    return segment


def _layer(gates: Sequence[_Gate], x: Any, h: Any, c: Any, lengths: Any, time_axis: int) -> list[Any]:
    """Past a sequence's end, its state stays and its outputs are zero."""
    is_lstm = len(gates) == _GATES[b"lstm"]
    states = [tf.squeeze(state, time_axis) for state in ([h, c] if is_lstm else [h])]
    outputs = []
    for time, step in enumerate(tf.unstack(x, axis=time_axis)):
        new = _lstm(gates, step, *states) if is_lstm else _gru(gates, step, *states)
        output = new[0]
        if lengths is not None:
            is_inside = tf.expand_dims(lengths > time, 1)
            output = tf.where(is_inside, output, 0.0)
            new = [tf.where(is_inside, after, before) for after, before in zip(new, states, strict=True)]
        outputs.append(output)
        states = new
    last = [tf.expand_dims(state, time_axis) for state in states]
    return [tf.stack(outputs, time_axis), last[0], last[-1]]


def _lstm(gates: Sequence[_Gate], x: Any, h: Any, c: Any) -> list[Any]:
    i, f, g, o = (gate.of_input(x) + gate.of_state(h) for gate in gates)
    c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
    return [tf.sigmoid(o) * tf.tanh(c), c]


def _gru(gates: Sequence[_Gate], x: Any, h: Any) -> list[Any]:
    reset, update = (tf.sigmoid(gate.of_input(x) + gate.of_state(h)) for gate in gates[:2])
    candidate = tf.tanh(gates[2].of_input(x) + reset * gates[2].of_state(h))
    return [(1 - update) * candidate + update * h]
