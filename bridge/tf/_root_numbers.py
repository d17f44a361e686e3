"""The numbers that a live root computes with: in its layers' options, its modules' attributes and its functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import tensorflow as tf

from bridge.core.static_state import Group
from bridge.formats.tensorflow import baked_constants, flat_graph, graph_constants, graph_numbers, keras_operations
from bridge.formats.tensorflow.flat_graph import FlatGraph
from bridge.formats.tensorflow.graph_numbers import Uses
from bridge.keras_model import custom_options, given_arrays, live_numbers, model_numbers
from bridge.keras_model.live_layers import is_layer
from bridge.keras_model.model_numbers import Number, Standing
from bridge.tf import _function_graphs, _private
from bridge.tf._function_graphs import WHERE
from bridge.tf._reached_values import ReachedValues
from bridge.tf._trackables import PresentedRoot

_USES: WeakKeyDictionary[Any, Uses] = WeakKeyDictionary()  # so that a training loop pays once


class RootNumbers(NamedTuple):
    lines: tuple[str, ...]
    arrays: list[Group]  # of the functions that were written in Python, but for those that are known


def of(root: PresentedRoot, is_target: bool, known: Sequence[Group] = ()) -> RootNumbers:
    numbers: list[Number] = []
    uses: Uses = {}
    arrays = list(known)
    has_other_code = False
    for obj, trail in zip(root.objects, root.trails, strict=True):
        if isinstance(obj, tf.Module) and not is_layer(obj):
            kind = type(obj).__name__
            options = custom_options.of_attributes(obj, is_target)
            numbers += custom_options.numbers("/".join(trail) or kind, options, kind, Standing.HELD)
            has_other_code = True
        for function in _function_graphs.written(obj):
            traces = _private.traces_of(function)
            if is_target and not traces:
                numbers += _of_untraced(function, obj)
            elif is_target or function.input_signature is not None:  # any other process would trace it alike
                for trace in traces:
                    uses |= _uses_of(trace, is_keras=False)
                    if is_target:
                        arrays += _arrays_of(trace, arrays)
        is_of_tf_keras = hasattr(obj, flat_graph.KERAS_API) or flat_graph.KERAS_API in trail
        for trace in _function_graphs.loaded(obj, only_signatures=is_of_tf_keras):
            uses |= _uses_of(trace, is_keras=root.checkpoint.convention == "keras")
    numbers += graph_numbers.flattened(uses)
    of_layers, marks = live_numbers.of_layers(root.objects, is_target, has_other_code or bool(numbers))
    if uses and hasattr(root.objects[0], "signatures"):
        marks = graph_numbers.marks_of(numbers)
    return RootNumbers(model_numbers.lines([*of_layers, *numbers], marks), arrays[len(known) :])


def _of_untraced(function: Any, obj: Any) -> Iterator[Number]:
    """Its options are its own values, and any statistics in reach. Other values only explain a graph's."""
    name = getattr(function.python_function, "__name__", "function")  # as TF calls a partial
    if flat_graph.is_for_training(name, ()):
        return
    reached = ReachedValues(function, obj)
    closure = getattr(getattr(function.python_function, "__code__", None), "co_freevars", ())
    for (option, _), value in reached.named.items():
        is_own = option in closure or getattr(obj, "__dict__", {}).get(option) is value
        found = custom_options.numbers(name, custom_options.among({option: value}, is_own), "")
        yield from (number for number in found if is_own or number.standing is Standing.OPTION)
    for value in (*reached.spelled, *reached.named.values()):
        if (values := given_arrays.numeric(value)) is not None:
            yield from model_numbers.of_elements(values)


def _uses_of(trace: Any, is_keras: bool) -> Uses:
    if trace not in _USES:
        graph = _served_graph(trace)
        _USES[trace] = graph_numbers.uses(graph, WHERE, (), is_keras) if graph else {}
    return _USES[trace]


def _arrays_of(trace: Any, known: Sequence[Group]) -> list[Group]:
    """But for the known ones, and a Normalization layer's copies of its variables."""
    graph = _served_graph(trace)
    if graph is None:
        return []
    copies = [op for _, *constants in keras_operations.statistics(graph.served) for op in constants]
    sources = [graph_constants.source_of(op.node, WHERE) for op in copies]
    sources += [source for _, parts in known for source in parts.values() if source.shape]
    return baked_constants.groups(graph.served, sources, WHERE)


def _served_graph(trace: Any) -> FlatGraph | None:
    graph, _ = _function_graphs.opened(trace, {})
    return None if flat_graph.is_for_training(graph.entries[0].name, graph.served) else graph
