"""Ties optimizer slots to their weights where a file only numbers the slots.

An optimizer lists its slots in the order of the trained weights. A file may not say what that order is, and never says
which layers were frozen then: its flags are those at the time of saving. So a slot is tied only if every order, and
every choice of frozen layers, that fits the shapes gives it the same weight.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge.core.regions import Shape
from bridge.keras_model import slot_names
from bridge.keras_model.variables import KerasVariable

Layout = Sequence[Sequence[str]]  # runs over all the weights, each with the slots that it makes for a weight in turn
Ties = frozenset[tuple[int, KerasVariable]]  # a position among the trained weights, and the weight that is there
_EFFORT = 3_000_000

# Keras 3's, by class. A name that ends in "?" is there if its option in _OPTIONAL is set.
_ADAM = [["m", "v"], ["vhat?"]]
_LAYOUTS = {
    "adam": _ADAM, "adamw": _ADAM, "nadam": [["m", "v"]], "lamb": [["m", "v"]], "adamax": [["m", "u"]],
    "sgd": [["momentum"]], "lion": [["momentum"]], "adagrad": [["accumulator"]], "ftrl": [["accumulator", "linears"]],
    "adadelta": [["accumulated_grads", "accumulated_delta_vars"]],
    "rmsprop": [["velocity"], ["momentum?"], ["average_gradient?"]],
}  # fmt: skip
_OPTIONAL = {"vhat?": "amsgrad", "momentum?": "momentum", "average_gradient?": "centered"}
_IN_KERAS_2 = {
    "accumulated_grads": "accumulated_grad", "accumulated_delta_vars": "accumulated_delta_var", "linears": "linear",
}  # fmt: skip
_IN_LEGACY = {
    "accumulated_grads": "accum_grad", "accumulated_delta_vars": "accum_var", "linears": "linear", "u": "v",
    "velocity": "rms", "average_gradient": "mg",
}  # fmt: skip


@dataclass
class Trained:
    """A layer: its own weights come first, then its sublayers. Those of one chain are in order; the chains are not."""

    weights: list[KerasVariable] = field(default_factory=list)
    chains: list[list[Trained]] = field(default_factory=list)
    is_custom: bool = False  # any of its weights may be untrained

    @property
    def size(self) -> int:
        return len(self.weights) + sum(layer.size for chain in self.chains for layer in chain)


class Optimizer(NamedTuple):
    name: str  # in the checkpoint
    kind: str  # its class in lower case, or "" if the file does not say
    options: Mapping[str, Any] | None
    generation: str  # "keras 3", "keras 2" or "legacy"


def tie(state: Sequence[KerasVariable], orders: Sequence[Trained], optimizer: Optimizer) -> None:
    """`state` has the slots alone, and `orders` the model in each order that it may have."""
    dealings = [slots for layout in _layouts(optimizer) if (slots := _dealt(state, layout))]
    for_every_weight = [slots for slots in dealings if len(next(iter(slots.values()))) == orders[0].size]
    for may_skip, tried in ((False, for_every_weight), (True, dealings)):
        readings = []
        for slots in tried:
            aligner = _Aligner([entry.source.shape for entry in next(iter(slots.values()))], may_skip)
            try:
                found = [ties for model in orders if (ties := aligner.ties(model)) is not None]
            except _TooManyOrders:
                return
            readings += [(slots, frozenset.intersection(*found))] if found else []
        if len(readings) == 1:
            ((slots, ties),) = readings
            for slot, entries in slots.items():
                for position, weight in ties:
                    slot_names.as_slot(entries[position], optimizer.name, slot, weight)
        if readings:
            return


def shapes_settle(layers: Sequence[Trained], shapes: Sequence[Shape]) -> bool:
    """Whether only one choice among layers, whose order is known, has weights of these shapes."""
    model = Trained(chains=[list(layers)])
    try:
        ties = _Aligner(shapes, may_skip=model.size != len(shapes)).ties(model)
    except _TooManyOrders:
        return False
    return ties is not None and len(ties) == len(shapes)


def _layouts(optimizer: Optimizer) -> Iterator[Layout]:
    _, kind, options, generation = optimizer
    if not kind:  # Adam and its kin make two slots in turn. What any others are is not known, only whose
        yield from ([["m", "v"]], [["slot_0"]], [["slot_0"], ["slot_1"]])
    if kind not in _LAYOUTS:
        return
    runs = _LAYOUTS[kind]
    optional = [run[0] for run in runs if run[0] in _OPTIONAL]
    if options is None:
        # One more run could as well be a moving average, so only the plain optimizer is taken on its name alone.
        layout = [run for run in runs if run[0] not in optional]
    else:
        layout = [
            [slot.rstrip("?") for slot in r] for r in runs if r[0] not in optional or options.get(_OPTIONAL[r[0]])
        ]
        layout = [["accumulated_gradients"], *layout] if options.get("gradient_accumulation_steps") else layout
        layout = [["average"], *layout] if options.get("use_ema") else layout
    if generation == "legacy":
        yield [[_IN_LEGACY.get(slot, slot)] for run in layout for slot in run]
    elif generation == "keras 2":
        spelling = _IN_KERAS_2 | ({"momentum": "m"} if kind in ("sgd", "lion") else {})
        yield [[spelling.get(slot, slot) for slot in run] for run in layout]
    else:
        yield layout


def _dealt(state: Sequence[KerasVariable], layout: Layout) -> dict[str, Sequence[KerasVariable]] | None:
    """Each slot's entries, if they all have the same shapes."""
    count, rest = divmod(len(state), sum(map(len, layout)))
    slots, start = {}, 0
    for run in layout:
        for turn, slot in enumerate(run):
            slots[slot] = state[start + turn : start + count * len(run) : len(run)]
        start += count * len(run)
    shapes = {tuple(entry.source.shape for entry in entries) for entries in slots.values()}
    return slots if count and not rest and len(shapes) == 1 else None


