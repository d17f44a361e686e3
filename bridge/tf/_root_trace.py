"""`bridge.tf.trace`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bridge.core.checkpoint import CheckpointRecord, Naming
from bridge.core.errors import BridgeError
from bridge.core.tensor import TensorRecord
from bridge.migration.trace.traces import Trace, TraceRecord
from bridge.reads import spanning_shards
from bridge.tf import _normalization, _private, _static_state, _variables
from bridge.tf._call_inputs import CallInputs, gathered, label_of
from bridge.tf._captures import handles_of, local, parts_of
from bridge.tf._graph_nodes import GraphParser, TensorName
from bridge.tf._graph_values import GraphValues, Operand, Variable, tensor_of
from bridge.tf._graphs import GraphLowering
from bridge.tf._path_trace import GraphCall
from bridge.tf._tf_step import TfStep
from bridge.tf._trackables import PresentedRoot


def trace(
    root: Any,
    *inputs: Any,
    call: Callable[..., Any] | None = None,
    train: Callable[[], Any] | None = None,
    signature: str | None = None,
    feeds: str | Sequence[str] | None = None,
    fetches: str | Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Trace:
    """Records what a TF model computes, for `bridge.suggest` and `bridge.check`. No variable is changed.

    Args:
        root: What `bridge.tf.save` takes: a trackable, or a dict of them, such as a model and its optimizer. Or the
            path of a SavedModel, a TF1 checkpoint with its `.meta`, or a frozen graph, of which only operations that
            compute are run.
        *inputs: Arrays, tensors or `tf.TensorSpec`s, or nests of them. Anything else is passed on as it is.
        call: `call(*inputs)` runs the model, in inference mode. By default, `root(*inputs)`. Not for a path.
        train: `train()` takes one training step on a fixed batch, by updating the variables. It is only traced, and
            is run on copies. Not for a path.
        signature: For the path of a SavedModel that has several, the one to run.
        feeds: For a path, the name of the tensor that each array goes to, where the graph leaves a choice.
        fetches: For a path, the name of each output, where the graph leaves a choice.
        fixed: For a path, the values of tensors that are settings, such as `{"is_training:0": False}`.

    Returns:
        The trace.

    Example:
        >>> root = {"dense": {"kernel": tf.Variable(tf.ones((4, 2)))}}
        >>> bridge.tf.trace(root, np.ones((1, 4), np.float32), call=lambda x: x @ root["dense"]["kernel"])
        <Trace: 1 layer in TF>
    """
    _variables.require_eager()
    given = CallInputs(inputs)
    if isinstance(root, str | os.PathLike):
        if call is not None or train is not None:
            raise BridgeError("a path has its own graph, so it takes no call= or train=. Use signature= or fetches=")
        return GraphCall(root, given, signature, feeds, fetches, fixed or {}).trace(given.arrays)
    if any(option is not None for option in (signature, feeds, fetches, fixed)):
        raise BridgeError("signature=, feeds=, fetches= and fixed= are for a path. Say how to run a model with call=")
    if call is None and not callable(root):
        raise BridgeError(f"a {type(root).__name__} cannot be called. Say how to run it: call=model")
    named = _by_stored_names(root)
    step = None if train is None else _step_of(named, train)
    return _of_live_model(named, _members_of(named), given, root if call is None else call, step)


def _by_stored_names(root: Any) -> Any:
    """TF loads a TF1 SavedModel's variables into a list, but its files go by their names."""
    if isinstance(getattr(root, "graph", None), tf.Graph) and hasattr(root, "prune") and hasattr(root, "variables"):
        return {variable.name.removesuffix(":0"): variable for variable in root.variables}
    return root


class _Members(NamedTuple):
    """What a root holds, without its values. Finding it takes longer than a trace, and a check makes several."""

    objects: Sequence[Any]
    variables: Mapping[str, Any]  # by key


def _members_of(root: Any) -> _Members:
    state = PresentedRoot(root, True)
    keys = [tensor.key for tensor in state.checkpoint.tensors if tensor.key in state.variables]
    return _Members(state.objects, {key: state.variables[key] for key in keys})


