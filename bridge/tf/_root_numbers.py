"""The numbers that a live root computes with: in its layers' options, its modules' attributes and its code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import tensorflow as tf

from bridge.core.static_state import Group
from bridge.core.tensor import TensorRecord
from bridge.formats.tensorflow import baked_constants, flat_graph, graph_constants, graph_numbers, keras_operations
from bridge.formats.tensorflow.flat_graph import FlatGraph, GraphOp
from bridge.formats.tensorflow.graph_numbers import Uses
from bridge.keras_model import (
    call_order,
    custom_options,
    live_numbers,
    model_numbers,
    other_methods,
    own_code,
    reached_numbers,
    trial_calls,
    untracked_variables,
)
from bridge.keras_model.live_layers import is_layer, is_wired
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.own_code import OwnScopes
from bridge.keras_model.reached_values import ReachedValues
from bridge.tf import _function_graphs, _private, _trial_traces, _untracked_state
from bridge.tf._function_graphs import WHERE
from bridge.tf._trackables import PresentedRoot

_USES: WeakKeyDictionary[Any, Uses] = WeakKeyDictionary()  # so that a training loop pays once
_OF_A_WHOLE_TRACE = (NumberUse.SCOPE, NumberUse.SUSPECT, NumberUse.PROGRAM, NumberUse.TRAIT)


class RootNumbers(NamedTuple):
    lines: tuple[str, ...]
    arrays: list[Group]  # of the code that was written in Python, but for those that are known


def of(root: PresentedRoot, is_target: bool, known: Sequence[Group] = ()) -> RootNumbers:
    code = _PythonCode(is_target, known)
    numbers: list[Number] = []
    uses: Uses = {}
    modules = []
    places = {id(obj): "/".join(trail) for obj, trail in zip(root.objects, root.trails, strict=True)}
    for obj, trail in zip(root.objects, root.trails, strict=True):
        if isinstance(obj, tf.Module) and not is_layer(obj):
            kind = type(obj).__name__
            options = own_code.attributes(obj, is_target)
            held = custom_options.numbers(places[id(obj)] or kind, options, kind, Standing.HELD)
            numbers += model_numbers.of_place(places[id(obj)], (*held, *other_methods.numbers(obj)))
            modules.append(obj)
        for function in _function_graphs.written(obj):
            if not (is_layer(obj) and _private.name_of(function) in own_code.CALLS):  # a trial calls the layer
                numbers += model_numbers.of_place(places[id(obj)], code.of_function(function, obj))
        is_of_tf_keras = hasattr(obj, flat_graph.KERAS_API) or flat_graph.KERAS_API in trail
        for trace in _function_graphs.loaded(obj, only_signatures=is_of_tf_keras):
            uses |= _uses_of(trace, is_keras=root.checkpoint.convention == "keras")
    numbers += [*graph_numbers.flattened(uses), *code.of_plain_calls(modules, places)]
    has_other_code = bool(modules or uses or code.traced)
    of_layers, marks = live_numbers.of_layers(
        root.objects, places, is_target, code.of_model, has_other_code, code.traced
    )
    if uses and hasattr(root.objects[0], "signatures"):
        marks = graph_numbers.marks_of(numbers)
    leaves = {id(root.variables[leaf.key]): leaf for leaf in root.checkpoint.tensors if leaf.key in root.variables}
    untracked_variables.record_order(of_layers, leaves)
    if any(number.owner == model_numbers.OF_A_COMPILED_CALL for number in numbers):
        for leaf in leaves.values():
            call_order.as_a_leaf(leaf)
        untracked_variables.record_order(numbers, leaves)
    found = untracked_variables.with_values([*of_layers, *numbers], _untracked_state.reader(root))
    found = chain(found, _called_means(root, of_layers, leaves))
    return RootNumbers(model_numbers.lines(found, marks), code.arrays[len(known) :])


def _called_means(
    root: PresentedRoot, numbers: Sequence[Number], leaves: Mapping[int, TensorRecord]
) -> Iterator[Number]:
    """Those of Keras 2's adapted layers, by their own names."""
    called = {number.owner for number in numbers if number.use is NumberUse.CALLED}
    for layer in filter(is_layer, root.objects):
        if layer.name in called and (mean := leaves.get(id(vars(layer).get("adapt_mean")))):
            yield model_numbers.mark(mean.name, NumberUse.CALLED)


