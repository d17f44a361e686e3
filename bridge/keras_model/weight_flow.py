"""Which layers with weights feed which, and through what activations: what a graph and a configuration both show."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

_ACTIVATIONS = frozenset({"relu", "tanh", "sigmoid", "softmax", "elu", "selu", "softplus"})  # each is one operation
_WITH_A_SIGMOID = ("silu", "swish", "gelu", "erf", "erfc")  # or with what a compiled call does not tell from one


class FlowStep(NamedTuple):
    """A layer of a model, or an operation of a graph."""

    key: Hashable
    inputs: Sequence[Hashable]
    holder: int | None  # which of the model's layers with weights it is, or is in
    activations: frozenset[str]


def activations(names: Iterable[str]) -> frozenset[str]:
    """Those among some layers' activations and classes, or some operations."""
    return _ACTIVATIONS.intersection("sigmoid" if name in _WITH_A_SIGMOID else name for name in names)


def holders(held: Mapping[Hashable, Set[int]]) -> dict[Hashable, int]:
    """Numbers the layers that have weights of their own. `held` has the place of each one's weights in the model.

    Those with the same weights are calls of one layer, and one whose weights are all in others too has no number.
    """
    layers = set(map(frozenset, held.values()))
    uses = Counter(weight for layer in layers for weight in layer)
    firsts = {}
    for layer in layers:
        if own := [weight for weight in layer if uses[weight] == 1]:
            firsts[layer] = min(own)
    numbers = {layer: number for number, layer in enumerate(sorted(firsts, key=firsts.__getitem__))}
    return {key: numbers[frozenset(weights)] for key, weights in held.items() if frozenset(weights) in numbers}


class Flow:
    """The flow through steps that come after their inputs. Each list has an item for each layer with weights."""

    def __init__(self, steps: Sequence[FlowStep], inputs: Sequence[Hashable] = ()) -> None:
        nearest = {step.key: {step.holder} for step in steps if step.holder is not None}
        nearest |= {key: {-number} for number, key in enumerate(inputs, 1)}
        activations: dict[int, set[str]] = defaultdict(set)
        feeders: dict[int, set[int]] = defaultdict(set)
        for step in steps:
            if step.holder is None and step.key not in inputs:
                nearest[step.key] = {holder for given in step.inputs for holder in nearest.get(given, ())}
            for holder in nearest[step.key]:
                activations[holder] |= step.activations
        for step in steps:
            if step.holder is not None:
                feeders[step.holder].update(holder for given in step.inputs for holder in nearest.get(given, ()))
        self.feeders = [sorted(at for at in feeders[holder] if 0 <= at != holder) for holder in sorted(feeders)]
        self.inputs = [str(sorted(at for at in feeders[holder] if at < 0)) for holder in sorted(feeders)]
        self.has_several_inputs = len(inputs) > 1
        self.activations = [" ".join(sorted(activations[holder])) for holder in sorted(feeders)]

    def degrees(self) -> list[tuple[int, int]]:
        """How many feed each layer, and how many it feeds, in no order."""
        fed = Counter(holder for feeders in self.feeders for holder in feeders)
        return sorted((len(feeders), fed[holder]) for holder, feeders in enumerate(self.feeders))