def _of_live_model(
    root: Any, state: _Members, given: CallInputs, call: Callable[..., Any], step: TfStep | None = None
) -> Trace:
    if not any(variable.dtype == tf.float64 for variable in state.variables.values()):
        given.narrow()
    labels: list[str] = []

    def flat_call(*tensors: Any) -> list[Any]:
        with _attributes_kept(state.objects):
            _normalization.refresh(_normalization.among(state.objects))  # so that its copies are in the graph
            result = call(*given.nested(tensors))
        outputs = {label_of(path): leaf for path, leaf in _private.leaves_with_paths(result) if tf.is_tensor(leaf)}
        labels[:] = outputs
        return list(outputs.values())

    def retrace(others: Sequence[np.ndarray]) -> Trace:
        return _of_live_model(root, state, CallInputs(given.nested(others)), call)

    function = _concrete(flat_call, [tf.TensorSpec(array.shape, array.dtype) for array in given.arrays])
    known: set[int] = set()
    for variable in state.variables.values():
        known.update(*map(handles_of, parts_of(variable)))
    if any(known.isdisjoint(handles_of(variable)) for variable in function.variables):
        state = _members_of(root)  # the call has built the model
    tensors = [TensorRecord(key, _variables.source_of(variable), key=key) for key, variable in state.variables.items()]
    if given.are_real:
        spanning_shards.make_whole(CheckpointRecord("tf", "the TF object", tensors))
    values = GraphValues(given.are_real)
    operands: list[Operand] = list(map(values.input, given.labels, given.arrays))
    operands += _captured(function, tensors, state.variables, values)
    feeds = {TensorName.parse(tensor.name): operand for tensor, operand in zip(function.inputs, operands, strict=True)}
    fetches = [TensorName.parse(tensor.name) for tensor in function.structured_outputs]
    graph_def = function.graph.as_graph_def(add_shapes=True)
    lowering = GraphLowering(values, GraphParser(graph_def))
    program = values.finished(labels, lowering.run(graph_def.node, feeds, fetches))
    keys = {handle: key for key, variable in state.variables.items() for handle in handles_of(parts_of(variable)[0])}
    read = [keys[id(held)] for held in function.captured_inputs if id(held) in keys]
    arrays = given.arrays if given.are_real else None

    def present(naming: Naming) -> CheckpointRecord:
        presented = PresentedRoot(root, True, naming)
        return _static_state.with_static_state_aside(presented)

    return Trace(TraceRecord(program, arrays, root, present, retrace, step, read))


def _step_of(root: Any, train: Callable[[], Any]) -> TfStep:
    if not callable(train):
        raise BridgeError(f"train= is a function that takes one step, not a {type(train).__name__}")
    objects = PresentedRoot(root, True).objects

    def without_results() -> None:
        with _attributes_kept(objects):
            train()

    return TfStep(root, _concrete(without_results, []))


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
    """AutoGraph is slow, and only a model that branches in Python on a tensor, or takes its len, needs it."""
    try:
        return tf.function(function, autograph=False).get_concrete_function(*specs)
    except TypeError:  # which OperatorNotAllowedInGraphError is too
        return tf.function(function).get_concrete_function(*specs)


def _captured(
    function: Any, tensors: Sequence[TensorRecord], variables: Mapping[str, Any], values: GraphValues
) -> list[Operand]:
    """What the function reads besides its arguments. A variable outside the root counts as a constant."""
    by_handle: dict[int, Operand] = {}
    captured = set(map(id, function.captured_inputs))
    for tensor in tensors:
        parts = parts_of(variables[tensor.key])
        if all(captured.isdisjoint(handles_of(part)) for part in parts):
            continue
        spans = _variables.regions_of(variables[tensor.key], tensor.shape) if len(parts) > 1 else [None]
        for part, span in zip(parts, spans, strict=True):
            by_handle |= dict.fromkeys(handles_of(part), values.variable(tensor, span))
    for variable in function.variables:
        if by_handle.keys().isdisjoint(handles_of(variable)):
            constant = values.constant(tensor_of(gathered(tf.convert_to_tensor(variable))))
            by_handle |= dict.fromkeys(handles_of(variable), Variable(constant))
    return [by_handle.get(id(held)) or values.constant(local(held)) for held in function.captured_inputs]
