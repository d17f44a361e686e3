"""The guess that a kernel is laid out as its library's convention says, where its shape would also fit otherwise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bridge.core.tensor import TensorRecord
from bridge.migration.by_name.layer_pairs import LayerPairs
from bridge.migration.by_name.layers import segments
from bridge.migration.conventions.forms import Layer
from bridge.migration.correspondence import Correspondence, TensorNames, WeightGroup
from bridge.migration.sides import Side

_GUESS = (
    "its shape fits with its axes in more than one order, and {}. Its library's usual order is taken. "
    "Trace a call that uses it, or write its rule"
)


class _Sort(NamedTuple):
    """What the kernels that one piece of code makes have in common."""

    source_leaf: str
    target_leaf: str
    rank: int


def correspondence(named: Correspondence, traced: Correspondence, pairs: LayerPairs) -> Correspondence:
    """`named` went by conventions. The model's other kernels show whether it follows those."""
    found = Correspondence()
    shown: dict[_Sort, set[str]] = defaultdict(set)
    for group in traced.groups:
        shown[_sort(group, pairs.source)].add(_reordering(group))
    misfits = _transposed_sorts(pairs.sources_left(), pairs.targets_left())
    for group in named.groups:
        if not _could_be_reordered(group, pairs.source, pairs.target):
            continue
        sort = _sort(group, pairs.source)
        if sort in misfits or shown[sort] - {_reordering(group)}:
            why = "other kernels of these models are not laid out as usual"
        elif traced.groups and not shown[sort]:
            why = "no traced kernel is like it"
        else:
            continue
        subject = f"{group.sources[0]} = {group.targets[0]}"
        found.assume(_GUESS.format(why), subject, about=TensorNames(group.sources, group.targets))
    return found


def _sort(group: WeightGroup, source: Side) -> _Sort:
    return _sort_of(source.checkpoint.by_name[group.sources[0]], group.targets[0])


def _sort_of(source: TensorRecord, target_name: str) -> _Sort:
    return _Sort(segments(source.name)[-1].lstrip("_"), segments(target_name)[-1].lstrip("_"), len(source.shape))


def _reordering(group: WeightGroup) -> str:
    steps = group.rule.steps if group.rule else ()
    return str([(step.name, step.options) for step in steps if step.name in ("transpose", "flip")])


def _could_be_reordered(group: WeightGroup, source: Side, target: Side) -> bool:
    tensors = [source.checkpoint.by_name[group.sources[0]], target.checkpoint.by_name[group.targets[0]]]
    for tensor in tensors:
        sizes = [size for size in tensor.shape if size > 1]
        if len(set(sizes)) < len(sizes):
            return True
    return False


def _transposed_sorts(sources: Sequence[Layer], targets: Sequence[Layer]) -> set[_Sort]:
    """Those of which a matrix fits nothing, but would if it were transposed."""
    leaves: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for layer in targets:
        for tensor in layer.weights.values():
            leaves[tensor.shape].add(segments(tensor.name)[-1])
    sorts = set()
    for layer in sources:
        for tensor in layer.weights.values():
            if len(tensor.shape) == 2 and tensor.shape[0] != tensor.shape[1]:
                sorts |= {_sort_of(tensor, leaf) for leaf in leaves[tensor.shape[::-1]]}
    return sorts
