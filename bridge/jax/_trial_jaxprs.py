"""The numbers in the code of a Keras model on the JAX backend, from a trial call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.extend import core

from bridge.core.sources import InMemory
from bridge.formats.tensorflow import compiled_traits, suspect_constants
from bridge.formats.tensorflow.compiled_program import CompiledProgram
from bridge.jax._keras_variables import keras
from bridge.keras_model import (
    feature_order,
    live_statics,
    model_numbers,
    reached_numbers,
    step_routes,
    taken_positions,
    trait_counts,
    trial_calls,
    untracked_variables,
)
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import VARIABLE, an_input
from bridge.keras_model.feature_order import FeatureStep
from bridge.keras_model.live_layers import is_wired
from bridge.keras_model.model_numbers import Number, NumberUse, Standing
from bridge.keras_model.need_order import WEIGHT, Needs
from bridge.keras_model.own_code import OwnScopes
from bridge.keras_model.reached_values import ReachedValues
from bridge.keras_model.step_routes import Routes
from bridge.keras_model.taken_positions import Taken, WrittenSlice

_ANY_SIZE = 64  # which an image can be halved from
_COPIES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "device_put", "stop_gradient")
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_BOUNDS = ("clip", "max", "min", "gt", "ge", "lt", "le", "eq", "ne", "pow")
_WITH_INTEGERS = ("clip", "_where", "remainder", "floor_divide")  # which take Python's integers as they are
_WITH_IDS = ("_take", "take_along_axis", "gather", "eq", "ne", "_isin", "random_seed")
Constants = Sequence[np.ndarray | None]


@dataclass(eq=False)
class _Made:
    """A value in one call of a function. A jaxpr's own variables are the same in all of its calls."""

    kind: str = ""
    operands: Sequence[_Made] = ()


def numbers(model: Any, reached: ReachedValues) -> list[Number]:
    others = [found for found in untracked_variables.within(reached) if isinstance(found, keras().Variable)]
    variables = list({id(variable): variable for variable in (*model.variables, *others)}.values())

    def call(values: list[Any], inputs: list[Any]) -> Any:
        with keras().StatelessScope(state_mapping=zip(variables, values, strict=True)):
            return model(*inputs, **trial_calls.at_inference(model))

    def trace(inputs: list[Any]) -> Any:
        return jax.make_jaxpr(lambda *given: call(*given))(values, inputs)  # a new function has no cached trace

    values = [_spec(variable.shape, variable.dtype) for variable in variables]
    traces = trial_calls.traces(trace, trial_calls.inputs_of(model, _spec, ("float32", "int32")), reached)
    return trial_calls.steady(_of_trace(model, variables, traced) for traced in traces)


