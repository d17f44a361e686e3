"""The steps that only one of two Keras models has, where the other has code that cannot be seen.

Such code may have any number, but only in its own layer. So a step needs a layer of the other's that may be hiding it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from bridge.keras_model.layer_kinds import Shown
from bridge.keras_model.model_numbers import APPLIED_USES, Number, NumberUse, Standing, scope_of

_LAMBDA = "Lambda"
_MISTAKEN_FOR = (Shown.STOCK, Shown.UNKNOWN)  # in an .h5, which does not say whose a class is


class ModelLayers:
    """What a model's configuration lists, and the scopes of its graph. A layer that was excluded is still there."""

    def __init__(self, numbers: Iterable[Number]) -> None:
        self.named: dict[str, set[str]] = defaultdict(set)  # by how much is shown of them
        self.with_code: list[Number] = []  # each spells its class
        self.paths: dict[str, list[list[str]]] = defaultdict(list)
        self.with_literals: set[str] = set()
        for number in numbers:
            if number.use is NumberUse.LISTED and number.owner:
                self.with_code.append(number)
            elif number.use is NumberUse.LISTED:
                self.named[number.kind[1]].update(number.spelled.split(","))
            elif number.use is NumberUse.SCOPE:
                self.paths[number.owner].append(number.value.split(","))
            elif number.use is NumberUse.LITERALS:
                self.with_literals.add(number.owner)
        self.is_listed = Shown.STOCK in self.named
        self.is_live = Shown.HELD in self.named
        self.scopes = {scope for path in self.paths.get("", ()) for scope in path if scope}

    def has_no_place_for(self, number: Number, other: ModelLayers) -> bool:
        """`number` is the other model's, and is not among this one's."""
        step = scope_of(number.owner)
        if step in other.named[Shown.HELD] and self.is_live:
            return True
        if step in other.named[Shown.STEP] and number.owner not in other.paths:
            return self.is_listed or self._is_an_export_of(other)
        if not self.is_listed:
            return False
        is_given = number.standing >= Standing.GIVEN
        if number.owner not in other.paths:
            return is_given and (other.is_listed or not (self.with_code or any(self.named[Shown.UNKNOWN])))
        if not (is_given or (number.is_outer and number.use in (*APPLIED_USES, NumberUse.TEXT))):
            return False
        hiding = self._code_for(number, other) | self.named[Shown.UNKNOWN]
        hiding |= set() if is_given else self.named[Shown.STOCK]
        return any(map(hiding.isdisjoint, other.paths[number.owner]))

    def _code_for(self, number: Number, other: ModelLayers) -> set[str]:
        """The other's scopes that may run this one's code. Layers pair by their classes, or else by their names."""
        if not other.is_listed:  # nothing shows that an export's Lambda is a file's
            return _scopes(layer for layer in self.with_code if layer.spelled != _LAMBDA)
        lambdas = [layer for layer in other.with_code if layer.owner in other.with_literals]
        if number.owner in other.with_literals and _lambdas_with_code(lambdas) > _lambdas_with_code(self.with_code):
            return set()
        return _scopes(other.with_code) - _scopes(other._beyond(self))

    def lacked_by(self, other: ModelLayers) -> list[Number]:
        """Its layers that have code and are outside the weights, where the other is seen to have no such layer."""
        if other.is_listed:
            return [layer for layer in self._beyond(other) if layer.is_outer]
        outer = [layer for layer in self.with_code if layer.is_outer and other._is_an_export_of(self)]
        return [layer for layer in outer if scope_of(layer.owner) not in other.scopes]

    def _is_an_export_of(self, other: ModelLayers) -> bool:
        return not self.scopes.isdisjoint(other.named[Shown.STOCK])

    def _beyond(self, other: ModelLayers) -> Iterator[Number]:
        """Those of a class that it has more of. Those among the weights, and then those of one name, pair first."""
        spare = Counter(layer.spelled for layer in other.with_code)
        names = {layer.owner for layer in other.with_code}
        for layer in sorted(self.with_code, key=lambda layer: (layer.is_outer, layer.owner not in names)):
            spare[layer.spelled] -= 1
            is_otherwise_listed = any(scope_of(layer.owner) in other.named[shown] for shown in _MISTAKEN_FOR)
            if spare[layer.spelled] < 0 and not is_otherwise_listed:
                yield layer


def _lambdas_with_code(layers: Iterable[Number]) -> int:
    return sum(layer.value == f"{Shown.CODE}={_LAMBDA}" for layer in layers)


def _scopes(layers: Iterable[Number]) -> set[str]:
    return {scope_of(layer.owner) for layer in layers}