class _PythonCode:
    """Finds the numbers in a root's own code. For a target, `arrays` gathers its constant arrays after the `known`."""

    def __init__(self, is_target: bool, known: Sequence[Group]) -> None:
        self.is_target = is_target
        self.arrays = list(known)
        self.traced: set[int] = set()  # the objects that a function of some module reaches

    def of_model(self, model: Any, reached: ReachedValues) -> list[Number]:
        return trial_calls.steady(self._in_scopes(model, trace) for trace in _trial_traces.of_model(model, reached))

    def _in_scopes(self, model: Any, trace: Any) -> list[Number]:
        if (graph := _served_graph(trace)) is None:
            return []
        scopes = OwnScopes(model)
        self._add_arrays([op for op in graph.served if op.name in scopes])
        found = [model_numbers.mark(name, NumberUse.LAYER) for name in scopes.names]
        found += _untracked_state.variables_used(trace, graph)
        of_a_subclass = () if is_wired(model) else (NumberUse.ROUTE, NumberUse.CALLED)  # a configuration has its own
        for name, numbers in graph_numbers.uses(graph, WHERE, (), is_keras=True):
            if name in scopes:
                found += numbers
                found += [model_numbers.mark(number.owner, NumberUse.LAYER) for number in numbers if number.owner]
            elif not name:
                found += [n for n in numbers if n.use in (*_OF_A_WHOLE_TRACE, *of_a_subclass)]
            else:
                found += [
                    n if n.use is NumberUse.LOOKED_UP else n.explaining()
                    for n in numbers
                    if n.use is not NumberUse.SCOPE
                ]
        tried_on = model_numbers.of_tokens("", Standing.INNER, [str(trace.structured_input_signature)])
        found.append(tried_on._replace(use=NumberUse.TRIED_ON))
        specs = tf.nest.flatten(trace.structured_input_signature)
        inputs = [spec for spec in specs if isinstance(spec, tf.TensorSpec) and spec.shape.rank]
        return found if is_wired(model) else trial_calls.without_sizes(found, model, inputs)

    def of_function(self, function: Any, owner: Any) -> list[Number]:
        if custom_options.names_training(_private.name_of(function)) or own_code.trains(ReachedValues(function)):
            return []
        reached = ReachedValues(function, owner)
        found, by_default = self._of_served(function, reached)
        if _is_unseen(found) or not found:
            return [] if own_code.trains(reached) else found
        if not is_layer(owner) and any(number.use is NumberUse.FUNCTION for number in found):
            families = {number.family for number in found}
            self.traced |= {id(obj) for obj in reached.named.values() if obj is not owner and _is_shown(obj, families)}
        found = [*found, *reached_numbers.beyond_a_trace(_private.name_of(function), reached, by_default)]
        # With no signature, its export may have gone down other branches.
        return [*found, *reached_numbers.explanations(reached)] if function.input_signature is None else found

    def _of_served(self, function: Any, reached: ReachedValues) -> tuple[list[Number], list[Number]]:
        """Those of all its traces, and those of a call with its defaults."""
        traces = _private.traces_of(function)
        if traces and function.input_signature is not None:
            return (found := self._of_traces(traces)), found
        find = partial(self._of_trial, function, reached)
        tried = find() if self.is_target else trial_calls.once(function, reached, find)
        if not (traces and self.is_target):  # another process would not call it with the same arguments
            return tried, tried
        if _is_unseen(tried):
            return self._of_traces(traces) + tried, tried
        of_the_code = {(number.use, number.value) for number in tried}  # and not of some call's arguments
        found = [n if (n.use, n.value) in of_the_code else n.at_most(Standing.HELD) for n in self._of_traces(traces)]
        # A trace keeps the values that it was made with, whatever the code has now.
        return found if any(_private.takes_defaults(function, trace) for trace in traces) else found + tried, tried

    def of_plain_calls(self, modules: Sequence[Any], places: Mapping[int, str]) -> Iterator[Number]:
        """A module's `__call__` may do anything, so it is not run unless it is in some `tf.function`."""
        found: dict[int, set[Number]] = {}
        for module in reversed(modules):  # so that each leaves to those inside it what is theirs
            if id(module) not in self.traced and _is_called_plainly(module):
                reached = ReachedValues(module)
                inside = set().union(*(found.get(id(obj), ()) for obj in reached.named.values()))
                numbers = list(reached_numbers.numbers(type(module).__name__, reached))
                found[id(module)] = {number._replace(owner="") for number in numbers}
                own = [number for number in numbers if not number.owner or number._replace(owner="") not in inside]
                unseen = model_numbers.mark("", NumberUse.UNSEEN)  # a graph does not show which steps are its own
                yield from model_numbers.of_place(places[id(module)], [unseen, *own])

    def _of_trial(self, function: Any, reached: ReachedValues) -> list[Number]:
        name = _private.name_of(function)
        if not (traces := _trial_traces.of_function(function, reached)):
            return [model_numbers.mark(name, NumberUse.UNSEEN), *reached_numbers.numbers(name, reached)]
        return trial_calls.steady(self._of_traces([trace]) for trace in traces)

    def _of_traces(self, traces: Sequence[Any]) -> list[Number]:
        uses: Uses = {}
        for trace in traces:
            uses |= _uses_of(trace, is_keras=False)
            if self.is_target and (graph := _served_graph(trace)):
                self._add_arrays(graph.served)
        return graph_numbers.flattened(uses)

    def _add_arrays(self, ops: list[GraphOp]) -> None:
        """But for a Normalization layer's copies of its variables."""
        if self.is_target:
            copies = [op for found in keras_operations.statistics(ops) for op in (found.mean, found.variance)]
            sources = [graph_constants.source_of(op.node, WHERE) for op in copies]
            sources += [source for _, parts in self.arrays for source in parts.values() if source.shape]
            self.arrays += baked_constants.groups(ops, sources, WHERE)


def _is_shown(obj: Any, families: set[str]) -> bool:
    """A function that reaches a Keras model may use no more of it than one layer."""
    if not is_layer(obj):
        return True
    return any(model_numbers.family_of(layer.name) in families for layer in own_code.layers_in(obj))


def _is_unseen(numbers: Sequence[Number]) -> bool:
    return any(number.use is NumberUse.UNSEEN for number in numbers)


def _is_called_plainly(module: Any) -> bool:
    return not all(map(_private.is_function, own_code.of(module)))


def _uses_of(trace: Any, is_keras: bool) -> Uses:
    if trace not in _USES:
        found: Uses = {}
        if graph := _served_graph(trace):
            uses = graph_numbers.uses(graph, WHERE, (), is_keras)
            found = {key: None for key in uses if key[1][0].use is not NumberUse.ROUTE}  # a root has many traces
            found["", _untracked_state.variables_used(trace, graph)] = None
        _USES[trace] = found
    return _USES[trace]


def _served_graph(trace: Any) -> FlatGraph | None:
    if not trace.outputs:  # it only updates variables
        return None
    graph, _ = _function_graphs.opened(trace, {})
    return None if flat_graph.is_for_training(graph.entries[0].name, graph.served) else graph