def _spec(shape: tuple[int | None, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(tuple(_ANY_SIZE if size is None else size for size in shape), dtype)


def _of_trace(model: Any, variables: list[Any], traced: Any) -> list[Number]:
    scopes = OwnScopes(model)
    jaxpr = _without_losses(traced.jaxpr)
    inputs = jaxpr.invars[len(variables) :]
    outer = _outside_the_weights(jaxpr, inputs)
    found = [model_numbers.mark(name, NumberUse.LAYER) for name in scopes.names]
    found += untracked_variables.references(variables[position] for position in _as_needed(jaxpr, len(variables)))
    steps = list(_with_constants(jaxpr, traced.consts, ""))
    found.append(model_numbers.all_scopes(layer for scope, _, _ in steps for layer in scope.split("/")))
    for scope, step, constants in steps:
        owner = scope.rpartition("/")[2]
        is_of_own_code = bool(owner) and f"{scope}/" in scopes
        if is_of_own_code:
            for values in (values for values in constants if values is not None):
                found += suspect_constants.by_form(owner, InMemory(values), _name_of(step) in _WITH_IDS)
        for number in _of_step(step, constants, owner, id(step) in outer):
            if is_of_own_code:
                found += [number, model_numbers.mark(owner, NumberUse.LAYER)]
                found += [model_numbers.within(owner, scope)] if number.is_outer else []
            else:
                found.append(number._replace(owner="", standing=Standing.HELD))
    found += _architecture(traced.replace(jaxpr=jaxpr), inputs)
    if not is_wired(model):
        found += _calls_of_stock_steps(model, steps)
        positions = {given: str(position) for position, given in enumerate(inputs)}
        found += feature_order.by_names(positions, (_flow_step(model.name, step) for step in jaxpr.eqns))
    return trial_calls.without_sizes(found, model, [given.aval for given in inputs])


def _architecture(traced: Any, inputs: Sequence[Any]) -> list[Number]:
    """As its export would show it."""
    try:
        module = jax.export.export(jax.jit(core.jaxpr_as_fun(traced)))(*traced.in_avals).mlir_module_serialized
    except Exception:  # it calls Python, or a kernel of the user's, whose lowering may raise anything
        return []
    found = Architecture(given.aval.shape for given in inputs)
    arguments = [VARIABLE] * (len(traced.in_avals) - len(inputs)) + [an_input() for _ in inputs]
    compiled_traits.add(found, CompiledProgram(bytes(module), with_layers=True), arguments)
    return trait_counts.numbers(found)


def _as_needed(jaxpr: Any, count: int) -> list[int]:
    """The positions of the variables that it reads, which are its first `count` arguments."""
    positions = {_Made(WEIGHT): position for position in range(count)}
    inputs = [_Made() for _ in jaxpr.invars[count:]]
    needs = Needs(_made_by(jaxpr, [*positions, *inputs]), inputs, attrgetter("operands"), attrgetter("kind"))
    return [positions[weight] for weight in needs.weights()]


def _made_by(jaxpr: Any, arguments: Sequence[_Made]) -> list[_Made]:
    """With the functions that it calls opened up, and a loop taken once."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def value_of(operand: Any) -> _Made:
        return _Made() if isinstance(operand, core.Literal) else values.get(operand, _Made())

    for step in jaxpr.eqns:
        operands = list(map(value_of, step.invars))
        inner = list(core.jaxprs_in_params(step.params))
        results = [_Made(step.primitive.name, operands)] * len(step.outvars)
        if [(len(called.invars), len(called.outvars)) for called in inner] == [(len(operands), len(results))]:
            results = _made_by(inner[0], operands)
        values |= zip(step.outvars, results, strict=True)
    return list(map(value_of, jaxpr.outvars))


def _calls_of_stock_steps(model: Any, steps: Sequence[tuple[str, Any, Constants]]) -> list[Number]:
    kinds = {layer.name: live_statics.kind_of(layer) for layer in live_statics.layers_of(model)}
    routes = Routes(())
    called = set()
    for scope, step, constants in steps:
        owner = scope.rpartition("/")[2]
        if kinds.get(owner) == "Normalization" and step.primitive.name in ("add", "sub"):
            routes.count(owner, [step_routes.NORMALIZES] + ([] if owner in called else [step_routes.NORMALIZERS]))
            called.add(owner)
        elif kinds.get(owner) == "Rescaling" and step.primitive.name in _OPERATORS:
            routes.count(owner, step_routes.marks_of(_of_step(step, constants, owner, True)))
    marks = [model_numbers.mark(owner, NumberUse.CALLED) for owner in sorted(called)]
    return [*routes.numbers({}, {}, ()), step_routes.ALL_COUNTED, *marks]


def _without_losses(jaxpr: Any) -> Any:
    """Or anything else that leads to no output."""
    needed = _variables(jaxpr.outvars)
    steps = []
    for step in reversed(jaxpr.eqns):
        if needed.intersection(step.outvars):
            needed |= _variables(step.invars)
            steps.append(step)
    return jaxpr.replace(eqns=steps[::-1])


def _flow_step(owner: str, step: Any) -> FeatureStep:
    return FeatureStep(
        owner if step.primitive.name in ("concatenate", "stack") else "", _without_literals(step.invars), step.outvars
    )


def _without_literals(operands: list[Any]) -> list[Any]:
    return [given for given in operands if not isinstance(given, core.Literal)]


def _name_of(step: Any) -> str:
    return str(step.params.get("name") or step.primitive.name)


def _of_step(step: Any, constants: Constants, owner: str, is_outer: bool) -> Iterator[Number]:
    name = _name_of(step)
    in_formula = model_numbers.OF_JAX_FORMULAS.format(owner)
    if name == "slice" and is_outer:
        column = list(step.params["start_indices"][-1:])
        stride = max(step.params["strides"] or [1])
        yield from WrittenSlice(column, [], [stride]).numbers(in_formula, Standing.OUTER)
        sizes = step.invars[0].aval.shape
        strides = step.params["strides"] or [1] * len(sizes)
        axes = map(Taken, step.params["start_indices"], step.params["limit_indices"], strides, sizes)
        yield from taken_positions.bounds(owner, [axis for axis in axes if not axis.is_all], True)
    if name == "rev" and step.params["dimensions"] == (step.outvars[0].aval.ndim - 1,):
        yield Number(owner, Standing.OUTER if is_outer else Standing.INNER, NumberUse.TEXT, model_numbers.REVERSAL)
    for position, values in enumerate(constants):
        if values is None or values.dtype == bool:
            continue
        operator = _OPERATORS.get(name, "?")
        use = operator if position else model_numbers.ON_THE_LEFT[operator]
        is_float = "float" in values.dtype.name
        tolerance = model_numbers.tolerance_of(values.dtype.name)
        if is_float and is_outer and use != "?":
            yield model_numbers.of_values(owner, Standing.OUTER, use, values, tolerance)
            if values.size > 1:
                yield from model_numbers.of_elements(values)
            continue
        yield from reached_numbers.explanation(values)
        if is_outer and name in _BOUNDS and (is_float or name == "clip"):
            yield model_numbers.of_values(owner, Standing.OUTER, use, values, tolerance)
        elif is_float or name in _WITH_INTEGERS:
            yield model_numbers.of_values(in_formula, Standing.INNER, use, values, tolerance)
        elif name in _WITH_IDS:
            ids = values.reshape(-1)
            yield from (model_numbers.of_tokens(holder, Standing.INNER, ids) for holder in (in_formula, ""))


def _outside_the_weights(jaxpr: Any, inputs: list[Any]) -> set[int]:
    """The ids of the steps before the first weights or after the last, but for those that finish a mean or a log10."""
    of_inputs = set(inputs)
    of_weights = set(jaxpr.invars) - of_inputs
    found = set()
    unfinished: set[Any] = set()
    for step in jaxpr.eqns:
        operands = _variables(step.invars)
        if operands & of_weights:
            of_weights.update(step.outvars)
        elif operands & of_inputs:
            of_inputs.update(step.outvars)
            found.add(id(step))
        if step.primitive.name in ("reduce_sum", "log") or (step.primitive.name in _COPIES and operands & unfinished):
            unfinished.update(step.outvars)
    last = _variables(jaxpr.outvars)
    for step in reversed(jaxpr.eqns):
        data = _variables(step.invars) & (of_inputs | of_weights)
        if last.intersection(step.outvars) and len(data) == 1:
            last |= data
            found.add(id(step))
    scaling = (step for step in jaxpr.eqns if step.primitive.name in ("mul", "div"))
    return found - {id(step) for step in scaling if _variables(step.invars) & unfinished}


def _variables(operands: list[Any]) -> set[Any]:
    return set(_without_literals(operands))


def _with_constants(jaxpr: Any, consts: list[Any], outer: str) -> Iterator[tuple[str, Any, Constants]]:
    """Each step with its scope, and the values of those of its operands that are constants."""
    known = dict(zip(jaxpr.constvars, consts, strict=False))
    for step in jaxpr.eqns:
        scope = f"{outer}/{step.source_info.name_stack}".strip("/")
        values = [operand.val if isinstance(operand, core.Literal) else known.get(operand) for operand in step.invars]
        constants = [np.asarray(value) if _is_real(value) else None for value in values]
        if step.primitive.name in _COPIES:
            if constants[0] is not None:
                known[step.outvars[0]] = constants[0]
            continue
        ids = [found for found in constants if found is not None and found.dtype.kind == "i" and found.size > 1]
        if ids and _variables(step.invars) <= known.keys():  # as where indexing wraps negative ones around
            known[step.outvars[0]] = ids[0]
        yield scope, step, constants
        for inner in core.jaxprs_in_params(step.params):
            yield from _with_constants(inner, [], scope)


def _is_real(value: Any) -> bool:
    """Not a key or a complex number."""
    kind = str(getattr(value, "dtype", type(value).__name__))
    return ("float" in kind or "int" in kind or "bool" in kind) and bool(np.size(value))
