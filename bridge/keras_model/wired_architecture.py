"""The architecture of a Keras configuration, along its wiring."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import inbound_nodes, layer_kinds, layer_traits, model_wiring, trait_counts
from bridge.keras_model.architecture_steps import INPUT, Architecture, ArchitectureStep
from bridge.keras_model.architecture_traits import ANYTHING, Trait
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number

_PRODUCTS = re.compile("matmul|einsum|dot|conv|take|gather")
_OF_A_SEQUENCE = re.compile("LSTM|GRU|(Simple)?RNN|Bidirectional|GlobalAveragePooling1D")  # which go by a mask
Steps = Sequence[ArchitectureStep]


def numbers(model: LayerConfig) -> list[Number]:
    """Of an outermost model."""
    if not model.is_model:
        return []
    wiring = _WiredArchitecture(model)
    wiring.add_model(model, [INPUT], is_outermost=True)
    return trait_counts.numbers(wiring.found)


class _WiredArchitecture:
    """Goes through a model and those inside it."""

    def __init__(self, model: LayerConfig) -> None:
        first = [layer for layer in model.layers if layer.kind == "InputLayer"] or model.layers[:1]
        shapes = [layer.input_shape for layer in first if isinstance(layer.input_shape, list)]
        self.found = Architecture(map(_sizes, shapes))
        self.found.shows_directions = True
        options = (layer.options for layer in model.walk())
        self.is_keras_3 = any("batch_shape" in own or "DTypePolicy" in str(own.get("dtype")) for own in options)

    def add_model(self, model: LayerConfig, given: Steps, is_outermost: bool = False) -> ArchitectureStep:
        made: dict[str, ArchitectureStep] = {}
        feeds = _feeds(model)
        before_a_sequence: set[str] = set()
        for layer in reversed(model.layers):
            if _OF_A_SEQUENCE.fullmatch(layer.kind) or ("Dropout" in layer.kind and layer.name in before_a_sequence):
                before_a_sequence.update(feeds[layer.name])
        outputs = [end.layer for end in inbound_nodes.references(model.options.get("output_layers"))]
        self.found.is_counted &= is_outermost or (len(given) == 1 and len(outputs) < 2)
        if not model.is_plain_model:
            given = [self.found.add(given, model.name, [ANYTHING], True)]
        for layer in model.layers:
            self.found.is_counted &= len(layer.calls) < 2 and made.keys() >= set(feeds[layer.name])
            operands = [made[feed] for feed in feeds[layer.name] if feed in made] or given
            made[layer.name] = self._add_layer(layer, operands, layer.name in before_a_sequence)
        results = [made[name] for name in outputs if name in made] or list(made.values())[-1:]
        return self.found.add(results or given, "", ())

    def _add_layer(self, layer: LayerConfig, operands: Steps, feeds_a_sequence: bool) -> ArchitectureStep:
        add = self.found.add
        if layer.is_model:
            return self.add_model(layer, operands)
        if layer.function or layer.kind == "SlicingOpLambda":
            own = layer_traits.of_an_operation(layer, self.is_keras_3)
            return add(operands, layer.name, own, bool(_PRODUCTS.search(layer.function)))
        if not (layer_kinds.is_stock(layer) and layer.options):  # a live layer's may be too bulky to list
            self.found.is_counted &= not layer_kinds.is_stock(layer) or not model_wiring.has_weights(layer)
            return add(operands, layer.name, [ANYTHING, traits.MASKED.perhaps()], True)
        if layer.kind == "TimeDistributed" and "layer" in layer.inner:  # a graph may have it once for each step
            return add([self._add_layer(layer.inner["layer"], operands, False)], layer.name, [traits.JOIN.perhaps()])
        if layer.kind == "MultiHeadAttention":  # it projects each of its inputs, and then what it has made of them
            projected = [add([given], layer.name, (), True) for given in (*operands, operands[0])]
            operands = [reduce(lambda *pair: add(pair, layer.name, ()), projected)]
        has_weights = model_wiring.has_weights(layer) and "Normalization" not in layer.kind
        step = add(operands, layer.name, layer_traits.of_a_layer(layer, feeds_a_sequence), has_weights)
        activations = list(layer_traits.of_activations(layer, self.is_keras_3))
        if layer_traits.RECURRENT.search(layer.kind):  # which takes them any number of times, and then weights again
            return add([step], layer.name, [*activations, *map(Trait.perhaps, (*activations, traits.JOIN))], True)
        return add([step], layer.name, activations)


def _sizes(shape: list[object]) -> list[int]:
    return [size if type(size) is int else 0 for size in shape[: limits.RANK]]


def _feeds(model: LayerConfig) -> dict[str, list[str]]:
    if model.is_functional:
        return {layer.name: [feed for _, feed in model_wiring.feeds_of(layer)] for layer in model.layers}
    names = [layer.name for layer in model.layers]
    return {name: names[:position][-1:] for position, name in enumerate(names)}
