"""The steps that each input takes on its way to the first weights, and each output on its way from the last.

Two models may have the same statistics, and apply them in other places. A step is known by its layer's name and by its
numbers, so that a configuration and a graph have some marks in common.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from bridge.keras_model import custom_options, feature_order, inbound_nodes, layer_kinds, model_numbers, static_digests
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number, NumberUse, Standing

_MOST_ROUTES = 512  # through one operation. A model with more has none listed
_WITH_STATE = re.compile("Normalization|(String|Integer)Lookup|TextVectorization|Discretization|Hashing")
STEP, IN, OUT = "step", "in", "out"


class Route(NamedTuple):
    origin: Hashable  # an input, or None for some weights
    marks: tuple[str, ...] = ()


class Routes:
    """Takes a model's operations in order."""

    def __init__(self, inputs: Mapping[Hashable, str]) -> None:
        self.inputs = inputs
        self.of: dict[Hashable, set[Route]] = {key: {Route(key)} for key in inputs}
        self.to_weights: set[Route] = set()
        self.counts: Counter[str] = Counter()
        self.owners: dict[str, str] = {}
        self.are_too_many = False

    def count(self, owner: str, marks: Iterable[str]) -> None:
        for mark in marks:
            self.counts[mark] += 1
            self.owners.setdefault(mark, owner)

    def add(self, result: Hashable, operands: Iterable[Hashable], marks: Sequence[str], has_weights: bool) -> None:
        routes = {route for operand in operands for route in self.of.get(operand, ())}
        from_weights = {route for route in routes if route.origin is None}
        if has_weights or from_weights:
            self.to_weights |= routes - from_weights
            routes = {Route(None)} if has_weights else from_weights
        if marks and not has_weights:
            routes = {route._replace(marks=tuple(dict.fromkeys((*route.marks, *marks)))) for route in routes}
        self.are_too_many |= len(routes) > _MOST_ROUTES
        self.of[result] = set() if self.are_too_many else routes

    def numbers(self, outputs: Sequence[Hashable]) -> list[Number]:
        """A route is spelled `way=name=position=marks`. An input that goes by only one of the two has just that."""
        if self.are_too_many or not self.counts:
            return []
        names, positions = feature_order.labels(self.inputs)
        ends = {(IN, names.get(key, ""), positions.get(key, ""), marks) for key, marks in self.to_weights}
        for position, output in enumerate(outputs):
            ends |= {(OUT, "", str(position), marks) for origin, marks in self.of.get(output, ()) if origin is None}
        found = [Number("", Standing.INNER, NumberUse.ROUTE, "=".join((*end[:3], ",".join(end[3])))) for end in ends]
        for mark, count in self.counts.items():
            found.append(Number(self.owners[mark], Standing.INNER, NumberUse.ROUTE, f"{STEP}={mark}", count))
        return sorted(found)


def marks_of(numbers: Iterable[Number]) -> list[str]:
    """Of those that shift or scale, to as many digits as every form has."""
    applied = (n for n in numbers if n.owner and n.use in model_numbers.APPLIED_USES and not n.is_neutral)
    return [static_digests.of_tokens([number.use, f"{number.amount:.5g}"])[:6] for number in applied]


def of_config(model: LayerConfig, with_weights: Container[str], given: Iterable[Number]) -> list[Number]:
    """`given` has its layers' numbers."""
    if not model.is_model:
        return []
    names = [end.layer for end in inbound_nodes.references(model.options.get("input_layers"))] or ["input"]
    wiring = _Wiring(Routes({name: name for name in names}), with_weights, given)
    outputs = wiring.call(model, list(names))
    return wiring.routes.numbers(outputs) if wiring.is_clear else []


class _Wiring:
    """Goes through a configuration's layers, with its inner models opened up."""

    def __init__(self, routes: Routes, with_weights: Container[str], given: Iterable[Number]) -> None:
        self.routes = routes
        self.with_weights = with_weights
        self.given: dict[str, dict[Number, None]] = {}
        for number in given:
            self.given.setdefault(number.owner, {})[number] = None
        self.is_clear = True

    def call(self, model: LayerConfig, inputs: list[Hashable]) -> list[Hashable]:
        if not model.is_functional:
            for layer in model.layers:
                inputs = self._through(layer, inputs)
            return inputs
        starts = inbound_nodes.references(model.options.get("input_layers"))
        self.is_clear &= len(starts) == len(inputs)
        made = {start.layer: [given] for start, given in zip(starts, inputs, strict=False)}
        for layer in model.layers:
            calls = list(map(inbound_nodes.arguments, layer.calls))
            feeds = [end for call in calls for end in (*call.inputs, *_data_among(call.keywords))]
            if len(calls) > 1 and (self._marks(layer) or not self._has_weights(layer) or layer.is_plain_model):
                self.is_clear = False  # nothing tells its calls' results apart
            if layer.name not in made:
                made[layer.name] = self._through(layer, _results(feeds, made))
        return _results(inbound_nodes.references(model.options.get("output_layers")), made)

    def _through(self, layer: LayerConfig, operands: list[Hashable]) -> list[Hashable]:
        if layer.is_plain_model:
            return self.call(layer, operands)
        if layer.kind == "InputLayer":
            return operands
        marks = self._marks(layer) if len(operands) == 1 else []
        self.routes.count(layer.name, marks)
        self.routes.add(result := object(), operands, marks, self._has_weights(layer))
        return [result]

    def _has_weights(self, layer: LayerConfig) -> bool:
        return layer.name in self.with_weights and not _WITH_STATE.fullmatch(layer.kind)

    def _marks(self, layer: LayerConfig) -> list[str]:
        if self._has_weights(layer) or custom_options.is_idle_at_inference(layer.kind):
            return []
        is_named = _WITH_STATE.fullmatch(layer.kind) or layer.kind == "Rescaling" or layer_kinds.has_code(layer)
        names = [model_numbers.scope_of(layer.name)] if is_named else []
        return [*filter(None, names), *marks_of(self.given.get(layer.name, ()))]


def _data_among(keywords: Mapping[str, object]) -> list[inbound_nodes.Reference]:
    return inbound_nodes.references({name: value for name, value in keywords.items() if "mask" not in name})


def _results(ends: Iterable[inbound_nodes.Reference], made: Mapping[str, list[Hashable]]) -> list[Hashable]:
    """Only a model's outputs are told apart."""
    known = ((end.output, made.get(end.layer) or [None]) for end in ends)
    return [results[output] if 0 <= output < len(results) else results[0] for output, results in known]
