"""The ways in which a stored layer can be read as a canonical one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridge.core.regions import Shape
from bridge.core.sources import Abstract
from bridge.migration.by_name.layers import SPARE, covered, stored_roles
from bridge.migration.conventions.convention_table import CONVENTIONS, Belief
from bridge.migration.conventions.forms import Convention, Form, Layer, Odds, reshape
from bridge.migration.conventions.unknown_convention import UNKNOWN
from bridge.rules.steps import STEPS, Concatenate, Part, Step, StepContext, run

# Whatever no form accounts for keeps its role. A norm is no more than that.
_NORM = Form("norm", {})
_VECTORS = {"bias", "scale", "mean", "var", "alpha", *SPARE}


class CanonicalWeight(NamedTuple):
    """Stored weights, the steps that make one canonical tensor of them, and its shape."""

    roles: tuple[str, ...]
    steps: tuple[Step, ...]
    shape: Shape


@dataclass(frozen=True, eq=False)
class CanonicalLayer:
    """One reading of a stored layer: a form that it may have, and its weights in that form."""

    form: Form
    convention: Convention
    odds: Odds
    lines: Mapping[str, CanonicalWeight]  # by canonical role

    @property
    def key(self) -> tuple[str, Shape]:
        """Readings that could fit each other have the same."""
        if self.form.joins_kernels:
            width = self.lines["kernel"].shape[1]
            return self.form.kind, (width // 4, width)  # the shape of an LSTM's recurrent kernel
        role = next(iter(self.form.weights), None) or min(self.lines.keys() - SPARE or self.lines)
        return self.form.kind, self.lines[role].shape

    def with_kernels_joined(self) -> Mapping[str, CanonicalWeight]:
        """A cell's weights, with its two kernels as one if the same steps lead to both."""
        lines = dict(self.lines)
        if not {"kernel", "recurrent_kernel"} <= lines.keys():
            return lines
        first = lines["kernel"]
        second = lines.pop("recurrent_kernel")
        if _as_text(first.steps) != _as_text(second.steps):
            return self.lines
        join = Concatenate({"axis": 0, "sizes": [first.shape[0], second.shape[0]]})
        shape = (first.shape[0] + second.shape[0], *first.shape[1:])
        return lines | {"kernel": CanonicalWeight(first.roles + second.roles, (*first.steps, join), shape)}


Readings = tuple[CanonicalLayer, ...]


class LayerReader:
    """Models repeat a few shapes, so layers that are read alike get the very same readings."""

    def __init__(self, belief: Belief) -> None:
        self.belief, self.possible = belief, belief.possible
        self._conventions = list(dict.fromkeys([*CONVENTIONS, belief.presumed]))
        self._matching: dict[frozenset[str], list[tuple[Convention, Form]]] = {}
        self._known: dict[object, Readings] = {}
        self._of_layer: dict[Layer, Readings] = {}

    def __call__(self, layer: Layer) -> Readings:
        if layer not in self._of_layer:
            found = [(convention, form, form.odds(layer), form.steps(layer)) for convention, form in self._forms(layer)]
            shapes = tuple((role, tensor.shape) for role, tensor in layer.weights.items())
            key = (shapes, *((convention, form, odds, str(steps)) for convention, form, odds, steps in found))
            if key not in self._known:
                self._known[key] = tuple(
                    CanonicalLayer(form, convention, odds, lines)
                    for convention, form, odds, steps in found
                    if (lines := _lines(layer, form, steps))
                )
            self._of_layer[layer] = self._known[key]
        return self._of_layer[layer]

    def _forms(self, layer: Layer) -> list[tuple[Convention, Form]]:
        """Those that account for most of its weights: its own library's if there are any, else any other's."""
        roles = frozenset(layer.weights)
        if roles not in self._matching:
            every = [(convention, form) for convention in self._conventions for form in convention.layers]
            self._matching[roles] = [pair for pair in every if stored_roles(pair[1])[0] in roles]
        counts = {pair: covered(pair[1], layer) for pair in self._matching[roles]}
        most = max(counts.values(), default=0)
        for conventions in (self.possible, [UNKNOWN], CONVENTIONS):
            if found := [pair for pair, count in counts.items() if count == most > 0 and pair[0] in conventions]:
                return found
        return [(self.belief.presumed, _NORM)]


def _lines(
    layer: Layer, form: Form, steps: Mapping[str, Sequence[Mapping[str, Any]]]
) -> dict[str, CanonicalWeight] | None:
    named = stored_roles(form)
    stored = {role: tuple(roles.split()) for role, roles in form.weights.items() if roles.split()[0] in layer.weights}
    if not stored.keys().isdisjoint(layer.weights.keys() - named):
        return None
    stored |= {role: (role,) for role in layer.weights if role not in named}
    lines = {}
    for role, roles in stored.items():
        shape, written = layer.shape(roles[0]), steps.get(role)
        if written is None and role in _VECTORS and len(kept := [n for n in shape if n != 1]) <= 1:
            written = [reshape(shape, kept or [1])]  # libraries differ in the axes that they keep for broadcasting
        made = tuple(STEPS[name](value) for step in written or () for name, value in step.items())
        made = tuple(step for step in made if not _does_nothing(step))
        try:
            (result,) = run(made, [Part(Abstract(layer.shape(role), "float32")) for role in roles], StepContext(1))
        except ValueError:
            return None
        lines[role] = CanonicalWeight(roles, made, result.source.shape)
    return lines


def _as_text(steps: Sequence[Step]) -> str:
    return str([(step.name, step.options) for step in steps])


def _does_nothing(step: Step) -> bool:
    if step.name == "transpose":
        return bool(step.options["axes"] == sorted(step.options["axes"]))
    return step.name == "reshape" and step.options["from"] == step.options["to"]
