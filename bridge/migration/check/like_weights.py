"""The weights of a compiled call that its outputs do not tell from others of their shape.

Only those outputs show whether such weights were paired in the right order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from bridge.core.regions import Shape
from bridge.migration.check.distances import EPSILON, distance
from bridge.migration.check.model_run import Model
from bridge.migration.trace import trial_weights

_ROUNDING = 64 * EPSILON
_ALIKE = 1e-3  # two effects that are this near, for their size, are one


def not_told_apart(model: Model, among: Collection[str]) -> set[str]:
    """All of one shape get the same values, and then each in turn gets others. Its effect must be its own."""
    groups: dict[Shape, list[str]] = defaultdict(list)
    drawn: dict[Shape, list[np.ndarray]] = {}
    for node in model.graph.nodes:
        name = node.place.tensor
        array = model.weights[name]
        if name in among and array.dtype.kind == "f" and name not in groups[array.shape]:
            groups[array.shape].append(name)
            if array.shape not in drawn:
                draws = (trial_weights.random_values(node, array.size, len(drawn), seed) for seed in range(2))
                drawn[array.shape] = [values.reshape(array.shape).astype(array.dtype) for values in draws]
    groups = {shape: names for shape, names in groups.items() if len(names) > 1}
    if not groups:
        return set()
    common = {**model.weights, **{name: drawn[shape][0] for shape, names in groups.items() for name in names}}
    before = replace(model, weights=common).results().outputs
    found: set[str] = set()
    for shape, names in groups.items():
        after = {name: replace(model, weights=common | {name: drawn[shape][1]}).results().outputs for name in names}
        effects = {name: _distance(outputs, before) for name, outputs in after.items()}
        # A vector may never matter but for rounding, as a key's bias does, or be one of two that are added up.
        is_matrix = sum(size > 1 for size in shape) > 1
        idle = [name for name, effect in effects.items() if not _ROUNDING * is_matrix < effect < np.inf]
        found.update(idle if len(idle) > 1 else ())
        for a, b in combinations(names if is_matrix else (), 2):
            if _distance(after[a], after[b]) < _ALIKE * effects[a]:
                found |= {a, b}
    return found


def _distance(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    return max(distance(a, b) if a.shape == b.shape else 1.0 for a, b in zip(ours, theirs, strict=True))
