"""Calls a model's layers in the order that its configuration gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from bridge.core import limits
from bridge.core.regions import Shape
from bridge.keras_model.inbound_nodes import Arguments, Reference, arguments, references
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.variables import KerasModel, KerasVariable
from bridge.migration.trace.keras_config import keras_layers, unmodelled_settings
from bridge.migration.trace.keras_config.layer_call import Dialect, LayerCall, Tensors
from bridge.migration.trace.keras_config.sketch import NotUnderstood, SketchArray
from bridge.migration.trace.program import rounding_of

_MOST_CALLS = 200_000


class Wiring:
    """A builder of a whole model's program, layer by layer."""

    def __init__(self, model: KerasModel) -> None:
        self.dialect = Dialect.of(model)
        # The layers whose computation is not exactly known, with the cause. With any, the program must not be run.
        self.inexact: dict[str, str] = {}
        self.has_unknown_layers = False  # data is only taken to flow through those
        self._calls = 0
        self._inside: dict[str, list[KerasVariable]] = defaultdict(list)
        for entry in model.entries:
            for part in set(entry.trail[:-1]):
                self._inside[part].append(entry)

    def of_model(
        self, config: LayerConfig, inputs: Sequence[SketchArray], path: tuple[str, ...] = ()
    ) -> list[SketchArray]:
        if config.is_custom or config.kind not in ("Functional", "Model", "Sequential"):
            self._doubt(config, ["a subclass may compute more than its layers do"])
        if config.is_functional:
            return self._of_functional(config, inputs, path)
        for layer, following in zip(config.layers, [*config.layers[1:], None], strict=False):
            if layer.kind == "Merge" and layer.layers:  # Keras 1 could start with a merge of whole models
                inputs = [self.of_model(model, [x], path)[0] for model, x in zip(layer.layers, inputs, strict=False)]
            if layer.kind != "InputLayer":
                inputs = self._of_layer(layer, inputs, {}, path, following and following.input_shape)
        return list(inputs)

    def _of_functional(
        self, config: LayerConfig, inputs: Sequence[SketchArray], path: tuple[str, ...]
    ) -> list[SketchArray]:
        """A layer's later calls may need what comes after it, so the list is gone through until nothing is left."""
        made: dict[str, list[Sequence[SketchArray]]] = defaultdict(list)
        for reference, array in zip(references(config.options["input_layers"]), inputs, strict=False):
            made[reference.layer].append([array])
        calls = {layer.name: [arguments(node) for node in layer.calls] for layer in config.layers}
        shapes: dict[tuple[str, int, int], Any] = {}
        for given in chain(*calls.values()):
            shapes |= {found[:3]: found.shape for found in given.all_references()}
        wanted = references(config.options.get("output_layers"))
        # A nested model's own construction may count as its first call.
        numbers = [*(found[:2] for found in shapes), *(found[:2] for found in wanted)]
        skipped = {
            layer.name for layer in config.layers if layer.is_model and (layer.name, len(layer.calls)) in numbers
        }

        def array_at(reference: Reference) -> SketchArray | None:
            calls, number = made[reference.layer], reference.call - (reference.layer in skipped)
            outputs = calls[number] if 0 <= number < len(calls) else ()
            return outputs[reference.output] if 0 <= reference.output < len(outputs) else None

        is_moving = True
        while is_moving:
            is_moving = False
            for layer in config.layers:
                for given in calls[layer.name][len(made[layer.name]) :]:
                    found = [array_at(reference) for reference in given.all_references()]
                    if not found or None in found:
                        break
                    arrays, keywords = _filled(given, [array for array in found if array is not None])
                    if layer.is_model and given.input_names:
                        arrays = _in_declared_order(layer, given.input_names, arrays)
                    shape = shapes.get((layer.name, len(made[layer.name]), 0))
                    made[layer.name].append(self._of_layer(layer, arrays, keywords, path, shape))
                    is_moving = True
        results = [result for result in map(array_at, wanted) if result is not None]
        if not results or len(results) < len(wanted):
            raise NotUnderstood(f"the outputs of {config.name or 'the model'} cannot be followed from its inputs")
        return results

    def _of_layer(
        self,
        layer: LayerConfig,
        inputs: Sequence[SketchArray],
        keywords: Mapping[str, Any],
        path: tuple[str, ...],
        shape: Any,
    ) -> list[SketchArray]:
        self._calls += 1
        tensors = [*inputs, *chain(*(value for value in keywords.values() if isinstance(value, Tensors)))]
        if self._calls > _MOST_CALLS or not tensors:
            raise NotUnderstood("it has too many layers, or one with no input")
        x = tensors[0]
        path = (*path, layer.name)
        is_time_distributed = layer.kind == "TimeDistributed" and "layer" in layer.inner and x.rank > 2
        if layer.is_model or is_time_distributed:
            self._doubt(layer, unmodelled_settings.of_keywords(dict(keywords)))
        if layer.is_model:
            return self.of_model(layer, inputs, path)
        if is_time_distributed:
            if len(inputs) != 1 or layer.is_custom:
                self._doubt(layer, ["it has several inputs, or is not Keras's own"])
            return [self._of_each_frame(layer, x, path)]
        call = LayerCall(layer, x, inputs, keywords, self._entries(path), self.dialect)
        program = x.sketch.program
        program.rounding = max(program.rounding, _rounding_of_policy(layer.options.get("dtype")))
        first_op = len(program.ops)
        try:
            outputs = keras_layers.outputs(call)
        except NotUnderstood as error:
            self._doubt(layer, [str(error)])
            self.has_unknown_layers = True
            return [x.sketch.opaque(tensors, _shape_like(shape, x), layer.name)]
        operands = {array.value for array in outputs}.union(*(op.inputs for op in program.ops[first_op:]))
        self._doubt(layer, unmodelled_settings.of_call(call, operands))
        return outputs

    def _of_each_frame(self, layer: LayerConfig, x: SketchArray, path: tuple[str, ...]) -> SketchArray:
        inner = layer.inner["layer"]
        frames = [x.reshape((-1, *x.shape[2:]))]
        if inner.is_model:
            result = self.of_model(inner, frames, path)[0]
        else:
            result = self._of_layer(replace(inner, name=layer.name), frames, {}, path[:-1], None)[0]
        return result.reshape((*x.shape[:2], *result.shape[1:]))

    def _doubt(self, layer: LayerConfig, causes: Iterable[str]) -> None:
        for cause in causes:
            self.inexact.setdefault(layer.name, f"{layer.kind}: {cause}")

    def _entries(self, path: tuple[str, ...]) -> list[KerasVariable]:
        """With their trails cut to start at the layer. One that two models share is stored in only one of them."""
        found = self._inside.get(path[-1], [])
        for choice in (lambda e: e.trail[: len(path)] == path, lambda e: len(path) > 1 and e.trail[0] == path[0]):
            if chosen := list(filter(choice, found)):
                found = chosen
                break
        else:
            found = [entry for entry in found if entry.name.startswith(f"{path[-1]}/")]
        return [replace(entry, trail=entry.trail[entry.trail.index(path[-1]) :]) for entry in found]


