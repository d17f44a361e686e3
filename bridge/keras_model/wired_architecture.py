"""The architecture of a Keras configuration, along its wiring."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import reduce

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import (
    inbound_nodes,
    layer_kinds,
    layer_traits,
    model_wiring,
    step_context,
    trait_counts,
    wired_masks,
)
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import INPUT, ArchitectureStep
from bridge.keras_model.architecture_traits import ANYTHING, Form, Trait
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.wired_masks import Masked, WiredMasks

_PRODUCTS = re.compile("matmul|einsum|dot|conv|take|gather")
Steps = Sequence[ArchitectureStep]


def numbers(model: LayerConfig, version: str) -> list[Number]:
    """Of an outermost model. `version` is that of its Keras, if that is known."""
    if not model.is_model:
        return []
    wiring = _WiredArchitecture(model, version)
    wiring.add_model(model, [INPUT], [Masked.NO], is_outermost=True)
    return trait_counts.numbers(wiring.found)


class _WiredArchitecture:
    """Goes through a model and those inside it."""

    def __init__(self, model: LayerConfig, version: str) -> None:
        first = [layer for layer in model.layers if layer.kind == "InputLayer"] or model.layers[:1]
        shapes = [layer.input_shape for layer in first if isinstance(layer.input_shape, list)]
        self.found = Architecture(map(_sizes, shapes))
        self.found.shows_loops = self.found.shows_statistics = True
        options = (layer.options for layer in model.walk())
        self.is_keras_3 = any("batch_shape" in own or "DTypePolicy" in str(own.get("dtype")) for own in options)
        release = tuple(map(int, re.findall("[0-9]{1,4}", version)[:2])) if version.startswith("3") else (3,)
        self.masks = WiredMasks(release if self.is_keras_3 else (2,))
        self.width = 0

    def add_model(
        self, model: LayerConfig, given: Steps, masks: Sequence[Masked], is_outermost: bool = False
    ) -> tuple[ArchitectureStep, Masked]:
        made: dict[str, ArchitectureStep] = {}
        masked: dict[str, Masked] = {}
        feeds = _feeds(model)
        outputs = [end.layer for end in inbound_nodes.references(model.options.get("output_layers"))]
        self.found.is_counted &= is_outermost or (len(given) == 1 and len(outputs) < 2)
        if not model.is_plain_model:
            given, masks = [self.found.add(given, model.name, [ANYTHING], True)], [Masked.PERHAPS]
        for layer in model.layers:
            self.found.is_counted &= len(layer.calls) < 2 and made.keys() >= set(feeds[layer.name])
            known = [feed for feed in feeds[layer.name] if feed in made]
            operands = [made[feed] for feed in known] or given
            its_masks = [masked[feed] for feed in known] or [wired_masks.of_any(masks)]
            if len(layer.calls) > 1:
                its_masks = [wired_masks.of_any(its_masks)]
            if layer.is_model:
                made[layer.name], masked[layer.name] = self.add_model(layer, operands, its_masks)
            else:
                made[layer.name] = self._add_layer(layer, operands, its_masks)
                masked[layer.name] = self.masks.made_by(layer, its_masks)
            self.found.has_a_mask |= masked[layer.name] is Masked.YES
            masked |= {feed: self.masks.left_by(layer, masked[feed]) for feed in known}
        ends = [name for name in outputs if name in made] or list(made)[-1:]
        result = self.found.add([made[name] for name in ends] or given, "", ())
        return result, wired_masks.of_any([masked[name] for name in ends] or masks)

    def _add_layer(self, layer: LayerConfig, operands: Steps, masks: Sequence[Masked]) -> ArchitectureStep:
        add = self.found.add
        if layer.is_model:
            return self.add_model(layer, operands, masks)[0]
        if layer.function or layer.kind == "SlicingOpLambda":
            is_a_product = bool(_PRODUCTS.search(layer.function))
            return add(operands, layer.name, layer_traits.of_an_operation(layer, self.is_keras_3), is_a_product)
        if not (layer_kinds.is_stock(layer) and layer.options):  # a live layer's may be too bulky to list
            self.found.is_counted &= not layer_kinds.is_stock(layer) or not model_wiring.has_weights(layer)
            return add(operands, layer.name, [ANYTHING, traits.MASKED.perhaps()], True)
        own = list(wired_masks.traits_of(layer, masks))
        if layer.kind == "TimeDistributed" and "layer" in layer.inner:  # a graph may have it once for each step
            each = self._add_layer(layer.inner["layer"], operands, [min(masks[0], Masked.PERHAPS)])
            return add([each], layer.name, [*own, traits.JOIN.perhaps()])
        if layer.kind == "MultiHeadAttention":  # it projects each of its inputs, and then what it has made of them
            projected = [add([given], layer.name, (), True) for given in (*operands, operands[0])]
            operands = [reduce(lambda *pair: add(pair, layer.name, ()), projected)]
        has_weights = model_wiring.has_weights(layer) and "Normalization" not in layer.kind
        own += layer_traits.of_a_layer(layer, self.width)
        step = add(operands, layer.name, own, has_weights)
        width = layer.options.get("filters") or layer.options.get("units")
        self.width = width if type(width) is int else self.width
        activations = list(layer_traits.of_activations(layer, self.is_keras_3))
        if layer_traits.RECURRENT.search(layer.kind):  # which takes them any number of times, and then weights again
            unseen = map(Trait.perhaps, (*activations, traits.JOIN, *step_context.BY_WAYS))
            return add([step], layer.name, [*activations, *unseen, Form.LOOP], True)
        return add([step], layer.name, activations)


def _sizes(shape: list[object]) -> list[int]:
    return [size if type(size) is int else 0 for size in shape[: limits.RANK]]


def _feeds(model: LayerConfig) -> dict[str, list[str]]:
    if model.is_functional:
        return {layer.name: [feed for _, feed in model_wiring.feeds_of(layer)] for layer in model.layers}
    names = [layer.name for layer in model.layers]
    return {name: names[:position][-1:] for position, name in enumerate(names)}
