"""Which model of one checkpoint is which of another, where either has several, or keeps one under another root."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from bridge.rules.known_weights import KnownWeight, grouped, shapes_of
from bridge.rules.slot_trees import under


class ModelPair(NamedTuple):
    """One model's weights on each side. Where both sides have paths, each root is the path to the model."""

    ours: list[KnownWeight]
    theirs: list[KnownWeight]
    our_root: str | None = None
    their_root: str | None = None


def path_below(root: str, weight: KnownWeight) -> str:
    return weight.identity.path.removeprefix(f"{root}/")


def models_in_common(ours: Sequence[KnownWeight], theirs: Sequence[KnownWeight]) -> Iterator[ModelPair]:
    """Ours must know where their models start. A file of theirs may not."""
    our_models = grouped(ours, lambda weight: weight.identity.model)
    if any(weight.identity.path for weight in ours) and any(weight.identity.path for weight in theirs):
        return _by_paths(our_models, theirs)
    return _by_names_or_shapes(_models_among(ours), _models_among(theirs))


def _models_among(weights: Sequence[KnownWeight]) -> dict[str, list[KnownWeight]]:
    inside = [weight for weight in weights if weight.is_in_a_model]
    return grouped(inside, lambda weight: weight.identity.model)


def _by_paths(our_models: Mapping[str, list[KnownWeight]], theirs: Sequence[KnownWeight]) -> Iterator[ModelPair]:
    index = _PathIndex(theirs)
    all_paths = [weight.identity.path for weights in our_models.values() for weight in weights]
    start = index.root_of(all_paths, expected="") or ""
    pathless = [weight for weight in theirs if not weight.identity.path] if len(our_models) == 1 else []
    found = []
    for model, weights in our_models.items():
        expected = under(start, model) if model else start
        root = index.root_of([path_below(model, weight) for weight in weights], expected)
        if root is not None:
            found.append((ModelPair(weights, [*index.below[root].values(), *pathless], model, root), root == expected))
    claims = Counter(pair.their_root for pair, _ in found)
    for pair, is_where_expected in found:
        if is_where_expected or claims[pair.their_root] == 1:
            yield pair


class _PathIndex:
    """Weights by each way to cut their paths into a root and the rest."""

    def __init__(self, weights: Sequence[KnownWeight]) -> None:
        self.below: dict[str, dict[str, KnownWeight]] = defaultdict(dict)
        self._roots: dict[str, list[str]] = defaultdict(list)
        for weight in weights:
            parts = weight.identity.path.split("/") if weight.identity.path else []
            for cut in range(len(parts)):
                root = "/".join(parts[:cut])
                rest = "/".join(parts[cut:])
                self.below[root][rest] = weight
                self._roots[rest].append(root)

    def root_of(self, paths: Collection[str], expected: str) -> str | None:
        """The expected root if it has any of the paths. Otherwise the only one that has them all."""
        if any(path in self.below[expected] for path in paths):
            return expected
        wanted = {path for path in paths if path}
        hits = Counter(root for path in wanted for root in self._roots.get(path, ()))
        whole = [root for root, count in hits.items() if count == len(wanted)]
        outermost = [root for root in whole if not any(root.startswith(f"{other}/") for other in whole)]
        return outermost[0] if len(outermost) == 1 else None


def _by_names_or_shapes(
    ours: Mapping[str, list[KnownWeight]], theirs: Mapping[str, list[KnownWeight]]
) -> Iterator[ModelPair]:
    """A model's own file does not say what a checkpoint of several models calls it."""
    if len(ours) == len(theirs) == 1:
        yield ModelPair(next(iter(ours.values())), next(iter(theirs.values())))
    elif common := ours.keys() & theirs.keys():
        yield from (ModelPair(ours[model], theirs[model]) for model in sorted(common))
    elif 1 in (len(ours), len(theirs)):
        every = [ModelPair(one, other) for one in ours.values() for other in theirs.values()]
        alike = [pair for pair in every if set(shapes_of(pair.ours)) == set(shapes_of(pair.theirs))]
        if len(alike) == 1:
            yield alike[0]
