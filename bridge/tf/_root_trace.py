"""`bridge.tf.trace`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.experimental import dtensor

from bridge.core import regions
from bridge.core.errors import BridgeError
from bridge.migration.trace import low_rank
from bridge.migration.trace.operations import SliceOp, Value
from bridge.migration.trace.program import Engine, Instruction, Port, Program
from bridge.migration.trace.traces import Trace, TraceRecord
from bridge.tf import _float32_nodes, _normalization, _private, _variables
from bridge.tf._graphs import GraphLowering, Operand, Variable
from bridge.tf._trackables import PresentedRoot

_SIZE_OF_AN_OPEN_AXIS = 2  # more than one, so that the axis is not taken for a broadcast


def trace(root: Any, *inputs: Any, call: Callable[..., Any] | None = None) -> Trace:
    """Records what a TF model computes, for `bridge.suggest` and `bridge.check`. No variable is changed.

    Args:
        root: What `bridge.tf.save` takes: a trackable, or a dict of them, such as a model and its optimizer.
        *inputs: Arrays, tensors or `tf.TensorSpec`s, or nests of them. Anything else is passed on as it is.
        call: `call(*inputs)` runs the model, in inference mode. By default, `root(*inputs)`.

    Returns:
        The trace.

    Example:
        >>> root = {"dense": {"kernel": tf.Variable(tf.ones((4, 2)))}}
        >>> bridge.tf.trace(root, np.ones((1, 4), np.float32), call=lambda x: x @ root["dense"]["kernel"])
        <Trace: 1 layer in TF>
    """
    _variables.require_eager()
    if call is None and not callable(root):
        raise BridgeError(f"a {type(root).__name__} cannot be called. Say how to run it: call=model")
    labelled = _private.leaves_with_paths(inputs)
    arrays = {position: found for position, (_, leaf) in enumerate(labelled) if (found := _array_of(leaf)) is not None}
    state = PresentedRoot(root, True)
    if not any(variable.dtype == tf.float64 for variable in state.variables.values()):
        arrays = {position: _narrowed(array) for position, array in arrays.items()}
    can_run = not any(isinstance(array, tf.TensorSpec) for array in arrays.values())

    def nested(tensors: Sequence[Any]) -> Any:
        given = dict(zip(arrays, tensors, strict=True))
        return tf.nest.pack_sequence_as(inputs, [given.get(n, leaf) for n, (_, leaf) in enumerate(labelled)])

    def retrace(others: Sequence[np.ndarray]) -> Trace:
        return trace(root, *nested(others), call=call)

    def flat_call(*tensors: Any) -> dict[str, Any]:
        arguments = nested(tensors)
        with _attributes_kept(state.objects):
            _normalization.refresh(_normalization.among(state.objects))  # so that its copies are in the graph
            result = (root if call is None else call)(*arguments)
        outputs = [(_label(path), leaf) for path, leaf in _private.leaves_with_paths(result) if tf.is_tensor(leaf)]
        labels[:] = [label for label, _ in outputs]
        return dict(outputs)

    labels: list[str] = []
    function = _concrete(flat_call, [tf.TensorSpec(array.shape, array.dtype) for array in arrays.values()])
    program = Program(Engine("TF", _tensor_of, _float32_nodes.without_tensor_float_32))
    lowering = GraphLowering(program, function.graph.as_graph_def(add_shapes=True), {})
    operands: list[Operand] = []
    for position, array in arrays.items():
        operands.append(value := program.value(tuple(array.shape)))
        program.inputs.append(Port(_label(labelled[position][0]), value))
        if can_run:
            lowering.arrays[value] = _tensor_of(array)
    known = {
        id(handle) for variable in state.variables.values() for part in _parts(variable) for handle in _handles(part)
    }
    if any(id(_handles(variable)[0]) not in known for variable in function.variables):
        state = PresentedRoot(root, True)  # the call has built the model
    operands += _captured(function, state, lowering, can_run)
    feeds = {tensor.name: operand for tensor, operand in zip(function.inputs, operands, strict=True)}
    results = lowering.run(feeds, [function.structured_outputs[label].name for label in labels])
    program.outputs = [
        Port(label, value) for label, value in zip(labels, results, strict=True) if isinstance(value, int)
    ]
    low_rank.separate(program)
    program.prune()
    copies = list(arrays.values()) if can_run else None
    return Trace(
        TraceRecord(program, copies, root, lambda naming: PresentedRoot(root, True, naming).checkpoint, retrace)
    )


@contextmanager
def _attributes_kept(objects: Sequence[Any]) -> Iterator[None]:
    """A call that stores a result on its model would leave a symbolic tensor there."""
    before = [(vars(obj), dict(vars(obj))) for obj in objects if hasattr(obj, "__dict__")]
    try:
        yield
    finally:
        for now, then in before:
            for name, value in list(now.items()):
                if value is not then.get(name) and any(map(tf.is_symbolic_tensor, tf.nest.flatten(value))):
                    if name in then:
                        now[name] = then[name]
                    else:
                        del now[name]


def _concrete(function: Callable[..., Any], specs: Sequence[Any]) -> Any:
    """AutoGraph is slow, and only a model that branches in Python on a tensor needs it."""
    try:
        return tf.function(function, autograph=False).get_concrete_function(*specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        return tf.function(function).get_concrete_function(*specs)


def _captured(function: Any, state: PresentedRoot, lowering: GraphLowering, can_run: bool) -> list[Operand]:
    """What the function reads besides its arguments. A variable outside the root counts as a constant."""
    program = lowering.program
    by_handle: dict[int, Operand] = {}
    handles = {id(handle) for handle in function.captured_inputs}
    for tensor in state.checkpoint.tensors:
        if tensor.key not in state.variables:
            continue
        variable = state.variables[tensor.key]
        parts = _parts(variable)
        if handles.isdisjoint(id(handle) for part in parts for handle in _handles(part)):
            continue
        value = program.weights[tensor.key] = program.value(tensor.shape)
        if can_run:
            lowering.arrays[value] = _tensor_of(tensor.read())
        spans = _variables.regions_of(variable, tensor.shape) if len(parts) > 1 else [None]
        for part, span in zip(parts, spans, strict=True):
            own = Variable(value if span is None else _rows(lowering, value, span))
            by_handle |= dict.fromkeys(map(id, _handles(part)), own)
    for variable in function.variables:
        if not any(id(handle) in by_handle for handle in _handles(variable)):
            constant = lowering.constant(_tensor_of(_gathered(tf.convert_to_tensor(variable))))
            by_handle |= dict.fromkeys(map(id, _handles(variable)), Variable(constant))
    return [by_handle.get(id(held)) or lowering.constant(_local(held)) for held in function.captured_inputs]


def _parts(variable: Any) -> list[Any]:
    return list(variable.variables) if _private.is_sharded_variable(variable) else [variable]


def _handles(variable: Any) -> list[Any]:
    """A mirrored variable has one for each device."""
    return [copy.handle for copy in getattr(variable, "values", None) or [variable]]


def _rows(lowering: GraphLowering, value: Value, span: regions.Region) -> Value:
    """One part of a ShardedVariable."""
    slices = tuple(slice(*ends) for ends in span)
    part = lowering.program.derive(SliceOp, [value], regions.extent(span), slices)
    lowering.program.instructions.append(Instruction(lambda array: [array[slices]], [value], [part]))
    if value in lowering.arrays:
        lowering.arrays[part] = lowering.arrays[value][slices]
    return part


def _array_of(leaf: Any) -> Any:
    """A NumPy copy of an input, a spec with no open axis, or None for what is no array."""
    if isinstance(leaf, tf.TensorSpec):
        return tf.TensorSpec([size or _SIZE_OF_AN_OPEN_AXIS for size in leaf.shape], leaf.dtype)
    if isinstance(leaf, tf.Tensor):
        return _gathered(leaf)
    if hasattr(leaf, "__array__"):
        return np.array(leaf)
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not tf.is_tensor(leaf):  # JAX's ShapeDtypeStruct
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    return None


def _narrowed(array: Any) -> Any:
    """NumPy's default is float64, which an eager call would convert and a traced one would refuse."""
    return array.astype(np.float32) if isinstance(array, np.ndarray) and array.dtype == np.float64 else array


def _local(tensor: Any) -> Any:
    return _tensor_of(_gathered(tensor)) if dtensor.is_dtensor(tensor) else tensor


def _gathered(tensor: Any) -> np.ndarray:
    if dtensor.is_dtensor(tensor):
        replicated = dtensor.Layout.replicated(dtensor.fetch_layout(tensor).mesh, tensor.shape.rank)
        tensor = dtensor.unpack(dtensor.relayout(tensor, replicated))[0]
    return np.array(tensor.numpy(), object if tensor.dtype == tf.string else None)


def _tensor_of(array: np.ndarray) -> Any:
    return _float32_nodes.widened(tf.convert_to_tensor(array))


def _label(path: Sequence[object]) -> str:
    return "/".join(map(str, path))
