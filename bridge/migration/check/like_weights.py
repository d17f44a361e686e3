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
from bridge.migration.trace.traces import Weights

_ROUNDING = 64 * EPSILON
_LARGE = 100
_ALIKE = 1e-3  # two effects that are this near, for their size, are one
Outputs = Sequence[np.ndarray]


def not_told_apart(model: Model, among: Collection[str]) -> set[str]:
    by_shape: dict[Shape, list[str]] = defaultdict(list)
    for name in sorted(among):
        if model.weights[name].dtype.kind == "f":
            by_shape[model.weights[name].shape].append(name)
    groups = [names for names in by_shape.values() if len(names) > 1]
    before = _outputs(model, {}) if groups else []
    found = _symmetric(model, groups)
    for names in groups:
        unseen = [name for name in names if _is_unseen(model, name, before)]
        found.update(unseen if len(unseen) > 1 else ())
    return found


def _is_unseen(model: Model, name: str, before: Outputs) -> bool:
    """Whether it may matter on other inputs. A key's bias never does: however large it is, it only adds rounding."""
    other = np.roll(model.weights[name], 1) * 2
    if _distance(_outputs(model, {name: other}), before) > _ROUNDING:
        return False
    return not 0 < _distance(_outputs(model, {name: other * _LARGE}), before) < _ROUNDING * _LARGE


def _symmetric(model: Model, groups: Sequence[Sequence[str]]) -> set[str]:
    """With like weights equal, the matrices whose changes have one effect. Two biases may well be added up."""
    of_matrices = [names for names in groups if sum(size > 1 for size in model.weights[names[0]].shape) > 1]
    common: Weights = {}
    for names in groups:
        first = model.weights[names[0]]
        common |= dict.fromkeys(names, first if names in of_matrices else np.abs(first))  # one may be a variance
    before = _outputs(model, common) if of_matrices else []
    found = set()
    for names in of_matrices:
        after = {name: _outputs(model, common | {name: model.weights[names[1]]}) for name in names}
        for a, b in combinations(names, 2):
            if _distance(after[a], after[b]) + _ROUNDING < _ALIKE * _distance(after[a], before):
                found |= {a, b}
    return found


def _outputs(model: Model, changed: Weights) -> Outputs:
    return replace(model, weights={**model.weights, **changed}).results().outputs


def _distance(ours: Outputs, theirs: Outputs) -> float:
    return max(distance(a, b) if a.shape == b.shape else 1.0 for a, b in zip(ours, theirs, strict=True))
