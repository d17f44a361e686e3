"""Calls a model's layers in the order that its configuration gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.core.regions import Shape
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.variables import KerasModel, KerasVariable
from bridge.migration.trace.keras_config import keras_layers
from bridge.migration.trace.keras_config.layer_call import Dialect, LayerCall
from bridge.migration.trace.keras_config.sketch import NotUnderstood, SketchArray

_MOST_CALLS = 200_000


class Reference(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int
    shape: Any = None  # Keras 3 records it


def references(node: Any, depth: int = 0) -> Iterator[Reference]:
    """All that a nest holds, in order."""
    if depth > limits.NESTING:
        raise NotUnderstood("its inputs are nested too deeply")
    if found := _as_reference(node):
        yield found
        if isinstance(node, list):
            yield from references(node[3:], depth + 1)  # Keras 2 keeps a call's keywords with its first input
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from references(item, depth + 1)


def _as_reference(node: Any) -> Reference | None:
    shape = None
    if isinstance(node, dict) and node.get("class_name") == "__keras_tensor__" and isinstance(node.get("config"), dict):
        node, shape = node["config"].get("keras_history"), node["config"].get("shape")
    if isinstance(node, list) and [type(item) for item in node[:3]] == [str, int, int]:
        return Reference(node[0], node[1], node[2], shape)
    return None


def _arguments(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """A call's positional arguments and its keywords. An operator's numbers go by their positions, "0" and "1"."""
    if isinstance(node, dict) and isinstance(node.get("args"), list) and isinstance(node.get("kwargs"), dict):
        numbers = {str(at): value for at, value in enumerate(node["args"]) if isinstance(value, int | float)}
        return node["args"], numbers | node["kwargs"]
    items = [node] if not isinstance(node, list) or (node and isinstance(node[0], str)) else node
    first = items[0] if items and isinstance(items[0], list) else []
    keywords = dict(first[3]) if len(first) == 4 and isinstance(first[3], dict) else {}
    if first[:1] == ["_CONSTANT_VALUE"] and len(first) > 2:
        return [], {"0": first[2]} | keywords
    return [item[:3] if _as_reference(item) and isinstance(item, list) else item for item in items], keywords


class Wiring:
    """`opaque` has the layers whose computation is not known, with the cause. Data is taken to flow through them."""

    def __init__(self, model: KerasModel) -> None:
        major = int(model.version[0]) if model.version[:1] in ("0", "1", "2", "3") else 2
        self.dialect = Dialect(major, model.convention == "keras on theano")
        self.opaque: dict[str, str] = {}
        self.masks_zeros = False
        self._calls = 0
        self._inside: dict[str, list[KerasVariable]] = defaultdict(list)
        for entry in model.entries:
            for part in set(entry.trail[:-1]):
                self._inside[part].append(entry)

    def of_model(
        self, config: LayerConfig, inputs: Sequence[SketchArray], path: tuple[str, ...] = ()
    ) -> list[SketchArray]:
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
        shapes = {found[:3]: found.shape for layer in config.layers for found in references(layer.calls)}
        wanted = list(references(config.options.get("output_layers")))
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
                for node in layer.calls[len(made[layer.name]) :]:
                    positional, keywords = _arguments(node)
                    found = [array_at(reference) for reference in references([positional, keywords])]
                    if not found or None in found:
                        break
                    arrays = [replace(array) for array in found if array is not None]
                    at = len(list(references(positional)))
                    for name, value in keywords.items():
                        if count := len(list(references(value))):
                            keywords[name], at = arrays[at], at + count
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
        if self._calls > _MOST_CALLS or not inputs:
            raise NotUnderstood("it has too many layers, or one with no input")
        x, path = inputs[0], (*path, layer.name)
        if layer.is_model:
            return self.of_model(layer, inputs, path)
        if layer.kind == "TimeDistributed" and "layer" in layer.inner and x.rank > 2:
            inner, frames = layer.inner["layer"], [x.reshape((-1, *x.shape[2:]))]
            if inner.is_model:
                result = self.of_model(inner, frames, path)[0]
            else:
                result = self._of_layer(replace(inner, name=layer.name), frames, {}, path[:-1], None)[0]
            return [result.reshape((*x.shape[:2], *result.shape[1:]))]
        self.masks_zeros |= bool(layer.options.get("mask_zero"))
        try:
            return keras_layers.outputs(LayerCall(layer, inputs, keywords, self._entries(path), self.dialect))
        except NotUnderstood as error:
            self.opaque.setdefault(layer.name, f"{layer.kind}: {error}")
            return [x.sketch.opaque(inputs, _shape_like(shape, x), layer.name)]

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


def _shape_like(recorded: Any, x: SketchArray) -> Shape:
    """What the file records, with the input's sizes where it has none."""
    if not isinstance(recorded, list) or not 0 < len(recorded) <= limits.RANK:
        return x.shape
    return tuple(size if type(size) is int else x.shape[min(axis, x.rank - 1)] for axis, size in enumerate(recorded))
