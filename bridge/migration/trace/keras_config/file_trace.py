"""A Keras file as a traced model, on the inputs that the other side was traced on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bridge.core import limits
from bridge.core.checkpoint import CheckpointRecord
from bridge.core.errors import Malformed, some
from bridge.core.regions import Shape
from bridge.keras_model.inbound_nodes import references
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.variables import KerasModel
from bridge.migration.trace.keras_config import found_configs
from bridge.migration.trace.keras_config.model_graph import Wiring, input_names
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
    """What could be made of a file."""

    traced: Traced | None
    remark: str = ""  # why there is none, or why it cannot run


def of_file(state: CheckpointRecord, other: Traced) -> FileTrace:
    model = found_configs.model_of(state)
    if model is None:
        return FileTrace(None)
    if model.config is None or not model.config.is_model:
        return FileTrace(None, f"paired by names and shapes: {state.path} does not say how its layers are connected")
    if model.doubt:
        return FileTrace(None, f"paired by names and shapes: for {state.path}, {model.doubt}")
    try:
        inputs, program, wiring = _wired(model, model.config, other)
    except (NotUnderstood, Malformed) as error:
        return FileTrace(None, f"paired by names and shapes: in {state.path}, {error}")
    program.prune()
    name_of = {tensor.key: tensor.name for tensor in state.tensors}
    if not program.weights or not program.weights.keys() <= name_of.keys():
        return FileTrace(None, f"paired by names and shapes: the layers of {state.path} do not lead to its weights")
    program = replace(program, weights={name_of[key]: value for key, value in program.weights.items()})
    arrays = inputs.arrays
    cause = inputs.doubt
    if wiring.inexact:
        layers = [f"{name} ({why})" for name, why in wiring.inexact.items()]
        cause = f"we do not know exactly what {some(layers, 3)} computes"
    if cause:
        return FileTrace(Traced(program, None, state), f"paired by structure alone, and nothing was run: {cause}")
    return FileTrace(Traced(program, arrays if other.can_run else None, state, partial(_retraced, program, state)))


def _retraced(program: Program, state: CheckpointRecord, inputs: Sequence[np.ndarray]) -> Traced:
    traced = of_file(state, Traced(program, inputs, state)).traced
    if traced is None or [array.shape for array in traced.inputs or ()] != [array.shape for array in inputs]:
        raise NotUnderstood("the file's model has inputs of another shape")
    return traced


class _ModelInputs(NamedTuple):
    """The inputs of the file's model, in its order."""

    labels: list[str]
    arrays: list[np.ndarray]
    doubt: str = ""  # why they are not the other side's, if so


def _wired(model: KerasModel, config: LayerConfig, other: Traced) -> tuple[_ModelInputs, Program, Wiring]:
    """On the other side's inputs if the layers can take them, even where they are shorter than the file declares."""
    inputs = _given_inputs(config, other)
    if inputs is not None:
        with suppress(NotUnderstood):
            program, wiring = _program(model, config, inputs, other)
            if not wiring.has_unknown_layers or _are_as_declared(config, inputs):
                return inputs, program, wiring
    if inputs is None or not _are_as_declared(config, inputs):
        inputs = _blank_inputs(config)
    return inputs, *_program(model, config, inputs, other)


def _program(model: KerasModel, config: LayerConfig, inputs: _ModelInputs, other: Traced) -> tuple[Program, Wiring]:
    sketch = Sketch()
    wiring = Wiring(model)
    arrays = [sketch.new(array.shape) for array in inputs.arrays]
    outputs = wiring.of_model(config, arrays)
    names = _output_labels(config, len(outputs), other)
    sketch.program.inputs = [Port(label, array.value) for label, array in zip(inputs.labels, arrays, strict=True)]
    sketch.program.outputs = [Port(name, array.value) for name, array in zip(names, outputs, strict=True)]
    return sketch.program, wiring


