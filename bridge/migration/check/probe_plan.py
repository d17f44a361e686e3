"""Which probes a check runs, and in what order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from bridge.migration.check import thresholds
from bridge.migration.check.checked_pair import CheckedPair
from bridge.migration.check.input_probes import InputProber
from bridge.migration.check.model_run import ModelResults
from bridge.migration.check.probes import Probe, ProbeGroup
from bridge.migration.check.shape_probes import ShapeProber
from bridge.migration.check.thresholds import Bound
from bridge.migration.trace.layer_nodes import Node

# The later ones are for a model that overflows on the earlier.
_INPUT_FACTORS, _KERNEL_FACTORS = (30, 5), (4, 2, 1.3)
_PAST_HIDDEN_BOUNDS = 1000  # of a compiled call
_SHORTEST_TO_PAD = 3
_PAST_A_BOUND = 3  # how many times as far as a bound a probe aims


class ProbePlan:
    """The groups of probes for one pair. `used` is kept up by the caller, and later probes build on it."""

    def __init__(self, pair: CheckedPair) -> None:
        self.pair = pair
        self.prober = None if pair.inputs.obstacle else InputProber(pair)
        self.shapes = ShapeProber(self.prober) if self.prober else None
        self.used: Probe | None = None  # of the last group
        self.bounds = [thresholds.bounds(graph) for graph in pair.graphs]
        self._ranges: list[dict[int, tuple[float, float]]] = []  # on the traced input
        self._passed: set[tuple[int, Bound]] = set()

    @property
    def untried(self) -> list[str]:
        return self.shapes.untried if self.shapes else [f"other inputs: {self.pair.inputs.obstacle}"]

    @property
    def bounded_values(self) -> list[set[int]]:
        return [{bound.value for bound in bounds} for bounds in self.bounds]

    def note(self, results: Sequence[ModelResults]) -> None:
        """Takes in how far the values went in a run."""
        self._ranges = self._ranges or [side.ranges for side in results]
        for side, bounds in enumerate(self.bounds):
            for bound in bounds:
                if bound.is_passed_by(results[side].ranges.get(bound.value, (0, 0))):
                    self._passed.add((side, bound))

    def unreached(self) -> list[tuple[int, Bound]]:
        """With their sides."""
        found = [(side, bound) for side, bounds in enumerate(self.bounds) for bound in bounds]
        return [(side, bound) for side, bound in found if (side, bound) not in self._passed]

    def given(self, name: str, inputs: Sequence[np.ndarray] | None = None) -> Probe:
        padding = self.prober.padding_in(inputs or self.prober.arrays) if self.prober else []
        return Probe(name, inputs, is_given=True, padding=padding)

    def groups(self) -> Iterator[ProbeGroup]:
        """Those at the traced shapes come first: they are cheap, and a fault that they show is easier to explain."""
        prober = self.prober
        can_pad = self.shapes is not None and min(self.shapes.lengths, default=0) >= _SHORTEST_TO_PAD
        if prober is not None:
            yield from prober.other_ids()
            yield from prober.shuffled()
            if can_pad:
                yield from prober.padded(prober.arrays)
            for edge in prober.edges:
                yield from edge.groups()
            if magnified := list(filter(None, map(prober.magnified, _INPUT_FACTORS))):
                yield ProbeGroup("larger inputs", magnified)
            if self.pair.hides_layers and (farther := prober.magnified(_PAST_HIDDEN_BOUNDS)):
                yield ProbeGroup("much larger inputs", [farther])
        if self.pair.partner:
            yield ProbeGroup("larger weights", filter(None, map(self.scaled_kernels, _KERNEL_FACTORS)))
            if prober is not None and can_pad and (padded := prober.masked_at_end()):
                yield ProbeGroup("padding with larger weights", self._with_larger_kernels(padded))
        if unreached := self.unreached():
            aimed = [self._aimed(unreached, are_all=True), self._aimed(unreached[:1], are_all=False)]
            yield ProbeGroup("values past the bounds in the traces", filter(None, aimed))
        if self.shapes is not None and self.shapes.batch:
            yield from self._larger(self.shapes, is_padded=can_pad)

    def _larger(self, shapes: ShapeProber, is_padded: bool) -> Iterator[ProbeGroup]:
        yield shapes.larger()
        if self.used is None and shapes.lengths:
            yield shapes.larger_batch()
        arrays = self.used.inputs if self.used is not None and self.used.inputs else shapes.arrays
        if not is_padded:
            yield from shapes.prober.padded(arrays)
        if shapes.routes:
            yield shapes.repeated(arrays)
        yield from shapes.unequal()

    def _with_larger_kernels(self, padded: Probe) -> Iterator[Probe]:
        """A mask that only lowers a score gives way to a large one."""
        for larger in filter(None, map(self.scaled_kernels, _KERNEL_FACTORS)):
            yield replace(padded, name=f"{padded.name}, and {larger.name}", factors=larger.factors, is_magnified=True)

    def scaled_kernels(self, factor: float) -> Probe | None:
        factors = dict.fromkeys(self._tensors(self.pair.partner), factor)
        return Probe(f"kernels {factor:.3g} times as large", factors=factors, is_magnified=True) if factors else None

    def _tensors(self, nodes: Iterable[Node]) -> set[tuple[int, str]]:
        found: set[tuple[int, str]] = set()
        for node in nodes:
            if (0, node.place.tensor) not in found:
                found.update(self.pair.weights.scaled_together(node))
        return found

    def _aimed(self, bounds: Sequence[tuple[int, Bound]], are_all: bool) -> Probe | None:
        """With the weights just before each bound, or else the inputs, as much larger as it takes."""
        factors: dict[tuple[int, str], float] = {}
        input_factor = 1.0
        for side, bound in bounds:
            low, high = self._ranges[side].get(bound.value, (0, 0))
            reach = (high if bound.limit > 0 else -low) or max(high, -low)
            factor = max(_PAST_A_BOUND * abs(bound.limit) / reach, _PAST_A_BOUND) if reach else 1.0
            nodes = thresholds.nearest_factors(self.pair.graphs[side], bound.value)
            if not nodes:
                input_factor = max(input_factor, factor)
            for node in nodes:
                for tensor in self.pair.weights.scaled_together(node):
                    factors[tensor] = max(factors.get(tensor, 1.0), factor)
        probe = self.prober.magnified(input_factor) if self.prober and input_factor > 1 else None
        if probe is None and not factors:
            return None
        name = "values that pass the bounds in the traces"
        return replace(probe or Probe(""), name=name, factors=factors, is_magnified=True, is_aimed=are_all)