class _TooManyOrders(Exception):
    pass


class _Aligner:
    """The ways to line weights up with slots of these shapes. With `may_skip`, any layer may have been frozen."""

    def __init__(self, shapes: Sequence[Shape], may_skip: bool) -> None:
        self.shapes, self.may_skip, self.effort = shapes, may_skip, 0
        self._known: dict[tuple[int, int], dict[int, Ties]] = {}

    def ties(self, model: Trained) -> Ties | None:
        return self._ends(model, 0).get(len(self.shapes))

    def _ends(self, layer: Trained, start: int) -> dict[int, Ties]:
        """Where a layer's weights can end, each with the ties that all the ways there share."""
        if (id(layer), start) not in self._known:
            front = {(end, (0,) * len(layer.chains)): ties for end, ties in self._own(layer, start).items()}
            for _ in range(sum(map(len, layer.chains))):
                front = self._advanced(layer, front)
            self._known[id(layer), start] = {end: ties for (end, _), ties in front.items()}
        return self._known[id(layer), start]

    def _own(self, layer: Trained, start: int) -> dict[int, Ties]:
        ends: dict[int, Ties] = {start: frozenset()}
        for weight in layer.weights:
            before, ends = ends, dict(ends) if layer.is_custom else {}
            for at, ties in before.items():
                if at < len(self.shapes) and self.shapes[at] == weight.source.shape:
                    self._merge(ends, at + 1, ties | {(at, weight)})
        return {**ends, start: frozenset()} if self.may_skip else ends

    def _advanced(
        self, layer: Trained, front: Mapping[tuple[int, tuple[int, ...]], Ties]
    ) -> dict[tuple[int, tuple[int, ...]], Ties]:
        after: dict[tuple[int, tuple[int, ...]], Ties] = {}
        for (at, done), ties in front.items():
            for number, chain in enumerate(layer.chains):
                if done[number] < len(chain):
                    for end, more in self._ends(chain[done[number]], at).items():
                        self._merge(after, (end, (*done[:number], done[number] + 1, *done[number + 1 :])), ties | more)
            self.effort += len(done) ** 2 // 8
        return after

    def _merge(self, found: dict[Any, Ties], key: object, ties: Ties) -> None:
        self.effort += 10 + len(ties) // 8
        if self.effort > _EFFORT:
            raise _TooManyOrders
        found[key] = found[key] & ties if key in found else ties