def input_names(config: LayerConfig) -> list[str]:
    """What a functional model's inputs go by in a dict, in the order in which it takes them."""
    declared = config.options["input_layers"]
    if isinstance(declared, dict) and len(declared) == len(references(declared)):
        return sorted(declared)
    return [found.layer for found in references(declared)]


def _in_declared_order(model: LayerConfig, names: Sequence[str], arrays: list[SketchArray]) -> list[SketchArray]:
    if len(arrays) == 1:
        return arrays
    if not model.is_functional or len(names) != len(arrays) or not set(input_names(model)) <= set(names):
        raise NotUnderstood(f"{model.name} is given a dict whose keys are not the names of its inputs")
    return [arrays[names.index(name)] for name in input_names(model)]


def _filled(given: Arguments, arrays: Sequence[SketchArray]) -> tuple[list[SketchArray], dict[str, Any]]:
    """A call's inputs and keywords, with these arrays for its references."""
    keywords = dict(given.keywords)
    start = len(given.inputs)
    for name in sorted(keywords):
        if count := len(references(keywords[name])):
            keywords[name] = Tensors(arrays[start : start + count])
            start += count
    return list(arrays[: len(given.inputs)]), keywords


def _rounding_of_policy(policy: Any) -> float:
    if isinstance(policy, dict) and isinstance(policy.get("config"), dict):
        policy = policy["config"].get("name")
    return rounding_of(str(policy).removeprefix("mixed_"))


def _shape_like(recorded: Any, x: SketchArray) -> Shape:
    """What the file records, with the input's sizes where it has none."""
    if not isinstance(recorded, list) or not 0 < len(recorded) <= limits.RANK:
        return x.shape
    return tuple(size if type(size) is int else x.shape[min(axis, x.rank - 1)] for axis, size in enumerate(recorded))
