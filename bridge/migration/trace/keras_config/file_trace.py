"""A Keras file as a traced model, on the inputs that the other side was traced on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import some
from bridge.core.regions import Shape
from bridge.keras_model.model_config import LayerConfig
from bridge.migration.trace.keras_config import found_configs
from bridge.migration.trace.keras_config.model_graph import Wiring, references
from bridge.migration.trace.keras_config.sketch import NotUnderstood, Sketch
from bridge.migration.trace.program import Port, Program
from bridge.migration.trace.traces import Traced

# From the other side's input to Keras's, which has a batch, and may have its channels at the other end.
_LAYOUTS: Sequence[Callable[[np.ndarray], np.ndarray]] = (
    lambda x: x,
    lambda x: np.moveaxis(x, -1, 1) if x.ndim > 2 else x,
    lambda x: np.moveaxis(x, 1, -1) if x.ndim > 2 else x,
    lambda x: x[None],
    lambda x: np.moveaxis(x, 0, -1)[None] if x.ndim > 1 else x,
)


class FileTrace(NamedTuple):
    traced: Traced | None
    remark: str = ""  # why there is none, or why it cannot run


def of_file(state: CheckpointRecord, other: Traced) -> FileTrace:
    model = found_configs.model_of(state)
    if model is None:
        return FileTrace(None)
    if model.config is None or not model.config.is_model:
        return FileTrace(None, f"paired by names and shapes: {state.path} does not say how its layers are connected")
    sketch, wiring = Sketch(), Wiring(model)
    program = sketch.program
    try:
        labels, arrays, is_given = _inputs(model.config, other)
        inputs = [sketch.new(array.shape) for array in arrays]
        outputs = wiring.of_model(model.config, inputs)
    except NotUnderstood as error:
        return FileTrace(None, f"paired by names and shapes: in {state.path}, {error}")
    program.inputs = [Port(label, array.value) for label, array in zip(labels, inputs, strict=True)]
    names = _output_labels(model.config, len(outputs), other)
    program.outputs = [Port(name, array.value) for name, array in zip(names, outputs, strict=True)]
    program.prune()
    name_of = {tensor.key: tensor.name for tensor in state.tensors}
    if not program.weights or not program.weights.keys() <= name_of.keys():
        return FileTrace(None, f"paired by names and shapes: the layers of {state.path} do not lead to its weights")
    program = replace(program, weights={name_of[key]: value for key, value in program.weights.items()})
    cause = ""
    if wiring.opaque:
        cause = (
            f"the file does not say all that {some([f'{n} ({why})' for n, why in wiring.opaque.items()], 3)} computes"
        )
    elif not is_given:
        cause = "the trace's inputs do not fit the file's model"
    elif wiring.masks_zeros and other.can_run and not all(array.all() and np.ptp(array) for array in arrays):
        cause = "the file's model masks zeros. Trace varied inputs that have none"
    if cause:
        return FileTrace(Traced(program, None, state), f"paired by structure alone, and nothing was run: {cause}")
    return FileTrace(Traced(program, arrays if other.can_run else None, state, partial(_retraced, program, state)))


def _retraced(program: Program, state: CheckpointRecord, inputs: Sequence[np.ndarray]) -> Traced:
    traced = of_file(state, Traced(program, inputs, state)).traced
    if traced is None or [array.shape for array in traced.inputs or ()] != [array.shape for array in inputs]:
        raise NotUnderstood("the file's model has inputs of another shape")
    return traced


def _declared_inputs(config: LayerConfig) -> list[tuple[str, Any]]:
    """Each one's name, and its shape if that is recorded."""
    if config.is_functional:
        by_name = {layer.name: layer for layer in config.layers}
        names = [found.layer for found in references(config.options["input_layers"])]
        return [(name, by_name[name].input_shape if name in by_name else None) for name in names]
    if not config.layers:
        return []
    first = config.layers[0]
    if first.kind == "Merge" and first.layers:
        return [declared for model in first.layers for declared in _declared_inputs(model)]
    if first.is_model and first.input_shape is None:
        return _declared_inputs(first)
    return [(first.name, first.input_shape or config.input_shape)]


def _inputs(config: LayerConfig, other: Traced) -> tuple[list[str], list[np.ndarray], bool]:
    """Labels and values, and whether those are the other side's."""
    declared, ports = _declared_inputs(config), other.program.inputs
    given = other.inputs or [_blank(other.program.shapes[port.value] or ()) for port in ports]
    by_name = {port.label.rpartition("/")[2]: number for number, port in enumerate(ports)}
    is_named = all(name in by_name for name, _ in declared)
    order = [by_name[name] for name, _ in declared] if is_named else list(range(len(ports)))
    if len(order) == len(declared):
        fitted = [_fitted(given[number], shape) for number, (_, shape) in zip(order, declared, strict=True)]
        if len(arrays := [array for array in fitted if array is not None]) == len(declared):
            return [ports[number].label for number in order], arrays, True
    shapes = [shape for _, shape in declared if isinstance(shape, list) and 0 < len(shape) <= limits.RANK]
    if len(shapes) < len(declared) or not all(type(n) is int and 0 < n < 1 << 20 for s in shapes for n in s[1:]):
        raise NotUnderstood("the model's inputs are not like the trace's, and their shapes are not recorded")
    return [str(number) for number in range(len(shapes))], [_blank((1, *shape[1:])) for shape in shapes], False


def _blank(shape: Shape) -> np.ndarray:
    """Takes no room."""
    Sketch().new(shape)
    return np.broadcast_to(np.float32(0), shape)


def _fitted(array: np.ndarray, shape: Any) -> np.ndarray | None:
    if not isinstance(shape, list):
        return array if array.ndim else None
    for candidate in (layout(array) for layout in _LAYOUTS):
        sizes = zip(shape[1:], candidate.shape[1:], strict=False)
        if candidate.ndim == len(shape) > 0 and all(wanted in (None, size) for wanted, size in sizes):
            return candidate
    return None


def _output_labels(config: LayerConfig, count: int, other: Traced) -> list[str]:
    """Names count only if the other side has the same."""
    listed = config.options.get("output_layers")
    names = list(listed) if isinstance(listed, dict) else [found.layer for found in references(listed)]
    if len(names) == count and set(names) <= {port.label for port in other.program.outputs}:
        return names
    return [str(number) for number in range(count)] if count > 1 else [""]
