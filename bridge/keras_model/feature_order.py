"""The order in which a model joins its features. The rows of the next kernel go by it, as by a vocabulary."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bridge.keras_model import inbound_nodes, model_wiring, static_digests, static_options
from bridge.keras_model.model_config import LayerConfig
from bridge.keras_model.model_numbers import Number, NumberUse, Standing, family_of

_NUMBERED_BY_KERAS = re.compile(r"(input|input_layer|keras_tensor)(_[0-9]+)?")
_JOINS = ("concatenate", "concat", "stack", "hstack", "hashedcrossing")


class FeatureStep(NamedTuple):
    """An operation of any kind of model. Only one that joins its operands or looks them up has an owner."""

    owner: str
    operands: Sequence[Hashable]
    results: Sequence[Hashable]
    looks_up: bool = False


def labels(names: Mapping[Hashable, str]) -> tuple[dict[Hashable, str], dict[Hashable, str]]:
    """A model's inputs by their names, and by their positions where the names may be a dict's keys or only count them.

    A graph spells names in lower case, and without marks. A live trace has none.
    """
    listed = list(names.values())
    families = Counter(map(family_of, listed))  # TF numbers a dict's tensors in the order in which it was filled
    own = {key: re.sub(r"\W", "_", name).lower() for key, name in names.items() if families[family_of(name)] == 1}
    are_in_order = listed == sorted(listed) or len(families) == 1
    positions = {key: str(position) for position, key in enumerate(names) if are_in_order}
    return {key: name for key, name in own.items() if not _NUMBERED_BY_KERAS.fullmatch(name)}, positions


def of_arguments(names: Mapping[Hashable, str], steps: Sequence[FeatureStep]) -> Iterator[Number]:
    for features in labels(names):
        yield from by_names(features, steps)


def by_names(features: Mapping[Hashable, str], steps: Iterable[FeatureStep]) -> Iterator[Number]:
    made_of = {key: frozenset([name]) for key, name in features.items()}
    if len(made_of) < 2:
        return
    for step in steps:
        parts = [made_of[operand] for operand in step.operands if operand in made_of]
        if parts:
            made_of |= dict.fromkeys(step.results, frozenset().union(*parts) if len(parts) > 1 else parts[0])
        if step.looks_up and parts:
            yield Number(step.owner, Standing.INNER, NumberUse.LOOKED_UP, static_digests.of_tokens(sorted(parts[-1])))
        elif step.owner and len(set(parts)) > 1:
            yield of_items(step.owner, [" ".join(sorted(part)) for part in parts])


def of_items(owner: str, items: Sequence[Any], standing: Standing = Standing.HELD) -> Number:
    """It is of a kind with the other orders of the same items."""
    value = f"{static_digests.of_tokens(sorted(items))}={static_digests.of_tokens(items)}"
    return Number(owner, standing, NumberUse.ORDER, value)


def of_config(model: LayerConfig) -> Iterator[Number]:
    return _of_wiring(model, _step)


def of_lookups(model: LayerConfig) -> Iterator[Number]:
    """Of an outermost model, since the positions of an inner one's inputs are not its own."""
    return _of_wiring(model, _lookup)


def _of_wiring(model: LayerConfig, step_of: Callable[[LayerConfig], FeatureStep]) -> Iterator[Number]:
    inputs = [given.layer for given in inbound_nodes.references(model.options.get("input_layers"))]
    steps = [step_of(layer) for layer in model.layers if len(inputs) > 1]
    return of_arguments({name: name for name in inputs}, steps)


def _lookup(layer: LayerConfig) -> FeatureStep:
    looks_up = layer.kind in static_options.LOOKUPS and len(layer.calls) == 1
    return _step(layer)._replace(owner=layer.name if looks_up else "", looks_up=looks_up)


def _step(layer: LayerConfig) -> FeatureStep:
    joins = (
        (layer.function or layer.kind).lower().replace("_", "") in _JOINS
        and len(layer.calls) == 1
        and not layer.is_custom
    )
    return FeatureStep(layer.name if joins else "", [name for _, name in model_wiring.feeds_of(layer)], [layer.name])
