"""The layers of a Functional model that run side by side, and what tells one of them from another.

Keras lists such layers in the order of the inputs of whatever merges them. So they alone can change places while the
model computes what it did.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from bridge.core import limits
from bridge.keras_model import inbound_nodes
from bridge.keras_model.model_config import LayerConfig

# Options that say how a layer is called, trained or stored, and not what it computes.
_INCIDENTAL = re.compile(
    r"name|trainable|training|dtype|seed|module|registered_name|shared_object_id|layers|(in|out)put_layers|function"
    r"|(batch|lora|quantization|build|compile)_\w+|\w*(initializer|regularizer|constraint)|(?!target)\w*_shape"
)

_WITH_WEIGHTS = re.compile("Dense|Conv|Embedding|LSTM|GRU|RNN|Attention|(Batch|Layer|Group)Normalization")
_MOST_LAYERS = 30_000  # finding their ancestors takes the square of this in bits. With more, all count as side by side
TABLES = ("Embedding", "StringLookup", "IntegerLookup", "TextVectorization")  # whose settings are not compared


class BranchLayer(NamedTuple):
    """A layer that runs beside others or merges them, described without any name."""

    kind: str
    feeds: str  # which of the others it is called with
    activation: str = ""
    settings: str = ""
    code: str = ""  # of a Lambda, still encoded


def listed(model: LayerConfig) -> list[LayerConfig]:
    """Files differ in whether a Sequential has an input layer."""
    return [layer for layer in model.layers if model.is_functional or layer.kind != "InputLayer"]


def is_whole(config: LayerConfig) -> bool:
    """tf-keras may record, for a layer that two models share, its calls in one of them as those in both."""
    for model in config.walk():
        names = {layer.name for layer in model.layers}
        if model.is_functional and any(name not in names for layer in model.layers for _, name in feeds_of(layer)):
            return False
    return True


def as_run(model: LayerConfig) -> list[LayerConfig] | None:
    """Its layers in the order in which Keras calls them. None if one is shared, or the wiring is not all there."""
    if not model.is_functional:
        return model.layers
    by_name = {layer.name: layer for layer in model.layers}
    feeds = {layer.name: [name for _, name in feeds_of(layer)] for layer in model.layers}
    pending = [(end.layer, False) for end in reversed(inbound_nodes.references(model.options.get("output_layers")))]
    seen = set()
    finished = []
    while pending:
        name, is_finished = pending.pop()
        if name not in by_name or len(by_name[name].calls) > 1:
            return None
        if is_finished:
            finished.append(name)
        elif name not in seen:
            seen.add(name)
            pending += [(name, True), *((feed, False) for feed in reversed(feeds[name]))]
    depths: dict[str, int] = {}  # those of one depth run in the order in which this meets them
    for name in reversed(finished):
        depth = depths.setdefault(name, 0)
        for feed in feeds[name]:
            depths[feed] = max(depth + 1, depths.get(feed, 0))
    return [by_name[name] for name in sorted(depths, key=lambda name: -depths[name])]


def outside_the_weights(model: LayerConfig, is_first: bool = True, is_last: bool = True) -> Iterator[LayerConfig]:
    """The layers that have no weights before them, or none after. A layer's own come before its activation."""
    if not model.is_model:
        yield from model.walk() if is_last or (is_first and not has_weights(model)) else ()
        return
    edges = list(pairwise(layer.name for layer in model.layers))
    if model.is_functional:
        edges = [(maker, layer.name) for layer in model.layers for _, maker in feeds_of(layer)]
    weighted = {layer.name for layer in model.layers if has_weights(layer)}
    after, before = set(), set()
    for maker, taker in edges:
        if maker in weighted or maker in after:
            after.add(taker)
    for maker, taker in reversed(edges):
        if taker in weighted or taker in before:
            before.add(maker)
    for layer in model.layers:
        yield from outside_the_weights(
            layer, is_first and layer.name not in after, is_last and layer.name not in before
        )