def _declared_inputs(config: LayerConfig) -> list[tuple[str, Any]]:
    """Each one's name, and its shape if that is recorded."""
    if config.is_functional:
        shapes = {layer.name: layer.input_shape for layer in config.layers}
        layers = references(config.options["input_layers"])
        return [(name, shapes.get(found.layer)) for name, found in zip(input_names(config), layers, strict=True)]
    if not config.layers:
        return []
    first = config.layers[0]
    if first.kind == "Merge" and first.layers:
        return [declared for model in first.layers for declared in _declared_inputs(model)]
    if first.is_model and first.input_shape is None:
        return _declared_inputs(first)
    return [(first.name, first.input_shape or config.input_shape)]


def _given_inputs(config: LayerConfig, other: Traced) -> _ModelInputs | None:
    """The other side's, if it is certain which is which."""
    declared = _declared_inputs(config)
    ports = other.program.inputs
    given = other.inputs or [_blank(other.program.shapes[port.value] or ()) for port in ports]
    by_name = {port.label.rpartition("/")[2]: number for number, port in enumerate(ports)}
    is_dict = isinstance(config.options.get("input_layers"), dict) or not all(name.isdigit() for name in by_name)
    if all(name in by_name for name, _ in declared):
        order = [by_name[name] for name, _ in declared]
    elif len(ports) != len(declared):
        return None
    elif is_dict and len(declared) > 1:  # the order of a dict says nothing, so only their shapes can
        fitting = [[n for n, array in enumerate(given) if _laid_out(array, shape) is not None] for _, shape in declared]
        order = list(chain(*fitting))
        if not all(fitting) or sorted(order) != list(range(len(given))):
            return None
    else:
        order = list(range(len(ports)))
    arrays = []
    for number, (_, shape) in zip(order, declared, strict=True):
        array = _laid_out(given[number], shape)
        if array is None and not (isinstance(shape, list) and given[number].ndim == len(shape) > 0):
            return None
        arrays.append(given[number] if array is None else array)
    return _ModelInputs([ports[number].label for number in order], arrays)


def _are_as_declared(config: LayerConfig, inputs: _ModelInputs) -> bool:
    declared = zip(inputs.arrays, _declared_inputs(config), strict=True)
    return all(_laid_out(array, shape) is not None for array, (_, shape) in declared)


def _blank_inputs(config: LayerConfig) -> _ModelInputs:
    """Of the declared shapes, for a program that is only analysed."""
    declared = _declared_inputs(config)
    arrays = []
    for _, shape in declared:
        has_rank = isinstance(shape, list) and 0 < len(shape) <= limits.RANK
        if not has_rank or not all(type(size) is int and 0 < size < 1 << 20 for size in shape[1:]):
            raise NotUnderstood("the model's inputs are not like the trace's, and their shapes are not recorded")
        arrays.append(_blank((1, *shape[1:])))
    names = [name for name, _ in declared]
    return _ModelInputs(names, arrays, f"the trace's inputs do not match those of the file's model, {some(names)}")


def _blank(shape: Shape) -> np.ndarray:
    """Takes no room."""
    Sketch().new(shape)
    return np.broadcast_to(np.float32(0), shape)


def _laid_out(array: np.ndarray, shape: Any) -> np.ndarray | None:
    """As Keras has it, if some layout gives the declared shape."""
    if not isinstance(shape, list):
        return array if array.ndim else None
    for candidate in (layout(array) for layout in _LAYOUTS):
        sizes = zip(shape[1:], candidate.shape[1:], strict=False)
        if candidate.ndim == len(shape) > 0 and all(wanted in (None, size) for wanted, size in sizes):
            return candidate
    return None


def _output_labels(config: LayerConfig, count: int, other: Traced) -> list[str]:
    """The keys of a dict. The names of a list's layers count only if the other side has the same."""
    listed = config.options.get("output_layers")
    if isinstance(listed, dict) and len(listed) == count:
        return sorted(listed)
    names = [found.layer for found in references(listed)]
    if len(names) == count and set(names) <= {port.label for port in other.program.outputs}:
        return names
    return [str(number) for number in range(count)] if count > 1 else [""]
