"""The architecture of a Keras configuration, along its wiring."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from bridge.core import limits
from bridge.keras_model import architecture_traits as traits
from bridge.keras_model import (
    inbound_nodes,
    layer_kinds,
    layer_traits,
    model_wiring,
    step_context,
    trait_counts,
)
from bridge.keras_model.architecture import Architecture
from bridge.keras_model.architecture_steps import INPUT, ArchitectureStep, StepRole, an_input
from bridge.keras_model.architecture_traits import ANYTHING, Formula, Trait
from bridge.keras_model.given_arrays import unwrapped
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number
from bridge.keras_model.wired_masks import Masked, WiredMask, WiredMasks

_PRODUCTS = re.compile("matmul|einsum|dot|conv|take|gather")
_KEEP_THE_RANK = re.compile("Dense|(?!Global).*[123]D(Transpose)?")
_KEEP_THE_SHAPE = re.compile(r"InputLayer|Activation|\w*(LU|Normalization|Dropout)|Add|Multiply|Masking|Rescaling")


class _LayerResult(NamedTuple):
    """Of a layer."""

    step: ArchitectureStep
    mask: WiredMask = WiredMask()
    shape: Sequence[int] = ()  # if its rank is known. A size that is not is 0


def numbers(model: LayerConfig, version: str) -> list[Number]:
    """Of an outermost model. `version` is that of its Keras, if that is known."""
    if not model.is_model:
        return []
    wiring = _WiredArchitecture(model, version)
    if wiring.found.has_a_mask and wiring.is_keras_3:
        for layer, _ in sorted(wiring.by_masks() - _WiredArchitecture(model, "2").by_masks())[:1]:
            wiring.found.add([INPUT], layer, [traits.NEWER_MASK])
    return trait_counts.numbers(wiring.found)


class _WiredArchitecture:
    """Goes through a model and those inside it."""

    def __init__(self, model: LayerConfig, version: str) -> None:
        first = [layer for layer in model.layers if layer.kind == "InputLayer"] or model.layers[:1]
        self.found = Architecture(filter(None, (_sizes(layer.input_shape) for layer in first)))
        self.found.shows_loops = self.found.shows_statistics = True
        self.found.shows_formulas = False
        options = (layer.options for layer in model.walk())
        self.is_keras_3 = any("batch_shape" in own or "DTypePolicy" in str(own.get("dtype")) for own in options)
        minor = re.match(r"3\.([0-9]{1,4})", version)
        is_older = version.startswith("2") or not self.is_keras_3
        major = (2,) if is_older else (3,)
        self.masks = WiredMasks((3, int(minor[1])) if minor else major)
        self.add_model(model, [_LayerResult(INPUT)], is_outermost=True)

    def by_masks(self) -> set[tuple[str, Trait]]:
        """The layers that have no mask, or one that was merged in Keras 3's way."""
        telling = (traits.of_merged_masks(keeps_any=True), traits.of_a_custom_layer(is_masked=False))
        steps = (step for step in self.found.steps if step.trait.kind == traits.UNMASKED_STEP or step.trait in telling)
        return {(step.layer, step.trait.perhaps()) for step in steps if step.trait.weight or self.masks.release < (3,)}

    def add_model(self, model: LayerConfig, given: Sequence[_LayerResult], is_outermost: bool = False) -> _LayerResult:
        made: dict[str, _LayerResult] = {}
        feeds = _feeds(model)
        outputs = [end.layer for end in inbound_nodes.references(model.options.get("output_layers"))]
        self.found.is_counted &= is_outermost or (len(given) == 1 and len(outputs) < 2)
        start = self._any_of(given)
        if not model.is_plain_model:
            start = _LayerResult(self.found.add([start.step], model.name, [ANYTHING], True), WiredMask(Masked.PERHAPS))
        for layer in model.layers:
            self.found.is_counted &= len(layer.calls) < 2 and made.keys() >= set(feeds[layer.name])
            known = [feed for feed in feeds[layer.name] if feed in made]
            operands = [made[feed] for feed in known] or [start]
            if is_outermost and layer.kind == "InputLayer" and model.is_plain_model:
                operands = [_LayerResult(an_input())]
            made[layer.name] = self._add_layer(layer, operands if len(layer.calls) < 2 else [self._any_of(operands)])
            self.found.has_a_mask |= made[layer.name].mask.masked is Masked.YES
            made |= {feed: made[feed]._replace(mask=self.masks.left_by(layer, made[feed].mask)) for feed in known}
        results = [made[name] for name in outputs if name in made] or list(made.values())[-1:] or [start]
        return results[0] if is_outermost else self._any_of(results)

    def _any_of(self, results: Sequence[_LayerResult]) -> _LayerResult:
        """Where it is not known which of them goes where."""
        if len(results) == 1:
            return results[0]
        masks = {result.mask.masked for result in results}
        step = self.found.add([result.step for result in results], "", [Formula.UNSEEN])
        return _LayerResult(step, WiredMask(masks.pop() if len(masks) == 1 else Masked.PERHAPS))

    def _add_layer(self, layer: LayerConfig, given: Sequence[_LayerResult]) -> _LayerResult:
        if layer.is_model:
            return self.add_model(layer, given)
        shape = _input_shape(layer) or given[0].shape
        masks = [result.mask for result in given]
        step = self._add_steps(layer, [result.step for result in given], masks, shape)
        return _LayerResult(step, self.masks.made_by(layer, masks, given[0].step), _shape_after(layer, shape))

    def _add_steps(
        self, layer: LayerConfig, operands: Sequence[ArchitectureStep], masks: Sequence[WiredMask], shape: Sequence[int]
    ) -> ArchitectureStep:
        add = self.found.add
        if layer.function or layer.kind == "SlicingOpLambda":
            is_a_product = bool(_PRODUCTS.search(layer.function))
            return add(operands, layer.name, layer_traits.of_an_operation(layer, self.is_keras_3), is_a_product)
        if not (layer_kinds.is_stock(layer) and layer.options):  # a live layer's may be too bulky to list
            self.found.is_counted &= not layer_kinds.is_stock(layer) or not model_wiring.has_weights(layer)
            by_its_mask = () if layer_kinds.is_stock(layer) else _of_a_custom_layer(operands, masks)
            return add(operands, layer.name, [*by_its_mask, ANYTHING, traits.MASKED.perhaps()], True)
        own = [*self.masks.traits_of(layer, masks), *layer_traits.of_a_release(layer, shape, self.masks.release)]
        if operands[0].stage and traits.MASK.perhaps() in map(Trait.perhaps, own):
            own.append(traits.of_a_late_mask(True).perhaps())
        if layer.kind == "TimeDistributed" and "layer" in layer.inner:  # a graph may have it once for each step
            each = [_LayerResult(operand, WiredMask(max(masks[0].masked, Masked.PERHAPS))) for operand in operands]
            return add([self._add_layer(layer.inner["layer"], each).step], layer.name, [*own, traits.JOIN.perhaps()])
        if layer.kind == "MultiHeadAttention":  # it projects each of its inputs, and then what it has made of them
            projected = [add([given], layer.name, (), True) for given in (*operands, operands[0])]
            operands = [reduce(lambda *pair: add(pair, layer.name, ()), projected)]
        has_weights = model_wiring.has_weights(layer) and "Normalization" not in layer.kind
        step = add(operands, layer.name, [*own, *layer_traits.of_a_layer(layer, shape)], has_weights)
        activations = list(layer_traits.of_activations(layer, self.is_keras_3))
        if layer_traits.RECURRENT.search(layer.kind):  # which takes them any number of times, and then weights again
            unseen = map(Trait.perhaps, (*activations, traits.JOIN, *step_context.BY_WAYS))
            return add([step], layer.name, [*activations, *unseen, Formula.LOOP], True)
        return add([step], layer.name, activations)