def has_weights(layer: LayerConfig) -> bool:
    return any(_WITH_WEIGHTS.search(inner.kind) for inner in layer.walk())


def side_by_side(model: LayerConfig) -> list[LayerConfig]:
    """The layers for which there is another that neither leads to them nor follows them."""
    if not model.is_functional:
        return []
    if len(model.layers) > _MOST_LAYERS:
        return model.layers
    numbers = {layer.name: number for number, layer in enumerate(model.layers)}
    ancestors: list[int] = []  # a set of layers is the bits of a number
    found = 0
    for number, layer in enumerate(model.layers):
        before = 0
        for _, name in feeds_of(layer):
            maker = numbers.get(name, number)
            if maker < number:  # a shared layer is listed at its first call
                before |= ancestors[maker] | (1 << maker)
        ancestors.append(before)
        unrelated = ((1 << number) - 1) & ~before
        if unrelated:
            found |= unrelated | (1 << number)
    return [layer for number, layer in enumerate(model.layers) if (found >> number) & 1]


def branches(model: LayerConfig, beside: Sequence[LayerConfig]) -> Iterator[BranchLayer]:
    numbers = {layer.name: number for number, layer in enumerate(beside)}
    for layer in listed(model):
        feeds = [(keyword, numbers.get(name)) for keyword, name in feeds_of(layer) if model.is_functional]
        if layer.name in numbers and layer.is_plain_model:
            yield BranchLayer("model", str(feeds))
            yield from branches(layer, listed(layer))
        elif layer.name in numbers:
            code = ascii(_plain(layer.options.get("function"), 0))
            yield BranchLayer(layer.kind, str(feeds), layer.activation, _settings(layer), code)
        elif any(maker is not None for _, maker in feeds):
            yield BranchLayer("model" if layer.is_plain_model else layer.kind, str(feeds))
    for ends in ("input_layers", "output_layers"):
        makers = [numbers.get(end.layer) for end in inbound_nodes.references(model.options.get(ends))]
        if any(maker is not None for maker in makers):
            yield BranchLayer(ends, str(makers))


def unwired(model: LayerConfig) -> Iterator[str]:
    """The class and the settings of every layer, in order."""
    for layer in listed(model):
        if layer.is_plain_model:
            yield from unwired(layer)
        else:
            yield f"{layer.kind} {_options(layer)!a}"


def feeds_of(layer: LayerConfig) -> list[tuple[str, str]]:
    """For each tensor that it is called with: its keyword, if it has one, and the layer that made it."""
    feeds = []
    for arguments in map(inbound_nodes.arguments, layer.calls):
        feeds += [("", given.layer) for given in arguments.inputs]
        for keyword, value in sorted(arguments.keywords.items()):
            feeds += [(keyword, given.layer) for given in inbound_nodes.references(value)]
    return feeds


def _options(layer: LayerConfig) -> list[Any]:
    return [] if layer.kind in TABLES else list(_plain(dict(layer.options), 0))


def _settings(layer: LayerConfig) -> str:
    settings = _options(layer)
    for arguments in map(inbound_nodes.arguments, layer.calls):
        constants = {key: value for key, value in arguments.keywords.items() if not inbound_nodes.references(value)}
        settings += _plain(constants, 0)
    return ascii(settings)


def _plain(value: Any, depth: int) -> Any:
    """The same for each way in which Keras's files spell one value."""
    if depth > limits.NESTING:
        return None
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        inner = value.get("config")
        return _plain(inner.get("value") if isinstance(inner, dict) else value.get("items"), depth + 1)
    if isinstance(value, dict):
        kept = [key for key in sorted(value) if value[key] is not None and not _INCIDENTAL.fullmatch(key)]
        return [(key, _plain(value[key], depth + 1)) for key in kept]
    if isinstance(value, list):
        return [_plain(item, depth + 1) for item in value]
    return value