def _of_a_custom_layer(operands: Sequence[ArchitectureStep], masks: Sequence[WiredMask]) -> Iterator[Trait]:
    states = {mask.masked for mask in masks}
    if operands[0].is_weighted and Masked.PERHAPS not in states:
        yield traits.of_a_custom_layer(Masked.YES in states)
        if operands[0].trail.role is StepRole.LOOP and len(operands) == 1:
            yield traits.of_a_late_mask(Masked.YES in states)


def _input_shape(layer: LayerConfig) -> list[int]:
    """Keras 3 records it for each call."""
    called_on = (given.shape for call in layer.calls for given in inbound_nodes.arguments(call).inputs[:1])
    return next(filter(None, map(_sizes, (layer.input_shape, *called_on))), [])


def _shape_after(layer: LayerConfig, given: Sequence[int]) -> Sequence[int]:
    if _KEEP_THE_SHAPE.fullmatch(layer.kind):
        return given
    width = layer.options.get("filters") or layer.options.get("units") or layer.options.get("output_dim")
    rank = len(given) + (layer.kind == "Embedding")
    has_a_rank = _KEEP_THE_RANK.fullmatch(layer.kind) or layer.kind == "Embedding"
    if given and (has_a_rank or layer.options.get("return_sequences")):
        return _sizes([*[0] * (rank - 1), width])
    return ()


def _sizes(shape: object) -> list[int]:
    sizes = unwrapped(shape)
    return [size if type(size) is int else 0 for size in sizes[: limits.RANK]] if isinstance(sizes, list) else []


def _feeds(model: LayerConfig) -> dict[str, list[str]]:
    if model.is_functional:
        return {layer.name: [feed for _, feed in model_wiring.feeds_of(layer)] for layer in model.layers}
    names = [layer.name for layer in model.layers]
    return {name: names[:position][-1:] for position, name in enumerate(names)}
